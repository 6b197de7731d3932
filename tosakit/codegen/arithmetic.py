"""The steps that formulas are made of, as portable C on one element at a time.

Each integer carries the range that it stays in on any input, valid or not. The ranges remove
needless clamps, and show where C's arithmetic must be made to wrap, since overflow is undefined.
"""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from tosa_ref import DType
from tosakit.codegen.syntax import literal, loop

INT32, INT64, FLOAT = "int32_t", "int64_t", "float"
Range = tuple[int, int]


class Value(NamedTuple):
    """A C variable or literal, with its type and, for an integer, its range."""

    text: str
    type: str = FLOAT
    low: int = 0
    high: int = 0

    @property
    def range(self) -> Range:
        return self.low, self.high

    @property
    def is_literal(self) -> bool:
        return self.type != FLOAT and self.text == literal(self.low)


def fits(bounds: Range, limits: Range = DType.INT32.limits) -> bool:
    return limits[0] <= bounds[0] and bounds[1] <= limits[1]


def number(value: float) -> Value:
    if isinstance(value, float):
        return Value(literal(value))
    value = int(value)
    return Value(literal(value), INT32 if fits((value, value)) else INT64, value, value)


def limits_of(dtype: DType) -> Range:
    return (0, 0) if dtype.is_float else (0, 1) if dtype is DType.BOOL else dtype.limits


def corners(function: Callable[[int, int], int], a: Value, b: Value) -> Range:
    """The range of a function that is monotonic in each operand."""
    values = [function(x, y) for x in a.range for y in b.range]
    return min(values), max(values)


def rounded_shift(value: int, shift: int) -> int:
    return (value >> shift - 1) + 1 >> 1


_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*"}
_STEPS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _WRAPPING.items()},
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "equal": "{0} == {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "select": "{0} ? {1} : {2}",
    "shift_left": "(int32_t)((uint32_t){0} << {1})",
    "shift_right": "{0} >> {1}",
    "shift_right_unsigned": "(int32_t)((uint32_t){0} >> {1})",
    # The second operand is a shift of 1 to 32 bits, negated as Helium wants it.
    "round_right": "(({0} >> ~{1}) + 1) >> 1",
    "high_product": "(int32_t)(((int64_t){0} * {1}) >> 32)",
    "divide": "tk_divide({0}, {1})",
    "leading_zeros": "tk_leading_zeros({0})",
    "wrap8": "(int8_t){0}",
    "wrap16": "(int16_t){0}",
}


