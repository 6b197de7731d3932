"""Elementwise operators. Each is a formula on vectors, which one loop applies to a tile."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tosa_ref.interpreter.kernels.checks import require_range
from tosa_ref.interpreter.native.calling import Matrix, Tile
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
from tosa_ref.interpreter.native.machine import FEATURES
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import View
from tosa_ref.ir.dtypes import Array, DType, Shape
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op

Formula = Callable[..., Value]


def _map(tile: Tile, out: Matrix, *operands: Any, formula: Formula, **keywords: Any) -> None:
    # Where no row has a gap after it, the tile is one long row.
    flat = tile.constant(1, np.bool_)
    for x in (out, *operands):
        if isinstance(x, Matrix):
            flat &= x.stride.equals(0 if x.shared else tile.columns * x.dtype.itemsize)
    columns = where(flat, tile.rows * tile.columns, tile.columns)
    with tile.loop(0, where(flat, 1, tile.rows)) as row:
        sources = [
            x if not isinstance(x, Matrix) else x.row(row)[0] if x.shared else x.row(row)
            for x in operands
        ]
        for span in tile.spans(columns):
            tile.span_in_use = span
            values = [
                x.spread(span.lanes)
                if isinstance(x, Value)
                else x[span]
                if type(x) is Pointer
                else x
                for x in sources
            ]
            out.row(row)[span] = formula(*values, **keywords)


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
    schedule.call(
        _map, size, rows, *arguments, *tables, whole_rows=False, formula=formula, **keywords
    )
    return result


def require(condition: Value, message: str, *culprits: Value) -> None:
    assert isinstance(condition.code, Tile)
    condition.code.require(condition, message, *culprits)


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
        require((total < a).equals(b < 0), message, a.to(np.int64) + b)
    return total


def running_sum(a: Value, b: Value) -> Value:
    return _add(a, b, _RUNNING_SUM_OVERFLOW)


def _subtract(a: Value, b: Value) -> Value:
    difference = a - b
    if a.dtype == np.int32:
        require((difference < a).equals(b > 0), _INT32_OVERFLOW, a.to(np.int64) - b)
    return difference


def _multiply(a: Value, b: Value) -> Value:
    return a.to(np.int32) * b if a.bits < 32 else a * b


def _multiply_and_shift(a: Value, b: Value, shift: Value) -> Value:
    # Shifting in two steps rounds without a sum that could overflow.
    return fitted((a.to(np.int64) * b >> shift - 1) + 1 >> 1, DType.INT32)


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


def _permuted(table: Pointer, index: Value, entries: int) -> Value:
    """Look up a whole register of indices with AVX-512, which is much faster than a gather.

    One instruction picks from two registers' worth of entries, and the higher bits choose a pair.
    """
    lanes = index.lanes
    name = f"llvm.x86.avx512.vpermi2var.{'qi' if index.bits == 8 else 'hi'}.512"
    found = [
        index.code.call(
            name, table.dtype, lanes, table[Span(at, lanes)], index, table[Span(at + lanes, lanes)]
        )
        for at in range(0, entries, 2 * lanes)
    ]
    bit = 2 * lanes
    while len(found) > 1:
        found = [where((index & bit).equals(0), *pair) for pair in zip(found[::2], found[1::2])]
        bit *= 2
    return found[0]


def _look_up_int8(x: Value, table: Pointer) -> Value:
    index = x.unsigned() ^ 128
    if "avx512vbmi" not in FEATURES:
        return table.gather(index.to(np.int32))
    return _permuted(table, index.pick([*range(x.lanes)] * 4), 256).pick(range(x.lanes))


def _interpolate_int16(x: Value, table: Pointer) -> Value:
    x = x.to(np.int32)
    index = (x >> 7) + 256
    # Each 32-bit lane gets an entry and the next.
    if "avx512bw" in FEATURES:
        both = (index | index + 1 << 16).view(np.int16)
        pair = where(both.equals(512), table[512], _permuted(table, both, 512)).view(np.int32)
    else:
        pair = table.moved(0, np.int32).gather(index * 2)
    entry = pair << 16 >> 16
    step = (pair >> 16) - entry
    low, high = DType.INT16.limits
    message = _outside("the step between table entries", low, high)
    require((step - low).unsigned() <= high - low, message, step)
    return (entry << 7) + step * (x & 127)


def _table(schedule: Schedule, node: Node, x: View, table: Array) -> View:
    formula = _look_up_int8 if x.dtype == np.int8 else _interpolate_int16
    return apply(schedule, formula, node.dtype.numpy, node.shape, x, table=table)


def _even_and_odd(x: Value) -> tuple[Value, Value]:
    """32-bit lanes as two vectors of 64-bit ones. No value has to move across the register."""
    pairs = x.to(np.int32).view(np.int64)
    return pairs << 32 >> 32, pairs >> 32


def _scale(
    x: Value,
    multiplier: Value,
    shift: Value,
    input_zp: Value,
    output_zp: Value,
    limits: tuple[int, int] | None,
    scale32: bool,
    double_round: bool,
) -> Value:
    narrow = x.bits < 32 or x.dtype == np.int32
    value = x.to(np.int32 if narrow else np.int64)
    value = value - input_zp if x.bits < 32 else value
    if scale32:
        sign = value >> minimum(shift.to(value.dtype) - 1, value.bits - 1)
        message = "the value {} is too large for a shift of {}"
        require((sign + 1).unsigned() <= 1, message, value, shift)
    shift = shift.to(np.int32)
    nudge = where(shift > 31, x.code.constant(1 << 30 if double_round else 0, np.int32), 0)
    nudge = where(value < 0, -nudge, nudge)

    def doubled(value: Value, multiplier: Value, nudge: Value, shift: Value) -> Value:
        """All but the last bit of the shift comes first, so that adding one rounds."""
        return value.to(np.int64) * multiplier.to(np.int32) + nudge >> (shift & 63)

    operands = (value, multiplier, nudge, shift - 1)
    if scale32 and narrow:
        # The check above makes each result fit in 32 bits.
        even, odd = (doubled(*half) for half in zip(*map(_even_and_odd, operands)))
        result = ((even & 2**32 - 1 | odd << 32).view(np.int32) + 1 >> 1) + output_zp
    else:
        result = fitted(doubled(*operands) + 1 >> 1, DType.INT32)
        result = (fitted(result + output_zp, DType.INT32) if limits else result).to(np.int32)
    return clip(result, *limits) if limits else result


def _rescale(
    schedule: Schedule,
    node: Node,
    x: View,
    multiplier: Array,
    shift: Array,
    out_type: DType,
    input_zp: int,
    output_zp: int,
    scale32: bool,
    rounding_mode: str,
    per_channel: bool,
    input_unsigned: bool,
    output_unsigned: bool,
) -> View:
    require_range(multiplier, 0, 2**31 - 1, "the multiplier")
    require_range(shift, 2, 62, "the shift")
    low, high = out_type.limits
    if input_unsigned:
        input_zp %= 1 << 8 * x.dtype.itemsize
        x = x._replace(dtype=np.dtype(f"u{x.dtype.itemsize}"))
    if output_unsigned:
        low, high, output_zp = 0, high - low, output_zp % (1 << out_type.bits)
    saturates = out_type.bits < 32 or output_unsigned
    factors = [
        View.of(values.astype(np.int32)) if len(values) > 1 else int(values[0])
        for values in (multiplier, shift)
    ]
    return apply(
        schedule,
        _scale,
        out_type.numpy,
        node.shape,
        x,
        *factors,
        int(input_zp),
        int(output_zp),
        limits=(low, min(high, 2**31 - 1)) if saturates else None,
        scale32=bool(scale32),
        double_round=rounding_mode == "DOUBLE_ROUND",
    )


def _plain(formula: Formula, schedule: Schedule, node: Node, *xs: View | int, **attrs: Any) -> View:
    attrs.pop("nan_mode", None)
    return apply(schedule, formula, node.dtype.numpy, node.shape, *xs, **attrs)


def _mul(schedule: Schedule, node: Node, a: View, b: View, shift: int) -> View:
    if shift:
        return _plain(_multiply_and_shift, schedule, node, a, b, int(shift))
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
    Op.RESCALE: _rescale,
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
