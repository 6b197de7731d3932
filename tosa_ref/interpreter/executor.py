"""Runs a graph from a plan that is made once."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tosa_ref.errors import TosaError, UnpredictableError
from tosa_ref.forking import delays_forks
from tosa_ref.interpreter import cost
from tosa_ref.interpreter.binding import bind
from tosa_ref.interpreter.kernels import Kernel
from tosa_ref.interpreter.kernels.checks import NodeError
from tosa_ref.interpreter.segments import constant_values, is_native, new_segment, segmented
from tosa_ref.ir.dtypes import Array
from tosa_ref.ir.nodes import Graph, Node, Variable
from tosa_ref.ir.operators import Op
from tosa_ref.ir.text import all_graphs, describe
from tosa_ref.limits import DEFAULT_LIMITS, Limits

Observer = Callable[[Node, Array], None]
Clock = Callable[[Node, float], None]
CustomKernels = Mapping[str | tuple[str, str], Kernel]


class _Step(NamedTuple):
    """A `compiled` step runs a segment, and has a result for each of that segment's outputs."""

    node: Node
    kernel: Kernel
    operands: tuple[int, ...]
    results: tuple[int, ...]
    freed: list[int]
    stateful: bool = False
    compiled: bool = False


class _Plan(NamedTuple):
    """`slots` holds the constants, and has the inputs' places first."""

    slots: list[Any]
    steps: list[_Step]
    outputs: list[int]


@dataclass
class _Run:
    observe: Observer | None
    clock: Clock | None
    work_left: float
    threads: int
    iterations: int = 0


def _only_step(plan: _Plan | None, inputs: int) -> _Step | None:
    """A plan's step, if it is one segment and so needs no bookkeeping.

    Its kernel then takes all the graph's inputs, and gives its outputs, in the graph's order.
    """
    if not plan or len(plan.steps) != 1 or not (step := plan.steps[0]).compiled:
        return None
    if sorted(plan.outputs) != sorted(step.results):
        return None
    if step.operands == tuple(range(inputs)) and step.results == tuple(plan.outputs):
        return step
    order = [step.results.index(slot) for slot in plan.outputs]

    def reordered(arrays: Sequence[Array], threads: int) -> list[Array]:
        computed = step.kernel([arrays[slot] for slot in step.operands], threads)
        return [computed[index] for index in order]

    return step._replace(kernel=reordered)


def _blamed(error: TosaError | MemoryError, node: Node) -> TosaError:
    """The error again, with the name of its operator in front."""
    if isinstance(error, MemoryError):
        return TosaError(f"{describe(node)}: out of memory")
    if isinstance(error, NodeError):
        return UnpredictableError(f"{describe(error.node or node)}: {error}")
    return type(error)(f"{describe(node)}: {error}")


def _default_threads() -> int:
    """The first number in OMP_NUM_THREADS, or else every core that this process may use."""
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if setting.isdecimal() and int(setting):
        return int(setting)
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@delays_forks
def evaluate(node: Node, *arrays: Array) -> Array:
    """The value of one node, given those of its operands."""
    try:
        with np.errstate(all="ignore"):
            value: Array = bind(node)(*arrays)
    except TosaError as error:
        raise _blamed(error, node) from None
    return value if node.results is not None else np.asarray(value)


