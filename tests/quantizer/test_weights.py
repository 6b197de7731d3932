"""What is kept of the structure in a model's weights, and how 4-bit weights are rounded."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

import tosa_ref
import tosakit
from tests.support import INT, check_integer, sqnr


def convolutions(program):
    nodes = tosa_ref.load(program.delegates[0].tosa).graph.nodes
    return [node for node in nodes if node.op == "CONV2D"]


def smooth_images(count, channels):
    """Neighbouring pixels are alike and channels are not, so both ways of fitting weights pay."""
    sizes = torch.logspace(-1, 1, channels)[:, None, None]
    coarse = torch.randn(count, channels, 4, 4) * sizes
    return [(x[None],) for x in functional.interpolate(coarse, (16, 16), mode="bilinear")]


def two_layers():
    norms = [nn.BatchNorm2d(16) for _ in range(2)]
    for norm in norms:
        nn.init.uniform_(norm.weight, 0.1, 3)
    first, second = (nn.Conv2d(16, 16, 3, padding=1) for _ in range(2))
    return nn.Sequential(first, norms[0], nn.ReLU(), second, norms[1]).eval(), (first, second)


@pytest.mark.parametrize("bits", [8, 4])
@torch.no_grad()
def test_pruned_weights_stay_zero(bits):
    model, layers = two_layers()
    for layer in layers:
        layer.weight *= torch.rand_like(layer.weight) < 0.5
    x, *data = smooth_images(9, 16)
    options = {"precision": {nn.Conv2d: tosakit.Precision(weight_bits=bits)}, "min_sqnr": None}
    decibels = 30 if bits == 8 else 14
    program = check_integer(
        model, *x, target=INT + "+int4", calibration=data, decibels=decibels, **options
    )
    for layer, conv in zip(layers, convolutions(program), strict=True):
        assert not conv.inputs[1].array[layer.weight.permute(0, 2, 3, 1) == 0].any()


@pytest.mark.parametrize("by_output", [False, True])
@torch.no_grad()
def test_clustered_weights_keep_their_few_values(by_output):
    model, layers = two_layers()
    for layer in layers:
        palettes = torch.randn(16 if by_output else 1, 12).expand(16, 12) / 10
        choices = torch.randint(12, (16, 144))
        # Half of the outputs lack some of the values, and so have another largest weight.
        choices[::2] %= 8
        layer.weight.copy_(palettes.gather(1, choices).view_as(layer.weight))
    x, *data = smooth_images(9, 16)
    for conv in convolutions(check_integer(model, *x, calibration=data, decibels=28)):
        groups = conv.inputs[1].array.reshape(16 if by_output else 1, -1)
        assert max(np.unique(group).size for group in groups) <= 12


@torch.no_grad()
def test_rare_large_weights_saturate_at_four_bits():
    layer = nn.Linear(512, 32, bias=False)
    layer.weight.normal_().scatter_(1, torch.randint(512, (32, 1)), 7.0)
    x, *data = [(torch.randn(64, 512),) for _ in range(5)]
    precision = {nn.Linear: tosakit.Precision(weight_bits=4)}
    program = tosakit.compile(
        layer, x, INT + "+int4", calibration=data, precision=precision, min_sqnr=None
    )
    unclipped = functional.linear(*x, layer.weight.round())
    assert sqnr(layer(*x), program(*x)) > sqnr(layer(*x), unclipped) + 1.5


@pytest.mark.parametrize("extensions", ["+int4", "+int16+int4", ""])
def test_groups_from_torchao_keep_their_integers_where_the_target_has_int4(extensions):
    layer = nn.Linear(96, 16)
    quantize_(layer, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    program = check_integer(layer, torch.randn(8, 96), target=INT + extensions, decibels=27)
    weights = list(dict.fromkeys(conv.inputs[1] for conv in convolutions(program)))
    assert [weight.dtype.bits for weight in weights] == ([4] * 3 if extensions else [8])
    if extensions:
        stored = np.concatenate([weight.array.reshape(16, 32) for weight in weights], 1)
        np.testing.assert_array_equal(stored, layer.weight.qdata.clamp(min=-7))


@pytest.mark.parametrize("extensions", ["+int4", "+int16+int4"])
@torch.no_grad()
def test_four_bit_layers_can_be_given_wider_activations(extensions):
    layer = nn.Linear(64, 16)
    layer.weight.copy_(torch.randint(-7, 8, (16, 64)))
    precision = {nn.Linear: tosakit.Precision(weight_bits=4)}
    options = {"target": INT + extensions, "precision": precision, "min_sqnr": 55, "decibels": 50}
    program = check_integer(layer, torch.randn(8, 64), **options)
    assert [conv.inputs[1].dtype.bits for conv in convolutions(program)] == [4, 4]
