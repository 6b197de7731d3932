"""Reshapes float IR into the operators that quantize best."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lowering import npu_forms
from lowering.build import rebuilt, scalar_value
from lowering.composites import Composite
from lowering.value import Value, constant, operator, zeros
from quantizer.chains import collapse_chains
from tosa_ref import DType, Graph, Node, Target, make, originating
from tosa_ref.ir.operators import Op

_MAX_NPU_WINDOW = 64


def prepare(
    graph: Graph, target: Target, apart: Callable[[Node], Any]
) -> tuple[Graph, dict[Node, Node]]:
    """An equal graph, and what stands in it for each node. `apart` splits pointwise chains."""
    first: dict[Node, Node] = {}
    second: dict[Node, Node] = {}
    graph = collapse_chains(_substituted(graph, target, first), second, apart)
    return graph, {old: second[new] for old, new in first.items() if new in second}


def _substituted(graph: Graph, target: Target, replaced: dict[Node, Node]) -> Graph:
    pinned = any(node.op == Composite.PIN for node in graph.nodes)

    def convert(node: Node, inputs: tuple[Node, ...]) -> Node:
        new = rebuilt(node, inputs)
        with originating(node.origins):
            if target.npu and (form := npu_forms.other_convolution(new, target)):
                new = form
            elif node.op == Op.AVG_POOL2D:
                new = _average(new, target)
            elif target.npu and _is_global_pool(node):
                # An NPU sums along the last axis only, but it pools quickly.
                window = {"kernel": inputs[0].shape[1:3], "stride": (1, 1), "pad": (0, 0, 0, 0)}
                pool = make(Op.AVG_POOL2D, *inputs, **window)
                new = _average(pool, target) if pinned else pool
            elif node.op == Op.REDUCE_PRODUCT and node.dtype.is_float:
                new = _product(Value(inputs[0]), node.attrs["axis"]).node
            elif node.op == Op.POW and all(scalar_value(v) is None for v in inputs):
                base, exponent = map(Value, inputs)
                new = (base.apply(Op.LOG) * exponent).apply(Op.EXP).node
        replaced[node] = new
        return new

    return graph.mapped(convert)


def _is_global_pool(node: Node) -> bool:
    spatial = node.op == Composite.MEAN and node.rank == 4 and node.attrs["axes"] == (1, 2)
    return spatial and node.shape[0] == 1 and max(node.inputs[0].shape[1:3]) <= _MAX_NPU_WINDOW


def _average(pool: Node, target: Target) -> Node:
    """AVG_POOL2D rounds to its input's scale, though an average spans far less. A sum does not."""
    x, channels = Value(pool.inputs[0]), pool.shape[3]
    kernel, stride, pad = (pool.attrs[name] for name in ("kernel", "stride", "pad"))
    weight = constant(np.full((*kernel, channels, 1), 1 / np.prod(kernel)), DType.FP32)
    attrs = {"pad": pad, "stride": stride, "dilation": (1, 1)}
    y = operator(Op.DEPTHWISE_CONV2D, x, weight, zeros(channels, DType.FP32), **attrs)
    y = Value(npu_forms.other_convolution(y.node, target) or y.node)
    if not any(pad):
        return y.node
    # Padding does not count towards the average.
    shares = []
    for axis in (0, 1):
        starts = np.arange(y.shape[axis + 1]) * stride[axis] - pad[2 * axis]
        inside = np.minimum(starts + kernel[axis], x.shape[axis + 1]) - np.maximum(starts, 0)
        shares.append(kernel[axis] / inside)
    return (y * constant(np.outer(*shares)[None, :, :, None], DType.FP32)).node


def _product(x: Value, axis: int) -> Value:
    """By halves, so that each partial product has a range of its own."""
    while x.shape[axis] > 1:
        x = x.pad_axis(axis, 0, x.shape[axis] % 2, fill=1)
        half = x.shape[axis] // 2
        x = x.narrow(axis, 0, half) * x.narrow(axis, half, half)
    return x
