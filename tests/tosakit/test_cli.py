import dataclasses
import importlib
import inspect
import json
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import tosa_ref
import tosakit
from tests.support import INT, U55, module_of, on_pinned_torch, sqnr
from tests.tosakit.samples import FIXTURES, Accumulator, convnet, file_of, ramp
from tosa_ref import DType, Graph, make, placeholder
from tosakit.cli import app
from tosakit.cli.arrays import read_inputs, samples
from tosakit.inspection import verdicts

IMAGE = ramp(1, 2, 6, 6)
A, B = np.arange(6.0).reshape(2, 3), np.ones((2, 3), np.float32)


def exported(model, *args, **kwargs):
    torch.export.save(torch.export.export(model, args, kwargs), "model.pt2")
    return "model.pt2"


@pytest.fixture
def subtraction(cli):
    a, b = (placeholder(name, DType.FP32, (2, 3)) for name in "ab")
    Path("sub.tosa").write_bytes(file_of([a, b], [make("SUB", a, b)], ["file"]))
    np.save("a.npy", np.asfortranarray(A))
    np.save("b.npy", B.astype(">f4"))
    np.savez("ordered.npz", A, B)
    np.savez_compressed("named.npz", b=B, a=A)
    return "sub.tosa"


def test_help_and_version(cli):
    assert re.fullmatch(r"tosakit \d+\.\d+\.\d+(\.dev\d+)?\n", cli("--version").out)
    for command in ("compile", "run", "evaluate", "inspect", "ops", "demo"):
        assert command in cli("--help").out
        assert f"\n    tosakit {command}" in cli(command, "--help").out
    assert "Missing" in cli("run", status=2).err


@pytest.mark.parametrize(
    "arguments", ["a.npy b.npy", "b=b.npy a=a.npy", "b.npy a=a.npy", "ordered.npz", "named.npz"]
)
def test_run_takes_arrays_as_numpy_saves_them(cli, subtraction, arguments):
    assert "float32[2, 3]" in cli("run", subtraction, *arguments.split(), "-o", "y.npz").out
    np.testing.assert_array_equal(np.load("y.npz")["file"], A - B)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.npy", "input 'b' is missing"),
        ("a.npy b.npy b.npy", "3 arrays were given"),
        ("a.npy c=b.npy", "there is no input 'c': the model takes 'a', 'b'"),
        ("named.npz a=a.npy", "'a' is given twice"),
        ("a=named.npz b.npy", "names one input"),
        ("a.npy absent.npy", "absent.npy: No such file"),
        ("a.npy sub.tosa", "not a .npy or .npz file"),
        ("a.npy objects.npy", "cannot read 'objects.npy'"),
        ("a.npy cut.npy", "cannot read 'cut.npy'"),
        ("a.npy words.npy", "other than arrays of numbers"),
        ("a.npy turned.npy", "input 'b' is float32[3, 2]"),
    ],
)
def test_bad_arrays_are_named_and_nothing_is_lost(cli, subtraction, arguments, message):
    np.save("objects.npy", np.array([{}]))
    np.save("words.npy", np.array(["a"]))
    np.save("turned.npy", B.T)
    Path("cut.npy").write_bytes(Path("b.npy").read_bytes()[:-4])
    Path("y.npz").write_bytes(b"earlier")
    assert message in cli("run", subtraction, *arguments.split(), "-o", "y.npz", status=1).err
    assert Path("y.npz").read_bytes() == b"earlier"


@pytest.mark.parametrize(
    "arguments",
    ["pairs", "as bs", "b=bs a=as", "as/2.npy bs/2.npy as/10.npy bs/10.npy", "stack.npz"],
)
def test_run_takes_many_samples(cli, subtraction, arguments):
    for folder in ("pairs", "as", "bs"):
        Path(folder).mkdir()
        Path(folder, "._2.npy").write_bytes(b"what macOS leaves")
        Path(folder, "labels.txt").write_text("cat")
    for number in (2, 10):
        np.savez(f"pairs/{number}.npz", a=A * number, b=B)
        np.save(f"as/{number}.npy", A * number)
        np.save(f"bs/{number}.npy", B)
    np.savez("stack.npz", np.stack([A * 2, A * 10]), np.stack([B, B]))
    cli("run", subtraction, *arguments.split(), "-o", "y.npy")
    np.testing.assert_array_equal(np.load("y.npy"), [A * 2 - B, A * 10 - B])


