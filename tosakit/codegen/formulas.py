"""The arithmetic of each elementwise operator, written once for all processors."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from tosa_ref import Array, DType, Node, Op, TosaError
from tosa_ref.ir.operators import COMPARISONS
from tosakit.codegen.arithmetic import FLOAT, INT32, Scalars, Value, corners, fits, number


class Tables(Protocol):
    """Gives a formula its constant arrays."""

    def per_channel(self, node: Node, array: Array, dtype: DType, name: str) -> Value:
        """The entry for the current index along the node's last axis."""

    def look_up(self, array: Array, dtype: DType, index: Value) -> Value: ...


def compute(c: Scalars, tables: Tables, node: Node, *operands: Value) -> Value:
    if node.op in (Op.RESHAPE, Op.IDENTITY):
        return operands[0]
    if node.op in (*COMPARISONS, Op.SELECT):
        choices = corners(min, *operands[-2:])[0], corners(max, *operands[-2:])[1]
        bounds = choices if node.op == Op.SELECT else (0, 1)
        return c.step(node.op.lower(), *operands, bounds=bounds)
    if node.op == Op.CAST:
        return _cast(c, node.dtype, operands[0])
    if node.dtype.is_float:
        return _float(c, node, *operands)
    if node.op == Op.RESCALE:
        return _rescale(c, tables, node, operands[0])
    if node.op == Op.TABLE:
        return _table(c, tables, node.attrs["table"], operands[0])
    return _INTEGER[node.op](c, node, *operands)


def extreme(c: Scalars, greatest: bool, nan_mode: str, a: Value, b: Value) -> Value:
    if a.type != FLOAT:
        return c.maximum(a, b) if greatest else c.minimum(a, b)
    decides = b if nan_mode == "IGNORE" else a
    beats = f"{a.text} {'>' if greatest else '<'} {b.text}"
    return c.let(f"{beats} || isnan({decides.text}) ? {a.text} : {b.text}")


_FLOAT = {
    Op.ABS: "fabsf({0})",
    Op.ADD: "{0} + {1}",
    Op.CEIL: "ceilf({0})",
    Op.COS: "cosf({0})",
    Op.ERF: "erff({0})",
    Op.EXP: "expf({0})",
    Op.FLOOR: "floorf({0})",
    Op.LOG: "logf({0})",
    Op.MUL: "{0} * {1}",
    Op.NEGATE: "-({0})",
    Op.POW: "powf({0}, {1})",
    Op.RECIPROCAL: "1.0f / {0}",
    Op.RSQRT: "1.0f / sqrtf({0})",
    Op.SIGMOID: "1.0f / (1.0f + expf(-({0})))",
    Op.SIN: "sinf({0})",
    Op.SUB: "{0} - {1}",
    Op.TANH: "tanhf({0})",
}


def _float(c: Scalars, node: Node, *operands: Value) -> Value:
    if node.op == Op.CLAMP:
        low, high = (number(float(node.attrs[name])) for name in ("min_val", "max_val"))
        raised = extreme(c, True, node.attrs["nan_mode"], operands[0], low)
        return extreme(c, False, node.attrs["nan_mode"], raised, high)
    if node.op in (Op.MAXIMUM, Op.MINIMUM):
        return extreme(c, node.op == Op.MAXIMUM, node.attrs["nan_mode"], *operands)
    return c.let(_FLOAT[Op(node.op)].format(*(x.text for x in operands)))


def _cast(c: Scalars, dtype: DType, x: Value) -> Value:
    if dtype.is_float:
        return c.let(f"(float){x.text}")
    if x.type == FLOAT:
        return c.clamp(c.let(f"tk_round({x.text})", INT32, DType.INT32.limits), *dtype.limits)
    if dtype is DType.BOOL:
        return _logical(c, "xor", c.step("equal", x, number(0), bounds=(0, 1)), number(1))
    return c.wrap(x, dtype)


def _logical(c: Scalars, name: str, a: Value, b: Value) -> Value:
    return c.step(name, a, b, bounds=(0, 1))


