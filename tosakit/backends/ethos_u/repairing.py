"""Builds a delegate, checks its commands, and mends a graph that Vela gets wrong.

A search finds the first operator at which the commands go wrong, and barriers then keep Vela from
fusing it with its neighbours. Every later operator of the same form gets the same barriers, since a
model repeats its blocks. If barriers fail, Vela's scheduling features are switched off. If that
fails too, the operator is refused, and the compiler leaves it on the host.
"""

import logging
import warnings
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise

import tosa_ref
from lowering.build import behind, rebuilt
from tosa_ref import DType, Graph, Node, Op, originating, placeholder
from tosa_ref.ir.operators import CONSTANTS
from tosakit.backends.backend import Refusal
from tosakit.backends.ethos_u import checking, strips
from tosakit.backends.ethos_u.backend import EthosU
from tosakit.backends.ethos_u.barriers import copied, idle
from tosakit.backends.ethos_u.build import NpuBuild
from tosakit.backends.ethos_u.checking import Arrays, CannotCheck, Trial
from tosakit.backends.ethos_u.schedules import Schedule, Search, schedule, worth_trying
from tosakit.backends.ethos_u.vela import NpuWarning, VelaError, VelaFailure
from tosakit.backends.ethos_u.workarounds import avoid_faults
from tosakit.runtime.delegate import Delegate

_log = logging.getLogger(__name__)
_VERSION = "1.0"
_MAX_REPAIRS = 32
# The shares of all cycles that strips may spend on repeated work. They are tried in
# turn, as only Vela can tell what the strips cost in all. The last is for when SRAM comes first.
_OVERLAP_SHARES, _OVERLAP_SHARE_TO_FIT = (0.012, 0.007, 0.003), 0.08
# An operator's form takes in this many levels of operators, counting itself. Vela's faults come
# from fusing neighbours, so what lies further back matters little.
_FORM_DEPTH = 2
_CAUTIOUS = tuple(f"--disable-{name}" for name in ("chaining", "cascading", "ifm-reuse", "fwd"))


@dataclass(frozen=True, repr=False)
class SampledDelegate(Delegate):
    """Carries the arguments of `build_and_check` through a subclass's `build`."""

    samples: Sequence[Arrays] = ()
    state: Mapping[str, str] = field(default_factory=dict)


def checked_build(npu: EthosU, delegate: Delegate) -> NpuBuild:
    """The commands for the file, or for a safer form of it. Raises `Refusal` if all fail."""
    if not isinstance(delegate, SampledDelegate):
        delegate = SampledDelegate(**vars(delegate))
    samples, state = delegate.samples, delegate.state
    ports, builder = delegate.ports_json(), _Builder(npu, delegate.tosa)
    try:
        builder.make_right(checking.trials(builder.model, ports["inputs"], samples))
        doubts = []
    except CannotCheck as reason:
        doubts = [f"the NPU's commands are not verified, because {reason}"]
    chosen = builder.chosen or builder.search().choose(builder.tosa)
    if chosen.tosa == builder.tosa:
        build = NpuBuild.of(chosen, builder.model.graph, ports, state)
    else:
        build = NpuBuild.of(chosen, checking.load(chosen.tosa).graph, ports, state)
        build = replace(build, uncut_tosa=builder.tosa)
    build = replace(build, verified=not doubts, warnings=(*doubts, *build.warnings))
    for message in build.warnings:
        warnings.warn(f"{npu}: {message}", NpuWarning, stacklevel=2)
    return build


