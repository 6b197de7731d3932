"""The steps of formulas again, as Helium intrinsics on four int32 lanes."""

from collections.abc import Callable

from tosa_ref import DType
from tosakit.codegen.arithmetic import INT32, Range, Scalars, Value, corners, fits, number
from tosakit.codegen.syntax import by_processor, loop


class NoVectorForm(Exception):
    """A step that stays scalar, and keeps its whole loop scalar."""


# Comparisons take the sign of a saturated difference, because predicates can crash GCC 12.
_STEPS = {
    "add": "vaddq_s32({0}, {1})",
    "subtract": "vsubq_s32({0}, {1})",
    "multiply": "vmulq_s32({0}, {1})",
    "and": "vandq_s32({0}, {1})",
    "or": "vorrq_s32({0}, {1})",
    "xor": "veorq_s32({0}, {1})",
    "minimum": "vminq_s32({0}, {1})",
    "maximum": "vmaxq_s32({0}, {1})",
    "equal": "vshrq_n_s32(vclzq_s32(veorq_s32({0}, {1})), 5)",
    "greater": "vnegq_s32(vshrq_n_s32(vqsubq_s32({1}, {0}), 31))",
    "greater_equal": "vaddq_n_s32(vshrq_n_s32(vqsubq_s32({0}, {1}), 31), 1)",
    "select": "vaddq_s32({2}, vmulq_s32({0}, vsubq_s32({1}, {2})))",
    "shift_left": "vshlq_s32({0}, {1})",
    "shift_right": "vshlq_s32({0}, vnegq_s32({1}))",
    "shift_right_unsigned": "vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32({0}), "
    "vnegq_s32({1})))",
    "round_right": "vrshlq_s32({0}, {1})",
    "high_product": "vmulhq_s32({0}, {1})",
    "leading_zeros": "vclzq_s32({0})",
    "wrap8": "vshrq_n_s32(vshlq_n_s32({0}, 24), 24)",
    "wrap16": "vmovlbq_s16(vreinterpretq_s16_s32({0}))",
}
# These take a literal as it is, which leaves a vector register free.
_STEPS_WITH_LITERAL = {
    "add": "vaddq_n_s32({0}, {1})",
    "multiply": "vmulq_n_s32({0}, {1})",
    "shift_left": "vshlq_n_s32({0}, {1})",
    "shift_right": "vshrq_n_s32({0}, {1})",
    "round_right": "vrshrq_n_s32({0}, {1})",
}
_WIDTH_LETTERS = {1: "b", 2: "h", 4: "w"}


def _letter(dtype: DType) -> str:
    if dtype.is_float or dtype.bits > 32:
        raise NoVectorForm
    return _WIDTH_LETTERS[dtype.numpy.itemsize]


class Vectors(Scalars):
    lanes = 4

    def c_type(self, type_: str) -> str:
        if type_ != INT32:
            raise NoVectorForm
        return "int32x4_t"

    def operand(self, x: Value) -> str:
        self.c_type(x.type)
        return f"vdupq_n_s32({x.text})" if x.is_literal else x.text

    def add_lanes(self, total: str, x: Value) -> None:
        self.lines.append(f"{total} = vaddvaq_s32({total}, {self.operand(x)});")

    def load(self, pointer: str, index: str, dtype: DType, stride: int, bounds: Range) -> Value:
        letter = _letter(dtype)
        if stride == 0:
            return self.let(f"vdupq_n_s32({pointer}[{index}])", INT32, bounds)
        if stride == 1:
            return self.let(f"vldr{letter}q_s32(&{pointer}[{index}])", INT32, bounds)
        offsets = self.let(f"vmulq_n_s32(tk_lanes(), {stride})", INT32)
        return self.look_up(f"&{pointer}[{index}]", offsets, dtype, bounds)

    def look_up(self, table: str, index: Value, dtype: DType, bounds: Range) -> Value:
        letter = _letter(dtype)
        gather = f"vldr{letter}q_gather{'' if letter == 'b' else '_shifted'}_offset_s32"
        return self.let(
            f"{gather}({table}, vreinterpretq_u32_s32({self.operand(index)}))", INT32, bounds
        )

    def store(self, pointer: str, index: str, dtype: DType, stride: int, value: Value) -> None:
        if stride != 1:
            raise NoVectorForm
        self.lines.append(f"vstr{_letter(dtype)}q_s32(&{pointer}[{index}], {self.operand(value)});")

    def step(self, name: str, *operands: Value, bounds: Range = DType.INT32.limits) -> Value:
        if name not in _STEPS:
            raise NoVectorForm
        texts, last = [self.operand(x) for x in operands], operands[-1]
        if name in _STEPS_WITH_LITERAL and last.is_literal and last.low:
            return self.let(
                _STEPS_WITH_LITERAL[name].format(
                    texts[0], -last.low if name == "round_right" else last.text
                ),
                INT32,
                bounds,
            )
        return self.let(_STEPS[name].format(*texts), INT32, bounds)

    def saturate(self, x: Value, bits: int) -> Value:
        # Two shifts do this without a register for each limit.
        raised, most = f"vqshlq_n_s32({self.operand(x)}, {32 - bits})", 2 ** (bits - 1) - 1
        return self.let(f"vshrq_n_s32({raised}, {32 - bits})", INT32, (-most - 1, most))

    def high_product_rounded(self, a: Value, b: Value, negated_shift: Value) -> Value:
        if not (b.is_literal and b.low > 0 and negated_shift.low > -32):
            return super().high_product_rounded(a, b, negated_shift)
        # Only the doubling multiplication takes a literal.
        bounds = corners(lambda x, y: x * y >> 31, a, b)
        doubled = self.let(f"vqdmulhq_n_s32({self.operand(a)}, {b.text})", INT32, bounds)
        return self.round_right(doubled, number(negated_shift.low - 1))

    def wide_product(self, a: Value, b: Value, shift: Value, nudge: str = "") -> Value:
        if nudge or shift.high > 32:
            raise NoVectorForm
        bounds, early = self.product_range(a, b, shift), 31 - shift.low
        # VQRDMULH saturates if both operands are the least int32.
        if shift.is_literal and early >= 0 and fits(((a.low << early) - 1, a.high << early)):
            raised = self.operand(self.shift_left(a, number(early)))
            name = "vqrdmulhq_n_s32" if b.is_literal else "vqrdmulhq_s32"
            return self.let(f"{name}({raised}, {b.text})", INT32, bounds)
        negated = number(-shift.low) if shift.is_literal else self.subtract(number(0), shift)
        lower = f"vreinterpretq_u32_s32({self.operand(self.multiply(a, b))})"
        rounded = f"vreinterpretq_s32_u32(vrshlq_u32({lower}, {self.operand(negated)}))"
        rest = number(32 - shift.low) if shift.is_literal else self.add(negated, number(32))
        upper = self.shift_left(self.high_product(a, b), rest)
        return self.let(f"vaddq_s32({upper.text}, {rounded})", INT32, bounds)


def lane_loop(index: str, extent: int, build: Callable[[Scalars], None]) -> list[str]:
    """A loop whose body `build` writes. With Helium it takes four turns at once, if it can."""
    scalars, vectors = Scalars(), Vectors()
    build(scalars)
    portable, whole = loop(index, extent, scalars.lines), extent - extent % Vectors.lanes
    if not whole:
        return portable
    try:
        build(vectors)
    except NoVectorForm:
        return portable
    rest = loop(index, extent, scalars.lines, start=whole) if whole < extent else []
    return by_processor(portable, [*loop(index, whole, vectors.lines, Vectors.lanes), *rest])
