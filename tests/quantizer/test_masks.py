"""Masks work however they are spelled, and keep their value where a result shows it."""

import math

import pytest
import torch
from torch import nn, randn

import tosakit
from tests.support import INT, U55, Net, module_of, sqnr

pytestmark = pytest.mark.filterwarnings("error::tosakit.AccuracyWarning")


def compiled(model, draw, target=INT):
    data = [draw() for _ in range(8)]
    return tosakit.compile(model, data[0], target, calibration=data, whole=True)


LOGITS = {
    "minus_one": lambda x, m: x + 1e9 * (m - 1),
    "product_first": lambda x, m: x + (m * 1e9 - 1e9),
    "from_a_constant": lambda x, m: x - (1e4 - 1e4 * m),
    "negated": lambda x, m: -(-x + 1e9 * (1 - m)),
    "negative_factor": lambda x, m: (x + (1 - m) * 1e4) * -0.5,
    "blend": lambda x, m: x * m + (m - 1) * 1e30,
    "raised": lambda x, m: x + 1e4 * m,
    "logarithm": lambda x, m: x + m.float().log(),
    "tiny_logarithm": lambda x, m: x + (m + 1e-38).log(),
    "compared": lambda x, m: x + (m == 0) * -1e5,
    "in_integers": lambda x, m: x + (m * 10000 - 10000),
    "temperatures": lambda x, m: (x + 500 * (m - 1)) * torch.linspace(0.2, 1, 8),
}


@pytest.mark.parametrize(
    ("dtype", "seen", "target"),
    [(torch.int64, False, INT), (torch.float32, False, U55), (torch.int64, True, U55)],
)
@pytest.mark.parametrize("name", LOGITS)
def test_each_spelling_of_an_attention_mask(name, dtype, seen, target):
    def call(length):
        return randn(16, 16), (torch.arange(8) < length).to(dtype)[None]

    model = Net(lambda self, x, m: LOGITS[name](self.fc(x), m).softmax(-1), fc=nn.Linear(16, 8))
    program = compiled(model, lambda: call(torch.randint(2, 9, ()) if seen else 8), target)
    assert program.evaluate(model, [call(5), call(3)]).sqnr > 25


def readings(empty):
    valid = (torch.rand(8, 16) > 0.3).index_fill(0, torch.tensor([0]), not empty)
    return torch.rand(8, 16) * 5, valid


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize(("sentinel", "seen"), [(100.0, True), (100.0, False), (-999.0, True)])
def test_a_sentinel_keeps_its_value_in_an_output(sentinel, seen, target):
    pick = torch.amin if sentinel > 0 else torch.amax
    model = module_of(lambda x, valid: pick(torch.where(valid, x, sentinel), -1))
    program, call = compiled(model, lambda: readings(seen), target), readings(True)
    torch.testing.assert_close(program(*call), model(*call), rtol=0.001, atol=0.06)


EMPTY_ROWS = {
    "equal": (-math.inf, lambda top: top.masked_fill(top == -math.inf, 7.0)),
    "finite": (-1e9, lambda top: torch.where(top > -1e8, top, 0.0)),
    "near": (-100.0, lambda top: torch.where(top < -99, -1.0, top)),
    "is_infinite": (-math.inf, lambda top: torch.where(top.isinf(), top.roll(1), top)),
    "nan_to_num": (-math.inf, lambda top: top.nan_to_num(neginf=0.0)),
    "flag": (-1e4, lambda top: top.relu() + (top == -1e4)[:, None].float().sum(0)),
}


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("name", EMPTY_ROWS)
def test_a_test_finds_an_empty_row_that_calibration_never_had(name, target):
    mask, mend = EMPTY_ROWS[name]
    model = module_of(lambda x, valid: mend(x.masked_fill(~valid, mask).amax(1)))
    program, call = compiled(model, lambda: readings(False), target), readings(True)
    torch.testing.assert_close(program(*call), model(*call), rtol=0, atol=0.1)


def test_values_that_where_discards_do_not_set_a_range():
    def forward(self, x, keep):
        return torch.where(keep, self.fc(x), 0.0)

    model = Net(forward, fc=nn.Linear(16, 8).requires_grad_(False))
    model.fc.bias[6:] = 3000
    keep = (torch.arange(8) < 6)[None]
    program, x = compiled(model, lambda: (torch.rand(128, 16), keep), U55), torch.rand(128, 16)
    assert sqnr(model(x, keep), program(x, keep)) > 30


def mean_or_zero(x, valid):
    return torch.where(valid.any(1), (x * valid).sum(1) / valid.sum(1), 0.0)


AFTER_AN_EMPTY_ROW = {
    "mean_or_zero": (True, lambda self, x, valid: mean_or_zero(x, valid)),
    "clamped": (False, lambda self, x, valid: x.where(valid, math.inf).amin(1).clamp(max=100)),
    "layer": (True, lambda self, x, valid: self.fc(x.where(valid, 100.0).amin(1))),
}


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("name", AFTER_AN_EMPTY_ROW)
def test_results_that_depend_on_an_empty_row(name, target):
    seen, forward = AFTER_AN_EMPTY_ROW[name]
    model = Net(forward, fc=nn.Linear(8, 8))
    program, call = compiled(model, lambda: readings(seen), target), readings(True)
    assert sqnr(model(*call), program(*call)) > 30
