"""Calibration: runs the float IR on each batch, and keeps a bounded summary of every tensor."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import numpy as np

from lowering.composites import Composite
from quantizer.calibration.finite_masks import finite_masks
from quantizer.calibration.masks import unmasked_intervals
from quantizer.calibration.patches import PatchStatistics, window_key
from quantizer.calibration.recurrence import same_in_each_step
from quantizer.calibration.room import (
    before_decisions,
    decided_on,
    is_small,
    probability_ranges,
    with_sources,
)
from quantizer.calibration.summary import Summary
from quantizer.composites import KERNELS
from quantizer.precision import CalibrationError
from quantizer.tuning import TUNING
from tosa_ref import Array, Executor, Graph, Node
from tosa_ref.ir.operators import CONVOLUTIONS, VIEWS, Op


class Use(Enum):
    """What calibration takes from a call."""

    FITTED = auto()
    HELD_BACK = auto()
    """Its masks and rare events, but no scale or weight is fitted to it."""
    VARIED = auto()
    """Room in 16 bits, for other inputs than the data had."""
    LATER = auto()
    """Room in 16 bits, for state that has gone on growing."""


_MOST_ROOM = {Use.VARIED: TUNING.ample_room, Use.LATER: 2 * TUNING.longer_run_factor}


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
        self._use = Use.FITTED
        decisive = before_decisions(graph)
        summaries = self.statistics.summaries
        for group in same_in_each_step(graph):
            records = [summaries[node] for node in group if node in summaries]
            for node in (node for node in group if node in summaries):
                summaries[node] = next(filter(summaries[node].records_like, records))
        for node, summary in summaries.items():
            summary.may_clip &= node not in decisive
            summary.covers_held_back |= node in decisive or node in outputs or node.op == Op.INPUT

    def run(self, inputs: Sequence[Array], use: Use = Use.FITTED) -> list[Array]:
        """Compute the graph's outputs in float, and take note of everything on the way."""
        self._use = use
        for node, value in zip(self._graph.inputs, inputs):
            if node.dtype.is_float and np.isnan(value).any():
                raise CalibrationError(f"has NaN in {node.name!r}")
        with np.errstate(all="ignore"):
            return self._executor.run(inputs, self._observe)

    def allow(self, position: int, value: Array) -> None:
        """Note a value of an integer input that the program must take, without running on it."""
        self._use = Use.FITTED
        self._observe(self._graph.inputs[position], value)

    def finish(self) -> None:
        """Called after the data's last call, and before any derived one."""
        summaries = self.statistics.summaries
        for summary in summaries.values():
            summary.settle_held_back()
        scores = (
            x for node in decided_on(self._graph) if is_small(node) for x in with_sources(node)
        )
        for node in (node for node in scores if node in summaries and node.op != Op.INPUT):
            summaries[node].room = TUNING.ample_room
        for node, interval in probability_ranges(self._graph).items():
            if node in summaries and summaries[node].count:
                summaries[node].extend(interval)

    def _observe(self, node: Node, value: Array) -> None:
        if (summary := self.statistics.summaries.get(node)) is None:
            return
        had_nan, value = summary.holds_nan, np.asarray(value)
        if self._use is Use.FITTED:
            summary.add(value, self._random)
            for key, conv in self._readers.get(node, ()):
                self.statistics.patches[key].add(conv, value, self._random)
        elif self._use is Use.HELD_BACK:
            summary.add_held_back(value, self._random)
        elif node.dtype.is_float:
            summary.make_room_for(value, _MOST_ROOM[self._use])
        if summary.holds_nan and not had_nan:
            self.statistics.nan_sources.append(node)
