"""torch.cond and while_loop in integer targets."""

import pytest
import torch
from torch import nn, randn

from tests.support import BI, INT, Net, check_integer, check_with_arm, counts, eager, sqnr

CONTROL = f"{INT}+controlflow"


def branch(m, x):
    def small(v):
        return v.sin() * 0.2, v.argmax(1)

    y, index = torch.cond(x.mean() > 0, lambda v: (m.layer(v).relu() * 3, v.argmin(1)), small, (x,))
    return y + 0.1, m.table[index]


def counted_loop(m, x):
    def body(count, y):
        return count + 1, m.layer(y).tanh() + x

    return torch.while_loop(lambda count, y: count < 4, body, (torch.tensor(0), x.clone()))[1]


def loop_until_large(m, x):
    start = (x.abs() + 1, torch.tensor(0))
    return torch.while_loop(lambda y, n: y.amin() < 6, lambda y, n: (y * 2, n + 1), start)


def branch_in_a_loop(m, x):
    def body(count, y):
        return count + 1, torch.cond(count > 1, lambda v: m.layer(v), lambda v: v * 2, (y,)) + count

    return torch.while_loop(lambda count, y: count < 3, body, (torch.tensor(0), x.clone()))[1]


def model_of(function):
    return Net(function, layer=nn.Linear(8, 8), table=randn(8, 3))


def draw(offset):
    return (torch.stack([torch.randperm(8) / 4 - 0.9 for _ in range(6)]) + offset,)


@pytest.mark.parametrize(
    ("function", "target"),
    [
        (branch, CONTROL),
        (branch, f"{CONTROL}+int16+FP"),
        (counted_loop, BI),
        (loop_until_large, CONTROL),
        (branch_in_a_loop, CONTROL),
    ],
)
def test_each_path_is_accurate(function, target):
    model, data = model_of(function), [draw(offset) for offset in torch.linspace(-0.6, 0.6, 12)]
    program = check_integer(model, *draw(0.3), target=target, calibration=data, decibels=28)
    assert counts(program)["COND_IF" if function is branch else "WHILE_LOOP"] == 1
    other = draw(-0.4)
    check_with_arm(program, *other)
    assert sqnr(eager(model, *other)[0], program(*other)[0]) > 25
    assert program.error_report()


def test_a_branch_that_calibration_never_takes_has_scales():
    def function(m, x, flag):
        return torch.cond(flag, lambda v: v * 0.5, lambda v: m.layer(v) * 9, (x,)).relu() + x

    data = [(randn(6, 8), torch.tensor(True)) for _ in range(8)]
    arguments = randn(6, 8), torch.tensor(False)
    check_integer(model_of(function), *arguments, target=CONTROL, calibration=data, decibels=28)
