"""Decides what runs where: the regions that become delegates, and what is left for the host."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import fx

from lowering.frontend.capture import Captured
from partitioner.claiming import Claims
from partitioner.grouping import HOST, groups
from tosa_ref import Graph, Op

aten = torch.ops.aten


@dataclass(frozen=True)
class Region:
    """The part of the graph that one delegate computes."""

    inputs: list[fx.Node]
    outputs: list[fx.Node]
    graph: Graph
    state: dict[int, int]
    """The output that updates each input which is a buffer read nowhere else, by position."""
    place: int
    """The index of the target that runs it."""


def step_counters(captured: Captured) -> list[fx.Node]:
    """The nodes that count batch norm's steps. No result needs them, so no file holds them."""
    return [
        node
        for name, node in zip(captured.signature.state, captured.state_updates)
        if name.endswith("num_batches_tracked") and node.op == "call_function"
        if len(node.users) == 1 and node.all_input_nodes[0].op == "placeholder"
    ]


class Partition:
    """The regions, and the nodes on the host between them, in the order in which they run.

    For each target, `fits` tells whether one delegate can hold a region's IR.
    """

    def __init__(self, claims: Claims, fits: Sequence[Callable[[Graph], bool]]) -> None:
        self.claims, self._fits = claims, fits
        self._captured = captured = claims.captured
        counters = step_counters(captured)
        self.fallbacks = {
            node: reason
            for node, reason in claims.refusals.items()
            if node not in counters and _is_operator(node)
        }
        """The operators on the host that a user would count, with the reasons."""
        self._position = {node: index for index, node in enumerate(captured.graph.nodes)}
        self.steps: list[fx.Node | Region] = []
        first_place, *other_places = set(claims.places.values()) or {0}
        if not self.fallbacks and not other_places:
            whole = self._whole(claims.places, first_place)
            if all(fits[first_place](region.graph) for region in whole):
                self.steps += [*whole, *claims.refusals]
                return
        places = claims.places | dict.fromkeys(claims.refusals, HOST)
        for place, nodes in groups(captured.graph, places):
            if place == HOST:
                self.steps += nodes
            else:
                self._add(nodes, place)

    @cached_property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region)]

    def _add(self, nodes: list[fx.Node], place: int) -> None:
        """One delegate for these nodes, or as many halves as it takes for each to fit."""
        region = self._region(nodes, place)
        # An operator stays with the nodes that pick its results.
        cuts = [at for at, node in enumerate(nodes) if at and node.target is not operator.getitem]
        for span in self.claims.spans:
            first, last = self._position[span.nodes[0]], self._position[span.nodes[-1]]
            cuts = [at for at in cuts if not first < self._position[nodes[at]] <= last]
        if all(node.op == Op.INPUT for node in region.graph.nodes):
            self.steps += nodes  # There is nothing to compute.
        elif not cuts or self._fits[place](region.graph):
            self.steps.append(region)
        else:
            middle = cuts[len(cuts) // 2]
            self._add(nodes[:middle], place)
            self._add(nodes[middle:], place)

    def _whole(self, claimed: Collection[fx.Node], place: int) -> list[Region]:
        """One delegate with all the model's inputs and outputs, even idle or repeated ones."""
        captured, claims = self._captured, self.claims

        def is_port(node: Any) -> bool:
            if not isinstance(node, fx.Node) or node in claims.refusals:
                return False
            passed_on = node.op == "placeholder" and node.meta["val"].dtype is torch.int64
            return node in claimed or (not passed_on and claims.is_port(node, place))

        inputs = [
            node
            for node in captured.placeholders
            if (node in claims.values and any(user in claimed for user in node.users))
            or (
                claims.is_port(node, place)
                and not any(user in claims.refusals for user in node.users)
            )
        ]
        outputs = [node for node in captured.results if is_port(node)]
        return [self._cut(inputs, outputs, claimed, place)] if outputs else []

    def _region(self, nodes: Sequence[fx.Node], place: int) -> Region:
        inside = set(nodes)
        needed = {v for node in nodes for v in node.all_input_nodes} - inside
        inputs = [v for v in needed if v in self.claims.values]
        # One of several results may be a constant, and picking that needs nothing from a delegate.
        picks = {user for node in nodes for user in node.users if user.target is operator.getitem}
        served = inside | (picks & self.claims.constants.keys())
        outputs = [node for node in nodes if not served.issuperset(node.users)]
        return self._cut(sorted(inputs, key=self._position.__getitem__), outputs, inside, place)

    def _cut(
        self, inputs: list[fx.Node], outputs: list[fx.Node], inside: Collection[fx.Node], place: int
    ) -> Region:
        captured = self._captured
        state = {
            inputs.index(buffer): len(outputs) - 1 - outputs[::-1].index(update)
            for buffer, update in zip(captured.state_inputs, captured.state_updates)
            if buffer in inputs and update in outputs
            if all(user in inside for user in buffer.users)
            if all(user in inside or user.op == "output" for user in update.users)
            if outputs.count(update) == captured.results.count(update)
        }
        taken = {node.name for node in inputs}
        names = [f"output_{index}" for index in range(len(outputs))]
        names = [name if name not in taken else f"result_{name}" for name in names]
        graph = self.claims.graph(inputs, outputs, names, place)
        return Region(inputs, outputs, graph, state, place)


def _is_operator(node: fx.Node) -> bool:
    """Whether a node works on tensors, rather than picking a result or computing with sizes."""
    traced = [v.meta.get("val") for v in (node, *node.all_input_nodes)]
    return (
        node.target is not operator.getitem
        and node.target is not aten.sym_size.int
        and any(isinstance(value, torch.Tensor | tuple | list) for value in traced)
    )
