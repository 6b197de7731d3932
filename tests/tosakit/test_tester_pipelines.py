"""ExecuTorch's pipeline classes, stage objects and pytest helpers."""

import unittest
from contextlib import suppress

import numpy as np
import pytest
import torch
from torch import nn

import tosakit
from tests.support import FP, INT, INT16, module_of
from tosakit import testing as common
from tosakit.testing import (
    ArmQuantizer,
    ArmTester,
    EthosU55PipelineINT,
    EthosU85PipelineINT,
    OpNotSupportedPipeline,
    Quantize,
    TosaPipelineFP,
    TosaPipelineINT,
    VgfPipeline,
    get_symmetric_a8w4_quantization_config,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)

EDGE = "executorch_exir_dialects_edge__ops_aten_"
LINEAR = "torch.ops.aten.linear.default"


def linear(kind=TosaPipelineINT, aten_op=LINEAR, **options):
    inputs = (torch.randn(8, 16),)
    return kind[tuple[torch.Tensor]](
        nn.Linear(16, 8), inputs, aten_op, EDGE + "addmm_default", **options
    )


def program_of(pipeline):
    pipeline.run()
    return pipeline.tester.get_artifact("to_executorch")


@common.XfailIfNoCorstone300
@common.parametrize(
    "kind",
    {
        "fp": TosaPipelineFP,
        "int": TosaPipelineINT,
        "u55": EthosU55PipelineINT,
        "u85": EthosU85PipelineINT,
    },
)
def test_a_pipeline_gives_the_files_of_compile(kind):
    pipeline = linear(kind)
    program, tester = program_of(pipeline), pipeline.tester
    inputs, model = pipeline.test_data, tester.get_artifact("initial_model")
    data = [inputs] if tester.is_quantized() else None
    compiled = tosakit.compile(model, inputs, tester.compile_spec.target, calibration=data)
    assert program.delegates[0].tosa == compiled.delegates[0].tosa


@common.SkipIfNoModelConverter
@pytest.mark.parametrize("quantize", [True, False])
def test_the_vgf_pipeline_makes_its_checks_before_it_may_skip(quantize):
    pipeline = linear(VgfPipeline, quantize=quantize)
    with suppress(unittest.SkipTest):
        pipeline.run()
    port = pipeline.tester.get_artifact("to_executorch").delegates[0].inputs[0]
    assert (port.scale is not None) == quantize
    pipeline = linear(VgfPipeline, quantize=quantize)
    pipeline.add_stage(pipeline.tester.check_tosa_count, {"CONV2D": 2})
    with pytest.raises(AssertionError, match="expected 2 CONV2D"):
        pipeline.run()


def test_stages_can_be_edited():
    pipeline = linear(aten_op="torch.ops.aten.relu.default", use_to_edge_transform_and_lower=False)
    calls = []
    pipeline.change_args("check.aten", [LINEAR]).count_tosa_ops({"CONV2D": 1, "TABLE": 0})
    pipeline.add_stage_after(
        "partition", pipeline.tester.check_dtype_count, {"CONV2D": {"INT32": 1}}
    )
    assert pipeline.pop_stage(-1).id == "run_method_and_compare_outputs"
    pipeline.add_stage(calls.append, "last").add_stage(calls.append, "first", pos=0)
    pipeline.run()
    assert calls == ["first", "last"] and pipeline.find_pos("append.1") == 0
    with pytest.raises(ValueError, match="'int32' is not a TOSA type"):
        pipeline.tester.check_dtype_count({"CONV2D": {"int32": 0}})
    with pytest.raises(ValueError, match=r"no stage 'serialise'.*check\.aten"):
        pipeline.pop_stage("serialise")
    with pytest.raises(ValueError, match="already has"):
        pipeline.add_stage(pipeline.tester.export)


def test_a_failure_names_its_stage():
    with pytest.raises(AssertionError, match=r"(?s)at least one.*stage 'check\.aten'"):
        linear(aten_op="torch.ops.aten.relu.default").run()
    with pytest.raises(AssertionError, match="relative error"):
        linear(frobenius_threshold=1e-4).run()


