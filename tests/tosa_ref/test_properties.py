"""Drawn operators, against naive kernels and against Arm's reference model."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import tosa_ref
from tests.tosa_ref import naive
from tests.tosa_ref.building import graph_of, needs_arm
from tests.tosa_ref.strategies import COMPUTING, operators
from tosa_ref import arm, const, evaluate, make

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
SUMMING = {*naive.KERNELS, "REDUCE_SUM", "FFT2D", "RFFT2D"} - {"MAX_POOL2D", "RESCALE"}
ROUNDING = {"COS", "ERF", "EXP", "LOG", "POW", "RECIPROCAL", "RSQRT", "SIGMOID", "SIN", "TANH"}


def tolerance(node):
    """None but for floats. Two sums may differ by some roundings of the magnitudes summed."""
    dtype = node.results[0].dtype if node.results else node.dtype
    if not dtype.is_float or node.op not in {*SUMMING, *ROUNDING, "REDUCE_PRODUCT"}:
        return 0
    info = ml_dtypes.finfo(dtype.numpy)
    eps, tiny = float(info.eps), float(info.smallest_subnormal)
    if node.op in SUMMING:
        magnitudes = [np.nan_to_num(abs(x.array.astype(np.float32)), posinf=0) for x in node.inputs]
        if node.results:
            return 4 * eps * sum(m.sum() for m in magnitudes)
        operands = [const(m, x.dtype) for m, x in zip(magnitudes, node.inputs)]
        reach = evaluate(node, *(x.array for x in operands)).astype(np.float64)
        return 4 * eps * reach + 4 * tiny
    exact = evaluate(node, *(x.array for x in node.inputs)).astype(np.float64)
    # The specification bounds TANH's error near zero absolutely, and Arm's model makes use of that.
    return 4 * eps * np.nan_to_num(abs(exact), posinf=0) + (eps if node.op == "TANH" else tiny)


def assert_close(have, want, node):
    assert have.shape == want.shape
    if have.dtype.kind in "bi":
        np.testing.assert_array_equal(have, want, repr(node.attrs))
        return
    have, want = have.astype(np.float64), want.astype(np.float64)
    with np.errstate(invalid="ignore"):
        agree = (
            (have == want)
            | (np.isnan(have) & np.isnan(want))
            | (abs(have - want) <= tolerance(node))
        )
    assert agree.all(), (node, node.attrs, have[~agree], want[~agree])


@pytest.mark.parametrize("op", naive.KERNELS)
@settings(SEEDED, max_examples=80)
@given(data=st.data())
def test_agrees_with_a_naive_kernel(op, data):
    node = data.draw(operators(op))
    arrays = [x.array for x in node.inputs]
    with np.errstate(invalid="ignore"):
        want = naive.KERNELS[op](node.shape, *arrays, **node.attrs)
    assert_close(evaluate(node, *arrays), want, node)


@needs_arm
@pytest.mark.parametrize("op", COMPUTING)
@settings(SEEDED, max_examples=4, phases=[Phase.generate])
@given(data=st.data())
def test_agrees_with_arm(op, data):
    nodes = [data.draw(operators(op)) for _ in range(12 if op in naive.KERNELS else 4)]
    graph = graph_of(*nodes)
    tosa = tosa_ref.write(graph)
    have, want = tosa_ref.load(tosa).run(), arm.run_reference_model(tosa, {})
    for name, y in zip(graph.output_names, graph.outputs):
        assert_close(have[name], want[name], y.inputs[0] if y.op == "RESULT" else y)


@pytest.mark.parametrize("op", COMPUTING)
@settings(SEEDED, max_examples=8)
@given(data=st.data())
def test_rebuilding_and_both_file_versions_keep_the_result(op, data):
    node = data.draw(operators(op))
    graph = graph_of(make(node.op, *node.inputs, **node.attrs))
    want = tosa_ref.Executor(graph_of(node)).run([])
    versions = [
        "1.0",
        *["0.80"] * (not tosa_ref.objection(node, tosa_ref.Target.parse("TOSA-0.80+MI"))),
    ]
    for version in versions:
        have = tosa_ref.load(tosa_ref.write(graph, version)).run()
        for ours, theirs in zip(have.values(), want, strict=True):
            np.testing.assert_array_equal(ours, theirs.astype(ours.dtype))