class Scalars:
    """Collects the statements that compute some elements. Equal steps are taken once."""

    lanes = 1

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._known: dict[str, Value] = {}

    def let(self, expression: str, type_: str = FLOAT, bounds: Range = (0, 0)) -> Value:
        if expression not in self._known:
            name = f"v{len(self._known)}"
            self.lines.append(f"const {self.c_type(type_)} {name} = {expression};")
            bounds = DType.INT32.limits if type_ == INT32 and not fits(bounds) else bounds
            self._known[expression] = Value(name, type_, *bounds)
        return self._known[expression]

    def c_type(self, type_: str) -> str:
        return type_

    def repeat(self, index: str, count: int, may_unroll: bool) -> None:
        """Put the statements so far in a loop, except those that do not depend on its index.

        A compiler would not move those out itself, as a store might change what they load.
        """
        varying, before, inside = {index}, [], []
        for line in self.lines:
            words = re.findall(r"\w+", line)
            if varying.isdisjoint(words):
                before.append(line)
            else:
                inside.append(line)
                varying.update(words[2:3] if words[0] == "const" else ())
        head, *body = loop(index, count, inside)
        self.lines = [*before, head.removeprefix("TK_LOOP ") if may_unroll else head, *body]

    def variable(self, name: str, start: Value, bounds: Range) -> Value:
        self.lines.append(f"{self.c_type(start.type)} {name} = {self.operand(start)};")
        return Value(name, start.type, *bounds)

    def add_lanes(self, total: str, x: Value) -> None:
        """Add to a scalar variable, which must not overflow."""
        self.lines.append(f"{total} += {x.text};")

    def operand(self, x: Value) -> str:
        return x.text

    def load(self, pointer: str, index: str, dtype: DType, stride: int, bounds: Range) -> Value:
        """An element. `stride` is the distance to the one that the next lane holds."""
        if dtype.is_float:
            return self.let(f"{pointer}[{index}]")
        return self.let(f"{pointer}[{index}]", INT64 if dtype.bits > 32 else INT32, bounds)

    def look_up(self, table: str, index: Value, dtype: DType, bounds: Range) -> Value:
        return self.let(f"{table}[{index.text}]", INT32, bounds)

    def store(self, pointer: str, index: str, dtype: DType, stride: int, value: Value) -> None:
        cast = "" if dtype.is_float else f"(int{8 * dtype.numpy.itemsize}_t)"
        self.lines.append(f"{pointer}[{index}] = {cast}{value.text};")

    def step(self, name: str, *operands: Value, bounds: Range = DType.INT32.limits) -> Value:
        texts, types = [x.text for x in operands], {x.type for x in operands}
        type_ = FLOAT if FLOAT in types else INT64 if INT64 in types else INT32
        if name in ("equal", "greater", "greater_equal"):
            type_ = INT32
        if len(texts) == 2 and texts[0] == texts[1]:
            # Compilers warn of a variable that is compared with itself.
            texts[1] = self.let(texts[1], operands[1].type, operands[1].range).text
        if name in _WRAPPING and type_ == INT32 and not fits(bounds):
            wrapped = f"(int32_t)((uint32_t){texts[0]} {_WRAPPING[name]} (uint32_t){texts[1]})"
            return self.let(wrapped, INT32, bounds)
        return self.let(_STEPS[name].format(*texts).replace("+ -", "- "), type_, bounds)

    def add(self, a: Value, b: Value) -> Value:
        if b.text == "0":
            return a
        return self.step("add", a, b, bounds=corners(int.__add__, a, b))

    def subtract(self, a: Value, b: Value) -> Value:
        if b.is_literal and b.low > -(2**31):
            return self.add(a, number(-b.low))
        return self.step("subtract", a, b, bounds=corners(int.__sub__, a, b))

    def multiply(self, a: Value, b: Value) -> Value:
        if b.text == "1":
            return a
        return self.step("multiply", a, b, bounds=corners(int.__mul__, a, b))

    def minimum(self, a: Value, b: Value) -> Value:
        return self.step("minimum", a, b, bounds=corners(min, a, b))

    def maximum(self, a: Value, b: Value) -> Value:
        return self.step("maximum", a, b, bounds=corners(max, a, b))

    def mask(self, x: Value, ones: int) -> Value:
        return (
            x if fits(x.range, (0, ones)) else self.step("and", x, number(ones), bounds=(0, ones))
        )

    def shift_left(self, x: Value, shift: Value) -> Value:
        if shift.text == "0":
            return x
        return self.step("shift_left", x, shift, bounds=corners(int.__lshift__, x, shift))

    def shift_right(self, x: Value, shift: Value) -> Value:
        return self.step("shift_right", x, shift, bounds=corners(int.__rshift__, x, shift))

    def round_right(self, x: Value, negated_shift: Value) -> Value:
        """x must be below the greatest int32."""
        bounds = corners(lambda value, negated: rounded_shift(value, -negated), x, negated_shift)
        return self.step("round_right", x, negated_shift, bounds=bounds)

    def high_product(self, a: Value, b: Value) -> Value:
        return self.step("high_product", a, b, bounds=corners(lambda x, y: x * y >> 32, a, b))

    def high_product_rounded(self, a: Value, b: Value, negated_shift: Value) -> Value:
        return self.round_right(self.high_product(a, b), negated_shift)

    def wide_product(self, a: Value, b: Value, shift: Value, nudge: str = "") -> Value:
        """A product in 64 bits, shifted right with rounding, of which 32 bits are kept."""
        product = f"(int64_t){a.text} * {b.text}{nudge}"
        expression = f"(int32_t)(((({product}) >> ({shift.text} - 1)) + 1) >> 1)"
        return self.let(expression, INT32, self.product_range(a, b, shift))

    @staticmethod
    def product_range(a: Value, b: Value, shift: Value) -> Range:
        low, high = corners(int.__rshift__, Value("", INT64, *corners(int.__mul__, a, b)), shift)
        return low - 1, high + 1

    def clamp(self, x: Value, low: int, high: int) -> Value:
        if x.low < low and high < x.high and high == -1 - low and high in (127, 32767):
            return self.saturate(x, int(math.log2(-low)) + 1)
        x = self.maximum(x, number(low)) if x.low < low else x
        return self.minimum(x, number(high)) if x.high > high else x

    def saturate(self, x: Value, bits: int) -> Value:
        most = 2 ** (bits - 1) - 1
        return self.let(f"TK_SATURATE({x.text}, {bits})", INT32, (-most - 1, most))

    def wrap(self, x: Value, dtype: DType) -> Value:
        """The low bits of an int32, as a signed value of a type."""
        if fits(x.range, dtype.limits):
            return x
        return self.step(f"wrap{dtype.bits}", x, bounds=dtype.limits)
