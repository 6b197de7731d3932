"""Recognizes clustered weights, whose few values an NPU stores in a palette.

They are given scales of their own before anything is folded into them. From then on they are
treated as weights that the model had quantized, so equal weights become equal integers.
"""

from collections.abc import Callable

import numpy as np

from lowering.build import own_scales, quantized_const, rebuilt
from quantizer.precision import Precision
from quantizer.tuning import TUNING
from tosa_ref import Array, Graph, Node, Op

# Other operators lower to products with constant matrices too, but those are not a model's weights.
_LAYERS = ("conv", "linear", "mm", "matmul")


def with_cluster_scales(graph: Graph, precision: Callable[[Node], Precision]) -> Graph:
    marked: dict[Node, Node] = {}
    for node in graph.nodes:
        if _is_layer(node) and (weight := node.inputs[1]) not in marked:
            rows = weight.array.reshape(weight.shape[0], -1)
            if (tops := _cluster_tops(rows)) is not None:
                scales = tops.reshape(-1, *[1] * (weight.rank - 1)) / precision(node).max_weight
                marked[weight] = quantized_const(weight.array, weight.dtype, scales)
    if not marked:
        return graph
    return graph.mapped(lambda node, inputs: marked.get(node) or rebuilt(node, inputs))


def _is_layer(node: Node) -> bool:
    return (
        node.op in (Op.CONV2D, Op.CONV3D, Op.TRANSPOSE_CONV2D)
        and node.dtype.is_float
        and node.inputs[1].op == Op.CONST
        and own_scales(node.inputs[1]) is None
        and any(name in origin.op for origin in node.origins for name in _LAYERS)
    )


def _cluster_tops(rows: Array) -> Array | None:
    """For each output, the magnitude that gets the largest integer. None if not clustered."""
    # The first few weights rule out nearly every layer.
    start = rows.flat[: TUNING.max_clusters * TUNING.min_uses_per_cluster]
    if np.unique(start).size > TUNING.max_clusters + 1 and not _has_few_values(rows[0]):
        return None
    tops: Array = np.abs(rows).max(1)
    if not np.isfinite(tops).all() or not tops.any():
        return None
    tops[tops == 0] = tops.max()
    if _has_few_values(rows):
        alike = tops.min() * TUNING.max_cluster_range_ratio >= tops.max()
        return np.full_like(tops, tops.max()) if alike else tops
    return tops if all(map(_has_few_values, rows)) else None


def _has_few_values(weights: Array) -> bool:
    values = weights[weights != 0]
    return bool(
        np.unique(values).size
        <= min(TUNING.max_clusters, values.size // TUNING.min_uses_per_cluster)
    )
