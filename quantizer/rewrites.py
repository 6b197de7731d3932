"""Reshapes float IR into the operators that quantize best."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lowering.build import rebuilt, scalar_value
from lowering.value import Value, constant, operator, zeros
from quantizer.chains import collapse_chains
from quantizer.masking import with_masks_from_zero
from quantizer.patterns.angles import with_exact_angles
from quantizer.policy import Policy
from tosa_ref import DType, Graph, Node, originating
from tosa_ref.ir.operators import Op


def quantizable(graph: Graph, policy: Policy, precision: Callable[[Node], Any]) -> Graph:
    """An equal graph of operators that have integer forms."""
    graph = with_masks_from_zero(graph)
    graph = with_exact_angles(graph, lambda node: precision(node).bits == "float")
    return collapse_chains(_substituted(graph, policy), precision)


def _substituted(graph: Graph, policy: Policy) -> Graph:
    def convert(node: Node, inputs: tuple[Node, ...]) -> Node:
        new = rebuilt(node, inputs)
        with originating(node.origins):
            if form := policy.float_substitute(new):
                new = form
            elif node.op == Op.AVG_POOL2D:
                new = _average_as_convolution(new, policy)
            elif node.op == Op.REDUCE_PRODUCT and node.dtype.is_float:
                new = _product_by_halves(Value(inputs[0]), node.attrs["axis"]).node
            elif node.op == Op.POW and all(scalar_value(v) is None for v in inputs):
                base, exponent = map(Value, inputs)
                new = (base.apply(Op.LOG) * exponent).apply(Op.EXP).node
        return new

    return graph.mapped(convert)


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
