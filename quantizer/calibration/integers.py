"""The ranges of floats that are made from integers alone, such as positions, steps and lengths.

Calibration sees only some of an integer's values. What is computed from the rest can be worked out,
so these tensors get ranges that hold for every value that their port takes. In turn, a port takes
only values for which the rest of the model is given numbers like those that it was calibrated on.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lowering.bounds import Bounds, Interval, hull, magnitude
from lowering.build import behind
from lowering.composites import Composite
from quantizer.calibration.finite_masks import result_at
from quantizer.calibration.growth import MAX_GROWTH
from quantizer.calibration.summary import Summary
from quantizer.tuning import TUNING
from tosa_ref import Array, DType, Graph, Node, ordered
from tosa_ref.ir.operators import MOVEMENT, Op

_KEEP_INTEGERS = MOVEMENT | {
    *(Op.ADD, Op.SUB, Op.MUL, Op.NEGATE, Op.ABS, Op.MAXIMUM, Op.MINIMUM, Op.CLAMP),
    *(Op.CONCAT, Op.REDUCE_SUM, Op.REDUCE_MAX, Op.REDUCE_MIN),
}
_FOLLOWED = _KEEP_INTEGERS | {Composite.FUNCTION, Composite.MEAN, Op.SELECT, Op.PAD, Op.MATMUL}
# Up to this angle, in radians, PyTorch's own float32 is right to a hundredth.
_MAX_ANGLE = 2.0**17
# A lookup has at most this many entries, and this many for all the elements of its tensor.
_MAX_ENTRIES, _MAX_LOOKUP_WORK = 1 << 12, 1 << 16
# A function has a pole where it is this many times its calibrated magnitude, as 1 / 1e-9 is.
_POLE = 2.0**13
# Past its table, a function must stay within this share of its magnitude from the last entry.
_FLAT = 2.0**-14
_SAMPLED_POINTS = 257
# A range covers up to this many times what calibration saw, of which 16 bits then keep about 30 dB.
_MAX_STRETCH = 2048
# An int8 TABLE is exact for fewer integers than the first figure. Distances must fit in int32.
_LEAST_GRADED, _MOST_GRADED = 256, 2**30 - 2


class _Result(NamedTuple):
    """What a tensor holds, for some ranges of the integer inputs."""

    interval: Interval
    table: range | None = None
    """If it is a function that can be looked up exactly, the integers that its table holds."""
    poles: int = 0
    angle: float = 0
    """If it is an angle, its largest size before whole turns are removed."""


@dataclass
class _Search:
    """Bisects how far one end of an input's range can move."""

    good: int
    bad: int
    first_tries: list[int] = field(default_factory=list)

    def next_try(self) -> int:
        return self.first_tries.pop() if self.first_tries else (self.good + self.bad) // 2


