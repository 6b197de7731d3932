"""The compiled kernels at sizes that take many tiles, fused, and on threads."""

import copy
import math
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tosa_ref
from tests.tosa_ref import naive
from tests.tosa_ref.building import (
    PLAIN_WINDOW,
    extreme_values,
    graph_of,
    needs_arm,
    random_values,
    tensor,
)
from tosa_ref import DType, Executor, Graph, UnpredictableError, arm, const, make
from tosa_ref.interpreter.native import runner

I8, I16, I32, I48, F32 = DType.INT8, DType.INT16, DType.INT32, DType.INT48, DType.FP32
SUMS = {I8: I32, I16: I48}


def run_on_threads(node, *arrays):
    executor = Executor(graph_of(node))
    executor.threads = 3
    return executor.run(arrays)[0]


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(("dtype", "a_zp", "b_zp"), [(I8, 0, 0), (I8, -128, 127), (I16, 0, 0)])
@pytest.mark.parametrize(
    ("batches", "rows", "depth", "columns"),
    [(1, 1, 701, 1003), (5, 67, 66, 45), (1, 200, 1030, 270)],
)
def test_exact_matmul(batches, rows, depth, columns, dtype, a_zp, b_zp, fixed):
    rng = np.random.default_rng(rows)
    a = extreme_values(rng, dtype, (batches, rows, depth))
    b = extreme_values(rng, dtype, (batches, columns, depth)).transpose(0, 2, 1)
    right = const(b, dtype) if fixed else tensor(dtype, *b.shape, name="b")
    node = make("MATMUL", tensor(dtype, *a.shape), right, a_zp=a_zp, b_zp=b_zp)
    have = run_on_threads(node, a, *[b] * (not fixed))
    np.testing.assert_array_equal(have, (a - np.float64(a_zp)) @ (b - np.float64(b_zp)))


@pytest.mark.parametrize(("dtype", "zero_point"), [(I8, 127), (I16, 0)])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 3)])
@pytest.mark.parametrize("op", ["CONV2D", "DEPTHWISE_CONV2D"])
def test_exact_convolution(op, stride, dilation, dtype, zero_point):
    rng, channels = np.random.default_rng(0), 119
    x = extreme_values(rng, dtype, (2, 31, 29, channels))
    w = extreme_values(rng, I8, (50, 3, 3, channels) if op == "CONV2D" else (3, 3, channels, 1))
    bias = rng.integers(-9999, 9999, 50 if op == "CONV2D" else channels)
    window = {"pad": (1, 1, 2, 0), "stride": (stride,) * 2, "dilation": (dilation,) * 2}
    operands = (tensor(dtype, *x.shape), const(w, I8), const(bias, SUMS[dtype]))
    have = run_on_threads(make(op, *operands, input_zp=zero_point, **window), x)
    padded = np.pad(x - np.float64(zero_point), [(0, 0), (1, 1), (2, 0), (0, 0)])
    patches = sliding_window_view(padded, (2 * dilation + 1,) * 2, (1, 2))
    patches = patches[:, ::stride, ::stride, :, ::dilation, ::dilation]
    formula = "nhwcij,oijc->nhwo" if op == "CONV2D" else "nhwcij,ijcm->nhwc"
    np.testing.assert_array_equal(have, np.einsum(formula, patches, w, optimize=True) + bias)


@pytest.mark.parametrize("channels", [1827, 1828])
def test_exact_convolution_where_four_times_the_sum_just_fits(channels):
    """Winograd's method finds that multiple, and must leave the second case to the plain one."""
    x, w = np.full((1, 14, 14, channels), -128, np.int8), np.full((32, 3, 3, channels), -128)
    operands = (tensor(I8, *x.shape), const(w, I8), const([7], I32))
    have = run_on_threads(make("CONV2D", *operands, input_zp=127, **PLAIN_WINDOW), x)
    assert np.unique(have).tolist() == [9 * channels * 255 * 128 + 7]


@pytest.mark.parametrize("op", ["MAX_POOL2D", "AVG_POOL2D"])
def test_exact_pooling_of_windows_that_overlap_a_lot(op):
    x = random_values(np.random.default_rng(0), I8, (2, 6, 9, 3))
    node = make(op, tensor(I8, *x.shape), kernel=(5, 4), stride=(1, 1), pad=(4, 2, 0, 1))
    want = naive.KERNELS[op](node.shape, x, **node.attrs)
    np.testing.assert_array_equal(run_on_threads(node, x), want)


