"""The tensors that lowerings compute with: IR nodes with PyTorch's broadcasting and notation."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

import lowering.build as build
from lowering.composites import Composite
from lowering.registry import Unsupported
from lowering.subnormals import is_safe_divisor
from tosa_ref import Array, DType, Node, const
from tosa_ref.ir.operators import MOVEMENT, Op
from tosa_ref.spec.verifier import LEVELS

_MAX_CONCAT_OPERANDS = LEVELS["8k"].tensor_list
_LARGEST_FP8E4M3 = 448.0
_DIVISOR_RANGE = 2.0**64  # The square root of fp32's range.


class Value:
    """A tensor in PyTorch's layout. Operators take values of one type, or Python numbers."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def array(self) -> Array | None:
        """The elements, if they are known when compiling."""
        return self.node.array if self.node.op == Op.CONST else None

    def __repr__(self) -> str:
        return f"Value({self.node.type})"

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth value when compiling: use select()")

    def axis(self, dim: int) -> int:
        """The axis that a PyTorch `dim` names. A negative one counts from the end."""
        return dim % max(self.rank, 1)

    def apply(self, op: str, **attrs: Any) -> Value:
        """A TOSA operator with this as its only tensor operand."""
        return operator(op, self, **attrs)

    def cast(self, dtype: DType) -> Value:
        """TOSA's cast: float to integer rounds to nearest, where PyTorch truncates."""
        x = self
        if dtype is DType.FP8E4M3 and x.dtype is not dtype:
            # PyTorch saturates in this type, where TOSA alone would give NaN.
            x = x.cast(DType.FP32).clamp(-_LARGEST_FP8E4M3, _LARGEST_FP8E4M3)
        return Value(build.cast(x.node, dtype))

    def computable(self) -> Value:
        """In fp32, if this is an 8-bit float. TOSA moves those, but sums them only in fp16."""
        return self.wide() if self.dtype.bits == 8 else self

    def wide(self) -> Value:
        """In fp32, if this is a narrower float."""
        return self.cast(DType.FP32) if self.dtype.is_float else self

    def reshape(self, *shape: int) -> Value:
        inferred = self.size // max(1, -math.prod(shape))
        return Value(build.reshape(self.node, tuple(inferred if n == -1 else n for n in shape)))

    def with_rank(self, rank: int) -> Value:
        """With axes of length one in front, up to this rank."""
        return self.reshape(*[1] * (rank - self.rank), *self.shape)

    def unsqueeze(self, dim: int) -> Value:
        axis = dim % (self.rank + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def without(self, axes: Iterable[int]) -> Value:
        """With these axes of length one removed."""
        dropped = {self.axis(dim) for dim in axes}
        return self.reshape(*(n for axis, n in enumerate(self.shape) if axis not in dropped))

    def permute(self, *dims: int) -> Value:
        return Value(build.transpose(self.node, tuple(self.axis(dim) for dim in dims)))

    def move(self, source: int, destination: int) -> Value:
        """With one axis moved to another place."""
        if self.rank == 0:
            return self
        order = [axis for axis in range(self.rank) if axis != self.axis(source)]
        order.insert(self.axis(destination), self.axis(source))
        return self.permute(*order)

    def tile(self, *multiples: int) -> Value:
        return self if all(m == 1 for m in multiples) else self.apply(Op.TILE, multiples=multiples)

    def expand(self, *shape: int) -> Value:
        x = self.with_rank(len(shape))
        return x.tile(*(max(want, 1) if have == 1 else 1 for have, want in zip(x.shape, shape)))

    def narrow(self, dim: int, start: int, length: int) -> Value:
        axis = self.axis(dim)
        if length == self.shape[axis]:
            return self
        starts = [start if i == axis else 0 for i in range(self.rank)]
        return self.apply(Op.SLICE, start=starts, size=self.shape_with(axis, length))

    def strided(self, dim: int, start: int, count: int, step: int) -> Value:
        """`count` elements along an axis, `step` apart."""
        if step == 1 or count == 1:
            return self.narrow(dim, start, count)
        axis = self.axis(dim)
        before, after = math.prod(self.shape[:axis]), math.prod(self.shape[axis + 1 :])
        x = self.pad_axis(axis, 0, max(0, count * step - self.shape[axis]))
        # Take whole steps, shifted back where the last would run over the end.
        phase = max(0, start + count * step - x.shape[axis])
        if phase >= step:
            x, phase = x.pad_axis(axis, 0, phase), 0
        steps = x.narrow(axis, start - phase, count * step).reshape(before, count, step, after)
        return steps.narrow(2, phase, 1).reshape(*self.shape_with(axis, count))

    def repeated(self, dim: int, count: int) -> Value:
        """Each element `count` times in a row."""
        axis = self.axis(dim)
        y = self.reshape(math.prod(self.shape[: axis + 1]), 1, -1).tile(1, count, 1)
        return y.reshape(*self.shape_with(axis, self.shape[axis] * count)) if count > 1 else self

    def shape_with(self, dim: int, length: int) -> tuple[int, ...]:
        """The shape with another length on one axis."""
        return tuple(length if i == self.axis(dim) else n for i, n in enumerate(self.shape))

    def pad(self, amounts: Sequence[tuple[int, int]], fill: float = 0) -> Value:
        """Padded by (before, after) on each axis; a negative amount crops."""
        x = self
        padding = [max(amount, 0) for pair in amounts for amount in pair]
        if any(padding):
            fill = build.scalar(fill, x.dtype, 0).array.item()
            x = x.apply(Op.PAD, padding=padding, pad_const=fill)
        for axis, (before, after) in enumerate(amounts):
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        return x

    def pad_axis(self, dim: int, before: int, after: int, fill: float = 0) -> Value:
        axis = self.axis(dim)
        return self.pad([(before, after) if i == axis else (0, 0) for i in range(self.rank)], fill)

    def reduce(self, op: str, axes: Iterable[int]) -> Value:
        """A TOSA reduction over some axes, which stay with length one."""
        x = self
        for axis in sorted({self.axis(dim) for dim in axes} if self.rank else (), reverse=True):
            if x.shape[axis] > 1:
                x = x.apply(op, axis=axis)
        return x

    def sum(self, *axes: int) -> Value:
        return self.reduce(Op.REDUCE_SUM, axes)

    def mean(self, *axes: int) -> Value:
        reduced = {self.axis(dim) for dim in axes if self.rank and self.shape[dim] > 1}
        return self.apply(Composite.MEAN, axes=tuple(sorted(reduced))) if reduced else self

    def clamp(self, low: float = -math.inf, high: float = math.inf) -> Value:
        if not self.dtype.is_float:
            x = self if low == -math.inf else maximum(self, low)
            return x if high == math.inf else minimum(x, high)
        low, high = (build.scalar(v, self.dtype, 0).array.item() for v in (min(low, high), high))
        return self.apply(Op.CLAMP, min_val=low, max_val=high)

    def reciprocal(self) -> Value:
        return self.apply(Op.RECIPROCAL)

    def eq(self, other: Operand) -> Value:
        if self.dtype is DType.BOOL:
            return ~(self ^ other)
        return elementwise(Op.EQUAL, self, other)

    def __add__(self, other: Operand) -> Value:
        other = like(other, self)
        total = elementwise(Op.ADD, self, other)
        return (
            _unless_zero(total, other, self) if _is_zero(self) else _unless_zero(total, self, other)
        )

    def __sub__(self, other: Operand) -> Value:
        return _unless_zero(elementwise(Op.SUB, self, other), self, like(other, self))

    def __rsub__(self, other: float) -> Value:
        return elementwise(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Value:
        return elementwise(Op.MUL, self, other)

    def __truediv__(self, other: Operand) -> Value:
        """TOSA has no float division, so this multiplies by a reciprocal and rounds twice."""
        divisor = like(other, self)
        simple = self * divisor.reciprocal()
        if is_safe_divisor(divisor.node):
            return simple
        a, b = scaled_for_division(self.wide(), divisor.wide())
        return corrected((a * b.reciprocal()).cast(self.dtype), simple)

    def __rtruediv__(self, other: float) -> Value:
        return self.reciprocal() if other == 1 else like(other, self) / self

    def __neg__(self) -> Value:
        return self.apply(Op.NEGATE) if self.dtype.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.apply(Op.ABS)

    def __gt__(self, other: Operand) -> Value:
        return elementwise(Op.GREATER, self, other)

    def __ge__(self, other: Operand) -> Value:
        return elementwise(Op.GREATER_EQUAL, self, other)

    def __lt__(self, other: Operand) -> Value:
        return elementwise(Op.GREATER, other, self)

    def __le__(self, other: Operand) -> Value:
        return elementwise(Op.GREATER_EQUAL, other, self)

    def _logical_or_bitwise(self, op: str, *others: Operand) -> Value:
        kind = "LOGICAL" if self.dtype is DType.BOOL else "BITWISE"
        return elementwise(f"{kind}_{op}", self, *others)

    def __and__(self, other: Operand) -> Value:
        return self._logical_or_bitwise("AND", other)

    def __or__(self, other: Operand) -> Value:
        return self._logical_or_bitwise("OR", other)

    def __xor__(self, other: Operand) -> Value:
        return self._logical_or_bitwise("XOR", other)

    def __invert__(self) -> Value:
        return self._logical_or_bitwise("NOT")

    __radd__ = __add__
    __rmul__ = __mul__


Operand: TypeAlias = Value | float


def constant(array: ArrayLike, dtype: DType) -> Value:
    return Value(const(array, dtype))


def full(shape: Sequence[int], fill: float, dtype: DType) -> Value:
    return Value(build.scalar(fill, dtype, len(shape))).expand(*shape)


def zeros(length: int, dtype: DType) -> Value:
    """A bias that adds nothing."""
    return constant(np.zeros(length), dtype)


def operator(op: str, *operands: Value, **attrs: Any) -> Value:
    """Any TOSA operator or composite. The operands are neither broadcast nor cast."""
    if any(operand.size == 0 for operand in operands):
        raise Unsupported("TOSA has no empty tensors")
    return Value(build.build(op, *(operand.node for operand in operands), **attrs))


def like(operand: Operand, other: Value) -> Value:
    """A number as a constant of the other value's type. A value stays as it is."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, complex):
        raise Unsupported("it has no lowering for a complex number")
    if other.dtype.is_int:
        low, high = other.dtype.limits
        if not low <= operand <= high or operand != int(operand):
            raise Unsupported(f"{operand} is not an {other.dtype}")
    return full((), operand, other.dtype)


def first_tensor(*operands: Operand) -> Value:
    """The first operand that is not a Python number."""
    return next(operand for operand in operands if isinstance(operand, Value))


def aligned(operands: Sequence[Value]) -> list[Value]:
    """The operands at one rank, which TOSA needs in order to broadcast them."""
    rank = max(operand.rank for operand in operands)
    return [operand.with_rank(rank) for operand in operands]


def elementwise(op: str, *operands: Operand, **attrs: Any) -> Value:
    """A TOSA operator on operands that broadcast as in PyTorch."""
    tensor = first_tensor(*operands)
    return operator(op, *aligned([like(operand, tensor) for operand in operands]), **attrs)


def maximum(a: Operand, b: Operand) -> Value:
    return elementwise(Op.MAXIMUM, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return elementwise(Op.MINIMUM, a, b)


def select(condition: Value, a: Operand, b: Operand, dtype: DType = DType.FP32) -> Value:
    """`a` where the condition holds, else `b`. Two Python numbers take `dtype`."""
    tensor = next((x for x in (a, b) if isinstance(x, Value)), None)
    tensor = full((), 0, dtype) if tensor is None else tensor
    return operator(Op.SELECT, *aligned([condition, like(a, tensor), like(b, tensor)]))


def corrected(precise: Value, simple: Value) -> Value:
    """`precise`, which is `simple` with corrections that matter only in floating point."""
    return operator(Composite.CORRECTED, *aligned([precise, simple]))


def float_only(x: Value) -> Value:
    """The same value, in an operator that quantizing would ruin, so that it stays in float."""
    return x.apply(Composite.FLOAT_ONLY)


def scaled_for_division(a: Value, b: Value) -> tuple[Value, Value]:
    """Two fp32 values times one power of two, which moves a tiny or huge `b` towards one.

    The new `a` overflows or underflows only where the quotient does.
    """
    if is_safe_divisor(b.node):
        return a, b
    size = abs(b)
    factor = select(size > _DIVISOR_RANGE, 1 / _DIVISOR_RANGE, 1)
    factor = select(size < 1 / _DIVISOR_RANGE, _DIVISOR_RANGE, factor)
    return a * factor, b * factor


def _is_zero(x: Value) -> bool:
    node = build.behind(x.node, MOVEMENT)
    return node.op == Op.CONST and not build.unbroadcast(node.array).any()


def _unless_zero(result: Value, x: Value, term: Value) -> Value:
    """The sum or difference of `x` and `term`, which in integers is just `x` if `term` is zero.

    In floats it is not, because -0.0 + 0.0 is 0.0.
    """
    if result.dtype.is_float and result.array is None and _is_zero(term):
        return corrected(result, x.expand(*result.shape))
    return result


def concat(values: Sequence[Value], dim: int) -> Value:
    parts = [value for value in values if value.size]
    axis = parts[0].axis(dim)
    while len(parts) > _MAX_CONCAT_OPERANDS:
        parts = [
            concat(parts[i : i + _MAX_CONCAT_OPERANDS], axis)
            for i in range(0, len(parts), _MAX_CONCAT_OPERANDS)
        ]
    return parts[0] if len(parts) == 1 else operator(Op.CONCAT, *parts, axis=axis)
