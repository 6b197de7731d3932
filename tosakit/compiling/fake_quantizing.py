"""Makes a PyTorch graph round where its integer program does, for training and for the tester."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import fx

from quantizer import Grid, Quantized
from quantizer.pins import keeps_grid
from tosa_ref import Node, Op
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, MOVEMENT
from tosakit.compiling.layer_weights import Product, product_of
from tosakit.compiling.stages import Shape


def round_activations(
    shape: Shape, nodes: dict[str, fx.Node], rounded: Callable[[fx.Node, Grid, int], fx.Node]
) -> set[tuple[fx.Node, fx.Node]]:
    """Have each operator read its operands rounded, and return those (user, operand) edges.

    `nodes` are those of a copy of the model's graph, by name. `rounded` adds the nodes that round
    a tensor to a grid, given the grid's channel axis.
    """
    edges = rounded_edges(shape, nodes)
    made: dict[tuple[fx.Node, bytes, int, int], fx.Node] = {}
    for (user, operand), (grids, axis) in edges.items():
        value = operand
        for grid in grids:
            key = value, np.asarray(grid.scale).tobytes(), grid.zero_point, grid.bits
            if key not in made:
                with inserting_after(value):
                    made[key] = rounded(value, grid, axis)
            value = made[key]
        user.replace_input_with(operand, value)
    return set(edges)


def inserting_after(node: fx.Node) -> Any:
    last = node.graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
    return node.graph.inserting_before(last.next)


def set_bias(layer: fx.Node, product: Product, bias: fx.Node) -> None:
    """Give a layer a bias, whether or not it had one."""
    assert product.bias is not None
    layer.args = (*layer.args[: product.bias], bias, *layer.args[product.bias + 1 :])


def rounded_edges(
    shape: Shape, nodes: dict[str, fx.Node]
) -> dict[tuple[fx.Node, fx.Node], tuple[list[Grid], int]]:
    """For each (user, operand), the grids in order and their channel axis, counted from the end."""
    claimed = {node.name for node in shape.claims.values if node not in shape.claims.refusals}
    constants = {nodes[node.name] for node in shape.claims.constants if node.name in nodes}

    roundings: dict[tuple[fx.Node, fx.Node], tuple[list[Grid], int]] = {}
    for part, quantized in zip(shape.parts, shape.quantized):
        for user, operand, grids, axis in _rounded_operands(quantized, nodes, constants):
            roundings.setdefault((user, operand), (grids, axis))
        for result, grid in zip(part.region.outputs, quantized.outputs):
            users = nodes[result.name].users if grid and result.name in nodes else ()
            for user in (user for user in users if user.name not in claimed):
                roundings[user, nodes[result.name]] = [grid] if grid else [], -1
    return roundings


def _rounded_operands(
    quantized: Quantized, nodes: dict[str, fx.Node], constants: set[fx.Node]
) -> Iterator[tuple[fx.Node, fx.Node, list[Grid], int]]:
    """The edges of the PyTorch graph at which the program rounds, with the grids and channel axis.

    Rounding inside one PyTorch operator has no edge, and is left out.
    """

    def sources(node: Node) -> set[fx.Node]:
        names = [node.name] if node.op == Op.INPUT else [origin.node for origin in node.origins]
        return {nodes[name] for name in names if name in nodes}

    work = [node for node in quantized.source.nodes if node.inputs and node.op not in MOVEMENT]
    working = {source for node in work for source in sources(node)}
    for reader in work:
        inside = sources(reader)
        edges = [(u, v) for u in inside for v in u.all_input_nodes if v not in inside]
        for x in reader.inputs:
            producer = x
            while producer.op in MOVEMENT:
                producer = producer.inputs[0]
            makers, grids = sources(producer), _grids(quantized, reader, x)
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


def _grids(quantized: Quantized, reader: Node, x: Node) -> list[Grid]:
    """The narrow grids that a tensor has been rounded to, in order, when an operator reads it."""
    value, asked = quantized.tensors.get(x), quantized.plan.operand_grids.get((reader, x))
    if value is None or (keeps_grid(reader) and quantized.plan.is_interior(x)):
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
