"""Forms that an integer device lacks, and that are delegated all the same."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import tosakit
from tests.support import INT, U55, U85, Net, check_with_arm, counts, module_of

quantized = torch.ops.quantized_decomposed


def compiled(model, draw, target, **options):
    data = [draw() for _ in range(16)]
    return tosakit.compile(model, data[0], target, calibration=data, whole=True, **options)


def test_a_u55_compares_and_selects_any_integers_exactly():
    def logic(a, b, flag):
        some = ((a > b) | flag) ^ ((a <= 7) & (b != -3))
        picks = torch.where(a >= b, a, 5), torch.where(flag, -9, b), a.bool()
        return some, *picks, a == b, a < -(2**31) + 1, some.any(1), some.all(0), F.pad(flag, (1, 0))

    ends = torch.tensor([-(2**31), -(2**31) + 1, -3, 0, 7, 8, 2**31 - 2, 2**31 - 1]).int()
    args = (*(v.clone() for v in torch.meshgrid(ends, ends, indexing="ij")), randn(8, 8) > 0)
    program = tosakit.compile(module_of(logic), args, U55, whole=True)
    torch.testing.assert_close(program(*args), logic(*args))
    assert program.delegates[0].inputs[2].dtype == np.int8
    check_with_arm(program, *args)


@pytest.mark.parametrize(
    "function",
    [
        lambda y: torch.where(y > 0, y, 0.1 * y),
        lambda y: torch.where(y.abs() < 0.5, y, y.sign() / 2),
    ],
)
def test_a_where_of_one_tensor_is_a_table_on_a_u55(function):
    model = Net(lambda self, x: function(self.conv(x)), conv=nn.Conv2d(3, 8, 3))
    program = compiled(model, lambda: (randn(1, 3, 8, 8),), U55)
    assert counts(program)["TABLE"] == 1 and "MUL" not in counts(program)
    assert program.evaluate(model, [randn(1, 3, 8, 8)]).sqnr > 25


def test_a_threshold_and_a_padding_mask_on_a_u55():
    def forward(self, x, keep):
        y = self.fc(x)
        return (y > 0.2).to(torch.uint8), y.masked_fill(~keep, -math.inf).softmax(-1)

    def draw():
        return randn(32, 16), (randn(32, 8) > 0).index_fill(1, torch.tensor([0]), True)

    model = Net(forward, fc=nn.Linear(16, 8))
    accuracy = compiled(model, draw, U55).evaluate(model, [draw()])
    assert accuracy.agreement > 0.97 and accuracy.sqnr > 28


def buckets(n):
    far = 16 + (torch.log(n.abs().float() / 16) / math.log(8) * 16).long()
    return torch.where(n.abs() < 16, n.abs(), far.clamp(max=200))


STAIRCASES = {
    "buckets": buckets,
    "bits": lambda n: (n.clamp(min=0) + 1.0)[:, None].log2().floor().int(),
    "bounded": lambda n: (5 * torch.sin(n.clamp(-50, 50) * 0.3)).to(torch.int64),
}


@pytest.mark.parametrize(("name", "target"), [(n, INT) for n in STAIRCASES] + [("buckets", U55)])
def test_an_integer_made_from_an_integer_through_floats_is_exact(name, target):
    table = torch.arange(-8.0, 208)
    model = module_of(lambda n: (STAIRCASES[name](n).int() + 8, n.float()[:1].tanh()))
    program = compiled(model, lambda: (torch.randint(-9, 9, (len(table),)).int(),), target)
    for n in (table, table**2 * table.sign(), 2 ** (table.abs() / 8) - 1):
        assert torch.equal(program(n.int())[0], model(n.int())[0])


def test_a_cast_with_too_many_steps_stays_on_the_host():
    model, n = module_of(lambda n: (n * 0.37).int()), torch.arange(8).int()
    program = tosakit.compile(model, n, INT, calibration=[n])
    assert [fallback.op for fallback in program.fallbacks] == ["aten.to.dtype"]


def by_hand(x, top=127):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-5) / top
    return (x / scale).round().clamp(-top - 1, top) * scale


def per_token(x):
    grid = (*quantized.choose_qparams_per_token_asymmetric(x, torch.int8), -128, 127, torch.int8)
    return quantized.dequantize_per_token(quantized.quantize_per_token(x, *grid), *grid, x.dtype)


def per_tensor(x):
    grid = (*quantized.choose_qparams.tensor(x, -128, 127, 2**-12, torch.int8), -128, 127)
    levels = quantized.quantize_per_tensor.tensor(x, *grid, torch.int8)
    return quantized.dequantize_per_tensor.tensor(levels, *grid, torch.int8)


@pytest.mark.parametrize("rounded", [by_hand, per_token, per_tensor])
def test_dynamic_quantization_costs_nothing(rounded):
    def net(between):
        return Net(lambda self, x: self.b(between(self.a(between(x)).relu())), **layers)

    layers = {"a": nn.Linear(32, 32), "b": nn.Linear(32, 8)}
    program, plain = (
        compiled(net(f), lambda: (randn(4, 32),), INT) for f in (rounded, lambda x: x)
    )
    assert counts(program) == counts(plain)
    assert program.evaluate(net(rounded), [randn(4, 32) for _ in range(8)]).sqnr > 28


def test_rounding_to_a_few_levels_is_part_of_the_model():
    model = module_of(lambda x: by_hand(x, top=2))
    program = compiled(model, lambda: (randn(64, 32),), INT, min_sqnr=None)
    assert "TABLE" in counts(program)


@pytest.mark.parametrize("target", [INT, U85])
def test_rounding_into_an_int8_cache(target):
    def step(self, x, position):
        q, k = self.qk(x).chunk(2, -1)
        self.keys.index_copy_(0, position, (k / 0.02).round().clamp(-128, 127).to(torch.int8))
        return q @ (self.keys * 0.02).T

    model = Net(step, qk=nn.Linear(16, 16), keys=torch.zeros(16, 8, dtype=torch.int8))
    calls = [(randn(1, 16), torch.tensor([i % 16])) for i in range(48)]
    program = tosakit.compile(model, calls[0], target, calibration=calls[:32], whole=True)
    assert program.evaluate(model, calls[32:]).sqnr > 25
