"""Lets the graphs of one model at several shapes share their statistics, scales and weights.

Each graph is optimized apart, and an axis of length one changes its layouts and folds. So
tensors are matched by what they stand for in the PyTorch model, never by position.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lowering.bounds import Interval, hull
from lowering.composites import Composite
from quantizer.calibration.patches import PatchStatistics, window_key
from quantizer.calibration.ranges import Ranges
from quantizer.calibration.statistics import Statistics, Summary
from quantizer.forms.builder import RoundedWeights
from quantizer.grids import Grid
from quantizer.pins import keeps_grid
from quantizer.planning.plan import state_bits
from quantizer.quantizer import Quantized, Quantizer
from tosa_ref import Graph, Node, Target
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, Op


def identities(graph: Graph) -> dict[Node, list[Hashable]]:
    """For each operator, what it is to each PyTorch node that it came from.

    That is, say, "the second of the two MATMULs of this attention". If a rewrite has changed how
    many there are, their order tells nothing, so the number is part of the identity.
    """
    made: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for origin in node.origins if node.inputs else ():
            made[origin.node, node.op].append(node)
    found: dict[Node, list[Hashable]] = defaultdict(list)
    for kind, nodes in made.items():
        for index, node in enumerate(nodes):
            weight_shape = node.inputs[1].shape if node.op in CONVOLUTIONS else None
            found[node].append((*kind, index, len(nodes), weight_shape))
    return found


class Pool:
    """Joins the statistics of several graphs, so that a call of any of them counts for all."""

    def __init__(self) -> None:
        self._summaries: dict[Hashable, list[tuple[Node, Summary]]] = defaultdict(list)
        self._patches: dict[Hashable, PatchStatistics] = {}
        self._members: list[tuple[Graph, Statistics, dict[Node, list[Hashable]]]] = []

    def join(self, graph: Graph, statistics: Statistics, ports: Mapping[Node, str]) -> None:
        """Put shared records in place of a graph's own, before it has seen any data.

        `ports` names the PyTorch node behind each of the graph's inputs and outputs.
        """
        known = identities(graph)
        roles = {node: roles_of(node, graph, known, ports) for node in statistics.summaries}
        used: set[Summary] = set()
        for node, own in statistics.summaries.items():
            others = (entry for role in roles[node] for entry in self._summaries[role])
            alike = (summary for other, summary in others if _alike(node, own, other, summary))
            summary = next((summary for summary in alike if summary not in used), own)
            used.add(summary)
            statistics.summaries[node] = summary
        for node, summary in statistics.summaries.items():
            for role in roles[node]:
                self._summaries[role].append((node, summary))
        for node in graph.nodes:
            if (key := window_key(node, graph)) in statistics.patches:
                shared = (self._patches[name] for name in known[node] if name in self._patches)
                statistics.patches[key] = next(shared, statistics.patches[key])
                self._patches.update(dict.fromkeys(known[node], statistics.patches[key]))
        self._members.append((graph, statistics, roles))

    def spread(self) -> None:
        """After calibration, pass ranges on between the tensors that could not share a record."""
        for entries in self._summaries.values():
            for _, summary in entries:
                for _, other in entries:
                    summary.cover(other)
        sharers = Counter(role for *_, roles in self._members for role in _all_roles(roles))
        for graph, statistics, roles in self._members:
            ranges = Ranges(graph, statistics, None)
            for node, summary in statistics.summaries.items():
                # A graph may have seen few calls. What it alone moves about is still bounded by
                # its operands, which all the calls have reached.
                alone = all(sharers[role] == 1 for role in roles[node])
                if alone and ((keeps_grid(node) and node.op != Op.CLAMP) or node.op in JOINING):
                    for source in filter(None, map(ranges.summary, node.inputs)):
                        summary.cover(source)


def _all_roles(roles: Mapping[Node, Iterable[Hashable]]) -> set[Hashable]:
    return {role for of_node in roles.values() for role in of_node}


def roles_of(
    node: Node, graph: Graph, known: Mapping[Node, Sequence[Hashable]], ports: Mapping[Node, str]
) -> list[Hashable]:
    """A tensor's identities. Those as a layer's input come first, since they fix its channels."""
    readers = [
        user
        for user in graph.users[node]
        if (user.op in CONVOLUTIONS or user.op == Composite.NORM) and user.inputs[0] is node
    ]
    as_input = [("input of", name) for reader in readers for name in known[reader]]
    as_port = [("port", ports[node])] if node in ports else []
    return [*as_input, *as_port, *known[node]]


def _alike(node: Node, summary: Summary, other_node: Node, other: Summary) -> bool:
    same_channels = not summary.by_channel or node.shape[-1] == other_node.shape[-1]
    return summary.records_like(other) and same_channels


def share_float_weights(graphs: Iterable[Graph]) -> None:
    """Make equal weights one array. Each graph has folded its own copy of them."""
    first: dict[Hashable, Node] = {}
    for graph in graphs:
        for node, names in identities(graph).items():
            if node.op in CONVOLUTIONS and (weight := node.inputs[1]).op == Op.CONST:
                other = next((first[name] for name in names if name in first), weight)
                if other is not weight and _equal_constants(weight, other):
                    weight.attrs = other.attrs
                first |= dict.fromkeys(names, other)


def _equal_constants(a: Node, b: Node) -> bool:
    return (
        a.op == b.op == Op.CONST
        and a.attrs.keys() == b.attrs.keys()
        and all(v is b.attrs[k] or np.array_equal(v, b.attrs[k]) for k, v in a.attrs.items())
    )


def state_grids(
    holders: Iterable[tuple[Graph, Statistics, Mapping[Node, str]]], target: Target
) -> dict[str, Grid]:
    """One grid for each state, from every graph's nodes that hold it before or after a call."""
    bits, spans = state_bits(target), dict[str, Interval]()
    for graph, statistics, names in holders:
        ranges = Ranges(graph, statistics, None)
        for node, name in names.items():
            if node.dtype.is_float and (span := ranges.expected_range(node, bits)):
                spans[name] = hull(span, spans.get(name, span))
    return {name: Grid.spanning(*span, bits) for name, span in spans.items()}


class _Built(NamedTuple):
    conv: Node
    input_grid: Grid
    rounded: RoundedWeights
    """Those of the graph that it is in."""


class Layers:
    """The convolutions that have been built so far, for the same ones in other graphs to follow."""

    def __init__(self) -> None:
        self._built: dict[Hashable, _Built] = {}

    def add(self, quantized: Quantized, rounded: RoundedWeights) -> None:
        known = identities(quantized.source)
        for conv, grid in quantized.input_grids.items():
            for name in known[conv]:
                self._built.setdefault(name, _Built(conv, grid, rounded))

    def lead(self, quantizer: Quantizer, rounded: RoundedWeights) -> None:
        """Have a graph's layers read the same grids, and so take the same integer weights."""
        quantizer.shared.layer_inputs = {}
        for node, names in identities(quantizer.graph).items():
            if built := next((self._built[name] for name in names if name in self._built), None):
                quantizer.shared.layer_inputs[node] = built.input_grid
                same = all(map(_equal_constants, node.inputs[1:], built.conv.inputs[1:]))
                if same and built.conv in built.rounded:
                    rounded[node] = built.rounded[built.conv]
