"""Estimates how much of the outputs' error comes from each place where a program rounds.

The errors are the real ones, so saturation counts, and so does rounding that goes the same way all
over a flat image.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowering.composites import Composite
from quantizer.calibration.ranges import drift
from quantizer.composites import as_tensor
from quantizer.grids import Grid
from quantizer.patterns.gates import Gate
from quantizer.pins import keeps_grid
from quantizer.planning.plan import Plan
from quantizer.quantizer import Quantized
from quantizer.search.effects import Judged, energy, judged_results, propagate
from quantizer.search.gradients import Trace, convolved
from quantizer.tuning import TUNING
from tosa_ref import Array, Node, Op
from tosa_ref.ir.operators import JOINING


class Rounding(NamedTuple):
    """A place where a program rounds: an operand, a weight, an output, or a gate's table."""

    reader: Node | None
    """None for an output. For a gate it is the function, as `tensor` is."""
    tensor: Node


@dataclass(frozen=True)
class Noise:
    """Error energy in the outputs, as a share of their own energy."""

    observed: float = 0
    """What a rounding causes on the samples."""
    saturation: float = 0
    """What saturation would add on other data, whose values reach further."""

    def __add__(self, other: "Noise") -> "Noise":
        return Noise(self.observed + other.observed, self.saturation + other.saturation)


def estimate_noise(
    quantized: Quantized, samples: Sequence[Sequence[Array]]
) -> dict[Rounding, Noise]:
    random = torch.Generator().manual_seed(0)
    noise: dict[Rounding, Noise] = defaultdict(Noise)
    for sample in samples:
        for place, own in _energies(quantized, sample, random).items():
            noise[place] += Noise(own.observed / len(samples), own.saturation / len(samples))
    return dict(noise)


def _energies(
    quantized: Quantized, sample: Sequence[Array], random: torch.Generator
) -> dict[Rounding, Noise]:
    """What each place adds to one sample's error."""
    found: dict[Rounding, Noise] = {}

    def note(place: Rounding, gradient: Tensor) -> None:
        error, clipping = _errors(quantized, trace, place)
        saturation = 0 if clipping is None else energy(gradient, clipping)
        found[place] = Noise(energy(gradient, error), saturation)

    with torch.inference_mode(False), torch.enable_grad():
        trace = Trace(quantized.source, sample)
        results = judged_results(trace, set(quantized.plan.state.values()))
        places = _places(quantized, trace, results)
        propagate(results, [(x, partial(note, place)) for place, x in places.items()], random)
    return {place: found[place] for place in places if place in found}


def _places(
    quantized: Quantized, trace: Trace, results: Mapping[Node, Judged]
) -> dict[Rounding, Tensor]:
    """Each place where the program rounds, with the tensor whose gradient tells its effect."""
    plan = quantized.plan
    places = {
        Rounding(None, node): r.value for node, r in results.items() if node in plan.output_grids
    }
    places |= {
        Rounding(reader, x): operand
        for (reader, x), operand in trace.operands.items()
        if not keeps_grid(reader) and reader.op not in JOINING
    }
    places = {place: x for place, x in places.items() if grid_at(quantized, place)}
    places |= {Rounding(conv, conv.inputs[1]): trace.values[conv] for conv in quantized.weights}
    coarse = (node for node in plan.graph.nodes if _has_coarse_table(plan, node))
    return places | {Rounding(node, node): trace.values[node] for node in coarse}


