"""Models that torchao has quantized compile with their own scales."""

import pytest
import torch
from torch import nn
from torchao.quantization.pt2e import allow_exported_model_train_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.testing.pt2e._xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)

import tosakit
from tests.support import BI, FP, INT, U55, Net, check_with_arm


def forward(m, x):
    y = m.stem(x)
    return m.head(m.pool((m.body(y) + y).relu()).flatten(1))


def quantized_elsewhere(qat, per_channel):
    model = Net(
        forward,
        stem=nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        body=nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6(), nn.Conv2d(8, 8, 1)),
        pool=nn.AdaptiveAvgPool2d(1),
        head=nn.Linear(8, 10),
    ).train(qat)
    x = torch.randn(2, 3, 21, 21)
    config = get_symmetric_quantization_config(is_per_channel=per_channel, is_qat=qat)
    prepare = prepare_qat_pt2e if qat else prepare_pt2e
    module = prepare(
        torch.export.export(model, (x,)).module(), XNNPACKQuantizer().set_global(config)
    )
    for _ in range(4):
        module(torch.randn_like(x))
    return allow_exported_model_train_eval(convert_pt2e(module)), x


@pytest.mark.parametrize(("qat", "per_channel"), [(False, True), (False, False), (True, True)])
def test_within_two_steps_of_the_quantized_graph(qat, per_channel):
    module, x = quantized_elsewhere(qat, per_channel)
    grids = [n.args[1:3] for n in module.graph.nodes if "dequantize_per_tensor" in str(n.target)]
    step = grids[-1][0]
    for target in (INT, BI, U55, FP):
        program = tosakit.compile(module, (x,), target, whole=True)
        check_with_arm(program, x, atol=1e-4 if target != FP else 1.01 * step)
        torch.testing.assert_close(program(x), module(x), rtol=0, atol=2.001 * step)
        if target != FP:
            (source,), (result,) = program.delegates[0].inputs, program.delegates[0].outputs
            assert (source.scale, source.zero_point) in grids
            assert (result.scale, result.zero_point) == grids[-1]


def test_unsigned_levels_and_a_layer_without_scales():
    def rounded(x, scale):
        ops, grid = torch.ops.quantized_decomposed, (scale, 100, 0, 255, torch.uint8)
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)

    x = torch.randn(4, 6)
    model = Net(lambda m, x: rounded(rounded(x, 0.03).tanh(), 0.01))
    torch.testing.assert_close(tosakit.compile(model, (x,), INT)(x), model(x), rtol=0, atol=1e-6)
    model = Net(lambda m, x: m.a(m.a(rounded(x, 0.03))), a=nn.Linear(6, 6))
    with pytest.raises(tosakit.CalibrationError, match="holds no scale for 'linear"):
        tosakit.compile(model, (x,), INT)
