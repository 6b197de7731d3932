"""Slow and plain kernels, one element at a time, in Python's own numbers."""

import math
from fractions import Fraction

import numpy as np


def _numbers(x):
    return (x if x.dtype.kind == "i" else x.astype(np.float64)).astype(object)


def _tabulate(shape, element):
    return np.array([element(*index) for index in np.ndindex(shape)]).reshape(shape)


def _inside(place, x):
    return all(0 <= i < length for i, length in zip(place, x.shape[1:-1]))


def _taps(x, position, kernel, stride, pad, dilation=(1, 1)):
    """Each tap of the window at an output position that is not padding, and its input place."""
    for tap in np.ndindex(*kernel):
        place = [
            p * s - b + t * d for p, s, b, t, d in zip(position, stride, pad[::2], tap, dilation)
        ]
        if _inside(place, x):
            yield tap, tuple(place)


def conv(shape, x, w, bias, pad, stride, dilation, input_zp, weight_zp, **_):
    x, w, bias = _numbers(x) - input_zp, _numbers(w) - weight_zp, _numbers(bias)

    def element(n, *rest):
        *position, o = rest
        taps = _taps(x, position, w.shape[1:-1], stride, pad, dilation)
        return sum(sum(x[n][place] * w[o][tap]) for tap, place in taps) + bias[o % len(bias)]

    return _tabulate(shape, element)


def depthwise_conv(shape, x, w, bias, pad, stride, dilation, input_zp, weight_zp, **_):
    x, w, bias = _numbers(x) - input_zp, _numbers(w) - weight_zp, _numbers(bias)

    def element(n, row, column, o):
        c, m = divmod(o, w.shape[3])
        taps = _taps(x, (row, column), w.shape[:2], stride, pad, dilation)
        return sum(x[n][place][c] * w[tap][c, m] for tap, place in taps) + bias[o % len(bias)]

    return _tabulate(shape, element)


def transpose_conv(shape, x, w, bias, out_pad, stride, input_zp, weight_zp, **_):
    x, w = _numbers(x) - input_zp, _numbers(w) - weight_zp
    y = np.zeros(shape, object) + _numbers(bias)
    for n, row, column, o, i, j in np.ndindex(*x.shape[:3], *w.shape[:3]):
        place = row * stride[0] + out_pad[0] + i, column * stride[1] + out_pad[2] + j
        if _inside(place, y):
            y[n][place][o] += sum(x[n, row, column] * w[o, i, j])
    return np.array(y.tolist())


def matmul(shape, a, b, a_zp, b_zp, **_):
    a, b = _numbers(a) - a_zp, _numbers(b) - b_zp
    return _tabulate(shape, lambda n, i, j: sum(a[n, i] * b[n, :, j]))


def _pooled(shape, x, reduce, **window):
    x = _numbers(x)
    return _tabulate(
        shape,
        lambda n, i, j, c: reduce([x[n][place][c] for _, place in _taps(x, (i, j), **window)]),
    )


def max_pool(shape, x, nan_mode, **window):
    def greatest(values):
        numbers = [value for value in values if value == value]
        spoiled = nan_mode == "PROPAGATE" and len(numbers) < len(values)
        return math.nan if spoiled else max(numbers, default=math.nan)

    return _pooled(shape, x, greatest, **window)


def _rounded(value):
    return math.floor(value + Fraction(1, 2))


def avg_pool(shape, x, input_zp, output_zp, acc_type, **window):
    def mean(values):
        count = len(values)
        if acc_type.is_float:
            return sum(values) / count
        bits = (count - 1).bit_length()
        reciprocal = Fraction((2**30 + 1) * 2**bits // count, 2 ** (30 + bits))
        result = _rounded((sum(values) - count * input_zp) * reciprocal) + output_zp
        return min(max(result, np.iinfo(x.dtype).min), np.iinfo(x.dtype).max)

    return _pooled(shape, x, mean, **window)


def rescale(shape, x, multiplier, shift, out_type, input_zp, output_zp, rounding_mode, **flags):
    low, high = (0, 2**out_type.bits - 1) if flags["output_unsigned"] else out_type.limits

    def element(*index):
        channel = index[-1] if flags["per_channel"] else 0
        value = int(x[index]) % 2 ** (8 * x.itemsize) if flags["input_unsigned"] else int(x[index])
        value -= input_zp
        product = value * int(multiplier[channel])
        if rounding_mode == "DOUBLE_ROUND" and shift[channel] > 31:
            product += 2**30 if value >= 0 else -(2**30)
        result = _rounded(Fraction(product, 2 ** int(shift[channel]))) + output_zp
        return min(max(result, low), high)

    return _tabulate(shape, element).astype(out_type.numpy)


def resize(shape, x, scale, offset, border, mode):
    is_integer, x = x.dtype.kind == "i", _numbers(x)

    def neighbours(axis, position):
        up, down = scale[2 * axis : 2 * axis + 2]
        whole, part = divmod(position * down + offset[axis], up)
        low, high = max(whole, 0), min(whole + 1, x.shape[axis + 1] - 1)
        if mode == "NEAREST":
            return [(high if 2 * part >= up else low, 1)]
        return (
            [(low, up - part), (high, part)]
            if is_integer
            else [(low, 1 - part / up), (high, part / up)]
        )

    def element(n, row, column, c):
        return sum(
            x[n, i, j, c] * p * q for i, p in neighbours(0, row) for j, q in neighbours(1, column)
        )

    return _tabulate(shape, element)


KERNELS = {
    "AVG_POOL2D": avg_pool,
    "CONV2D": conv,
    "CONV3D": conv,
    "DEPTHWISE_CONV2D": depthwise_conv,
    "MATMUL": matmul,
    "MAX_POOL2D": max_pool,
    "RESCALE": rescale,
    "RESIZE": resize,
    "TRANSPOSE_CONV2D": transpose_conv,
}
