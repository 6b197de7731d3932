"""Quantize and dequantize nodes, from models that hold their own scales."""

from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # registers quantized_decomposed

from lowering.composites import Composite
from lowering.registry import Unsupported, lowers
from lowering.value import Value
from tosa_ref import DType

quantized = torch.ops.quantized_decomposed


def _grid(*numbers: Value | float) -> dict[str, Any]:
    arrays = [number.array if isinstance(number, Value) else number for number in numbers]
    if any(array is None for array in arrays):
        raise Unsupported("its scale is computed at run time")
    scale, *integers = (torch.as_tensor(array, dtype=torch.float64).item() for array in arrays)
    return {"scale": scale, **dict(zip(("zero_point", "low", "high"), map(int, integers)))}


@lowers(quantized.quantize_per_tensor)
def quantize(x: Value, scale: float, zero_point: int, low: int, high: int, dtype: object) -> Value:
    return x.apply(Composite.QUANTIZE, **_grid(scale, zero_point, low, high))


@lowers(quantized.dequantize_per_tensor)
def dequantize(
    x: Value,
    scale: float,
    zero_point: int,
    low: int,
    high: int,
    dtype: object,
    out_dtype: object = None,
) -> Value:
    grid = _grid(scale, zero_point, low, high)
    if x.node.op == Composite.QUANTIZE and x.node.attrs == grid:
        return Value(x.node.inputs[0]).apply(Composite.PIN, **grid)
    real: Value = (x.cast(DType.FP32) - grid["zero_point"]) * grid["scale"]
    return real.apply(Composite.PIN, **grid)
