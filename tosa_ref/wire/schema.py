"""The fields of each flatbuffer table, and the numbering of each enum, for each version."""

from dataclasses import dataclass
from functools import cached_property

from tosa_ref.ir.dtypes import DType

Fields = tuple[tuple[str, str], ...]
"""The name and kind of each field of a table, in the order of their slots.

A kind is a scalar (`i32`, `u8`, `bool` and so on), `str`, `bytes`, `union`, or the name of a table
or an enum. A final `[]` makes it a vector. A final `?` marks a scalar whose default is not zero,
and which is therefore always written.
"""

IDENTIFIER = b"TOSA"
ENTRY = "main"


def _fields(text: str) -> Fields:
    """Parse words of the form `name:kind`. A word without a colon is an enum of that name."""
    return tuple((word.split(":")[0], word.split(":")[-1]) for word in text.split())


GRAPH = _fields("version:Version regions:Region[]")
TABLES = {
    "Version": _fields("major:i32? minor:i32? patch:i32? draft:bool?"),
    "Region": _fields("name:str blocks:Block[]"),
    "Block": _fields(
        "name:str operators:Operator[] tensors:Tensor[] inputs:str[] outputs:str[] shapes:Shape[]"
    ),
    "Tensor": _fields(
        "name:str shape:i32[] type:u32 data:bytes variable:bool is_unranked:bool variable_name:str "
        "offset:u64 size:u64 scale_type:u32"
    ),
    "Shape": _fields("name:str rank:u32 data:bytes"),
    "Operator": _fields(
        "op:u32 tag:u8 attribute:union inputs:str[] outputs:str[] location:Location"
    ),
    "Location": _fields("text:str"),
}


@dataclass(frozen=True)
class Schema:
    """One version's numbering. The code of a type or an operator is its index in the list.

    `attributes` gives each operator's tag in the attribute union, and that table's fields.
    """

    version: str
    number: tuple[int, int, int]
    dtypes: list[str]
    ops: list[str]
    attributes: dict[str, tuple[int, Fields]]

    @cached_property
    def opcodes(self) -> dict[str, int]:
        return {op: code for code, op in enumerate(self.ops)}

    @cached_property
    def type_codes(self) -> dict[DType, int]:
        names = DType.__members__
        return {names[name]: code for code, name in enumerate(self.dtypes) if name in names}


def _enum(text: str) -> list[str]:
    """The members of an enum in the order of their codes. Code 0 is always UNKNOWN."""
    return ["UNKNOWN", *text.split()]


_OPS = _enum("""
    ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D
    CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV
    LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL
    POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN
    SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT
    REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER SCATTER RESIZE CAST RESCALE
    CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE
""")
_DTYPES = _enum("BOOL INT4 INT8 INT16 INT32 INT48 FP32 FP16 BF16 SHAPE FP8E4M3 FP8E5M2")

# What TOSA 1.1 appends to these enums, so that an error can name it.
LATER_OPS = dict(enumerate(_enum("""
    MATMUL_T_BLOCK_SCALED CAST_FROM_BLOCK_SCALED CAST_TO_BLOCK_SCALED DIM CONCAT_SHAPE ADD_SHAPE
    SUB_SHAPE MUL_SHAPE SLICE_SHAPE EXP2_SHAPE LOG2_CEIL_SHAPE LOG2_FLOOR_SHAPE MAX_SHAPE MIN_SHAPE
    MOD_SHAPE DIV_CEIL_SHAPE DIV_FLOOR_SHAPE ASSERT_EQUAL_SHAPE CONV2D_BLOCK_SCALED
    MAX_POOL2D_ADAPTIVE AVG_POOL2D_ADAPTIVE RESHAPE_BLOCK_SCALED ROW_GATHER_BLOCK_SCALED ROW_GATHER
    MATMUL_T ARGMIN
""")[1:], len(_OPS)))  # fmt: skip
LATER_DTYPES = dict(
    enumerate(["fp6e2m3", "fp6e3m2", "fp4e2m1", "fp8ue8m0", "int64", "mxint8"], len(_DTYPES))
)

