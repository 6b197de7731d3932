"""Sums of the products of a high and a low byte, which the interpreter computes as one product."""

from unittest import mock

import numpy as np
import pytest

from tests.tosa_ref.building import PLAIN_WINDOW, extreme_values, graph_of, tensor
from tosa_ref import DType, Executor, UnpredictableError, const, make
from tosa_ref.interpreter.native.kernels.joined_bytes import ByteSum

I8, I16, I32 = DType.INT8, DType.INT16, DType.INT32
WINDOW = {"pad": (1, 0, 2, 2), "stride": (1, 2), "dilation": (1, 1)}


def scaled(x, exponent, multiplier=2**30, **attrs):
    if not exponent:
        return x
    return make("RESCALE", x, multiplier=[multiplier], shift=[30 - exponent], out_type=I32, **attrs)


def products(op, channels=19, **low_attrs):
    """Those of the inputs "high" and "low" with one factor."""
    rng = np.random.default_rng(0)
    if op == "MATMUL":
        right = tensor(I8, 2, channels, 21, name="right")
        return [make(op, tensor(I8, 2, 7, channels, name=n), right) for n in ("high", "low")]
    shape = (channels, 3, 3, channels) if op == "CONV2D" else (3, 3, channels, 1)
    weights = const(extreme_values(rng, I8, shape) >> 1 | -128 * (rng.random(shape) < 0.1), I8)
    return [
        make(
            op,
            tensor(I8, 1, 6, 7, channels, name=name),
            weights,
            const(rng.integers(-9999, 9999, channels), I32),
            **WINDOW | attrs,
        )
        for name, attrs in (("high", {}), ("low", low_attrs))
    ]


def check(*outputs, joins, arrays=None):
    """A watched run takes one operator at a time, so it never joins any."""
    graph, rng = graph_of(*outputs), np.random.default_rng(1)
    arrays = arrays or [extreme_values(rng, I8, x.shape) for x in graph.inputs]
    with mock.patch.object(ByteSum, "plan", autospec=True, side_effect=ByteSum.plan) as plan:
        results = Executor(graph).run(arrays)
    assert plan.called == joins
    for have, want in zip(results, Executor(graph).run(arrays, lambda *_: None), strict=True):
        np.testing.assert_array_equal(have, want, strict=True)
    return [call.args[0] for call in plan.call_args_list]


@pytest.mark.parametrize("exponent", [0, 5, 8])
@pytest.mark.parametrize("channels", [3, 19])
@pytest.mark.parametrize("op", ["CONV2D", "DEPTHWISE_CONV2D", "MATMUL"])
def test_a_joined_sum_has_the_same_bits(op, channels, exponent):
    high, low = products(op, channels)
    check(make("ADD", scaled(low, exponent - 8), scaled(high, exponent)), joins=True)


def deep_sum(depth, exponent):
    """Every factor is -128, so each product is `depth * 2**14`."""
    weights, bias = const(np.full((2, 1, 1, depth), -128), I8), const([0], I32)
    inputs = [tensor(I8, 1, 1, 1, depth, name=name) for name in ("high", "low")]
    high, low = (make("CONV2D", x, weights, bias, **PLAIN_WINDOW) for x in inputs)
    total = make("ADD", scaled(high, exponent), scaled(low, exponent - 8))
    return total, [np.full(x.shape, -128, np.int8) for x in inputs]


@pytest.mark.parametrize(("depth", "exponent"), [(127, 8), (510, 6), (511, 6), (2**15 - 1, 0)])
def test_the_largest_sums_that_are_joined(depth, exponent):
    total, arrays = deep_sum(depth, exponent)
    check(total, joins=True, arrays=arrays)


def test_a_product_that_is_too_large_for_its_rescale_is_still_refused():
    total, arrays = deep_sum(128, 8)
    with pytest.raises(UnpredictableError, match="2097152 is too large for a shift of 22"):
        Executor(graph_of(total)).run(arrays)


def test_what_only_looks_like_a_sum_of_bytes_is_not_joined():
    high, low = products("CONV2D")
    for terms in (
        (high, scaled(low, -7)),
        (high, scaled(low, -8, multiplier=2**30 + 2**20)),
        (high, scaled(low, -8, rounding_mode="DOUBLE_ROUND")),
        (high, scaled(products("CONV2D")[1], -8)),
    ):
        check(make("ADD", *terms), joins=False)
    for attrs in ({"input_zp": 3}, {"weight_zp": 3}, {"pad": (0, 1, 2, 2)}):
        high, low = products("CONV2D", **attrs)
        check(make("ADD", high, scaled(low, -8)), joins=False)


def test_a_product_that_is_needed_by_itself_is_not_joined():
    high, low = products("MATMUL")
    total = make("ADD", high, scaled(low, -8))
    check(total, low, joins=False)
    check(make("SUB", total, high), joins=False)


def rescaled(x, exponent, dtype, **attrs):
    return make("RESCALE", x, multiplier=[2**30], shift=[30 - exponent], out_type=dtype, **attrs)


def bytes_of(x, restored_by=8, other=None, **low_attrs):
    high = rescaled(x, -8, I8)
    rest = make("SUB", rescaled(other or x, 0, I32), rescaled(high, restored_by, I32))
    return high, rescaled(rest, 0, I8, **low_attrs)


def sum_for(pair, factor):
    weights, bias = const(np.full((1, 3, 1, 1), factor), I8), const([5], I32)
    high, low = (make("CONV2D", x, weights, bias, **WINDOW | {"stride": (1, 1)}) for x in pair)
    return make("ADD", scaled(high, 8), low)


WHOLE = tensor(I16, 1, 256, 256, 1, name="whole")
EVERY_INT16 = np.arange(-(2**15), 2**15, dtype=np.int16).reshape(WHOLE.shape)


def test_two_sums_read_the_tensor_that_their_bytes_came_from():
    pair = bytes_of(WHOLE)
    sums = check(sum_for(pair, 3), sum_for(pair, -128), joins=True, arrays=[EVERY_INT16])
    assert [found.split.whole for found in sums] == [WHOLE, WHOLE]


@pytest.mark.parametrize("byte", [0, 1])
def test_a_byte_that_is_needed_by_itself_is_still_computed(byte):
    pair = bytes_of(WHOLE)
    other = make("NEGATE", pair[byte])
    (found,) = check(sum_for(pair, 3), other, joins=True, arrays=[EVERY_INT16])
    assert found.split


@pytest.mark.parametrize(
    "change", [{"restored_by": 7}, {"output_zp": 1}, {"other": make("REVERSE", WHOLE, axis=1)}]
)
def test_what_only_looks_like_a_split_is_computed(change):
    (found,) = check(sum_for(bytes_of(WHOLE, **change), 3), joins=True, arrays=[EVERY_INT16])
    assert not found.split
