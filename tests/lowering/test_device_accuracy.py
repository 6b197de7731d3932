"""Results stay accurate on a device that makes the errors which TOSA's specification allows."""

import numpy as np
import pytest
import torch

import tosa_ref
from tests.support import check_float
from tosa_ref import Executor, Op

ULP = 2.0**-23


def erring(function, bound):
    def kernel(x):
        exact = function(x.astype(np.float64))
        return (exact + ULP * bound(abs(x), abs(exact))).astype(np.float32)

    return kernel


SLOPPY_KERNELS = {
    Op.SIN: erring(np.sin, lambda x, y: x),
    Op.COS: erring(np.cos, lambda x, y: (1 + x) / 2),
    Op.EXP: erring(np.exp, lambda x, y: y * (3 + 2 * x)),
    Op.LOG: erring(np.log, lambda x, y: 5 * np.maximum(y, 0.5)),
    Op.TANH: erring(np.tanh, lambda x, y: 4 * (3 + 2 * x) * np.maximum(y, 0.5)),
}


def on_a_sloppy_device(function, x):
    graph = tosa_ref.load(check_float(function, x).delegates[0].tosa).graph
    return torch.from_numpy(Executor(graph, SLOPPY_KERNELS).run([x.numpy()])[0])


@pytest.mark.parametrize("function", [torch.sin, torch.cos])
def test_large_angles(function):
    x = torch.linspace(-4e5, 4e5, 4001)
    torch.testing.assert_close(on_a_sloppy_device(function, x), function(x), rtol=0, atol=2e-6)
    check_float(function, torch.tensor([1e7, -3e20, torch.inf, torch.nan, -0.0]))


@pytest.mark.parametrize(
    "function", [torch.expm1, torch.log1p, torch.sinh, torch.asinh, torch.atanh]
)
def test_small_arguments(function):
    x = torch.logspace(-12, -0.05, 400)
    x = torch.cat([x, -x])
    torch.testing.assert_close(on_a_sloppy_device(function, x), function(x), rtol=5e-6, atol=0)
