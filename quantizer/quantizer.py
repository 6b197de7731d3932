"""From float IR to integer IR, in three steps: calibrate once, then plan and build at will."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from lowering.bounds import Interval
from lowering.build import in_subgraphs
from quantizer.calibration.ranges import Ranges
from quantizer.calibration.statistics import Calibrator, Statistics
from quantizer.calibration.subgraphs import NestedCalibrator
from quantizer.forms import (  # noqa: F401
    arithmetic,
    movement,
    normalization,
    ordering,
    slopes,
    wide_range,
)
from quantizer.forms.builder import FORMS, Builder, touches_float
from quantizer.forms.fixed_point import Fixed
from quantizer.grids import Grid, Scale, SharedGrids
from quantizer.planning.plan import Plan
from quantizer.policy import Policy
from quantizer.precision import Precision, precision_of
from quantizer.recipe import Recipe
from quantizer.rewrites import quantizable
from quantizer.weights.reuse import RoundedWeights
from quantizer.weights.rounding import IntegerWeights
from tosa_ref import Graph, Node, Op, originating

# The range that a rehearsal gives every tensor. Any would do, since only the operators matter.
_REHEARSAL_RANGE = (-1.0, 1.0)


@dataclass(frozen=True)
class Quantized:
    """An integer graph, the grid of each port that was float, and how it stands for `source`."""

    graph: Graph
    inputs: tuple[Grid | None, ...]
    outputs: tuple[Grid | None, ...]
    plan: Plan
    tensors: dict[Node, Fixed]
    """The integer form of each float tensor of `source`."""
    layers: dict[Node, Fixed]
    """Those of `tensors` that are more than a step on the way to another."""
    weights: dict[Node, tuple[IntegerWeights, Scale]]
    """Each convolution's integer weights, and the scale of the input that they are for."""
    input_grids: dict[Node, Grid]
    """The grid on which each convolution reads its input."""
    limits: tuple[Interval | None, ...]
    """For each integer input that floats are made from, the values for which they are right."""

    @property
    def source(self) -> Graph:
        return self.plan.graph


