"""The recipe: all that decides a model's integers, beside its weights and its calibration data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from torch.fx.immutable_collections import immutable_dict

from quantizer.calibration.patches import window_key
from quantizer.calibration.statistics import Statistics
from quantizer.calibration.summary import Summary
from quantizer.grids import Grid
from quantizer.identities import Identity, Role, identities, roles_of
from quantizer.planning.widening import Widened, name_of
from quantizer.precision import Precision, precision_of
from tosa_ref import Graph, Node
from tosa_ref.ir.operators import CONVOLUTIONS


class RangeKey(NamedTuple):
    role: Role
    channels: int | None
    """How many channels have a range of their own, if they do."""


@dataclass(frozen=True, eq=False)
class Recipe:
    """It speaks of PyTorch's names only, so it holds for any shape and any weights of one model.

    Whatever it leaves open follows from calibration.
    """

    widths: Mapping[str, Precision] = field(default_factory=dict)
    """The user's choice of precision, for each node that has one."""
    widened: Widened = frozenset()
    """What gets more bits than its default, where the user made no choice."""
    weight_bits: Mapping[str, int] = field(default_factory=dict)
    """The layers whose weights get fewer than 8 bits to fit a budget, and how many."""
    ranges: Mapping[RangeKey, Summary] = field(default_factory=dict)
    """What tensors are taken to hold, in place of what calibration saw."""
    layer_inputs: Mapping[Identity, Grid] = field(default_factory=dict)
    """The grid on which a convolution reads its input. Its integer weights depend on that."""
    state: Mapping[str, Grid] = field(default_factory=dict)
    """The grid of each buffer that the model's shapes share."""
    rounded_to_nearest: frozenset[str] = frozenset()
    """The layers whose weights are not fitted to the calibration data."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Mapping) and not isinstance(value, immutable_dict):
                object.__setattr__(self, name, immutable_dict(value))

    def widening(self, choices: Widened) -> Self:
        return replace(self, widened=self.widened | choices)

    def precision_of(self, node: Node) -> Precision:
        chosen = precision_of(node, self.widths)
        bits = self.weight_bits.get(name_of(node)) if node.op in CONVOLUTIONS else None
        return replace(chosen, weight_bits=bits) if bits else chosen

    def keeping_layer_inputs(self, graph: Graph, grids: Mapping[Node, Grid]) -> Self:
        """The recipe with the input grids of a graph's convolutions, where it had none for them."""
        known = identities(graph)
        new = {name: grid for conv, grid in grids.items() for name in known[conv]}
        return replace(self, layer_inputs={**new, **self.layer_inputs})

    def keeping_ranges(self, graph: Graph, statistics: Statistics) -> Self:
        """The recipe with the ranges of a graph's tensors, where it had none for them."""
        ranges = dict(self.ranges)
        for node, keys in _range_keys(graph, statistics).items():
            for key in keys:
                ranges.setdefault(key, statistics.summaries[node])
        return replace(self, ranges=ranges)

    def layer_inputs_in(self, graph: Graph) -> dict[Node, Grid]:
        found: dict[Node, Grid] = {}
        for node, names in identities(graph).items() if self.layer_inputs else ():
            if grid := next(filter(None, map(self.layer_inputs.get, names)), None):
                found[node] = grid
        return found

    def statistics_for(self, graph: Graph, calibrated: Statistics) -> Statistics:
        """A graph's statistics, with the recipe's ranges in place of the calibrated ones."""
        summaries = dict(calibrated.summaries)
        for node, keys in _range_keys(graph, calibrated).items() if self.ranges else ():
            kept, own = filter(None, map(self.ranges.get, keys)), summaries[node]
            summaries[node] = next(filter(own.records_like, kept), own)
        patches = dict(calibrated.patches)
        for node in graph.nodes if self.rounded_to_nearest else ():
            if any(origin.node in self.rounded_to_nearest for origin in node.origins):
                patches.pop(window_key(node, graph), None)
        return replace(calibrated, summaries=summaries, patches=patches)


def _range_keys(graph: Graph, statistics: Statistics) -> dict[Node, list[RangeKey]]:
    known, ports = identities(graph), {node: node.name for node in graph.inputs}
    return {
        node: [
            RangeKey(role, node.shape[-1] if summary.by_channel else None)
            for role in roles_of(node, graph, known, ports)
        ]
        for node, summary in statistics.summaries.items()
    }
