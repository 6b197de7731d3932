import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import tosakit
from tests.support import FP, INT, U55, module_of
from tests.tosakit import samples
from tests.tosakit.samples import FIXTURES, HOSTILE, Accumulator, convolution_file, file_of, ramp
from tosa_ref import DType, const, make, placeholder
from tosa_ref.ir.text import all_graphs
from tosakit.inspection.report.folding import fold
from tosakit.inspection.summary import Inspected, macs

PUBLIC = sorted((Path(__file__).parents[3] / "shared" / "public").glob("*.tosa"))


def written(data, name="a.tosa"):
    Path(name).write_bytes(data)
    return name


@pytest.mark.parametrize(("version", "needs"), [("1.0", "TOSA-1.0+FP"), ("0.80", "TOSA-0.80+MI")])
def test_figures(cli, version, needs):
    summary = json.loads(cli("inspect", written(convolution_file(version=version)), "--json").out)
    assert summary["version"].startswith(version)
    assert summary["needs"] == needs
    assert summary["inputs"] == [{"name": "x", "dtype": "fp32", "shape": [1, 8, 8, 3]}]
    assert summary["outputs"] == [{"name": "y", "dtype": "fp32", "shape": [1, 6, 6, 4]}]
    assert summary["operators"] == {"CONV2D": 1, "CLAMP": 1}
    assert summary["macs"] == 6 * 6 * 4 * 27
    assert 0 <= summary["weight_bytes"] - 4 * (4 * 27 + 4) <= 8  # 1.0 adds the zero points
    assert summary["peak_live_bytes"] == 4 * (8 * 8 * 3 + 6 * 6 * 4)


def test_macs_of_each_product():
    def ones(*shape):
        return const(np.ones(shape), DType.FP32)

    x, window = ones(1, 5, 5, 2), {"pad": (0,) * 4, "stride": (1, 1), "dilation": (1, 1)}
    assert macs(make("DEPTHWISE_CONV2D", x, ones(3, 3, 2, 2), ones(4), **window)) == 9 * 4 * 9
    spread = make("TRANSPOSE_CONV2D", x, ones(4, 3, 3, 2), ones(4), out_pad=(0,) * 4, stride=(2, 2))
    assert macs(spread) == 25 * 2 * 4 * 9
    assert macs(make("MATMUL", ones(2, 3, 4), ones(2, 4, 5))) == 2 * 3 * 4 * 5


def test_the_listing_has_shapes_attributes_and_origins(cli):
    out = cli("inspect", written(convolution_file()), "--list").out
    (line,) = [line for line in out.splitlines() if "= CONV2D(" in line]
    assert all(part in line for part in ("[1, 6, 6, 4]", "stride=[1, 1]", "block.conv net.py:12"))


def test_a_check_against_a_target(cli):
    name = written(convolution_file())
    assert "TOSA-1.0+FP takes this file" in cli("inspect", name, "-t", "TOSA-1.0+FP").out
    refused = cli("inspect", name, "-t", "TOSA-1.0+INT", "--list", status=1)
    assert "CONV2D 'block.conv'" in refused.out and "^^^ CLAMP of fp32 needs +FP" in refused.out
    assert "is TOSA 1.0, not 0.80" in cli("inspect", name, "-t", "TOSA-0.80+MI", status=1).err
    assert "unknown target" in cli("inspect", name, "-t", "gpu", status=1).err


def test_an_invalid_file_shows_what_can_be_read(cli):
    outcome = cli("inspect", written(samples.illegal_file()), "--list", status=1)
    lines = outcome.out.splitlines()
    assert "= ABS(" in lines[lines.index("  ^^^ TOSA 1.0 has no ABS of int8") - 1]
    assert "INVALID at operator 1" in outcome.out and "a.tosa is invalid" in outcome.err

    *_, last, mark = cli(
        "inspect", written(samples.unreadable_file()), "-l", status=1
    ).out.splitlines()
    assert "= EXP(" in last and mark.startswith("  ^^^ reading stopped: EXP")
    assert json.loads(cli("inspect", "a.tosa", "--json", status=1).out)["fault"]["operator"] == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "empty"), (b"PK\x03\x04....", "zip"), (convolution_file()[:40], "")],
    ids=["empty", "zip", "cut"],
)
def test_other_files_get_one_line(cli, data, message):
    outcome = cli("inspect", written(data), status=1)
    assert outcome.err.startswith("error: ") and outcome.err.count("\n") == 1
    assert message in outcome.err


