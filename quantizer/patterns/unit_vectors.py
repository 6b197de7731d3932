"""Recognizes a vector divided by its length, so that it gets the integer form of a norm.

Mantissas and exponents would be right at any scale too, but take several times the cycles.
"""

import math
from collections.abc import Callable

from lowering.build import behind, rebuilt, scalar_value, split_constant
from lowering.composites import Composite
from lowering.value import Value
from tosa_ref import Graph, Node, Op, originating

# An eps up to this only keeps a length from zero, so it matters little how it is applied.
_MAX_EPS = 2e-5
_SHAPING = (Op.RESHAPE, Op.TILE)


def with_unit_vectors_as_norms(graph: Graph, stays_float: Callable[[Node], bool]) -> Graph:
    def visit(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = rebuilt(old, inputs)
        if node.op == Op.MUL and node.dtype.is_float and not stays_float(node):
            with originating(node.origins):
                for x, factor in (inputs, inputs[::-1]):
                    for recognize in (_normalized, _cosine):
                        if (new := recognize(x, factor)) is not None and new.size == node.size:
                            return new.reshape(*node.shape).node
        return node

    return graph.mapped(visit)


def _normalized(x: Node, factor: Node) -> Value | None:
    """x / |x|, if that is what x * factor is."""
    inverse = behind(factor, _SHAPING)
    if inverse.op not in (Op.RECIPROCAL, Op.RSQRT):
        return None
    length, eps = _without_eps(inverse.inputs[0])
    if inverse.op == Op.RSQRT:
        squares, eps = length, math.sqrt(eps)
    else:
        squares, inner_eps = _under_root(length)
        eps = max(eps, inner_eps)
    (a, b), axes = _dot_product(squares)
    lengths = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if a is not x or b is not x or math.isinf(eps) or not _lines_up(factor, squares, lengths):
        return None
    return _unit(x, axes, eps)


def _cosine(dot: Node, factor: Node) -> Value | None:
    """The dot product of a / |a| and b / |b|, if the product is dot(a, b) / (|a| |b|)."""
    if factor.op != Op.RECIPROCAL or dot.shape != factor.shape:
        return None
    product, eps = _without_eps(factor.inputs[0])
    (a, b), axes = _dot_product(behind(dot, (Op.RESHAPE,)))
    if a is None or b is None or a.shape != b.shape or product.op != Op.MUL:
        return None
    found = []
    for length in product.inputs:
        squares, own_eps = _under_root(_without_eps(length)[0])
        (x, y), own_axes = _dot_product(squares)
        plain = math.isfinite(own_eps) and length.shape == dot.shape
        found.append(x if x is y and own_axes == axes and plain else None)
    if found not in ([a, b], [b, a]):
        return None
    return (_unit(a, axes, eps) * _unit(b, axes, eps)).sum(*axes)


def _unit(x: Node, axes: tuple[int, ...], eps: float) -> Value:
    count = math.prod(x.shape[axis] for axis in axes)
    norm = Value(x).apply(Composite.NORM, axes=axes, eps=eps**2 / count, center=False)
    return norm * (1 / math.sqrt(count))


def _lines_up(factor: Node, squares: Node, shape: tuple[int, ...]) -> bool:
    """Whether each vector meets its own length, which a missing `keepdim` can prevent."""
    node, innermost = factor, factor
    while node is not squares:
        innermost = node.inputs[0] if node.op == Op.TILE else innermost
        if node.op == Op.TILE and node.inputs[0].shape != shape:
            return False
        node = next(v for v in node.inputs if v.op != Op.CONST)
    return innermost.shape == shape and (innermost is factor or factor.rank == len(shape))


def _without_eps(node: Node) -> tuple[Node, float]:
    """What is behind `x + eps` or `x.clamp(min=eps)`, and that eps."""
    node = behind(node, _SHAPING)
    if node.op == Op.CLAMP and node.attrs["max_val"] == math.inf:
        eps = node.attrs["min_val"]
        return (behind(node.inputs[0], _SHAPING), eps) if 0 <= eps <= _MAX_EPS else (node, 0)
    if node.op in (Op.ADD, Op.MAXIMUM) and (pair := split_constant(node)):
        eps = next(filter(None, map(scalar_value, node.inputs)), -1)
        if 0 < eps <= _MAX_EPS:
            return behind(pair[0], _SHAPING), eps
    return node, 0


def _under_root(length: Node) -> tuple[Node, float]:
    """What a square root is taken of, and the least that the root can be."""
    if length.op != Op.RECIPROCAL or length.inputs[0].op != Op.RSQRT:
        return length, math.inf
    squares, eps = _without_eps(length.inputs[0].inputs[0])
    return squares, math.sqrt(eps)


def _dot_product(node: Node) -> tuple[tuple[Node | None, ...], tuple[int, ...]]:
    """The two factors of a sum of products, and the axes that are summed."""
    axes = []
    while node.op == Op.REDUCE_SUM:
        axes.append(node.attrs["axis"])
        node = node.inputs[0]
    return (node.inputs, tuple(sorted(axes))) if axes and node.op == Op.MUL else ((None, None), ())