def test_run_cuts_a_long_batch_and_carries_the_state_on(cli):
    x, program = ramp(6, 4), tosakit.load(FIXTURES / "v1_fallback")
    np.save("x.npy", x.numpy())
    cli("run", FIXTURES / "v1_fallback", "x.npy", "-o", "y.npz")
    expected = torch.cat([program(batch)["total"] for batch in x.split(2)])
    np.testing.assert_array_equal(np.load("y.npz")["total"], expected)
    np.save("odd.npy", x[:5].numpy())
    assert "no whole number" in cli("run", FIXTURES / "v1_fallback", "odd.npy", status=1).err
    Path("empty").mkdir()
    assert "has no .npy or .npz" in cli("run", FIXTURES / "v1_fallback", "empty", status=1).err


def test_calibration_from_many_files_and_evaluation(cli):
    model, images = (
        exported(convnet(), IMAGE),
        ramp(3, 2, 6, 6) * torch.arange(1, 4).view(3, 1, 1, 1),
    )
    np.save("all.npy", images.numpy())
    Path("data").mkdir()
    for index, image in enumerate(images):
        np.save(f"data/{index}.npy", image.numpy())
    files = set()
    for data in ("all.npy", "data", "data/0.npy data/1.npy data/2.npy"):
        cli("compile", model, *f"-t {INT} -c {data} -o out --no-errors".split())
        files.add(Path("out/delegate_0.tosa").read_bytes())
    assert len(files) == 1
    shown = json.loads(cli("evaluate", "out", model, "data", "--json").out)
    expected = tosakit.load("out").evaluate(convnet(), [(image,) for image in images.split(1)])
    assert shown["calls"] == 3
    assert shown["sqnr"] == pytest.approx(expected.sqnr)
    other = exported(module_of(torch.add), IMAGE, IMAGE + 1)
    assert "was not compiled from" in cli("evaluate", "out", other, "data", status=1).err


def test_one_calibration_option_takes_a_named_folder_for_each_input(cli):
    model = exported(module_of(torch.add), IMAGE, IMAGE + 1)
    names = torch.export.load(model).graph_signature.user_inputs
    for name in names:
        Path(name).mkdir()
        np.save(f"{name}/0.npy", IMAGE.numpy())
    cli("compile", model, "-t", INT, "-c", *(f"{name}={name}" for name in names), "-o", "out")
    assert tosakit.load("out").accuracy.calls == 1


def test_a_function_of_the_users_scores_the_program(cli):
    Path("own_scores.py").write_text("def is_float(run):\n    return hasattr(run, 'forward')\n")
    np.save("x.npy", ramp(4, 2, 6, 6).numpy())
    command = "compile", exported(convnet(), IMAGE), "-t", INT, "-c", "x.npy", "-o", "out"
    command += ("--validate",)
    assert "score 0, against 1 in float" in cli(*command, "own_scores:is_float").out
    assert "out --max-drop" in cli(*command, "own_scores:is_float", "--max-drop=0.5", status=1).err
    assert "no attribute 'lost'" in cli(*command, "own_scores:lost", status=1).err


def test_precision_reaches_4_bit_weights(cli):
    command = (
        "compile",
        exported(convnet(), IMAGE),
        "-c",
        "x.npy",
        "-o",
        "out",
        "--min-sqnr",
        "none",
    )
    np.save("x.npy", ramp(4, 2, 6, 6).numpy())
    cli(*command, "-t", f"{INT}+int4", "--precision", "0=8,w4")
    nodes = tosakit.load("out").delegates[0].graph().nodes
    weights = [node.inputs[1].dtype for node in nodes if node.op == "CONV2D"]
    assert weights == [DType.INT4, DType.INT8]
    assert "needs +int4" in cli(*command, "-t", INT, "--precision", "0=w4", status=1).err
    assert "NAME=w3 to w8" in cli(*command, "-t", INT, "--precision", "0=8,16", status=1).err


def test_each_parameter_of_the_api_has_an_option():
    renamed = {"example_inputs": "shape", "example_kwargs": "shape", "name": "target"}
    renamed |= {"variants": "variant", "nhwc_io": "nhwc", "port_scales": "port_scale"}
    options = {parameter.name for parameter in app.commands["compile"].params}
    for function in (tosakit.compile, tosakit.Target.ethos_u):
        assert {
            renamed.get(name, name) for name in inspect.signature(function).parameters
        } <= options


def widening_file(dtype, unsigned=False, version="1.0"):
    """A file that gives the values of its input as wider integers."""
    x = placeholder("x", dtype, (2,))
    if unsigned:
        scaling = {"multiplier": 1 << 30, "shift": 30, "out_type": DType.INT16}
        y = make("RESCALE", x, input_unsigned=True, **scaling)
    else:
        y = make("IDENTITY", x) if dtype is DType.INT32 else make("CAST", x, out_type=DType.INT32)
    graph = Graph((x,), (y,), ("y",), unsigned=frozenset(["x"] if unsigned else []))
    Path("widen.tosa").write_bytes(tosa_ref.write(graph, version))
    return "widen.tosa"


