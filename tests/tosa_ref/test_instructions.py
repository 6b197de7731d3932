"""Worst-case operands for all that differs between processors.

`test_processors.py` runs this file again for other processors, some of them emulated. So it is
small, compiles few kernels, and needs no package but NumPy.
"""

import ctypes
import mmap
import os

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from tests.tosa_ref import naive
from tests.tosa_ref.building import extreme_values, graph_of, random_values, tensor
from tosa_ref import DType, Executor, UnpredictableError, const, make

I8, I16, I32, I48 = DType.INT8, DType.INT16, DType.INT32, DType.INT48
SUMS = {I8: I32, I16: I48}


def at_end_of_memory(array):
    """A copy that is followed by a page which cannot be read."""
    if os.name != "posix":
        return array
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run(node, *arrays):
    return Executor(graph_of(node)).run([at_end_of_memory(array) for array in arrays])[0]


@pytest.mark.parametrize(("dtype", "a_zp", "b_zp"), [(I8, 127, -128), (I16, 0, 0)])
@pytest.mark.parametrize("depth", [3, 1103])
def test_matmul(dtype, a_zp, b_zp, depth):
    rng = np.random.default_rng(0)
    a, b = (extreme_values(rng, dtype, (2, n, depth)) for n in (13, 29))
    a[0, 0], b[0, 0], a[0, 1], b[0, 1] = np.repeat(dtype.limits, 2)
    b = b.transpose(0, 2, 1)
    want = (a.astype(np.int64) - a_zp) @ (b.astype(np.int64) - b_zp)
    for right, arrays in ((const(b, dtype), [a]), (tensor(dtype, *b.shape, name="b"), [a, b])):
        node = make("MATMUL", tensor(dtype, *a.shape), right, a_zp=a_zp, b_zp=b_zp)
        np.testing.assert_array_equal(run(node, *arrays), want)


def test_matmul_whose_sums_of_bytes_exceed_32_bits():
    """A low byte of zero is packed as -128, whose square is the greatest product."""
    depth = 2**17 + 5
    a, b = np.full((1, 3, depth), 256, np.int16), np.full((1, depth, 2), -(2**15), np.int16)
    a[0, 1], b[0, :, 1] = -(2**14), 255
    node = make("MATMUL", tensor(I16, *a.shape), tensor(I16, *b.shape, name="b"))
    np.testing.assert_array_equal(run(node, a, b), a.astype(np.int64) @ b.astype(np.int64))


@pytest.mark.parametrize(("dtype", "zero_point"), [(I8, 127), (I8, -128), (I16, 0)])
@pytest.mark.parametrize(
    ("op", "channels", "kernel", "stride"),
    [
        ("CONV2D", 3, (3, 5), 2),
        ("CONV2D", 67, (3, 3), 1),
        ("DEPTHWISE_CONV2D", 17, (3, 3), 1),
        ("DEPTHWISE_CONV2D", 75, (5, 3), 2),
    ],
)
def test_convolution(op, channels, kernel, stride, dtype, zero_point):
    rng, dense = np.random.default_rng(0), op == "CONV2D"
    x = extreme_values(rng, dtype, (2, 13, 11, channels))
    w = extreme_values(rng, I8, (61, *kernel, channels) if dense else (*kernel, channels, 1))
    x[1, :6], w[..., :1, :] = dtype.limits[0], -128
    bias = rng.integers(-9999, 9999, 61 if dense else channels)
    window = {"pad": (1, 1, 2, 0), "stride": (stride,) * 2, "dilation": (1, 1)}
    operands = (tensor(dtype, *x.shape), const(w, I8), const(bias, SUMS[dtype]))
    have = run(make(op, *operands, input_zp=zero_point, **window), x)
    padded = np.pad(x.astype(np.int64) - zero_point, [(0, 0), (1, 1), (2, 0), (0, 0)])
    patches = sliding_window_view(padded, kernel, (1, 2))[:, ::stride, ::stride]
    formula = "nhwcij,oijc->nhwo" if dense else "nhwcij,ijcm->nhwc"
    np.testing.assert_array_equal(have, np.einsum(formula, patches, w.astype(np.int64)) + bias)


@pytest.mark.parametrize(
    ("size", "pad", "stride", "dilation"),
    [((1, 1), (1, 1, 1, 1), 1, 1), ((9, 3), (0, 0, 0, 0), 2, 1), ((5, 29), (4, 0, 3, 4), 1, 2)],
)
def test_depthwise_3x3_at_its_edges(size, pad, stride, dilation):
    """The stride and the dilation are vertical, so the window slides along each line."""
    rng = np.random.default_rng(0)
    x, w = (extreme_values(rng, I8, shape) for shape in ((2, *size, 33), (3, 3, 33, 1)))
    bias = rng.integers(-9999, 9999, 33)
    window = {"pad": pad, "stride": (stride, 1), "dilation": (dilation, 1), "input_zp": -7}
    node = make("DEPTHWISE_CONV2D", tensor(I8, *x.shape), const(w, I8), const(bias, I32), **window)
    want = naive.depthwise_conv(node.shape, x, w, bias, **node.attrs)
    np.testing.assert_array_equal(run(node, x), want)


