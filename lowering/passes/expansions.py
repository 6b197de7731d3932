"""The float forms of the composites, and the pass that expands most of them before optimizing.

A composite that stands for one PyTorch operator has its expansion beside that operator's lowering.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from lowering.build import in_subgraphs, rebuilt
from lowering.composites import EXPANSIONS, KEPT_UNTIL_LEGALIZATION, Composite, expands
from lowering.value import Value, constant, select
from tosa_ref import Array, DType, Graph, Node, Op, ordered, originating
from tosa_ref.spec.verifier import LEVELS


def expand(node: Node, forms: Mapping[str, Callable[..., Any]] = EXPANSIONS) -> Node:
    """A composite in simpler operators, which may be composites too."""
    with originating(node.origins):
        value: Value = forms[node.op](*map(Value, node.inputs), **node.attrs)
        return value.cast(node.dtype).node


def _expands_early(node: Node) -> bool:
    return node.op in EXPANSIONS and node.op not in KEPT_UNTIL_LEGALIZATION


def expand_early(graph: Graph, choose: Callable[[Node], Node] = expand) -> Graph:
    """The graph without composites other than those that are kept until legalization."""
    graph = in_subgraphs(graph, lambda inner: expand_early(inner, choose))
    if not any(map(_expands_early, graph.nodes)):
        return graph
    done: dict[Node, Node] = {}

    def visit(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = rebuilt(old, inputs)
        if _expands_early(node):
            form = choose(node)
            for part in ordered([form], done):
                done[part] = visit(part, tuple(done[operand] for operand in part.inputs))
            return done[form]
        done[node] = node
        return node

    return graph.mapped(visit)


@expands(Composite.CORRECTED)
def precise_form(precise: Value, simple: Value) -> Value:
    return precise


@expands(Composite.FLOAT_ONLY)
def unchanged(x: Value) -> Value:
    return x


@expands(Composite.MEAN)
def mean(x: Value, axes: tuple[int, ...]) -> Value:
    if x.rank == 4 and axes == (1, 2) and max(x.shape[1:3]) <= LEVELS["8k"].kernel:
        return x.apply(Op.AVG_POOL2D, kernel=x.shape[1:3], stride=(1, 1), pad=(0, 0, 0, 0))
    return x.wide().sum(*axes) * (1 / math.prod(x.shape[axis] for axis in axes))


@expands(Composite.NORM)
def norm(x: Value, axes: tuple[int, ...], eps: float, center: bool) -> Value:
    """Zero mean, if `center`, and unit mean square over some axes. Statistics are in fp32."""
    x = x.wide()
    if center:
        x = x - mean(x, axes)
    return x * (mean(x * x, axes) + eps).apply(Op.RSQRT)


@expands(Composite.SOFTMAX)
def softmax(x: Value, axis: int, log: bool) -> Value:
    x = x.wide()
    x = x - x.reduce(Op.REDUCE_MAX, [axis])
    exponentials = x.apply(Op.EXP)
    total = exponentials.sum(axis)
    # The total is at least one, so its reciprocal cannot overflow.
    return x - total.apply(Op.LOG) if log else exponentials * total.reciprocal()


@expands(Composite.PRELU)
def prelu(x: Value, slopes: Array) -> Value:
    return select(x >= 0, x, x * constant(slopes, x.dtype))


def _levels(x: Value, scale: float, zero_point: int, low: int, high: int) -> Value:
    """The nearest multiple of the scale, as an integer. CAST rounds ties to even."""
    return (x.wide() / scale).clamp(low - zero_point, high - zero_point).cast(DType.INT32)


@expands(Composite.QUANTIZE)
def quantize(x: Value, scale: float, zero_point: int, low: int, high: int) -> Value:
    return _levels(x, scale, zero_point, low, high) + zero_point


@expands(Composite.PIN)
def pin(x: Value, scale: float, zero_point: int, low: int, high: int) -> Value:
    return _levels(x, scale, zero_point, low, high).cast(DType.FP32) * scale
