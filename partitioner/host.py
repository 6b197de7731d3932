"""The host graph: the PyTorch operators that were not claimed, and a call for each region."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from lowering.build import inverse
from lowering.frontend.origins import origin
from lowering.frontend.torch_private import packet_of
from partitioner.claiming import STRIDE_READERS
from partitioner.regions import Partition, Region

aten = torch.ops.aten

RegionCall: TypeAlias = Callable[[fx.Graph, dict[str, Any], int, list[fx.Node]], Sequence[fx.Node]]
"""Given the graph, its attributes, a region's index and its operands, adds the region's results."""


def host_module(partition: Partition, call: RegionCall) -> fx.GraphModule:
    """The flat model, with what `call` adds to the graph in place of each region."""
    claims, graph, attributes = partition.claims, fx.Graph(), dict[str, Any]()
    new: dict[fx.Node, fx.Node] = {}
    region_results: dict[fx.Node, list[fx.Node]] = {}
    strides_matter = any(packet_of(node) in STRIDE_READERS for node in claims.refusals)

    def on_host(node: fx.Node) -> Any:
        if node not in new:
            value = claims.constants[node]
            if not isinstance(value, torch.Tensor | fx.GraphModule):
                return value
            # A copy, so that the program does not change when the model does.
            attributes[node.name] = value.clone() if torch.is_tensor(value) else value
            new[node] = graph.get_attr(node.name)
        return new[node]

    def copy(node: fx.Node) -> None:
        new[node] = graph.node_copy(node, on_host)
        # The rest of what export noted can lead back to the model, and would keep it alive.
        new[node].meta = {"origin": origin(node)}
        if node.target is aten.view.default:
            # A delegate's results need not lie in memory as the traced ones did.
            new[node].target = aten.reshape.default

    for node in claims.captured.placeholders:
        copy(node)
    regions = 0
    for step in partition.steps:
        if not isinstance(step, Region):
            copy(step)
            continue
        results = call(graph, attributes, regions, [new[node] for node in step.inputs])
        regions += 1
        for node, result in zip(step.outputs, results):
            region_results.setdefault(node, []).append(result)
            if node not in new:
                new[node] = (
                    _restrided(graph, result, node.meta["val"]) if strides_matter else result
                )
    graph.output(
        [
            region_results[node].pop(0)
            if isinstance(node, fx.Node) and region_results.get(node)
            else fx.map_arg(node, on_host)
            for node in claims.captured.results
        ]
    )
    return fx.GraphModule(attributes, graph)


def _restrided(graph: fx.Graph, node: fx.Node, traced: torch.Tensor) -> fx.Node:
    """The tensor, laid out in memory as it was when traced."""
    if traced.is_contiguous():
        return node
    order = sorted(range(traced.dim()), key=traced.stride().__getitem__, reverse=True)
    node = graph.call_function(aten.permute.default, (node, order))
    node = graph.call_function(aten.contiguous.default, (node,))
    return graph.call_function(aten.permute.default, (node, list(inverse(order))))
