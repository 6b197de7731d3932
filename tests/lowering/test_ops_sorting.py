"""Sorting and its kin, in each of the three forms that serve rows of different lengths."""

import math

import pytest
import torch
from torch import randn

import tosakit
from tests.support import FP, INT, INT16, MI, U85, check_float, check_integer, module_of


def with_ties(*shape):
    values = torch.tensor([0.0, -0.0, 1, -1, 2.5, math.inf, -math.inf, math.nan])
    return torch.where(torch.rand(shape) < 0.6, values[torch.randint(8, shape)], randn(shape))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("length", [1, 7, 50, 150])
def test_sort_is_stable_and_puts_nan_last(length, descending):
    x = with_ties(2, length, 3)
    check_float(lambda x: tuple(x.sort(dim=1, descending=descending, stable=True)), x, atol=0)


@pytest.mark.parametrize("target", [FP, MI, INT])
@pytest.mark.parametrize("length", [5, 20, 130])
def test_sorting_integers(length, target):
    def function(x):
        return tuple(x.sort(stable=True)), x.argsort(descending=True, stable=True), x.median()

    check_float(function, torch.randint(-9, 9, (2, length), dtype=torch.int32), target=target)


@pytest.mark.parametrize(("length", "k"), [(300, 5), (40, 12), (700, 20)])
def test_topk(length, k):
    def function(x):
        return tuple(x.topk(k, 0)), tuple(x.topk(k, 0, largest=False)), tuple(x.kthvalue(k, 0))

    check_float(function, randn(length, 2), atol=0)


@pytest.mark.parametrize("target", [INT, INT16, U85])
@pytest.mark.parametrize(("length", "k"), [(200, 3), (40, 12), (200, 20)])
def test_quantized_topk_finds_the_same_positions(length, k, target):
    def function(x):
        return tuple(x.topk(k)), x.topk(k, largest=False).indices

    # The values are more than a step of the grid apart, so quantizing makes no ties.
    x, *data = (torch.randperm(length)[None] / length - 0.5 for _ in range(9))
    check_integer(function, x, target=target, calibration=[(v,) for v in data], decibels=35)


def test_quantized_ties_keep_their_order():
    x = torch.randint(-3, 4, (2, 140)).float()
    check_integer(lambda x: x.argsort(stable=True), x)


def test_medians_and_quantiles_among_nan():
    def function(x, q):
        quantiles = [
            function(x, q, 1, interpolation=how)
            for function in (torch.quantile, torch.nanquantile)
            for how in ("linear", "lower", "higher", "nearest", "midpoint")
        ]
        return tuple(x.median(1)), x.nanmedian(1).values, x.median(), x.nanmedian(), quantiles

    x = randn(4, 10).round()
    x[1, 3] = x[1, 7] = x[2] = math.nan
    check_float(function, x, torch.tensor([0, 0.3, 0.5, 1]))


def test_quantized_median_and_quantile():
    check_integer(lambda x: (x.median(1).values, x.quantile(0.7, 1)), randn(16, 15) + 1)


def test_mode():
    x = torch.randint(4, (6, 9))
    check_float(lambda x: tuple(x.mode()), x.float())
    check_float(lambda x: tuple(x.mode()), x.int(), target=INT)


def test_a_row_beyond_the_limit_stays_on_the_host():
    program = tosakit.compile(module_of(torch.argsort), (randn(65537),))
    assert "the limit is 65,536" in program.fallbacks[0].reason


def test_histogram_and_nonzero_positions():
    def function(x):
        histograms = x.histc(7), x.histc(10, -1, 1), (x * 0).histc(3)
        return histograms, x.nonzero_static(size=4), (x > 1).nonzero_static(size=30, fill_value=7)

    check_float(function, (randn(6, 9) * 5).round() / 5)