class Executor:
    """Runs any graph, verified or not. Results may be views of inputs and constants.

    `kernels` adds or replaces kernels by operator name, and `custom` gives those of CUSTOM by
    `operator_name` or `(domain_name, operator_name)`. `variables` holds the state between runs.
    `work` is the most steps that a run may take, and `threads` the most threads that it uses.
    """

    def __init__(
        self,
        graph: Graph,
        kernels: Mapping[str, Kernel] = {},
        *,
        version: str = "1.0",
        limits: Limits = DEFAULT_LIMITS,
        custom: CustomKernels | None = None,
        work: float = math.inf,
    ) -> None:
        self.graph, self.kernels, self.custom = graph, kernels, custom or {}
        self.version, self.limits, self.work = version, limits, work
        self.threads = _default_threads()
        self.declared: dict[str, Variable] = {
            variable.name: variable
            for inner in all_graphs(graph)
            for node in inner.nodes
            if isinstance(variable := node.attrs.get("variable"), Variable)
        }
        self.variables: dict[str, Array] = {}
        self.reset()
        self._costs: dict[Graph, int] = {}
        self._plans: dict[tuple[Graph, bool], _Plan] = {}
        self._only_step: _Step | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A plan holds addresses in memory, so a copy must make its own."""
        return vars(self) | {"_plans": {}, "_only_step": None}

    def reset(self) -> None:
        """Give each variable its initial value."""
        self.variables.clear()
        for name, variable in self.declared.items():
            if variable.initial is not None:
                self.variables[name] = np.array(variable.initial, variable.type.dtype.numpy)

    @delays_forks
    def run(
        self, inputs: Sequence[Array], observe: Observer | None = None, clock: Clock | None = None
    ) -> list[Array]:
        """`observe` is given every node's value, and `clock` the seconds that each one took."""
        if len(inputs) != len(self.graph.inputs):
            raise TosaError(f"the graph takes {len(self.graph.inputs)} inputs, not {len(inputs)}")
        if (step := self._only_step) and not (observe or clock):
            try:
                outputs: list[Array] = step.kernel(inputs, self.threads)
            except (TosaError, MemoryError) as error:
                raise _blamed(error, step.node) from None
            return outputs
        with np.errstate(all="ignore"):
            outputs = self._execute(
                self.graph, inputs, _Run(observe, clock, self.work, self.threads)
            )
        self._only_step = _only_step(self._plans.get((self.graph, False)), len(inputs))
        return outputs

    @property
    def gives_new_arrays(self) -> bool:
        """Whether an unwatched run is known to give contiguous results that share no memory."""
        return self._only_step is not None

    def _execute(self, graph: Graph, inputs: Sequence[Array], run: _Run) -> list[Array]:
        observe, clock = run.observe, run.clock
        self._spend_work(graph, run)
        key = (graph, bool(observe or clock))
        plan = self._plans.get(key) or self._plans.setdefault(key, self._plan(*key))
        values = plan.slots.copy()
        values[: len(inputs)] = inputs
        if observe:
            for node, value in zip(graph.inputs, inputs):
                observe(node, value)
        for node, kernel, operands, results, freed, stateful, compiled in plan.steps:
            started = time.perf_counter() if clock else 0
            try:
                arrays = [values[slot] for slot in operands]
                if compiled:
                    computed = kernel(arrays, run.threads)
                else:
                    value = kernel(self, run, node, *arrays) if stateful else kernel(*arrays)
                    computed = [np.asarray(value) if node.results is None else value]
            except (TosaError, MemoryError) as error:
                raise _blamed(error, node) from None
            if clock:
                clock(node, time.perf_counter() - started)
            if observe and node.results is None:
                observe(node, computed[0])
            for slot, value in zip(results, computed):
                values[slot] = value
            del arrays, computed
            for slot in freed:
                values[slot] = None
        return [values[slot] for slot in plan.outputs]

    def _plan(self, graph: Graph, watched: bool) -> _Plan:
        places = {node: place for place, node in enumerate(graph.nodes)}
        constants = constant_values(graph)
        slots: list[Any] = [constants.get(node) for node in graph.nodes]
        nodes = [n for n in graph.nodes[len(graph.inputs) :] if watched or n not in constants]
        kept = set(graph.outputs)

        def step(members: list[Node]) -> _Step:
            node = members[0]
            if len(members) == 1 and (node.op in self.kernels or not is_native(node)):
                kernel = _STATEFUL.get(node.op) or bind(node, self.kernels, self.version)
                operands = tuple([places[operand] for operand in node.operands])
                return _Step(node, kernel, operands, (places[node],), [], node.op in _STATEFUL)
            inside = set(members)
            outputs = [
                y for y in members if watched or y in kept or not inside.issuperset(graph.users[y])
            ]
            segment = new_segment(members, outputs, constants, self.version)
            operands, results = (tuple([places[x] for x in xs]) for xs in (segment.inputs, outputs))
            return _Step(node, segment.run, operands, results, [], compiled=True)

        steps, last_use = [], {}
        groups = (
            [[n] for n in nodes] if watched else segmented(nodes, graph, self.kernels, _STATEFUL)
        )
        for members in groups:
            try:
                steps.append(step(members))
            except (TosaError, MemoryError) as error:
                raise _blamed(error, members[0]) from None
            last_use.update(dict.fromkeys((*steps[-1].operands, *steps[-1].results), steps[-1]))
        outputs = [places[node] for node in graph.outputs]
        for slot in last_use.keys() - outputs:
            last_use[slot].freed.append(slot)
        return _Plan(slots, steps, outputs)

    def _spend_work(self, graph: Graph, run: _Run) -> None:
        if graph not in self._costs:
            self._costs[graph] = sum(cost.steps(node) for node in graph.nodes if node.inputs)
        run.work_left -= self._costs[graph]
        if run.work_left < 0:
            raise TosaError(
                f"the run exceeds Limits.work, {self.limits.work}: it asks for far more "
                "arithmetic than the sizes of the file and its inputs account for"
            )

    def _count_iteration(self, run: _Run) -> None:
        run.iterations += 1
        if run.iterations > self.limits.iterations:
            raise TosaError(f"the run exceeds Limits.iterations, {self.limits.iterations}")

    def _cond_if(self, run: _Run, node: Node, condition: Array, *arrays: Array) -> list[Array]:
        self._count_iteration(run)
        return self._execute(
            node.attrs["then_graph" if condition.item() else "else_graph"], arrays, run
        )

    def _while_loop(self, run: _Run, node: Node, *arrays: Array) -> Sequence[Array]:
        state: Sequence[Array] = arrays
        self._count_iteration(run)
        while self._execute(node.attrs["cond_graph"], state, run)[0].item():
            self._count_iteration(run)
            state = self._execute(node.attrs["body_graph"], state, run)
        return state

    def _read(self, run: _Run, node: Node) -> Array:
        name = node.attrs["variable"].name
        if name not in self.variables:
            raise UnpredictableError(f"variable {name!r} is read before it has a value")
        # A copy, so that no result is a view of an array that the caller put there.
        value = np.array(self.variables[name], node.dtype.numpy)
        if value.shape != node.shape:
            raise TosaError(f"variable {name!r} must be {node.type}, but has shape {value.shape}")
        return value

    def _write(self, run: _Run, node: Node, *written: Array) -> None:
        for value in written:
            self.variables[node.attrs["variable"].name] = value.copy()

    def _custom(self, run: _Run, node: Node, *arrays: Array) -> list[Array]:
        domain, name = node.attrs["domain_name"], node.attrs["operator_name"]
        kernel = self.custom.get((domain, name)) or self.custom.get(name)
        if kernel is None:
            raise TosaError(f"no kernel is registered for {name!r} of domain {domain!r}")
        given = kernel(*arrays, implementation_attrs=node.attrs["implementation_attrs"])
        values = [
            np.array(value) for value in (given if isinstance(given, list | tuple) else [given])
        ]
        expected = [(dtype.numpy, shape) for dtype, shape in node.results or ()]
        if [(value.dtype, value.shape) for value in values] != expected:
            found = ", ".join(f"{value.dtype}{list(value.shape)}" for value in values)
            wanted = ", ".join(map(str, node.results or ()))
            raise TosaError(f"the kernel for {name!r} gave ({found}), but must give ({wanted})")
        return values


_STATEFUL: dict[str, Kernel] = {
    Op.COND_IF: Executor._cond_if,
    Op.WHILE_LOOP: Executor._while_loop,
    Op.VARIABLE: Executor._write,
    Op.VARIABLE_READ: Executor._read,
    Op.VARIABLE_WRITE: Executor._write,
    Op.CUSTOM: Executor._custom,
}
