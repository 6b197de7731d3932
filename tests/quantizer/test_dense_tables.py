"""Functions with jumps or poles, which no interpolation follows."""

import pytest
import torch

import tosakit
from tests.support import INT, U55, check_with_arm, counts, module_of

FUNCTIONS = {"jumps": lambda x: (3 * x).frac(), "poles": lambda x: (3 * x).tan().clamp(-50, 50)}


def compiled(function, target=INT):
    data = [torch.rand(1024) * 18 - 9 for _ in range(4)]
    return tosakit.compile(module_of(function), data[0], target, calibration=data, min_sqnr=None)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_that_is_not_smooth_is_gathered(name):
    program, x = compiled(FUNCTIONS[name]), torch.rand(1024) * 18 - 9
    assert program.evaluate(module_of(FUNCTIONS[name]), [x]).sqnr > 17
    assert counts(program)["GATHER"] == 1
    check_with_arm(program, x)


@pytest.mark.parametrize("function", [FUNCTIONS["jumps"], lambda x: x.polygamma(1).clamp(max=1e4)])
def test_a_device_without_gather_gets_a_table_for_each_stretch(function):
    program, x = compiled(function, U55), torch.rand(1024) * 18 - 9
    assert program.evaluate(module_of(function), [x]).sqnr > 17
    assert counts(program)["TABLE"] > 1 and program.npu[0].verified


def test_a_smooth_function_keeps_its_8_bit_table():
    assert counts(compiled(torch.tanh)) == {"TABLE": 1}


def test_zeros_are_not_counted_as_small_values():
    x = torch.randn(64).relu()
    model = module_of(lambda x: (x != 0).float().sum())
    program = tosakit.compile(model, x, INT, calibration=[x, x.flip(0)], min_sqnr=None)
    assert program(x).item() == pytest.approx(model(x).item(), abs=2)
