"""Comparisons, booleans, bits, selection and casts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lowering.bounds import magnitude
from lowering.composites import Composite
from lowering.frontend.tensors import NARROW_INTEGERS
from lowering.frontend.torch_operators import aten, prims
from lowering.ops.arithmetic import trunc
from lowering.registry import Unsupported, call, lowers
from lowering.value import (
    Operand,
    Value,
    constant,
    corrected,
    elementwise,
    first_tensor,
    like,
    maximum,
    select,
)
from lowering.wrapping import wrapped
from tosa_ref import DType
from tosa_ref.ir.operators import Op

_LARGEST_SHIFT = 31


def _register_comparison(name: str, compare: Callable[[Value, Value], Value]) -> None:
    @lowers(getattr(aten, name), getattr(prims, name), promote=True)
    def comparison(a: Operand, b: Operand) -> Value:
        tensor = first_tensor(a, b)
        return compare(like(a, tensor), like(b, tensor))


def _greater(a: Value, b: Value) -> Value:
    return a & ~b if a.dtype is DType.BOOL else a > b


def _at_least(a: Value, b: Value) -> Value:
    return a | ~b if a.dtype is DType.BOOL else a >= b


_register_comparison("eq", Value.eq)
_register_comparison("ne", lambda a, b: ~a.eq(b))
_register_comparison("gt", _greater)
_register_comparison("ge", _at_least)
_register_comparison("lt", lambda a, b: _greater(b, a))
_register_comparison("le", lambda a, b: _at_least(b, a))


@lowers(aten.isnan.default)
def isnan(x: Value) -> Value:
    return ~x.eq(x)


@lowers(aten.isfinite.default, prims.isfinite)
def isfinite(x: Value) -> Value:
    return abs(x) < math.inf if x.dtype.is_float else x.eq(x)


@lowers(aten.isinf.default)
def isinf(x: Value) -> Value:
    return abs(x).eq(math.inf) if x.dtype.is_float else isnan(x)


@lowers(aten.logical_not.default)
def logical_not(x: Value) -> Value:
    return ~x.cast(DType.BOOL)


@lowers(aten.bitwise_not.default, prims.bitwise_not)
def bitwise_not(x: Value) -> Value:
    if x.dtype is DType.BOOL:
        return ~x
    return (255 if call().node.meta["val"].dtype is torch.uint8 else -1) - x


def _register_logical_and_bitwise(name: str) -> None:
    @lowers(getattr(aten, f"logical_{name}"))
    def logical(a: Value, b: Value) -> Value:
        return elementwise(f"LOGICAL_{name.upper()}", a.cast(DType.BOOL), b.cast(DType.BOOL))

    @lowers(getattr(aten, f"bitwise_{name}"), getattr(prims, f"bitwise_{name}"))
    @lowers(getattr(aten, f"__{name}__"))
    def bitwise(a: Operand, b: Operand) -> Value:
        kind = "LOGICAL" if call().dtype is DType.BOOL else "BITWISE"
        return elementwise(f"{kind}_{name.upper()}", as_result(a), as_result(b))


for _name in ("and", "or", "xor"):
    _register_logical_and_bitwise(_name)


def _is_within(count: Value, largest: int) -> bool:
    low, high = call().bounds[count.node]
    return low >= 0 and high <= largest


@lowers(aten.bitwise_left_shift, aten.__lshift__)
def shift_left(x: Operand, count: Operand) -> Value:
    """A count that is negative, or at least the width of the type, gives zero."""
    x, count = as_result(x), _shifted_operand(count)
    bits = torch.iinfo(call().node.meta["val"].dtype).bits
    if _is_within(count, min(bits - 1, _LARGEST_SHIFT)):
        return elementwise(Op.LOGICAL_LEFT_SHIFT, x, count)
    if bits > 32:
        raise Unsupported(f"its shift of int64 is not provably from 0 to {_LARGEST_SHIFT}")
    # Not every device has booleans, so this tells by arithmetic where the count is valid.
    count = count.clamp(-1, bits)
    valid = count.clamp(0, bits - 1)
    return elementwise(Op.LOGICAL_LEFT_SHIFT, x * (1 - abs(count - valid)), valid)


@lowers(aten.bitwise_right_shift, aten.__rshift__)
def shift_right(x: Operand, count: Operand) -> Value:
    """A count that is negative, or at least the width of the type, leaves only the sign."""
    count = _shifted_operand(count)
    if not _is_within(count, _LARGEST_SHIFT):
        count = count.clamp(-1, _LARGEST_SHIFT)
        count = maximum(count, count * -_LARGEST_SHIFT)
    return elementwise(Op.ARITHMETIC_RIGHT_SHIFT, _shifted_operand(x), count)


def _shifted_operand(x: Operand) -> Value:
    """In the result's type, which may be narrower than that of a scalar."""
    x, dtype = as_result(x), call().node.meta["val"].dtype
    if dtype not in NARROW_INTEGERS:
        return x
    info = torch.iinfo(dtype)
    return wrapped(x, call().bounds[x.node], (info.min, info.max))


