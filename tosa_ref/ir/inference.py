"""The result type of each class of operator, and the checks of its operands and attributes.

A rule takes the operator's tensor operands and attributes, and raises TosaError with the cause.
"""

import math
from collections.abc import Sequence
from typing import Any

from tosa_ref.errors import TosaError
from tosa_ref.ir.dtypes import Array, DType, Shape
from tosa_ref.ir.nodes import Graph, Node, TensorType, Variable

Types = tuple[TensorType, ...]
# The specification sets these, for every level.
_INT8_TABLE_ENTRIES, _INT16_TABLE_ENTRIES = 256, 513
_MAX_RESIZE_NUMERATOR = 2048
_RESIZE_EXTENT_LIMIT = 16384
_PRODUCT_TYPES = {
    DType.INT8: DType.INT32,
    DType.INT16: DType.INT48,
    DType.FP8E4M3: DType.FP16,
    DType.FP8E5M2: DType.FP16,
}


def product_type(dtype: DType) -> DType:
    """The result type of a convolution whose input has this type."""
    return _PRODUCT_TYPES.get(dtype, dtype)


def resize_type(dtype: DType, mode: str) -> DType:
    """Bilinear interpolation of integers gives sums of products, which it does not scale back."""
    return product_type(dtype) if mode == "BILINEAR" and dtype.is_int else dtype


def _check_rank(role: str, node: Node, rank: int) -> None:
    if len(node.shape) != rank:
        raise TosaError(f"{role} must have rank {rank}, but is {node.type}")


def _check_equal(what: str, first: object, second: object) -> None:
    if first != second:
        raise TosaError(f"{what} must be equal, but are {first} and {second}")


def _check_values(name: str, values: Shape, count: int, least: float = -math.inf) -> None:
    if len(values) != count:
        raise TosaError(f"{name} must have {count} values, but has {len(values)}")
    if values and min(values) < least:
        raise TosaError(f"{name} must be at least {least}, but is {list(values)}")


def _check_axis(x: Node, axis: int) -> None:
    if not 0 <= axis < len(x.shape):
        raise TosaError(f"axis {axis} is out of range for {x.type}")


def _check_fits(name: str, value: float, dtype: DType) -> None:
    if dtype.is_int and not (dtype.limits[0] <= value <= dtype.limits[1] and value == int(value)):
        raise TosaError(f"{name} must be a value of {dtype}, but is {value}")


def _check_zero_point(name: str, value: int, dtype: DType, unsigned: bool = False) -> None:
    if value == 0:
        return
    if dtype is DType.INT8:
        if not -128 <= value <= (255 if unsigned else 127):
            raise TosaError(f"{name} must be an 8-bit value, but is {value}")
    elif dtype is not DType.INT16 or not unsigned:
        raise TosaError(f"{name} must be 0 for {dtype}, but is {value}")
    elif abs(value) != 32768:
        raise TosaError(f"{name} must be 0 or 32768 for unsigned int16, but is {value}")


def _output_length(span: int, stride: int, axis: int) -> int:
    """The number of positions from 0 to `span`, both included, that are `stride` apart."""
    if span < 0:
        raise TosaError(f"the result would be empty on axis {axis}")
    if span % stride:
        raise TosaError(f"stride {stride} must divide the distance {span} covered on axis {axis}")
    return span // stride + 1


def _output_extent(x: Node, kernel: Shape, pad: Shape, stride: Shape, dilation: Shape) -> Shape:
    """The spatial sizes of the result of sliding a window over a channels-last tensor."""
    _check_values("pad", pad, 2 * len(kernel), 0)
    _check_values("stride", stride, len(kernel), 1)
    _check_values("dilation", dilation, len(kernel), 1)
    return tuple(
        _output_length(
            size - 1 + pad[2 * i] + pad[2 * i + 1] - (k - 1) * dilation[i], stride[i], i + 1
        )
        for i, (size, k) in enumerate(zip(x.shape[1:], kernel))
    )