@pytest.mark.parametrize("shape", [(1, 5), (31, 21)])
@pytest.mark.parametrize(
    ("dtype", "out_type", "shifts", "rounding_mode"),
    [
        (I32, I8, range(33, 63), "SINGLE_ROUND"),
        (I32, I16, range(33, 63), "DOUBLE_ROUND"),
        (I32, I8, range(2, 42), "SINGLE_ROUND"),
        (I32, I32, range(20, 42), "DOUBLE_ROUND"),
        (I32, I32, range(2, 33), "SINGLE_ROUND"),
        (I48, I16, range(32, 63), "SINGLE_ROUND"),
    ],
)
def test_rescale_of_each_channel(dtype, out_type, shifts, rounding_mode, shape):
    rng, scale32 = np.random.default_rng(0), dtype is I32
    shift = np.linspace(shifts[0], shifts[-1], shape[1]).astype(np.int64)
    most = 2**31 - 1 if scale32 else 2**15 - 1
    multiplier = rng.choice([most, most, most // 2 + 1, most // 3, 1], shape[1])
    x = extreme_values(rng, dtype, shape) >> rng.choice([0, 0, 1, 7, 20], shape)
    x = (x >> np.maximum(32 - shift, 0)).astype(dtype.numpy)
    attrs = {"out_type": out_type, "rounding_mode": rounding_mode, "scale32": scale32}
    attrs |= {"output_zp": -128 if out_type is I8 else 0, "per_channel": True}
    node = make("RESCALE", tensor(dtype, *shape), multiplier=multiplier, shift=shift, **attrs)
    np.testing.assert_array_equal(run(node, x), naive.rescale(shape, x, **node.attrs))


@pytest.mark.parametrize("multiplier", [2**30, 2**31 - 1])
def test_rescale_of_every_byte(multiplier):
    x = np.arange(-128, 128, dtype=np.int8)
    for shift in (9, 22, 30, 31, 32, 33, 38, 62):
        attrs = {"multiplier": [multiplier], "shift": [shift], "input_zp": 127, "out_type": I32}
        node = make("RESCALE", tensor(I8, 256), **attrs)
        np.testing.assert_array_equal(run(node, x), naive.rescale(x.shape, x, **node.attrs))


@pytest.mark.parametrize("zero_point", [-128, 127])
@pytest.mark.parametrize("shift", [22, 30, 31, 32, 38])
def test_rescale_by_a_power_of_two_rounds_and_saturates(shift, zero_point):
    near = np.array([0, 127, 255, 2**14, 2**15]) << max(shift - 30, 0) >> max(30 - shift, 0)
    x = np.add.outer([*near, *-near], [-129, -128, -2, -1, 0, 1, 2, 127, 128]).ravel()
    x = np.int32([*x, *np.array(I32.limits) >> max(32 - shift, 0)])
    attrs = {"multiplier": [2**30], "shift": [shift], "output_zp": zero_point, "out_type": I8}
    node = make("RESCALE", tensor(I32, x.size), **attrs)
    np.testing.assert_array_equal(run(node, x), naive.rescale(x.shape, x, **node.attrs))


@pytest.mark.parametrize(("multiplier", "out_type"), [(2**30, I32), (5, I32), (5, I8)])
@pytest.mark.parametrize("value", [2**19, -(2**19) - 1])
def test_rescale_refuses_a_value_just_too_large(value, multiplier, out_type):
    node = make("RESCALE", tensor(I32, 3), multiplier=[multiplier], shift=[20], out_type=out_type)
    with pytest.raises(UnpredictableError, match=f"value {value} is too large for a shift of 20"):
        run(node, np.int32([2**19 - 1, value, -(2**19)]))


@pytest.mark.parametrize("shift", [1, 9, 31, 32, 33, 63])
def test_multiply_and_shift(shift):
    ends = [-(2**31), -(2**31) + 1, -(2**30), -513, -512, -3, -1, 0, 1, 2, 512, 2**30, 2**31 - 1]
    exact = {(a, b): a * b + (1 << shift - 1) >> shift for a in ends for b in ends}
    fitting = {pair: y for pair, y in exact.items() if -(2**31) <= y < 2**31}

    def multiplied(pairs):
        a, b = (tensor(I32, len(pairs), name=name) for name in "ab")
        return run(make("MUL", a, b, shift=shift), *np.int32(pairs).T).tolist()

    assert multiplied(list(fitting)) == list(fitting.values())
    for pair in sorted(exact.keys() - fitting, key=lambda pair: abs(exact[pair]))[:6]:
        with pytest.raises(UnpredictableError, match=f"result {exact[pair]} is outside"):
            multiplied([(0, 0), pair])


@pytest.mark.parametrize("size", [7, 1001])
def test_table_of_bytes(size):
    table = np.random.default_rng(0).permutation(256) - 128
    x = np.resize(np.arange(-128, 128, dtype=np.int8), size)
    have = run(make("TABLE", tensor(I8, size), table=table), x)
    np.testing.assert_array_equal(have, table[x.astype(int) + 128])


def test_interpolated_table():
    rng = np.random.default_rng(0)
    table, x = rng.integers(-(2**14), 2**14, 513), random_values(rng, I16, 2001)
    x[:2] = I16.limits
    index, fraction = divmod(x.astype(int) + 2**15, 128)
    want = table[index] * 128 + np.diff(table)[index] * fraction
    np.testing.assert_array_equal(run(make("TABLE", tensor(I16, 2001), table=table), x), want)


def test_what_follows_a_short_row_is_not_judged():
    wide = tensor(I32, 4, 9)
    short = make("SLICE", wide, start=(0, 0), size=(4, 3))
    x = np.full(wide.shape, 2**31 - 1, np.int32)
    x[:, :3] = 5
    assert run(make("ADD", short, short), x).tolist() == [[10] * 3] * 4
