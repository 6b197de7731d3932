"""Building nodes, with constants folded on the way."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tosa_ref import Array, DType, Graph, Node, TosaError, const, evaluate, make
from tosa_ref.ir.operators import CONTROL_FLOW, ELEMENTWISE, MOVEMENT, REDUCTIONS, Op

_FOLDABLE = (
    ELEMENTWISE
    | REDUCTIONS
    | MOVEMENT
    | {Op.CONCAT, Op.PAD, Op.GATHER, Op.SCATTER, Op.MATMUL, Op.ARGMAX}
)

# A constant of up to this size is stored, however small the constants that it is made from.
_ALWAYS_STORED_ELEMENTS = 1 << 16


def bloats(result_size: int, operand_size: int) -> bool:
    """Whether storing a result would take far more room than storing what it is made from."""
    return result_size > max(_ALWAYS_STORED_ELEMENTS, 2 * operand_size)


def quantized_const(values: Array, dtype: DType, scales: Array | None) -> Node:
    """A float constant that the model had quantized: each element is a multiple of its scale."""
    node = const(values, dtype)
    if scales is None:
        return node
    return replace(node, attrs={**node.attrs, "scales": np.broadcast_to(scales, node.shape)})


def own_scales(constant: Node) -> Array | None:
    """The scale of each element, if a constant comes from `quantized_const`."""
    scales: Array | None = constant.attrs.get("scales")
    return scales


def folded(node: Node) -> Node | None:
    """The constant that a node computes, if its operands are constants and it is worth storing."""
    if node.op not in _FOLDABLE or any(operand.op != Op.CONST for operand in node.inputs):
        return None
    if bloats(node.size, sum(operand.size for operand in node.inputs)):
        return None
    arrays = [operand.array for operand in node.inputs]
    if node.op in MOVEMENT and (scales := own_scales(node.inputs[0])) is not None:
        return quantized_const(evaluate(node, *arrays), node.dtype, evaluate(node, scales))
    # NumPy views do not copy a weight, and tied weights can still be recognized by their address.
    if is_broadcast(node):
        return const(np.broadcast_to(arrays[0], node.shape), node.dtype)
    if node.op == Op.TRANSPOSE:
        return const(arrays[0].transpose(node.attrs["perms"]), node.dtype)
    if node.op == Op.RESHAPE:
        return const(arrays[0].reshape(node.shape), node.dtype)
    try:
        return const(evaluate(node, *arrays), node.dtype)
    except TosaError:
        return None


def build(op: str, *inputs: Node, **attrs: Any) -> Node:
    """A new node, or the constant that it computes."""
    node = make(op, *inputs, **attrs)
    return folded(node) or node


def rebuilt(node: Node, inputs: tuple[Node, ...], **changes: Any) -> Node:
    """The same operator on other operands, or with other attributes."""
    if inputs == node.inputs and not changes:
        return node
    new = make(node.op, *inputs, **{**node.attrs, **changes})
    new.origins = node.origins
    return new


def mapped_subgraphs(node: Node, transform: Callable[[Graph], Graph]) -> dict[str, Graph]:
    """The transformed branches or loop graphs of a node, by the names of their attributes."""
    return {name: transform(v) for name, v in node.attrs.items() if isinstance(v, Graph)}


def in_subgraphs(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """The graph with each of its own branches and loops transformed."""
    if not any(node.op in CONTROL_FLOW for node in graph.nodes):
        return graph

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        return rebuilt(node, inputs, **mapped_subgraphs(node, transform))

    return graph.mapped(visit)


def reshape(x: Node, shape: tuple[int, ...]) -> Node:
    return x if x.shape == shape else build(Op.RESHAPE, x, shape=shape)


def transpose(x: Node, perms: tuple[int, ...]) -> Node:
    return x if perms == tuple(range(x.rank)) else build(Op.TRANSPOSE, x, perms=perms)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else build(Op.CAST, x, out_type=dtype)


def scalar(value: float, dtype: DType, rank: int) -> Node:
    with np.errstate(over="ignore"):
        return const(np.full((1,) * rank, value, dtype.numpy), dtype)


def behind(node: Node, ops: Collection[str]) -> Node:
    """The tensor that a chain of these operators starts from."""
    while node.op in ops:
        node = node.inputs[0]
    return node


def is_broadcast(node: Node) -> bool:
    """Whether a node is a TILE that repeats only axes of length one."""
    return node.op == Op.TILE and all(
        have in (1, want) for have, want in zip(node.inputs[0].shape, node.shape)
    )


def inverse(perms: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes this one."""
    return tuple(perms.index(axis) for axis in range(len(perms)))


def squarest_divisor(length: int) -> int:
    """The shorter side of the most nearly square rectangle with this many elements."""
    return max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)


def scalar_value(node: Node) -> float | None:
    """The value of a constant of one element."""
    return float(node.array.item()) if node.op == Op.CONST and node.size == 1 else None


def split_constant(node: Node) -> tuple[Node, Array] | None:
    """The other operand and the constant of a commutative operator that has one."""
    a, b = node.inputs
    if b.op == Op.CONST:
        return a, b.array
    return (b, a.array) if a.op == Op.CONST else None


def unbroadcast(array: Array) -> Array:
    """The array with length one on each axis along which it only repeats in memory."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
