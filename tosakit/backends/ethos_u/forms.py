"""Equal forms for operators that an Ethos-U lacks."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from lowering.build import rebuilt, reshape
from lowering.value import Value, concat, operator
from tosa_ref import DType, Node
from tosa_ref.ir.operators import CONVOLUTIONS, Op
from tosakit.backends.ethos_u.limits import MAX_STRIDE

# A GATHER of constant indices becomes slices only if it takes no more than this many.
_MAX_GATHER_SLICES = 256


def convolution_substitute(node: Node) -> Node | None:
    """A float convolution that the NPU lacks, by way of one that it has."""
    if node.op not in CONVOLUTIONS:
        return None
    x, weight, bias = map(Value, node.inputs)
    if weight.array is None:
        return None
    attrs = node.attrs
    if node.op == Op.TRANSPOSE_CONV2D:
        return _transposed_as_conv2d(x, weight, bias, attrs["stride"], attrs["out_pad"]).node
    pad, stride, dilation = (attrs[name] for name in ("pad", "stride", "dilation"))
    if node.op == Op.CONV2D or node.op == Op.DEPTHWISE_CONV2D:
        return _conv2d_with_any_stride(node.op, x, weight, bias, pad, stride, dilation).node
    # CONV3D becomes CONV2D: the kernel's depth joins the channels, and the output's the batch.
    x = x.pad_axis(1, *pad[:2])
    taps = [x.strided(1, k * dilation[0], node.shape[1], stride[0]) for k in range(weight.shape[1])]
    images = concat(taps, -1).reshape(-1, *x.shape[2:4], len(taps) * x.shape[4])
    weight = weight.move(1, 3).reshape(weight.shape[0], *weight.shape[2:4], -1)
    y = _conv2d_with_any_stride(Op.CONV2D, images, weight, bias, pad[2:], stride[1:], dilation[1:])
    return y.reshape(*node.shape).node


def _conv2d_with_any_stride(
    op: str,
    x: Value,
    weight: Value,
    bias: Value,
    pad: tuple[int, ...],
    stride: tuple[int, ...],
    dilation: tuple[int, ...],
) -> Value:
    """The NPU takes a long stride only on a CONV2D that is neither padded nor dilated.

    Any other convolution runs at a shorter stride, and the extra outputs are dropped.
    """
    if max(stride) <= MAX_STRIDE:
        return operator(op, x, weight, bias, pad=pad, stride=stride, dilation=dilation)
    if op == Op.CONV2D and max(dilation) == 1:
        x = x.pad([(0, 0), (pad[0], pad[1]), (pad[2], pad[3]), (0, 0)])
        return operator(op, x, weight, bias, pad=(0, 0, 0, 0), stride=stride, dilation=dilation)
    supported_stride = [
        max(n for n in range(1, MAX_STRIDE + 1) if step % n == 0) for step in stride
    ]
    y = operator(op, x, weight, bias, pad=pad, stride=supported_stride, dilation=dilation)
    for axis, skip in enumerate((step // n for step, n in zip(stride, supported_stride)), start=1):
        y = y.strided(axis, 0, (y.shape[axis] - 1) // skip + 1, skip)
    return y


def _transposed_as_conv2d(
    x: Value, weight: Value, bias: Value, stride: tuple[int, ...], out_pad: tuple[int, ...]
) -> Value:
    """A transposed convolution, as a mirrored CONV2D on an input with zeros between its pixels."""
    for axis, step in enumerate(stride, start=1):
        length = x.shape[axis]
        rows = x.reshape(math.prod(x.shape[:axis]), length, 1, -1).pad_axis(2, 0, step - 1)
        x = rows.reshape(*x.shape_with(axis, length * step)).narrow(
            axis, 0, (length - 1) * step + 1
        )
        weight = weight.apply(Op.REVERSE, axis=axis)
    pad = [amount + weight.shape[1 + side // 2] - 1 for side, amount in enumerate(out_pad)]
    return operator(Op.CONV2D, x, weight, bias, pad=pad, stride=(1, 1), dilation=(1, 1))


def integer_substitute(node: Node) -> Node | None:
    """An integer operator that the NPU lacks, by way of others."""
    if node.op not in _FORMS or not node.dtype.is_int:
        return None
    value = _FORMS[node.op](node, *map(Value, node.inputs))
    return None if value is None else value.node


def concatenated(parts: list[Value], axis: int) -> Value:
    # Arm's profile check refuses CONCAT of int16.
    dtype = parts[0].dtype
    carrier = DType.INT32 if dtype is DType.INT16 and len(parts) > 1 else dtype
    return concat([part.cast(carrier) for part in parts], axis).cast(dtype)


def with_merged_axes(node: Node, rank: int) -> Node | None:
    """A SLICE with neighbouring axes merged where they can be, down to this rank."""
    x = node.inputs[0]
    axes = list(zip(x.shape, node.attrs["start"], node.shape))
    at = 0
    while len(axes) > rank and at + 1 < len(axes):
        (whole, start, size), (inner_whole, inner_start, inner_size) = axes[at : at + 2]
        if size == 1 or inner_size == inner_whole:
            merged = (whole * inner_whole, start * inner_whole + inner_start, size * inner_size)
            axes[at : at + 2] = [merged]
        else:
            at += 1
    if len(axes) == x.rank:
        return None
    shape, starts, sizes = zip(*axes)
    return reshape(rebuilt(node, (reshape(x, shape),), start=starts, size=sizes), node.shape)


def _padded_pool(node: Node, x: Value) -> Value:
    """A max pool with its padding as a separate PAD, after which it may have any stride."""
    top, bottom, left, right = node.attrs["pad"]
    x = x.pad([(0, 0), (top, bottom), (left, right), (0, 0)], x.dtype.limits[0])
    return Value(rebuilt(node, (x.node,), pad=(0, 0, 0, 0)))


def _in_halves(node: Node, x: Value) -> Value:
    """A TRANSPOSE or REDUCE_SUM that is too large, as two on the halves of an axis."""
    axis = int(np.argmax(x.shape))
    if node.op == Op.REDUCE_SUM and x.shape[axis] <= node.size:
        axis = int(np.argmax(node.shape))
    half = x.shape[axis] // 2
    pieces = (x.narrow(axis, 0, half), x.narrow(axis, half, x.shape[axis] - half))
    first, second = (Value(rebuilt(node, (piece.node,))) for piece in pieces)
    if node.op == Op.TRANSPOSE:
        return concatenated([first, second], node.attrs["perms"].index(axis))
    return first + second if axis == node.attrs["axis"] else concatenated([first, second], axis)


def _reverse_as_an_image(node: Node, x: Value) -> Value:
    axis = node.attrs["axis"]
    image = x.reshape(1, math.prod(x.shape[:axis]), x.shape[axis], -1)
    return image.apply(Op.REVERSE, axis=2).reshape(*x.shape)


def _argmax_of_rows(node: Node, x: Value) -> Value | None:
    axis = node.attrs["axis"]
    rows = x.move(axis, -1).reshape(-1, x.shape[axis])
    return None if rows.node is x.node else rows.apply(Op.ARGMAX, axis=1).reshape(*node.shape)


def _gather_by_slices(node: Node, values: Value, indices: Value) -> Value | None:
    known = indices.array
    if (
        known is None
        or (known != known[0]).any()
        or not 0 <= known.min() <= known.max() < values.shape[1]
    ):
        return None
    row = known[0].tolist()
    cuts = [0, *(at for at in range(1, len(row)) if row[at] != row[at - 1] + 1), len(row)]
    if len(cuts) > _MAX_GATHER_SLICES:
        return None
    return concatenated(
        [values.narrow(1, row[start], end - start) for start, end in pairwise(cuts)], 1
    )


_FORMS: dict[str, Callable[..., Value | None]] = {
    Op.MAX_POOL2D: _padded_pool,
    Op.TRANSPOSE: _in_halves,
    Op.REDUCE_SUM: _in_halves,
    Op.REVERSE: _reverse_as_an_image,
    Op.ARGMAX: _argmax_of_rows,
    Op.GATHER: _gather_by_slices,
}
