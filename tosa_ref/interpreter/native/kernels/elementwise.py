"""Elementwise operators. Each is a formula on vectors, which one loop applies to a tile."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tosa_ref.interpreter.native.calling import Matrix, Tile
from tosa_ref.interpreter.native.instructions import (
    WideProduct,
    look_up_bytes,
    look_up_neighbours,
    prepared_table,
)
from tosa_ref.interpreter.native.kernels import functions
from tosa_ref.interpreter.native.kernels.movement import as_rows, matrix_size, new_rows
from tosa_ref.interpreter.native.language import (
    Pointer,
    Span,
    Value,
    clip,
    maximum,
    minimum,
    where,
)
from tosa_ref.interpreter.native.machine import LANES
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import Rows, View, aligned
from tosa_ref.ir.dtypes import Array, DType, Shape
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op

Formula = Callable[..., Value]
# Narrow types need more lanes to fill a register.
_NARROW_LANES = min(4 * LANES, 32)
# Starting a row costs little beside the work on this many elements.
_LEAST_RUN = 1024


def _map(
    tile: Tile, out: Matrix, period: Value, *operands: Any, formula: Formula, **keywords: Any
) -> None:
    """`period` rows are taken as one, if no row has a gap after it.

    An operand that is the same in every row must hold that many copies, unless `period` is zero.
    """
    matrices = [x for x in (out, *operands) if isinstance(x, Matrix)]
    flat = tile.has_whole_rows | period.equals(0)
    for x in matrices:
        repeats = x.stride.equals(0)
        gapless = x.stride.equals(tile.columns * x.dtype.itemsize) | repeats & (period > 0)
        flat &= repeats if x.shared else gapless
    height = where(flat, where(period > 0, period, tile.rows), 1)
    narrowest = min(x.dtype.itemsize for x in matrices)
    lanes = _NARROW_LANES if narrowest < 4 else _NARROW_LANES // 2
    spare = tile.spare(out.dtype, lanes)
    with tile.loop(0, tile.rows, height) as row:
        count = minimum(tile.rows - row, height) * tile.columns
        # The last vector overlaps the one before it. If there is none, it reaches past the row.
        tile.span_in_use = first = Span(0, lanes, minimum(count, lanes))
        short, last = count < lanes, maximum(count - lanes, 0)
        sources = [_row_of(x, row, first) if isinstance(x, Matrix) else x for x in operands]
        target = out.row(row)
        results = Pointer(where(short, spare.address, target.address), out.dtype)
        with tile.loop(0, count, lanes) as start:
            span = Span(minimum(start, last), lanes)
            values = [
                x.spread(lanes) if isinstance(x, Value) else x[span] if type(x) is Pointer else x
                for x in sources
            ]
            results[span] = formula(*values, **keywords)
        with tile.when(short, likely=False):
            target.copy_from(spare, count)


def _row_of(x: Matrix, row: Value, first: Span) -> Value | Pointer:
    return x.row(row)[0] if x.shared else x.row(row).readable(first)


def apply(
    schedule: Schedule,
    formula: Formula,
    dtype: Any,
    shape: Shape,
    *operands: View | int,
    table: Array | None = None,
    **keywords: Any,
) -> View:
    """A formula's result on broadcast operands. It gets `table` whole, after them."""
    arguments = [
        x if isinstance(x, int) else as_rows(schedule, x.broadcast(shape)) for x in operands
    ]
    tables = [] if table is None else [View.of(np.ascontiguousarray(table))]
    result, rows = new_rows(dtype, shape)
    size = matrix_size(shape)
    period = _repeat_channels(arguments, *size)
    schedule.call(
        _map, size, rows, period, *arguments, *tables, whole_rows=False, formula=formula, **keywords
    )
    return result


