"""Quantize, dequantize and fake-quantize nodes, from models that hold their own scales."""

from typing import Any

import numpy as np
import torch

from lowering.bounds import Interval, hull
from lowering.composites import Composite
from lowering.frontend.torch_operators import Namespace
from lowering.frontend.torch_private import quantized_decomposed
from lowering.frontend.weight_scales import FAKE_IF_ENABLED, FAKE_PER_CHANNEL, FAKE_PER_TENSOR
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value, constant, maximum, minimum
from tosa_ref import DType

quantized = Namespace(quantized_decomposed())
_MOST_PINNED_LEVELS = 1 << 16  # Activations have at most 16 bits.


def _quantization_attributes(*numbers: Value | float) -> dict[str, Any]:
    arrays = [number.array if isinstance(number, Value) else number for number in numbers]
    if any(array is None for array in arrays):
        raise Unsupported("its scale is computed at run time")
    scale, *integers = (torch.as_tensor(array, dtype=torch.float64).item() for array in arrays)
    return {"scale": scale, **dict(zip(("zero_point", "low", "high"), map(round, integers)))}


@lowers(quantized.quantize_per_tensor)
def quantize(x: Value, scale: float, zero_point: int, low: int, high: int, dtype: object) -> Value:
    return x.apply(Composite.QUANTIZE, **_quantization_attributes(scale, zero_point, low, high))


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
    grid = _quantization_attributes(scale, zero_point, low, high)
    if x.node.op == Composite.QUANTIZE and x.node.attrs == grid:
        return Value(x.node.inputs[0]).apply(Composite.PIN, **grid)
    real: Value = (x.cast(DType.FP32) - grid["zero_point"]) * grid["scale"]
    # PyTorch ignores the stated range here, so the pin must hold every integer that can arrive.
    stated = grid["low"], grid["high"]
    least, greatest = hull(stated, _possible_integers(x))
    if (least, greatest) != stated and greatest - least >= _MOST_PINNED_LEVELS:
        return real
    return real.apply(Composite.PIN, **{**grid, "low": int(least), "high": int(greatest)})


def _possible_integers(x: Value) -> Interval:
    dtype = call().node.all_input_nodes[0].meta["val"].dtype
    low, high = call().bounds[x.node]
    if dtype.is_floating_point:
        return low, high
    return max(low, torch.iinfo(dtype).min), min(high, torch.iinfo(dtype).max)


def _channel_parameters(
    axis: int, x: Value, scales: Value, zero_points: Value | None
) -> tuple[Value, int]:
    """The scales, shaped to multiply `x`, and the one zero point that all channels share."""
    points = np.zeros(1) if zero_points is None else zero_points.array
    if points is None or np.ptp(points):
        raise Unsupported("its channels do not share one constant zero point")
    return scales.with_rank(x.rank).move(-1, axis).wide(), int(points.flat[0])


@lowers(quantized.quantize_per_channel)
def quantize_channels(
    x: Value, scales: Value, zero_points: Value, axis: int, low: int, high: int, dtype: object
) -> Value:
    scales, zero_point = _channel_parameters(axis, x, scales, zero_points)
    return quantize(x.wide() * scales.reciprocal(), 1.0, zero_point, low, high, dtype)


@lowers(quantized.dequantize_per_channel)
def dequantize_channels(
    x: Value,
    scales: Value,
    zero_points: Value | None,
    axis: int,
    low: int,
    high: int,
    dtype: object,
    out_dtype: object = None,
) -> Value:
    scales, zero_point = _channel_parameters(axis, x, scales, zero_points)
    return dequantize(x, 1.0, zero_point, low, high, dtype) * scales


def _with_mask(rounded: Value) -> Any:
    """The cachemask forms also give a mask for the backward pass, which has no lowering."""
    return (rounded, None) if isinstance(call().node.meta["val"], tuple | list) else rounded


@lowers(*FAKE_PER_TENSOR)
def fake_quantize(
    x: Value, scale: Value | float, zero_point: Value | int, low: int, high: int, _: float = 1
) -> Any:
    grid = _quantization_attributes(scale, zero_point, low, high)
    # A learned zero point is a float, and may have left the range.
    grid["zero_point"] = min(max(grid["zero_point"], low), high)
    return _with_mask(x.wide().apply(Composite.PIN, **grid))


@lowers(FAKE_IF_ENABLED)
def fake_quantize_if_enabled(
    x: Value, scale: Value, zero_point: Value, enabled: Value, low: int, high: int
) -> Any:
    if enabled.array is None:
        raise Unsupported("whether it rounds is decided at run time")
    return fake_quantize(x, scale, zero_point, low, high) if enabled.array.any() else (x, None)


@lowers(*FAKE_PER_CHANNEL)
def fake_quantize_channels(
    x: Value, scales: Value, zero_points: Value, axis: int, low: int, high: int, _: float = 1
) -> Any:
    if scales.array is None or zero_points.array is None:
        raise Unsupported("its scale is computed at run time")
    is_learned = "learnable" in str(call().node.target)
    if (zero_points.array % 1).any() and not is_learned:
        raise Unsupported("its zero points are not integers")

    def by_channel(values: Any) -> Value:
        return constant(values, DType.FP32).with_rank(x.rank).move(-1, axis)

    points = np.clip(np.rint(zero_points.array), low, high).astype(np.int64)
    levels, grid = x.wide() * by_channel(1 / scales.array), (int(points[0]), low, high)
    if np.ptp(points):
        # The channels end at different levels, so each is clamped on a grid that holds them all.
        levels = minimum(maximum(levels, by_channel(low - points)), by_channel(high - points))
        grid = 0, low - int(points.max()), high - int(points.min())
    levels = levels.apply(Composite.PIN, **_quantization_attributes(1.0, *grid))
    return _with_mask(levels * by_channel(scales.array))
