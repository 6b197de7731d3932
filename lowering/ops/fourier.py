"""Fourier transforms as products with constant matrices, which every target can compute."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from lowering.complex_value import Complex, bilinear
from lowering.frontend.torch_operators import aten
from lowering.ops.linear import linear
from lowering.ops.taking import take
from lowering.registry import Unsupported, call, lowers_complex
from lowering.value import Value, concat, constant, corrected, full
from tosa_ref import Array, DType, Op, make, objection, results

# A longer transform is split into two shorter ones, unless its length is prime.
_LONGEST_UNSPLIT = 512
# A device would spend longer on fetching a whole matrix than on using it for so few frames. So in a
# quantized model, their transform is split from this length up.
_FEW_FRAMES, _SHORTEST_SPLIT_FOR_FEW = 4, 256
_LARGEST_PRIME_FACTOR = 2048
_MOST_OVERLAPPING_FRAMES = 16  # Where more frames overlap than this, they are gathered.
_LEAST_ENVELOPE = 1e-11  # Below it, PyTorch refuses to invert a short-time transform.


@lru_cache(maxsize=4)
def _roots_of_unity(rows: int, columns: int, length: int, inverse: bool) -> tuple[Array, Array]:
    """exp(-2 pi i * row * column / length), or its conjugate for an inverse transform."""
    steps = np.outer(np.arange(rows), np.arange(columns)) % length
    roots = np.exp((1j if inverse else -1j) * math.tau * np.arange(length) / length)
    # Rounding makes the zeros among them exact.
    real, imag = (part.round(14).astype(np.float32)[steps] for part in (roots.real, roots.imag))
    return real, imag


def _roots(rows: int, columns: int, length: int, inverse: bool) -> Complex:
    parts = _roots_of_unity(rows, columns, length, inverse)
    return Complex(*(constant(part, DType.FP32) for part in parts))


def _by_products(
    x: Complex | Value, length: int, count: int, inverse: bool, split: bool = False
) -> Complex:
    """Long transforms take Cooley and Tukey's two steps, so that the matrices stay small."""
    rows = max(factor for factor in range(1, math.isqrt(length) + 1) if length % factor == 0)
    if (length <= _LONGEST_UNSPLIT and not split) or rows == 1:
        if length > _LARGEST_PRIME_FACTOR:
            raise Unsupported(
                f"its length has the prime factor {length:,}, "
                f"and the limit is {_LARGEST_PRIME_FACTOR:,}"
            )
        return bilinear(linear, x, _roots(count, x.shape[-1], length, inverse))
    batch, columns = x.shape[:-1], length // rows

    def as_columns(part: Value) -> Value:
        part = part.pad_axis(-1, 0, length - part.shape[-1])
        return part.reshape(-1, rows, columns).permute(0, 2, 1)

    y = _by_products(
        x.each(as_columns) if isinstance(x, Complex) else as_columns(x), rows, rows, inverse
    )
    y = (y * _roots(columns, rows, length, inverse)).each(lambda part: part.permute(0, 2, 1))
    y = _by_products(y, columns, math.ceil(count / rows), inverse)
    return y.each(lambda part: part.permute(0, 2, 1).reshape(*batch, -1).narrow(-1, 0, count))


def _by_fft2d(x: Complex | Value, length: int, count: int, inverse: bool) -> Complex | None:
    """TOSA's own operators, if the target has them. They take only powers of two."""
    if length.bit_count() != 1 or "fft" not in call().target.extensions:
        return None
    z = Complex.of(x).each(lambda v: v.pad_axis(-1, 0, length - v.shape[-1]).reshape(-1, 1, length))
    if isinstance(x, Value) and not inverse and count <= length // 2 + 1:
        node = make(Op.RFFT2D, z.real.node)
    else:
        node = make(Op.FFT2D, z.real.node, z.imag.node, inverse=inverse)
    if objection(node, call().target):
        return None
    y = Complex(*map(Value, results(node)))
    return y.each(lambda part: part.narrow(-1, 0, count).reshape(*x.shape[:-1], count))


def _transform(x: Complex | Value, dim: int, length: int, count: int, inverse: bool) -> Complex:
    """The first `count` results of an unscaled transform, of `x` padded with zeros to `length`."""
    x = x.each(lambda part: part.move(dim, -1)) if isinstance(x, Complex) else x.move(dim, -1)
    y = _by_products(x, length, count, inverse)
    precise = _by_fft2d(x, length, count, inverse) or y
    is_streamed = isinstance(x, Value) and math.prod(x.shape[:-1]) <= _FEW_FRAMES
    if is_streamed and _SHORTEST_SPLIT_FOR_FEW <= length <= _LONGEST_UNSPLIT:
        y = _by_products(x, length, count, inverse, split=True)
    if precise is not y:
        y = Complex(corrected(precise.real, y.real), corrected(precise.imag, y.imag))
    return y.each(lambda part: part.move(-1, dim))


