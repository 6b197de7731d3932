"""Functions of integers, computed from the integers themselves and so exact for all of them."""

import math

import numpy as np

from lowering.bounds import magnitude
from lowering.build import behind, rebuilt
from lowering.composites import Composite
from lowering.value import Value, constant, elementwise, maximum, operator
from quantizer.angles import wrapped
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import Fixed, on_grid
from quantizer.grids import Grid
from tosa_ref import Array, DType, Node, objection
from tosa_ref.ir.operators import MOVEMENT, Op

# A turn has 2**22 steps, and an integer is split into digits of 8 bits. Four products of a digit
# and half a turn then sum to less than 2**31, so nothing depends on how a device overflows.
_TURN_BITS, _DIGIT_BITS = 22, 8
_ANGLE_STEP = math.tau / 2**_TURN_BITS
# The largest entry of a lookup.
_MAX_ENTRY = 2**24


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
        with np.errstate(all="ignore"):
            values = np.nan_to_num(node.attrs["chain"](np.array(integers))).astype(np.float64)
        entries = np.rint(values.clip(-largest, largest) * (_MAX_ENTRY / largest))
        index = _integers(builder, node.inputs[0]).clamp(integers[0], integers[-1]) - integers[0]
        result = _entries_at(builder, entries, index).reshape(*node.shape)
        builder.cache[key] = Fixed(result.node, largest / _MAX_ENTRY, 0, _MAX_ENTRY)
    found: Fixed = builder.cache[key]
    return found


def _integers(builder: Builder, node: Node) -> Value:
    """A float tensor that holds integers, as int32."""
    source = behind(node, MOVEMENT)
    if source.op != Op.CAST:
        return Value(on_grid(builder.full_precision(node), Grid(DType.INT32, 1.0)).node)
    if node is source:
        return Value(builder.unquantized(node.inputs[0])).cast(DType.INT32)
    return _integers(builder, node.inputs[0]).apply(node.op, **node.attrs)


def _entries_at(builder: Builder, entries: Array, index: Value) -> Value:
    table = constant(entries.reshape(1, -1, 1), DType.INT32)
    gathered = operator(Op.GATHER, table, index.reshape(1, -1))
    if objection(gathered.node, builder.target) is None:
        return gathered
    # Without GATHER, a row that is 1 at the index and 0 elsewhere picks the entry.
    distance = abs(index.reshape(-1, 1) - constant(np.arange(len(entries)), DType.INT32))
    return (maximum(1 - distance, 0) * table.reshape(1, -1)).sum(1)
