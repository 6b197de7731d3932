"""Operators whose plain forms would waste an NPU's cycles. Vela's estimates never vary."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import tosakit
from benchmarks import operator_cycles
from tests.support import INT, INT16, U55, U85, Net, check_float, check_integer, counts, operators
from tosakit.backends.ethos_u import tuning

NPUS = pytest.mark.parametrize("target", [U55, U85])


def checked(model, shape, target, decibels, **options):
    """A program that is as accurate as asked on new data, and whose builds are verified."""
    batches = [(randn(shape),) for _ in range(4)]
    options |= {"calibration": batches, "min_sqnr": None}
    program = check_integer(model.eval(), randn(shape), target=target, decibels=decibels, **options)
    assert all(build.verified for build in program.npu)
    return program


def prelu(channels, low, high):
    layer = nn.PReLU(channels)
    nn.init.uniform_(layer.weight, low, high)
    return layer


def pinned(x, scale, zero_point=0):
    ops, grid = torch.ops.quantized_decomposed, (scale, zero_point, -128, 127, torch.int8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *grid), *grid)


@NPUS
@pytest.mark.parametrize(
    ("layer", "shape", "channels", "slopes"),
    [
        (nn.Conv2d, (1, 3, 48, 48), 10, (-0.5, 0.5)),
        (nn.Conv2d, (1, 8, 18, 18), 160, (0, 2)),
        (nn.Conv2d, (2, 8, 10, 10), 16, (1, 3)),
        (nn.Conv1d, (1, 8, 500), 24, (-1, 1.5)),
    ],
)
def test_prelu_costs_about_what_leaky_relu_does(layer, shape, channels, slopes, target):
    first, last = layer(shape[1], channels, 3), layer(channels, 16, 3)
    leaky, own = (
        checked(nn.Sequential(first, activation, last), shape, target, 30).npu[0]
        for activation in (nn.LeakyReLU(0.1), prelu(channels, *slopes))
    )
    assert own.cycles < 2.5 * leaky.cycles


@pytest.mark.parametrize("target", [INT, U55, U85, "cortex-m55"])
@pytest.mark.parametrize("shape", [(1, 6, 5, 5), (1, 6, 40, 40), (1, 150, 8, 8)])
@pytest.mark.parametrize("slopes", [(-0.5, 0.5), (-2, 3)])
def test_prelu_between_pinned_grids_rounds_once(slopes, shape, target):
    model = Net(
        lambda m, x: pinned(m.act(pinned(x, 0.03, 9)), 0.05, -20), act=prelu(shape[1], *slopes)
    )
    x = 2 * randn(shape)
    difference = (tosakit.compile(model, (x,), target, whole=True)(x) - model(x)).abs() / 0.05
    assert difference.max() < 1.01 and difference.mean() < 0.02


@pytest.mark.parametrize(
    "spelling",
    [
        lambda m, x: torch.where(x > 0, x, m.slopes * x),
        lambda m, x: x.relu() - m.slopes * (-x).relu(),
        lambda m, x: torch.maximum(x, x * m.slopes),
    ],
)
def test_prelu_is_found_however_it_is_written(spelling):
    act, shape = prelu(8, -0.5, 0.5), (1, 8, 32, 32)
    by_hand = Net(spelling, slopes=act.weight.detach().reshape(-1, 1, 1))
    assert operators(checked(by_hand, shape, U55, 33)) == operators(checked(act, shape, U55, 33))


def test_prelu_keeps_the_precision_of_a_wide_layer():
    """The layer's accumulator is scaled for sums that are far larger than any real one."""
    layer = nn.Linear(8192, 8)
    alone, whole = (nn.Sequential(layer, *more) for more in ([], [prelu(8, -0.5, 0.5)]))
    for model in (alone, whole):
        checked(model, (16, 8192), INT16, 42)


def test_prelu_with_equal_slopes_is_one_table():
    assert operators(checked(nn.PReLU(8), (1, 8, 6, 6), U55, 33)) == ["TABLE"]


@pytest.mark.parametrize("target", [U55, U85, "cortex-m55"])
@pytest.mark.parametrize("shape", [(1, 12, 12, 8), (3, 20, 8), (1, 8)])
def test_factors_and_offsets_between_pinned_grids_are_one_step(shape, target):
    """Quantization-aware training can leave a batch norm like this."""
    a, b, c, d = torch.rand(8) + 0.5, randn(8), randn(8), randn(8)
    c[0] = 0
    model = Net(lambda m, x: pinned(d - (pinned(x, 0.03, 9) / a + b) * c, 0.06, -20))
    x = randn(shape)
    program = tosakit.compile(model, (x,), target, whole=True)
    difference = (program(x) - model(x)).abs() / 0.06
    assert difference.max() < 1.01 and difference.mean() < 0.02
    assert sum(counts(program)[op] for op in ("ADD", "SUB", "DEPTHWISE_CONV2D")) == 1
    assert all(build.verified and build.cycles < 2 * x.numel() + 3000 for build in program.npu)


@pytest.mark.parametrize("shape", [(1, 32, 16, 16), (1, 16, 16, 32)])
def test_a_u55_reads_a_constant_for_each_channel_from_flash_once(shape):
    model = Net(lambda m, x: x * m.factors, factors=randn([n if n == 32 else 1 for n in shape]))
    assert checked(model, shape, U55, 28).npu[0].cycles < 2 * 32 * 16 * 16


