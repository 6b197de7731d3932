"""Elementwise operators on floats."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tosa_ref.errors import UnpredictableError
from tosa_ref.ir.dtypes import Array
from tosa_ref.ir.operators import Op


def power(a: Array, b: Array) -> Any:
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise UnpredictableError("the base and exponent must be finite")
    if (a < 0).any():
        raise UnpredictableError(f"the base {a.min()} is negative")
    if not a.all() and ((a == 0) & (b <= 0)).any():
        raise UnpredictableError("a base of zero needs a positive exponent")
    return np.power(a, b)


def maximum(a: Array, b: Array, nan_mode: str) -> Any:
    return _ignoring_nan(np.maximum, a, b) if nan_mode == "IGNORE" else np.maximum(a, b)


def minimum(a: Array, b: Array, nan_mode: str) -> Any:
    return _ignoring_nan(np.minimum, a, b) if nan_mode == "IGNORE" else np.minimum(a, b)


def _ignoring_nan(ufunc: np.ufunc, a: Array, b: Array) -> Any:
    # np.fmax and np.fmin let a signalling NaN through on some platforms.
    return np.where(a != a, b, np.where(b != b, a, ufunc(a, b)))


def clamp(x: Array, min_val: float, max_val: float, nan_mode: str) -> Any:
    low, high = x.dtype.type(min_val), x.dtype.type(max_val)
    result = np.clip(x, low, high)
    return np.where(x != x, low, result) if nan_mode == "IGNORE" else result


def sigmoid(x: Array) -> Any:
    # The exponent is never positive, so that large negative inputs keep their precision.
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, np.float32(1), small) / (1 + small)


# erf(x) / x is smooth and never near zero, so interpolating it keeps the relative error small.
_ERF_STEPS, _ERF_END = 2048, 4
_ERF_GRID = np.arange(_ERF_STEPS * _ERF_END + 2) / _ERF_STEPS
_ERF_RATIOS = np.array(
    [math.erf(x) / x if x else 2 / math.sqrt(math.pi) for x in _ERF_GRID.tolist()]
)
_ERF_BASES, _ERF_SLOPES = _ERF_RATIOS.astype(np.float32), np.diff(_ERF_RATIOS).astype(np.float32)


def erf(x: Array) -> Any:
    x = np.clip(x, np.float32(-_ERF_END), np.float32(_ERF_END))
    position = np.abs(x) * np.float32(_ERF_STEPS)
    whole = np.floor(position)
    index = whole.astype(np.intp)
    ratio = _ERF_SLOPES.take(index, mode="clip") * (position - whole)
    ratio += _ERF_BASES.take(index, mode="clip")
    return np.clip(ratio * x, np.float32(-1), np.float32(1))


def in_blocks(kernel: Callable[..., Any], x: Array, **attrs: Any) -> Any:
    """Run a kernel of many passes on pieces that stay in the cache."""
    size = 1 << 15
    if x.size <= size:
        return kernel(x, **attrs)
    flat = x.ravel()
    first = kernel(flat[:size], **attrs)
    result = np.empty(x.size, first.dtype)
    result[:size] = first
    for start in range(size, x.size, size):
        result[start : start + size] = kernel(flat[start : start + size], **attrs)
    return result.reshape(x.shape)


KERNELS: dict[str, Callable[..., Any]] = {
    Op.ABS: np.abs,
    Op.ADD: np.add,
    Op.CEIL: np.ceil,
    Op.CLAMP: clamp,
    Op.COS: np.cos,
    Op.EQUAL: np.equal,
    Op.ERF: partial(in_blocks, erf),
    Op.EXP: np.exp,
    Op.FLOOR: np.floor,
    Op.GREATER: np.greater,
    Op.GREATER_EQUAL: np.greater_equal,
    Op.LOG: np.log,
    Op.MAXIMUM: maximum,
    Op.MINIMUM: minimum,
    Op.MUL: lambda a, b, shift: np.multiply(a, b),
    Op.NEGATE: lambda x, input_zp, output_zp: np.negative(x),
    Op.POW: power,
    Op.RECIPROCAL: np.reciprocal,
    Op.RSQRT: lambda x: np.reciprocal(np.sqrt(x)),
    Op.SIGMOID: partial(in_blocks, sigmoid),
    Op.SIN: np.sin,
    Op.SUB: np.subtract,
    Op.TANH: np.tanh,
}
