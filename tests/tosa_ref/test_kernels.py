"""Exactness at the edges, accuracy, and results that the specification leaves undefined."""

import itertools
import math

import numpy as np
import pytest

from tests.tosa_ref import naive
from tests.tosa_ref.building import PLAIN_WINDOW, graph_of, random_values, run, tensor
from tosa_ref import DType, Executor, UnpredictableError, const, evaluate, make

I8, I16, I32, I48, F32 = DType.INT8, DType.INT16, DType.INT32, DType.INT48, DType.FP32
MOST = 2**31 - 1


# Products of 255 * 255 are odd, and their sum first passes 2**24 at a depth of 259.
@pytest.mark.parametrize("depth", [257, 258, 259, 517, 4127, 4129, 33025])
@pytest.mark.parametrize("op", ["CONV2D", "MATMUL", "TRANSPOSE_CONV2D", "DEPTHWISE_CONV2D"])
def test_worst_case_int8_sums_are_exact(op, depth):
    zeros = {"input_zp": -128, "weight_zp": -128}
    x, bias = np.full((1, 1, 1, depth), 127), ([-1], I32)
    if op == "MATMUL":
        y = run(op, (x[0], I8), (x.reshape(1, -1, 1), I8), a_zp=-128, b_zp=-128) - 1
    elif op == "CONV2D":
        y = run(op, (x, I8), (x, I8), bias, **PLAIN_WINDOW, **zeros)
    elif op == "TRANSPOSE_CONV2D":
        y = run(op, (x, I8), (x, I8), bias, out_pad=(0,) * 4, stride=(1, 1), **zeros)
    else:
        taps = x.reshape(-1, 25 if depth == 33025 else 1)
        y = run(
            op,
            (taps[None, ..., None], I8),
            (taps[..., None, None], I8),
            bias,
            **PLAIN_WINDOW,
            **zeros,
        )
    assert y.item() == 255 * 255 * depth - 1


@pytest.mark.parametrize("zero_point", [-128, 0, 127])
@pytest.mark.parametrize("depth", [1100, 4608, 20000])
def test_inputs_that_follow_the_weights_signs_are_exact(depth, zero_point):
    w = random_values(np.random.default_rng(depth), I8, (4, depth))
    x = np.concatenate([np.where(w > 0, 127, -128), np.where(w > 0, -128, 127)])
    y = run("MATMUL", (x[None], I8), (w.T[None], I8), a_zp=zero_point)
    np.testing.assert_array_equal(y[0], (x - zero_point) @ w.T.astype(np.int64))


