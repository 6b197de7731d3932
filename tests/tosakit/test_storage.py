import collections
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import tosakit
from tests.support import FP, INT, U55, Net, module_of, sqnr
from tests.tosakit.samples import FIXTURES, Accumulator, convnet, ramp
from tosakit.runtime import bundle, storage
from tosakit.runtime.bundle import StorageError

X, IMAGE = ramp(2, 4), ramp(1, 2, 6, 6)
Pair = collections.namedtuple("Pair", "low high")


@dataclass
class Scores:
    low: torch.Tensor
    high: torch.Tensor
    absent: None = None


torch.export.register_dataclass(Scores, serialized_type_name="tests.Scores")


@torch.library.custom_op("storage_test::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@pytest.fixture(scope="module")
def whole():
    program = tosakit.compile(convnet(), (IMAGE,), INT, calibration=[(IMAGE,)])
    program.error_report()
    return program


@pytest.fixture(scope="module")
def compiled_split():
    return tosakit.compile(Accumulator(), (X,), FP, keep_on_host=["middle"])


@pytest.fixture
def split(compiled_split):
    compiled_split.reset()
    return compiled_split


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def reloaded(program, folder):
    program.save(folder)
    return tosakit.load(folder)


def test_a_whole_program_is_a_manifest_and_a_tosa_file(whole, tmp_path):
    loaded = reloaded(whole, tmp_path / "new" / "out")
    files = contents(tmp_path / "new" / "out")
    assert sorted(files) == ["delegate_0.tosa", "manifest.json"]
    assert files["delegate_0.tosa"] == whole.delegates[0].tosa
    manifest = json.loads(files["manifest.json"])
    assert (manifest["version"], manifest["target"]) == (3, INT)
    assert manifest["delegates"][0]["inputs"][0]["scale"] == whole.delegates[0].inputs[0].scale
    assert loaded.delegates == whole.delegates
    assert loaded.error_report() == whole.error_report()
    assert_same(loaded(IMAGE), whole(IMAGE))
    assert_same(loaded.export().module()(IMAGE), [whole(IMAGE)])


def test_current_and_first_state_are_both_kept(split, tmp_path):
    first = split(X)
    loaded = reloaded(split, tmp_path)
    assert_same(loaded(X), split(X))
    loaded.reset()
    assert_same(loaded(X), first)


def test_fallbacks_keep_their_reasons_but_no_folders(split, tmp_path):
    (fallback,) = reloaded(split, tmp_path).fallbacks
    assert (fallback.op, fallback.reason) == ("aten.linear.default", split.fallbacks[0].reason)
    assert fallback.source[:2] == ("middle", "samples.py")
    assert not any(str(FIXTURES.parent).encode() in data for data in contents(tmp_path).values())


def test_the_same_program_gives_the_same_bytes(split, tmp_path):
    reloaded(split, tmp_path / "a").save(tmp_path / "b")
    tosakit.compile(Accumulator(), (X,), FP, keep_on_host=["middle"]).save(tmp_path / "c")
    assert contents(tmp_path / "a") == contents(tmp_path / "b") == contents(tmp_path / "c")


NEW_PROCESS = """
import sys, torch, tosakit
from tosakit import load
unpickled = []
sys.addaudithook(lambda event, _: event == "pickle.find_class" and unpickled.append(event))
x, image = torch.load("inputs.pt")
results = [load("whole")(image), load("split")(x), load("structured")(x)]
assert not unpickled
assert [type(part) for part in results[2]] == [tuple, dict]
torch.save(results, "results.pt")
try:
    load("custom")
except ValueError as error:
    print(error)
"""


def test_a_new_process_needs_neither_the_models_code_nor_pickle(whole, split, tmp_path):
    structured = tosakit.compile(module_of(lambda x: (Pair(x, x + 1), Scores(x + 2, x + 3))), (X,))
    custom = tosakit.compile(module_of(lambda x: twice(x + 1)), (X,))
    programs = {"whole": whole, "split": split, "structured": structured, "custom": custom}
    for name, program in programs.items():
        program.save(tmp_path / name)
    torch.save((X, IMAGE), tmp_path / "inputs.pt")
    command = [sys.executable, "-c", NEW_PROCESS]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "'storage_test.twice.default'" in done.stdout and "import the module" in done.stdout
    plain = (X, X + 1), {"low": X + 2, "high": X + 3}
    assert_same(torch.load(tmp_path / "results.pt"), [whole(IMAGE), split(X), plain])

    pair, scores = tosakit.load(tmp_path / "structured")(X)
    assert (type(pair), type(scores)) == (Pair, Scores)
    assert_same(tosakit.load(tmp_path / "custom")(X), custom(X))


def sized_by_data(x):
    found = x.nonzero()
    return x.new_ones(found.shape[0] * 2 + 1).sum() + x


def under_autocast(x):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ x.T


ON_THE_HOST = {
    "infinity": lambda x: x.masked_fill(x > 0, float("-inf")).clamp(max=float("inf")),
    "complex": lambda x: (torch.fft.fft(x, norm="ortho") * 2j).imag,
    "dtypes": lambda x: x.to(torch.float64, memory_format=torch.contiguous_format),
    "factory": lambda x: torch.full_like(x, 2, dtype=torch.int16, device="cpu"),
    "text": lambda x: torch.einsum("ab,cb->ac", x, x),
    "indices": lambda x: x[:, torch.tensor([2, 0])],
    "several": lambda x: (x.sort(stable=True), None, 3),
    "sizes": sized_by_data,
    "cond": lambda x: torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x,)),
    "autocast": under_autocast,
}


