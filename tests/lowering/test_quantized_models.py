"""Models that were quantized elsewhere."""

import pytest
import torch
from torch import nn

import tosakit
from lowering.frontend.torch_private import quantized_decomposed
from tests.support import FP, INT, check_float, module_of, sqnr

quantized = quantized_decomposed()


@pytest.mark.parametrize(
    ("dtype", "stated", "levels"),
    [
        (torch.int8, (-127, 127), [-128, 0, 127]),
        (torch.int8, (-8, 7), [-128, 0, 127]),
        (torch.uint8, (0, 127), [0, 128, 255]),
        (torch.int16, (-32767, 32767), [-32768, 0, 32767]),
        (torch.int32, (-32768, 32767), [-100_000, 0, 100_000]),
    ],
)
def test_dequantize_ignores_its_stated_range(dtype, stated, levels):
    scales, zero_points = torch.tensor([0.5, 0.25, 2]), torch.zeros(3, dtype=torch.int64)

    def forward(q):
        return (
            quantized.dequantize_per_tensor(q, 0.5, 3, *stated, dtype),
            quantized.dequantize_per_channel(q, scales, zero_points, 0, *stated, dtype),
        )

    check_float(forward, torch.tensor(levels, dtype=dtype), rtol=0, atol=0)


@pytest.mark.parametrize("target", [FP, INT])
def test_dequantize_keeps_what_a_wider_quantize_gave(target):
    def forward(x):
        q = quantized.quantize_per_tensor(x, 0.5, 0, -128, 127, torch.int8)
        return quantized.dequantize_per_tensor(q, 0.5, 0, -8, 7, torch.int8)

    x = torch.tensor([-64.0, 1, 63])
    assert torch.equal(tosakit.compile(module_of(forward), (x,), target)(x), x)


@pytest.mark.filterwarnings("ignore")
def test_torchao_dynamic_activations():
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    model = nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 8)).eval()
    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    program, x = tosakit.compile(model, (torch.randn(2, 32),)), 5 * torch.randn(2, 32)
    assert program.delegates
    assert sqnr(model(x).detach(), program(x)) > 35
