"""Norms and softmax. Their interiors are int32, on scales that follow from the mathematics."""

import math
from dataclasses import replace

import numpy as np

from lowering.bounds import magnitude
from lowering.composites import Composite
from lowering.registry import Unsupported
from quantizer.forms.arithmetic import averaged, below_the_greatest
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import Fixed, int32, multiplied, on_grid, plain, summed, widened
from quantizer.forms.tables import (
    inverse_root,
    logarithm,
    narrow_lookup,
    reciprocal,
    wide_lookup,
)
from quantizer.grids import Grid
from quantizer.policy import Policy
from tosa_ref import DType, Node, make, objection
from tosa_ref.ir.operators import Op

_WIDEST = 2.0**28


def exponential_digits(b: Builder, softmax: Node, bits: int) -> tuple[list[Fixed], Fixed]:
    """exp(x - max) as a sum of tensors of so many bits, and the reciprocal of each row's sum."""
    axis, policy = softmax.attrs["axis"], b.policy
    x, unit = below_the_greatest(b.wide(softmax.inputs[0]), axis), Grid.spanning(0, 1, bits)
    if bits == 16:
        digits = [e := on_grid(_exponential(x, policy), unit)]
    elif not policy.prefers_wide_table:
        # The table reaches down to where its result rounds to zero.
        digits = [e := narrow_lookup(on_grid(x, Grid.spanning(-6.5, 0, 8)), np.exp, unit)]
    else:
        # A second int8 keeps the many small weights that the first rounds away.
        high = on_grid(e := _exponential(x, policy), unit)
        rest = Fixed(make(Op.SUB, e.node, widened(high, e.scale).node), e.scale, 0, e.peak)
        digits = [high, on_grid(rest, Grid(DType.INT8, unit.scale / 250))]
    return digits, reciprocal(summed(e, axis), 0.99, policy, fine=bits == 16)


def _exponential(x: Fixed, policy: Policy) -> Fixed:
    return plain(wide_lookup(on_grid(x, Grid.spanning(-12, 0, 16)), np.exp, 1.06, policy))


@form(Composite.SOFTMAX)
def softmax(b: Builder, node: Node) -> Fixed:
    x = below_the_greatest(b.wide(node.inputs[0]), node.attrs["axis"])
    total = summed(e := _exponential(x, b.policy), node.attrs["axis"])
    if not node.attrs["log"]:
        return multiplied(e, reciprocal(total, 0.99, b.policy, fine=True), worst=1.1)
    x, total = b.aligned([x, logarithm(total, b.policy)])
    return Fixed(make(Op.SUB, x.node, total.node), x.scale, 0, x.peak + total.peak)


@form(Composite.NORM)
def norm(b: Builder, node: Node) -> Fixed:
    if node.attrs["eps"] < 0:
        raise Unsupported("a negative eps has no integer form")
    axes, root_eps = node.attrs["axes"], math.sqrt(node.attrs["eps"])
    x = b.wide(node.inputs[0])
    steady = _is_steady(b, node)
    if steady:
        x = widened(x, x.scale / 2 ** (16 - x.dtype.bits))
    elif not (x.is_plain and 2**20 < x.peak <= _WIDEST / 2):
        x = widened(x, max(x.worst, 1e-30) / (_WIDEST / 2 - 2**16))
    if root_eps / x.scale > _WIDEST:
        x = widened(x, root_eps / _WIDEST)
    if node.attrs["center"]:
        mean = widened(averaged(x, axes), x.scale)
        x = Fixed(make(Op.SUB, x.node, mean.node), x.scale, 0, x.peak + mean.peak)

    # The result does not depend on the scale of a row, so from here a step counts as one.
    epsilon = max(round(root_eps / x.scale), 1)
    floor = Fixed(int32(epsilon, x.node), 1.0, 0, epsilon)
    x = replace(x, scale=1.0)
    if not steady:
        x, floor = _filling_the_word(b, x, floor, axes)
    lengths = [node.shape[axis] for axis in axes]
    squares = multiplied(x, x, worst=x.peak**2, peak=_WIDEST / lengths[-1])
    variance = averaged(squares, axes)
    if steady:
        extra = int32(min(max(epsilon**2 / variance.scale, 1), 2**30), x.node)
    else:
        # The constant takes the part of the scale that is no power of two.
        shift = math.ceil(math.log2(variance.scale))
        factor = int32(round(2.0**shift / variance.scale * 2**20), x.node)
        extra = make(Op.MUL, make(Op.MUL, floor.node, floor.node, shift=shift), factor, shift=20)
    total = Fixed(make(Op.ADD, variance.node, extra), variance.scale, 0, 2.0**31)
    # A model that holds its own scales is matched step for step.
    fine = bool(b.plan.pins)
    # Rounding the squares down can make the result a little larger than its exact bound.
    worst = 1.5 * math.sqrt(math.prod(lengths))
    return multiplied(
        x, inverse_root(total, b.policy, fine), worst, 2.0**15 - 1 if worst < 64 else _WIDEST
    )


def _is_steady(b: Builder, node: Node) -> bool:
    """Whether rows are so alike in size that scaling each one can be left out."""
    x = node.inputs[0]
    summary, value = b.ranges.summaries.get(x), b.wide(x)
    if not b.policy.skips_row_scaling or summary is None or node.attrs["axes"] != (x.rank - 1,):
        return False
    rows = summary.sample
    least = np.sqrt((rows.var(1) if node.attrs["center"] else np.square(rows).mean(1)).min())
    fits = node.attrs["eps"] < magnitude((summary.low, summary.high)) ** 2
    return bool(
        fits and value.dtype.bits <= 16 and least * 2**13 > value.worst * math.sqrt(x.shape[-1]) * 4
    )


def _filling_the_word(
    b: Builder, x: Fixed, floor: Fixed, axes: tuple[int, ...]
) -> tuple[Fixed, Fixed]:
    """Each row, and sqrt(eps) with it, shifted left until the larger of the two has 29 bits."""
    sizes = x.holding(make(Op.ABS, x.node))
    reduces_int32 = objection(make(Op.REDUCE_MAX, sizes.node, axis=axes[0]), b.target) is None
    if not reduces_int32:
        sizes = on_grid(sizes, Grid(DType.INT16, x.peak / 32767))
    for axis in reversed(axes):
        sizes = sizes.holding(make(Op.REDUCE_MAX, sizes.node, axis=axis))
    largest = widened(sizes, 1.0).node
    if not reduces_int32:
        largest = make(Op.ADD, largest, int32(math.ceil(sizes.scale), largest))
    zeros = make(Op.CLZ, make(Op.MAXIMUM, largest, floor.node))
    shift = make(Op.SUB, zeros, int32(3, zeros))
    x, floor = (
        Fixed(make(Op.LOGICAL_LEFT_SHIFT, v.node, shift), 1.0, 0, 2.0**29) for v in (x, floor)
    )
    return x, floor
