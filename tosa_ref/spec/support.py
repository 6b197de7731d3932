"""Which types each operator takes, and in which profile or extension, for each version."""

from collections.abc import Iterable
from itertools import product

from tosa_ref.ir.dtypes import DType
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import CONTROL_FLOW, CONVOLUTIONS, INDEXING, VARIABLE_OPS, Op

Signature = tuple[DType, ...]
Rows = dict[Signature, frozenset[str]]
"""The signatures that an operator takes, each with the profiles and extensions that it needs."""

# The table below is the specification's "Supported Data Types", with spaces between its rows.
#   int8,int32         A row lists the types that `signature` gives, with commas between them.
#   fp16,fp16/fp32     A slash lists alternatives, so this stands for two rows.
#   int16:int16        A colon names the profiles and extensions that the row needs, joined by "+".
#   int32:any          Either profile will do.
# A row without a colon needs what its types imply: INT or FP, and the extension for a rare type.
_INTS, _FLOATS, _FP8 = "int8/int16/int32", "fp16/bf16/fp32", "fp8e4m3/fp8e5m2"
_TYPE_TABLE: list[tuple[Iterable[str], str]] = [
    ([Op.ARGMAX, Op.MAX_POOL2D], f"int8 int16:int16 {_FLOATS} {_FP8}"),
    ([Op.AVG_POOL2D], f"int8,int32 int16,int32:int16 fp16,fp16 {_FLOATS},fp32 {_FP8},fp16"),
    (
        [*sorted(CONVOLUTIONS), Op.FULLY_CONNECTED],
        "int8,int8/int4,int32 int16,int8,int48 fp16,fp16,fp16/fp32 bf16,bf16,fp32 fp32,fp32,fp32 "
        "fp8e4m3,fp8e4m3,fp16 fp8e5m2,fp8e5m2,fp16",
    ),
    ([Op.MATMUL], f"int8,int32 int16,int48 fp16,fp16 {_FLOATS},fp32 {_FP8},fp16"),
    ([Op.FFT2D, Op.RFFT2D], "fp32:fft"),
    ([Op.CLAMP], f"int8 int16:int16 {_FLOATS}"),
    ([Op.CEIL, Op.FLOOR, Op.POW, Op.RECIPROCAL, Op.REDUCE_PRODUCT, Op.RSQRT], _FLOATS),
    ([Op.COS, Op.ERF, Op.EXP, Op.LOG, Op.SIGMOID, Op.SIN, Op.TANH], _FLOATS),
    ([Op.ADD, Op.SUB], f"int32:any {_FLOATS}"),
    ([Op.MUL], f"int8/int16 int32:any {_FLOATS}"),
    ([Op.INTDIV], "int32:any"),
    ([Op.CLZ], "int32"),
    ([Op.ARITHMETIC_RIGHT_SHIFT], _INTS),
    ([Op.BITWISE_AND, Op.BITWISE_NOT, Op.BITWISE_OR, Op.BITWISE_XOR], _INTS),
    ([Op.LOGICAL_LEFT_SHIFT, Op.LOGICAL_RIGHT_SHIFT], f"{_INTS}:any"),
    ([Op.LOGICAL_AND, Op.LOGICAL_NOT, Op.LOGICAL_OR, Op.LOGICAL_XOR], "bool"),
    ([Op.REDUCE_ALL, Op.REDUCE_ANY], "bool"),
    ([Op.EQUAL, Op.GREATER, Op.GREATER_EQUAL], f"int32 {_FLOATS}"),
    ([Op.ABS, Op.MAXIMUM, Op.MINIMUM, Op.REDUCE_SUM], f"int32 {_FLOATS}"),
    ([Op.NEGATE, Op.REDUCE_MAX, Op.REDUCE_MIN], f"{_INTS} {_FLOATS}"),
    ([Op.TABLE], "int8 int16:int16"),
    ([Op.SELECT], f"bool {_INTS} {_FLOATS}"),
    ([Op.CONCAT], f"bool int8/int32 int16:int16 {_FLOATS} {_FP8}"),
    (
        [Op.PAD, Op.RESHAPE, Op.REVERSE, Op.SLICE, Op.TILE, Op.TRANSPOSE],
        f"bool {_INTS} {_FLOATS} {_FP8}",
    ),
    ([Op.GATHER, Op.SCATTER], f"{_INTS}/{_FLOATS}/{_FP8},int32"),
    ([Op.RESIZE], f"int8 int16:int16 {_FLOATS}"),
    (
        [Op.CAST],
        f"bool,{_INTS} {_INTS},bool int8,int16/int32 int16,int8/int32 int32,int8/int16 "
        f"{_INTS},{_FLOATS} {_FLOATS},{_INTS} fp16/bf16,fp32 fp32,fp16/bf16 "
        f"{_FLOATS},{_FP8} {_FP8},{_FLOATS}",
    ),
    ([Op.RESCALE], f"{_INTS}/int48,{_INTS}"),
    ([Op.CONST, Op.IDENTITY], f"bool {_INTS}:any {_FLOATS} {_FP8} int4/int48"),
    ([Op.CONST_SHAPE], "shape"),
    (sorted(VARIABLE_OPS), "int8:INT+variable fp16/fp32:FP+variable"),
    # These have an empty signature, because they take any types.
    ([Op.COND_IF, Op.WHILE_LOOP], ":controlflow"),
    ([Op.CUSTOM], ":any"),
]
_NEW_IN_1_0 = {Op.SIN, Op.COS, Op.CONST_SHAPE, *VARIABLE_OPS}
# In TOSA 0.80, these also compute on shapes.
_SHAPE_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.INTDIV, Op.CONCAT, Op.REVERSE, Op.CONST)
_BY_LABEL = {dtype.label: dtype for dtype in DType}
_EXTENSION_OF_TYPE = {"int4": "int4", "int48": "int16"} | {
    x: x for x in ("bf16", "fp8e4m3", "fp8e5m2")
}


