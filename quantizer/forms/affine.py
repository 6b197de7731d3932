"""A factor and an offset for each channel, as in a batch norm that no layer could take in."""

from typing import NamedTuple

import numpy as np

from lowering.build import reshape, split_constant, unbroadcast
from lowering.masks import MASK_THRESHOLD
from quantizer.forms.builder import Builder
from quantizer.forms.fixed_point import (
    Fixed,
    affine_by_convolution,
    on_grid,
    times_constant,
)
from quantizer.grids import Grid
from tosa_ref import Array, DType, Node, Op, const, make

# With fewer rows than this, a convolution takes longer to fetch its weights than to use them.
_LEAST_ROWS = 16
# One factor and one offset are a single pass on a device that chains operators.
_STEPS_IN_ONE_PASS = 2


class _Affine(NamedTuple):
    """source * factors + offsets, which the float graph computes in `steps` operators."""

    source: Node
    factors: Array
    offsets: Array
    steps: int


def in_one_step(builder: Builder, node: Node) -> Fixed | None:
    """A run of sums and products with constants, without the roundings between them.

    It is None where the operators' own forms are as fast.
    """
    policy = builder.policy
    if policy.result_bits == 32 or (affine := _run_ending_at(builder, node)) is None:
        return None
    x = builder.full_precision(affine.source)
    if x.dtype.bits > 16 or np.ndim(x.scale) or affine.factors.size == 1:
        return None
    by_convolution = policy.cheap_depthwise and _has_channels_last(node, affine.factors)
    is_slow = by_convolution and (policy.slow_constant_operands or x.dtype is DType.INT8)
    if not is_slow and affine.steps <= _STEPS_IN_ONE_PASS:
        return None
    max_real = float((abs(affine.factors) * x.max_real + abs(affine.offsets)).max())
    grid = builder.narrow_result_grid(node, max_real)
    return affine_on_grid(builder, x, affine.factors, affine.offsets, grid)


def _run_ending_at(builder: Builder, node: Node) -> _Affine | None:
    """The longest run whose constants vary along one axis, and whose steps nothing else reads."""
    plan, run = builder.plan, None
    factors, offsets = np.ones((1,) * node.rank), np.zeros((1,) * node.rank)
    while (step := _step(builder, node)) is not None:
        factors, offsets = np.broadcast_arrays(
            factors * step.factors, offsets + factors * step.offsets
        )
        if factors.size > max(factors.shape, default=1):
            break
        node = step.source
        run = _Affine(node, factors, offsets, run.steps + 1 if run else 1)
        if len(plan.graph.users[node]) > 1 or node in plan.output_grids:
            break
    return run


def _step(builder: Builder, node: Node) -> _Affine | None:
    """One operator as an affine function, unless it must keep more than 16 bits or a mask."""
    plan = builder.plan
    if node.op not in (Op.ADD, Op.SUB, Op.MUL) or (pair := split_constant(node)) is None:
        return None
    x, values = pair[0], unbroadcast(pair[1]).astype(np.float64)
    is_wide = node in plan.wide.floating or node in plan.wide.feeds or plan.keeps_32_bits(node)
    is_masked = node in builder.ranges.mask_magnitudes or not abs(values).max() < MASK_THRESHOLD
    if is_wide or is_masked or node in builder.float_nodes or x.shape != node.shape:
        return None
    one, zero = np.ones_like(values), np.zeros_like(values)
    if node.op == Op.MUL:
        return _Affine(x, values, zero, 1)
    if node.op == Op.SUB and x is node.inputs[1]:
        return _Affine(x, -one, values, 1)
    return _Affine(x, one, values if node.op == Op.ADD else -values, 1)


def _has_channels_last(node: Node, constant: Array) -> bool:
    """Whether a depthwise convolution can apply a constant, and has rows enough to be worth it."""
    return bool(constant.size == constant.shape[-1] <= node.size // _LEAST_ROWS)


def affine_on_grid(builder: Builder, x: Fixed, factors: Array, offsets: Array, grid: Grid) -> Fixed:
    """A narrow tensor times factors plus offsets, rounded once."""
    shape = x.node.shape
    if builder.policy.cheap_depthwise and _has_channels_last(x.node, factors):
        is_image = len(shape) == 4 and shape[0] == 1
        image = reshape(x.node, shape if is_image else (1, 1, x.node.size // shape[-1], shape[-1]))
        total = affine_by_convolution(x.with_node(image), factors.ravel(), offsets.ravel())
        y = on_grid(total, grid)
        return y.with_node(reshape(y.node, shape))
    largest_offset = float(abs(offsets).max())
    # The offsets take the product's scale, which is coarser if they would not fit on it.
    largest = max(float(abs(factors).max()), 2 * largest_offset / x.max_real)
    y = times_constant(builder.factor_of_constant(x), factors, largest)
    if largest_offset:
        levels = const(np.rint(offsets / y.scale), DType.INT32)
        y = Fixed(
            make(Op.ADD, y.node, levels), y.scale, 0, y.max_integer + largest_offset / y.scale + 1
        )
    return builder.rounded(y, grid)