def _scale(normalization: int, lengths: Sequence[int]) -> float:
    """PyTorch's modes are 0 for no scaling, 1 for the root of the size, and 2 for the size."""
    return float(math.prod(lengths) ** (-normalization / 2))


def _over_axes(z: Complex, dims: Sequence[int], inverse: bool) -> Complex:
    for dim in dims:
        z = _transform(z, dim, z.shape[dim], z.shape[dim], inverse)
    return z


@lowers_complex(aten._fft_c2c.default)
def complex_to_complex(
    z: Complex, dims: Sequence[int], normalization: int, forward: bool
) -> Complex:
    return _over_axes(z, dims, not forward) * _scale(normalization, [z.shape[d] for d in dims])


@lowers_complex(aten._fft_r2c.default)
def real_to_complex(x: Value, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    length = x.shape[dims[-1]]
    z = _transform(x, dims[-1], length, length // 2 + 1 if onesided else length, inverse=False)
    return _over_axes(z, dims[:-1], False) * _scale(normalization, [x.shape[d] for d in dims])


@lowers_complex(aten._fft_c2r.default)
def complex_to_real(z: Complex, dims: Sequence[int], normalization: int, length: int) -> Value:
    """Each frequency but the first and the middle one also stands for its mirror image."""
    scale = _scale(normalization, [*(z.shape[d] for d in dims[:-1]), length])
    dim, count = dims[-1], min(z.shape[dims[-1]], length // 2 + 1)
    z = _over_axes(z.each(lambda part: part.narrow(dim, 0, count)), dims[:-1], inverse=True)
    times = constant(np.where(2 * np.arange(count) % length, 2, 1) * scale, DType.FP32)
    z = z * times.with_rank(len(z.shape)).move(-1, dim)
    return _transform(z, dim, length, length, inverse=True).real


def _window(window: Value | None, length: int | None, n_fft: int) -> Value:
    """The window, in the middle of a frame."""
    window = full([length or n_fft], 1, DType.FP32) if window is None else window
    spare = n_fft - window.size
    return window.pad_axis(0, spare // 2, spare - spare // 2)


def _frames(x: Value, size: int, hop: int) -> Value:
    """[signals, samples] as [signals, frames, size]. A frame is a few whole hops side by side."""
    count, hops = (x.shape[1] - size) // hop + 1, math.ceil(size / hop)
    if hops > _MOST_OVERLAPPING_FRAMES:
        return take(x, 1, np.arange(count)[:, None] * hop + np.arange(size))
    x = x.pad_axis(1, 0, (count + hops - 1) * hop - x.shape[1]).reshape(x.shape[0], -1, hop)
    return concat([x.narrow(1, start, count) for start in range(hops)], 2).narrow(2, 0, size)


@lowers_complex(aten.stft.default)
def stft(
    x: Complex | Value,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Complex | Value | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Complex:
    if isinstance(x, Complex) or isinstance(window, Complex) or align_to_window:
        return NotImplemented  # type: ignore[no-any-return]
    frames = _frames(x.reshape(-1, x.shape[-1]), n_fft, hop_length or n_fft // 4)
    frames = frames * _window(window, win_length, n_fft)
    z = real_to_complex(frames, [2], int(normalized), onesided is not False)
    return z.each(lambda part: part.permute(0, 2, 1).reshape(*call().shape))


def _overlapped(frames: Value, hop: int) -> Value:
    """The sum of frames [signals, frames, size] that start a hop apart."""
    signals, count, size = frames.shape
    hops = math.ceil(size / hop)
    frames = frames.pad_axis(2, 0, hops * hop - size)
    first, *others = (
        frames.narrow(2, at * hop, hop).pad_axis(1, at, hops - 1 - at) for at in range(hops)
    )
    return sum(others, first).reshape(signals, -1).narrow(1, 0, (count - 1) * hop + size)


@lowers_complex(aten.istft.default)
def istft(
    z: Complex,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Complex | Value | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Value:
    if return_complex or isinstance(window, Complex):
        raise Unsupported("it has a lowering only for a real signal")
    window, hop = _window(window, win_length, n_fft), hop_length or n_fft // 4
    if window.array is None:
        raise Unsupported("its window is not a constant")
    z = z.each(lambda part: part.reshape(-1, *z.shape[-2:]).permute(0, 2, 1))
    signal = _overlapped(complex_to_real(z, [2], 1 if normalized else 2, n_fft) * window, hop)
    start = n_fft // 2 if center else 0
    kept = min(call().shape[-1], signal.shape[1] - start)
    positions = np.arange(z.shape[1])[:, None] * hop + np.arange(n_fft)
    envelope = np.bincount(positions.ravel(), np.tile(window.array**2, z.shape[1]))[start:][:kept]
    if envelope.min() < _LEAST_ENVELOPE:
        raise Unsupported("its windows leave gaps")
    signal = signal.narrow(1, start, kept) * constant(1 / envelope, DType.FP32)
    return signal.pad_axis(1, 0, call().shape[-1] - kept).reshape(*call().shape)
