"""Calibration inside branches and loops. Each subgraph has statistics of its own."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from quantizer.calibration.statistics import Calibrator, Use
from quantizer.composites import KERNELS
from quantizer.precision import CalibrationError
from tosa_ref import Array, Executor, Graph, Node, Op, TosaError
from tosa_ref.ir.operators import CONTROL_FLOW
from tosa_ref.limits import DEFAULT_LIMITS

_KEPT_BATCHES = 8
# This operator stands in for control flow, so that the calibrator itself runs the subgraphs.
_WATCHED = "WATCHED"


class NestedCalibrator(Calibrator):
    """Calibrates a graph that has control flow, with one more calibrator for each subgraph.

    `forced` is shared by all of them. It holds the subgraphs to enter once, whatever the condition.
    """

    def __init__(self, graph: Graph, forced: set[Graph] | None = None) -> None:
        super().__init__(graph)
        self._forced = set() if forced is None else forced
        self._kept: list[list[Array]] = []
        self._inner: dict[Graph, NestedCalibrator] = {}
        self._originals: dict[Node, Node] = {}
        kernels = KERNELS | {_WATCHED: self._run_control_flow}
        self._executor = Executor(graph.mapped(self._watched), kernels)

    def _watched(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        new = replace(node, inputs=inputs)
        if node.op in CONTROL_FLOW:
            new = replace(new, op=_WATCHED, attrs={"original": node})
            for graph in (v for v in node.attrs.values() if isinstance(v, Graph)):
                self._inner[graph] = NestedCalibrator(graph, self._forced)
                self.statistics.subgraphs[graph] = self._inner[graph].statistics
        self._originals[new] = node
        return new

    def _observe(self, node: Node, value: Array) -> None:
        super()._observe(self._originals.get(node, node), value)

    def run(self, inputs: Sequence[Array], use: Use = Use.FITTED) -> list[Array]:
        """A subgraph is fitted to every call that reaches it, since few may do so."""
        if len(self._kept) < _KEPT_BATCHES:
            self._kept.append([array.copy() for array in inputs])
        return super().run(inputs, use)

    def finish(self) -> None:
        """A subgraph that no batch reached needs scales too, and so do the readers of its results.

        So the first batches run again, and are sent through it.
        """
        tried: set[Graph] = set()
        while unreached := self._unreached() - tried:
            tried |= unreached
            for batch in list(self._kept):
                self._forced |= unreached
                # The condition may be there to keep just these operands out.
                with suppress(TosaError, CalibrationError):
                    super().run(batch)
        self._forced.clear()
        super().finish()

    def _unreached(self) -> set[Graph]:
        """The outermost subgraphs that have never run."""
        found: set[Graph] = set()
        for graph, inner in self._inner.items():
            found |= inner._unreached() if inner._kept else {graph}
        return found

    def _is_forced(self, graph: Graph) -> bool:
        forced = graph in self._forced
        self._forced.discard(graph)
        return forced

    def _run_control_flow(self, *operands: Array, original: Node) -> list[Array]:
        if original.op == Op.COND_IF:
            branches = original.attrs["else_graph"], original.attrs["then_graph"]
            branch = next(filter(self._is_forced, branches), branches[bool(operands[0].item())])
            return self._inner[branch].run(operands[1:])
        test, body = original.attrs["cond_graph"], original.attrs["body_graph"]
        carried = list(operands)
        for _ in range(DEFAULT_LIMITS.iterations):
            if not (self._inner[test].run(carried)[0].item() or self._is_forced(body)):
                return carried
            carried = self._inner[body].run(carried)
        raise CalibrationError(f"keeps a loop going for {DEFAULT_LIMITS.iterations:,} rounds")
