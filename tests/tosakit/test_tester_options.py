"""The tester's smallest scales, and its way through quantization-aware training."""

import pytest
import torch
from torch import nn

from tests.support import INT, INT16, U55
from tests.tosakit.test_tester_verdicts import corrupt, smaller_multiplier
from tosa_ref import Op
from tosakit.testing import (
    ArmTester,
    EthosU55PipelineINT,
    QuantizationPipeline,
    Quantize,
    TosaPipelineINT,
    TOSAQuantizer,
    get_symmetric_a8w4_quantization_config,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)
from tosakit.training.weights import WeightRounding


def layers():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 8))


def checked(model, x, target, stage):
    tester = ArmTester(model, (x,), target).quantize(stage).export().to_edge_transform_and_lower()
    return tester.to_executorch().run_method_and_compare_outputs(min_sqnr=None)


def port_scales(tester):
    delegates = tester.get_artifact("to_executorch").delegates
    return [port.scale for port in (*delegates[0].inputs, *delegates[-1].outputs)]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (TosaPipelineINT, {"tosa_extensions": ["int16"]}),
        (EthosU55PipelineINT, {"a16w8_quantization": True}),
    ],
)
def test_a_smaller_scale_is_raised_to_epsilon(kind, options):
    pipeline = kind(layers(), (torch.randn(8, 16),), [], epsilon=2**-11, **options)
    pipeline.run()
    assert port_scales(pipeline.tester) == [2**-11, 2**-11]


def test_an_epsilon_below_every_scale_changes_nothing():
    model, x = layers(), torch.randn(8, 16)
    stages = (Quantize(None, get_symmetric_quantization_config(eps=eps)) for eps in (None, 1e-9))
    plain, floored = (checked(model, x, INT, stage).get_artifact() for stage in stages)
    assert plain.delegates[0].tosa == floored.delegates[0].tosa


def test_a_part_has_its_own_epsilon_and_another_stays_in_float():
    quantizer = TOSAQuantizer().set_global(get_symmetric_a16w8_quantization_config())
    quantizer.set_module_name("2", get_symmetric_a16w8_quantization_config(epsilon=2**-11))
    quantizer.set_module_type(nn.Tanh, None)
    tester = checked(layers(), torch.randn(8, 16), INT16, Quantize(quantizer))
    first, last = port_scales(tester.check_count({"aten.tanh": 1}))
    assert first < last == 2**-11


@pytest.mark.filterwarnings("ignore")
def test_eps_is_also_the_smallest_scale_of_weights():
    layer = nn.Linear(16, 8)
    stage = Quantize(None, get_symmetric_quantization_config(is_per_channel=False, eps=2**-5))
    (delegate,) = checked(layer, torch.randn(8, 16), INT, stage).get_artifact().delegates
    (conv,) = (node for node in delegate.graph().nodes if node.op == Op.CONV2D)
    assert abs(conv.inputs[1].array).max() == (layer.weight.abs().max() * 2**5).round()


@pytest.mark.filterwarnings("ignore")
def test_a_fault_is_still_found_with_raised_scales(monkeypatch):
    corrupt(monkeypatch, Op.RESCALE, smaller_multiplier)
    stage = Quantize(None, get_symmetric_a16w8_quantization_config(epsilon=2**-10))
    with pytest.raises(AssertionError, match="rounding explains"):
        checked(layers(), torch.randn(64, 16), INT16, stage)


@pytest.mark.parametrize(
    ("target", "stage"),
    [
        (U55, lambda: Quantize(is_qat=True)),
        (
            f"{INT}+int4",
            lambda: Quantize(None, get_symmetric_a8w4_quantization_config(is_qat=True)),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_qat_compiles_the_students_weights(monkeypatch, target, stage):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    x = torch.randn(2, 3, 8, 8)
    checked(model, x, target, stage())
    monkeypatch.setattr(WeightRounding, "integers_of", lambda _, levels, __: -levels.round())
    with pytest.raises(AssertionError, match="rounding explains"):
        checked(model, x, target, stage())


def test_the_quantization_pipeline_stops_after_export():
    quantizer = TOSAQuantizer(INT16).set_global(get_symmetric_a16w8_quantization_config())
    pipeline = QuantizationPipeline(layers(), (torch.randn(8, 16),), quantizer)
    pipeline.run()
    assert pipeline.tester.check("torch.ops.quantized_decomposed").cur == "export"
    with pytest.raises(ValueError, match="qspecs"):
        QuantizationPipeline(layers(), (torch.randn(8, 16),), quantizer, qspecs={"aten.tanh": {}})
