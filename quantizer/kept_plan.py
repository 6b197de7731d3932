"""Carries a plan over to the same model with other weights, as after training."""

from collections.abc import Hashable

from quantizer.calibration.statistics import Statistics, Summary
from quantizer.grids import Grid
from quantizer.quantizer import Quantized
from quantizer.sharing import identities, roles_of
from tosa_ref import Graph, Node


class KeptPlan:
    """What decides a plan's grids, by what each tensor is in the PyTorch model.

    Most grids follow from ranges alone. That of a convolution's input also depends on the weights,
    so it is kept as it is.
    """

    def __init__(self) -> None:
        self._summaries: dict[Hashable, Summary] = {}
        self._layer_inputs: dict[Hashable, Grid] = {}

    def add(self, quantized: Quantized, statistics: Statistics) -> None:
        for node, keys in _keys(quantized.source, statistics).items():
            for key in keys:
                self._summaries.setdefault(key, statistics.summaries[node])
        known = identities(quantized.source)
        for conv, grid in quantized.input_grids.items():
            self._layer_inputs.update(dict.fromkeys(known[conv], grid))

    def restore_ranges(self, graph: Graph, statistics: Statistics) -> None:
        """Put the kept summaries in place of new ones. A tensor that is new keeps its own."""
        for node, keys in _keys(graph, statistics).items():
            kept = (self._summaries[key] for key in keys if key in self._summaries)
            own = statistics.summaries[node]
            statistics.summaries[node] = next(filter(own.records_like, kept), own)

    def layer_inputs(self, graph: Graph) -> dict[Node, Grid]:
        return {
            node: self._layer_inputs[name]
            for node, names in identities(graph).items()
            for name in names
            if name in self._layer_inputs
        }


def _keys(graph: Graph, statistics: Statistics) -> dict[Node, list[Hashable]]:
    known, ports = identities(graph), {node: node.name for node in graph.inputs}
    return {
        node: [
            (role, node.shape[-1] if summary.by_channel else None)
            for role in roles_of(node, graph, known, ports)
        ]
        for node, summary in statistics.summaries.items()
    }