def test_a_diff_finds_operators_weights_and_wiring(cli):
    def diff(old, new, *options):
        return cli("inspect", written(old), "--diff", written(new, "b.tosa"), *options).out

    base = convolution_file()
    assert diff(base, base) == "The operators and constants are the same.\n"
    shorter = json.loads(diff(base, convolution_file(clamped=False), "--json"))
    assert shorter["operators"] == {"CLAMP": [1, 0]}
    assert [line[0] for line in shorter["lines"] if "CLAMP" in line] == ["-"]
    reweighted = diff(base, convolution_file(weight=2.0)).splitlines()
    assert [line[0] for line in reweighted if "CONV2D" in line] == ["-", "+"]

    a, b = (placeholder(name, DType.FP32, (2,)) for name in "ab")
    swapped = (file_of([a, b], [make("SUB", *pair)]) for pair in ((a, b), (b, a)))
    assert "connected differently" in diff(*swapped)


def test_names_stay_text_in_the_terminal(cli):
    name = written(convolution_file(name=HOSTILE, module=HOSTILE))
    out = cli("inspect", name, "--list", "-t", "TOSA-1.0+INT", status=1).out
    assert "[red]$data\\x1b[2J:smile:\\n" in out
    assert json.loads(cli("inspect", name, "--json").out)["inputs"][0]["name"] == HOSTILE


def test_saved_programs(cli):
    out = cli("inspect", FIXTURES / "v1_int8").out
    assert all(part in out for part in ("TOSA-1.0+INT", "zero point", "least accurate layers"))
    shown = json.loads(cli("inspect", FIXTURES / "v1_fallback", "--json").out)
    assert len(shown["delegates"]) == 2
    assert shown["fallbacks"][0]["reason"] in cli("inspect", FIXTURES / "v1_fallback").out
    assert "no manifest.json" in cli("inspect", ".", status=1).err


def test_a_faulty_file_has_partial_figures_or_no_page(cli):
    assert "2 (partial)" in cli("inspect", written(samples.unreadable_file()), status=1).out
    assert json.loads(cli("inspect", "a.tosa", "--json", status=1).out)["partial"]
    assert "partial" not in cli("inspect", written(convolution_file())).out
    assert "no page was written" in cli("inspect", written(b""), "--html", "p.html", status=1).err
    assert not Path("p.html").exists()


def test_totals_and_costs_are_those_of_the_builds(cli):
    x = ramp(2, 4)
    program = tosakit.compile(Accumulator(), (x,), U55, calibration=[(x,)], keep_on_host=["middle"])
    program.save("out")
    shown, text = json.loads(cli("inspect", "out", "--json").out), cli("inspect", "out").out
    totals, cycles = shown["totals"], sum(build.cycles for build in program.npu)
    assert len(program.npu) == 2 and totals["estimates"]["cycles"] == cycles
    assert totals["estimates"]["sram_bytes"] == max(build.sram_bytes for build in program.npu)
    assert totals["verified"] is True and shown["accuracy"]["sqnr"] == program.accuracy.sqnr
    layers = [(layer.cycles, layer.name) for build in program.npu for layer in build.layers]
    assert (shown["layers"][0]["cycles"], shown["layers"][0]["name"]) == max(layers)
    assert all(part in text for part in (f"{cycles:,}", f"{program.accuracy.sqnr:.1f} dB"))
    assert shown["classes"]["first"] == "Linear" and shown["classes"][""] == "Accumulator"
    assert tosakit.load("out").contents.classes == shown["classes"]


