"""The pass from float IR to integer IR."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import fx

import quantizer
from lowering.bounds import Bounds
from lowering.build import behind
from lowering.composites import Composite
from quantizer import Grid, Quantized, Recipe, RoundedWeights
from tosa_ref import Node
from tosa_ref.ir.operators import MOVEMENT
from tosakit.compiling.stages import Finished, Part, Prepared, Shape
from tosakit.runtime.ports import Port


def quantize(prepared: Prepared, recipe: Recipe) -> Sequence[Shape]:
    """Each shape's layers read the grids of the shapes before it, and so get the same weights."""
    shapes = []
    for shape in prepared.shapes:
        if shape.quantizes:
            regions = tuple(_regions(shape, recipe, prepared.rounded_weights))
            parts = tuple(map(partial(_in_integers, shape), shape.parts, regions))
            shape = replace(shape, parts=parts, quantized=regions)
        shapes.append(shape)
        for region in shape.quantized if len(shapes) < len(prepared.shapes) else ():
            recipe = recipe.keeping_layer_inputs(region.source, region.input_grids)
    return shapes


def _regions(shape: Shape, recipe: Recipe, rounded: RoundedWeights) -> Iterator[Quantized]:
    """A tensor keeps its grid from one device to the next, so that it is rounded only once."""
    made: dict[fx.Node, tuple[int, Grid]] = {}
    for part, calibration in zip(shape.parts, shape.calibrations):
        region = part.region
        handed = ((at, *made[node]) for at, node in enumerate(region.inputs) if node in made)
        arriving = {at: grid for at, place, grid in handed if place != region.place}
        plan = calibration.quantizer.plan(calibration.statistics, recipe, arriving)
        yield (quantized := quantizer.build(plan, rounded=rounded))
        for node, grid in zip(region.outputs, quantized.outputs):
            if grid and grid.bits <= 16 and node.meta["val"].is_floating_point():
                made[node] = region.place, grid


def whole_recipe(finished: Finished) -> Recipe:
    """The recipe with all that calibration decided, so that it holds for other weights too."""
    recipe = finished.recipe
    for shape in finished.shapes:
        for region, calibration in zip(shape.quantized, shape.calibrations):
            recipe = recipe.keeping_ranges(region.source, calibration.statistics)
            # Most grids follow from the ranges, but these also depend on the weights.
            recipe = recipe.keeping_layer_inputs(region.source, region.input_grids)
    return recipe


def _in_integers(shape: Shape, part: Part, quantized: Quantized) -> Part:
    graph, masks = quantized.graph, quantized.plan.ranges.mask_magnitudes
    on_grids = map(_on_grid, part.inputs, graph.inputs, quantized.inputs)
    inputs = tuple(
        replace(
            _limited(port, limits),
            holds_masks=node in masks,
            calibrated=quantized.plan.ranges.observed(node) if port.scale else None,
        )
        for port, limits, node in zip(on_grids, quantized.limits, quantized.source.inputs)
    )
    state = dict(zip(shape.captured.state_updates, shape.captured.signature.state))
    outputs = tuple(
        replace(port, saturates_at=_saturating_ends(quantized, index), state=state.get(host))
        for index, (port, host) in enumerate(
            zip(map(_on_grid, part.outputs, graph.outputs, quantized.outputs), part.region.outputs)
        )
    )
    return replace(part, graph=graph, inputs=inputs, outputs=outputs)


def _saturating_ends(quantized: Quantized, index: int) -> tuple[int, ...]:
    """The ends of an output's type, except any at which the model's own values may stop."""
    node, grid, plan = quantized.source.outputs[index], quantized.outputs[index], quantized.plan
    seen = plan.ranges.observed(node)
    if not grid or not seen or node in plan.pins or node in plan.ranges.mask_magnitudes:
        return ()
    is_softmax = behind(node, MOVEMENT).op == Composite.SOFTMAX
    least, greatest = (-math.inf, 1) if is_softmax else Bounds()[node]
    (low, high), step, (first, last) = grid.span, grid.scale, grid.dtype.limits
    at_first = low < 0 and least < low - step and low + step < seen[0]
    at_last = high > 0 and greatest > high + step and high - step > seen[1]
    return tuple(end for end, is_watched in ((first, at_first), (last, at_last)) if is_watched)


def _limited(port: Port, limits: tuple[float, float] | None) -> Port:
    return replace(port, limits=(int(limits[0]), int(limits[1]))) if limits else port


def _on_grid(port: Port, node: Node, grid: Grid | None) -> Port:
    if grid is None:
        return port
    return replace(port, dtype=node.dtype.numpy, scale=grid.scale, zero_point=grid.zero_point)
