"""Finds sines and cosines of multiples of integers, such as rotary and sinusoidal embeddings.

Such an angle runs to thousands of radians, which no grid holds finely enough. Only its place within
a turn matters, and ANGLE computes that from the integer itself.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import zip_longest

import numpy as np

from lowering.bounds import Bounds
from lowering.build import rebuilt, split_constant
from lowering.composites import Composite
from lowering.value import Value, concat, constant, full
from tosa_ref import Array, DType, Graph, Node, evaluate, make, originating
from tosa_ref.ir.operators import MOVEMENT, Op

# An angle may be a sum of multiples of this many integer tensors, such as a row and a column.
_MAX_TERMS = 8
_LINEAR = MOVEMENT | {Op.CAST, Op.NEGATE, Op.ADD, Op.SUB, Op.MUL, Op.CONCAT, Op.MATMUL, Op.CONV2D}


def wrapped(angle: Array) -> Array:
    """The same angle, from -pi to pi."""
    return np.asarray((angle + math.pi) % math.tau - math.pi)


@dataclass(frozen=True)
class _Linear:
    """The sum of an offset and of integer tensors times constants, which all have one rank."""

    terms: tuple[tuple[Value, Array], ...]
    offset: Array

    def times(self, factor: Array | float) -> "_Linear":
        return _Linear(tuple((n, c * factor) for n, c in self.terms), self.offset * factor)

    def plus(self, other: "_Linear") -> "_Linear":
        return _Linear(self.terms + other.terms, self.offset + other.offset)

    def moved(self, shape: tuple[int, ...], move: Callable[[Value], Value]) -> "_Linear":
        """After an operator that only moves the elements of a tensor of this shape."""

        def moved_array(array: Array) -> Array:
            # Moving each element's position keeps all the bits of the float64 constants.
            positions = constant(np.arange(array.size).reshape(array.shape), DType.INT32)
            return _compact(array.reshape(-1)[_computed(move(positions.expand(*shape)).node)])

        terms = tuple((move(n.expand(*shape)), moved_array(c)) for n, c in self.terms)
        return _Linear(terms, moved_array(self.offset))


def _computed(node: Node) -> Array:
    return node.array if node.op == Op.CONST else evaluate(node, *map(_computed, node.inputs))


def _compact(array: Array) -> Array:
    """The array with length one on each axis along which it does not change."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return array