@pytest.mark.parametrize("nhwc_io", [False, True])
@pytest.mark.parametrize(("layer", "channels"), [(nn.Softmax, 2), (nn.LogSoftmax, 5)])
def test_softmax_over_few_channels_is_fast_on_both_families(layer, channels, nhwc_io):
    model, shape = nn.Sequential(nn.Conv2d(8, channels, 1), layer(1)), (1, 8, 43, 43)
    for target, cycles_per_element in ((U55, 10), (U85, 5)):
        bare, whole = (
            checked(part, shape, target, 36, nhwc_io=nhwc_io).npu[0] for part in (model[:1], model)
        )
        assert whole.cycles - bare.cycles < cycles_per_element * 43 * 43 * channels


@pytest.mark.parametrize(
    ("name", "on_u55", "on_u85", "decibels"),
    [
        ("local_response_norm", 6, 3, 33),
        ("group_norm", 11, 5, 34),
        ("instance_norm", 9, 4, 34),
        ("layer_norm", 6.5, 2.2, 35),
        ("softmax_channels", 5, 3, 45),
        ("log_softmax", 7, 3.5, 42),
        ("nearest_3x", 1.5, 0.5, 34),
        ("strided_slice", 2, 1, 34),
        ("pixel_shuffle", 1.5, 1, 34),
        ("pixel_unshuffle", 1.5, 1, 34),
        ("channel_shuffle", 0.1, 0.1, 34),
        ("transposed_conv", 1, 1, 35),
        ("max_pool_5x5", 3, 1.5, 39),
        ("mean_rows", 0.3, 0.3, 37),
        ("mean_tokens", 0.6, 0.8, 39),
        ("maximum", 1.5, 0.2, 34),
    ],
)
def test_cycles_for_each_element(name, on_u55, on_u85, decibels):
    operator, shape = operator_cycles.cases()[name]
    for target, most in ((U55, on_u55), (U85, on_u85)):
        measured = operator_cycles.measure(operator, shape, target)
        assert measured.cycles_per_element < most and measured.sqnr > decibels
        assert measured.program.npu[0].verified


def around(operator, channels, after):
    first, last = nn.Conv2d(4, channels, 1), nn.Conv2d(after, 4, 1)
    return Net(lambda m, x: m.last(operator(m.first(x))), first=first, last=last)


def upsampling(*args, **options):
    return nn.Sequential(nn.ConvTranspose2d(4, 5, *args, **options), nn.ReLU())


@NPUS
@pytest.mark.parametrize(
    "make",
    [
        lambda: upsampling(4, 2, 1),
        lambda: upsampling((3, 5), 2, (1, 0), output_padding=(1, 1)),
        lambda: upsampling(1, 2, output_padding=1),
        lambda: upsampling(3, 1, 2),
        lambda: around(lambda x: F.pixel_shuffle(x.tanh(), 3), 18, 2),
        lambda: around(lambda x: F.pixel_unshuffle(x, 2), 6, 24),
        lambda: around(lambda x: F.channel_shuffle(torch.cat([x, x.tanh()], 1), 3)[:, 4:], 6, 8),
        lambda: around(lambda x: F.pixel_shuffle(x + x.relu(), 2).amax(1, True), 8, 1),
        lambda: around(lambda x: F.interpolate(x, scale_factor=(3, 5))[:, :, 1::2], 6, 6),
        lambda: around(lambda x: F.max_pool2d(x, (7, 5), (2, 1), (3, 1)), 16, 16),
        lambda: around(lambda x: x.sum(2, True) + (x * x).mean(3, True), 8, 8),
        lambda: around(lambda x: x - x.amax(1, True), 5, 5),
    ],
)
def test_tuning_changes_no_bit(make, target, monkeypatch):
    model, shape = make().eval(), (2, 4, 14, 10)
    batches, x = [(randn(shape),) for _ in range(4)], randn(shape)
    options = {"calibration": batches, "min_sqnr": None, "nhwc_io": True}
    tuned = check_integer(model, x, target=target, decibels=25, **options)
    monkeypatch.setattr(tuning, "tune", lambda graph, *_: graph)
    plain = tosakit.compile(model, (x,), target, **options)
    assert tuned.npu[0].verified and torch.equal(tuned(x), plain(x))


@pytest.mark.parametrize(
    ("pick", "is_even"),
    [
        (lambda x: x[:, :, 1::2, ::3], True),
        (lambda x: x.repeat_interleave(3, 3)[:, ::2], False),
        (lambda x: x.repeat_interleave(2, 2).repeat_interleave(3, 3), True),
        (lambda x: x.flatten(2)[:, :, ::2].unflatten(2, (4, 8)), False),
    ],
)
def test_even_picks_between_convolutions_need_no_transposes(pick, is_even):
    x = randn(1, 4, 7, 9)
    channels = pick(x).shape[1]
    program = check_float(around(pick, 4, channels), x, nhwc_io=True)
    assert not is_even or "TRANSPOSE" not in operators(program)


def test_a_local_response_norm_follows_large_activations():
    model = nn.Sequential(nn.Conv2d(4, 16, 1), nn.ReLU(), nn.LocalResponseNorm(5, 0.05, k=2))
    model[0].weight.data *= 30
    checked(model, (1, 4, 12, 12), U55, 28)


def test_a_u85_transposes_a_signal_in_time_that_grows_with_its_length():
    short, long = (checked(nn.Conv1d(32, 32, 3), (1, 32, n), U85, 30).npu[0] for n in (64, 256))
    assert long.cycles < 8 * short.cycles
