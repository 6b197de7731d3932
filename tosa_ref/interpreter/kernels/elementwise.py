"""Elementwise operators on floats."""

from collections.abc import Callable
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


KERNELS: dict[str, Callable[..., Any]] = {
    Op.ABS: np.abs,
    Op.ADD: np.add,
    Op.CEIL: np.ceil,
    Op.CLAMP: clamp,
    Op.COS: np.cos,
    Op.EQUAL: np.equal,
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
    Op.SIN: np.sin,
    Op.SUB: np.subtract,
    Op.TANH: np.tanh,
}