def _scaled(c: Scalars, x: Value, factor: Value, shift: int) -> Value:
    """x times a factor, shifted right with rounding."""
    if factor.is_literal and factor.low > 0:
        zeros = min(shift, (factor.low & -factor.low).bit_length() - 1)
        factor, shift = number(factor.low >> zeros), shift - zeros
    low, high = corners(int.__mul__, x, factor)
    if not shift:
        return c.multiply(x, factor)
    if shift < 32 and fits((low, high + 1)):
        return c.round_right(c.multiply(x, factor), number(-shift))
    if factor.is_literal:
        spare = 31 - abs(factor.low).bit_length()
        factor, shift = number(factor.low << max(spare, 0)), shift + max(spare, 0)
    if shift > 32:
        return c.high_product_rounded(x, factor, number(max(32 - shift, -32)))
    return c.wide_product(x, factor, number(shift))


def _rescale(c: Scalars, tables: Tables, node: Node, x: Value) -> Value:
    attrs, bits = node.attrs, node.inputs[0].dtype.bits
    input_zp, output_zp, (low, high) = attrs["input_zp"], attrs["output_zp"], node.dtype.limits
    if attrs["input_unsigned"] and bits < 32:
        x, input_zp = c.mask(x, 2**bits - 1), input_zp % 2**bits
    if attrs["output_unsigned"]:
        low, high, output_zp = 0, high - low, output_zp % 2**node.dtype.bits
    scaled = apply_scale(
        c,
        c.subtract(x, number(input_zp)),
        attrs["multiplier"],
        attrs["shift"],
        partial(tables.per_channel, node),
        attrs["rounding_mode"] == "DOUBLE_ROUND",
    )
    return c.wrap(c.clamp(c.add(scaled, number(output_zp)), low, high), node.dtype)


def apply_scale(
    c: Scalars,
    x: Value,
    multipliers: Array,
    shifts: Array,
    choose: Callable[[Array, DType, str], Value],
    double_round: bool = False,
) -> Value:
    """TOSA's function of that name. `choose` picks this element's entry of an array."""
    multipliers, shifts = multipliers.astype(np.int64), shifts.astype(np.int64)
    if multipliers.min() < 0 or shifts.min() < 2 or shifts.max() > 62:
        raise TosaError("RESCALE needs shifts of 2 to 62, and multipliers that are not negative")
    rounds_twice = double_round and shifts.max() > 31
    if x.type == INT32 and not rounds_twice:
        if np.ptp(multipliers) == 0 and np.ptp(shifts) == 0:
            return _scaled(c, x, number(int(multipliers[0])), int(shifts[0]))
        # With every shift above 32, only the high half of the product matters.
        spare = 31 - np.frexp(multipliers)[1].astype(np.int64)
        early = max(0, 33 - int((shifts + spare).min()))
        if fits((x.low << early, x.high << early)):
            factor = choose(multipliers << spare, DType.INT32, "multipliers")
            upper = c.high_product(c.shift_left(x, number(early)), factor)
            negated = np.maximum(32 - shifts - spare - early, -32)
            return c.round_right(upper, choose(negated, DType.INT8, "shifts"))
    factor, shift = (
        choose(multipliers, DType.INT32, "multipliers"),
        choose(shifts, DType.INT8, "shifts"),
    )
    return c.wide_product(x, factor, shift, _nudge(x, shift) * bool(rounds_twice))


def _nudge(x: Value, shift: Value) -> str:
    """What DOUBLE_ROUND adds to a product."""
    return f" + ({shift.text} < 32 ? 0 : {x.text} < 0 ? -0x40000000 : 0x40000000)"


def _multiply(c: Scalars, node: Node, a: Value, b: Value, shift: Value | None = None) -> Value:
    if shift is None:
        return _scaled(c, a, b, node.attrs["shift"])
    shift, mode = c.mask(shift, 63), node.attrs.get("rounding_mode")
    nudge = _nudge(a, shift) * (mode == "DOUBLE_ROUND")
    rounded = c.wide_product(a, b, c.maximum(shift, number(1)), nudge)
    if mode:
        return rounded  # It stands for a RESCALE, whose shift is never 0.
    shifts = c.step("greater", shift, number(0), bounds=(0, 1))
    return c.step("select", shifts, rounded, c.multiply(a, b))


