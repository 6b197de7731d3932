"""Models from PyTorch's eager and FX QAT compile with their own scales."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize
from torch.ao.quantization.quantize_fx import prepare_qat_fx

import tosakit
from tests.quantizer.test_weights import convolutions
from tests.support import FP, INT, U55, Net, check_with_arm, module_of

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*(torch.ao.quantization|reduce_range)")
aten = torch.ops.aten
SCALE, POINT = torch.tensor([0.03]), torch.tensor([100], dtype=torch.int32)
SCALES, POINTS = torch.tensor([0.01, 0.02, 0.05]), torch.tensor([0, 30, -90], dtype=torch.int32)
FORMS = {
    "numbers": lambda x: torch.fake_quantize_per_tensor_affine(x, 0.3, 0, -8, 7),
    "tensors": lambda x: torch.fake_quantize_per_tensor_affine(x, SCALE, POINT, 0, 255),
    "cachemask": lambda x: aten.fake_quantize_per_tensor_affine_cachemask(x, 0.1, 3, 0, 15)[0],
    "flag": lambda x: aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
        x, SCALE, POINT, torch.ones(1, dtype=torch.long), 0, 255
    )[0],
    "learnable": lambda x: aten._fake_quantize_learnable_per_tensor_affine(
        x, SCALE, POINT + 0.7, 0, 255
    ),
    "channels": lambda x: torch.fake_quantize_per_channel_affine(x, SCALES, POINTS * 0, 1, -99, 99),
    "zero points": lambda x: aten.fake_quantize_per_channel_affine_cachemask(
        x, SCALES, POINTS, 1, -128, 127
    )[0],
    "learnable channels": lambda x: aten._fake_quantize_learnable_per_channel_affine(
        x, SCALES, POINTS + 0.7, 1, -128, 127
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_rounds_as_pytorch_does(form):
    model, x = module_of(FORMS[form]), torch.randn(8, 3, 5) * 2
    program = tosakit.compile(model, (x,), FP, whole=True)
    check_with_arm(program, x)
    torch.testing.assert_close(program(x), model(x))
    if "channels" in form or form == "zero points":
        data = {"calibration": [(x,)], "precision": {"": 16}}
        program = tosakit.compile(model, (x,), INT + "+int16", whole=True, **data)
        # The input's own rounding moves a few values to the next level.
        assert torch.isclose(program(x), model(x), atol=2e-3).float().mean() > 0.9
    else:
        torch.testing.assert_close(tosakit.compile(model, (x,), INT, whole=True)(x), model(x))


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10)
    nn.init.uniform_(layers[1].weight, -2, 2)
    return nn.Sequential(*layers)


def eager(qconfig):
    model = quantization.fuse_modules_qat(network(), ["0", "1", "2"])
    model = nn.Sequential(quantization.QuantStub(), model, quantization.DeQuantStub())
    model.qconfig = qconfig
    return quantization.prepare_qat(model)


def learnable():
    observer = quantization.MovingAverageMinMaxObserver
    signed = {"quant_min": -128, "quant_max": 127, "dtype": torch.qint8}
    weight = {**signed, "qscheme": torch.per_tensor_symmetric}
    make = _LearnableFakeQuantize.with_args
    return eager(quantization.QConfig(make(observer=observer), make(observer=observer, **weight)))


MODELS = {
    "eager": lambda: eager(quantization.get_default_qat_qconfig("x86", version=0)),
    "fused": lambda: eager(quantization.get_default_qat_qconfig("qnnpack")),
    "learnable": learnable,
    "fx": lambda: prepare_qat_fx(
        network(), quantization.get_default_qat_qconfig_mapping("x86"), (torch.randn(4, 3, 6, 6),)
    ),
}


@pytest.mark.parametrize("flow", MODELS)
@torch.no_grad()
def test_a_model_from_qat_needs_no_calibration(flow):
    model, x = MODELS[flow](), torch.randn(4, 3, 6, 6)
    with pytest.raises(ValueError, match="has no scale yet"):
        tosakit.compile(model.eval(), (x,), INT)
    for _ in range(4):
        model.train()(torch.randn_like(x))
    # The model is compiled with its observers on, which must neither run nor become state.
    before = copy.deepcopy(model.state_dict())
    frozen = copy.deepcopy(model.eval()).apply(quantization.disable_observer)
    for module in frozen.modules():
        if isinstance(module, _LearnableFakeQuantize):
            module.toggle_observer_update(False)
    step = [m for m in frozen.modules() if hasattr(m, "fake_quant_enabled")][-1].scale.item()
    for target in (INT, U55):
        program = tosakit.compile(model, (x,), target, whole=True)
        check_with_arm(program, x)
        assert program.delegates[0].outputs[0].scale == pytest.approx(step)
        assert len(program.delegates[0].inputs) == 1
        torch.testing.assert_close(program(x), frozen(x), rtol=0, atol=1.001 * step)
        assert torch.isclose(program(x), frozen(x)).float().mean() > 0.8
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("zero_point", [128, 40, 230])
def test_weights_keep_their_integers_whatever_their_zero_point(target, zero_point):
    levels = torch.randint(256, (6, 32)) - zero_point

    def forward(m, x):
        weight = torch.fake_quantize_per_tensor_affine(m.weight, 0.01, zero_point, 0, 255)
        y = nn.functional.linear(
            torch.fake_quantize_per_tensor_affine(x, 0.03, 5, -128, 127), weight
        )
        return torch.fake_quantize_per_tensor_affine(y, 0.2, 0, -128, 127)

    model, x = Net(forward, weight=levels * 0.01), torch.randn(8, 32)
    program = tosakit.compile(model, (x,), target, whole=True)
    check_with_arm(program, x)
    (conv,) = convolutions(program)
    stored = conv.inputs[1].array.reshape(6, 32).astype(int)
    np.testing.assert_array_equal(stored - conv.attrs["weight_zp"], levels)
    torch.testing.assert_close(program(x), model(x), rtol=0, atol=0.201)