def as_result(x: Operand) -> Value:
    """A tensor or number in the type of the operator's result, as PyTorch converts it."""
    dtype = call().dtype
    assert dtype is not None
    if isinstance(x, Value):
        return (trunc(x.computable()) if dtype.is_int else x).cast(dtype)
    if dtype.is_int and math.isfinite(x):
        x = int(x)
    return like(x, constant(0, dtype))


def require_dense_result() -> None:
    traced = call().node.meta["val"]
    if traced.layout is not torch.strided or traced.device.type != "cpu":
        raise Unsupported("its result is not a dense tensor on the CPU")


@lowers(aten.to, aten._to_copy.default, aten.type_as.default, prims.convert_element_type)
def to(x: Value, *_: Any, **__: Any) -> Value:
    require_dense_result()
    unbounded = magnitude(call().bounds[x.node]) >= 2**31
    if x.dtype.is_float and call().node.meta["val"].dtype in NARROW_INTEGERS and unbounded:
        # The low bits of so large a float are zero, and PyTorch gives zero for NaN too.
        x = select(abs(x.wide()) < 2**31, x.wide(), 0)
    if x.dtype.is_float and call().node.meta["val"].dtype in NARROW_INTEGERS:
        return _narrow_cast(x)
    return as_result(x)


def _narrow_cast(x: Value) -> Value:
    """A float that was clamped to fit a narrow type is being quantized, with a scale of one."""
    (low, high), info = call().bounds[x.node], torch.iinfo(call().node.meta["val"].dtype)
    if low < info.min or high > info.max:
        return as_result(x)
    grid = {"scale": 1.0, "zero_point": 0, "low": math.floor(low), "high": math.ceil(high)}
    return corrected(as_result(x), trunc(x.wide()).apply(Composite.QUANTIZE, **grid))


@lowers(aten.copy.default)
def copy(_: Value, source: Operand, non_blocking: bool = False) -> Value:
    source, shape = as_result(source), call().shape
    return source.without(range(source.rank - len(shape))).expand(*shape)


@lowers(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
@lowers(prims.where)
def where(condition: Value, a: Operand, b: Operand) -> Value:
    return select(condition.cast(DType.BOOL), as_result(a), as_result(b))


@lowers(aten.masked_fill)
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return where(mask, value, x)


def _diagonal_offsets(x: Value) -> Value:
    """For each element of a matrix, its column minus its row."""
    rows, columns = (constant(np.arange(length), DType.INT32) for length in x.shape[-2:])
    return columns - rows.unsqueeze(1)


@lowers(aten.tril.default)
def tril(x: Value, diagonal: int = 0) -> Value:
    return select(_diagonal_offsets(x) <= diagonal, x, 0)


@lowers(aten.triu.default)
def triu(x: Value, diagonal: int = 0) -> Value:
    return select(_diagonal_offsets(x) >= diagonal, x, 0)
