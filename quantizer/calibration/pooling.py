"""Makes one calibration serve the graphs of a model at several shapes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from lowering.bounds import Interval, hull
from quantizer.calibration.patches import PatchStatistics, window_key
from quantizer.calibration.ranges import Ranges
from quantizer.calibration.statistics import Statistics
from quantizer.calibration.summary import Summary
from quantizer.grids import Grid, state_bits
from quantizer.identities import Identity, Role, identities, roles_of
from quantizer.pins import keeps_grid
from tosa_ref import Graph, Node, Target
from tosa_ref.ir.operators import JOINING, Op


class Pool:
    """Joins the statistics of several graphs, so that a call of any of them counts for all."""

    def __init__(self) -> None:
        self._summaries: dict[Role, list[tuple[Node, Summary]]] = defaultdict(list)
        self._patches: dict[Identity, PatchStatistics] = {}
        self._members: list[tuple[Graph, Statistics, dict[Node, list[Role]]]] = []

    def join(self, graph: Graph, statistics: Statistics, ports: Mapping[Node, str]) -> None:
        """Put shared records in place of a graph's own, before it has seen any data.

        `ports` names the PyTorch node behind each of the graph's inputs and outputs.
        """
        known = identities(graph)
        roles = {node: roles_of(node, graph, known, ports) for node in statistics.summaries}
        shared: dict[Summary, Summary] = {}
        used: set[Summary] = set()
        for node, own in statistics.summaries.items():
            others = (entry for role in roles[node] for entry in self._summaries[role])
            alike = (summary for other, summary in others if _alike(node, own, other, summary))
            # The steps of a loop have one record, and keep to one.
            summary = shared.setdefault(own, next((x for x in alike if x not in used), own))
            used.add(summary)
            statistics.summaries[node] = summary
        for node, summary in statistics.summaries.items():
            for role in roles[node]:
                self._summaries[role].append((node, summary))
        for node in graph.nodes:
            if (key := window_key(node, graph)) in statistics.patches:
                earlier = (self._patches[name] for name in known[node] if name in self._patches)
                statistics.patches[key] = next(earlier, statistics.patches[key])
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


def _all_roles(roles: Mapping[Node, Iterable[Role]]) -> set[Role]:
    return {role for of_node in roles.values() for role in of_node}


def _alike(node: Node, summary: Summary, other_node: Node, other: Summary) -> bool:
    same_channels = not summary.by_channel or node.shape[-1] == other_node.shape[-1]
    return summary.records_like(other) and same_channels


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