def _implied_needs(types: Signature) -> frozenset[str]:
    needs = {
        _EXTENSION_OF_TYPE[dtype.label] for dtype in types if dtype.label in _EXTENSION_OF_TYPE
    }
    if any(dtype.is_float for dtype in types):
        needs.add("FP")
    elif any(dtype.is_int for dtype in types):
        needs.add("INT")
    return frozenset(needs)


def _parse_rows(text: str) -> Rows:
    rows = {}
    for row in text.split():
        columns, _, needs = row.partition(":")
        for labels in product(*(column.split("/") for column in columns.split(",") if column)):
            types = tuple(_BY_LABEL[label] for label in labels)
            rows[types] = frozenset(needs.split("+")) - {"any"} if needs else _implied_needs(types)
    return rows


def _rows_0_80(op: str) -> Rows:
    """In TOSA 0.80 a float row needs the MI profile, and any other is in both BI and MI.

    Its convolutions have other result types than 1.0's; `wire/legacy.py` converts between them.
    """
    absent = {DType.FP8E4M3, DType.FP8E5M2}
    if op == Op.IDENTITY:
        absent |= {DType.INT4, DType.INT48}
    rows = [*_ALL_ROWS[op], *([(DType.SHAPE,)] if op in _SHAPE_ARITHMETIC else [])]
    return {
        types: frozenset(["MI"] if any(dtype.is_float for dtype in types) else [])
        for types in rows
        if absent.isdisjoint(types)
    }


_ALL_ROWS = {op: _parse_rows(text) for ops, text in _TYPE_TABLE for op in ops}

SUPPORT = {
    "1.0": {op: rows for op, rows in _ALL_ROWS.items() if op != Op.FULLY_CONNECTED},
    "0.80": {op: _rows_0_80(op) for op in _ALL_ROWS if op not in _NEW_IN_1_0},
}
"""For each version, operator and signature, the profiles and extensions that a target must have."""


def signature(node: Node) -> Signature:
    """The types that select a row: the data's, then any of weights, indices and accumulator.

    CAST, MATMUL and RESCALE have their result's type in second place.
    """
    op, inputs, attrs = node.op, node.inputs, node.attrs
    if "variable" in attrs:
        return (attrs["variable"].type.dtype,)
    if op in (*CONTROL_FLOW, Op.CUSTOM):
        return ()
    if op == Op.SELECT or not inputs:
        return (node.dtype,)
    if "weight_zp" in attrs:
        return inputs[0].dtype, inputs[1].dtype, attrs["acc_type"]
    if op in INDEXING:
        return inputs[0].dtype, inputs[1].dtype
    if second := attrs.get("acc_type") or attrs.get("out_type"):
        return inputs[0].dtype, second
    return (inputs[0].dtype,)