@torch.no_grad()
def _errors(quantized: Quantized, trace: Trace, place: Rounding) -> tuple[Tensor, Tensor | None]:
    """The error at a place, and for an 8-bit tensor what it would lose if it were larger."""
    plan, (reader, node) = quantized.plan, place
    if reader and node.op == Op.CONST:
        return _weight_error(reader, trace, quantized), None
    if reader is node:
        x = trace.values[node.inputs[0]].detach()
        if node in plan.gates:
            return _gate_error(x, plan.gates[node]), None
        return _interpolation_error(x, node, plan), None
    x, grid = trace.values[node].detach(), grid_at(quantized, place)
    assert grid is not None
    if grid.bits > 8 or (possible := plan.ranges.expected_range(node, 16)) is None:
        return _rounding_error(x, grid), None
    if node.op == Composite.FUNCTION:
        least, greatest = plan.ranges.expected_range(node.inputs[0], 16) or (0, 0)
        values = np.nan_to_num(node.attrs["chain"](np.linspace(least, greatest, 257)))
        possible = max(possible[0], float(values.min())), min(possible[1], float(values.max()))
    growth = drift(node.size / (node.shape or (1,))[-1], grid.per_channel)
    larger = (x * growth).clamp_(*possible)
    low, high = (torch.tensor(end, dtype=torch.float32) for end in grid.span)
    share = TUNING.saturation_share_by_channel if grid.per_channel else TUNING.saturation_share
    return _rounding_error(x, grid), (larger.clamp(low, high) - larger) * (share**0.5 / growth)


def grid_at(quantized: Quantized, place: Rounding) -> Grid | None:
    """The coarsest grid that a tensor has been on when it is read, if that has 8 or 16 bits."""
    plan, (reader, x) = quantized.plan, place
    value = quantized.tensors.get(x)
    asked = plan.operand_grids.get((reader, x)) if reader else plan.output_grids.get(x)
    if x in plan.pins:
        return None
    takes_any_width = reader and reader.op in (Op.ADD, Op.SUB, Op.MUL, Composite.MEAN)
    if value and value.dtype.bits <= (asked.bits if asked and not takes_any_width else 16):
        return value.grid
    return asked


def _rounding_error(x: Tensor, grid: Grid) -> Tensor:
    low, high = (end - grid.zero_point for end in grid.dtype.limits)
    scale = torch.tensor(grid.scale, dtype=torch.float32)
    return (x / scale).round_().clamp_(low, high).mul_(scale).sub_(x)


def _has_coarse_table(plan: Plan, node: Node) -> bool:
    """Whether a function would be more accurate as x times a gate of 16 bits."""
    if node in plan.gates:
        return not plan.gates[node].ramp_end and plan.gate_bits(node) == 8
    return node in plan.interpolated and plan.gate_for(node) is not None


def _interpolation_error(x: Tensor, function: Node, plan: Plan) -> Tensor:
    """What a 16-bit table adds to a function's result, beyond what a gate would."""
    chain, source = function.attrs["chain"], plan.operand_grids[function, function.inputs[0]]
    result = plan.table_output_grid(function)
    assert source is not None and result is not None
    knots = np.arange(-256, 257) * 128 * source.scale
    entries = np.rint(chain(knots) / result.scale)
    if not plan.feeds_depthwise_alone(function):
        steps = np.interp(x.numpy(), knots, entries)
    else:
        # A gate would have a scale for each channel, so it would hardly round its input or result.
        steps = np.rint(np.interp((x + _rounding_error(x, source)).numpy(), knots, entries))
    return as_tensor(steps * result.scale - chain(x.numpy())).float()


def _gate_error(x: Tensor, gate: Gate) -> Tensor:
    """What looking its gate up in an int8 table adds to a function's result."""
    source, result = gate.grids(8)
    opening = as_tensor(gate((x + _rounding_error(x, source)).numpy()))
    return x * (opening + _rounding_error(opening, result)) - as_tensor(gate.function(x.numpy()))


def _weight_error(conv: Node, trace: Trace, quantized: Quantized) -> Tensor:
    """What rounding the weights and the bias adds to a convolution's result."""
    integers, input_scale = quantized.weights[conv]
    x, weight, bias = (trace.values[operand] for operand in conv.inputs)
    scale = integers.scale.astype(np.float32)
    shape = weight.shape[2:] if conv.op == Op.DEPTHWISE_CONV2D else (-1, *[1] * (weight.dim() - 1))
    rounded = (as_tensor(integers.weight).float() - integers.zero_point) * as_tensor(
        scale.reshape(shape)
    )
    if conv.inputs[2].op == Op.CONST:
        bias = as_tensor(integers.bias * integers.scale).float()
    steps = x / torch.tensor(input_scale, dtype=torch.float32)
    return convolved(conv, steps, rounded, bias).sub(trace.values[conv])
