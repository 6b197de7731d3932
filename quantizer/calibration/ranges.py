"""The range of each tensor, from calibration, with room for masks and for what was not seen."""

import copy
import math

import numpy as np

from lowering.bounds import Bounds, Interval, hull
from lowering.build import unbroadcast
from quantizer.calibration.finite_masks import Mask, possible_masks, result_at
from quantizer.calibration.growth import grown_ranges
from quantizer.calibration.integers import IntegerRanges
from quantizer.calibration.masks import (
    DEFAULT_INTERVAL,
    StandIns,
    attention_mask_inputs,
    unmasked_intervals,
)
from quantizer.calibration.statistics import Statistics
from quantizer.calibration.summary import Summary
from quantizer.grids import Grid
from quantizer.tuning import TUNING
from tosa_ref import Array, Graph, Node
from tosa_ref.ir.operators import MOVEMENT, VIEWS, Op

# The fractions of each end of a range that clipping tries.
_CLIP_FRACTIONS = np.array([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3], np.float32)
# Discarded values are left out of a range once they are this many times the ones that are kept.
_DISCARDED_RATIO = 4


def headroom(summary: Summary | None, bits: int) -> float:
    """The factor by which to extend a tensor's calibrated range.

    The fewer the values, the likelier a larger one is. With 16 bits, room costs little.
    """
    if summary is None:
        return 2.0
    return 1 + float(summary.count) ** -0.4 if bits == 8 else summary.room


def drift(rows: float, by_channel: bool) -> float:
    """How many times as far other data may reach, if each channel was seen on so many values."""
    return 1 + (TUNING.channel_drift if by_channel else 1) * float(rows**-TUNING.drift_decay)


class Ranges:
    """Ranges and grids from statistics. `assumed` is the range of a tensor that has none."""

    def __init__(self, graph: Graph, statistics: Statistics, assumed: Interval | None) -> None:
        self.summaries, self.patches = statistics.summaries, statistics.patches
        self._assumed = assumed
        self.is_rehearsal = assumed is not None
        self._bounds = Bounds()
        masks = self._confirmed_masks(graph)
        self._unmasked = unmasked_intervals(graph, [mask for mask in masks if mask.is_finite])
        self._leave_out_discarded(graph)
        self.integers = IntegerRanges(graph, self.summaries)
        self._cover_unseen(graph)
        observed = {node for node, summary in self.summaries.items() if summary.masked}
        observed |= attention_mask_inputs(graph, self.observed) if self.summaries else set()
        self.stand_ins = StandIns(graph, masks, self._unmasked, observed, self.observed)
        self.mask_magnitudes = self.stand_ins.magnitudes
        """For each tensor that may hold a mask, the magnitude that stands for it."""
        for node, value in self.stand_ins.computed_with.items():
            self._cover(node, (value, value))
        for node, values in self.stand_ins.replaced.items():
            results = result_at(node, np.array(values))
            self._cover(node, (float(results.min()), float(results.max())))
        self.lookups = {
            node: table
            for node, table in self.integers.lookups.items()
            if self._unmasked[node] == DEFAULT_INTERVAL and node not in self.mask_magnitudes
        }
        """For each function that is looked up exactly, the integers that its table holds."""

    def _confirmed_masks(self, graph: Graph) -> list[Mask]:
        """Keep the masks that calibration bears out, and put other large values back in range."""
        masks = [
            mask
            for mask in possible_masks(graph)
            if mask.is_confirmed(self.summaries)
            or (mask.source.op == Op.CONST and not mask.is_finite)
        ]
        reached = {node for mask in masks if mask.is_finite for node in mask.values}
        self.summaries = {
            node: summary if node in reached else summary.without_doubtful_masks()
            for node, summary in self.summaries.items()
        }
        return masks

    def _leave_out_discarded(self, graph: Graph) -> None:
        """A value that only `where` reads, and discards, may be anything and so may saturate."""
        kept: dict[Node, Interval] = {}
        for node in reversed(graph.nodes):
            users, summary = graph.users[node], self.summaries.get(node)
            wanted = [
                self.observed(user) if user.op == Op.SELECT else kept.get(user) for user in users
            ]
            if not node.inputs or node in graph.outputs or not wanted or None in wanted:
                continue
            low, high = hull(*filter(None, wanted))
            if node.op in MOVEMENT:
                kept[node] = low, high
            if summary and 0 < _DISCARDED_RATIO * max(-low, high) < max(-summary.low, summary.high):
                self.summaries[node] = summary = copy.copy(summary)
                summary.low, summary.high, summary.may_clip = low, high, False

    def _cover_unseen(self, graph: Graph) -> None:
        """Make room for all rows of an embedding and all integers, and for what follows them."""
        covered = {
            node: interval
            for node, interval in self.integers.covered().items()
            if self._unmasked[node][0] < interval[0] and interval[1] < self._unmasked[node][1]
        }
        # Making room in a whole network for the brightest image would cost too much.
        known = {node: covered[node] for node in covered if not self.integers.is_from_frame(node)}
        for node in graph.nodes if self.summaries else ():
            if node.op == Op.GATHER and node.inputs[0].op == Op.CONST and node.dtype.is_float:
                known[node] = self.observed(node) or (0, 0)
        seen = {node: (summary.low, summary.high) for node, summary in self.summaries.items()}
        for node, interval in grown_ranges(graph, known, seen.get).items():
            self._cover(node, interval)
        for node, interval in covered.items():
            self._cover(node, interval, self.integers.is_whole(node))

    def _cover(self, node: Node, interval: Interval, all_integers: bool = False) -> None:
        if node in self.summaries:
            self.summaries[node] = self.summaries[node].covering(interval, all_integers)

    def summary(self, node: Node) -> Summary | None:
        while node not in self.summaries and node.op in VIEWS:
            node = node.inputs[0]
        return self.summaries.get(node)

    def holds_integers(self, node: Node) -> bool:
        summary = self.summary(node)
        return bool(summary and summary.all_integers)

    def observed(self, node: Node) -> Interval | None:
        """The least and greatest value seen, masks aside."""
        if node.op == Op.GATHER and node.inputs[0].op == Op.CONST:
            node = node.inputs[0]  # Any row of an embedding may be looked up later.
        if node.op == Op.CONST:
            values = self.values(node, 0)
            return float(values.min()), float(values.max())
        summary = self.summary(node)
        return (summary.low, summary.high) if summary else self._assumed

    def values(self, constant: Node, mask_magnitude: float) -> Array:
        """A constant's elements, unrepeated, with no mask beyond plus or minus `mask_magnitude`."""
        values, (least, greatest) = unbroadcast(constant.array), self._unmasked[constant]
        if least < values.min() and values.max() < greatest:
            return values
        is_mask = (values <= least) | (values >= greatest)
        values = np.where(is_mask, values.clip(-mask_magnitude, mask_magnitude), values)
        return np.nan_to_num(values)

    def with_masks(self, node: Node, interval: Interval) -> Interval:
        mask_magnitude = self.mask_magnitudes.get(node, 0)
        return hull(interval, (-mask_magnitude, mask_magnitude))

    def expected_range(self, node: Node, bits: int) -> Interval | None:
        """The observed range with headroom, within the bounds that the operators guarantee."""
        seen, summary = self.observed(node), self.summary(node)
        if seen is None or node.op == Op.CONST:
            return seen and self.with_masks(node, seen)
        factor = headroom(summary, bits)
        least, greatest = self._bounds[node]
        low, high = max(min(seen[0], 0) * factor, least), min(max(seen[1], 0) * factor, greatest)
        return self.with_masks(node, (low, high))

    def grid(self, node: Node, bits: int, clip: bool = False) -> Grid | None:
        """A calibrated grid. With `clip`, outliers saturate if that lowers the error."""
        if (interval := self.expected_range(node, bits)) is None:
            return None
        summary = self.summary(node)
        grid = Grid.spanning(*interval, bits)
        if summary is None or node in self.mask_magnitudes:
            return grid
        if summary.all_integers and grid.scale <= 1:
            return grid.exact_for_integers()
        if clip and bits == 8:
            return Grid.spanning(*clipped(summary, interval)[0], bits)
        return grid