def _broadcast(a: Shape, b: Shape) -> Shape:
    if a == b:
        return a
    if len(a) != len(b):
        raise TosaError(f"operands must have equal rank, but have shapes {list(a)} and {list(b)}")
    if any(m != n and m != 1 and n != 1 for m, n in zip(a, b)):
        raise TosaError(f"operands of shapes {list(a)} and {list(b)} do not broadcast")
    return tuple([n if m == 1 else m for m, n in zip(a, b)])


def unary(x: Node) -> TensorType:
    return x.type


def binary(a: Node, b: Node, **_: Any) -> TensorType:
    _check_equal("the operands' types", a.dtype, b.dtype)
    return TensorType(a.dtype, _broadcast(a.shape, b.shape))


def comparison(a: Node, b: Node) -> TensorType:
    return TensorType(DType.BOOL, binary(a, b).shape)


def mul(a: Node, b: Node, shift: int) -> TensorType:
    dtype, shape = binary(a, b)
    if not 0 <= shift <= 63 or (shift and dtype is not DType.INT32):
        allowed = "from 0 to 63" if dtype is DType.INT32 else "0"
        raise TosaError(f"shift must be {allowed} for {dtype}, but is {shift}")
    return TensorType(DType.INT32 if dtype in (DType.INT8, DType.INT16) else dtype, shape)


def select(condition: Node, a: Node, b: Node) -> TensorType:
    if condition.dtype is not DType.BOOL:
        raise TosaError(f"the condition must be bool, but is {condition.dtype}")
    dtype, shape = binary(a, b)
    return TensorType(dtype, _broadcast(condition.shape, shape))


def clamp(x: Node, min_val: float, max_val: float, nan_mode: str) -> TensorType:
    if not min_val <= max_val:
        raise TosaError(f"min_val must be at most max_val, but they are {min_val} and {max_val}")
    _check_fits("min_val", min_val, x.dtype)
    _check_fits("max_val", max_val, x.dtype)
    return x.type


def negate(x: Node, input_zp: int, output_zp: int) -> TensorType:
    _check_zero_point("input_zp", input_zp, x.dtype)
    _check_zero_point("output_zp", output_zp, x.dtype)
    return x.type


def table(x: Node, table: Array) -> TensorType:
    if x.dtype not in (DType.INT8, DType.INT16):
        raise TosaError(f"input must be int8 or int16, but is {x.dtype}")
    if x.dtype is DType.INT8:
        entries, dtype = _INT8_TABLE_ENTRIES, DType.INT8
    else:
        entries, dtype = _INT16_TABLE_ENTRIES, DType.INT32
    if table.shape != (entries,):
        raise TosaError(f"table must have {entries} entries for {x.dtype}, but has {table.size}")
    return TensorType(dtype, x.shape)


def cast(x: Node, out_type: DType) -> TensorType:
    return TensorType(out_type, x.shape)


def rescale(
    x: Node,
    multiplier: Array,
    shift: Array,
    out_type: DType,
    input_zp: int,
    output_zp: int,
    scale32: bool,
    rounding_mode: str,
    per_channel: bool,
    input_unsigned: bool,
    output_unsigned: bool,
) -> TensorType:
    if not (x.dtype.is_int and out_type.is_int):
        raise TosaError(f"input and result must be integers, but are {x.dtype} and {out_type}")
    _check_zero_point("input_zp", input_zp, x.dtype, input_unsigned)
    _check_zero_point("output_zp", output_zp, out_type, output_unsigned)
    if scale32 and x.dtype is DType.INT48:
        raise TosaError("an int48 input needs a 16-bit multiplier, but scale32 is set")
    if rounding_mode == "DOUBLE_ROUND" and not scale32:
        raise TosaError("DOUBLE_ROUND needs a 32-bit multiplier, but scale32 is not set")
    if per_channel and not x.shape:
        raise TosaError("per_channel needs an input of rank 1 or more")
    channels = x.shape[-1] if per_channel else 1
    for name, values in (("multiplier", multiplier), ("shift", shift)):
        if values.shape != (channels,):
            raise TosaError(f"{name} must have shape [{channels}], but has {list(values.shape)}")
    return TensorType(out_type, x.shape)