@pytest.mark.parametrize("function", ON_THE_HOST.values(), ids=ON_THE_HOST)
def test_host_graphs_survive(function, tmp_path):
    model = Net(lambda self, x: self.inner(x + 1), inner=module_of(function))
    program = tosakit.compile(model, (X,), keep_on_host=["inner"])
    assert program.fallbacks
    loaded = reloaded(program, tmp_path)
    for x in (X, -X - 2):
        assert repr(loaded(x)) == repr(program(x))


def test_constants_keep_their_dtype_and_memory_order(tmp_path):
    constants = {
        "transposed": ramp(4, 2).T,
        "narrow": ramp(2, 4).bfloat16(),
        "flag": torch.tensor(True),
        "gaps": ramp(2, 8)[:, ::2],
    }
    model = Net(lambda self, x: [x * getattr(self, name) for name in constants], **constants)
    program = tosakit.compile(model, (X,), keep_on_host=["aten.mul"])
    loaded = reloaded(program, tmp_path)
    assert_same(loaded(X), program(X))
    assert (1, 2) in [buffer.stride() for buffer in loaded.module.buffers()]


def test_keywords_fixed_arguments_and_written_inputs(tmp_path):
    class Model(nn.Module):
        def forward(self, parts, factor, *, out):
            out.add_(parts["a"] * factor)
            return parts["b"][0] + 1

    args = ({"a": X, "b": [X + 1]}, 2.5)
    program = tosakit.compile(Model(), args, example_kwargs={"out": torch.zeros(2, 4)})
    loaded, out = reloaded(program, tmp_path), torch.zeros(2, 4)
    assert_same(loaded(*args, out=out), X + 1 + 1)
    assert_same(out, X * 2.5)
    with pytest.raises(ValueError, match=r"fixed to 2\.5"):
        loaded(args[0], 3.0, out=out)


def test_an_npu_program_keeps_its_system_and_command_stream(tmp_path):
    target = tosakit.Target.ethos_u(U55, "Ethos_U55_Deep_Embedded", "Sram_Only")
    program = tosakit.compile(convnet(), (IMAGE,), target, calibration=[(IMAGE,)])
    loaded = reloaded(program, tmp_path)
    assert (loaded.target, loaded.npu) == (target, program.npu)
    assert np.load(tmp_path / "delegate_0.vela.npz")["cmd_data"].size
    ports = json.loads((tmp_path / "delegate_0.ports.json").read_text())
    assert ports["outputs"][0]["scale"] == program.delegates[0].outputs[0].scale


def test_saving_again_removes_only_our_stale_files(whole, split, tmp_path):
    split.save(tmp_path)
    theirs = {"notes.txt": b"mine", "delegate_7.tosa": b"mine too", "tensors.bin": b"edited"}
    for name, data in theirs.items():
        (tmp_path / name).write_bytes(data)
    whole.save(tmp_path)
    assert contents(tmp_path).keys() == {"manifest.json", "delegate_0.tosa", *theirs}
    assert theirs.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    ("name", "data"),
    [("manifest.json", b'{"name": "app"}'), ("manifest.json", b"\xff"), ("delegate_0.tosa", b"?")],
)
def test_foreign_files_are_never_overwritten(whole, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(StorageError, match=name):
        whole.save(tmp_path)
    assert contents(tmp_path) == {name: data}


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()], ids=repr)
def test_a_save_that_stops_at_any_step_leaves_the_earlier_one(whole, split, tmp_path, failure):
    whole.save(tmp_path)
    before, rename = contents(tmp_path), os.replace
    for step in range(100):
        calls = iter(range(100))

        def failing(source, target, calls=calls, step=step):
            if next(calls) == step:
                raise failure
            rename(source, target)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "replace", failing)
            try:
                split.save(tmp_path)
                break
            except type(failure):
                assert contents(tmp_path) == before
    assert step == 6
    assert_same(tosakit.load(tmp_path)(X), split(X))
    assert not [name for name in contents(tmp_path) if name.startswith(".")]