class Quantizer:
    """Quantizes one float graph.

    `precision` is the user's choice, by the name of the PyTorch node. `state` pairs an input with
    the output that is its next value, by position, so that the two share a grid. `buffers` has
    an entry for each input and then each output: the name of the buffer that it holds, if any.
    """

    def __init__(
        self,
        graph: Graph,
        policy: Policy,
        precision: Mapping[str, Precision] = {},
        state: Mapping[int, int] = {},
        buffers: Sequence[str | None] = (),
    ) -> None:
        self.policy, self._precision = policy, precision
        self._inner: dict[Graph, Quantizer] = {}
        graph = quantizable(graph, policy, lambda node: precision_of(node, precision))
        self.graph = in_subgraphs(graph, partial(self._adopt, _loop_bodies(graph)))
        """The float graph whose nodes the statistics and plans speak of."""
        ports = zip((*self.graph.inputs, *self.graph.outputs), buffers)
        self.buffers = {node: name for node, name in ports if name}
        """The inputs and outputs that hold the model's state, with the names of their buffers."""
        self._state = {
            self.graph.inputs[source]: self.graph.outputs[update]
            for source, update in state.items()
            if self.graph.inputs[source].dtype.is_float
        }

    def _adopt(self, loop_bodies: set[Graph], graph: Graph) -> Graph:
        """Give a subgraph a quantizer of its own. What a loop carries is state to its body."""
        ends = enumerate(zip(graph.inputs, graph.outputs)) if graph in loop_bodies else ()
        carried = {index: index for index, (before, after) in ends if before is not after}
        inner = Quantizer(graph, self.policy, self._precision, carried)
        self._inner[inner.graph] = inner
        return inner.graph

    def calibrator(self) -> Calibrator:
        return (NestedCalibrator if self._inner else Calibrator)(self.graph)

    def plan(
        self, statistics: Statistics, recipe: Recipe, arriving: Mapping[int, Grid] = {}
    ) -> Plan:
        """Choose every grid that the recipe leaves open.

        `arriving` has the grids of inputs that another delegate has already rounded, by position.
        """
        statistics = recipe.statistics_for(self.graph, statistics)
        return self._plan(statistics, recipe, rehearsal=False, arriving=arriving)

    def rehearse(self) -> Graph:
        """An integer graph with made-up scales and weights, to learn whether a target takes it."""
        return build(self._plan(Statistics(), Recipe(self._precision), rehearsal=True), True).graph

    def _plan(
        self,
        statistics: Statistics,
        recipe: Recipe,
        rehearsal: bool,
        arriving: Mapping[int, Grid] = {},
    ) -> Plan:
        graph, widened = self.graph, recipe.widened
        precision = {node: recipe.precision_of(node) for node in graph.nodes}
        floats = {
            node
            for node in (graph.nodes if self.policy.target.has_float else ())
            if node.inputs and touches_float(node)
            if precision[node].bits == "float"
            or node.op not in FORMS
            or (node.op == Op.CAST and node.dtype.is_int)
        }
        ranges = Ranges(graph, statistics, _REHEARSAL_RANGE if rehearsal else None)
        state = {n: recipe.state[name] for n, name in self.buffers.items() if name in recipe.state}
        given = {graph.inputs[position]: grid for position, grid in arriving.items()}
        # A mask is given a grid that cuts off its huge values.
        given = {node: grid for node, grid in given.items() if node not in ranges.mask_magnitudes}
        shared = SharedGrids(given | state, recipe.layer_inputs_in(graph))
        plan = Plan(graph, self.policy, ranges, precision, floats, self._state, shared, widened)
        for subgraph, inner in self._inner.items():
            own = statistics.subgraphs.get(subgraph, Statistics())
            plan.subgraphs[subgraph] = inner._plan(own, Recipe(recipe.widths, widened), rehearsal)
        return plan


def _loop_bodies(graph: Graph) -> set[Graph]:
    return {node.attrs["body_graph"] for node in graph.nodes if node.op == Op.WHILE_LOOP}


def build(plan: Plan, rehearsal: bool = False, rounded: RoundedWeights | None = None) -> Quantized:
    """The integer graph of a plan. The plan and its statistics are left as they were.

    Builds from the same calibration may share `rounded`, so that they round fewer weights again.
    """
    builder, source = Builder(plan, rehearsal, rounded), plan.graph
    inputs = [builder.values[node] for node in source.inputs]
    outputs = [_output(builder, node) for node in source.outputs]
    tensors = {node: value for node, value in builder.values.items() if isinstance(value, Fixed)}
    layers = {node: value for node, value in tensors.items() if not plan.is_interior(node)}
    graph = Graph(_nodes(inputs), _nodes(outputs), source.output_names)
    limits = tuple(map(plan.ranges.integers.limits.get, source.inputs))
    return Quantized(
        graph,
        _grids(inputs),
        _grids(outputs),
        plan,
        tensors,
        layers,
        builder.weights,
        builder.input_grids,
        limits,
    )


def _output(builder: Builder, node: Node) -> Fixed | Node:
    if not node.dtype.is_float or node in builder.float_nodes:
        return builder.unquantized(node)
    grid = builder.plan.output_grids[node]
    with originating(node.origins):
        if grid is None:
            return builder.on_own_grid(node, 16)
        if node in builder.plan.state.values() or node in builder.plan.shared.state:
            return builder.on_exact_grid(node, grid)
        return builder.no_wider_than(node, grid)


def _nodes(values: list[Fixed | Node]) -> tuple[Node, ...]:
    return tuple(value.node if isinstance(value, Fixed) else value for value in values)


def _grids(values: list[Fixed | Node]) -> tuple[Grid | None, ...]:
    return tuple(value.grid if isinstance(value, Fixed) else None for value in values)