def _repeat_channels(arguments: list[Rows | int], rows: int, columns: int) -> int:
    """If rows are short, repeat the constants that all of them use. Returns how many times."""
    alike = {
        index: x
        for index, x in enumerate(arguments)
        if isinstance(x, Rows) and not x.stride and not x.shared
    }
    period = min(rows, _LEAST_RUN // columns // 4 * 4)
    if period < 2 or not alike or any(x.buffer.constant is None for x in alike.values()):
        return 0
    for index, x in alike.items():
        copies = View(x.buffer, x.dtype, (period, columns), (0, x.dtype.itemsize), x.offset)
        arguments[index] = x._replace(buffer=View.of(aligned(copies.values())).buffer, offset=0)
    return period


def require(condition: Value, message: str, *culprits: Value, shown: Formula | None = None) -> None:
    assert isinstance(condition.code, Tile)
    condition.code.require(condition, message, *culprits, shown=shown)


def _outside(what: str, low: int, high: int) -> str:
    return f"{what} {{}} is outside the range {low} to {high}"


def fitted(x: Value, dtype: DType, what: str = "result") -> Value:
    """A 64-bit value that must not overflow a narrower type."""
    low, high = dtype.limits
    message = _outside(f"{dtype} overflow: the {what}", low, high)
    require((x - low).unsigned() <= high - low, message, x)
    return x


_INT32_OVERFLOW = _outside("int32 overflow: the result", *DType.INT32.limits)
_RUNNING_SUM_OVERFLOW = _outside("int32 overflow: the running sum", *DType.INT32.limits)


def _add(a: Value, b: Value, message: str = _INT32_OVERFLOW) -> Value:
    total = a + b
    if a.dtype == np.int32:
        require((total ^ a) & (total ^ b) >= 0, message, a, b, shown=operator.add)
    return total


def running_sum(a: Value, b: Value) -> Value:
    return _add(a, b, _RUNNING_SUM_OVERFLOW)


def _subtract(a: Value, b: Value) -> Value:
    difference = a - b
    if a.dtype == np.int32:
        require((difference ^ a) & (a ^ b) >= 0, _INT32_OVERFLOW, a, b, shown=operator.sub)
    return difference


def _multiply(a: Value, b: Value) -> Value:
    return a.to(np.int32) * b if a.bits < 32 else a * b


def _multiply_and_shift(a: Value, b: Value, shift: Value, addend: Value, high: Value) -> Value:
    """For a shift of up to 32. The addend rounds, and raises the result by `2**31`.

    A result that fits then has nothing in its high word, whose bits in the product are `high`.
    """
    shift, addend, high = (x.lane(a.code.constant(0)) for x in (shift, addend, high))

    def exact(a: Value, b: Value) -> Value:
        return (a * b >> shift - 1) + 1 >> 1

    product = WideProduct(a, b, addend)
    with a.code.when(product.has_any(high), likely=False):
        require(product.word(shift, 1).equals(0), _INT32_OVERFLOW, a, b, shown=exact)
    return product.word(shift) ^ -(2**31)


def _multiply_and_shift_far(a: Value, b: Value, beyond_33: Value) -> Value:
    """The result always fits, and shifting in two steps rounds without a sum that overflows."""
    return (WideProduct(a, b, a.code.constant(0)).word(32) >> beyond_33) + 1 >> 1


def _divide(a: Value, b: Value) -> Value:
    require(~b.equals(0), "division by zero")
    divisor = where(b.equals(0), 1, b)
    if a.bits == 64:
        # The processor traps on the least value divided by -1.
        return where(b.equals(-1), -a, a // where(b.equals(-1), 1, divisor))
    # Processors have no vector division of integers, and float64 holds this quotient exactly.
    quotient = (a.to(np.float64) / divisor).to(np.int64)
    return fitted(quotient, DType.INT32) if a.bits == 32 else quotient


def greater(a: Value, b: Value) -> Value:
    """The maximum, or NaN if either is NaN."""
    return where(b.equals(b), maximum(a, b), b) if a.is_float else maximum(a, b)


def lesser(a: Value, b: Value) -> Value:
    return where(b.equals(b), minimum(a, b), b) if a.is_float else minimum(a, b)


def _reciprocal(x: Value) -> Value:
    return x.code.constant(1, x.dtype) / x


def _reciprocal_square_root(x: Value) -> Value:
    return _reciprocal(x.apply("sqrt"))


def _negatable(x: Value) -> Value:
    if x.dtype == np.int32:
        most = DType.INT32.limits[1]
        require(x >= -most, _outside("int32 overflow: the operand", -most, most), x)
    return x


def _absolute(x: Value) -> Value:
    return x.apply("fabs") if x.is_float else where(x < 0, -_negatable(x), x)


def _negate(x: Value, zero_points: Value) -> Value:
    if x.bits >= 32:
        return -_negatable(x)
    info = np.iinfo(x.dtype)
    return clip(zero_points.to(np.int32) - x, info.min, info.max)


def _shift_amount(b: Value, most: int = 0) -> Value:
    most = most or b.bits - 1
    require(b.unsigned() <= most, _outside("the shift", 0, most), b)
    return b


def _widened_bits(a: Value) -> Value:
    """TOSA 0.80 may shift a narrow value by more than its width, which LLVM leaves undefined."""
    return a.unsigned().to(np.uint32) if a.bits < 32 else a.unsigned()


def _left_shift(a: Value, b: Value, most: int = 0) -> Value:
    return _widened_bits(a) << _shift_amount(b, most)


def _logical_right_shift(a: Value, b: Value, most: int = 0) -> Value:
    return _widened_bits(a) >> _shift_amount(b, most)


def _arithmetic_right_shift(a: Value, b: Value, round: bool) -> Value:
    shifted = a >> _shift_amount(b)
    return shifted + where(b > 0, a >> maximum(b - 1, 0) & 1, 0) if round else shifted


def _count_leading_zeros(x: Value) -> Value:
    return x.apply("ctlz", x.code.constant(0, np.bool_)) + (32 - x.bits)


def _look_up_int8(x: Value, table: Pointer) -> Value:
    return look_up_bytes(table, x ^ -128)


def _interpolate_int16(x: Value, table: Pointer) -> Value:
    x = x.to(np.int32)
    pair = look_up_neighbours(table, (x >> 7) + 256)
    entry = pair << 16 >> 16
    step = (pair >> 16) - entry
    low, high = DType.INT16.limits
    message = _outside("the step between table entries", low, high)
    require((step - low).unsigned() <= high - low, message, step)
    return (entry << 7) + step * (x & 127)


def _table(schedule: Schedule, node: Node, x: View, table: Array) -> View:
    formula = _interpolate_int16
    if x.dtype == np.int8:
        formula, table = _look_up_int8, prepared_table(table)
    return apply(schedule, formula, node.dtype.numpy, node.shape, x, table=table)


def _plain(formula: Formula, schedule: Schedule, node: Node, *xs: View | int, **attrs: Any) -> View:
    attrs.pop("nan_mode", None)
    return apply(schedule, formula, node.dtype.numpy, node.shape, *xs, **attrs)


def _mul(schedule: Schedule, node: Node, a: View, b: View, shift: int) -> View:
    shift = int(shift)
    if shift > 32:
        return _plain(_multiply_and_shift_far, schedule, node, a, b, shift - 33)
    if shift:
        # These wrap around to signed words. LLVM would compute them anew for every vector.
        words = (np.array([2**32 + 1, -(2**32)], np.int64) << [shift - 1, shift]).tolist()
        return _plain(_multiply_and_shift, schedule, node, a, b, shift, *words)
    return _plain(_multiply, schedule, node, a, b)


def _clamp(schedule: Schedule, node: Node, x: View, min_val: Any, max_val: Any, **_: Any) -> View:
    limits = [View.of(np.array(limit, x.dtype)) for limit in (min_val, max_val)]
    return _plain(clip, schedule, node, x, *limits)


def _unchanged(x: Value) -> Value:
    """Storing a value converts it to the type of the result."""
    return x


_FORMULAS: dict[str, Formula] = {
    Op.ABS: _absolute,
    Op.ADD: _add,
    Op.ARITHMETIC_RIGHT_SHIFT: _arithmetic_right_shift,
    Op.BITWISE_AND: operator.and_,
    Op.BITWISE_NOT: operator.invert,
    Op.BITWISE_OR: operator.or_,
    Op.BITWISE_XOR: operator.xor,
    Op.CLZ: _count_leading_zeros,
    Op.EQUAL: Value.equals,
    Op.ERF: functions.erf,
    Op.EXP: functions.exp,
    Op.GREATER: operator.gt,
    Op.GREATER_EQUAL: operator.ge,
    Op.INTDIV: _divide,
    Op.LOGICAL_AND: operator.and_,
    Op.LOGICAL_LEFT_SHIFT: _left_shift,
    Op.LOGICAL_NOT: operator.invert,
    Op.LOGICAL_OR: operator.or_,
    Op.LOGICAL_RIGHT_SHIFT: _logical_right_shift,
    Op.LOGICAL_XOR: operator.xor,
    Op.MAXIMUM: greater,
    Op.MINIMUM: lesser,
    Op.RECIPROCAL: _reciprocal,
    Op.RSQRT: _reciprocal_square_root,
    Op.SELECT: where,
    Op.SIGMOID: functions.sigmoid,
    Op.SUB: _subtract,
}

RULES: dict[str, Callable[..., View]] = {
    **{op: partial(_plain, formula) for op, formula in _FORMULAS.items()},
    Op.CAST: lambda schedule, node, x, out_type: _plain(_unchanged, schedule, node, x),
    Op.CLAMP: _clamp,
    Op.MUL: _mul,
    Op.NEGATE: lambda schedule, node, x, input_zp, output_zp: _plain(
        _negate, schedule, node, x, int(input_zp + output_zp)
    ),
    Op.TABLE: _table,
}

RULES_0_80: dict[str, Callable[..., View]] = {
    op: partial(RULES[op], most=31) for op in (Op.LOGICAL_LEFT_SHIFT, Op.LOGICAL_RIGHT_SHIFT)
}
"""TOSA 0.80 defines shifts that 1.0 leaves undefined."""


def _add_bias(sums: Value, bias: Value, result: DType) -> Value:
    return fitted(fitted(sums, result, "sum") + bias, result)


def with_checked_bias(schedule: Schedule, sums: View, bias: View | None, dtype: DType) -> View:
    """Finish 64-bit sums of products that might overflow their type."""
    addend = 0 if bias is None else bias
    return apply(schedule, _add_bias, dtype.numpy, sums.shape, sums, addend, result=dtype)
