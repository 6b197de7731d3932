"""Decides what runs where: the regions that become delegates, and what is left for the host."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from lowering import Captured, Lowered, optimize, origin
from lowering.frontend.lowered import STRIDE_READERS
from partitioner.grouping import stages
from tosa_ref import Graph
from tosa_ref.ethos_u import fits_one_stream
from tosa_ref.ir.operators import Op

aten = torch.ops.aten


class Source(NamedTuple):
    module: str
    file: str
    line: int

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file else ""
        return f"'{self.module}' ({place})" if self.module and place else self.module or place


@dataclass(frozen=True)
class Fallback:
    """An operator that runs in PyTorch."""

    op: str
    reason: str
    source: Source

    def __str__(self) -> str:
        return f"{self.op} {self.source}".rstrip() + f": {self.reason}"


@dataclass(frozen=True)
class Region:
    """The part of the graph that one delegate computes."""

    inputs: list[fx.Node]
    outputs: list[fx.Node]
    graph: Graph
    state: dict[int, int]
    """The output that updates each input which is a buffer read nowhere else, by position."""


def step_counters(captured: Captured) -> list[fx.Node]:
    """The nodes that count batch norm's steps. No result needs them, so no file holds them."""
    updates = captured.results[captured.signature.out_spec.num_leaves :]
    return [
        node
        for name, node in zip(captured.signature.state, updates)
        if name.endswith("num_batches_tracked") and node.op == "call_function"
        if len(node.users) == 1 and node.all_input_nodes[0].op == "placeholder"
    ]


class Plan:
    def __init__(self, captured: Captured, lowered: Lowered) -> None:
        self._captured, self._lowered = captured, lowered
        counters = step_counters(captured)
        self.fallbacks = [
            _fallback(node, reason)
            for node, reason in lowered.refusals.items()
            if node not in counters and _is_operator(node)
        ]
        claimed = {n for n in lowered.values if n.op == "call_function"} - set(lowered.refusals)
        self._position = {node: index for index, node in enumerate(captured.graph.nodes)}
        self.steps: list[fx.Node | Region] = []
        if not self.fallbacks and all(map(self._fits, whole := self._whole(claimed))):
            self.steps += [*whole, *lowered.refusals]
            return
        for stage in stages(captured.graph, claimed, lowered.refusals):
            self.steps += stage.host
            self._add(stage.claimed)

    @cached_property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region)]

    def _add(self, nodes: list[fx.Node]) -> None:
        """One delegate for these nodes, or as many halves as an NPU needs."""
        region = self._region(nodes)
        # An operator stays with the nodes that pick its results.
        cuts = [at for at, node in enumerate(nodes) if at and node.target is not operator.getitem]
        if all(node.op == Op.INPUT for node in region.graph.nodes):
            self.steps += nodes  # There is nothing to compute.
        elif not cuts or self._fits(region):
            self.steps.append(region)
        else:
            middle = cuts[len(cuts) // 2]
            self._add(nodes[:middle])
            self._add(nodes[middle:])

    def _fits(self, region: Region) -> bool:
        npu = self._lowered.target.npu
        return npu is None or not npu.unrolls or fits_one_stream(optimize(region.graph))

    def _whole(self, claimed: Collection[fx.Node]) -> list[Region]:
        """One delegate with all the model's inputs and outputs, even idle or repeated ones."""
        captured, lowered = self._captured, self._lowered

        def is_port(node: Any) -> bool:
            if not isinstance(node, fx.Node) or node in lowered.refusals:
                return False
            passed_on = node.op == "placeholder" and node.meta["val"].dtype is torch.int64
            return node in claimed or (not passed_on and lowered.is_port(node))

        inputs = [
            node
            for node in captured.placeholders
            if (node in lowered.values and any(user in claimed for user in node.users))
            or (lowered.is_port(node) and not any(user in lowered.refusals for user in node.users))
        ]
        outputs = [node for node in captured.results if is_port(node)]
        return [self._cut(inputs, outputs, claimed)] if outputs else []

    def _region(self, nodes: Sequence[fx.Node]) -> Region:
        inside = set(nodes)
        needed = {v for node in nodes for v in node.all_input_nodes} - inside
        inputs = [v for v in needed if v in self._lowered.values]
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        return self._cut(sorted(inputs, key=self._position.__getitem__), outputs, inside)

    def _cut(
        self, inputs: list[fx.Node], outputs: list[fx.Node], inside: Collection[fx.Node]
    ) -> Region:
        captured = self._captured
        count, first = len(captured.signature.state), captured.signature.out_spec.num_leaves
        buffers = captured.placeholders[len(captured.placeholders) - count :] if count else []
        state = {
            inputs.index(buffer): len(outputs) - 1 - outputs[::-1].index(update)
            for buffer, update in zip(buffers, captured.results[first:])
            if buffer in inputs and update in outputs
            if all(user in inside for user in buffer.users)
            if all(user in inside or user.op == "output" for user in update.users)
            if outputs.count(update) == captured.results.count(update)
        }
        taken = {node.name for node in inputs}
        names = [f"output_{index}" for index in range(len(outputs))]
        names = [name if name not in taken else f"result_{name}" for name in names]
        return Region(inputs, outputs, self._lowered.graph(inputs, outputs, names), state)

    def host_module(
        self, call: Callable[[fx.Graph, dict[str, Any], int, list[fx.Node]], Sequence[fx.Node]]
    ) -> fx.GraphModule:
        """The flat model, with what `call` adds to the graph in place of each region."""
        graph, attributes = fx.Graph(), dict[str, Any]()
        new = {node: graph.node_copy(node) for node in self._captured.placeholders}
        slots: dict[fx.Node, list[fx.Node]] = {}
        strided = any(
            getattr(node.target, "overloadpacket", None) in STRIDE_READERS
            for node in self._lowered.refusals
        )

        def host(node: fx.Node) -> Any:
            if node not in new:
                value = self._lowered.constants[node]
                if not isinstance(value, torch.Tensor | fx.GraphModule):
                    return value
                # A copy, so that the program does not change when the model does.
                attributes[node.name] = value.clone() if torch.is_tensor(value) else value
                new[node] = graph.get_attr(node.name)
            return new[node]

        regions = 0
        for step in self.steps:
            if isinstance(step, Region):
                results = call(graph, attributes, regions, [new[node] for node in step.inputs])
                regions += 1
                for node, result in zip(step.outputs, results):
                    slots.setdefault(node, []).append(result)
                    if node not in new:
                        new[node] = (
                            _restrided(graph, result, node.meta["val"]) if strided else result
                        )
            else:
                new[step] = graph.node_copy(step, host)
                if step.target is aten.view.default:
                    # A delegate's results need not lie in memory as the traced ones did.
                    new[step].target = aten.reshape.default
        graph.output(
            [
                slots[node].pop(0)
                if isinstance(node, fx.Node) and slots.get(node)
                else fx.map_arg(node, host)
                for node in self._captured.results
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
    return graph.call_function(
        aten.permute.default, (node, [order.index(i) for i in sorted(order)])
    )


def _is_operator(node: fx.Node) -> bool:
    """Whether a node works on tensors, rather than picking a result or reckoning with sizes."""
    traced = [v.meta.get("val") for v in (node, *node.all_input_nodes)]
    return (
        node.target is not operator.getitem
        and node.target is not aten.sym_size.int
        and any(isinstance(value, torch.Tensor | tuple | list) for value in traced)
    )


def _fallback(node: fx.Node, reason: str) -> Fallback:
    _, op, module, file, line = origin(node)
    return Fallback(op, reason, Source(module, file, line))