def test_operators_on_the_host_are_seen_by_their_edge_names():
    model, inputs = nn.Linear(4, 4).double(), (torch.randn(2, 4).double(),)
    OpNotSupportedPipeline(model, inputs, {EDGE + "addmm_default": 1}).run()
    tester = ArmTester(model, inputs, FP).export().to_edge_transform_and_lower()
    with pytest.raises(AssertionError, match="expected no"):
        tester.check_not([EDGE + "addmm_default"])
    with pytest.raises(ValueError, match="neither an operator"):
        tester.check_not([EDGE + "admm_default"])
    with pytest.raises(AssertionError, match="expected 1"):
        OpNotSupportedPipeline(nn.ReLU(), (torch.ones(2),), {EDGE + "relu_default": 1}).run()


def test_a_typo_only_warns_if_nothing_is_on_the_host():
    with pytest.warns(UserWarning, match="neither an operator"):
        TosaPipelineFP(nn.ReLU(), (torch.ones(2),), [], EDGE + "rleu_default").run()


def test_a_quantized_operator_is_found_by_what_executorch_makes_of_it():
    tester = ArmTester(module_of(lambda x: x.sqrt() >= 0.5), (torch.rand(4),), INT)
    tester.quantize().export().check(["aten.pow.Tensor_Scalar", "aten.ge.Tensor", "aten.ge.Scalar"])
    with pytest.raises(AssertionError, match="at least one"):
        tester.check(["aten.gt.Tensor"])


def test_quantization_settings_are_honoured():
    (wide,) = program_of(linear(tosa_extensions=["int16"])).delegates
    assert wide.inputs[0].dtype == np.int16
    for per_channel in (True, False):
        (delegate,) = program_of(linear(per_channel_quantization=per_channel)).delegates
        rescales = [node for node in delegate.graph().nodes if node.op == "RESCALE"]
        assert any(node.attrs["per_channel"] for node in rescales) == per_channel
    pipeline = linear(tosa_extensions=["int4"], frobenius_threshold=0.3)
    pipeline.quantizer.set_global(get_symmetric_a8w4_quantization_config())
    (delegate,) = program_of(pipeline).delegates
    (conv,) = (node for node in delegate.graph().nodes if node.op == "CONV2D")
    assert conv.inputs[1].dtype.name == "INT4"


def test_a_stage_object_sets_parts_of_a_model_and_its_data():
    x, config = torch.randn(4, 8), get_symmetric_quantization_config()
    quantizer = ArmQuantizer().set_io(config).set_module_type(nn.Tanh, None)
    stage = Quantize(quantizer, config, calibration_samples=[(x,), (x * 2,)])
    tester = ArmTester(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), (x,), INT16).quantize(stage)
    tester.export().to_edge().partition().run_method_and_compare_outputs()
    program = tester.to_executorch().check_count({"aten.tanh": 1}).get_artifact()
    port = program.delegates[0].inputs[0]
    assert port.dtype == np.int8 and port.scale * 255 > 2 * (x.max() - x.min())


def quantized_with(quantizer):
    return ArmTester(nn.Tanh(), (torch.randn(4),), INT16).quantize(Quantize(quantizer))


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: get_symmetric_quantization_config(act_qmin=-127), "act_qmin"),
        (lambda: linear(common.CortexMPipelineINT, target=INT), "no Cortex-M"),
        (lambda: Quantize(object()), "quantizer from tosakit"),
        (lambda: linear(dynamic_shapes=({0: 4},)), "dynamic_shapes"),
        (lambda: linear(a_tol=1), "a_tol"),
        (lambda: linear(TosaPipelineFP, transform_passes=[print]), "transform_passes"),
        (lambda: linear(VgfPipeline, vgf_compiler_flags="--fast"), "compiler_flags"),
        (lambda: linear(tosa_extensions=["int16"], epsilon=-0.5), "epsilon"),
        (lambda: common.get_u55_compile_spec(extra_flags="--fast"), "extra_flags"),
        (
            lambda: quantized_with(
                ArmQuantizer().set_io(get_symmetric_a16w8_quantization_config())
            ),
            "set_io",
        ),
        (
            lambda: linear().tester.run_method_and_compare_outputs(target_board="corstone-300"),
            "board",
        ),
        (lambda: common.is_option_enabled("fast_fvp", True), "fast_fvp"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(use, name):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=name):
        use()


def test_parametrize_marks_cases_by_name():
    mark = common.parametrize(
        "x", {"a": 1, "b": 2, "c": 3}, xfails={"a": ("why", KeyError)}, skips={"b": "slow"}
    )
    a, b, c = mark.args[1]
    assert (a.id, a.values, c.marks) == ("a", (1,), ())
    assert a.marks[0].kwargs == {"reason": "why", "raises": KeyError, "strict": True}
    assert b.marks[0].name == "skip"
