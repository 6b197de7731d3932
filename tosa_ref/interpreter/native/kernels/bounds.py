"""Proofs, from types and constants, that a sum of products cannot overflow."""

import numpy as np

from tosa_ref.interpreter.kernels.checks import extremes
from tosa_ref.interpreter.native.tensors import View
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op

KNOWN_TO_FIT = "known_to_fit"
"""The attribute of a product whose maker has proved that no result overflows."""


def zero_points(node: Node) -> tuple[int, int]:
    """Those of a product's two factors."""
    first, second = ("a_zp", "b_zp") if node.op == Op.MATMUL else ("input_zp", "weight_zp")
    return int(node.attrs[first]), int(node.attrs[second])


def sum_bound(node: Node, depth: int) -> int:
    """The greatest magnitude of a sum of `depth` of this operator's products."""
    for factor, zero_point in zip(node.inputs, zero_points(node)):
        info = np.iinfo(factor.dtype.numpy)
        depth *= max(zero_point - info.min, info.max - zero_point)
    return depth


def safe_bias(node: Node, bias: View | None, depth: int) -> View | None:
    """The operator's bias, or zero if it has none, provided that no result can overflow."""
    bias = bias or View.of(np.zeros(1, node.dtype.numpy))
    if bias.buffer.constant is None:
        return None
    if KNOWN_TO_FIT in node.attrs:
        return bias
    low, high = extremes(bias.buffer.constant)
    return bias if sum_bound(node, depth) + max(-low, high) <= node.dtype.limits[1] else None
