"""Norms and softmax. They work in int32, on scales derived from bounds, not from calibration."""

import math
from dataclasses import replace

import numpy as np

from lowering.bounds import magnitude
from lowering.composites import Composite
from lowering.registry import Unsupported
from quantizer.forms.arithmetic import averaged, greatest, minus_maximum
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import (
    Fixed,
    as_int32,
    int32_at_scale,
    int32_scalar,
    multiplied,
    on_grid,
    scaled_for_adder,
    summed,
)
from quantizer.forms.tables import (
    int8_lookup,
    int16_lookup,
    inverse_root,
    logarithm,
    reciprocal,
)
from quantizer.grids import Grid
from quantizer.policy import Policy
from quantizer.tuning import TUNING
from tosa_ref import DType, Node, make, objection
from tosa_ref.ir.operators import Op

# The bound on a norm's integers, which leaves int32 room for a few sums.
_MAX_INTEGER = 2.0**28
# Below these inputs, exp rounds to zero in 8 and in 16 bits, so its tables end there.
_LOWEST_EXP_INPUT_8, _LOWEST_EXP_INPUT_16 = -6.5, -12
# The 16-bit table of exp goes a little above 1, so that its last segment does not saturate.
_EXP_TABLE_TOP = 1.06
# In exact arithmetic, a row's exponentials sum to at least 1 and no probability is above 1.
# These bounds allow for rounding.
_MIN_EXP_SUM, MAX_PROBABILITY = 0.99, 1.1
# The bits of the factor by which eps is brought to the variance's scale.
_EPS_FACTOR_BITS = 20


def softmax_terms(builder: Builder, softmax: Node, bits: int) -> tuple[list[Fixed], Fixed]:
    """Tensors of `bits` bits that sum to exp(x - max), and the reciprocal of each row's sum."""
    axis, policy = softmax.attrs["axis"], builder.policy
    x = minus_maximum(_logits(builder, softmax), axis)
    unit = Grid.spanning(0, 1, bits)
    if bits == 16:
        exp = on_grid(_exponential(x, policy), unit)
        terms = [exp]
    elif not policy.prefers_wide_table:
        exp = int8_lookup(on_grid(x, Grid.spanning(_LOWEST_EXP_INPUT_8, 0, 8)), np.exp, unit)
        terms = [exp]
    else:
        # A second int8 term holds the first's rounding error, which is up to half a step either
        # way. It keeps the many small weights that would otherwise round to zero.
        exp = _exponential(x, policy)
        high = on_grid(exp, unit)
        remainder = exp.with_node(make(Op.SUB, exp.node, int32_at_scale(high, exp.scale).node))
        terms = [high, on_grid(remainder, Grid(DType.INT8, unit.scale / 250))]
    return terms, reciprocal(summed(exp, axis), _MIN_EXP_SUM, policy, precise=bits == 16)


def _logits(builder: Builder, softmax: Node) -> Fixed:
    return builder.reducible(softmax, builder.full_precision(softmax.inputs[0]))


def _exponential(x: Fixed, policy: Policy) -> Fixed:
    x = on_grid(x, Grid.spanning(_LOWEST_EXP_INPUT_16, 0, 16))
    return as_int32(int16_lookup(x, np.exp, _EXP_TABLE_TOP, policy))


@form(Composite.SOFTMAX)
def softmax(builder: Builder, node: Node) -> Fixed:
    axis, policy = node.attrs["axis"], builder.policy
    logits = _logits(builder, node)
    x = minus_maximum(logits, axis)
    exp = _exponential(x, policy)
    total = summed(exp, axis)
    if not node.attrs["log"]:
        inverse = reciprocal(total, _MIN_EXP_SUM, policy, precise=True)
        return builder.scaled_rows(node, exp, inverse, MAX_PROBABILITY)
    total = logarithm(total, policy, _MIN_EXP_SUM)
    if policy.adder_shifts and logits.dtype is DType.INT16 and not np.ndim(logits.scale):
        # The maximum joins the logarithm, so that the logits take one narrow subtraction.
        a, b = builder.aligned([greatest(logits, axis), total])
        total = Fixed(make(Op.ADD, a.node, b.node), a.scale, 0, a.max_integer + b.max_integer)
        total = on_grid(total, Grid.spanning(0, total.max_real, 16))
        x, total = scaled_for_adder([logits, total], policy.adder_shifts)
    else:
        x, total = builder.aligned([x, total])
    return Fixed(make(Op.SUB, x.node, total.node), x.scale, 0, x.max_integer + total.max_integer)