_CUSTOM = "operator_name:str domain_name:str implementation_attrs:bytes"
# In 1.0, an operator's tag in the attribute union equals its opcode.
_FIELDS = {
    "ARGMAX REDUCE_MAX REDUCE_MIN": "axis:i32 nan_mode",
    "AVG_POOL2D": "kernel:i32[] stride:i32[] pad:i32[] acc_type",
    "MAX_POOL2D": "kernel:i32[] stride:i32[] pad:i32[] nan_mode",
    "CONV2D CONV3D DEPTHWISE_CONV2D": (
        "pad:i32[] stride:i32[] dilation:i32[] local_bound:bool acc_type"
    ),
    "TRANSPOSE_CONV2D": "out_pad:i32[] stride:i32[] local_bound:bool acc_type",
    "FFT2D": "inverse:bool local_bound:bool",
    "RFFT2D": "local_bound:bool",
    "CLAMP": "min_val:bytes max_val:bytes nan_mode",
    "ARITHMETIC_RIGHT_SHIFT": "round:bool",
    "MAXIMUM MINIMUM": "nan_mode",
    "REDUCE_ALL REDUCE_ANY REDUCE_PRODUCT REDUCE_SUM CONCAT REVERSE": "axis:i32",
    "TRANSPOSE": "perms:i32[]",
    "RESIZE": "mode",
    "CAST": "input_unsigned:bool",
    "RESCALE": (
        "scale32:bool rounding_mode per_channel:bool input_unsigned:bool output_unsigned:bool"
    ),
    "CUSTOM": _CUSTOM,
    "COND_IF": "then_graph:str else_graph:str",
    "WHILE_LOOP": "cond_graph:str body_graph:str",
}
_FIELDS_BY_OP = {op: _fields(text) for ops, text in _FIELDS.items() for op in ops.split()}

_OPS_0_80 = _enum("""
    ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FULLY_CONNECTED MATMUL MAX_POOL2D
    TRANSPOSE_CONV2D CLAMP UNKNOWN SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR
    BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR
    MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL CLZ EXP FLOOR LOG LOGICAL_NOT NEGATE
    RECIPROCAL RSQRT SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ANY REDUCE_ALL REDUCE_MAX REDUCE_MIN
    REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER SCATTER RESIZE
    CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP FFT2D RFFT2D ERF DIM
""")
_ZERO_POINTS = "input_zp:i32 weight_zp:i32"
# An entry's tag in the attribute union is its position here, counted from 1.
_FIELDS_0_80 = {
    "AVG_POOL2D MAX_POOL2D": (
        "pad:i32[] kernel:i32[] stride:i32[] input_zp:i32 output_zp:i32 acc_type"
    ),
    "CONV2D CONV3D DEPTHWISE_CONV2D": (
        f"pad:i32[] stride:i32[] dilation:i32[] {_ZERO_POINTS} local_bound:bool"
    ),
    "TRANSPOSE_CONV2D": (
        f"out_pad:i32[] stride:i32[] output_shape:i32[] {_ZERO_POINTS} local_bound:bool"
    ),
    "PAD": "padding:i32[] pad_const_int:i32 pad_const_fp:bytes",
    "ARGMAX CONCAT DIM REVERSE REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT "
    "REDUCE_SUM": "axis:i32",
    "RESHAPE": "shape:i32[]",
    "SLICE": "start:i32[] size:i32[]",
    "TILE": "multiples:i32[]",
    "RESIZE": "scale:i16[] offset:i16[] border:i16[] mode",
    "CLAMP": "min_val_int:i32 max_val_int:i32 min_val_fp:bytes max_val_fp:bytes",
    "RESCALE": (
        "input_zp:i32 output_zp:i32 multiplier:i32[] shift:i32[] scale32:bool double_round:bool "
        "per_channel:bool input_unsigned:bool output_unsigned:bool"
    ),
    "MUL": "shift:i32",
    "ARITHMETIC_RIGHT_SHIFT": "round:bool",
    "COND_IF": _FIELDS["COND_IF"],
    "WHILE_LOOP": _FIELDS["WHILE_LOOP"],
    "TRANSPOSE": "perms:i32[]",
    "TABLE": "table:i16[]",
    "MATMUL": "a_zp:i32 b_zp:i32",
    "FULLY_CONNECTED": _ZERO_POINTS,
    "NEGATE": "input_zp:i32 output_zp:i32",
    "CUSTOM": _CUSTOM,
    "FFT2D": _FIELDS["FFT2D"],
    "RFFT2D": _FIELDS["RFFT2D"],
}

SCHEMAS = {
    "1.0": Schema(
        "1.0",
        (1, 0, 0),
        _DTYPES,
        _OPS,
        {op: (code, _FIELDS_BY_OP.get(op, ())) for code, op in enumerate(_OPS)},
    ),
    "0.80": Schema(
        "0.80",
        (0, 80, 0),
        _enum("BOOL UINT8 INT4 INT8 INT16 INT32 INT48 FP32 UINT16 FP16 BF16 SHAPE"),
        _OPS_0_80,
        dict.fromkeys(_OPS_0_80, (0, ()))
        | {
            op: (tag, _fields(text))
            for tag, (ops, text) in enumerate(_FIELDS_0_80.items(), 1)
            for op in ops.split()
        },
    ),
}
