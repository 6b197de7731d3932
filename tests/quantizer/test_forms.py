"""The integer forms: accuracy in range, and no overflow out of it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import tosa_ref
import tosakit
from tests.support import (
    BI,
    INT,
    INT16,
    U55,
    U85,
    Net,
    check_integer,
    check_with_arm,
    eager,
    module_of,
    operators,
    sqnr,
)


def first_output(layer):
    return Net(lambda m, x: m.layer(x)[0], layer=layer)


def uneven_rows():
    return randn(16, 96) * torch.logspace(0, 1, 16)[:, None]


MODELS = {
    "softmax": lambda: (nn.Softmax(1), 2 * randn(3, 40, 2)),
    "long_softmax": lambda: (nn.Softmax(-1), 2 * randn(2, 5000)),
    "log_softmax": lambda: (nn.LogSoftmax(-1), 3 * randn(6, 50)),
    "layer_norm": lambda: (nn.LayerNorm(96), uneven_rows()),
    "layer_norm_of_tiny_values": lambda: (nn.LayerNorm(32), 1e-3 * randn(8, 32)),
    "group_norm": lambda: (nn.GroupNorm(2, 6), randn(2, 6, 5, 5) + 1),
    "rms_norm": lambda: (nn.RMSNorm(32), randn(8, 32)),
    "batch_statistics": lambda: (nn.BatchNorm2d(3, track_running_stats=False), randn(4, 3, 40, 40)),
    "encoder": lambda: (nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), randn(2, 9, 32)),
    "lstm": lambda: (first_output(nn.LSTM(6, 8)), randn(5, 3, 6)),
    "gate": lambda: (module_of(lambda x: x * x.mean((2, 3), True).sigmoid()), randn(2, 4, 6, 6)),
    "normalize": lambda: (module_of(F.normalize), randn(12, 30)),
    "product": lambda: (module_of(lambda x: x.prod(1)), torch.rand(20, 5) + 0.5),
    "bilinear": lambda: (nn.Upsample(scale_factor=2, mode="bilinear"), randn(1, 4, 8, 8)),
    "wide_pool": lambda: (nn.AvgPool2d(5, 4, 2), randn(2, 3, 17, 17) + 1),
    "computed_weights": lambda: (module_of(lambda x: x @ x.t() @ x), randn(6, 10)),
}


@pytest.mark.parametrize("target", [INT, INT16, BI, U55, U85])
@pytest.mark.parametrize("name", MODELS)
def test_accurate_in_range_and_defined_outside_it(name, target):
    model, x = MODELS[name]()
    program = check_integer(model.eval(), x, target=target, decibels=35 if target == INT16 else 25)
    check_defined_at_extremes(program, x)


def check_defined_at_extremes(program, x):
    one_hot = torch.zeros_like(x).flatten().index_fill(0, torch.tensor([1]), 1e9).view_as(x)
    # Our interpreter and Arm's both refuse any overflow.
    for extreme in (x * 0, x * 0 + 1e9, x * 0 - 1e9, x.sign() * 1e9, one_hot, -one_hot):
        assert program(extreme).isfinite().all()
    check_with_arm(program, x.sign() * 1e9)


@pytest.mark.parametrize("target", [INT, INT16])
def test_the_worst_input_of_a_very_wide_layer_does_not_overflow(target):
    layer = nn.Linear(140_000, 2)
    layer.weight.data = layer.weight.sign() * 0.01
    program = check_integer(layer, torch.rand(3, 140_000), target=target, decibels=15)
    worst = torch.stack([layer.weight[0], -layer.weight[0], layer.weight[1]]).detach() * 1e9
    check_with_arm(program, worst)
    assert program(worst)[0, 0] > 0 > program(worst)[1, 0]


@pytest.mark.parametrize("target", [INT, U85])
@pytest.mark.parametrize("op", [torch.add, torch.sub, torch.mul, torch.maximum, torch.gt])
def test_constants_whose_result_is_too_large_to_fold(op, target):
    model = Net(lambda m, x: x + op(m.a, m.b), a=randn(600, 1), b=randn(1, 600))
    program = check_integer(model, randn(600, 600), target=target, decibels=25)
    assert len(program.delegates[0].tosa) < 20_000


def test_a_chain_of_one_input_is_one_table():
    program = check_integer(lambda x: x * F.softplus(x).tanh(), 2 * randn(64, 64), decibels=36)
    assert operators(program) == ["TABLE"]


@pytest.mark.parametrize("target", [INT, INT16, BI])
def test_an_outlier_does_not_blur_the_bend_of_gelu(target):
    first, second = nn.Linear(16, 32), nn.Linear(32, 8)
    first.bias.data[0], second.weight.data[:, 0] = 300, 0
    model = nn.Sequential(first, nn.GELU(), second)
    check_integer(model, randn(256, 16), target=target, decibels=40 if target == INT16 else 22)


@pytest.mark.parametrize("target", [INT, INT16, BI])
def test_a_pole_is_no_bend(target):
    check_integer(lambda x: F.normalize(x * 3), randn(12, 300), target=target, decibels=35)


def test_files_hold_no_floats():
    model, x = MODELS["encoder"]()
    nodes = tosa_ref.load(check_integer(model.eval(), x).delegates[0].tosa).graph.nodes
    assert not any(node.dtype.is_float for node in nodes)


LOWEST = torch.finfo(torch.float32).min
MASKINGS = {
    "fill_infinity": lambda scores, keep: scores.masked_fill(keep == 0, -torch.inf),
    "fill_lowest": lambda scores, keep: scores.masked_fill(keep == 0, LOWEST),
    "add_lowest": lambda scores, keep: scores + (1.0 - keep.float()) * LOWEST,
    "add_10000": lambda scores, keep: scores + (1.0 - keep.float()) * -1e4,
    "subtract_1e9": lambda scores, keep: scores - 1e9 * (1.0 - keep.float()),
    "add_log": lambda scores, keep: scores + keep.float().log(),
}


@pytest.mark.parametrize("target", [INT, INT16, U85])
@pytest.mark.parametrize("name", MASKINGS)
def test_masks_never_enter_a_range(name, target):
    model = module_of(lambda q, k, keep: MASKINGS[name](q @ k.mT / 4, keep).softmax(-1) @ k)
    q, k, keep = randn(2, 12, 16), randn(2, 12, 16), (torch.arange(12) < 7).long()
    check_integer(model, q, k, keep, target=target, decibels=28)
    if name != "add_log":
        # The sharper queries give outputs as large as those that fewer keys will.
        unmasked = [(randn(q.shape) * f, randn(k.shape), torch.ones_like(keep)) for f in (1, 3) * 4]
        check_integer(model, q, k, keep, target=target, decibels=28, calibration=unmasked)


@pytest.mark.parametrize("target", [INT, INT16])
def test_a_mask_that_is_an_input(target):
    q, mask = randn(1, 2, 8, 16), torch.full((8, 8), -torch.inf).triu(1)
    check_integer(F.scaled_dot_product_attention, q, randn(q.shape), q + 1, mask, target=target)


def test_a_masked_maximum():
    x, keep = randn(6, 9), torch.rand(6, 9) < 0.7
    check_integer(lambda x, keep: x.masked_fill(~keep, -torch.inf).amax(1), x, keep, decibels=35)


def test_concatenation_of_unlike_scales_keeps_the_small_part():
    model = module_of(lambda boxes, logits: torch.cat([boxes * 500, logits.sigmoid()], -1))
    args = torch.rand(8, 4), randn(8, 3)
    assert sqnr(eager(model, *args)[:, 4:], check_integer(model, *args)(*args)[:, 4:]) > 30


def test_a_large_embedding_keeps_its_small_rows():
    table = nn.Embedding(2000, 64)
    table.weight.data *= torch.logspace(-2, 0, 2000)[:, None]
    model = nn.Sequential(table, nn.LayerNorm(64))
    program = check_integer(model, torch.arange(0, 2000, 50), decibels=35)
    assert len(program.delegates[0].tosa) < 1.2 * table.weight.numel()


def test_what_integers_cannot_do_exactly_stays_on_the_host():
    x = 100 * randn(8)
    program = tosakit.compile(module_of(lambda x: x.int()), (x,), INT, calibration=[(x,)])
    assert "would not be exact" in program.fallbacks[0].reason
    assert torch.equal(program(x), x.int())


POWERS = {
    "positive bases": lambda: (torch.rand(4, 50) * 4 + 0.1, torch.rand(4, 50) * 3 - 1),
    "bases of zero": lambda: (torch.randn(4, 50).relu(), torch.rand(4, 50) * 2 + 0.2),
    "negative bases": lambda: (torch.rand(4, 50) * 4 - 2, torch.randint(4, (4, 50)).float()),
}


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("kind", POWERS)
def test_a_power_of_two_tensors(kind, target):
    *calibration, unseen = (POWERS[kind]() for _ in range(9))
    check_integer(torch.pow, *unseen, target=target, calibration=calibration, min_sqnr=None)