@form(Composite.NORM)
def norm(builder: Builder, node: Node) -> Fixed:
    if node.attrs["eps"] < 0:
        raise Unsupported("a negative eps has no integer form")
    axes, root_eps = node.attrs["axes"], math.sqrt(node.attrs["eps"])
    x = builder.full_precision(node.inputs[0])
    rows_are_alike = _rows_are_alike(builder, node)
    # The input goes to int32 with spare low bits for the mean, and room to subtract it.
    if rows_are_alike:
        x = int32_at_scale(x, x.scale / 2 ** (16 - x.dtype.bits))
    elif not (x.is_per_tensor_int32 and 2**20 < x.max_integer <= _MAX_INTEGER / 2):
        x = int32_at_scale(x, max(x.max_real, 1e-30) / (_MAX_INTEGER / 2 - 2**16))
    if root_eps / x.scale > _MAX_INTEGER:
        x = int32_at_scale(x, root_eps / _MAX_INTEGER)
    if node.attrs["center"]:
        mean = int32_at_scale(averaged(x, axes), x.scale)
        x = Fixed(make(Op.SUB, x.node, mean.node), x.scale, 0, x.max_integer + mean.max_integer)

    # The result does not depend on the scale of a row, so from here on the scale is taken as 1.
    eps_steps = max(round(root_eps / x.scale), 1)
    eps_floor = Fixed(int32_scalar(eps_steps, x.node), 1.0, 0, eps_steps)
    x = replace(x, scale=1.0)
    if not rows_are_alike:
        x, eps_floor = _scale_rows_up(builder, x, eps_floor, axes)
    lengths = [node.shape[axis] for axis in axes]
    squares = multiplied(x, x, max_real=x.max_integer**2, max_integer=_MAX_INTEGER / lengths[-1])
    variance = averaged(squares, axes)
    if rows_are_alike:
        eps_term = int32_scalar(min(max(eps_steps**2 / variance.scale, 1), 2**30), x.node)
    else:
        # eps goes onto the variance's scale by a shift, and a factor for what is left over.
        shift = math.ceil(math.log2(variance.scale))
        factor = int32_scalar(round(2.0**shift / variance.scale * 2**_EPS_FACTOR_BITS), x.node)
        eps_term = make(
            Op.MUL,
            make(Op.MUL, eps_floor.node, eps_floor.node, shift=shift),
            factor,
            shift=_EPS_FACTOR_BITS,
        )
    total = Fixed(make(Op.ADD, variance.node, eps_term), variance.scale, 0, 2.0**31)
    # A model with pinned scales expects no rounding inside a norm, so it gets the 16-bit table.
    precise = bool(builder.plan.pins)
    # Rounding the squares down can make the result a little larger than its exact bound.
    max_real = 1.5 * math.sqrt(math.prod(lengths))
    return builder.scaled_rows(
        node,
        x,
        inverse_root(total, builder.policy, precise),
        max_real,
        2.0**15 - 1 if max_real < 64 else _MAX_INTEGER,
    )


def _rows_are_alike(builder: Builder, node: Node) -> bool:
    """Whether calibration shows rows so close in magnitude that `_scale_rows_up` is not needed."""
    x = node.inputs[0]
    summary, value = builder.ranges.summaries.get(x), builder.full_precision(x)
    if not builder.policy.skips_row_scaling or summary is None:
        return False
    axes, rows = node.attrs["axes"], summary.sample
    if axes != (x.rank - 1,):
        # A norm of each channel of an image has the sample's columns as its rows.
        by_channel = axes == tuple(range(1, x.rank - 1)) and rows.shape[1] == x.shape[-1]
        if not by_channel or len(rows) < TUNING.min_rows_for_channel_scales:
            return False
        rows = rows.T
    smallest_rms = np.sqrt((rows.var(1) if node.attrs["center"] else np.square(rows).mean(1)).min())
    small_eps = node.attrs["eps"] < magnitude((summary.low, summary.high)) ** 2
    # Without row scaling, even the smallest row must keep enough bits when it is squared.
    return bool(
        small_eps
        and value.dtype.bits <= 16
        and smallest_rms * 2**13 > value.max_real * math.sqrt(x.shape[axes[-1]]) * 4
    )


def _scale_rows_up(
    builder: Builder, x: Fixed, eps_floor: Fixed, axes: tuple[int, ...]
) -> tuple[Fixed, Fixed]:
    """Shift each row left, and sqrt(eps) with it, until the larger of the two has 29 bits.

    A row of small values then keeps its precision when it is squared.
    """
    magnitudes = x.with_node(make(Op.ABS, x.node))
    reduces_int32 = (
        objection(make(Op.REDUCE_MAX, magnitudes.node, axis=axes[0]), builder.target) is None
    )
    if not reduces_int32:
        magnitudes = on_grid(magnitudes, Grid(DType.INT16, x.max_integer / 32767))
    for axis in reversed(axes):
        magnitudes = magnitudes.with_node(make(Op.REDUCE_MAX, magnitudes.node, axis=axis))
    largest = int32_at_scale(magnitudes, 1.0).node
    if not reduces_int32:
        largest = make(Op.ADD, largest, int32_scalar(math.ceil(magnitudes.scale), largest))
    leading_zeros = make(Op.CLZ, make(Op.MAXIMUM, largest, eps_floor.node))
    shift = make(Op.SUB, leading_zeros, int32_scalar(3, leading_zeros))
    x, eps_floor = (
        Fixed(make(Op.LOGICAL_LEFT_SHIFT, v.node, shift), 1.0, 0, 2.0**29) for v in (x, eps_floor)
    )
    return x, eps_floor
