"""Which types each operator takes, and in which profile or extension, for each version."""

from itertools import product

from tosa_ref.ir.dtypes import DType
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import CONTROL_FLOW, INDEXING, Op

Signature = tuple[DType, ...]

# A row is the types of `signature`, joined by commas; a slash lists alternatives. It needs what
# its types need, unless it names something else after a colon.
_INTS, _FLOATS, _FP8 = "int8/int16/int32", "fp16/bf16/fp32", "fp8e4m3/fp8e5m2"
_STORED = f"bool {_INTS}:any {_FLOATS} {_FP8}"
_ROWS = {
    "ARGMAX MAX_POOL2D": f"int8 int16:int16 {_FLOATS} {_FP8}",
    "AVG_POOL2D": f"int8,int32 int16,int32:int16 fp16,fp16 {_FLOATS},fp32 {_FP8},fp16",
    "CONV2D CONV3D DEPTHWISE_CONV2D FULLY_CONNECTED TRANSPOSE_CONV2D": (
        "int8,int8/int4,int32 int16,int8,int48 fp16,fp16,fp16/fp32 bf16,bf16,fp32 fp32,fp32,fp32 "
        "fp8e4m3,fp8e4m3,fp16 fp8e5m2,fp8e5m2,fp16"
    ),
    "MATMUL": f"int8,int32 int16,int48 fp16,fp16 {_FLOATS},fp32 {_FP8},fp16",
    "FFT2D RFFT2D": "fp32:fft",
    "CLAMP": f"int8 int16:int16 {_FLOATS}",
    "CEIL COS ERF EXP FLOOR LOG POW RECIPROCAL REDUCE_PRODUCT RSQRT SIGMOID SIN TANH": _FLOATS,
    "ADD SUB": f"int32:any {_FLOATS}",
    "MUL": f"int8/int16 int32:any {_FLOATS}",
    "INTDIV": "int32:any",
    "CLZ": "int32",
    "ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_NOT BITWISE_OR BITWISE_XOR": _INTS,
    "LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT": f"{_INTS}:any",
    "LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGICAL_XOR REDUCE_ALL REDUCE_ANY": "bool",
    "ABS EQUAL GREATER GREATER_EQUAL MAXIMUM MINIMUM REDUCE_SUM": f"int32 {_FLOATS}",
    "NEGATE REDUCE_MAX REDUCE_MIN": f"{_INTS} {_FLOATS}",
    "TABLE": "int8 int16:int16",
    "SELECT": f"bool {_INTS} {_FLOATS}",
    "CONCAT": f"bool int8/int32 int16:int16 {_FLOATS} {_FP8}",
    "PAD RESHAPE REVERSE SLICE TILE TRANSPOSE": f"bool {_INTS} {_FLOATS} {_FP8}",
    "GATHER SCATTER": f"{_INTS}/{_FLOATS}/{_FP8},int32",
    "RESIZE": f"int8 int16:int16 {_FLOATS}",
    "CAST": (
        f"bool,{_INTS} {_INTS},bool int8,int16/int32 int16,int8/int32 int32,int8/int16 "
        f"{_INTS},{_FLOATS} {_FLOATS},{_INTS} fp16/bf16,fp32 fp32,fp16/bf16 "
        f"{_FLOATS},{_FP8} {_FP8},{_FLOATS}"
    ),
    "RESCALE": f"{_INTS}/int48,{_INTS}",
    "CONST IDENTITY": f"{_STORED} int4/int48",
    "CONST_SHAPE": "shape",
    "VARIABLE VARIABLE_READ VARIABLE_WRITE": "int8:INT+variable fp16/fp32:FP+variable",
    "COND_IF WHILE_LOOP": ":controlflow",
    "CUSTOM": ":any",
}
_NEW_IN_1_0 = {Op.SIN, Op.COS, Op.CONST_SHAPE, Op.VARIABLE, Op.VARIABLE_READ, Op.VARIABLE_WRITE}
_SHAPE_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.INTDIV, Op.CONCAT, Op.REVERSE, Op.CONST)
_BY_LABEL = {dtype.label: dtype for dtype in DType}
_EXTENSION = {"int4": "int4", "int48": "int16"} | {x: x for x in ("bf16", "fp8e4m3", "fp8e5m2")}


def _implied(types: Signature) -> frozenset[str]:
    needs = {_EXTENSION[dtype.label] for dtype in types if dtype.label in _EXTENSION}
    if any(dtype.is_float for dtype in types):
        needs.add("FP")
    elif any(dtype.is_int for dtype in types):
        needs.add("INT")
    return frozenset(needs)


def _parsed(text: str) -> dict[Signature, frozenset[str]]:
    rows = {}
    for row in text.split():
        columns, _, needs = row.partition(":")
        for labels in product(*(column.split("/") for column in columns.split(",") if column)):
            types = tuple(_BY_LABEL[label] for label in labels)
            rows[types] = frozenset(needs.split("+")) - {"any"} if needs else _implied(types)
    return rows


def _rows_0_80(op: str) -> dict[Signature, frozenset[str]]:
    """BI is all that is not float, and MI is everything. The wire format adapts convolutions."""
    absent = {DType.FP8E4M3, DType.FP8E5M2}
    if op == Op.IDENTITY:
        absent |= {DType.INT4, DType.INT48}
    rows = [*_ALL[op], *([(DType.SHAPE,)] if op in _SHAPE_ARITHMETIC else [])]
    return {
        types: frozenset(["MI"] if any(dtype.is_float for dtype in types) else [])
        for types in rows
        if absent.isdisjoint(types)
    }


_ALL = {op: _parsed(text) for ops, text in _ROWS.items() for op in ops.split()}

SUPPORT = {
    "1.0": {op: rows for op, rows in _ALL.items() if op != Op.FULLY_CONNECTED},
    "0.80": {op: _rows_0_80(op) for op in _ALL if op not in _NEW_IN_1_0},
}
"""For each version, operator and signature, the profiles and extensions that a target must have."""


def signature(node: Node) -> Signature:
    """The types that choose a row: the first data operand's, then any that it does not decide."""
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