def with_exact_angles(graph: Graph, stays_float: Callable[[Node], bool]) -> Graph:
    """The graph with ANGLE before each sine and cosine whose argument is made from integers."""
    from_integers: set[Node] = set()
    linear: dict[Node, _Linear | None] = {}
    reduced: dict[Node, Node] = {}

    def linear_form(node: Node) -> _Linear | None:
        if node not in linear:
            linear[node] = _as_linear(node, linear_form) if node in from_integers else None
        return linear[node]

    def within_turns(node: Node) -> Node:
        """A tensor that differs from this one only by whole turns."""
        if node not in reduced:
            with originating(node.origins):
                if (form := linear_form(node)) and _needs_reducing(form):
                    reduced[node] = _angle(form).expand(*node.shape).node
                elif node.op in (Op.ADD, Op.SUB) and any(map(linear_form, node.inputs)):
                    reduced[node] = rebuilt(node, tuple(map(within_turns, node.inputs)))
                else:
                    reduced[node] = node
        return reduced[node]

    def visit(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = rebuilt(old, inputs)
        if node.op in (Op.SIN, Op.COS) and not stays_float(node):
            return rebuilt(node, (within_turns(inputs[0]),))
        if inputs and all(v.op == Op.CONST or v.dtype.is_int or v in from_integers for v in inputs):
            from_integers.add(node)
        return node

    is_periodic = any(node.op in (Op.SIN, Op.COS) for node in graph.nodes)
    return graph.mapped(visit) if is_periodic else graph


def _needs_reducing(form: _Linear) -> bool:
    """One multiple of an 8-bit integer does not, since a table holds all its values."""
    if not all(np.isfinite(array).all() for array in (form.offset, *(c for _, c in form.terms))):
        return False
    (n, coefficients), *others = form.terms
    low, high = Bounds()[n.node]
    return bool(others) or coefficients.size > 1 or form.offset.size > 1 or high - low > 255


def _angle(form: _Linear) -> Value:
    offsets = [form.offset, *[np.zeros((1,) * form.offset.ndim)] * (len(form.terms) - 1)]
    angles = [
        Value(make(Composite.ANGLE, n.node, frequencies=frequencies, offsets=offset))
        for (n, frequencies), offset in zip(form.terms, offsets)
    ]
    return reduce(Value.__add__, angles)


def _as_linear(node: Node, linear_form: Callable[[Node], _Linear | None]) -> _Linear | None:
    zero = np.zeros((1,) * node.rank)
    if not node.dtype.is_float or node.op not in _LINEAR:
        return None
    if node.op == Op.CAST and node.inputs[0].dtype.is_int:
        return _Linear(((Value(node.inputs[0]).cast(DType.INT32), zero + 1),), zero)
    parts = []
    for operand in node.inputs:
        is_constant = operand.op == Op.CONST
        part = (
            _Linear((), operand.array.astype(np.float64)) if is_constant else linear_form(operand)
        )
        if part is None:
            return None
        parts.append(part)
    form = None
    if node.op in MOVEMENT:
        form = parts[0].moved(node.inputs[0].shape, lambda x: x.apply(node.op, **node.attrs))
    elif node.op == Op.NEGATE:
        form = parts[0].times(-1)
    elif node.op in (Op.ADD, Op.SUB):
        form = parts[0].plus(parts[1].times(-1 if node.op == Op.SUB else 1))
    elif node.op == Op.MUL and (pair := split_constant(node)):
        form = parts[node.inputs.index(pair[0])].times(pair[1])
    elif node.op == Op.CONCAT:
        form = _joined(node, parts)
    elif node.op in (Op.MATMUL, Op.CONV2D):
        form = _product(node, parts)
    return form if form and 0 < len(form.terms) <= _MAX_TERMS else None


def _joined(node: Node, parts: list[_Linear]) -> _Linear:
    axis, shapes = node.attrs["axis"], [operand.shape for operand in node.inputs]

    def joined(arrays: list[Array]) -> Array:
        return _compact(np.concatenate(list(map(np.broadcast_to, arrays, shapes)), axis))

    absent = full((), 0, DType.INT32), np.zeros(())
    terms = tuple(
        (
            concat([n.expand(*shape) for (n, _), shape in zip(row, shapes)], axis),
            joined([coefficients for _, coefficients in row]),
        )
        for row in zip_longest(*(part.terms for part in parts), fillvalue=absent)
    )
    return _Linear(terms, joined([part.offset for part in parts]))


def _product(node: Node, parts: list[_Linear]) -> _Linear | None:
    """A short matrix product with a constant, as the sum of its outer products."""
    total = _Linear((), np.zeros((1,) * node.rank))
    position, axis = 0, node.rank - 1
    if node.op == Op.CONV2D:
        weight = parts[1].offset
        is_linear_layer = weight.shape[1:3] == (1, 1) and node.shape[:3] == node.inputs[0].shape[:3]
        if not is_linear_layer or any(node.attrs["pad"]) or parts[1].terms or parts[2].terms:
            return None
        factors = [weight[:, 0, 0, k] for k in range(weight.shape[3])]
        total = _Linear((), total.offset + parts[2].offset)
    elif not parts[1].terms:
        factors = np.split(parts[1].offset, parts[1].offset.shape[1], 1)
    elif not parts[0].terms:
        factors, position, axis = np.split(parts[0].offset, parts[0].offset.shape[2], 2), 1, 1
    else:
        return None
    if len(factors) > _MAX_TERMS:
        return None
    shape = node.inputs[position].shape
    for index, factor in enumerate(factors):
        row = parts[position].moved(shape, partial(Value.narrow, dim=axis, start=index, length=1))
        total = total.plus(row.times(factor))
    return total
