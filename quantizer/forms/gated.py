"""An activation as x times its gate."""

from dataclasses import replace

import numpy as np

from quantizer.forms.builder import Builder
from quantizer.forms.fixed_point import (
    Fixed,
    affine_by_convolution,
    as_int32,
    clamped,
    int32_scalar,
    multiplied,
    on_grid,
    requantized,
    times_constant,
)
from quantizer.forms.tables import int8_lookup, int16_lookup
from quantizer.grids import Grid
from quantizer.patterns.gates import Gate
from tosa_ref import DType, Node, Op, const, make

_INT16_MAX = 32767
# An int8 value less its zero point still fits in int16 when it is multiplied by this.
_INT8_IN_INT16 = 128


def gated(builder: Builder, node: Node) -> Fixed:
    gate, bits = builder.plan.gates[node], builder.plan.gate_bits(node)
    if builder.policy.gates_in_16_bits:
        return _in_16_bits(builder, node, gate, bits)
    x = as_int32(builder.full_precision(node.inputs[0]))
    if gate.ramp_end:
        end = gate.ramp_end / x.scale
        ramp = clamped(x, -end, end)
        if end > x.max_integer:  # The ramp's offset would not fit on the scale of so small an x.
            ramp, end = as_int32(on_grid(x, gate.grids(16)[0])), _INT16_MAX
        raised = make(Op.ADD, ramp.node, int32_scalar(round(end), ramp.node))
        opening = Fixed(raised, gate.top / (2 * round(end)), 0, 2 * round(end))
    else:
        opening = as_int32(_looked_up(builder, x, gate, bits))
    return multiplied(x, opening, x.max_real * gate.top * 1.01)


def _looked_up(builder: Builder, x: Fixed, gate: Gate, bits: int) -> Fixed:
    source, result = gate.grids(bits)
    if bits == 8:
        return int8_lookup(on_grid(x, source), gate, result)
    return int16_lookup(on_grid(x, source), gate, gate.top, builder.policy)


def _in_16_bits(builder: Builder, node: Node, gate: Gate, bits: int) -> Fixed:
    """For a device that runs an operator and its RESCALE in one pass, if the result is narrow."""
    x = builder.operand(node)
    if x.dtype is DType.INT8:
        x = on_grid(x, Grid(DType.INT16, x.scale / _INT8_IN_INT16))
    opening = _opening(builder, x, gate, bits)
    # The product takes its largest channel's scale, and each channel's share is put back after.
    shares = x.scale / np.max(x.scale)
    x = replace(x, scale=float(np.max(x.scale)))
    product = make(Op.MUL, x.node, opening.node)
    y = Fixed(product, x.scale * opening.scale, 0, x.max_integer * opening.max_integer)
    if not np.ndim(shares):
        return y
    grid = builder.plan.grids[node]
    assert grid is not None
    return replace(on_grid(y, replace(grid, scale=float(grid.scale.max()))), scale=grid.scale)


def _opening(builder: Builder, x: Fixed, gate: Gate, bits: int) -> Fixed:
    """The gate's value, in int16."""
    result = gate.grids(16)[1]
    by_convolution = builder.policy.slow_constant_operands and x.node.rank == 4
    if by_convolution:
        x = affine_by_convolution(x, 1, gate.ramp_end or 0)
    elif np.ndim(x.scale):
        x = times_constant(replace(x, scale=1.0), x.scale)
    if not gate.ramp_end:
        return on_grid(_looked_up(builder, x, gate, bits), result)
    # Saturation stops the ramp at its top, and a clamp stops it at zero.
    total = x if by_convolution else _plus(builder, x, gate)
    ramp = on_grid(total, Grid.spanning(0, 2 * gate.ramp_end, 16)).node
    return Fixed.on(make(Op.CLAMP, ramp, min_val=0, max_val=_INT16_MAX), result)


def _plus(builder: Builder, x: Fixed, gate: Gate) -> Fixed:
    """x plus the ramp's end, scaled as the device's adder does it."""
    assert gate.ramp_end
    if x.dtype is not DType.INT16 or x.scale * _INT16_MAX < gate.ramp_end:
        x = on_grid(x, gate.grids(16)[0])
    shift = builder.policy.adder_shifts.otherwise if builder.policy.adder_shifts else 0
    offset = const(np.full((1,) * x.node.rank, _INT16_MAX), DType.INT16)
    scale = x.scale / 2**shift
    summands = (
        requantized(x.node, 2.0**shift, DType.INT32),
        requantized(offset, gate.ramp_end / _INT16_MAX / scale, DType.INT32),
    )
    return Fixed(make(Op.ADD, *summands), scale, 0, 2 * (_INT16_MAX + 1) * 2.0**shift)