class IntegerRanges:
    """Chooses the limits of the integer inputs, and finds the ranges that follow from them."""

    def __init__(self, graph: Graph, summaries: Mapping[Node, Summary]) -> None:
        self._graph, self._summaries = graph, summaries
        self._derived: list[Node] = []
        self._whole: set[Node] = set()
        """The derived tensors that can hold nothing but integers."""
        self._periodic: set[Node] = set()
        self._from_frames: set[Node] = set()
        if summaries:
            self._find_derived()
        self._cone = ordered(self._derived, ())
        sources = [n for n in self._cone if n.op == Op.INPUT and n.dtype.is_int]
        domain = {node: self._seen(node) for node in sources if node in summaries}
        self._functions: dict[tuple[Node, Interval], _Result] = {}
        self._calibrated: dict[Node, _Result] = {}
        self._calibrated, _ = self._results(domain)
        self._functions.clear()
        self._last_right = dict(self._calibrated)
        wide = [node for node in domain if node.dtype is DType.INT32]
        # A mask can seldom grow, and must not hold back a position that it is used with.
        flags = {node for node in wide if domain[node] == (0, 1)}
        for inputs in ([node for node in wide if node not in flags], flags):
            self._widen(domain, inputs, side=1)
            self._widen(domain, inputs, side=0)
        self._final, _ = self._results(domain)
        self.limits = {node: domain[node] for node in wide if not node.attrs.get("is_inner")}
        """The values that each int32 input of the model may hold, if floats are made from it.

        State and the host's results are not the caller's to choose. Like floats, they saturate.
        """
        self.lookups = {node: result.table for node, result in self._final.items() if result.table}
        """For each function that is looked up exactly, the integers that its table holds."""
        self.graded: dict[Node, tuple[int, int]] = {}
        """For each function of more integers than that, the least and greatest of them."""
        for node in self._derived:
            if node.op == Composite.FUNCTION and node.inputs[0] in self._whole:
                low, high = self._final[node.inputs[0]].interval
                if node not in self.lookups and _LEAST_GRADED <= high - low <= _MOST_GRADED:
                    self.graded[node] = int(low), int(high)
        self.bounds = Bounds(self.limits)
        """The intervals of the graph's integers, for inputs within their limits."""

    def covered(self) -> dict[Node, Interval]:
        """Each derived tensor's interval, unless covering it would round away what was seen."""
        covered, feeding_floats = {}, set()
        for node in reversed(self._derived):
            if any(v not in self._final or v in feeding_floats for v in self._graph.users[node]):
                feeding_floats.add(node)
            if (summary := self._summaries.get(node)) is None:
                continue
            interval = self._final[node].interval
            seen, size = magnitude((summary.low, summary.high)), magnitude(interval)
            is_exact = node in self.lookups or node in self._periodic
            is_count = node in self._whole and size <= _MAX_ENTRIES
            stretch = MAX_GROWTH if node in feeding_floats else _MAX_STRETCH
            if math.isfinite(size) and (is_exact or is_count or not seen or size <= stretch * seen):
                covered[node] = interval
        return covered

    def is_whole(self, node: Node) -> bool:
        """Whether a float tensor is made from integers, and can hold nothing else."""
        return node in self._whole

    def is_from_frame(self, node: Node) -> bool:
        """Whether a tensor is made from a narrow integer input, such as an image's bytes."""
        return node in self._from_frames

    def takes_many_values(self, node: Node) -> bool:
        """Whether a tensor is made from more different integers than 8 bits can tell apart."""
        if node not in self._final or node in self._periodic or node in self._from_frames:
            return False
        intervals = (self._final[v].interval for v in ordered([node], ()) if v in self._whole)
        return any(high - low >= _LEAST_GRADED for low, high in intervals)

    def is_periodic(self, node: Node) -> bool:
        """Whether a tensor is an angle that was made from integers, or is made from such angles."""
        return node in self._periodic

    def _find_derived(self) -> None:
        derived: set[Node] = set()
        for node in self._graph.nodes:
            operands = [v for v in node.inputs if v.dtype.is_float and v.op != Op.CONST]
            starts = node.op in (Op.CAST, Composite.ANGLE) and not node.inputs[0].dtype.is_float
            follows = node.op in _FOLLOWED and operands and derived.issuperset(operands)
            if not node.dtype.is_float or not (starts or follows or _is_frame(node)):
                continue
            derived.add(node)
            self._derived.append(node)
            if node.op == Op.CAST or (self._whole.issuperset(operands) and _keeps_integers(node)):
                self._whole.add(node)
            if _is_frame(node) or not self._from_frames.isdisjoint(operands):
                self._from_frames.add(node)
            sums = node.op in (Op.REDUCE_SUM, Op.MATMUL)
            if node.op == Composite.ANGLE or (
                operands and self._periodic.issuperset(operands) and not sums
            ):
                self._periodic.add(node)

    def _seen(self, node: Node) -> Interval:
        if node.dtype.bits == 8:
            return Bounds()[node]
        seen = self._summaries[node].low, self._summaries[node].high
        # A mask may have been seen only as ones, or only as zeros.
        return (0, 1) if hull(seen, (0, 1)) == (0, 1) else seen

    def _widen(self, domain: dict[Node, Interval], inputs: Collection[Node], side: int) -> None:
        """Move one end of these inputs' ranges outward, for as long as all stays right.

        All are bisected in the same passes over the graph, so time is linear in their number.
        """
        outward, searches = 1 if side else -1, {}
        for node in inputs:
            end, last = int(domain[node][side]), int(Bounds()[node][side])
            if (last - end) * outward > 0:
                searches[node] = _Search(end, last + outward, [end + outward, last])
        while searches := {n: s for n, s in searches.items() if abs(s.bad - s.good) > 1}:
            ends = {node: search.next_try() for node, search in searches.items()}
            tried = {node: hull(domain[node], (end, end)) for node, end in ends.items()}
            _, blamed = self._results(domain | tried, judge=True)
            for node in reversed(self._cone):
                blamed.update(node.inputs if node in blamed else ())
            for node, end in ends.items():
                if node in blamed:
                    searches[node].bad = end
                else:
                    searches[node].good, domain[node] = end, tried[node]

    def _results(
        self, domain: Mapping[Node, Interval], judge: bool = False
    ) -> tuple[dict[Node, _Result], set[Node]]:
        """What each derived tensor holds and, with `judge`, those that go wrong.

        These pass on their last right result, so that only their own inputs get the blame.
        """
        integers, results, wrong = Bounds(domain), dict[Node, _Result](), set()
        for node in self._derived:
            result = self._result(node, integers, results)
            if judge and self._is_right(node, result):
                self._last_right[node] = result
            elif judge:
                wrong.add(node)
                result = self._last_right[node]
            results[node] = result
        return results, wrong

    def _result(self, node: Node, integers: Bounds, known: Mapping[Node, _Result]) -> _Result:
        if node.op == Op.CAST:
            return _Result(integers[node.inputs[0]])
        if node.op == Composite.ANGLE:
            angle = magnitude(integers[node.inputs[0]]) * np.abs(node.attrs["frequencies"]).max()
            return _Result(Bounds()[node], angle=float(angle))
        if _is_frame(node):
            return _Result((node.attrs["low"], node.attrs["high"]))
        if node.op == Composite.FUNCTION:
            key = node, known[node.inputs[0]].interval
            if key not in self._functions:
                self._functions[key] = self._of_function(node, *key[1])
            return self._functions[key]
        return _Result(Bounds({v: known[v].interval for v in node.inputs if v in known})[node])

    def _is_right(self, node: Node, result: _Result) -> bool:
        calibrated = self._calibrated[node]
        if result.poles > calibrated.poles or (calibrated.table and not result.table):
            return False
        if node.op == Composite.ANGLE:
            return result.angle <= max(calibrated.angle, _MAX_ANGLE)
        least, greatest = (end * TUNING.integer_growth for end in hull(calibrated.interval, (0, 0)))
        is_near = least <= result.interval[0] and result.interval[1] <= greatest
        return is_near or self._only_looked_up(node)

    def _only_looked_up(self, node: Node) -> bool:
        """Whether a cast integer's only readers are lookups, which read the integer itself."""
        if behind(node, MOVEMENT).op != Op.CAST or node in self._graph.outputs:
            return False
        return all(
            self._only_looked_up(user)
            if user.op in MOVEMENT
            else user in self._calibrated and self._calibrated[user].table
            for user in self._graph.users[node]
        )

    def _of_function(self, node: Node, low: float, high: float) -> _Result:
        if not math.isfinite(high - low):
            return _Result((-math.inf, math.inf))
        is_whole = node.inputs[0] in self._whole
        table = self._table(node, low, high) if is_whole else None
        points = np.array(table) if table else sample_points(low, high)
        values = result_at(node, points.round() if is_whole else points)
        summary = self._summaries[node]
        largest = _POLE * magnitude((summary.low, summary.high)) or math.inf
        largest = max(largest, _POLE) if node in self._periodic else largest
        ordinary = values[np.abs(values) < largest]
        interval = (float(ordinary.min()), float(ordinary.max())) if len(ordinary) else (0, 0)
        for last, end in ((table[0], low), (table[-1], high)) if table else ():
            beyond = result_at(node, _towards(last, end)) if last != end else np.zeros(1)
            if not np.isfinite(beyond).all() or np.ptp(beyond) > _FLAT * magnitude(interval):
                return _Result((-math.inf, math.inf))
        return _Result(interval, table, len(values) - len(ordinary))

    def _table(self, node: Node, low: float, high: float) -> range | None:
        """The integers for a function's table: all that can occur, or those near the seen ones."""
        capacity = min(_MAX_ENTRIES, _MAX_LOOKUP_WORK // node.size)
        is_cast = behind(node.inputs[0], MOVEMENT).op == Op.CAST
        if high - low < capacity and (is_cast or max(-low, high) <= _MAX_ENTRIES):
            return range(int(low), int(high) + 1)
        seen = self._calibrated[node].table if node in self._calibrated else None
        if not is_cast or not seen:
            return None
        start = max(int(low), seen.start - (capacity - len(seen)) // 2)
        stop = min(int(high) + 1, start + capacity)
        return range(max(int(low), stop - capacity), stop)


def sample_points(low: float, high: float) -> Array:
    """Points across an interval, and more near its ends and zero, where functions turn fastest."""
    zero = min(max(low, 0), high)
    runs = [_towards(*ends) for ends in ((low, high), (high, low), (zero, low), (zero, high))]
    points = np.concatenate([np.linspace(low, high, 4 * _SAMPLED_POINTS), *runs])
    return np.asarray(points.clip(low, high))


def _is_frame(node: Node) -> bool:
    """Whether a tensor is an 8-bit input as it came, which may hold any byte on a later call."""
    is_pinned_port = node.op == Composite.PIN and node.inputs[0].op == Op.INPUT
    return is_pinned_port and (node.attrs["scale"], node.attrs["zero_point"]) == (1, 0)


def _towards(start: float, end: float) -> Array:
    """Points from one integer to another, close together at first."""
    distances = np.geomspace(1, abs(end - start) + 1, _SAMPLED_POINTS).round() - 1
    return np.asarray(start + math.copysign(1, end - start) * distances)


def _keeps_integers(node: Node) -> bool:
    """Whether an operator gives integers when its computed operands are integers."""
    constants = [v.array for v in node.inputs if v.op == Op.CONST]
    ends = [node.attrs[name] for name in ("min_val", "max_val") if name in node.attrs]
    return node.op in _KEEP_INTEGERS and all(np.all(np.rint(v) == v) for v in (*constants, *ends))