def test_memory_is_shown_against_the_budget_and_ranked(cli):
    x, target = ramp(1, 3, 24, 24), tosakit.Target.ethos_u(U55, sram_bytes=200 << 10)
    program = tosakit.compile(samples.bottleneck(), (x,), target, calibration=[(x,)], min_sqnr=None)
    program.save("out")
    memory, text = (
        json.loads(cli("inspect", "out", "--json").out)["memory"],
        cli("inspect", "out").out,
    )
    assert memory["footprint"]["sram_bytes"] == program.footprint.sram_bytes
    assert memory["budget"] == {"sram_bytes": 200 << 10}
    peak = memory["peak"]
    assert peak["sram_bytes"] == max(step["sram_bytes"] for step in memory["steps"])
    assert peak["sram_bytes"] == sum(live["bytes"] for live in peak["live"])
    assert f"{program.footprint.sram_bytes / 1024:.1f} KiB of 200.0 KiB" in text
    assert re.search(r"layers by flash +size\n +head ", text)
    assert re.search(rf"in SRAM at the peak.*\n +{peak['live'][0]['owner']} ", text)
    assert "peak live memory" not in text
    assert "if nothing is fused" in cli("inspect", "out/delegate_0.tosa").out


def test_a_saved_program_has_its_errors_or_says_why_not(cli):
    x = ramp(1, 2, 6, 6)
    program = tosakit.compile(samples.convnet(), (x,), INT, calibration=[(x,)])
    program.save("bare", errors=False)
    assert "error was not saved" in cli("inspect", "bare").out
    program.save("out")
    assert "least accurate layers" in cli("inspect", "out").out
    assert tosakit.load("out").error_report() == program.error_report()
    assert "memory of each step was not saved" in cli("inspect", FIXTURES / "v2_npu").out


@pytest.mark.parametrize(("largest", "bits"), [(3, 3), (7, 4), (8, 5), (31, 6), (64, 8)])
def test_a_weights_width_comes_from_its_values(largest, bits):
    x = placeholder("x", DType.INT8, (1, 1, 1, 2))
    weights, bias = const([[[[largest, -1]]]], DType.INT8), const([0], DType.INT32)
    y = make("CONV2D", x, weights, bias, pad=(0,) * 4, stride=(1, 1), dilation=(1, 1))
    (widths,) = Inspected.of("a.tosa", file_of([x], [y])).widths.values()
    assert str(widths) == f"a8 w{bits}"


@pytest.mark.parametrize("target", [INT, f"{INT}+int16"])
def test_16_bits_show_as_such_even_if_they_run_as_two_bytes(cli, target):
    x = ramp(1, 4, 8)
    options = {"calibration": [(x,)], "min_sqnr": None}
    layer = samples.transformer().layers[0]
    # A user can ask for 16 bits only with +int16, so the search is made to choose them.
    options["min_sqnr"] = tosakit.compile(layer, (x,), target, **options).accuracy.sqnr + 6
    tosakit.compile(layer, (x,), target, **options).save("out")
    rows = {row["name"]: row for row in json.loads(cli("inspect", "out", "--json").out)["widths"]}
    linear = [rows[name] for name in ("linear1", "linear2") if rows[name]["widened"]]
    assert [16] in [row["activation_bits"] for row in linear]


def test_without_an_npu_layers_are_ranked_by_macs(cli):
    shown = json.loads(cli("inspect", FIXTURES / "v1_int8", "--json").out)
    ranked = [(layer["name"], layer["macs"]) for layer in shown["layers"]]
    assert ranked == [("0", 4 * 4 * 4 * 18), ("4", 64 * 3)]
    assert shown["delegates"][0]["vela"] is None and shown["classes"] == {}


