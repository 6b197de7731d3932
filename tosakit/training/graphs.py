"""Builds the PyTorch graph that a student runs, from its model at one shape."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from lowering.build import own_scales
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import packet_of
from quantizer import Grid
from tosakit.compiling.fake_quantizing import round_activations, set_bias
from tosakit.compiling.layer_weights import LayerWeights, layer_weights, product_of
from tosakit.compiling.stages import Shape
from tosakit.training.rounding import ActivationRounding, Dropout, WeightRounding

_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_NORMS = (aten.layer_norm, aten.rms_norm, aten.group_norm, aten.instance_norm)
_AFFINE = (aten.add, aten.sub, aten.mul, aten.div, aten.batch_norm)
_COPIES = (*_DROPOUTS, aten.clone, aten.contiguous, aten.to, aten.flatten)


def _only_moves(node: fx.Node) -> bool:
    return packet_of(node) in _COPIES or getattr(node.target, "is_view", False)


class RoundingGraph:
    """One shape's graph. It takes the flat inputs and state, and then the model's tensors."""

    def __init__(self, shape: Shape, tensors: Mapping[str, Tensor], weights: nn.ModuleDict) -> None:
        """`weights` has each layer's rounding. Those that no other shape has made are added."""
        self._shape, self._tensors, self._weights = shape, tensors, weights
        self._held = {
            node: name
            for name, node in shape.captured.buffers.items()
            if name in tensors and node.op == "get_attr" and node.users
        }
        self.tensor_names = list(self._held.values())
        self._graph = copy.deepcopy(shape.captured.graph)
        self._nodes = dict(
            zip((node.name for node in shape.captured.graph.nodes), self._graph.nodes)
        )
        self._attributes = dict(shape.captured.attributes)

    def build(self) -> fx.GraphModule:
        edges = round_activations(self._shape, self._nodes, self._round_activation)
        for region in self._shape.quantized:
            for layer in layer_weights(self._shape.claims, region):
                self._prepare(layer, region.plan.precision[layer.convolutions[0]])
                node = self._nodes[layer.source.name]
                x: Any = layer.source.args[layer.product.weight - 1]
                affine = self._folded_layer_norm(layer)
                if affine is not None and (node, x := self._nodes[x.name]) not in edges:
                    grid = region.input_grids[layer.convolutions[0]]
                    rounding = ActivationRounding(grid, -1, *affine)
                    node.replace_input_with(x, self._call(rounding, x, node))
        insert_weight_rounding(self._nodes, self._weights, self._round_weight, self._correct_bias)
        for node in list(self._graph.nodes):
            if packet_of(node) in _DROPOUTS and not node.args[2]:
                dropout = Dropout(packet_of(node).__name__, node.args[1])
                node.replace_all_uses_with(self._call(dropout, node.args[0], node))
                self._graph.erase_node(node)
        with self._graph.inserting_before(
            next(n for n in self._graph.nodes if n.op != "placeholder")
        ):
            new = [self._graph.placeholder(f"{node.name}_tensor") for node in self._held]
        for node, placeholder in zip(self._held, new):
            self._nodes[node.name].replace_all_uses_with(placeholder)
            self._graph.erase_node(self._nodes[node.name])
        return fx.GraphModule(self._attributes, self._graph)

    def _prepare(self, layer: LayerWeights, precision: Any) -> None:
        """Give a layer its rounding, and fix the parameters that would take its weights off it."""
        source, conv = layer.source, layer.convolutions[0]
        if source.name in self._weights or own_scales(conv.inputs[1]) is not None:
            return
        if not layer.rows.any() or not layer.differs_by(layer.gains()):
            return
        self._weights[source.name] = rounding = WeightRounding(layer, precision)
        weight: Any = source.args[layer.product.weight]
        if weight in self._held and len(weight.users) == 1:
            with torch.no_grad():
                rounding.start_from(layer, self._tensors[self._held[weight]])
        folded = list(self._affine_steps_before(layer))
        if not precision.per_channel:
            names = {origin.node for origin in conv.origins} - {source.name}
            folded += [node for node in source.graph.nodes if node.name in names]
        pending = [operand for node in folded for operand in node.all_input_nodes]
        while pending:
            if (node := pending.pop()) in self._shape.claims.constants or node in self._held:
                pending += node.all_input_nodes
            if node in self._held:
                self._tensors[self._held[node]].requires_grad_(False)

    def _affine_steps_before(self, layer: LayerWeights) -> Iterator[fx.Node]:
        """The nodes whose factors for each input channel the compiler may fold into a layer."""
        constants, steps = self._shape.claims.constants, []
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
        return iter(() if product_of(node) else steps)

    def _folded_layer_norm(self, layer: LayerWeights) -> tuple[Any, Any] | None:
        """The gain and shift of a layer norm whose result the program rounds before them."""
        names = {origin.node for origin in layer.convolutions[0].origins}
        for node in self._affine_steps_before(layer):
            is_by_row = packet_of(node) in (aten.layer_norm, aten.rms_norm)
            if is_by_row and node.name in names and layer.weight.dim() == 2:
                given: list[Any] = [*node.args, None, None]
                gain, shift = map(self._shape.claims.constants.get, given[2:4])
                return 1.0 if gain is None else gain, 0.0 if shift is None else shift
        return None

    def _call(self, module: nn.Module, operand: Any, before: fx.Node) -> fx.Node:
        self._attributes[name := f"rounding_{len(self._attributes)}"] = module
        with self._graph.inserting_before(before):
            return self._graph.call_module(name, (operand,))

    def _round_activation(self, x: fx.Node, grid: Grid, axis: int) -> fx.Node:
        if not x.meta["val"].is_floating_point():
            return x
        self._attributes[name := f"rounding_{len(self._attributes)}"] = ActivationRounding(
            grid, axis
        )
        rounded = self._graph.call_module(name, (x,))
        rounded.meta["val"] = x.meta["val"]
        return rounded

    def _round_weight(self, rounding: WeightRounding, weight: fx.Node) -> fx.Node:
        return self._call(rounding, weight, weight.next)

    def _correct_bias(self, rounding: WeightRounding, bias: Any, layer: fx.Node) -> fx.Node:
        return self._call(_BiasCorrection(rounding), bias, layer)


class _BiasCorrection(nn.Module):
    def __init__(self, rounding: WeightRounding) -> None:
        super().__init__()
        self.rounding = rounding

    def forward(self, bias: Tensor | None) -> Tensor:
        return self.rounding.corrected(bias)


def insert_weight_rounding(
    nodes: Mapping[str, fx.Node],
    weights: Any,
    rounded: Callable[[WeightRounding, fx.Node], fx.Node],
    corrected: Callable[[WeightRounding, Any, fx.Node], fx.Node],
) -> None:
    """Give each layer its rounded weight and corrected bias. A tied weight is rounded once."""
    done = set()
    for name, rounding in weights.items():
        if (layer := nodes.get(name)) is None or (product := product_of(layer)) is None:
            continue
        args: list[Any] = [*layer.args, None]
        if (weight := args[product.weight]) not in done:
            done.add(new := rounded(rounding, weight))
            weight.replace_all_uses_with(new, lambda user, new=new: user is not new)
        if product.bias is not None and rounding.bias_correction.any():
            set_bias(layer, product, corrected(rounding, args[product.bias], layer))
