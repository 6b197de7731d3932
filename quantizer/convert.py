"""From float IR to integer IR."""

from collections.abc import Mapping
from dataclasses import dataclass

import quantizer.forms  # noqa: F401  (registers the integer forms)
from lowering import legalize
from quantizer.calibration.ranges import Ranges
from quantizer.calibration.statistics import Statistics
from quantizer.forms.builder import FORMS, Builder, touches_float
from quantizer.forms.fixed_point import Fixed
from quantizer.grids import Grid
from quantizer.planning.plan import Plan
from quantizer.precision import Precision
from quantizer.rewrites import prepare
from tosa_ref import Graph, Node, Target, originating
from tosa_ref.ir.operators import Op

_DEFAULT = Precision()


@dataclass(frozen=True)
class Quantized:
    """An integer graph, the grid of each port that was float, and how it stands for `source`."""

    graph: Graph
    inputs: tuple[Grid | None, ...]
    outputs: tuple[Grid | None, ...]
    source: Graph
    layers: dict[Node, Fixed]
    """The integer form of each float tensor that is on a grid of its own."""


class Quantizer:
    """Quantizes one float graph. Give `statistics.run` each batch, and then call `finish`.

    `precision` is by the name of the PyTorch node. `state` pairs an input with the output that is
    its next value, by position, so that the two share a grid.
    """

    def __init__(
        self,
        graph: Graph,
        target: Target,
        precision: Mapping[str, Precision] | None = None,
        state: Mapping[int, int] | None = None,
    ) -> None:
        self._target, self._precision = target, precision or {}
        self.graph, self.prepared = prepare(graph, target, self._choice)
        self._state = {
            self.graph.inputs[source]: self.graph.outputs[update]
            for source, update in (state or {}).items()
            if self.graph.inputs[source].dtype.is_float
        }
        self._statistics: Statistics | None = None

    @property
    def statistics(self) -> Statistics:
        self._statistics = self._statistics or Statistics(self.graph)
        return self._statistics

    def _choice(self, node: Node) -> Precision:
        names = (origin.node for origin in node.origins)
        return next((self._precision[name] for name in names if name in self._precision), _DEFAULT)

    def plan(self, rehearsal: bool = False) -> Plan:
        graph, target = self.graph, self._target
        floats = {
            node
            for node in (graph.nodes if target.has_float else ())
            if node.inputs and touches_float(node)
            if self._choice(node).bits == "float"
            or node.op not in FORMS
            or (node.op == Op.CAST and node.dtype.is_int)
        }
        ranges = Ranges(graph, self._statistics, (-1.0, 1.0) if rehearsal else None)
        return Plan(graph, target, ranges, self._choice, floats, self._state)

    def finish(self, rehearsal: bool = False) -> Quantized:
        plan = self.plan(rehearsal)
        builder = Builder(plan, self._statistics.patches if self._statistics else {}, rehearsal)
        self._statistics = None

        inputs = [builder.values[node] for node in self.graph.inputs]
        outputs = [self._output(builder, node) for node in self.graph.outputs]
        layers = {
            node: value
            for node, value in builder.values.items()
            if isinstance(value, Fixed) and not plan.is_interior(node)
        }
        graph = Graph(_nodes(inputs), _nodes(outputs), self.graph.output_names)
        return Quantized(graph, _grids(inputs), _grids(outputs), self.graph, layers)

    def _output(self, builder: Builder, node: Node) -> Fixed | Node:
        if not node.dtype.is_float or node in builder.plan.floats:
            return builder.real(node)
        grid = builder.plan.ports[node]
        with originating(node.origins):
            if grid is None:
                return builder.narrow(node, 16)
            if node in self._state.values():
                return builder.exactly(node, grid)
            return builder.within(node, grid)


def _nodes(values: list[Fixed | Node]) -> tuple[Node, ...]:
    return tuple(value.node if isinstance(value, Fixed) else value for value in values)


def _grids(values: list[Fixed | Node]) -> tuple[Grid | None, ...]:
    return tuple(value.grid if isinstance(value, Fixed) else None for value in values)


def rehearse(graph: Graph, target: Target) -> None:
    """Raise `Unsupported` unless the graph has an integer form that the target takes."""
    if target.has_float:
        legalize(graph, target)
    legalize(Quantizer(graph, target).finish(rehearsal=True).graph, target)
