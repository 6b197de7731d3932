"""Calibration: runs the float IR on each batch, and keeps a bounded summary of every tensor."""

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowering.bounds import Interval, hull
from lowering.composites import Composite
from quantizer.calibration.finite_masks import finite_masks
from quantizer.calibration.masks import unmasked_intervals
from quantizer.calibration.patches import PatchStatistics, window_key
from quantizer.composites import KERNELS
from quantizer.precision import CalibrationError
from quantizer.tuning import TUNING
from tosa_ref import Array, Executor, Graph, Node
from tosa_ref.ir.operators import CONVOLUTIONS, VIEWS, Op


class Summary:
    """What one tensor held, masks aside. Channels are along its last axis."""

    def __init__(self, by_channel: bool, unmasked: Interval, certain: Interval) -> None:
        """Values outside `certain` are masks. Those outside `unmasked` may be."""
        self.low, self.high = math.inf, -math.inf
        self.count = self.batches = 0
        self.masked = self.holds_nan = False
        self.all_integers = True
        """Whether every value seen in the sample was an integer."""
        self.may_clip = True
        """Whether values near the ends of the range are known to be rare."""
        self.channel_low: Array | None = None
        self.channel_high: Array | None = None
        self.by_channel, self._unmasked = by_channel, unmasked
        self._certain, self._holds_certain_masks = certain, False
        self._doubtful: Interval = (0, 0)
        """The range of the values that were left out as masks, but might not be."""
        self._rows: list[Array] = []
        self._extremes: list[Array] = []

    def add(self, value: Array, random: np.random.Generator) -> None:
        rows = value.reshape(-1, value.shape[-1]) if self.by_channel else value.reshape(-1, 1)
        extremes = _extremes(rows)
        low, high = float(extremes[0].min()), float(extremes[1].max())
        least, greatest = self._unmasked
        if not least < low <= high < greatest:
            self.holds_nan |= math.isnan(low)
            masks = (rows <= least) | (rows >= greatest)
            self.masked |= bool(masks.any())
            certain = (rows <= self._certain[0]) | (rows >= self._certain[1])
            self._holds_certain_masks |= bool(certain.any())
            if len(doubtful := rows[masks & ~certain]):
                self._doubtful = hull(
                    self._doubtful, (float(doubtful.min()), float(doubtful.max()))
                )
            rows = np.where(masks | np.isnan(rows), np.float32(0), rows)
            extremes = _extremes(rows)
            low, high = float(extremes[0].min()), float(extremes[1].max())
        self.low, self.high = min(self.low, low), max(self.high, high)
        if self.by_channel:
            first = self.channel_low is None or self.channel_high is None
            self.channel_low = extremes[0] if first else np.minimum(self.channel_low, extremes[0])  # type: ignore[arg-type]
            self.channel_high = extremes[1] if first else np.maximum(self.channel_high, extremes[1])  # type: ignore[arg-type]
        wanted = max(4, TUNING.sampled_elements // rows.shape[1])
        sample = (
            rows.copy() if len(rows) <= wanted else rows[random.integers(len(rows), size=wanted)]
        )
        self.all_integers = (
            self.all_integers and low % 1 == high % 1 == 0 and not (sample % 1).any()
        )
        self.count += rows.size
        self.batches += 1
        # Reservoir sampling gives every batch the same chance of being kept.
        if len(self._rows) < TUNING.sampled_batches:
            self._rows.append(sample)
            self._extremes.append(extremes)
        elif (slot := int(random.integers(self.batches))) < TUNING.sampled_batches:
            self._rows[slot], self._extremes[slot] = sample, extremes

    def records_like(self, other: "Summary") -> bool:
        return (self.by_channel, self._unmasked) == (other.by_channel, other._unmasked)

    def cover(self, other: "Summary") -> None:
        """Extend the range to that of another tensor, whose values this one may also hold."""
        least, greatest = self._unmasked
        if least < other.low and other.high < greatest:
            self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.all_integers &= other.all_integers

    def without_doubtful_masks(self) -> "Summary":
        """The summary, if the values that might have been masks turn out to be ordinary."""
        if self._doubtful == (0, 0):
            return self
        new = self.covering(self._doubtful, all_integers=False)
        new.masked = self._holds_certain_masks
        return new

    def covering(self, interval: Interval, all_integers: bool) -> "Summary":
        """A copy for a tensor of which any element may take any value of an interval."""
        new = copy.copy(self)
        new.all_integers = all_integers
        if hull(interval, (self.low, self.high)) != (self.low, self.high):
            new.low, new.high = hull(interval, (self.low, self.high))
            new.may_clip = False
            ends = np.array([[new.low], [new.high]], np.float32) + 0 * self._extremes[0]
            new._extremes = [ends] * len(self._extremes)
            if self.by_channel:
                new.channel_low, new.channel_high = ends
        return new

    @property
    def sample(self) -> Array:
        """Rows drawn at random."""
        return np.concatenate(self._rows)

    @property
    def tails(self) -> tuple[Array, float]:
        """Each kept batch's minima and maxima, and the share of all values that one stands for.

        Rows of minima and maxima alternate. A random sample would miss these values.
        """
        return np.concatenate(self._extremes), self.batches / len(self._extremes) / self.count


def _extremes(rows: Array) -> Array:
    """Two rows: the minimum and the maximum of each column."""
    if rows.shape[1] == 1:
        return np.array([[rows.min()], [rows.max()]])
    # NumPy reduces long rows much faster than short ones.
    fold = math.gcd(len(rows), max(1, 1 << (1024 // rows.shape[1]).bit_length()))
    long = rows.reshape(-1, fold * rows.shape[1])
    return np.stack([long.min(0).reshape(fold, -1).min(0), long.max(0).reshape(fold, -1).max(0)])


@dataclass(frozen=True)
class Statistics:
    """All that calibration found. It is plain data, and serves any number of plans."""

    summaries: dict[Node, Summary] = field(default_factory=dict)
    patches: dict[Any, PatchStatistics] = field(default_factory=dict)
    nan_sources: list[Node] = field(default_factory=list)
    """The tensors that held NaN, in the order in which they first did."""
    subgraphs: dict[Graph, "Statistics"] = field(default_factory=dict)


class Calibrator:
    """Runs a float graph on batches, and fills `statistics` on the way."""

    def __init__(self, graph: Graph) -> None:
        self.statistics = Statistics()
        self._executor = Executor(graph, KERNELS)
        self._graph = graph
        self._random = np.random.default_rng(0)
        self._readers: dict[Node, list[tuple[Hashable, Node]]] = {}
        unmasked, outputs = unmasked_intervals(graph, finite_masks(graph)), set(graph.outputs)
        certain = unmasked_intervals(graph)
        for node in graph.nodes:
            users = graph.users[node]
            by_channel = any(
                user.op == Composite.NORM or (user.op in CONVOLUTIONS and user.inputs[0] is node)
                for user in users
            )
            by_channel |= (
                node in outputs
                and 0 < node.rank <= TUNING.max_rank_of_scores
                and node.shape[-1] <= TUNING.max_output_columns
            )
            # A view has its source's range, and a convolution that only a clamp reads has the
            # clamp's, so neither needs a summary.
            clamped = node.op in CONVOLUTIONS and [user.op for user in users] == [Op.CLAMP]
            needed = by_channel or node in outputs or not (clamped or node.op in VIEWS)
            if needed and node.dtype.is_float and node.op != Op.CONST and node.results is None:
                self.statistics.summaries[node] = Summary(by_channel, unmasked[node], certain[node])
            elif node.op == Op.INPUT and node.dtype.is_int:
                self.statistics.summaries[node] = Summary(False, unmasked[node], certain[node])
            if (key := window_key(node, graph)) and key not in self.statistics.patches:
                self.statistics.patches[key] = PatchStatistics(node)
                self._readers.setdefault(node.inputs[0], []).append((key, node))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Compute the graph's outputs in float, and take note of everything on the way."""
        for node, value in zip(self._graph.inputs, inputs):
            if node.dtype.is_float and np.isnan(value).any():
                raise CalibrationError(f"has NaN in {node.name!r}")
        with np.errstate(all="ignore"):
            return self._executor.run(inputs, self._observe)

    def allow(self, position: int, value: Array) -> None:
        """Note a value of an integer input that the program must take, without running on it."""
        self._observe(self._graph.inputs[position], value)

    def finish(self) -> None:
        """Called after the last batch. Only a graph with control flow has anything left to do."""

    def _observe(self, node: Node, value: Array) -> None:
        if (summary := self.statistics.summaries.get(node)) is not None:
            had_nan = summary.holds_nan
            summary.add(np.asarray(value), self._random)
            if summary.holds_nan and not had_nan:
                self.statistics.nan_sources.append(node)
            for key, conv in self._readers.get(node, ()):
                self.statistics.patches[key].add(conv, value, self._random)
