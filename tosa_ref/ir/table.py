"""The operator table, and `make`, which builds a checked node from it."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from tosa_ref.errors import TosaError
from tosa_ref.ir import inference as infer
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.nodes import Node, TensorType
from tosa_ref.ir.operators import COMPARISONS, CONSTANTS, Op

Attrs = Mapping[str, Any]
REQUIRED: Any = object()
"""Stands in place of the default of an attribute that has none."""
CHOICES = {
    "nan_mode": ("PROPAGATE", "IGNORE"),
    "mode": ("NEAREST", "BILINEAR"),
    "rounding_mode": ("SINGLE_ROUND", "INEXACT_ROUND", "DOUBLE_ROUND"),
}
"""The values of each enum attribute, in the order in which a file numbers them from 1."""


class Operand(NamedTuple):
    """An attribute in the IR that a TOSA 1.0 file passes as a tensor, such as a zero point.

    `dtype` gives that tensor's type, from the operator's inputs and attributes.
    """

    kind: Literal["number", "array", "shape"]
    dtype: Callable[[Sequence[Node], Attrs], DType]


@dataclass(frozen=True)
class Operator:
    """What `make` knows of an operator.

    arity: the number of tensor inputs, or None if any number will do.
    infer: checks the inputs and attributes, and gives the result's type or types.
    attrs: each attribute's default, which may be a function of the first input's type.
    operands: the attributes that a TOSA 1.0 file passes as tensors, in the file's order.
    """

    name: str
    arity: int | None
    infer: Callable[..., TensorType | tuple[TensorType, ...]]
    attrs: Attrs
    operands: Mapping[str, Operand]
    composite: bool = False


OPERATORS: dict[str, Operator] = {}


def _declare(
    ops: Op | Iterable[str], arity: int | None, rule: Callable[..., Any], **attrs: Any
) -> None:
    """Declare operators. Each keyword is an attribute, with its default, REQUIRED or an Operand."""
    operands = {name: value for name, value in attrs.items() if isinstance(value, Operand)}
    for name, operand in operands.items():
        attrs[name] = 0 if operand.kind == "number" else REQUIRED
    for op in [ops] if isinstance(ops, Op) else ops:
        OPERATORS[op] = Operator(op, arity, rule, attrs, operands)


def _accumulator(dtype: DType) -> DType:
    return DType.FP32 if dtype in (DType.FP16, DType.BF16) else infer.product_type(dtype)


def _pool_accumulator(dtype: DType) -> DType:
    return DType.INT32 if dtype.is_int else _accumulator(dtype)


def _matmul_type(dtype: DType) -> DType:
    return DType.FP32 if dtype is DType.BF16 else infer.product_type(dtype)


def _constant(value: Array) -> TensorType:
    raise TosaError("constants are built with const()")


# Numbers, such as zero points, that have the type of the first or the second input.
_LIKE_FIRST = Operand("number", lambda inputs, _: inputs[0].dtype)
_LIKE_SECOND = Operand("number", lambda inputs, _: inputs[1].dtype)
_SHAPE = Operand("shape", lambda *_: DType.SHAPE)
# Groups of attributes that several operators share.
_NAN_MODE = {"nan_mode": "PROPAGATE"}
_WINDOW = dict.fromkeys(("kernel", "stride", "pad"), REQUIRED)
_WEIGHTED = {
    "input_zp": _LIKE_FIRST,
    "weight_zp": _LIKE_SECOND,
    "acc_type": _accumulator,
    "local_bound": False,
}
_CONV = dict.fromkeys(("pad", "stride", "dilation"), REQUIRED) | _WEIGHTED

_declare(Op.ARGMAX, 1, infer.argmax, axis=REQUIRED, **_NAN_MODE)
_declare(
    Op.AVG_POOL2D,
    1,
    infer.pool,
    **_WINDOW,
    input_zp=_LIKE_FIRST,
    output_zp=_LIKE_FIRST,
    acc_type=_pool_accumulator,
)
_declare(Op.MAX_POOL2D, 1, infer.pool, **_WINDOW, **_NAN_MODE)
_declare(Op.CONV2D, 3, partial(infer.conv, 4), **_CONV)
_declare(Op.CONV3D, 3, partial(infer.conv, 5), **_CONV)
_declare(Op.DEPTHWISE_CONV2D, 3, infer.depthwise_conv, **_CONV)
_declare(
    Op.TRANSPOSE_CONV2D, 3, infer.transpose_conv, out_pad=REQUIRED, stride=REQUIRED, **_WEIGHTED
)
_declare(Op.FULLY_CONNECTED, 3, infer.fully_connected, **_WEIGHTED)
_declare(Op.MATMUL, 2, infer.matmul, a_zp=_LIKE_FIRST, b_zp=_LIKE_SECOND, out_type=_matmul_type)
_declare(Op.FFT2D, 2, infer.fft, inverse=False, local_bound=False)
_declare(Op.RFFT2D, 1, infer.fft, local_bound=False)
_declare([Op.ABS, Op.CEIL, Op.FLOOR, Op.IDENTITY, Op.RECIPROCAL, Op.RSQRT], 1, infer.unary)
_declare([Op.COS, Op.ERF, Op.EXP, Op.LOG, Op.SIGMOID, Op.SIN, Op.TANH], 1, infer.unary)
_declare([Op.BITWISE_NOT, Op.CLZ, Op.LOGICAL_NOT], 1, infer.unary)
_declare([Op.ADD, Op.SUB, Op.INTDIV, Op.POW], 2, infer.binary)
_declare([Op.BITWISE_AND, Op.BITWISE_OR, Op.BITWISE_XOR], 2, infer.binary)
_declare([Op.LOGICAL_AND, Op.LOGICAL_OR, Op.LOGICAL_XOR], 2, infer.binary)
_declare([Op.LOGICAL_LEFT_SHIFT, Op.LOGICAL_RIGHT_SHIFT], 2, infer.binary)
_declare(Op.ARITHMETIC_RIGHT_SHIFT, 2, infer.binary, round=False)
_declare([Op.MAXIMUM, Op.MINIMUM], 2, infer.binary, **_NAN_MODE)
_declare(COMPARISONS, 2, infer.comparison)
_declare(Op.MUL, 2, infer.mul, shift=Operand("number", lambda *_: DType.INT8))
_declare(Op.SELECT, 3, infer.select)
_declare(Op.CLAMP, 1, infer.clamp, min_val=REQUIRED, max_val=REQUIRED, **_NAN_MODE)
_declare(Op.NEGATE, 1, infer.negate, input_zp=_LIKE_FIRST, output_zp=_LIKE_FIRST)
_declare(Op.TABLE, 1, infer.table, table=Operand("array", _LIKE_FIRST.dtype))
_declare(
    [Op.REDUCE_ALL, Op.REDUCE_ANY, Op.REDUCE_PRODUCT, Op.REDUCE_SUM],
    1,
    infer.reduction,
    axis=REQUIRED,
)
_declare([Op.REDUCE_MAX, Op.REDUCE_MIN], 1, infer.reduction, axis=REQUIRED, **_NAN_MODE)
_declare(Op.CONCAT, None, infer.concat, axis=REQUIRED)
_declare(Op.PAD, 1, infer.pad, padding=_SHAPE, pad_const=_LIKE_FIRST)
_declare(Op.RESHAPE, 1, infer.reshape, shape=_SHAPE)
_declare(Op.REVERSE, 1, infer.reverse, axis=REQUIRED)
_declare(Op.SLICE, 1, infer.slice_, start=_SHAPE, size=_SHAPE)
_declare(Op.TILE, 1, infer.tile, multiples=_SHAPE)
_declare(Op.TRANSPOSE, 1, infer.transpose, perms=REQUIRED)
_declare(Op.GATHER, 2, infer.gather)
_declare(Op.SCATTER, 3, infer.scatter)
_declare(Op.RESIZE, 1, infer.resize, scale=_SHAPE, offset=_SHAPE, border=_SHAPE, mode="NEAREST")
_declare(Op.CAST, 1, infer.cast, out_type=REQUIRED)
_declare(
    Op.RESCALE,
    1,
    infer.rescale,
    multiplier=Operand("array", lambda _, attrs: DType.INT32 if attrs["scale32"] else DType.INT16),
    shift=Operand("array", lambda *_: DType.INT8),
    input_zp=_LIKE_FIRST,
    output_zp=Operand("number", lambda _, attrs: attrs["out_type"]),
    out_type=REQUIRED,
    scale32=True,
    rounding_mode="SINGLE_ROUND",
    per_channel=False,
    input_unsigned=False,
    output_unsigned=False,
)
_declare(CONSTANTS, 0, _constant, value=REQUIRED)
_declare(Op.COND_IF, None, infer.cond_if, then_graph=REQUIRED, else_graph=REQUIRED)
_declare(Op.WHILE_LOOP, None, infer.while_loop, cond_graph=REQUIRED, body_graph=REQUIRED)
_declare(Op.VARIABLE, 0, infer.variable_write, variable=REQUIRED)
_declare(Op.VARIABLE_WRITE, 1, infer.variable_write, variable=REQUIRED)
_declare(Op.VARIABLE_READ, 0, infer.variable_read, variable=REQUIRED)
_declare(Op.RESULT, 1, infer.result, index=REQUIRED)
_declare(
    Op.CUSTOM,
    None,
    infer.custom,
    operator_name=REQUIRED,
    domain_name="",
    implementation_attrs=b"",
    result_types=REQUIRED,
)

_INTEGER_TUPLES = frozenset(
    "border dilation kernel multiples offset out_pad pad padding perms scale shape size start "
    "stride".split()
)
"""The attributes that may be given as any sequence, and are kept as tuples of ints."""


def define(name: str, infer: Callable[..., TensorType]) -> None:
    """Add a composite operator, which must be expanded before a graph is verified or written.

    `infer` takes the operands and attributes, checks them, and gives the result's type. Its
    parameters thus declare what `make` accepts.
    """
    if name in Op.__members__:
        raise ValueError(f"{name} is a TOSA operator")
    parameters = inspect.signature(infer)

    def checked(*inputs: Node, **attrs: Any) -> TensorType:
        try:
            parameters.bind(*inputs, **attrs)
        except TypeError as error:
            raise TosaError(f"wrong operands or attributes: {error}") from None
        return infer(*inputs, **attrs)

    OPERATORS[name] = Operator(name, None, checked, {}, {}, composite=True)


def make(op: str, /, *inputs: Node, **attrs: Any) -> Node:
    """Build an operator, checking all but what depends on the target.

    An attribute that TOSA passes as a tensor may be given as a node. If that is a shape and is
    not constant, `out_shape` must say what the result's shape will be.
    """
    operator = OPERATORS.get(op)
    if operator is None:
        raise TosaError(f"unknown operator {op!r}")
    op = operator.name
    try:
        if operator.arity not in (None, len(inputs)):
            raise TosaError(f"takes {operator.arity} tensor operands, but has {len(inputs)}")
        dynamic: tuple[str, ...] = ()
        if not operator.composite and (attrs or operator.attrs):
            attrs = _complete_attributes(operator, inputs, attrs)
            dynamic = tuple([name for name in operator.operands if type(attrs[name]) is Node])
        type_ = _infer_dynamic(op, inputs, attrs) if dynamic else operator.infer(*inputs, **attrs)
    except TosaError as error:
        raise TosaError(f"{op}: {error}") from None
    if isinstance(type_, TensorType):
        return Node(op, inputs, attrs, type_.dtype, type_.shape, None, dynamic)
    # An operator with a list of results has no type of its own, so this one is a stand-in.
    return Node(op, inputs, attrs, DType.BOOL, (), type_)


def _complete_attributes(
    operator: Operator, inputs: Sequence[Node], given: Attrs
) -> dict[str, Any]:
    """Fill in the defaults, and convert each attribute to the form that nodes keep it in."""
    attrs = {**operator.attrs, **given}
    if len(attrs) > len(operator.attrs):
        unknown = attrs.keys() - operator.attrs.keys()
        if unknown != {"out_shape"} or not any(type(value) is Node for value in given.values()):
            raise TosaError(f"has no attribute {min(unknown)!r}")
    for name, value in attrs.items():
        if value is REQUIRED:
            raise TosaError(f"attribute {name!r} is missing")
        if name in _INTEGER_TUPLES:
            if type(value) is not Node:
                attrs[name] = tuple(map(int, value))
        elif name in CHOICES:
            if value not in CHOICES[name]:
                raise TosaError(f"{name} must be {' or '.join(CHOICES[name])}, but is {value}")
        elif isinstance(value, np.generic):
            attrs[name] = value.item()
        elif callable(value):
            attrs[name] = value(inputs[0].dtype)
    for name, operand in operator.operands.items():
        if type(attrs[name]) is Node:
            attrs[name] = _value_if_constant(
                name, operand, operand.dtype(inputs, attrs), attrs[name]
            )
        elif operand.kind == "array":
            attrs[name] = _array_of_type(name, operand.dtype(inputs, attrs), attrs[name])
    return attrs


def _array_of_type(name: str, dtype: DType, value: Any) -> Array:
    wide: Array = np.atleast_1d(value)
    if wide.dtype == dtype.numpy:
        return wide
    narrow: Array = wide.astype(dtype.numpy)
    if not np.array_equal(narrow, wide):
        raise TosaError(f"{name} must hold values of {dtype}")
    return narrow


def _value_if_constant(name: str, operand: Operand, dtype: DType, node: Node) -> Any:
    """Check an attribute that was given as a node, and replace a constant one by its value."""
    if node.dtype is not dtype or node.rank != 1 or (operand.kind == "number" and node.size != 1):
        expected = f"{dtype}[{1 if operand.kind == 'number' else 'n'}]"
        raise TosaError(f"{name} must be {expected}, but is {node.type}")
    if node.op not in CONSTANTS:
        return node
    if operand.kind == "array":
        return node.array
    return tuple(node.array.tolist()) if operand.kind == "shape" else node.array.item()


def _infer_dynamic(op: str, inputs: Sequence[Node], attrs: Attrs) -> Any:
    """Infer the type when some attributes are known only at run time; zeros stand in for them."""
    operator, known = OPERATORS[op], dict(attrs)
    for name, operand in operator.operands.items():
        if type(node := attrs[name]) is not Node:
            continue
        if operand.kind == "shape":
            if "out_shape" not in attrs:
                raise TosaError(f"{name} is not constant, so out_shape must be given")
            dtype = inputs[0].dtype
            dtype = infer.resize_type(dtype, attrs["mode"]) if op == Op.RESIZE else dtype
            return TensorType(dtype, attrs["out_shape"])
        known[name] = 0 if operand.kind == "number" else np.broadcast_to(0, node.shape)
    return operator.infer(*inputs, **known)
