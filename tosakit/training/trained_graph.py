"""Writes a student's rounded weights and corrected biases into the graph that is compiled."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from lowering.frontend.capture import Captured
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import packet_of
from tosakit.compiling.fake_quantizing import set_bias
from tosakit.compiling.layer_weights import product_of
from tosakit.training.weights import WeightRounding


@torch.no_grad()
def set_trained_weights(captured: Captured, layers: Mapping[str, WeightRounding]) -> None:
    """Change the graph in place. A tied weight is rounded once, as its first layer rounds it."""
    graph, attributes = captured.graph, captured.attributes

    def value(node: Any) -> Any:
        if node.op == "get_attr":
            return attributes[node.target]
        args, kwargs = fx.map_arg((node.args, node.kwargs), value)
        return node.target(*args, **kwargs)

    def constant(tensor: Tensor, before: fx.Node) -> fx.Node:
        attributes[name := f"trained_{len(attributes)}"] = tensor
        with graph.inserting_before(before):
            node = graph.create_node("get_attr", name)
        node.meta["val"] = tensor
        return node

    nodes, done = {node.name: node for node in graph.nodes}, set()
    for name, rounding in layers.items():
        if (layer := nodes.get(name)) is None or (product := product_of(layer)) is None:
            continue
        args: list[Any] = [*layer.args, None]
        if (weight := args[product.weight]) not in done:
            done.add(new := constant(rounding(value(weight)), weight.next))
            weight.replace_all_uses_with(new, _reads_rounded_weights)
        if product.bias is not None and rounding.bias_correction.any():
            bias = args[product.bias] and value(args[product.bias])
            set_bias(layer, product, constant(rounding.corrected(bias, value(weight)), layer))


def _reads_rounded_weights(node: fx.Node) -> bool:
    return product_of(node) is not None or packet_of(node) == aten.embedding