class _Builder:
    def __init__(self, npu: EthosU, tosa: bytes) -> None:
        self._npu, self._board = npu, npu.board
        self._arguments: Sequence[str] = [f"--accelerator-config={npu.accelerator}"]
        self._trials: Sequence[Trial] = ()
        self.tosa, self.model = tosa, checking.load(tosa)
        self.chosen: Schedule | None = None
        """The latest commands for `tosa`, perhaps in strips, if Vela gave any."""

    def search(self, *options: str) -> Search:
        arguments, npu = [*self._arguments, *options], self._npu
        return Search(self._board, arguments, npu, npu.smallest)

    def make_right(self, trials: Sequence[Trial]) -> None:
        self._trials = trials
        repairs = 0
        while fault := self._build():
            graph = replace(self.model.graph, effects=())
            steps = _steps(graph)
            first = self._first_wrong(graph, steps)
            culprits = steps[first] if steps else []
            safer = self._mended(graph, steps, first) if steps and repairs < _MAX_REPAIRS else None
            _log.info("%s at %s: %s", "mended" if safer else "not mended", _forms(culprits), fault)
            if safer:
                self.tosa, repairs = tosa_ref.write(safer, _VERSION), repairs + 1
                self.model = checking.load(self.tosa)
                continue
            with suppress(VelaError):
                if not self._build(*_CAUTIOUS):
                    return
            origins = [origin for node in reversed(culprits) for origin in node.origins]
            raise Refusal(f"{fault}, from its {culprits[0].op} on" if culprits else fault, origins)

    def _build(self, *options: str) -> str | None:
        """Build the whole file, and return what is wrong with the result."""
        self.chosen, search = None, self.search(*options)
        try:
            self.chosen = search.choose(self.tosa)
        except VelaFailure as failure:
            # If Vela cannot build anything for this board, then no operator is to blame.
            x = placeholder("x", DType.INT8, (1,))
            trivial = tosa_ref.write(Graph((x,), (idle(x),)), _VERSION)
            schedule(trivial, self._board, self._arguments)
            return str(failure)
        if in_strips := self._in_strips(search, self.chosen):
            self.chosen = in_strips
            return None
        return checking.fault(self.chosen.stream, self.model.graph, self._trials)

    def _in_strips(self, search: Search, uncut: Schedule) -> Schedule | None:
        """A better schedule with the peak cut into strips, if there is one and it is right."""
        if not self._board.arena_in_sram or not search.may_shrink(uncut):
            return None
        fits = self._npu.sram_bytes is None or uncut.sram_bytes <= self._npu.sram_bytes
        shares = _OVERLAP_SHARES if fits and not self._npu.smallest else [_OVERLAP_SHARE_TO_FIT]
        graph = replace(self.model.graph, effects=())
        with suppress(VelaFailure, CannotCheck):
            figures = search.smallest().output
            for share in shares:
                costs = strips.Costs.of(self.model.graph, figures, share)
                sections, peak = strips.plan(graph, costs)
                if not sections or not worth_trying(peak, uncut.working_bytes):
                    break
                cut = avoid_faults(strips.cut(graph, sections), self._npu.accelerator)
                if (chosen := search.choose(tosa_ref.write(cut, _VERSION))).tosa == self.tosa:
                    continue
                if not (fault := checking.fault(chosen.stream, graph, self._trials)):
                    return chosen
                _log.info("not cut into strips: %s", fault)
                break
        return None

    def _is_wrong(self, part: Graph) -> bool:
        """Whether Vela gets part of the graph wrong, with the options that it had for the whole."""
        tosa = tosa_ref.write(part, _VERSION)
        model, trials = checking.load(tosa), []
        for trial in self._trials:
            inputs = {name: trial.inputs[name] for name in model.inputs}
            trials.append(Trial(inputs, model.run(inputs)))
        try:
            built = schedule(
                tosa, self._board, self.chosen.arguments if self.chosen else self._arguments
            )
            return checking.fault(built.stream, model.graph, trials) is not None
        except (VelaFailure, CannotCheck):
            return True

    def _first_wrong(self, graph: Graph, steps: list[list[Node]]) -> int:
        """The step with which a prefix of the graph that was right becomes wrong."""
        # The whole graph is known to be wrong.
        lengths = range(1, len(steps))
        return bisect_left(lengths, True, key=lambda n: self._is_wrong(_prefix(graph, steps[:n])))

    def _mended(self, graph: Graph, steps: list[list[Node]], first: int) -> Graph | None:
        """The graph with the cheapest barriers that make it right as far as that step."""
        prefix, form = _prefix(graph, steps[: first + 1]), _forms(steps[first])
        places = [step for step in steps[first:] if _forms(step) == form]
        for safer in _safer_forms(places):
            if not self._is_wrong(prefix.mapped(safer)):
                return graph.mapped(safer)
        return None


def _steps(graph: Graph) -> list[list[Node]]:
    """The operators in order, in the shortest runs after which a prefix of the graph may end."""
    operators = [node for node in graph.nodes if node.inputs]
    # An int48 cannot be an output, so no prefix ends between it and its RESCALE.
    opened = [
        (node.dtype is DType.INT48) * len(graph.users[node])
        - sum(x.dtype is DType.INT48 and x.op not in CONSTANTS for x in node.inputs)
        for node in operators
    ]
    ends = [end for end, count in enumerate(accumulate(opened), 1) if not count]
    return [operators[start:end] for start, end in pairwise([0, *ends])]


def _forms(nodes: Sequence[Node], depth: int = _FORM_DEPTH) -> str:
    """The operators with a few of those before them, as in `PAD int8[4](TABLE int8[4](...))`.

    The number is the rank. Sizes are left out, and so are RESHAPEs, which Vela removes.
    """
    sources = (behind(node, (Op.RESHAPE,)) if depth < _FORM_DEPTH else node for node in nodes)
    return ", ".join(
        f"{x.op} {x.dtype}[{x.rank}]({_forms(x.inputs, depth - 1) if depth > 1 else '...'})"
        for x in sources
        if x.op != Op.CONST
    )


def _prefix(graph: Graph, steps: list[list[Node]]) -> Graph:
    """These operators alone. Whatever the rest of the graph needs from them is an output."""
    operators = [node for step in steps for node in step]
    inside = set(operators)
    outputs = tuple(
        node
        for node in operators
        if node in graph.outputs or not inside.issuperset(graph.users[node])
    )
    return Graph(Graph(graph.inputs, outputs).read_inputs, outputs)


def _safer_forms(places: list[list[Node]]) -> Iterator[Callable[[Node, tuple[Node, ...]], Node]]:
    """Transforms with ever more barriers: before each place, after it, and further back."""
    culprits = {node for place in places for node in place}
    producers = {x for node in culprits for x in node.inputs}
    for barrier in (idle, copied):
        yield partial(_with_barriers, barrier, culprits, ())
        yield partial(_with_barriers, barrier, culprits, {place[-1] for place in places})
        yield partial(_with_barriers, barrier, culprits | producers, ())


def _with_barriers(
    barrier: Callable[[Node], Node],
    before: Collection[Node],
    after: Collection[Node],
    node: Node,
    inputs: tuple[Node, ...],
) -> Node:
    with originating(node.origins):
        if node in before:
            inputs = tuple(
                x if x.op == Op.CONST or x.dtype is DType.INT48 else barrier(x) for x in inputs
            )
        result = rebuilt(node, inputs)
        return barrier(result) if node in after else result
