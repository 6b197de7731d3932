"""Convolutions, pools, resizing, norms, attention and recurrent layers."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export.experimental import _export_forward_backward

import tosakit
from tests.support import FP, MI, Net, check_float, check_integer, check_with_arm, counts

LAYERS = {
    "conv1d same": (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=3, groups=2), (2, 4, 11)),
    "conv2d reflect": (lambda: nn.Conv2d(2, 4, 3, 2, 2, padding_mode="reflect"), (2, 7, 8)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2, (1, 2, 3), 1), (1, 2, 3, 6, 7)),
    "transposed 1d": (lambda: nn.ConvTranspose1d(3, 2, 2, 3, 4, 2), (2, 3, 7)),
    "transposed depthwise": (lambda: nn.ConvTranspose2d(3, 6, 4, 2, 1, groups=3), (1, 3, 4, 5)),
    "transposed dilated": (lambda: nn.ConvTranspose2d(2, 3, 2, 1, 4, 1, dilation=2), (1, 2, 8, 9)),
    "transposed 3d": (lambda: nn.ConvTranspose3d(2, 2, 3, 2, 1, 1), (1, 2, 2, 3, 4)),
    "max 1d ceil": (lambda: nn.MaxPool1d(3, 2, 1, ceil_mode=True), (2, 3, 8)),
    "max 3d": (lambda: nn.MaxPool3d((2, 3, 2), 2, 1, return_indices=True), (2, 2, 4, 5, 6)),
    "max wide dilated": (lambda: nn.MaxPool2d((6, 2), 2, 1, 2, True, True), (1, 2, 14, 7)),
    "avg 3d ceil": (lambda: nn.AvgPool3d(3, 2, 1, True), (1, 2, 4, 6, 5)),
    "avg divisor": (lambda: nn.AvgPool2d(3, 2, 1, True, divisor_override=5), (1, 2, 6, 7)),
    "adaptive avg 3d": (lambda: nn.AdaptiveAvgPool3d((2, None, 3)), (1, 2, 5, 3, 7)),
    "adaptive max": (lambda: nn.AdaptiveMaxPool2d((3, 5), return_indices=True), (2, 2, 7, 4)),
    "group norm": (lambda: nn.GroupNorm(2, 6), (2, 6, 3, 4)),
    "instance norm": (lambda: nn.InstanceNorm2d(3, affine=True), (2, 3, 4, 5)),
    "rms norm": (lambda: nn.RMSNorm((3, 4)), (2, 3, 4)),
    "local response": (lambda: nn.LocalResponseNorm(3), (1, 5, 4, 4)),
    "prelu": (lambda: nn.PReLU(3), (2, 3, 4)),
    "unfold, fold": (lambda: nn.Sequential(nn.Unfold(2), nn.Fold((4, 5), 2)), (1, 2, 4, 5)),
    "rnn": (lambda: nn.RNN(3, 4, 2, nonlinearity="relu", bias=False), (4, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4, 2, bidirectional=True, batch_first=True), (2, 3, 3)),
    "lstm": (lambda: nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2), (3, 2, 3)),
    "lstm unbatched": (lambda: nn.LSTM(3, 4), (3, 3)),
    "lstm cell": (lambda: nn.LSTMCell(3, 4), (2, 3)),
    "encoder layer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
}


@pytest.mark.parametrize("target", [FP, MI])
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, target):
    build, shape = LAYERS[name]
    check_float(build().eval(), randn(shape), target=target)


def test_pool_indices_with_ties_and_nan():
    x = torch.randint(3, (1, 2, 7, 7)).float()
    x[0, 0, :2, :2] = -math.inf
    x[0, 1, 2, 1:3] = math.nan
    check_float(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x)


@pytest.mark.parametrize(
    ("options", "is_resize"),
    [
        ({"scale_factor": 2.0}, True),
        ({"size": (7, 9), "mode": "nearest-exact"}, True),
        ({"scale_factor": 2.0, "mode": "bilinear"}, True),
        ({"size": (9, 4), "mode": "bilinear", "align_corners": True}, True),
        ({"scale_factor": 1.7, "mode": "bilinear"}, False),
        ({"size": (1, 3), "mode": "bilinear", "align_corners": True}, True),
        ({"scale_factor": (2.3, 0.6), "mode": "bicubic"}, False),
        ({"size": (3, 4), "mode": "bilinear", "antialias": True}, False),
        ({"size": (3, 11), "mode": "bicubic", "antialias": True}, False),
        ({"size": (3, 4), "mode": "area"}, False),
    ],
)
def test_interpolation(options, is_resize):
    program = check_float(partial(F.interpolate, **options), randn(2, 3, 5, 6))
    assert ("RESIZE" in counts(program)) == is_resize


def test_antialiasing_to_a_width_of_one_is_left_to_pytorch():
    resize = partial(F.interpolate, size=(9, 1), mode="bilinear", antialias=True)
    check_float(resize, randn(1, 2, 5, 3), host=["aten._upsample_bilinear2d_aa.vec"])


def test_interpolation_on_one_and_three_axes():
    def resized(line, volume):
        linear = F.interpolate(line, scale_factor=2.5, mode="linear")
        return linear, *(F.interpolate(volume, (3, 7, 2), mode=m) for m in ("nearest", "trilinear"))

    check_float(resized, randn(1, 2, 7), randn(1, 2, 2, 4, 5))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(mode):
    def sampled(x, grid):
        return [
            F.grid_sample(x, grid, mode, padding, align_corners)
            for padding, align_corners in (
                ("zeros", False),
                ("border", True),
                ("reflection", False),
            )
        ]

    check_float(sampled, randn(2, 3, 4, 5), randn(2, 3, 6, 2) * 1.5)


def test_attention_with_a_wholly_masked_row_and_shared_heads():
    def attend(q, k, v, mask):
        attention = partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)
        return attention(mask), attention(is_causal=True), attention(mask.float().log())

    mask = randn(3, 5) > 0
    mask[1] = False
    check_float(attend, randn(2, 4, 3, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8), mask)


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((2, 4, 9), (6, 2, 3), ([2], [1], [2], False, [0], 2)),
        ((2, 3, 8, 7), (3, 1, 3, 2), ([3, 2], [1, 0], [1, 1], False, [0, 0], 3)),
        ((2, 4, 3, 4), (4, 3, 3, 2), ([2, 3], [1, 0], [1, 2], True, [1, 2], 2)),
        ((1, 2, 4, 5, 4), (3, 2, 2, 2, 3), ([1, 2, 2], [0, 1, 1], [1] * 3, False, [0] * 3, 1)),
    ],
)
def test_convolution_gradients(shape, kernel, options):
    x, weight = randn(shape), randn(kernel)
    gradient = torch.randn_like(torch.convolution(x, weight, None, *options))

    def backward(*tensors):
        bias = [gradient.shape[1]]
        return torch.ops.aten.convolution_backward(*tensors, bias, *options, [True] * 3)

    check_float(backward, gradient, x, weight)


def test_half_precision_layers_stay_in_half_with_wide_statistics():
    def forward(model, x):
        return model.head(model.norm(x * 200)).softmax(-1)

    model = Net(forward, norm=nn.LayerNorm(32), head=nn.Linear(32, 4)).half()
    program = check_float(model, randn(3, 32).half(), rtol=1e-2, atol=2e-3)
    assert program.delegates[0].outputs[0].dtype == "float16"


@pytest.mark.parametrize(
    "middle",
    [
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, 3, dilation=2, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(2, 3, 1, count_include_pad=False),
        nn.AdaptiveAvgPool2d((3, 2)),
        nn.Sequential(nn.GroupNorm(2, 4), nn.GELU(), nn.LayerNorm(7), nn.LogSoftmax(1)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_gradients_through_a_layer(middle):
    body = nn.Sequential(nn.Conv2d(2, 4, 1), middle)
    model, x = Net(lambda m, x: m.body(x).square().mean(), body=body), randn(2, 2, 8, 7)
    joint = _export_forward_backward(torch.export.export(model, (x,)))
    program, loss = tosakit.compile(joint, (x,), FP, whole=True), model(x)
    check_with_arm(program, x)
    torch.testing.assert_close(program(x), (loss, *torch.autograd.grad(loss, [*body.parameters()])))


@pytest.mark.parametrize(
    "kind", [nn.Dropout, nn.Dropout2d, nn.AlphaDropout, nn.FeatureAlphaDropout, nn.RReLU]
)
@pytest.mark.parametrize("inplace", [False, True])
def test_a_random_layer_is_delegated_only_in_eval_mode(kind, inplace):
    model, x = nn.Sequential(nn.Tanh(), kind(inplace=inplace)), randn(2, 3, 4, 5)
    check_float(model.eval(), x)
    assert "random" in tosakit.compile(model.train(), (x,), FP).fallbacks[0].reason


def test_attention_in_a_decomposed_program():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    x = randn(2, 5, 8)
    program = tosakit.compile(torch.export.export(model, (x,)).run_decompositions(), whole=True)
    torch.testing.assert_close(program(x), model(x))


@pytest.mark.parametrize(
    ("channels", "groups", "convolutions"), [(128, 32, 4), (12, 3, 1), (64, 2, 2)]
)
def test_narrow_groups_share_an_integer_convolution(channels, groups, convolutions):
    layer, x = nn.Conv2d(channels, 2 * channels, 3, groups=groups), randn(1, channels, 5, 5)
    check_float(layer, x)
    assert counts(check_integer(layer, x, decibels=30))["CONV2D"] == convolutions


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("kind", "groups", "space"),
    [(nn.Conv1d, 2, 1), (nn.Conv2d, 4, 2), (nn.Conv3d, 8, 3), (nn.ConvTranspose2d, 4, 2)],
)
def test_nan_and_infinity_stay_in_their_group(kind, groups, space, value):
    layer, x = kind(8, 8, 3, groups=groups), randn(1, 8, *[5] * space)
    program = check_float(layer, x)
    x.view(8, -1)[0, 12 % 5**space] = value
    torch.testing.assert_close(program(x), layer(x), equal_nan=True)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_interpolating_bytes_stays_on_the_host(mode):
    x, host = torch.randint(256, (2, 3, 4, 4), dtype=torch.uint8), [f"aten.upsample_{mode}2d.vec"]
    check_float(partial(F.interpolate, size=(3, 7), mode=mode), x, target=MI, host=host)
