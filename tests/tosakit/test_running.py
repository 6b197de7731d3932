"""A program that is one delegate skips PyTorch's dispatcher, unless something is watching it."""

import gc

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import tosakit
from tosakit.runtime import delegate
from tosakit.runtime.ports import Port


class Crossed(nn.Module):
    def forward(self, unused, a, b):
        return b - a, a * b


@pytest.fixture
def operands():
    return tuple(torch.randn(3, 4) for _ in range(3))


def test_operands_and_results_keep_their_places(operands):
    program = tosakit.compile(Crossed(), operands, "TOSA-1.0+FP")
    for _ in range(2):
        others = [torch.randn(3, 4, requires_grad=True) for _ in operands]
        results = program(*others)
        torch.testing.assert_close(results, Crossed()(*others))
        assert not any(y.requires_grad for y in results)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [lambda f, xs: make_fx(f)(*xs), torch.jit.trace])
def test_a_trace_holds_the_call_and_not_its_result(trace, operands):
    program = tosakit.compile(Crossed(), operands, "TOSA-1.0+FP")
    traced = trace(lambda x, a, b: program(x, a, b), operands)
    others = [x + 1 for x in operands]
    torch.testing.assert_close(traced(*others), Crossed()(*others))


def test_a_loaded_file_is_freed_with_its_program(operands):
    program = tosakit.compile(Crossed(), operands, "TOSA-1.0+FP")
    program(*operands)
    key = id(program.module.tosa_0)
    assert key in delegate._models
    del program
    gc.collect()
    assert key not in delegate._models


@pytest.mark.filterwarnings("ignore::tosakit.AccuracyWarning")
def test_quantizing_ignores_numpys_settings_for_errors():
    port = Port("x", (3,), np.dtype(np.int8), torch.float32, scale=0.3, zero_point=1)
    with np.errstate(all="raise"):
        assert port.to_array(torch.tensor([3e38, 1e-44, -torch.inf])).tolist() == [127, 1, -128]
        assert np.geterr()["over"] == "raise"