def _convolution_type(
    x: Node,
    w: Node,
    bias: Node,
    extent: Shape,
    in_channels: int,
    out_channels: int,
    attrs: dict[str, Any],
) -> TensorType:
    """Make the checks that all convolutions share. The channel counts are the weight's."""
    if in_channels != x.shape[-1]:
        raise TosaError(f"weight has {in_channels} input channels, input has {x.shape[-1]}")
    if x.dtype.is_float or w.dtype.is_float:
        _check_equal("the types of input and weight", x.dtype, w.dtype)
    _check_zero_point("input_zp", attrs["input_zp"], x.dtype)
    _check_zero_point("weight_zp", attrs["weight_zp"], w.dtype)
    dtype = product_type(x.dtype)
    if bias.dtype is not dtype or bias.shape not in ((out_channels,), (1,)):
        raise TosaError(f"bias must be {dtype}[{out_channels}] or {dtype}[1], but is {bias.type}")
    return TensorType(dtype, (x.shape[0], *extent, out_channels))


def conv(rank: int, x: Node, w: Node, bias: Node, **attrs: Any) -> TensorType:
    _check_rank("input", x, rank)
    _check_rank("weight", w, rank)
    extent = _output_extent(x, w.shape[1:-1], attrs["pad"], attrs["stride"], attrs["dilation"])
    return _convolution_type(x, w, bias, extent, w.shape[-1], w.shape[0], attrs)


def depthwise_conv(x: Node, w: Node, bias: Node, **attrs: Any) -> TensorType:
    _check_rank("input", x, 4)
    _check_rank("weight", w, 4)
    extent = _output_extent(x, w.shape[:2], attrs["pad"], attrs["stride"], attrs["dilation"])
    return _convolution_type(x, w, bias, extent, w.shape[2], w.shape[2] * w.shape[3], attrs)


def fully_connected(x: Node, w: Node, bias: Node, **attrs: Any) -> TensorType:
    _check_rank("input", x, 2)
    _check_rank("weight", w, 2)
    return _convolution_type(x, w, bias, (), w.shape[1], w.shape[0], attrs)


def transpose_conv(
    x: Node, w: Node, bias: Node, out_pad: Shape, stride: Shape, **attrs: Any
) -> TensorType:
    _check_rank("input", x, 4)
    _check_rank("weight", w, 4)
    _check_values("stride", stride, 2, 1)
    _check_values("out_pad", out_pad, 4)
    extent = []
    for axis in (1, 2):
        kernel, pads = w.shape[axis], out_pad[2 * axis - 2 : 2 * axis]
        _check_values(f"out_pad of axis {axis}", pads, 2, 1 - kernel)
        span = (x.shape[axis] - 1) * stride[axis - 1] + sum(pads) + kernel - 1
        extent.append(_output_length(span, 1, axis))
    return _convolution_type(x, w, bias, tuple(extent), w.shape[3], w.shape[0], attrs)


def pool(
    x: Node,
    kernel: Shape,
    stride: Shape,
    pad: Shape,
    input_zp: int = 0,
    output_zp: int = 0,
    **_: Any,
) -> TensorType:
    _check_rank("input", x, 4)
    _check_values("kernel", kernel, 2, 1)
    extent = _output_extent(x, kernel, pad, stride, (1, 1))
    if max(pad[:2]) >= kernel[0] or max(pad[2:]) >= kernel[1]:
        raise TosaError(f"pad must be less than the kernel {list(kernel)}, but is {list(pad)}")
    _check_zero_point("input_zp", input_zp, x.dtype)
    _check_zero_point("output_zp", output_zp, x.dtype)
    return TensorType(x.dtype, (x.shape[0], *extent, x.shape[3]))


