"""Reshapes float IR into the operators that quantize best."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lowering.build import rebuilt, scalar_value
from lowering.composites import Composite
from lowering.value import Value, constant, operator, zeros
from quantizer.chains import collapse_chains
from quantizer.masking import with_masks_from_zero
from quantizer.patterns.angles import with_exact_angles
from quantizer.patterns.slopes import with_prelus_whole
from quantizer.policy import Policy
from tosa_ref import DType, Graph, Node, originating
from tosa_ref.ir.operators import Op

# A transpose with a longer last axis than this can be slow.
_MOST_ROWS_ABREAST = 64


def quantizable(graph: Graph, policy: Policy, precision: Callable[[Node], Any]) -> Graph:
    """An equal graph of operators that have integer forms."""
    graph = with_masks_from_zero(graph)
    graph = with_exact_angles(graph, lambda node: precision(node).bits == "float")
    graph = with_prelus_whole(graph, precision)
    return collapse_chains(_substituted(graph, policy), precision)


def _substituted(graph: Graph, policy: Policy) -> Graph:
    def convert(node: Node, inputs: tuple[Node, ...]) -> Node:
        new = rebuilt(node, inputs)
        with originating(node.origins):
            if form := policy.float_substitute(new):
                new = form
            elif node.op == Op.AVG_POOL2D:
                new = _average_as_convolution(new, policy)
            elif node.op == Composite.SOFTMAX and not _is_attention(node, graph):
                new = _softmax_of_columns(new, policy.lanes) or new
            elif node.op == Op.REDUCE_PRODUCT and node.dtype.is_float:
                new = _product_by_halves(Value(inputs[0]), node.attrs["axis"]).node
            elif node.op == Op.POW and all(scalar_value(v) is None for v in inputs):
                base, exponent = map(Value, inputs)
                new = (base.apply(Op.LOG) * exponent).apply(Op.EXP).node
        return new

    return graph.mapped(convert)


def _is_attention(softmax: Node, graph: Graph) -> bool:
    readers = (v for r in graph.users[softmax] for v in (r, *graph.users[r]))
    return any(reader.op == Op.MATMUL for reader in readers)


def _softmax_of_columns(softmax: Node, lanes: int) -> Node | None:
    """A softmax of many short rows, between transposes that set the rows side by side."""
    x = Value(softmax.inputs[0])
    length, rows = x.shape[-1], x.size // x.shape[-1]
    abreast = max(n for n in range(1, _MOST_ROWS_ABREAST + 1) if rows % n == 0)
    is_short = softmax.attrs["axis"] == x.rank - 1 and length < lanes <= abreast
    if not is_short or rows < _MOST_ROWS_ABREAST:
        return None
    columns = x.reshape(1, -1, abreast, length).move(3, 2)
    return Value(rebuilt(softmax, (columns.node,), axis=2)).move(2, 3).reshape(*x.shape).node


def _average_as_convolution(pool: Node, policy: Policy) -> Node:
    """An average pool as a depthwise convolution, whose result can have a finer scale.

    AVG_POOL2D rounds to its input's scale, though averages span a far smaller range.
    """
    x, channels = Value(pool.inputs[0]), pool.shape[3]
    kernel, stride, pad = (pool.attrs[name] for name in ("kernel", "stride", "pad"))
    weight = constant(np.full((*kernel, channels, 1), 1 / np.prod(kernel)), DType.FP32)
    attrs = {"pad": pad, "stride": stride, "dilation": (1, 1)}
    y = operator(Op.DEPTHWISE_CONV2D, x, weight, zeros(channels, DType.FP32), **attrs)
    y = Value(policy.float_substitute(y.node) or y.node)
    if not any(pad):
        return y.node
    # Padding does not count towards the average.
    padding_factors = []
    for axis in (0, 1):
        starts = np.arange(y.shape[axis + 1]) * stride[axis] - pad[2 * axis]
        inside = np.minimum(starts + kernel[axis], x.shape[axis + 1]) - np.maximum(starts, 0)
        padding_factors.append(kernel[axis] / inside)
    return (y * constant(np.outer(*padding_factors)[None, :, :, None], DType.FP32)).node


def _product_by_halves(x: Value, axis: int) -> Value:
    """The product along an axis, as a tree, so that each partial product has its own range."""
    while x.shape[axis] > 1:
        x = x.pad_axis(axis, 0, x.shape[axis] % 2, fill=1)
        half = x.shape[axis] // 2
        x = x.narrow(axis, 0, half) * x.narrow(axis, half, half)
    return x