def _table(c: Scalars, tables: Tables, table: Array, x: Value) -> Value:
    if table.dtype == np.int8:
        return tables.look_up(table, DType.INT8, c.add(x, number(128)))
    upper = c.shift_right(x, number(7))
    entry, following = (
        tables.look_up(table, DType.INT16, c.add(upper, number(n))) for n in (256, 257)
    )
    rise = c.multiply(c.subtract(following, entry), c.mask(x, 127))
    result = c.add(c.shift_left(entry, number(7)), rise)
    return result._replace(low=entry.low << 7, high=entry.high << 7)


def _absolute(c: Scalars, node: Node, x: Value) -> Value:
    return c.maximum(x, c.subtract(number(0), x))


def _negate(c: Scalars, node: Node, x: Value) -> Value:
    negated = c.subtract(number(node.attrs["input_zp"] + node.attrs["output_zp"]), x)
    return c.clamp(negated, *node.dtype.limits)


def _arithmetic_right_shift(c: Scalars, node: Node, x: Value, shift: Value) -> Value:
    shift = c.mask(shift, 31)
    if not node.attrs["round"]:
        return c.shift_right(x, shift)
    # The last bit to be shifted out is bit `shift` of twice the value.
    last_out = c.mask(c.shift_right(c.shift_left(x, number(1)), shift), 1)
    return c.wrap(c.add(c.shift_right(x, shift), last_out), node.dtype)


def _logical_right_shift(c: Scalars, node: Node, x: Value, shift: Value) -> Value:
    unsigned = x if node.dtype is DType.INT32 else c.mask(x, 2**node.dtype.bits - 1)
    return c.wrap(c.step("shift_right_unsigned", unsigned, c.mask(shift, 31)), node.dtype)


def _bitwise(name: str) -> Callable[..., Value]:
    return lambda c, node, a, b: c.step(name, a, b, bounds=node.dtype.limits)


_INTEGER: dict[str, Callable[..., Value]] = {
    Op.ABS: _absolute,
    Op.ADD: lambda c, node, a, b: c.add(a, b),
    Op.ARITHMETIC_RIGHT_SHIFT: _arithmetic_right_shift,
    Op.BITWISE_AND: _bitwise("and"),
    Op.BITWISE_NOT: lambda c, node, x: c.subtract(number(-1), x),
    Op.BITWISE_OR: _bitwise("or"),
    Op.BITWISE_XOR: _bitwise("xor"),
    Op.CLAMP: lambda c, node, x: c.clamp(x, int(node.attrs["min_val"]), int(node.attrs["max_val"])),
    Op.CLZ: lambda c, node, x: c.step("leading_zeros", x, bounds=(0, 32)),
    Op.INTDIV: lambda c, node, a, b: c.step("divide", a, b),
    Op.LOGICAL_AND: lambda c, node, a, b: _logical(c, "and", a, b),
    Op.LOGICAL_LEFT_SHIFT: lambda c, node, a, b: c.wrap(c.shift_left(a, c.mask(b, 31)), node.dtype),
    Op.LOGICAL_NOT: lambda c, node, x: _logical(c, "xor", x, number(1)),
    Op.LOGICAL_OR: lambda c, node, a, b: _logical(c, "or", a, b),
    Op.LOGICAL_RIGHT_SHIFT: _logical_right_shift,
    Op.LOGICAL_XOR: lambda c, node, a, b: _logical(c, "xor", a, b),
    Op.MAXIMUM: lambda c, node, a, b: c.maximum(a, b),
    Op.MINIMUM: lambda c, node, a, b: c.minimum(a, b),
    Op.MUL: _multiply,
    Op.NEGATE: _negate,
    Op.SUB: lambda c, node, a, b: c.subtract(a, b),
}