def matmul(a: Node, b: Node, a_zp: int, b_zp: int, out_type: DType) -> TensorType:
    _check_rank("A", a, 3)
    _check_rank("B", b, 3)
    _check_equal("the types of A and B", a.dtype, b.dtype)
    _check_equal("the batch sizes of A and B", a.shape[0], b.shape[0])
    _check_equal("the columns of A and the rows of B", a.shape[2], b.shape[1])
    _check_zero_point("a_zp", a_zp, a.dtype)
    _check_zero_point("b_zp", b_zp, b.dtype)
    return TensorType(out_type, (*a.shape[:2], b.shape[2]))


def fft(real: Node, imaginary: Node | None = None, **_: Any) -> Types:
    _check_rank("input", real, 3)
    batch, height, width = real.shape
    if height & (height - 1) or width & (width - 1):
        raise TosaError(f"height and width must be powers of two, but are {height} and {width}")
    if imaginary is None:
        return (TensorType(real.dtype, (batch, height, width // 2 + 1)),) * 2
    _check_equal("the real and imaginary types", real.type, imaginary.type)
    return (real.type,) * 2


def reduction(x: Node, axis: int, **_: Any) -> TensorType:
    _check_axis(x, axis)
    return TensorType(x.dtype, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))


def argmax(x: Node, axis: int, nan_mode: str) -> TensorType:
    _check_axis(x, axis)
    return TensorType(DType.INT32, x.shape[:axis] + x.shape[axis + 1 :])


def concat(*parts: Node, axis: int) -> TensorType:
    if not parts:
        raise TosaError("there must be at least one operand")
    first = parts[0]
    # Scalars may be joined along axis 0, as TOSA 0.80 does to build a shape.
    if first.shape or axis:
        _check_axis(first, axis)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for part in parts:
        _check_equal("the operands' types", first.dtype, part.dtype)
        if (part.rank, part.shape[:axis], part.shape[axis + 1 :]) != (first.rank, before, after):
            raise TosaError(f"{first.type} and {part.type} may differ only on axis {axis}")
    length = sum(part.shape[axis] for part in parts) if first.shape else len(parts)
    return TensorType(first.dtype, (*before, length, *after))


def pad(x: Node, padding: Shape, pad_const: float) -> TensorType:
    _check_values("padding", padding, 2 * x.rank, 0)
    _check_fits("pad_const", pad_const, x.dtype)
    return TensorType(x.dtype, tuple(map(sum, zip(padding[::2], x.shape, padding[1::2]))))


def reshape(x: Node, shape: Shape) -> TensorType:
    if math.prod(shape) != x.size or (shape and min(shape) < 0):
        raise TosaError(f"shape {list(shape)} does not hold the {x.size} elements of {x.type}")
    return TensorType(x.dtype, shape)


def reverse(x: Node, axis: int) -> TensorType:
    _check_axis(x, axis)
    return x.type


def slice_(x: Node, start: Shape, size: Shape) -> TensorType:
    _check_values("start", start, x.rank, 0)
    _check_values("size", size, x.rank, 1)
    if any(first + count > length for first, count, length in zip(start, size, x.shape)):
        raise TosaError(f"start {list(start)} and size {list(size)} reach outside {x.type}")
    return TensorType(x.dtype, size)


def tile(x: Node, multiples: Shape) -> TensorType:
    _check_values("multiples", multiples, x.rank, 1)
    return TensorType(x.dtype, tuple([m * n for m, n in zip(multiples, x.shape)]))


def transpose(x: Node, perms: Shape) -> TensorType:
    if sorted(perms) != list(range(x.rank)):
        raise TosaError(f"perms must order the {x.rank} axes of {x.type}, but is {list(perms)}")
    return TensorType(x.dtype, tuple([x.shape[axis] for axis in perms]))


def gather(values: Node, indices: Node) -> TensorType:
    _check_rank("values", values, 3)
    _check_rank("indices", indices, 2)
    if indices.dtype not in (DType.INT32, DType.INT64):
        raise TosaError(f"indices must be int32, but are {indices.dtype}")
    _check_equal("the batch sizes of values and indices", values.shape[0], indices.shape[0])
    return TensorType(values.dtype, (*indices.shape, values.shape[2]))


def scatter(values: Node, indices: Node, updates: Node) -> TensorType:
    if (expected := gather(values, indices)) != updates.type:
        raise TosaError(f"input must be {expected}, but is {updates.type}")
    return values.type


def resize(x: Node, scale: Shape, offset: Shape, border: Shape, mode: str) -> TensorType:
    _check_rank("input", x, 4)
    _check_values("scale", scale, 4, 1)
    _check_values("offset", offset, 2)
    _check_values("border", border, 2)
    extent = []
    for i, (up, down) in enumerate((scale[:2], scale[2:])):
        for name, value, low, high in (
            ("the scale's numerator", up, 1, _MAX_RESIZE_NUMERATOR),
            ("the scale's denominator", down, 1, 16 * up - 1),
            ("offset", offset[i], -up, 16 * up - 1),
            ("border", border[i], -16 * up, up - 1),
        ):
            if not low <= value <= high:
                raise TosaError(f"{name} must be from {low} to {high} on axis {i + 1}, not {value}")
        extent.append(
            _output_length((x.shape[i + 1] - 1) * up - offset[i] + border[i], down, i + 1)
        )
    if (largest := max(*extent, *x.shape[1:3])) >= _RESIZE_EXTENT_LIMIT:
        raise TosaError(
            f"heights and widths must be below {_RESIZE_EXTENT_LIMIT}, but one is {largest}"
        )
    return TensorType(resize_type(x.dtype, mode), (x.shape[0], *extent, x.shape[3]))


def _check_ports(what: str, nodes: Sequence[Node], expected: Sequence[Node]) -> Types:
    have, want = (tuple(node.type for node in group) for group in (nodes, expected))
    if have != want:
        have_text, want_text = (", ".join(map(str, types)) for types in (have, want))
        raise TosaError(f"{what} must be ({want_text}), but are ({have_text})")
    return want


def _check_condition(nodes: Sequence[Node]) -> None:
    if [(node.dtype, node.size) for node in nodes] != [(DType.BOOL, 1)]:
        found = ", ".join(str(node.type) for node in nodes)
        raise TosaError(f"the condition must be one bool, but is ({found})")


def cond_if(*operands: Node, then_graph: Graph, else_graph: Graph) -> Types:
    _check_condition(operands[:1])
    _check_ports("the inputs of then_graph", then_graph.inputs, operands[1:])
    _check_ports("the inputs of else_graph", else_graph.inputs, operands[1:])
    return _check_ports("the outputs of else_graph", else_graph.outputs, then_graph.outputs)


def while_loop(*operands: Node, cond_graph: Graph, body_graph: Graph) -> Types:
    _check_condition(cond_graph.outputs)
    _check_ports("the inputs of cond_graph", cond_graph.inputs, operands)
    _check_ports("the inputs of body_graph", body_graph.inputs, operands)
    return _check_ports("the outputs of body_graph", body_graph.outputs, operands)


def custom(*_: Node, result_types: Types, **attrs: Any) -> Types:
    return tuple(result_types)


def result(source: Node, index: int) -> TensorType:
    if not 0 <= index < len(source.results or ()):
        raise TosaError(f"{source.op} has no result {index}")
    return (source.results or ())[index]


def variable_read(variable: Variable) -> TensorType:
    return variable.type


def variable_write(*written: Node, variable: Variable) -> Types:
    for x in written:
        _check_equal(
            f"the types of variable {variable.name!r} and its value", variable.type, x.type
        )
    return ()
