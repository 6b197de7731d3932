"""The first step towards integers: drops the steps that only guard against float rounding.

It runs before the graph is optimized, so that the optimizer sees the forms that will be quantized.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lowering.build import own_scales, quantized_const, rebuilt, unbroadcast
from lowering.composites import Composite
from lowering.ops.linear import matmul
from lowering.passes.expansions import expand, expand_early
from lowering.registry import Unsupported
from lowering.value import Value, constant
from quantizer.patterns.unit_vectors import with_unit_vectors_as_norms
from tosa_ref import Array, DType, Graph, Node, Op
from tosa_ref.ir.dtypes import NARROW_FLOATS

# Up to these sizes, one product with a constant matrix replaces a chain of sums that each round.
_LONGEST_CUMSUM_BY_PRODUCT = 512
_LARGEST_RESAMPLING_MATRIX = 1 << 22


def simplify_for_integers(graph: Graph, stays_float: Callable[[Node], bool]) -> Graph:
    """The graph with every float in fp32, and with composites in forms that quantize well."""
    if any(node.dtype in NARROW_FLOATS for node in graph.nodes):
        graph = _in_fp32(graph)
    graph = expand_early(graph, lambda n: expand(n) if stays_float(n) else expand(n, _FORMS))
    return with_unit_vectors_as_norms(graph, stays_float)


def _in_fp32(graph: Graph) -> Graph:
    def widen(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op == Op.CAST and node.dtype.is_float and inputs[0].dtype.is_float:
            return inputs[0]
        if node.dtype in NARROW_FLOATS and node.op == Op.INPUT:
            return replace(node, dtype=DType.FP32)
        if node.dtype in NARROW_FLOATS and node.op == Op.CONST:
            values = np.broadcast_to(unbroadcast(node.array).astype(np.float32), node.shape)
            return quantized_const(values, DType.FP32, own_scales(node))
        changes = {
            name: _in_fp32(value) if isinstance(value, Graph) else DType.FP32
            for name, value in node.attrs.items()
            if isinstance(value, Graph) or (isinstance(value, DType) and value in NARROW_FLOATS)
        }
        return rebuilt(node, inputs, **changes)

    return graph.mapped(widen)


def _along_axis(x: Value, axis: int, matrix: Array) -> Value:
    return matmul(x.move(axis, -1), constant(matrix, x.dtype)).move(-1, axis)


def _cumsum(x: Value, axis: int) -> Value:
    if x.shape[axis] > _LONGEST_CUMSUM_BY_PRODUCT:
        return _float_form(Composite.CUMSUM, x, axis=axis)
    return _along_axis(x, axis, np.tri(x.shape[axis]).T)


def _resample(x: Value, axis: int, positions: Array, weights: Array) -> Value:
    if len(positions) * x.shape[axis] > _LARGEST_RESAMPLING_MATRIX:
        return _float_form(Composite.RESAMPLE, x, axis=axis, positions=positions, weights=weights)
    matrix = np.zeros((x.shape[axis], len(positions)))
    np.add.at(matrix, (positions, np.arange(len(positions))[:, None]), weights)
    return _along_axis(x, axis, matrix)


def _float_form(composite: Composite, x: Value, **attrs: object) -> Value:
    return Value(expand(x.apply(composite, **attrs).node))


def _refuse(x: Value) -> Value:
    raise Unsupported("it needs more precision than quantized values have")


_FORMS: dict[str, Callable[..., Value]] = {
    Composite.CORRECTED: lambda precise, simple: simple,
    Composite.CUMSUM: _cumsum,
    Composite.FLOAT_ONLY: _refuse,
    Composite.RESAMPLE: _resample,
}
