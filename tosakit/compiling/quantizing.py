"""The pass from float IR to integer IR."""

from collections.abc import Sequence
from dataclasses import replace

import quantizer
from quantizer import Grid, Quantized, Recipe
from tosa_ref import Node
from tosakit.compiling.stages import Finished, Part, Prepared, Shape
from tosakit.runtime.ports import Port


def quantize(prepared: Prepared, recipe: Recipe) -> Sequence[Shape]:
    """Each shape's layers read the grids of the shapes before it, and so get the same weights."""
    shapes = []
    for shape in prepared.shapes:
        if shape.quantizes:
            plans = (c.quantizer.plan(c.statistics, recipe) for c in shape.calibrations)
            regions = tuple(quantizer.build(p, rounded=prepared.rounded_weights) for p in plans)
            parts = tuple(map(_in_integers, shape.parts, regions))
            shape = replace(shape, parts=parts, quantized=regions)
        shapes.append(shape)
        for region in shape.quantized if len(shapes) < len(prepared.shapes) else ():
            recipe = recipe.keeping_layer_inputs(region.source, region.input_grids)
    return shapes


def whole_recipe(finished: Finished) -> Recipe:
    """The recipe with all that calibration decided, so that it holds for other weights too."""
    recipe = finished.recipe
    for shape in finished.shapes:
        for region, calibration in zip(shape.quantized, shape.calibrations):
            recipe = recipe.keeping_ranges(region.source, calibration.statistics)
            # Most grids follow from the ranges, but these also depend on the weights.
            recipe = recipe.keeping_layer_inputs(region.source, region.input_grids)
    return recipe


def _in_integers(part: Part, quantized: Quantized) -> Part:
    graph, masks = quantized.graph, quantized.plan.ranges.mask_magnitudes
    on_grids = map(_on_grid, part.inputs, graph.inputs, quantized.inputs)
    inputs = tuple(
        replace(_limited(port, limits), holds_masks=node in masks)
        for port, limits, node in zip(on_grids, quantized.limits, quantized.source.inputs)
    )
    outputs = tuple(map(_on_grid, part.outputs, graph.outputs, quantized.outputs))
    return replace(part, graph=graph, inputs=inputs, outputs=outputs)


def _limited(port: Port, limits: tuple[float, float] | None) -> Port:
    return replace(port, limits=(int(limits[0]), int(limits[1]))) if limits else port


def _on_grid(port: Port, node: Node, grid: Grid | None) -> Port:
    if grid is None:
        return port
    return replace(port, dtype=node.dtype.numpy, scale=grid.scale, zero_point=grid.zero_point)
