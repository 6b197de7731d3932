"""Converts between TOSA 0.80's operators and the IR's, which are those of 1.0."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tosa_ref.errors import TosaError
from tosa_ref.ir.dtypes import DType
from tosa_ref.ir.nodes import Graph, Node, TensorType, const, originating
from tosa_ref.ir.operators import Op
from tosa_ref.ir.table import OPERATORS, make
from tosa_ref.wire.data import Blob, decode_number

# The IR has no unsigned types, so these are held as signed ones with the same bits.
UNSIGNED = {"UINT8": DType.INT8, "UINT16": DType.INT16}
# In 0.80, each of these attributes is two fields, whose names end in _int and _fp.
_INT_OR_FLOAT: dict[str, tuple[str, ...]] = {
    Op.CLAMP: ("min_val", "max_val"),
    Op.PAD: ("pad_const",),
}
_MAX_MULTIPLIED_AXES = 64


def upgrade(op: str, inputs: Sequence[Node], fields: dict[str, Any], result: TensorType) -> Node:
    """The 1.0 node for a 0.80 operator with these attribute fields and this declared result."""
    for name in _INT_OR_FLOAT.get(op, ()):
        if result.dtype.is_float:
            fields[name] = decode_number(fields[f"{name}_fp"] or bytes(4), DType.FP32)
        else:
            fields[name] = fields[f"{name}_int"]
    if op == Op.RESCALE:
        fields["rounding_mode"] = "DOUBLE_ROUND" if fields["double_round"] else "SINGLE_ROUND"
    elif op == Op.RESHAPE and len(inputs) == 1 and fields["shape"].count(-1) == 1:
        # The -1 makes the product negative. The cut keeps it cheap for a damaged file's long list.
        other_axes = max(-math.prod(fields["shape"][:_MAX_MULTIPLIED_AXES]), 1)
        fields["shape"] = [inputs[0].size // other_axes if n == -1 else n for n in fields["shape"]]
    elif op == "DIM":
        return _dim(inputs, fields["axis"])
    elif "weight_zp" in fields:
        return _convolution(op, inputs, fields, result)
    return make(op, *inputs, **{k: v for k, v in fields.items() if k in OPERATORS[op].attrs})


def _dim(inputs: Sequence[Node], axis: int) -> Node:
    if len(inputs) != 1 or not 0 <= axis < inputs[0].rank:
        raise TosaError(f"takes one tensor that has an axis {axis}")
    if inputs[0].dtype in (DType.INT4, DType.INT48, DType.SHAPE):
        raise TosaError(f"TOSA 0.80 has no DIM of {inputs[0].dtype}")
    return const(inputs[0].shape[axis], DType.SHAPE)


def _convolution(
    op: str, inputs: Sequence[Node], fields: dict[str, Any], result: TensorType
) -> Node:
    if len(inputs) != 3:
        raise TosaError(f"takes 3 tensor operands, but has {len(inputs)}")
    x, w, bias = inputs
    if result.dtype is DType.FP32 and x.dtype is w.dtype and x.dtype in (DType.FP16, DType.BF16):
        x, w = (make(Op.CAST, operand, out_type=DType.FP32) for operand in (x, w))
    fields["acc_type"] = result.dtype
    stated = fields.pop("output_shape", ())
    if stated and min(stated) > 0 and stated != result.shape:
        raise TosaError(f"output_shape is {list(stated)}, but the result is declared as {result}")
    return make(op, x, w, bias, **fields)


def modernize(graph: Graph) -> Graph:
    """Replace FULLY_CONNECTED, which 1.0 lacks, by a 1x1 convolution.

    This is not done on reading: no version can reshape int48, so a valid file could turn invalid.
    """

    def as_image(matrix: Node) -> Node:
        shape = (matrix.shape[0], 1, 1, matrix.shape[1])
        if matrix.op == Op.CONST:
            return const(matrix.array.reshape(shape), matrix.dtype)
        return make(Op.RESHAPE, matrix, shape=shape)

    def transform(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op != Op.FULLY_CONNECTED:
            return node if inputs == node.inputs else replace(node, inputs=inputs)
        x, w, bias = inputs
        window = {"pad": (0, 0, 0, 0), "stride": (1, 1), "dilation": (1, 1)}
        y = make(Op.CONV2D, as_image(x), as_image(w), bias, **window, **node.attrs)
        return make(Op.RESHAPE, y, shape=node.shape)

    needed = any(node.op == Op.FULLY_CONNECTED for node in graph.nodes)
    return graph.mapped(transform) if needed else graph


def downgrade(graph: Graph) -> Graph:
    """Rewrite for 0.80 each convolution whose result is narrower than its accumulator.

    In 0.80 a convolution gives its accumulator's type, so a CAST and the bias's ADD follow it.
    """

    def transform(node: Node, inputs: tuple[Node, ...]) -> Node:
        if "weight_zp" not in node.attrs or node.attrs["acc_type"] is node.dtype:
            return node if inputs == node.inputs else replace(node, inputs=inputs)
        x, w, bias = inputs
        zeros = const([0] * node.shape[-1], DType.FP32)
        with originating(node.origins):
            wide = Node(node.op, (x, w, zeros), node.attrs, DType.FP32, node.shape)
            row = make(Op.RESHAPE, bias, shape=(1,) * (node.rank - 1) + bias.shape)
            return make(Op.ADD, make(Op.CAST, wide, out_type=node.dtype), row)

    return graph.mapped(transform)


def attribute_fields(node: Node) -> dict[str, Any]:
    """The fields that 0.80 has in place of, or as well as, the node's attributes."""
    attrs, fields = node.attrs, dict[str, Any]()
    for name in _INT_OR_FLOAT.get(node.op, ()):
        is_float = node.dtype.is_float
        fields[f"{name}_int"] = 0 if is_float else int(attrs[name])
        value = Blob(attrs[name], node.dtype).values if is_float else 0
        fields[f"{name}_fp"] = Blob(value, DType.FP32)
    if node.op == Op.RESCALE:
        fields["double_round"] = attrs["rounding_mode"] == "DOUBLE_ROUND"
        for side, dtype in (("input", node.inputs[0].dtype), ("output", node.dtype)):
            if attrs[f"{side}_unsigned"]:
                fields[f"{side}_zp"] = attrs[f"{side}_zp"] % (1 << dtype.bits)
    elif node.op == Op.TRANSPOSE_CONV2D:
        fields["output_shape"] = node.shape
    elif node.op == Op.MAX_POOL2D:
        fields["acc_type"] = node.dtype if node.dtype.is_float else DType.INT32
    return fields
