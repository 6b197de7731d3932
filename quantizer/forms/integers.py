"""Functions of integers, computed from the integers themselves and so exact for all of them."""

import math
from dataclasses import dataclass

import numpy as np

from lowering.bounds import Bounds, magnitude
from lowering.build import behind, cast, rebuilt
from lowering.composites import Composite
from lowering.value import Value, constant, elementwise, maximum, operator
from quantizer.calibration.finite_masks import result_at
from quantizer.calibration.integers import sample_points
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import RESCALE_LIMIT, Fixed, on_grid
from quantizer.forms.tables import int16_lookup
from quantizer.grids import Grid
from quantizer.patterns.angles import wrapped
from tosa_ref import Array, DType, Node, const, objection
from tosa_ref.ir.operators import MOVEMENT, Op

# A turn has 2**22 steps, and an integer is split into digits of 8 bits. Four products of a digit
# and half a turn then sum to less than 2**31, so nothing depends on how a device overflows.
_TURN_BITS, _DIGIT_BITS = 22, 8
_ANGLE_STEP = math.tau / 2**_TURN_BITS
# The largest entry of a lookup.
_MAX_ENTRY = 2**24
_EXACT_IN_INT32 = MOVEMENT | {
    *(Op.CAST, Op.ADD, Op.SUB, Op.MUL, Op.ABS, Op.MAXIMUM, Op.MINIMUM, Op.REDUCE_SUM),
}


