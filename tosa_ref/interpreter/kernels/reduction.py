"""Reductions and Fourier transforms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosa_ref.ir.operators import Op


def reduce_product(x: Array, axis: int) -> Any:
    return x.prod(axis, x.dtype, keepdims=True)


def _without_nan(reduce: Callable[[Array], Any], x: Array, nan_mode: str, neutral: float) -> Any:
    """Apply a maximum or minimum. One that ignores NaN gives it only where it sees nothing else."""
    if nan_mode != "IGNORE" or not (missing := x != x).any():
        return reduce(x)
    seen = reduce(np.where(missing, neutral, -neutral).astype(x.dtype)) != neutral
    return np.where(seen, reduce(np.where(missing, x.dtype.type(neutral), x)), x.dtype.type("nan"))


def reduce_max(x: Array, axis: int, nan_mode: str) -> Any:
    return _without_nan(partial(np.max, axis=axis, keepdims=True), x, nan_mode, -np.inf)


def reduce_min(x: Array, axis: int, nan_mode: str) -> Any:
    return _without_nan(partial(np.min, axis=axis, keepdims=True), x, nan_mode, np.inf)


def argmax(x: Array, axis: int, nan_mode: str) -> Any:
    if nan_mode == "IGNORE":
        x = x == reduce_max(x, axis, nan_mode)
    return x.argmax(axis).astype(np.int32)


def fft(real: Array, imaginary: Array, inverse: bool, local_bound: bool) -> tuple[Array, Array]:
    x = real.astype(np.complex128)
    x.imag = imaginary
    return _parts(np.fft.ifft2(x, norm="forward") if inverse else np.fft.fft2(x), real)


def real_fft(x: Array, local_bound: bool) -> tuple[Array, Array]:
    return _parts(np.fft.rfft2(x.astype(np.float64)), x)


def _parts(spectrum: Array, like: Array) -> tuple[Array, Array]:
    return spectrum.real.astype(like.dtype), spectrum.imag.astype(like.dtype)


KERNELS: dict[str, Callable[..., Any]] = {
    Op.ARGMAX: argmax,
    Op.FFT2D: fft,
    Op.REDUCE_MAX: reduce_max,
    Op.REDUCE_MIN: reduce_min,
    Op.REDUCE_PRODUCT: reduce_product,
    Op.RFFT2D: real_fft,
}
