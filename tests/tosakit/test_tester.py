import copy
import importlib.util
import io
import zipfile

import pytest
import torch
from torch import nn

from lowering import registry
from tests.support import FP, INT, INT16, U55, U85, Net, module_of, sqnr
from tosakit.backends.ethos_u import VelaError
from tosakit.testing import (
    ArmTester,
    StageError,
    get_tosa_compile_spec,
    get_u55_compile_spec,
    get_u85_compile_spec,
)

aten = torch.ops.aten


def small_net():
    norm = nn.BatchNorm2d(4)
    norm.running_mean.normal_()
    return nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(64, 5))


def small_tester(target=FP, **options):
    return ArmTester(small_net(), (torch.randn(2, 3, 6, 6),), target, **options)


def lowered(tester):
    tester = tester if tester.compile_spec.target.has_float else tester.quantize()
    return tester.export().to_edge_transform_and_lower().to_executorch()


def test_each_stage_keeps_its_artifact():
    tester = small_tester(INT).quantize().export().to_edge().partition().to_executorch().serialize()
    assert isinstance(tester.get_artifact("quantize"), torch.fx.GraphModule)
    assert isinstance(tester.get_artifact("Export"), torch.export.ExportedProgram)
    assert "aten.convolution" in str(tester.get_artifact("ToEdge").exported_program().graph)
    assert "tosakit.delegate" in str(tester.get_artifact("partition").exported_program().graph)
    files = zipfile.ZipFile(io.BytesIO(tester.get_artifact()))
    assert files.read("delegate_0.tosa") == tester.get_artifact("to_executorch").delegates[0].tosa
    for stage in ("export", "to_edge", "partition", None):
        tester.run_method_and_compare_outputs(stage=stage, num_runs=2)
    tester.run_method_and_compare_outputs(reference_model=True)


def test_later_stages_read_the_scales_in_the_graph():
    tester = ArmTester(nn.ReLU(), (torch.randn(4, 4),), INT).quantize()
    module = tester.get_artifact()
    for node in module.graph.nodes:
        if "quantize_per_tensor" in str(node.target):
            node.args = (node.args[0], 0.125, 3, *node.args[3:])
    module.recompile()
    (delegate,) = tester.export().to_edge().partition().to_executorch().get_artifact().delegates
    assert [(p.scale, p.zero_point) for p in delegate.inputs + delegate.outputs] == [(0.125, 3)] * 2


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["to_edge"], r"needs export\(\)"),
        (["export", "partition"], r"needs to_edge\(\)"),
        (["export", "to_executorch"], r"needs partition\(\) or to_edge_transform_and_lower\(\)"),
        (["export", "quantize"], r"cannot run after export"),
        (["export", "to_edge", "partition"], r"needs quantize\(\)"),
        (["export", "run_method_and_compare_outputs"], "no TOSA yet"),
    ],
)
def test_a_stage_out_of_order_says_what_is_missing(stages, message):
    tester = small_tester(INT)
    with pytest.raises(StageError, match=message):
        for stage in stages:
            getattr(tester, stage)()


def test_checks_count_nodes_in_either_spelling():
    tester = small_tester().export().check_count({"torch.ops.aten.conv2d.default": 1}).to_edge()
    tester.check_count(
        {
            "torch.ops.aten.relu": 1,
            "executorch_exir_dialects_edge__ops_aten_convolution_default": 1,
            "executorch.exir.dialects.edge._ops.aten.view_copy.default": 1,
            aten.addmm.default: 1,
            "torch.ops.aten.relu_.default": 0,
        }
    )
    with pytest.raises(AssertionError, match=r"(?s)expected 2 .*found 1.*aten\.convolution"):
        tester.check_count({"torch.ops.aten.relu.default": 2})
    with pytest.raises(AssertionError, match="expected no"):
        tester.check_not(["torch.ops.aten"])
    with pytest.raises(AssertionError, match="expected at least one"):
        tester.check(["torch.ops.quantized_decomposed"])


@pytest.mark.parametrize(
    "typo",
    [
        "torch.ops.aten.rleu.default",
        "torch.ops.aten.relu.Tensor",
        "torch.ops.quantised_decomposed",
        "executorch_exir_dialects_edge__ops_aten_relu_defualt",
        "",
    ],
)
def test_a_typo_cannot_pass_check_not(typo):
    with pytest.raises(ValueError, match="neither an operator nor a namespace"):
        ArmTester(nn.ReLU(), (torch.ones(2),)).export().check_not([typo])


@pytest.mark.parametrize("target", [FP, INT])
def test_a_wrong_lowering_is_reported(monkeypatch, target):
    wrong = registry.Lowering(lambda x: x.apply("TANH"), promote=True)
    monkeypatch.setitem(registry.LOWERINGS, aten.sigmoid.default, wrong)
    tester = lowered(ArmTester(nn.Sigmoid(), (torch.randn(5, 8),), target))
    with pytest.raises(AssertionError, match=r"\d+ of 40 elements.*worst at \[.*SQNR"):
        tester.run_method_and_compare_outputs()


