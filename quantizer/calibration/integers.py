"""The ranges of floats that are made from integers alone, such as positions, steps and lengths.

Calibration sees only some of an integer's values. What is computed from the rest can be worked out,
so these tensors get ranges that hold for every value that their port takes. In turn, a port takes
only values for which the rest of the model is given numbers like those that it was calibrated on.
"""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from lowering.bounds import Bounds, Interval, hull, magnitude
from lowering.build import behind
from lowering.composites import Composite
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
_SAMPLED_POINTS = 1025


@dataclass
class _Outcome:
    """What some ranges of the integer inputs lead to."""

    integers: Bounds
    intervals: dict[Node, Interval] = field(default_factory=dict)
    tables: dict[Node, range] = field(default_factory=dict)
    """For each function that can be looked up exactly, the integers that its table holds."""
    poles: int = 0


class IntegerRanges:
    """Chooses the limits of the integer inputs, and finds the ranges that follow from them."""

    def __init__(self, graph: Graph, summaries: Mapping[Node, Summary]) -> None:
        self._graph, self._summaries = graph, summaries
        self._derived: list[Node] = []
        self._whole: set[Node] = set()
        """The derived tensors that can hold nothing but integers."""
        self._periodic: set[Node] = set()
        if summaries:
            self._find_derived()
        sources = [n for n in ordered(self._derived, ()) if n.op == Op.INPUT and n.dtype.is_int]
        domain = {node: self._seen(node) for node in sources if node in summaries}
        self._calibrated: _Outcome | None = None
        self._calibrated = self._outcome(domain)
        self.limits: dict[Node, Interval] = {}
        """The values that each int32 input may hold, if floats are made from it."""
        for node in domain:
            if node.dtype is DType.INT32:
                self.limits[node] = domain[node] = self._widest(domain, node)
        self._final = self._outcome(domain)
        self.lookups = self._final.tables
        """For each function that is looked up exactly, the integers that its table holds."""
        self.bounds = Bounds(self.limits)
        """The intervals of the graph's integers, for inputs within their limits."""

    def covering_summaries(self) -> dict[Node, Summary]:
        """New summaries for the tensors that can hold more than calibration saw."""
        covering = {}
        for node, interval in self._final.intervals.items():
            if (summary := self._summaries.get(node)) is None:
                continue
            seen, size = magnitude((summary.low, summary.high)), magnitude(interval)
            is_exact = node in self.lookups or node in self._periodic
            is_count = node in self._whole and size <= _MAX_ENTRIES
            if math.isfinite(size) and (
                is_exact or is_count or not seen or size <= TUNING.max_interval_stretch * seen
            ):
                covering[node] = summary.covering(interval, all_integers=node in self._whole)
        return covering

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

    def _widest(self, domain: dict[Node, Interval], node: Node) -> Interval:
        """An input's range, with each end moved outward for as long as all stays right."""
        ends = [int(end) for end in domain[node]]
        for side, direction in ((1, 1), (0, -1)):

            def fails(end: int, side: int = side) -> bool:
                tried = (ends[0], end) if side else (end, ends[1])
                return not self._is_right(self._outcome({**domain, node: tried}))

            last = int(Bounds()[node][side])
            further = range(ends[side] + direction, last + direction, direction)
            if further:
                count = bisect.bisect(further, False, key=fails) if fails(last) else len(further)
                ends[side] += direction * count
        return ends[0], ends[1]

    def _is_right(self, outcome: _Outcome) -> bool:
        calibrated = self._calibrated
        assert calibrated is not None
        if outcome.poles > calibrated.poles or calibrated.tables.keys() - outcome.tables.keys():
            return False
        for node, (low, high) in outcome.intervals.items():
            if node.op == Composite.ANGLE:
                size, seen = (magnitude(o.integers[node.inputs[0]]) for o in (outcome, calibrated))
                if size > seen and size * np.abs(node.attrs["frequencies"]).max() > _MAX_ANGLE:
                    return False
            elif not self._only_looked_up(node, outcome):
                least, greatest = hull(calibrated.intervals[node], (0, 0))
                if low < least * TUNING.integer_growth or high > greatest * TUNING.integer_growth:
                    return False
        return True

    def _only_looked_up(self, node: Node, outcome: _Outcome) -> bool:
        """Whether a cast integer's only readers are lookups, which read the integer itself."""
        if behind(node, MOVEMENT).op != Op.CAST or node in self._graph.outputs:
            return False
        return all(
            user in outcome.tables or (user.op in MOVEMENT and self._only_looked_up(user, outcome))
            for user in self._graph.users[node]
        )

    def _outcome(self, domain: Mapping[Node, Interval]) -> _Outcome:
        outcome = _Outcome(Bounds(domain))
        known = outcome.intervals
        for node in self._derived:
            if node.op == Op.CAST:
                known[node] = outcome.integers[node.inputs[0]]
            elif _is_frame(node):
                known[node] = node.attrs["low"], node.attrs["high"]
            elif node.op == Composite.FUNCTION:
                known[node] = self._of_function(node, outcome)
            else:
                known[node] = Bounds({v: known[v] for v in node.inputs if v in known})[node]
        return outcome

    def _of_function(self, node: Node, outcome: _Outcome) -> Interval:
        x, chain = node.inputs[0], node.attrs["chain"]
        low, high = outcome.intervals[x]
        if not math.isfinite(high - low):
            return -math.inf, math.inf
        table = self._table(node, low, high) if x in self._whole else None
        points = np.linspace(low, high, _SAMPLED_POINTS)
        with np.errstate(all="ignore"):
            values = chain(
                np.array(table) if table else points.round() if x in self._whole else points
            )
            summary = self._summaries[node]
            largest = _POLE * magnitude((summary.low, summary.high)) or math.inf
            largest = max(largest, _POLE) if node in self._periodic else largest
            ordinary = values[np.abs(values) < largest]
            outcome.poles += len(values) - len(ordinary)
            interval = (float(ordinary.min()), float(ordinary.max())) if len(ordinary) else (0, 0)
            if table is None:
                return interval
            tolerance = _FLAT * magnitude(interval)
            beyond = ((table[0], low), (table[-1], high))
            if all(a == b or np.ptp(chain(_towards(a, b))) <= tolerance for a, b in beyond):
                outcome.tables[node] = table
                return interval
        return -math.inf, math.inf

    def _table(self, node: Node, low: float, high: float) -> range | None:
        """The integers for a function's table: all that can occur, or those near the seen ones."""
        capacity = min(_MAX_ENTRIES, _MAX_LOOKUP_WORK // node.size)
        is_cast = behind(node.inputs[0], MOVEMENT).op == Op.CAST
        if high - low < capacity and (is_cast or max(-low, high) <= _MAX_ENTRIES):
            return range(int(low), int(high) + 1)
        if not is_cast or self._calibrated is None or node not in self._calibrated.tables:
            return None
        seen = self._calibrated.tables[node]
        start = max(int(low), seen.start - (capacity - len(seen)) // 2)
        stop = min(int(high) + 1, start + capacity)
        return range(max(int(low), stop - capacity), stop)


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
