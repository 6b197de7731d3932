"""Decides where a student rounds, and on which grids, from the program that calibration gave."""

import operator
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor, fx

from lowering.build import own_scales
from lowering.frontend.aliases import DROPOUTS
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import packet_of, pytree
from quantizer import Precision, Recipe
from tosakit.compiling.fake_quantizing import rounded_edges
from tosakit.compiling.layer_weights import LayerWeights, layer_weights, product_of
from tosakit.compiling.stages import Shape
from tosakit.training.activations import ActivationGrid
from tosakit.training.weights import Layer

_NORMS = (aten.layer_norm, aten.rms_norm, aten.group_norm, aten.instance_norm)
_AFFINE = (aten.add, aten.sub, aten.mul, aten.div, aten.batch_norm)
_COPIES = (*DROPOUTS, aten.clone, aten.contiguous, aten.to, aten.alias, aten.detach)

Grids: TypeAlias = tuple[ActivationGrid, ...]
Edge: TypeAlias = tuple[fx.Node, fx.Node]
"""A node, and an operand of it."""


@dataclass(frozen=True)
class Plan:
    """All that calibration decided for a student, by the names of the model's nodes."""

    target: str
    recipe: Recipe
    results: dict[str, dict[int, Grids]]
    """How a node's results are rounded, by position."""
    operands: dict[str, dict[int, Grids]]
    """How its float operands are, if their other readers round them differently."""
    layers: dict[str, Layer]
    frozen: set[str]
    """The parameters whose training would take some layer's weights off their grid."""


def add_shape(
    plan: Plan, shape: Shape, called: Container[fx.Node], parameters: Container[str]
) -> list[LayerWeights]:
    """Add what no earlier shape had, and return the new layers. Only `called` nodes can round."""
    nodes = {node.name: node for node in shape.captured.graph.nodes}
    edges = {
        edge: tuple(ActivationGrid.of(grid, axis) for grid in grids)
        for edge, (grids, axis) in rounded_edges(shape, nodes).items()
    }
    held = {node: name for name, node in shape.captured.buffers.items() if node.op == "get_attr"}
    new = []
    for region in shape.quantized:
        for layer in layer_weights(shape.claims, region):
            source, conv = layer.source, layer.convolutions[0]
            if affine := _folded_layer_norm(shape, layer):
                x: Any = source.args[layer.product.weight - 1]
                grid = ActivationGrid.of(region.input_grids[conv], -1, *affine)
                edges.setdefault((source, x), (grid,))
            if source in called and source.name not in plan.layers and _can_be_rounded(layer):
                precision = region.plan.precision[conv]
                weight: Any = source.args[layer.product.weight]
                name = held[weight] if held.get(weight) in parameters else None
                sizes = tuple(layer.weight.shape)
                # With one scale for all, a channel of small weights has only a few integers.
                has_fewer_bits = precision.weight_bits < region.input_grids[conv].bits
                is_coarse = has_fewer_bits or not precision.per_channel
                plan.layers[source.name] = Layer(layer.product, sizes, precision, name, is_coarse)
                plan.frozen.update(_folded_tensors(shape, layer, precision, held))
                new.append(layer)
    for node in nodes.values():
        if not _only_moves(node) and _is_float(node):
            _place(plan, node, dict(_readers(node, edges)), called)
    return new


def _place(
    plan: Plan, node: fx.Node, readers: Mapping[Edge, Grids], called: Container[fx.Node]
) -> None:
    """Round a tensor once where it is made, if all of its readers agree, or else at each reader."""
    maker: Any
    position: Any
    maker, position = node.args if node.target is operator.getitem else (node, 0)
    grids, *others = set(readers.values()) or [()]
    by_channel = any(grid.per_channel for grid in grids)
    has_same_axes = not by_channel or all(_is_copy(operand, node) for _, operand in readers)
    if grids and not others and has_same_axes and maker in called:
        plan.results.setdefault(maker.name, {}).setdefault(position, grids)
        return
    for (reader, operand), grids in readers.items():
        operands = filter(_is_float, pytree.tree_leaves((reader.args, reader.kwargs)))
        for position, own in enumerate(operands):
            if grids and own is operand and reader in called:
                plan.operands.setdefault(reader.name, {}).setdefault(position, grids)


def _readers(
    node: fx.Node, edges: Mapping[Edge, Grids], grids: Grids = ()
) -> Iterator[tuple[Edge, Grids]]:
    """Each operator that computes with a tensor or with a view of it, and how it is rounded."""
    for user in node.users:
        own = edges.get((user, node), grids)
        if _only_moves(user) and user.args[0] is node:
            keeps_axes = packet_of(user) in _COPIES
            yield from _readers(
                user, edges, tuple(g for g in own if keeps_axes or not g.per_channel)
            )
        else:
            yield (user, node), own


def _is_float(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(value, Tensor) and value.is_floating_point()


def _only_moves(node: Any) -> bool:
    if node.target is operator.getitem:
        return _only_moves(node.args[0])
    moves = packet_of(node) in (*_COPIES, aten.flatten) or getattr(node.target, "is_view", False)
    return moves and _is_float(node.args[0])


def _is_copy(node: Any, source: fx.Node) -> bool:
    return node is source or (packet_of(node) in _COPIES and _is_copy(node.args[0], source))


def _can_be_rounded(layer: LayerWeights) -> bool:
    is_quantized = own_scales(layer.convolutions[0].inputs[1]) is not None
    return not is_quantized and bool(layer.rows.any()) and layer.differs_by(layer.gains())


def _folded_tensors(
    shape: Shape, layer: LayerWeights, precision: Precision, held: Mapping[fx.Node, str]
) -> Iterator[str]:
    """The tensors that the compiler folds into a layer, and that its scales cannot absorb."""
    folded = _affine_steps_before(shape, layer)
    if not precision.per_channel:
        names = {origin.node for origin in layer.convolutions[0].origins} - {layer.source.name}
        folded += [node for node in layer.source.graph.nodes if node.name in names]
    pending = [operand for node in folded for operand in node.all_input_nodes]
    while pending:
        if (node := pending.pop()) in held:
            yield held[node]
        elif node in shape.claims.constants:
            pending += node.all_input_nodes


def _affine_steps_before(shape: Shape, layer: LayerWeights) -> list[fx.Node]:
    """The nodes whose factors for each input channel the compiler may fold into a layer."""
    constants, steps = shape.claims.constants, []
    node: Any = layer.source.args[layer.product.weight - 1]
    while _only_moves(node) or packet_of(node) in (*_AFFINE, *_NORMS):
        computed = [operand for operand in node.all_input_nodes if operand not in constants]
        if len(computed) != 1:
            break
        steps.append(node)
        if packet_of(node) in _NORMS:
            break
        node = computed[0]
    # Steps that follow another layer are folded into that one.
    return [] if product_of(node) else steps


def _folded_layer_norm(shape: Shape, layer: LayerWeights) -> tuple[Any, Any] | None:
    """The gain and shift of a layer norm whose result the program rounds before them."""
    names = {origin.node for origin in layer.convolutions[0].origins}
    for node in _affine_steps_before(shape, layer):
        is_by_row = packet_of(node) in (aten.layer_norm, aten.rms_norm)
        if is_by_row and node.name in names and layer.weight.dim() == 2:
            given: list[Any] = [*node.args, None, None]
            gain, shift = map(shape.claims.constants.get, given[2:4])
            return 1.0 if gain is None else gain.float(), 0.0 if shift is None else shift.float()
    return None