def random_graph(rng, dtype):
    """Arithmetic, broadcasts, views and reductions, on values that stay far from overflow."""
    shape = [(3, 50, 70), (2, 700, 9), (1, 2, 40_000), (4, 1, 1)][rng.integers(4)]
    nodes = [tensor(dtype, *shape)]

    def like(x):
        """Another tensor that broadcasts to the shape of this one."""
        fitting = [y for y in nodes if all(m in (1, n) for m, n in zip(y.shape, x.shape))]
        shape = [n if rng.random() < 0.3 else 1 for n in x.shape]
        fitting.append(const(rng.integers(-9, 9, shape), dtype))
        return fitting[rng.integers(len(fitting))]

    for _ in range(25):
        x, axis = nodes[-1 - rng.integers(min(3, len(nodes)))], int(rng.integers(3))
        half = [-(-n // 2) if i == axis else n for i, n in enumerate(x.shape)]
        ends = [n - m for n, m in zip(x.shape, half)]
        grows = x.size < 50_000
        match rng.integers(14):
            case 0 | 1:
                y = make(rng.choice(["ADD", "SUB"]), like(x), x)
            case 2:
                y = make("SELECT", make("GREATER", x, like(x)), like(x), make("NEGATE", x))
            case 3:
                y = make("SUB", x, make("REDUCE_MAX", x, axis=axis))
            case 4:
                sums = make("REDUCE_SUM", _signs(x), axis=axis)
                y = make("ADD", x, _signs(sums))
            case 5:
                y = make("TRANSPOSE", x, perms=rng.permutation(3))
            case 6:
                y = make("RESHAPE", x, shape=rng.permutation(x.shape))
            case 7:
                y = make("SLICE", x, start=ends, size=half)
            case 8:
                y = make("REVERSE", x, axis=axis)
            case 9 if grows:
                y = make("CONCAT", x, make("ABS", x), axis=axis)
            case 10 if grows:
                y = make("TILE", x, multiples=[1 + (i == axis) for i in range(3)])
            case 11 if grows:
                y = make("PAD", x, padding=rng.integers(2, size=6), pad_const=3)
            case 12:
                rows = [rng.permutation(x.shape[1])[: half[1]] for _ in range(x.shape[0])]
                picked = make("GATHER", x, const(rows, I32))
                y = make("SCATTER", x, const(np.flip(rows, 1), I32), picked)
            case _:
                y = make("MUL", x, _signs(like(x)))
        nodes.append(y)
    outputs = (nodes[-1], nodes[-2], nodes[12])
    return Graph((nodes[0],), outputs, ("a", "b", "c"))


def _signs(x):
    low, high = (const([[[limit]]], x.dtype) for limit in (-1, 1))
    return make("MINIMUM", make("MAXIMUM", x, low), high)


@needs_arm
@pytest.mark.parametrize("dtype", [I32, F32])
@pytest.mark.parametrize("seed", range(12))
def test_fused_graphs_agree_with_arm(seed, dtype):
    rng = np.random.default_rng(seed)
    graph = random_graph(rng, dtype)
    tosa = tosa_ref.write(graph)
    inputs = {x.name: rng.integers(-9, 9, x.shape).astype(dtype.numpy) for x in graph.inputs}
    model = tosa_ref.load(tosa)
    model.threads = 2
    have, want = model.run(inputs), arm.run_reference_model(tosa, inputs)
    for name in want:
        np.testing.assert_array_equal(have[name], want[name])


def test_fused_floats_keep_nan_and_infinity():
    x = tensor(F32, 600, 20)
    y = make("MAXIMUM", make("RSQRT", x), make("REDUCE_MIN", make("RECIPROCAL", x), axis=1))
    graph = graph_of(y, make("CLAMP", make("NEGATE", x), min_val=-1, max_val=math.inf))
    special = [math.nan, math.inf, -math.inf, 0.0, -0.0, -1, 1e-40, 3]
    values = np.random.default_rng(0).choice(special, x.shape, p=[0.01] * 7 + [0.93])
    arrays = [values.astype(np.float32)]
    one_by_one = Executor(graph).run(arrays, lambda node, value: None)
    for have, want in zip(Executor(graph).run(arrays), one_by_one, strict=True):
        np.testing.assert_array_equal(have, want)


def busy_graph():
    """A convolution, and a RESCALE that has no result where the input is large."""
    weight = const(np.ones((64, 1, 1, 64)), I8)
    sums = make("CONV2D", tensor(I8, 1, 150, 150, 64), weight, const([0], I32), **PLAIN_WINDOW)
    scaled = make("RESCALE", sums, multiplier=[2**12], shift=[12], out_type=I32)
    scaled.name = "scaled"
    return graph_of(make("ABS", scaled))


def test_a_run_that_interrupts_another_has_memory_of_its_own(monkeypatch):
    run_tiles, waiting, results = runner._runner(), [], []

    def after_another_run(*arguments):
        if waiting:
            results.append(executor.run([waiting.pop()])[0].tolist())
        return run_tiles(*arguments)

    monkeypatch.setattr(runner, "_runner", lambda: after_another_run)
    executor = Executor(graph_of(make("NEGATE", tensor(I32, 2))))
    results.append(executor.run([np.int32([1, 2])])[0].tolist())
    waiting.append(np.int32([3, 4]))
    results.append(executor.run([np.int32([5, 6])])[0].tolist())
    assert results == [[-1, -2], [-3, -4], [-5, -6]]


def test_one_executor_serves_several_threads():
    executor = Executor(busy_graph())
    executor.threads = 2

    def run(value):
        return np.unique(executor.run([np.full((1, 150, 150, 64), value, np.int8)])[0]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(12))) == [[64 * value] for value in range(12)]


@pytest.mark.parametrize("threads", [1, 4])
def test_a_fused_operator_is_named_with_the_value_that_failed(threads):
    executor = Executor(busy_graph())
    executor.threads = threads
    x = np.zeros((1, 150, 150, 64), np.int8)
    x[0, 100, 3], x[0, 149, 149] = 40, 50
    with pytest.raises(UnpredictableError, match=r"^RESCALE 'scaled': the value 2560 is too large"):
        executor.run([x])
    assert not executor.run([0 * x])[0].any()


@pytest.mark.parametrize(("indices", "cause"), [([0, 3], "index 3 is outside"), ([1, 1], "twice")])
def test_indices_are_checked_inside_a_segment(indices, cause):
    x, places = make("ABS", tensor(I32, 1, 3, 2)), tensor(I32, 1, 2, name="places")
    graph = graph_of(make("SCATTER", x, places, make("GATHER", x, places)))
    with pytest.raises(UnpredictableError, match=cause):
        Executor(graph).run([np.ones((1, 3, 2), np.int32), np.array([indices], np.int32)])


@pytest.mark.parametrize(
    ("op", "dtype", "result"), [("REDUCE_SUM", F32, 0), ("REDUCE_ALL", DType.BOOL, True)]
)
def test_a_reduction_of_nothing_gives_its_neutral_value(op, dtype, result):
    node = make(op, tensor(dtype, 2, 0), axis=1)
    assert run_on_threads(node, np.empty((2, 0), dtype.numpy)).tolist() == [[result]] * 2


def test_an_array_of_the_wrong_size_never_reaches_machine_code():
    with pytest.raises(ValueError, match="broadcast"):
        Executor(graph_of(make("ABS", tensor(I32, 1000)))).run([np.ones(5, np.int32)])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_model_uses_its_own_memory(duplicate):
    offsets = np.arange(100, dtype=np.int32)
    executor = Executor(graph_of(make("ADD", tensor(I32, 100), const(offsets, I32))))
    zeros = [np.zeros(100, np.int32)]
    executor.run(zeros)
    other = duplicate(executor)
    offsets[:] = 0
    np.testing.assert_array_equal(other.run(zeros)[0], np.arange(100))


def test_reading_a_file_does_not_load_the_compiler(tmp_path):
    (tmp_path / "model.tosa").write_bytes(tosa_ref.write(busy_graph()))
    code = "import sys, tosa_ref; tosa_ref.load(sys.argv[1]); sys.exit('llvmlite' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.tosa"], check=True)
