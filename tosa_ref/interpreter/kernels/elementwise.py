"""Elementwise operators."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tosa_ref.errors import UnpredictableError
from tosa_ref.interpreter.kernels.checks import extremes, narrowed, require_range
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.operators import Op

_INT32_MIN, _INT32_MAX = DType.INT32.limits


def _checked(ufunc: np.ufunc, a: Array, b: Array) -> Any:
    if a.dtype != np.int32:
        return ufunc(a, b)
    if sum(max(-low, high) for low, high in (extremes(a), extremes(b))) <= _INT32_MAX:
        return ufunc(a, b)
    return narrowed(ufunc(a, b, dtype=np.int64), DType.INT32)


def mul(a: Array, b: Array, shift: int) -> Any:
    if not shift:
        return np.multiply(a, b, dtype=np.int32 if a.dtype in (np.int8, np.int16) else a.dtype)
    # Shifting in two steps rounds without a sum that could overflow.
    product = np.multiply(a, b, dtype=np.int64)
    product >>= shift - 1
    product += 1
    product >>= 1
    return narrowed(product, DType.INT32)


def intdiv(a: Array, b: Array) -> Any:
    if not b.all():
        raise UnpredictableError("division by zero")
    wide = a.astype(np.int64)
    quotient = (wide - np.fmod(wide, b)) // b
    return narrowed(quotient, DType.INT32) if a.dtype == np.int32 else quotient


def power(a: Array, b: Array) -> Any:
    if not (np.isfinite(a).all() and np.isfinite(b).all()):
        raise UnpredictableError("the base and exponent must be finite")
    if (a < 0).any():
        raise UnpredictableError(f"the base {a.min()} is negative")
    if not a.all() and ((a == 0) & (b <= 0)).any():
        raise UnpredictableError("a base of zero needs a positive exponent")
    return np.power(a, b)


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def left_shift(a: Array, b: Array, most: int = 0) -> Any:
    require_range(b, 0, most or 8 * a.itemsize - 1, "the shift")
    return a << b


def logical_right_shift(a: Array, b: Array, most: int = 0) -> Any:
    require_range(b, 0, most or 8 * a.itemsize - 1, "the shift")
    return (_unsigned(a) >> _unsigned(b)).view(a.dtype)


def arithmetic_right_shift(a: Array, b: Array, round: bool) -> Any:
    require_range(b, 0, 8 * a.itemsize - 1, "the shift")
    if not round:
        return a >> b
    return (a >> b) + ((a >> np.maximum(b - 1, 0)) & (b > 0))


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


def absolute(x: Array) -> Any:
    if x.dtype == np.int32:
        require_range(x, -_INT32_MAX, _INT32_MAX, "int32 overflow: the operand")
    return np.abs(x)


def negate(x: Array, input_zp: int, output_zp: int) -> Any:
    if x.dtype in (np.int8, np.int16):
        info = np.iinfo(x.dtype)
        return np.clip(input_zp + output_zp - x.astype(np.int32), info.min, info.max).astype(
            x.dtype
        )
    if x.dtype == np.int32:
        require_range(x, -_INT32_MAX, _INT32_MAX, "int32 overflow: the operand")
    return -x


def count_leading_zeros(x: Array) -> Any:
    return 32 - np.frexp(_unsigned(x).astype(np.float64))[1]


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


def table(x: Array, table: Array) -> Any:
    if x.dtype == np.int8:
        return np.roll(table, 128).take(_unsigned(x))
    entries = table.astype(np.int32)
    index = (x >> 7).astype(np.intp) + 256
    slopes = np.diff(entries).take(index)
    require_range(slopes, *DType.INT16.limits, "the step between table entries")
    return (entries << 7).take(index) + slopes * (x & 127)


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
    Op.ABS: absolute,
    Op.ADD: partial(_checked, np.add),
    Op.ARITHMETIC_RIGHT_SHIFT: arithmetic_right_shift,
    Op.BITWISE_AND: np.bitwise_and,
    Op.BITWISE_NOT: np.invert,
    Op.BITWISE_OR: np.bitwise_or,
    Op.BITWISE_XOR: np.bitwise_xor,
    Op.CEIL: np.ceil,
    Op.CLAMP: clamp,
    Op.CLZ: count_leading_zeros,
    Op.COS: np.cos,
    Op.EQUAL: np.equal,
    Op.ERF: partial(in_blocks, erf),
    Op.EXP: np.exp,
    Op.FLOOR: np.floor,
    Op.GREATER: np.greater,
    Op.GREATER_EQUAL: np.greater_equal,
    Op.INTDIV: intdiv,
    Op.LOG: np.log,
    Op.LOGICAL_AND: np.logical_and,
    Op.LOGICAL_LEFT_SHIFT: left_shift,
    Op.LOGICAL_NOT: np.logical_not,
    Op.LOGICAL_OR: np.logical_or,
    Op.LOGICAL_RIGHT_SHIFT: logical_right_shift,
    Op.LOGICAL_XOR: np.logical_xor,
    Op.MAXIMUM: maximum,
    Op.MINIMUM: minimum,
    Op.MUL: mul,
    Op.NEGATE: negate,
    Op.POW: power,
    Op.RECIPROCAL: np.reciprocal,
    Op.RSQRT: lambda x: np.reciprocal(np.sqrt(x)),
    Op.SIGMOID: partial(in_blocks, sigmoid),
    Op.SIN: np.sin,
    Op.SUB: partial(_checked, np.subtract),
    Op.TABLE: partial(in_blocks, table),
    Op.TANH: np.tanh,
}
