"""Subnormal divisors and the sign of zero: right in floats, and free in integers."""

import math

import pytest
import torch
from torch import randn, tensor
from torch.nn import functional as F

import tosakit
from tests.support import FP, check_float, check_integer, counts, module_of, operators

SIZES = tensor(
    [0, 1e-45, 3e-42, 1e-39, 2e-38, 1e-20, 0.3, 41, 1e20, 1e38, 3e38, math.inf, math.nan]
)
A, B = torch.cartesian_prod(*[torch.cat([SIZES, -SIZES])] * 2).T.contiguous()
ZEROS = tensor([-0.0, 0.0, 1.0])


def check_quotients(function, *args, rtol=5e-7):
    model = module_of(function)
    program = tosakit.compile(model, tuple(map(torch.ones_like, args)), f"{FP}+bf16", whole=True)
    torch.testing.assert_close(program(*args), model(*args), rtol=rtol, atol=3e-45, equal_nan=True)


def test_division_by_tensors_of_every_size():
    check_quotients(torch.div, A, B)
    check_quotients(lambda a, b: torch.div(a, b, rounding_mode="trunc"), A, B)
    check_quotients(torch.div, A.bfloat16(), B.bfloat16(), rtol=2**-7)
    check_quotients(torch.div, A.half(), B.half(), rtol=2**-10)


def test_division_by_constants_of_every_size():
    check_quotients(lambda a: (a / B, a / 1e-40, a / -3e38, a / 2.0**-140), A)


@pytest.mark.parametrize(
    "function", [torch.floor_divide, torch.fmod, torch.remainder, torch.atan2, torch.hypot]
)
def test_operators_that_divide_take_subnormal_numbers(function):
    check_quotients(function, tensor([7e-41, -5e-40, 3e-42]), tensor([2e-41, 3e-41, -1e-40]))


def test_a_softmax_written_by_hand_takes_a_subnormal_sum():
    check_float(lambda x: x.exp() / x.exp().sum(), tensor([-90.0, -91, -92]), rtol=1e-3)


@pytest.mark.parametrize(
    "divisor",
    [
        lambda b: 3.0,
        lambda b: b + 1e-6,
        lambda b: b.abs().sqrt(),
        lambda b: b.clamp(min=1e-12).expand(2, 4),
        lambda b: (b > -9).float().sum(),
    ],
)
def test_a_safe_divisor_is_not_scaled(divisor):
    found = counts(check_float(lambda a, b: a / divisor(b), randn(2, 4), randn(4)))
    assert found["MUL"] == 1


def test_integer_programs_pay_for_neither():
    a, b = randn(4, 8), torch.rand(4, 8) + 1
    plain = check_integer(lambda a, b: a * b.reciprocal(), a, b)
    careful = check_integer(lambda a, b: (a + 0.0) / (torch.zeros(8) + b - -0.0), a, b)
    assert operators(careful) == operators(plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zeros_keep_pytorchs_signs(dtype):
    def forward(x):
        zero = torch.zeros(3, dtype=dtype)
        sums = x + 0.0, x + -0.0, x + 0, zero + x, x + ZEROS.to(dtype), x.add(zero, alpha=-1)
        differences = x - 0.0, x - -0.0, x - -zero, 0.0 - x
        padded = F.pad(F.pad(x, (1, 0), value=-0.0), (0, 1))
        return torch.cat([*sums, *differences, x * 1, x / 1, x[:, None].sum(1), padded])

    x = ZEROS.to(dtype)
    assert torch.equal(check_float(forward, x)(x).signbit(), forward(x).signbit())


def test_an_operand_that_is_neutral_is_dropped():
    assert operators(check_float(lambda x: ((x + -0.0) * 1 - 0.0).exp(), ZEROS)) == ["EXP"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("number", [0.1, 0.3])
def test_a_python_number_is_rounded_to_a_narrow_float_where_pytorch_rounds_it(dtype, number):
    def steps(x):
        return (
            (x % number, x.fmod(number), torch.remainder(number, x)),
            (x // number, number // x, x.div(number, rounding_mode="trunc")),
            (torch.isin(x, number), torch.isin(number, x)),
            (torch.searchsorted(x, number), torch.bucketize(number, x, right=True)),
        )

    check_quotients(steps, tensor([0.1, 0.3, 0.5, 0.9, 1, 3, 30, 999], dtype=dtype), rtol=0)


def divisions(a, b):
    return (
        a // b,
        a.div(b, rounding_mode="floor"),
        a.div(b, rounding_mode="trunc"),
        a % b,
        a.fmod(b),
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("number", [0.0137, -70000.0, 2049])
def test_a_narrow_float_and_a_tensor_without_axes(dtype, number):
    def both_orders(x, given):
        return [(*divisions(x, s), *divisions(s, x), x * s, s * x) for s in (given, held)]

    held = tensor(number)
    check_quotients(both_orders, (randn(512) * randn(512).mul(3).exp()).to(dtype), held, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_divided_in_pytorchs_steps(dtype):
    def by_many_and_by_one(a, b):
        return divisions(a, b), divisions(a, b[0]), divisions(a, b[0].expand_as(a)), 30 // b

    check_quotients(by_many_and_by_one, (randn(4096) * 99).to(dtype), randn(4096).to(dtype), rtol=0)
    check_quotients(torch.floor_divide, A.to(dtype), B.to(dtype), rtol=0)


def test_a_loop_that_never_runs_gives_values_outside_the_range_of_its_body():
    def power_after_loop(x, exponent):
        (y,) = torch.while_loop(lambda y: y.sum() > 100, lambda y: (y.clamp(1, 40),), (x,))
        return y**exponent

    check_float(power_after_loop, tensor([-2.0, 3]), tensor([3.0, 3]), target=f"{FP}+controlflow")


@pytest.mark.parametrize(("dtype", "ulp"), [(torch.float16, 2**-10), (torch.bfloat16, 2**-7)])
def test_the_number_in_a_narrow_floats_power_is_rounded_first(dtype, ulp):
    x = tensor([0.01, 3, 40, 90], dtype=dtype)
    check_float(
        lambda x: (1.1**x, 70000.0 ** (x / 128), x**2.3), x, target=f"{FP}+bf16", rtol=ulp, atol=0
    )