@form(Composite.ANGLE)
def angle(builder: Builder, node: Node) -> Fixed:
    """Each digit of the integer adds its own angle, from which whole turns were already taken."""

    def steps(radians: Array) -> Value:
        return constant(np.rint(wrapped(radians) / _ANGLE_STEP), DType.INT32)

    bits = int(magnitude(builder.ranges.integers.bounds[node.inputs[0]])).bit_length()
    digit_count = min(max(math.ceil(bits / _DIGIT_BITS), 1), 32 // _DIGIT_BITS)
    rest, total = Value(builder.unquantized(node.inputs[0])), steps(node.attrs["offsets"])
    for place in range(digit_count):
        digit = rest
        if place < digit_count - 1:
            rest = elementwise(Op.ARITHMETIC_RIGHT_SHIFT, rest, _DIGIT_BITS, round=False)
            digit = digit - rest * 2**_DIGIT_BITS
        total = total + digit * steps(node.attrs["frequencies"] * 2.0 ** (place * _DIGIT_BITS))
    turns = elementwise(Op.ARITHMETIC_RIGHT_SHIFT, total, _TURN_BITS, round=True)
    return Fixed((total - turns * 2**_TURN_BITS).node, _ANGLE_STEP, 0, 2.0 ** (_TURN_BITS - 1))


def is_looked_up(builder: Builder, node: Node) -> bool:
    """Whether a tensor, movement aside, is a function with a table of all its possible results."""
    source = behind(node, MOVEMENT)
    return source in builder.ranges.lookups and isinstance(builder.values.get(source), Fixed)


def looked_up(builder: Builder, node: Node) -> Fixed:
    """Such a tensor as int32, with nearly all the bits that float32 gives it."""
    if node.op in MOVEMENT:
        x = looked_up(builder, node.inputs[0])
        return x.with_node(rebuilt(node, (x.node,)))
    key = looked_up, node
    if key not in builder.cache:
        integers = builder.ranges.lookups[node]
        largest = magnitude(builder.ranges.observed(node) or (0, 0)) or 1
        values = np.nan_to_num(result_at(node, np.array(integers))).astype(np.float64)
        entries = np.rint(values.clip(-largest, largest) * (_MAX_ENTRY / largest))
        index = _integers(builder, node.inputs[0]).clamp(integers[0], integers[-1]) - integers[0]
        result = _entries_at(builder, entries, index).reshape(*node.shape)
        builder.cache[key] = Fixed(result.node, largest / _MAX_ENTRY, 0, _MAX_ENTRY)
    found: Fixed = builder.cache[key]
    return found


def graded_lookup(builder: Builder, node: Node) -> Fixed:
    """A function of too many integers to list, by a table with entries where it needs them.

    They are spread evenly, or else ever more thinly from some origin, as for a logarithm.
    """
    low, high = builder.ranges.integers.graded[node]
    largest = magnitude(builder.ranges.observed(node) or (0, 0)) or 1
    points = sample_points(low, high).round()

    def exact(n: Array) -> Array:
        return result_at(node, n.round().clip(low, high)).clip(-largest, largest)

    def error(spacing: _Spacing) -> float:
        knots = spacing.integers(np.arange(-256, 257) * 128.0)
        difference = np.interp(points, knots, exact(knots)) - exact(points)
        return float(np.abs(np.nan_to_num(difference)).max())

    origins = dict.fromkeys((min(max(low, 0), high), low, high))
    spacings = [_Spacing((low + high) // 2, (high - low + 1) // 2, is_even=True)]
    spacings += [_Spacing(at, max(at - low, high - at), is_even=False) for at in origins]
    spacing = min(spacings, key=error)
    index = spacing.index(_integers(builder, node.inputs[0]).clamp(low, high))
    return int16_lookup(index, lambda i: exact(spacing.integers(i)), largest, builder.policy)


@dataclass(frozen=True)
class _Spacing:
    """Maps the integers within `reach` of `origin` to the indices of an int16 TABLE."""

    origin: int
    reach: int
    is_even: bool
    """If it is not, each doubling of the distance gets the same number of indices."""

    @property
    def _shift(self) -> int:
        """The bits by which a distance moves left, or else the bits of each doubling's indices."""
        bits = (self.reach + 1).bit_length()
        return 15 - (bits if self.is_even else (bits - 1).bit_length())

    def integers(self, indices: Array) -> Array:
        scaled = indices / 2.0**self._shift
        if self.is_even:
            return self.origin + scaled
        doublings, fraction = np.divmod(abs(scaled), 1)
        return np.asarray(self.origin + np.sign(scaled) * (2**doublings * (1 + fraction) - 1))

    def index(self, n: Value) -> Fixed:
        offset, step, bound = n - self.origin, 2.0**self._shift, self.reach
        if not self.is_even:
            distance = abs(offset) + 1
            spare_bits = distance.apply(Op.CLZ) - 1
            mantissa = elementwise(Op.LOGICAL_LEFT_SHIFT, distance, spare_bits)  # 2**30 and up.
            top = elementwise(Op.ARITHMETIC_RIGHT_SHIFT, mantissa, 30 - self._shift, round=False)
            offset = ((29 - spare_bits) * 2**self._shift + top) * offset.clamp(-1, 1)
            step, bound = 1.0, 2**15
        return on_grid(Fixed(offset.node, step, 0, bound), Grid(DType.INT16, 1.0))


def in_integers(builder: Builder, node: Node) -> Fixed | None:
    """A float tensor that is integer arithmetic on cast integers, computed as that."""
    if not builder.ranges.integers.is_whole(node) or node in builder.ranges.mask_magnitudes:
        return None
    key = in_integers, node
    if key not in builder.cache:
        builder.cache[key] = _in_integers(builder, node)
    found: Fixed | None = builder.cache[key]
    return found


def _in_integers(builder: Builder, node: Node) -> Fixed | None:
    bound = magnitude(builder.ranges.integers.bounds[node])
    if bound > RESCALE_LIMIT or node.op not in _EXACT_IN_INT32:
        return None
    if node.op == Op.CAST:
        return Fixed(cast(builder.unquantized(node.inputs[0]), DType.INT32), 1.0, 0, max(bound, 1))
    operands = []
    for operand in node.inputs:
        if operand.op == Op.CONST and magnitude(Bounds()[operand]) <= RESCALE_LIMIT:
            operands.append(const(operand.array, DType.INT32))
        elif exact := in_integers(builder, operand):
            operands.append(exact.node)
        else:
            return None
    return Fixed(rebuilt(node, tuple(operands)), 1.0, 0, max(bound, 1))


def _integers(builder: Builder, node: Node) -> Value:
    """A float tensor that holds integers, as int32."""
    if node.op in MOVEMENT:
        return _integers(builder, node.inputs[0]).apply(node.op, **node.attrs)
    if node.op == Op.CAST:
        return Value(builder.unquantized(node.inputs[0])).cast(DType.INT32)
    exact = in_integers(builder, node)
    return Value((exact or on_grid(builder.full_precision(node), Grid(DType.INT32, 1.0))).node)


def _entries_at(builder: Builder, entries: Array, index: Value) -> Value:
    table = constant(entries.reshape(1, -1, 1), DType.INT32)
    gathered = operator(Op.GATHER, table, index.reshape(1, -1))
    if objection(gathered.node, builder.target) is None:
        return gathered
    # Without GATHER, a row that is 1 at the index and 0 elsewhere picks the entry.
    distance = abs(index.reshape(-1, 1) - constant(np.arange(len(entries)), DType.INT32))
    return (maximum(1 - distance, 0) * table.reshape(1, -1)).sum(1)
