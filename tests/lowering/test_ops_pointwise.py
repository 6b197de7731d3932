"""Elementwise operators, on the values where a plain formula goes wrong."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn, special, tensor

import tosakit
from tests.support import FP, MI, check_float, check_integer, counts, module_of, operators

INF, NAN = math.inf, math.nan
EDGES = tensor([0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, INF, -INF, NAN])


def both_signs(low, high):
    sizes = torch.logspace(math.log10(low), math.log10(high), 1500)
    return torch.cat([sizes, -sizes, torch.linspace(-1, 1, 999) * min(high, 6), EDGES])


def all_pairs(values):
    return tuple(x.clone() for x in torch.meshgrid(values, values, indexing="ij"))


# Each function, the largest argument tried, and its error relative to float64.
ACCURACY = {
    **dict.fromkeys((torch.sqrt, torch.log1p, torch.log2, torch.log10), (1e30, 6e-7)),
    **dict.fromkeys((torch.expm1, torch.exp2, torch.sinh, torch.cosh), (1e30, 6e-7)),
    **dict.fromkeys((torch.atan, torch.asin, torch.acos), (1e30, 6e-7)),
    **dict.fromkeys((torch.asinh, torch.acosh, torch.atanh), (1e30, 6e-7)),
    **dict.fromkeys((torch.erfinv, special.ndtri, special.i0e, special.i1e), (1e30, 6e-7)),
    torch.tan: (1e4, 6e-7),
    torch.i0: (80, 1e-6),
    special.i1: (80, 1e-6),
    torch.erfc: (9, 5e-6),
    special.erfcx: (9, 5e-6),
    F.softplus: (80, 6e-7),
    F.logsigmoid: (80, 6e-7),
    F.elu: (1e30, 6e-7),
    F.mish: (80, 6e-7),
}


@pytest.mark.parametrize("function", ACCURACY, ids=lambda function: function.__name__)
def test_function_has_float32_accuracy(function):
    largest, tolerance = ACCURACY[function]
    x = both_signs(1e-20, largest)
    program = tosakit.compile(module_of(function), (x,), FP)
    assert not program.fallbacks
    expected = function(x.double()).float()
    torch.testing.assert_close(program(x), expected, rtol=tolerance, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("function", [torch.lgamma, torch.digamma])
def test_gamma_functions_near_their_poles_and_far_out(function):
    x = both_signs(1e-20, 1e30)
    program = tosakit.compile(module_of(function), (x,), FP)
    assert not program.fallbacks
    expected = function(x.double()).float()
    torch.testing.assert_close(program(x), expected, rtol=2e-6, atol=3e-6, equal_nan=True)


@pytest.mark.parametrize(
    "function",
    [
        *(torch.pow, torch.atan2, torch.hypot, torch.logaddexp, torch.fmax, torch.minimum),
        *(torch.fmod, torch.remainder, torch.floor_divide, torch.div, torch.xlogy),
    ],
    ids=lambda function: function.__name__,
)
def test_binary_function_on_all_pairs_of_edge_values(function):
    check_float(function, *all_pairs(EDGES), rtol=1e-6, atol=0)


def test_powers_with_a_number():
    exponents = (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, -2.5, 17, 18)
    check_float(lambda x: [x**e for e in exponents] + [2**x, 0**x, (-2) ** x], EDGES, atol=0)


def test_a_small_whole_power_is_multiplied():
    assert operators(check_float(lambda x: x**3, randn(4))) == ["MUL", "MUL"]


def test_quotients_and_remainders_are_exact():
    b = torch.cat([torch.arange(1.0, 501), torch.rand(1500) + 0.01]) * randn(2000).sign()
    a = torch.stack([b * randn(2000).mul(50).round(), randn(2000) * 100])

    def divisions(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), (a / b).floor(), a % 0.1

    check_float(divisions, a, b, rtol=0, atol=0)


def test_a_remainder_is_exact_for_large_quotients_and_nan_beyond():
    program = check_float(torch.fmod, randn(500) * 1e12, torch.rand(500) + 1, rtol=0, atol=0)
    a, b = randn(500) * 1e30, torch.rand(500) + 1
    y = program(a, b)
    assert (y.isnan() | (y == a.double().fmod(b.double()))).all()


def test_exact_roots_and_logarithms_survive_rounding():
    n = torch.arange(1.0, 2000)
    check_float(lambda x: (x.sqrt().floor(), x.sqrt().ceil()), n * n, rtol=0, atol=0)
    check_float(lambda x: x.log2().floor(), 2 ** torch.arange(-60.0, 60), rtol=0, atol=0)
    check_float(lambda x: (x / 41).int(), n * 41)


def test_rounding():
    x = torch.cat([EDGES, torch.arange(-9, 9) / 2, tensor([0.5 - 2**-25, 2.0**23 + 1, -1e30])])
    check_float(lambda x: (x.round(), x.trunc(), x.frac(), x.sign()), x, rtol=0, atol=0)
    check_float(lambda x: (x.round(decimals=2), x.round(decimals=-1)), randn(99) * 50, atol=0)


@pytest.mark.parametrize("target", [FP, MI])
def test_casts_truncate_and_test_for_zero(target):
    def casts(x):
        return x.int(), x.bool(), x.clamp(0, 255).to(torch.uint8), x.clamp(-9, 9).long(), x.half()

    check_float(casts, tensor([-2.7, -0.5, 0.0, 0.4, 1.5, 2.5, 300.9]), target=target)


def test_booleans_in_arithmetic_and_comparisons():
    def mixed(p, q):
        return p + q, p * q, p >= q, p < q, p != q, p.maximum(q), p * 2.5, p.sum(0), p.any()

    check_float(mixed, *all_pairs(tensor([False, True])))


def test_clamps():
    def clamps(x, low):
        return x.clamp(2, 1), x.clamp(min=low), x.clamp(low, low + 1), x.clamp(max=NAN)

    check_float(clamps, EDGES, randn(3, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_keep_their_type_and_range(dtype):
    def scaled(x):
        return x * 1e5, x / 1e-5, x + x, F.gelu(x), torch.expm1(x), (x * 1e4).var()

    x = (randn(64) * 0.01).to(dtype)
    check_float(scaled, x, target=f"{FP}+bf16", rtol=torch.finfo(dtype).eps * 2)


def test_sine_stays_on_the_host_where_tosa_lacks_it():
    assert counts(check_float(torch.sin, randn(5)))["SIN"] == 1
    check_float(torch.sin, randn(5), target=MI, host=["aten.sin.default"])


@pytest.mark.parametrize("order", [0, 1, 2, 5, 8])
def test_polygamma(order):
    x = torch.cat(
        [torch.logspace(-2, 3, 200), torch.arange(-9, 0) + 0.2, torch.arange(-9, 0) + 0.9]
    )
    check_float(lambda x: x.polygamma(order), x, atol=0)


@pytest.mark.parametrize("function", [torch.fmod, torch.remainder])
def test_quantized_remainder_of_two_tensors(function):
    # The grids of their ports hold these whole numbers exactly.
    a, b = torch.randint(-50, 51, (200,)) * 2.0 + 1, torch.randint(1, 5, (200,)) * 2.0
    check_integer(function, a, b, calibration=[(a.flip(0), b)] * 16, decibels=35)
