"""Finds the outputs that an 8-bit port with their calibrated range would not serve."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lowering.bounds import magnitude
from lowering.build import behind
from lowering.composites import Composite
from quantizer.calibration.ranges import Ranges
from quantizer.calibration.room import holds_scores, is_deep, is_small, is_spatial
from quantizer.grids import Grid
from quantizer.policy import Policy
from quantizer.tuning import TUNING
from tosa_ref import DType, Graph, Node
from tosa_ref.ir.operators import MOVEMENT, Op

# A 32-bit port has this many steps over its calibrated range, so float32 still holds each exactly.
_STEPS_OF_32_BITS = 2**23


def wide_output_grid(node: Node, graph: Graph, ranges: Ranges, policy: Policy) -> Grid | None:
    """A wider grid for an output, if it needs one."""
    summary, seen = ranges.summary(node), ranges.observed(node)
    if summary is None or seen is None or not magnitude(seen):
        return None
    ratio = _ratio_of_parts(node, ranges)
    if ratio > TUNING.part_ratio_for_32_bits:
        return Grid(DType.INT32, magnitude(ranges.with_masks(node, seen)) / _STEPS_OF_32_BITS)
    if ratio > TUNING.part_ratio_for_16_bits or node in ranges.mask_magnitudes:
        return ranges.grid(node, 16)
    if ranges.integers.takes_many_values(node):
        return ranges.grid(node, 16)
    source = behind(node, MOVEMENT)
    is_softmax = source.op == Composite.SOFTMAX and not source.attrs["log"]
    if not (is_softmax or holds_scores(node)):
        return None
    is_free = policy.cheap_wide_outputs or (
        is_small(node) and not any(map(is_spatial, graph.nodes))
    )
    if not (is_free and node.rank <= TUNING.max_rank_of_scores):
        narrow = Grid.spanning(*seen, 8)
        noise = np.square(narrow.dequantize(narrow.quantize(summary.sample)) - summary.sample).sum()
        signal = max(np.square(summary.sample).mean(), seen[1] ** 2 / summary.count)
        if not is_softmax or signal * summary.sample.size >= noise * 10 ** (
            TUNING.probability_port_db / 10
        ):
            return None
    top = max(TUNING.ample_room, summary.room) * magnitude(seen)
    return Grid.spanning(0, min(top, 1) if is_softmax else top, 16)


def with_room_for_features(grid: Grid, layer: Node, graph: Graph, policy: Policy) -> Grid:
    """The grid for a layer's input, made coarser if that holds a deep network's features.

    Those are a mean over a picture, or what the scores are made from. A confident sample has larger
    features than calibration saw, and clipping them is as bad as clipping the scores. After many
    layers, the rounding that this adds is a small share of all.
    """
    is_head = not is_spatial(layer) and any(behind(v, MOVEMENT) is layer for v in graph.outputs)
    reads_mean = behind(layer.inputs[0], MOVEMENT).op == Composite.MEAN
    if grid.bits > 8 or not policy.leaves_room_for_features or not (is_head or reads_mean):
        return grid
    return replace(grid, scale=grid.scale * TUNING.feature_headroom) if is_deep(graph) else grid


def _ratio_of_parts(node: Node, ranges: Ranges) -> float:
    """How many times larger than its smallest part an output is."""
    sizes = [magnitude(ranges.observed(part) or (0, 0)) for part in _joined_parts(node)]
    summary = ranges.summaries.get(node)
    if summary and summary.channel_low is not None and summary.channel_high is not None:
        # One layer may give boxes in some columns and scores in others.
        columns = np.sort(np.maximum(-summary.channel_low, summary.channel_high))
        fewest, columns = TUNING.min_part_share * len(columns), columns[columns > 0]
        counts = np.flatnonzero(columns[1:] > TUNING.part_ratio_for_16_bits * columns[:-1]) + 1
        if summary.count >= TUNING.min_rows_for_parts * node.shape[-1]:
            sizes += [columns[count - 1] for count in counts if count >= fewest]
    return max(sizes) / min(filter(None, sizes), default=math.inf)


def _joined_parts(node: Node) -> Iterator[Node]:
    pending, seen = [node], set()
    while pending:
        if (node := behind(pending.pop(), MOVEMENT)) not in seen:
            seen.add(node)
            if node.op == Op.CONCAT:
                pending += node.inputs
            else:
                yield node
