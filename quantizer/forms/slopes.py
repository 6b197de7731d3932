"""PReLU: x above zero, and below it x times a slope for each channel."""

import numpy as np

from lowering.composites import Composite
from quantizer.forms.affine import affine_on_grid
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import (
    Fixed,
    as_int32,
    int32_scalar,
    on_grid,
    picked_on_grid,
    scaled_for_adder,
    times_constant,
)
from quantizer.forms.tables import SEGMENT_LENGTH, SEGMENTS, int16_lookup
from quantizer.grids import Grid
from quantizer.policy import AdderShifts
from tosa_ref import Array, DType, Node, Op, const, make

# A table holds this many slopes, if each has two segments on each side of zero and one to spare.
_MOST_SLOPES = SEGMENTS // 5 - 1
# A smaller tensor does not regain the time that the table takes to load.
_LEAST_SIZE_FOR_TABLE = 8192


@form(Composite.PRELU)
def prelu(builder: Builder, node: Node) -> Fixed:
    x, slopes = builder.full_precision(node.inputs[0]), node.attrs["slopes"]
    if x.dtype.bits > 16 or np.ndim(x.scale):
        x = builder.narrowed(node, node.inputs[0], 16)
    if (shifts := builder.policy.adder_shifts) is None:
        # No operator takes in the RESCALEs around it, so narrow steps would save nothing.
        return _in_32_bits(as_int32(x), slopes)
    grid = builder.narrow_result_grid(node, x.max_real * _steepest(slopes))
    # A model that brings its own scales expects its slopes as they are.
    is_exact = len(np.unique(slopes)) <= _MOST_SLOPES or not builder.plan.pins
    if is_exact and grid.bits == 8 and node.size >= _LEAST_SIZE_FOR_TABLE:
        return _by_table(builder, x, _with_few_values(slopes), shifts)
    return _by_extremes(builder, x, slopes, grid)


def _steepest(slopes: Array) -> float:
    return max(1, float(abs(slopes).max()))


def _in_32_bits(x: Fixed, slopes: Array) -> Fixed:
    largest = _steepest(slopes)
    above, below = (
        times_constant(x.with_node(make(op, x.node, int32_scalar(0, x.node))), factors, largest)
        for op, factors in ((Op.MAXIMUM, np.ones(1)), (Op.MINIMUM, slopes))
    )
    return below.with_node(make(Op.ADD, above.node, below.node))


def _with_few_values(slopes: Array) -> Array:
    """The slopes, with the closest ones replaced by their mean until a table can hold them all."""
    groups, width = np.unique(slopes.ravel(), return_inverse=True)[1], np.ptp(slopes) / SEGMENTS
    while groups.max() >= _MOST_SLOPES:
        groups, width = np.unique(slopes.ravel() // width, return_inverse=True)[1], width * 1.1
    means = np.bincount(groups, slopes.ravel()) / np.bincount(groups)
    return np.asarray(means[groups].reshape(slopes.shape))


def _by_table(builder: Builder, x: Fixed, slopes: Array, shifts: AdderShifts) -> Fixed:
    """Each slope has its own stretch of one 16-bit table, to which an offset moves its channels.

    No tensor has two readers, so a device can run the layers around it a few rows at a time.
    """
    distinct, stretches = np.unique(slopes, return_inverse=True)
    middle = len(distinct) // 2
    # A stretch has this many segments on each side of its zero, and one that leads to the next.
    segments = (SEGMENTS // (2 * middle + 1) - 1) // 2
    reach, pitch = segments * SEGMENT_LENGTH, (2 * segments + 1) * SEGMENT_LENGTH
    # An int8 input is multiplied by a whole number, which adds no rounding.
    ratio = reach // 2**8 if x.dtype is DType.INT8 else reach / 2**15
    moved = _moved(x, ratio, stretches.reshape(slopes.shape) - middle, pitch, shifts)

    def function(points: Array) -> Array:
        stretch = np.rint(points / moved.scale / pitch).clip(-middle, len(distinct) - 1 - middle)
        values = points - stretch * pitch * moved.scale
        return np.where(values < 0, values * distinct[stretch.astype(int) + middle], values)

    return int16_lookup(moved, function, reach * moved.scale * _steepest(slopes), builder.policy)


def _moved(x: Fixed, ratio: float, stretches: Array, pitch: int, shifts: AdderShifts) -> Fixed:
    """The integers of x times `ratio`, plus `stretches` times `pitch`, as int16."""
    grid = Grid(DType.INT16, x.scale / ratio)
    # An adder scales its own operands only if they have one type.
    unit = pitch if x.dtype is DType.INT8 else 1
    levels = const(stretches * pitch // unit, x.dtype)
    offsets = Fixed.on(levels, Grid(x.dtype, grid.scale * unit))
    a, b = scaled_for_adder([x, offsets], shifts)
    return on_grid(
        Fixed(make(Op.ADD, a.node, b.node), a.scale, 0, a.max_integer + b.max_integer), grid
    )


def _by_extremes(builder: Builder, x: Fixed, slopes: Array, grid: Grid) -> Fixed:
    """Below zero, a slope under 1 gives more than x, and one over 1 gives less."""
    if slopes.min() < 1 < slopes.max():
        wider = Grid.spanning(0, x.max_real * float(slopes.max()), 16)
        x, slopes = _by_extremes(builder, x, np.maximum(slopes, 1), wider), np.minimum(slopes, 1)
    sloped = affine_on_grid(builder, x, slopes, np.zeros(1), grid)
    return picked_on_grid(Op.MAXIMUM if slopes.min() < 1 else Op.MINIMUM, x, sloped, grid)