def clipped(
    summary: Summary,
    interval: Interval,
    channel_scales: Array | float = 1.0,
    weights: Array | None = None,
) -> tuple[Interval, float]:
    """The part of an interval that 8 bits hold with least error, and that mean squared error.

    Each channel is first divided by its entry in `channel_scales`, and its error is weighted.
    """
    low, high = interval
    share = np.float32(1) if weights is None else (weights / weights.mean()).astype(np.float32)
    costs = np.zeros((2, len(_CLIP_FRACTIONS)))
    if summary.count < TUNING.min_values_to_clip or not summary.may_clip:
        costs[:, 1:] = math.inf
    else:
        sample, (tails, tail_share) = summary.sample, summary.tails
        for rows, share_per_value in ((sample, 1 / sample.size), (tails, tail_share)):
            rows = rows / channel_scales
            for side, (values, end) in enumerate(((-rows, -low), (rows, high))):
                at = np.nonzero(values > end * _CLIP_FRACTIONS[-1])
                excess = np.maximum(values[at][:, None] - end * _CLIP_FRACTIONS, 0)
                counted = np.broadcast_to(share, values.shape)[at] @ np.square(excess)
                costs[side] = np.maximum(costs[side], counted * share_per_value)
    # Rounding to a step adds a mean squared error of step**2 / 12.
    errors = np.square((high * _CLIP_FRACTIONS - low * _CLIP_FRACTIONS[:, None]) / 255) / 12
    errors = errors + TUNING.clipping_weight * (costs[0][:, None] + costs[1])
    below, above = np.unravel_index(errors.argmin(), errors.shape)
    return (low * float(_CLIP_FRACTIONS[below]), high * float(_CLIP_FRACTIONS[above])), float(
        errors.min()
    )
