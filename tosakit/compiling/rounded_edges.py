"""Finds the edges of the PyTorch graph at which the integer program rounds."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import fx

from quantizer import Grid
from quantizer.pins import keeps_grid
from tosa_ref import Node, Op
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, MOVEMENT
from tosakit.compiling.compilation import Compilation, Part
from tosakit.compiling.layer_weights import product_of


def rounded_edges(
    job: Compilation, nodes: dict[str, fx.Node]
) -> dict[tuple[fx.Node, fx.Node], tuple[list[Grid], int]]:
    """For each (user, operand), the grids in order and their channel axis, counted from the end.

    `nodes` are those of a copy of the model's graph, by name. The job has run through `quantize`.
    """
    claimed = {node.name for node in job.claims.values if node not in job.claims.refusals}
    constants = {nodes[node.name] for node in job.claims.constants if node.name in nodes}

    roundings: dict[tuple[fx.Node, fx.Node], tuple[list[Grid], int]] = {}
    for part in job.parts:
        for user, operand, grids, axis in _rounded_operands(part, nodes, constants):
            roundings.setdefault((user, operand), (grids, axis))
        for result, grid in zip(part.region.outputs, part.quantized.outputs):
            users = nodes[result.name].users if grid and result.name in nodes else ()
            for user in (user for user in users if user.name not in claimed):
                roundings[user, nodes[result.name]] = [grid] if grid else [], -1
    return roundings


def _rounded_operands(
    part: Part, nodes: dict[str, fx.Node], constants: set[fx.Node]
) -> Iterator[tuple[fx.Node, fx.Node, list[Grid], int]]:
    """The edges of the PyTorch graph at which the program rounds, with the grids and channel axis.

    Rounding inside one PyTorch operator has no edge, and is left out.
    """

    def sources(node: Node) -> set[fx.Node]:
        names = [node.name] if node.op == Op.INPUT else [origin.node for origin in node.origins]
        return {nodes[name] for name in names if name in nodes}

    work = [node for node in part.quantized.source.nodes if node.inputs and node.op not in MOVEMENT]
    working = {source for node in work for source in sources(node)}
    for reader in work:
        inside = sources(reader)
        edges = [(u, v) for u in inside for v in u.all_input_nodes if v not in inside]
        for x in reader.inputs:
            producer = x
            while producer.op in MOVEMENT:
                producer = producer.inputs[0]
            makers, grids = sources(producer), _grids(part, reader, x)
            if not grids or makers & inside:
                continue
            for user, operand in sorted(edges):
                maker = operand
                while maker not in makers | working | constants and maker.all_input_nodes:
                    maker = maker.all_input_nodes[0]
                axis = _channel_axis(inside)
                lengths = {np.size(grid.scale) for grid in grids} - {1}
                if maker in makers and lengths <= {operand.meta["val"].shape[axis:][:1].numel()}:
                    yield user, operand, grids, axis


def _grids(part: Part, reader: Node, x: Node) -> list[Grid]:
    """The narrow grids that a tensor has been rounded to, in order, when an operator reads it."""
    value, asked = part.quantized.tensors.get(x), part.plan.operand_grids.get((reader, x))
    if value is None or (keeps_grid(reader) and part.plan.is_interior(x)):
        return []
    grids = [value.grid] if value.dtype.bits <= 16 else []
    narrow_enough = asked and value.dtype.bits <= asked.bits and not value.grid.per_channel
    if asked and not asked.matches(value.grid) and (reader.op in JOINING or not narrow_enough):
        grids.append(asked)
    return [grid for grid in grids if reader.op in CONVOLUTIONS or not grid.per_channel]


def _channel_axis(layer: set[fx.Node]) -> int:
    """Where the input of a convolution or a linear layer has its channels, counted from the end."""
    for node in layer:
        if product := product_of(node):
            weight: Any = node.args[product.weight]
            return min(1 - int(weight.meta["val"].dim()), -1)
    return -1
