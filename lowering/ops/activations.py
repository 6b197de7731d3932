"""Activation functions."""

import math

import torch

from lowering.registry import lowers
from lowering.value import Value, select

aten = torch.ops.aten


@lowers(aten.relu.default)
def relu(x: Value) -> Value:
    return x.clamp(0)


@lowers(aten.hardtanh.default)
def hardtanh(x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return x.clamp(min_val, max_val)


@lowers(aten.leaky_relu.default)
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return select(x >= 0, x, x * negative_slope)


@lowers(aten.sigmoid.default, promote=True)
def sigmoid(x: Value) -> Value:
    return x.apply("SIGMOID")


@lowers(aten.tanh.default, promote=True)
def tanh(x: Value) -> Value:
    return x.apply("TANH")


@lowers(aten.gelu.default)
def gelu(x: Value, approximate: str = "none") -> Value:
    x = x.wide()
    if approximate == "tanh":
        return x * (x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)).apply("SIGMOID")
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("ERF") + 1)