@pytest.mark.parametrize("given", ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8"])
@pytest.mark.parametrize(
    ("port", "low", "high"),
    [
        ((DType.INT8,), -128, 127),
        ((DType.INT16,), -32768, 32767),
        ((DType.INT32,), -(2**31), 2**31 - 1),
        ((DType.INT8, True, "0.80"), 0, 255),
    ],
    ids=["int8", "int16", "int32", "uint8"],
)
def test_integers_reach_a_bare_file_with_their_values_or_are_refused(cli, port, low, high, given):
    path, limits = widening_file(*port), np.iinfo(given)
    fitting = [max(low, limits.min), min(high, limits.max)]
    np.save("x.npy", np.array(fitting, given))
    cli("run", path, "x.npy", "-o", "y.npy")
    assert np.load("y.npy").tolist() == fitting
    for value in (low - 1, high + 1):
        if limits.min <= value <= limits.max:
            np.save("x.npy", np.array([0, value], given))
            assert f"from {low} to {high}" in cli("run", path, "x.npy", status=1).err


def test_bytes_fit_an_int8_port_that_is_rescaled_as_unsigned(cli):
    np.save("x.npy", np.array([0, 200], np.uint8))
    cli("run", widening_file(DType.INT8, unsigned=True), "x.npy", "-o", "y.npy")
    assert np.load("y.npy").tolist() == [0, 200]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_to_any_byte_of_an_npz_is_named_or_harmless(tmp_path, save):
    path = tmp_path / "broken.npz"
    save(path, A)
    whole = path.read_bytes()
    for at in range(len(whole)):
        flipped = [whole[:at] + bytes([whole[at] ^ bits]) + whole[at + 1 :] for bits in (1, 255)]
        for data in (whole[:at], *flipped):
            path.write_bytes(data)
            try:
                array = read_inputs([str(path)], ["x"])[0]["x"]
            except ValueError as error:
                assert "broken.npz" in str(error)
            else:
                np.testing.assert_array_equal(array, A)


@pytest.mark.parametrize(("save", "path"), [(np.save, "broken.npy"), (np.savez, "broken.npz")])
@pytest.mark.parametrize(
    ("good", "bad"),
    [(b"<f8", b"<f4"), (b"<f8", b"<,8"), (b"(9000", b"(1000"), (b",), }", b",(, }")],
)
def test_a_damaged_header_is_named(cli, subtraction, save, path, good, bad):
    save(path, np.zeros(9000))
    Path(path).write_bytes(Path(path).read_bytes().replace(good, bad, 1))
    assert f"cannot read '{path}'" in cli("run", subtraction, "a.npy", path, status=1).err


def test_run_a_program_with_timings(cli):
    x = ramp(2, 4)
    np.savez("x.npz", anything=x.double().numpy())
    out = cli("run", FIXTURES / "v1_fallback", "x.npz", "-o", "y.npz", "--timings").out
    assert re.search(r"%.*'first'.* \(samples\.py:\d+\)", out)
    expected = tosakit.load(FIXTURES / "v1_fallback")(x)
    np.testing.assert_equal(dict(np.load("y.npz")), {k: v.numpy() for k, v in expected.items()})
    assert "use .npz" in cli("run", FIXTURES / "v1_fallback", "x.npz", "-o", "y.npy", status=1).err
    np.save("whole.npy", np.ones((2, 4), np.uint8))
    assert "is uint8" in cli("run", FIXTURES / "v1_fallback", "whole.npy", status=1).err


def test_timings_of_a_program_above_the_level(cli):
    x = torch.randn([2] * 7)
    tosakit.compile(nn.Tanh(), (x,), "TOSA-1.0+FP+nolevel").save("out")
    np.save("x.npy", x.numpy())
    assert "TANH" in cli("run", "out", "x.npy", "--timings").out


def test_run_gives_every_tensor_of_a_class_inside_a_dict(cli):
    pair = dataclasses.make_dataclass("Pair", ["low", "high"])
    torch.export.register_dataclass(pair)
    model = module_of(lambda x: {"cache": pair(x + 1, x + 2), "scores": x + 3})
    tosakit.compile(model, (torch.zeros(1),)).save("out")
    np.save("x.npy", np.zeros(1))
    cli("run", "out", "x.npy", "-o", "y.npz")
    assert dict(np.load("y.npz")) == {"output_0": 1, "output_1": 2, "output_2": 3}


def test_a_back_end_is_imported_and_may_have_tosa_in_its_name(cli, monkeypatch):
    Path("vendor.py").write_text(
        "import tosakit\nclass Dsp(tosakit.Backend): name, tosa = 'tosa-dsp', 'TOSA-1.0+FP'\n"
    )
    monkeypatch.syspath_prepend(".")
    tosakit.compile(nn.Tanh(), (IMAGE,)).save("out")
    checked = cli("inspect", "out", "-t", "tosa-dsp", "--import", "vendor")
    assert "tosa-dsp takes this file" in checked.out
    tosakit.compile(nn.Tanh(), (IMAGE,), sys.modules["vendor"].Dsp()).save("out")
    assert str(tosakit.load("out").target) == "tosa-dsp"


def test_calibration_samples_are_stacked_or_batched():
    data = np.arange(15).reshape(5, 3)
    assert [x.tolist() for (x,) in samples({"x": data}, [(3,)])] == data.tolist()
    assert [x[:, 0].tolist() for (x,) in samples({"x": data}, [(2, 3)])] == [
        [0, 3],
        [6, 9],
        [12, 0],
    ]
    with pytest.raises(ValueError, match=r"expected \[N, 2, 4\] or \[N, 4\]"):
        samples({"x": data}, [(2, 4)])
    with pytest.raises(ValueError, match="5 for 'x', 4 for 'y'"):
        samples({"x": data, "y": data[1:]}, [(3,), (3,)])


def test_compile_for_an_npu_then_run(cli):
    model = exported(convnet(), IMAGE)
    assert "--calibration" in cli("compile", model, "-t", INT, "-o", "out", status=1).err
    np.savez("data.npz", images=ramp(8, 2, 6, 6).double().numpy())
    options = f"-t {U55} -c data.npz -o out --memory-mode Sram_Only --html page.html"
    out = cli("compile", model, *options.split()).out
    assert "cycles" in out and "least accurate layers" in out
    assert "Sram_Only" in Path("page.html").read_text()
    assert json.loads(cli("inspect", "out", "--json").out)["delegates"][0]["vela"]["cycles"] > 0
    np.save("x.npy", IMAGE.numpy())
    cli("run", "out", "x.npy", "-o", "y.npy")
    assert sqnr(convnet()(IMAGE).detach(), torch.from_numpy(np.load("y.npy"))) > 25


def test_compile_for_a_board_with_a_budget_and_a_fixed_port(cli):
    np.savez("data.npz", ramp(8, 2, 6, 6).numpy())
    Path("board.ini").write_text("[Memory_Mode.Ours]\ninherit=Memory_Mode.Sram_Only\n")
    command = f"compile {exported(convnet(), IMAGE)} -t {U55} -c data.npz -o out --config board.ini"
    assert "the least that would do" in cli(*command.split(), "--sram-bytes=99", status=1).err
    assert "PORT=SCALE" in cli(*command.split(), "--port-scale=input=1", status=1).err
    cli(*command.split(), "--smallest", "--port-scale=input=1/64,-3")
    (build,) = tosakit.load("out").npu
    assert (build.inputs["input"].scale, build.inputs["input"].zero_point) == (1 / 64, -3)
    assert build.verified and build.flash_bytes == 0


def test_compile_with_keywords_ids_and_precision(cli):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(10, 4), nn.Linear(4, 4)

        def forward(self, ids, times, *, offset):
            return self.head(self.table(ids) * times + offset)

    module, ids, offsets = Model().eval(), torch.randint(10, (6, 3)), torch.randn(6, 1, 3, 4)
    model = exported(module, ids[:1], 2, offset=offsets[0])
    np.savez("data.npz", offset=offsets.numpy(), ids=ids.int().numpy())
    cli("compile", model, *f"-t {INT}+int16 -c data.npz -o out --precision head=16".split())
    assert tosakit.load("out").delegates[0].outputs[0].dtype == np.int16
    np.savez("x.npz", ids[:1].numpy(), offset=offsets[0].numpy())
    cli("run", "out", "x.npz", "-o", "y.npy")
    expected = module(ids[:1], 2, offset=offsets[0]).detach()
    assert sqnr(expected, torch.from_numpy(np.load("y.npy"))) > 25


def test_compile_options_and_refusals(cli):
    model = exported(Accumulator().requires_grad_(False), ramp(2, 4))
    kept = "compile", model, "-o", "out", "--keep-on-host", "middle"
    assert "'middle'" in cli(*kept, "--whole", status=1).err
    assert "for an NPU" in cli(*kept, "--memory-mode", "Sram_Only", status=1).err
    assert "NAME=16" in cli(*kept, "--precision", "first", status=1).err
    torch.save({}, "weights.pt")
    assert "torch.export.save" in cli("compile", "weights.pt", "-o", "out", status=1).err
    Path("cut.pt2").write_bytes(Path(model).read_bytes()[:2000])
    assert "not a whole .pt2 file" in cli("compile", "cut.pt2", "-o", "out", status=1).err
    assert not Path("out").exists()
    assert "2 delegates, 1 operator on the host" in cli(*kept).out
    cli("compile", exported(convnet(), IMAGE), "-o", "out", "--nhwc")
    assert tosakit.load("out").delegates[0].inputs[0].shape == (1, 6, 6, 2)


OTHER_WAYS_TO_SAVE = {
    "state_dict": (lambda m, file: torch.save(m.state_dict(), file), "as torch.save writes"),
    "module": (torch.save, "as torch.save writes"),
    "old_format": (partial(torch.save, _use_new_zipfile_serialization=False), "torch.save writes"),
    "script": (lambda m, file: torch.jit.save(torch.jit.script(m), file), "TorchScript"),
    "trace": (lambda m, file: torch.jit.save(torch.jit.trace(m, ramp(2)), file), "TorchScript"),
    "arrays": (lambda m, file: np.savez(file, A), "not a whole .pt2 file"),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", OTHER_WAYS_TO_SAVE)
def test_a_model_that_was_not_exported_is_named_for_what_it_is(cli, name):
    save, found = OTHER_WAYS_TO_SAVE[name]
    with open("model.pt2", "wb") as file:
        save(nn.Linear(2, 2), file)
    error = cli("compile", "model.pt2", "-o", "out", status=1).err
    assert found in error and "torch.export.export(" in error and "corrupted" not in error


def test_a_model_whose_output_class_must_be_imported(cli, monkeypatch):
    Path("results.py").write_text(
        "import dataclasses, torch\n"
        "Result = dataclasses.make_dataclass('Result', ['y'])\n"
        "torch.export.register_dataclass(Result, serialized_type_name='results.Result')\n"
    )
    monkeypatch.syspath_prepend(".")
    result = importlib.import_module("results").Result
    model = exported(module_of(lambda x: result(x + 1)), IMAGE)
    pytree._deregister_pytree_node(result)
    del sys.modules["results"]
    error = cli("compile", model, "-o", "out", status=1).err
    assert "results.Result" in error and "--import" in error
    assert "1 delegate" in cli("compile", model, "-o", "out", "--import", "results").out


def test_demo(cli):
    out = cli("demo").out
    assert min(map(int, re.search(r"float gets (\d+) right and int8 (\d+)", out).groups())) > 180
    assert float(re.search(r"against float is (\S+) dB", out)[1]) > 25
    assert tosa_ref.load("demo.tosa", target=INT).graph.inputs[0].dtype is DType.INT8


def test_ops_depend_on_the_target(cli):
    def listed(text, target):
        rows = [line.split() for line in cli("ops", text, "-t", target).out.splitlines()]
        return {row[0]: row[2] for row in rows if row and row[0].startswith("aten.")}

    assert listed("conv2d", INT)["aten.conv2d"] == "yes"
    assert listed("bitwise_and", INT) != listed("bitwise_and", "TOSA-1.0+FP")
    assert listed("nonzero", "TOSA-1.0+FP")["aten.nonzero"] == "no"
    assert "no listed operator" in cli("ops", "nonesuch", status=1).err


def test_ops_are_tried_again_only_when_something_changed(cli, monkeypatch):
    tries = []

    def tried(target, containing):
        tries.append(target)
        return [verdicts.Support(name, "lowered", "yes", "") for name in ("aten.abs", "aten.cos")]

    monkeypatch.setattr("tosakit.inspection.operators.tried", tried)
    assert cli("ops").out == cli("ops").out
    assert "aten.abs" not in cli("ops", "COS").out and len(tries) == 1
    cli("ops", "-t", INT)
    cli("ops", "--import", "json")
    monkeypatch.setattr(verdicts, "version", lambda package: "a newer PyTorch")
    cli("ops")
    assert len(tries) == 4


@on_pinned_torch
def test_the_operator_page_is_current(cli):
    page = Path(__file__).parents[2] / "docs" / "operators.md"
    stale = "run: tosakit ops --markdown > docs/operators.md"
    assert cli("ops", "--markdown").out == page.read_text(), stale