def test_a_save_that_is_killed_at_any_step_leaves_the_earlier_one(whole, split, tmp_path):
    whole.save(tmp_path / "out")
    moments, rename = [], os.replace

    def copying(source, target):
        moments.append(shutil.copytree(tmp_path / "out", tmp_path / str(len(moments))))
        rename(source, target)

    with mock.patch("os.replace", copying):
        split.save(tmp_path / "out")
    assert len(moments) == 6
    for folder in moments:
        assert_same(tosakit.load(folder)(IMAGE), whole(IMAGE))
        assert_same(reloaded(split, folder).delegates[1].buffer(), split.delegates[1].buffer())


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("delegate_1.tosa", None, "delegate_1.tosa is missing"),
        ("delegate_0.tosa", lambda data: data[:-1] + b"?", "delegate_0.tosa does not match"),
        ("tensors.bin", lambda data: data[:10], "tensors.bin does not match"),
        ("manifest.json", None, "has no manifest.json"),
        ("manifest.json", lambda data: data[:50], "damaged .* bad JSON"),
        ("manifest.json", lambda data: b"[]", "not the manifest of a tosakit program"),
        ("manifest.json", lambda data: data.replace(b'"x"', b'"y"'), "checksum does not match"),
        ("manifest.json", lambda data: data.replace(b'"files"', b'"f"'), "damaged"),
        ("manifest.json", lambda data: data.replace(b"tensors.bin", b"../x"), "no program has"),
        ("manifest.json", lambda data: data.replace(b'"version": 3', b'"version": 4'), "newer"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(split, tmp_path, name, damage, message):
    split.save(tmp_path)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(damage(data)) if damage else (tmp_path / name).unlink()
    with pytest.raises(StorageError, match=message):
        tosakit.load(tmp_path)


def test_a_manifest_survives_windows_line_ends(whole, tmp_path):
    whole.save(tmp_path)
    path = tmp_path / "manifest.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_same(tosakit.load(tmp_path)(IMAGE), whole(IMAGE))


@pytest.mark.parametrize(
    "change",
    [
        {"operator": "os.getcwd"},
        {"operator": "aten.add.Tensor.__class__"},
        {"operator": "load_library"},
        {"operator": "aten.save.default"},
        {"operator": "aten.from_file.default"},
        {"kwargs": {"bias=print('ran'), weight": 1}},
        {"args": [{"torch": "load"}]},
        {"args": [{"node": 999}]},
        {"kind": "call_method"},
    ],
    ids=str,
)
def test_a_host_graph_can_only_name_tensor_operators(split, tmp_path, change):
    saved = storage.pack(split.contents, split.state, None, {}, {})
    graph = [entry | change if entry["kind"] == "call" else entry for entry in saved.host_graph]
    files = {**saved.files, bundle.HOST_GRAPH: bundle.to_json(graph)}
    bundle.write(replace(saved, files=files), tmp_path)
    with pytest.raises(StorageError, match=r"damaged|not a tensor operator"):
        tosakit.load(tmp_path)


@pytest.mark.parametrize("name", ["v2_variants", "v2_npu"])
def test_programs_saved_in_format_2_open_whole(name, tmp_path):
    # The release that saved them also gave these results. Never regenerate either.
    expected = np.load(FIXTURES / "v2_results.npz")[name]
    manifest = json.loads((FIXTURES / name / "manifest.json").read_text())
    old = tosakit.load(FIXTURES / name)
    for program in (reloaded(old, tmp_path), old):
        results = [program(ramp(rows, 4, phase=9)) for rows in (1, 3, 1)]
        program.reset()
        results.append(program(ramp(3, 4, phase=9)))
        np.testing.assert_array_equal(torch.cat(results), expected)
        shapes = (program, manifest), (program.variants["step"], manifest["variants"]["step"])
        for shape, stored in shapes:
            places = [{"node": row.node, "delegate": row.delegate} for row in shape.error_report()]
            assert places and places == stored["error_places"]
            assert shape.accuracy.calls == stored["accuracy"]["calls"]
            assert [build.verified for build in shape.npu] == [True] * (name == "v2_npu")
            assert len(shape.fallbacks) == (name == "v2_variants")
            assert shape.delegate_targets == [program.target] * len(shape.delegates)
        assert manifest["target"] in program.html()


def test_programs_saved_by_the_first_release_still_open():
    # These folders stand for users' files: add new ones, but never regenerate these.
    program = tosakit.load(FIXTURES / "v1_int8")
    assert program.delegates[0].inputs[0].dtype == np.int8
    assert sqnr(convnet()(IMAGE).detach(), program(IMAGE)) > 30
    assert program.error_report()

    program, model = tosakit.load(FIXTURES / "v1_fallback"), Accumulator().requires_grad_(False)
    assert [fallback.source.module for fallback in program.fallbacks] == ["middle"]
    first = model(X)  # It was saved after one call.
    torch.testing.assert_close(program(X), model(X))
    program.reset()
    torch.testing.assert_close(program(X), first)
