"""Elementwise arithmetic."""

import torch

from lowering.registry import lowers
from lowering.value import Operand, Value

aten = torch.ops.aten


@lowers(aten.add.Tensor, aten.add.Scalar, promote=True)
def add(a: Value, b: Operand, alpha: float = 1) -> Value:
    return a + (b if alpha == 1 else b * alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar, promote=True)
def sub(a: Value, b: Operand, alpha: float = 1) -> Value:
    return a - (b if alpha == 1 else b * alpha)


@lowers(aten.mul.Tensor, aten.mul.Scalar, promote=True)
def mul(a: Value, b: Operand) -> Value:
    return a * b