def test_a_function_is_not_merged_with_a_module_of_its_name():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.linear = nn.Parameter(ramp(8, 8)), nn.Linear(8, 8)

        def forward(self, x):
            return self.linear(nn.functional.linear(x, self.weight).relu())

    x = ramp(4, 8)
    program = tosakit.compile(Model().eval(), (x,), U55, calibration=[(x,)])
    nodes = {layer.name: layer.node for layer in program.error_report()}
    assert (nodes["linear()"], nodes["linear"]) == ("linear", "linear_1")
    assert {"linear", "linear()"} <= {layer.name for layer in program.npu[0].layers}


def test_source_lines_are_never_in_pytorch():
    def files(model, x):
        graph = tosakit.compile(model, (x,), f"{FP}+controlflow").delegates[0].graph()
        return {o.file for inner in all_graphs(graph) for n in inner.nodes for o in n.origins}

    assert files(samples.convnet(), ramp(1, 2, 6, 6)) == {""}
    in_loop = files(module_of(samples.looping), ramp(4))
    assert in_loop and in_loop <= {"samples.py", "support.py"}


@pytest.mark.parametrize(
    ("model", "shape", "target", "options"),
    [
        (Accumulator, (2, 4), f"{INT}+variable", {}),
        (Accumulator, (2, 4), INT, {"keep_on_host": ["middle"]}),
        (samples.convnet, (1, 2, 6, 6), U55, {"keep_on_host": ["aten.relu", "aten.flatten"]}),
        (samples.convnet, (1, 2, 6, 6), INT, {"nhwc_io": True}),
        (samples.convnet, (1, 2, 6, 6), f"{INT}+int16", {"min_sqnr": 47}),
    ],
)
def test_every_row_of_the_page_has_a_place(model, shape, target, options):
    x = ramp(*shape)
    text = tosakit.compile(model(), (x,), target, calibration=[(x,)], **options).html()
    (view,) = json.loads(re.search(r'type="application/json">(.*)</script>', text)[1])["views"]
    rows = [*view["errors"], *view["costs"], *view["fallbacks"], *view["widths"]]
    if memory := view["memory"]:
        rows += [row for row in memory["layers"] if row["name"] != "(ports)"] + memory["tensors"]
    assert view["widths"] or "min_sqnr" not in options
    assert rows and [row for row in rows if not row["at"]] == []


def test_a_module_that_is_entered_again_gets_another_block():
    modules = ["a.x", "a.y", "b", "a.x", "a.x"]
    boxes = [
        {"op": "ABS", "family": "math", "module": module, "reads": [index - 1] * bool(index)}
        for index, module in enumerate(modules)
    ]
    items = fold(boxes, {})
    assert [item["path"] for item in items[5:] if item["parent"] is None] == ["a", "b", "a.x"]
    assert [items[box["parent"]]["path"] for box in boxes] == modules
    assert boxes[0]["parent"] != boxes[3]["parent"] == boxes[4]["parent"]


def test_inspecting_and_running_a_file_import_no_torch(tmp_path):
    (tmp_path / "a.tosa").write_bytes(convolution_file())
    np.save(tmp_path / "x.npy", np.ones((1, 8, 8, 3)))
    for arguments in (
        ["inspect", FIXTURES / "v1_fallback", "--html", "p.html"],
        ["run", "a.tosa", "x.npy"],
    ):
        command = [sys.executable, "-X", "importtime", "-m", "tosakit", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        imported = {line.split()[-1] for line in done.stderr.splitlines()}
        assert "tosa_ref" in imported and "torch" not in imported


def test_every_file_at_hand_inspects_and_runs(cli):
    for path in [*FIXTURES.glob("*/*.tosa"), *PUBLIC]:
        summary = json.loads(cli("inspect", path, "--json").out)
        assert summary["inputs"]
        if "lstm" not in path.name:
            dtypes = {"fp32": float, "fp16": float, "int8": int, "int16": int}
            np.savez("x.npz", *(np.ones(p["shape"], dtypes[p["dtype"]]) for p in summary["inputs"]))
            cli("run", path, "x.npz", "-o", "y.npz")
            shapes = [list(array.shape) for array in np.load("y.npz").values()]
            assert shapes == [port["shape"] for port in summary["outputs"]]