def test_quantized_is_also_compared_with_the_eager_module():
    x = torch.randn(8, 8)
    tester = ArmTester(nn.Linear(8, 8), (x,), INT).quantize(calibration=[(x / 10,)])
    with pytest.raises(AssertionError, match="eager module, by more than 20 dB"):
        tester.export().to_edge().partition().run_method_and_compare_outputs()


def test_eval_by_default_and_the_module_is_left_alone():
    module = small_net().train()
    before = copy.deepcopy(module.state_dict())
    inputs = (torch.randn(2, 3, 6, 6),)
    tester = lowered(ArmTester(module, inputs)).run_method_and_compare_outputs()
    assert not tester.get_artifact().state
    tester = lowered(ArmTester(module, inputs, training=True))
    tester.run_method_and_compare_outputs(num_runs=3, reference_model=True)
    assert tester.get_artifact().state["1.num_batches_tracked"] == 3
    assert module.training
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def residual(m, x):
    return (m.conv(x) + x).relu().mean((2, 3))


@pytest.mark.parametrize("target", [INT, INT16, U55, U85])
@pytest.mark.parametrize(
    "build",
    [
        lambda: (Net(residual, conv=nn.Conv2d(4, 4, 3, padding=1)), torch.randn(1, 4, 6, 6)),
        lambda: (nn.Sequential(nn.AvgPool2d(2), nn.Mish()), torch.randn(1, 3, 8, 8)),
        lambda: (nn.Softmax(-1), 2 * torch.randn(8, 20)),
        lambda: (nn.Sequential(nn.Linear(9, 30), nn.GELU(), nn.LayerNorm(30)), torch.randn(8, 9)),
        lambda: (module_of(lambda x: torch.special.airy_ai(x * 2).tanh()), torch.randn(4, 9)),
    ],
    ids=["residual", "pool", "softmax", "norm", "host"],
)
def test_within_one_step_of_the_quantized_graph(build, target):
    module, x = build()
    lowered(ArmTester(module, (x,), target)).run_method_and_compare_outputs(reference_model=True)


def test_npu_specs_compile_with_vela(monkeypatch):
    for spec in (get_u55_compile_spec(), get_u85_compile_spec()):
        (build,) = lowered(small_tester(spec)).get_artifact().npu
        assert build.cycles > 0 and build.command_stream.startswith(b"PK")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(VelaError, match="ethos-u"):
        lowered(small_tester(get_u55_compile_spec()))


def test_tosa_sequence_and_origins():
    tester = lowered(small_tester())
    tester.check_tosa_sequence(
        ["TRANSPOSE", "CONV2D", "CLAMP", "TRANSPOSE", "RESHAPE", "CONV2D", "RESHAPE"]
    )
    tester.check_tosa_origins("CONV2D", ["0", "1"]).check_tosa_origins("CLAMP", ["aten.relu"])
    with pytest.raises(AssertionError, match="to come from"):
        tester.check_tosa_origins("CONV2D", ["0"])
    with pytest.raises(AssertionError, match="found"):
        tester.check_tosa_sequence(["CONV2D"])
    tester = lowered(small_tester(INT)).check_tosa_origins("CONV2D", ["0", "1"])
    tester.check_tosa_origins("RESCALE", ["0", "1", "aten.relu"])


def test_dumps(tmp_path, capsys):
    tester = small_tester(get_tosa_compile_spec(FP, custom_path=tmp_path / "files")).export()
    tester.dump_operator_distribution().dump_dtype_distribution(print_table=False)
    printed = capsys.readouterr().out
    assert "1  torch.ops.aten.conv2d.default" in printed and "'torch.float32'" in printed
    log = tmp_path / "log.txt"
    tester.to_edge().partition().dump_artifact(log).dump_operator_distribution(log)
    assert "= CONV2D(" in log.read_text() and "2  CONV2D" in log.read_text()
    assert (tmp_path / "files" / "delegate_0.tosa").read_bytes()[4:8] == b"TOSA"


@pytest.mark.parametrize("stage", ["quantize", "export"])
def test_an_edit_to_the_quantized_graph_is_compiled(stage):
    model, x = module_of(lambda x: x.tanh()), torch.randn(4, 8)
    tester = ArmTester(model, (x,), "TOSA-1.0+INT").quantize()
    graph = (tester.export() if stage == "export" else tester).get_artifact().graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default)
    node.target = torch.ops.aten.sin.default
    graph.owning_module.recompile()
    tester = tester if stage == "export" else tester.export()
    program = tester.to_edge_transform_and_lower().to_executorch().get_artifact()
    assert sqnr(x.sin(), program(x)) > 30