def test_worst_case_int16_sums_are_exact():
    x = np.full((1, 1, 1, 100_001), 32767)
    assert run("MATMUL", (x[0], I16), (x.reshape(1, -1, 1), I16)).item() == 32767**2 * x.size
    y = run("CONV2D", (x, I16), (x // 258, I8), ([2**46 + 1], I48), **PLAIN_WINDOW)
    assert y.item() == 32767 * 127 * x.size + 2**46 + 1


@pytest.mark.parametrize("out_type", [I8, I16, I32])
@pytest.mark.parametrize("rounding_mode", ["SINGLE_ROUND", "DOUBLE_ROUND"])
def test_rescale_is_exact_next_to_a_tie(out_type, rounding_mode):
    """(n + 1) * (n - 1) falls one short of a tie here, which float64 loses past 53 bits."""
    for odd, power in itertools.product([1, 15, 255], range(15, 31)):
        if (n := odd << power) < MOST:
            x = const([n + 1, -n - 1, n, -n], I32)
            scale = {"multiplier": [n - 1], "shift": [2 * power + 1]}
            node = make("RESCALE", x, **scale, out_type=out_type, rounding_mode=rounding_mode)
            want = naive.rescale(node.shape, x.array, **node.attrs)
            np.testing.assert_array_equal(evaluate(node, x.array), want)


@pytest.mark.parametrize("shape", [(1, 70, 70, 9), (3, 2, 3001, 8), (40, 5, 5, 64)])
def test_large_convolutions_and_rescales_are_the_same_across_blocks(shape):
    rng = np.random.default_rng(0)
    x, w = random_values(rng, I8, shape), random_values(rng, I8, (5, 2, 3, shape[3]))
    y = run("CONV2D", (x, I8), (w, I8), ([7], I32), **PLAIN_WINDOW, input_zp=5)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(np.int64) - 5, (2, 3), (1, 2))
    np.testing.assert_array_equal(y, np.einsum("nhwcij,oijc->nhwo", windows, w) + 7)
    multiplier, shift = rng.integers(MOST, size=shape[3]), rng.integers(28, 33, shape[3])
    z = run("RESCALE", (x, I8), multiplier=multiplier, shift=shift, out_type=I16, per_channel=True)
    np.testing.assert_array_equal(z, (x * multiplier + (1 << shift - 1)) >> shift)


def test_padding_that_is_never_read_is_never_built():
    far = 2**30
    window = {"pad": (far,) * 4, "stride": (far, far)}
    x = const(np.full((1, 1, 1, 1), 3), F32)
    node = make("CONV2D", x, x, const([1], F32), **window, dilation=(1, 1))
    assert Executor(graph_of(node)).run([])[0].ravel().tolist() == [1, 1, 1, 1, 10, 1, 1, 1, 1]
    node = make("MAX_POOL2D", x, **window, kernel=(far + 1, far + 1))
    assert evaluate(node, x.array).ravel().tolist() == [3] * 4


@pytest.mark.parametrize(
    ("op", "exact"),
    [
        ("ERF", math.erf),
        ("EXP", math.exp),
        ("TANH", math.tanh),
        ("SIGMOID", lambda x: 1 / (1 + math.exp(-x))),
    ],
)
def test_float32_functions_are_within_four_ulp(op, exact):
    magnitudes = np.concatenate([np.geomspace(1e-30, 80, 20_000), np.linspace(0, 5, 20_000)])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    want = np.array([exact(value) for value in x.tolist()])
    assert (abs(run(op, (x, F32)) - want) <= 4 * np.spacing(abs(want).astype(np.float32))).all()


@pytest.mark.parametrize("shape", [(300_000, 2), (300_000, 1)])
def test_a_long_float_sum_keeps_its_precision(shape):
    y = run("REDUCE_SUM", (np.full(shape, 0.1), F32), axis=0)
    np.testing.assert_allclose(y, 30_000, rtol=5e-7)


def test_int32_rounds_once_on_its_way_to_bf16():
    just_above_a_tie = 2**30 + 2**22 + 1
    assert run("CAST", ([just_above_a_tie], I32), out_type=DType.BF16).item() == 2**30 + 2**23


def test_cast_saturates():
    y = run("CAST", ([3e9, -3e9, 2.5, np.inf], F32), out_type=I32)
    assert y.tolist() == [MOST, -MOST - 1, 2, MOST]


ONE = ([[[[1]]]], I8)
TO_INT32 = {"multiplier": [2**14], "out_type": I32}
UNDEFINED = [
    ("ADD", [([MOST], I32), ([1], I32)], {}, "overflow"),
    ("SUB", [([-MOST], I32), ([2], I32)], {}, "overflow"),
    ("ABS", [([-MOST - 1], I32)], {}, "overflow"),
    ("NEGATE", [([-MOST - 1], I32)], {}, "overflow"),
    ("MUL", [([MOST], I32), ([4], I32)], {"shift": 1}, "overflow"),
    ("INTDIV", [([1], I32), ([0], I32)], {}, "division by zero"),
    ("INTDIV", [([-MOST - 1], I32), ([-1], I32)], {}, "overflow"),
    ("REDUCE_SUM", [([MOST, 1, -5], I32)], {"axis": 0}, "running sum"),
    ("CONV2D", [ONE, ONE, ([MOST], I32)], PLAIN_WINDOW, "overflow"),
    (
        "MATMUL",
        [(np.full((1, 1, 2**17), -128), I8), (np.full((1, 2**17, 1), -128), I8)],
        {},
        "overflow",
    ),
    ("ARITHMETIC_RIGHT_SHIFT", [([1], I8), ([8], I8)], {}, "shift 8"),
    ("LOGICAL_LEFT_SHIFT", [([1], I32), ([-1], I32)], {}, "shift -1"),
    ("POW", [([0], F32), ([0], F32)], {}, "base of zero"),
    ("POW", [([np.inf], F32), ([1], F32)], {}, "finite"),
    ("GATHER", [([[[1]]], I8), ([[-1]], I32)], {}, "index -1"),
    ("SCATTER", [([[[1], [2]]], I8), ([[1, 1]], I32), ([[[1], [2]]], I8)], {}, "written twice"),
    ("TABLE", [([-32768], I16)], {"table": [-20000] + [20000] * 512}, "step"),
    ("RESCALE", [([512], I32)], TO_INT32 | {"shift": [10]}, "512 is too large for a shift of 10"),
    ("RESCALE", [([1], I32)], TO_INT32 | {"shift": [63]}, "shift 63"),
    ("RESCALE", [([1], I32)], {"multiplier": [-1], "shift": [9], "out_type": I8}, "multiplier -1"),
    ("RESCALE", [([2**40], I48)], TO_INT32 | {"shift": [2], "scale32": False}, "overflow"),
]


@pytest.mark.parametrize(("op", "operands", "attrs", "cause"), UNDEFINED)
def test_an_undefined_result_raises_and_names_the_operator(op, operands, attrs, cause):
    with pytest.raises(UnpredictableError, match=f"^{op} 'y0': .*{cause}"):
        run(op, *operands, **attrs)


@pytest.mark.parametrize(
    ("op", "a", "b", "dtype", "result"),
    [
        ("POW", -2, 3, F32, -8),
        ("LOGICAL_LEFT_SHIFT", 1, 8, I8, 0),
        ("LOGICAL_RIGHT_SHIFT", -1, 20, I16, 0),
    ],
)
def test_the_files_version_decides_what_is_undefined(op, a, b, dtype, result):
    assert run(op, (a, dtype), (b, dtype), version="0.80") == result
    with pytest.raises(UnpredictableError):
        run(op, (a, dtype), (b, dtype))


def test_nan_has_an_integer_value_only_in_0_80():
    assert run("CAST", (math.nan, F32), out_type=I32, version="0.80") == 0
    with pytest.raises(UnpredictableError, match="NaN has no int32 value"):
        run("CAST", (math.nan, F32), out_type=I32)


def quantized_sum(shift):
    a, b = (tensor(I8, 256, 256, name=name) for name in "ab")
    wide = [
        make("RESCALE", x, multiplier=[m], shift=[shift], input_zp=zero, out_type=I32)
        for x, m, zero in ((a, 2**30 + 12345, -7), (b, 2**30 + 999, 3))
    ]
    total = make("ADD", *wide)
    y = make("RESCALE", total, multiplier=[2**30], shift=[61 - shift], output_zp=5, out_type=I8)
    return total, make("CLAMP", y, min_val=-100, max_val=100)


@pytest.mark.parametrize("keep_sum", [False, True])
def test_fused_operators_give_the_bits_that_they_give_one_by_one(keep_sum):
    total, y = quantized_sum(12)
    graph = graph_of(y, *[total] * keep_sum)
    inputs = [grid.astype(np.int8) for grid in np.mgrid[-128:128, -128:128]]
    seen = {}
    stepwise = Executor(graph).run(inputs, seen.__setitem__)
    assert list(seen) == graph.nodes
    for have, want in zip(Executor(graph).run(inputs), stepwise, strict=True):
        np.testing.assert_array_equal(have, want, strict=True)


def test_fusing_hides_no_error_and_adds_none():
    executor = Executor(graph_of(quantized_sum(8)[1]))
    zeros = np.zeros((256, 256), np.int8)
    assert (executor.run([zeros, zeros])[0] == 7).all()
    with pytest.raises(UnpredictableError, match="too large for a shift of 8"):
        executor.run([zeros + 127, zeros])
