"""Convolutions. TOSA's are channels-last, so each is wrapped in transposes that later cancel."""

import math
from collections.abc import Sequence

import numpy as np

from lowering.build import own_scales, quantized_const
from lowering.frontend.torch_operators import aten
from lowering.ops.linear import computable
from lowering.registry import Unsupported, lowers
from lowering.value import Value, concat, corrected, operator, zeros
from tosa_ref.ir.operators import Op

# In integers, groups are merged up to this many input channels. Hardware multiplies about as many
# at once, so the zeros between the blocks cost less than separate convolutions would.
_MERGED_CHANNELS = 32


def per_axis(values: Sequence[int] | int, count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def trimmed(
    x: Value, pads: Sequence[tuple[int, int]], spans: Sequence[int], strides: Sequence[int]
) -> tuple[Value, list[int]]:
    """A channels-last input and its padding, without the ends that no window reads.

    TOSA requires the strides to divide the padded input exactly.
    """
    flat = []
    for axis, ((before, after), span, stride) in enumerate(zip(pads, spans, strides), start=1):
        unread = (x.shape[axis] + before + after - span) % stride
        if unread - after >= x.shape[axis]:
            raise Unsupported("its windows read only padding")
        x = x.narrow(axis, 0, x.shape[axis] - max(0, unread - after))
        flat += [before, max(0, after - unread)]
    return x, flat


def _with_fewer_groups(weight: Value, groups: int) -> tuple[Value, int]:
    """Narrow groups side by side in a block-diagonal weight, and how many groups that leaves."""
    assert weight.array is not None
    outputs, width = weight.shape[0] // groups, weight.shape[-1]
    most = max(1, _MERGED_CHANNELS // width)
    merged = max(count for count in range(1, most + 1) if groups % count == 0)
    if merged == 1:
        return weight, groups
    # Each output channel reads one block of its merged group's input channels.
    own_block = np.arange(weight.shape[0]) // outputs % merged
    reads = own_block[:, None] == np.arange(merged * width) // width
    reads = np.expand_dims(reads, tuple(range(1, weight.rank - 1)))
    values = np.where(reads, np.tile(weight.array, merged), weight.dtype.numpy.type(0))
    scales = own_scales(weight.node)
    scales = None if scales is None else np.tile(scales, merged)
    return Value(quantized_const(values, weight.dtype, scales)), groups // merged


def _channels_last(
    x: Value,
    weight: Value,
    bias: Value,
    stride: list[int],
    pads: list[tuple[int, int]],
    dilation: list[int],
    groups: int,
) -> Value:
    """`x` is [N, *space, C] and `weight` [O, *kernel, C / groups], with two or three space axes."""
    spans = [(k - 1) * d + 1 for k, d in zip(weight.shape[1:-1], dilation)]
    x, pad = trimmed(x, pads, spans, stride)
    attrs = {"pad": pad, "stride": stride, "dilation": dilation}
    channels, outputs = x.shape[-1], weight.shape[0] // groups
    if groups == channels > 1 and x.rank == 4:
        weight = weight.permute(1, 2, 0, 3).reshape(*weight.shape[1:3], channels, outputs)
        return operator(Op.DEPTHWISE_CONV2D, x, weight, bias, **attrs)
    separate = _by_group(x, weight, bias, groups, attrs)
    if groups == 1 or weight.array is None:
        return separate
    merged, fewer = _with_fewer_groups(weight, groups)
    if fewer == groups:
        return separate
    # In floats, the zeros between the blocks would turn another group's infinity or NaN into NaN.
    return corrected(separate, _by_group(x, merged, bias, fewer, attrs))


def _by_group(
    x: Value, weight: Value, bias: Value, groups: int, attrs: dict[str, list[int]]
) -> Value:
    """One convolution for each group."""
    width, outputs = x.shape[-1] // groups, weight.shape[0] // groups
    parts = [
        operator(
            Op.CONV2D if x.rank == 4 else Op.CONV3D,
            x.narrow(-1, group * width, width),
            weight.narrow(0, group * outputs, outputs),
            bias.narrow(0, group * outputs, outputs),
            **attrs,
        )
        for group in range(groups)
    ]
    return concat(parts, -1)


def _convolved(
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: list[int],
    pads: list[tuple[int, int]],
    dilations: list[int],
    groups: int,
) -> Value:
    if x.rank == 3:
        geometry = [1, *strides], [(0, 0), *pads], [1, *dilations]
        return _convolved(x.unsqueeze(2), weight.unsqueeze(2), bias, *geometry, groups).without([2])
    if not x.dtype.is_float:
        raise Unsupported("TOSA has no convolution of integers wider than 16 bits")
    x, weight, bias = computable(x, weight, bias)
    bias = zeros(weight.shape[0], x.dtype) if bias is None else bias
    y = _channels_last(x.move(1, -1), weight.move(1, -1), bias, strides, pads, dilations, groups)
    return y.move(-1, 1)


@lowers(aten.conv1d, aten.conv2d, aten.conv3d)
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] | str = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Value:
    if x.rank < weight.rank:
        return conv(x.unsqueeze(0), weight, bias, stride, padding, dilation, groups).without([0])
    count = weight.rank - 2
    strides, dilations = per_axis(stride, count), per_axis(dilation, count)
    if isinstance(padding, str):
        totals = [(k - 1) * d * (padding == "same") for k, d in zip(weight.shape[2:], dilations)]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        pads = [(amount, amount) for amount in per_axis(padding, count)]
    return _convolved(x, weight, bias, strides, pads, dilations, groups)


def _swap_channels(x: Value, groups: int) -> Value:
    """[G * A, B, ...] as [G * B, A, ...]."""
    y = x.reshape(groups, -1, x.shape[1], math.prod(x.shape[2:])).permute(0, 2, 1, 3)
    return y.reshape(groups * x.shape[1], -1, *x.shape[2:])


def _with_zeros_between(x: Value, axis: int, step: int) -> Value:
    """With `step - 1` zeros after each element along an axis."""
    y = x.reshape(math.prod(x.shape[: axis + 1]), 1, -1).pad_axis(1, 0, step - 1)
    return y.reshape(*x.shape_with(axis, x.shape[axis] * step)) if step > 1 else x


def _transposed2d(
    x: Value, weight: Value, bias: Value | None, strides: list[int], ends: list[tuple[int, int]]
) -> Value:
    """`ends` lengthens or crops each end of the result.

    TRANSPOSE_CONV2D can crop only less than a kernel's length, so a slice crops the rest.
    """
    if x.rank == 3:
        y = _transposed2d(x.unsqueeze(2), weight.unsqueeze(2), bias, [1, *strides], [(0, 0), *ends])
        return y.without([2])
    out_pad = np.maximum(ends, 1 - np.array(weight.shape[2:])[:, None])
    x, weight, bias = computable(x, weight, bias)
    bias = zeros(weight.shape[1], x.dtype) if bias is None else bias
    operands = x.move(1, -1), weight.permute(1, 2, 3, 0), bias
    y = operator(Op.TRANSPOSE_CONV2D, *operands, out_pad=out_pad.reshape(-1), stride=strides)
    return y.pad([(0, 0), *(ends - out_pad).tolist(), (0, 0)]).move(-1, 1)


@lowers(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Sequence[int] = (1,),
    padding: Sequence[int] = (0,),
    output_padding: Sequence[int] = (0,),
    groups: int = 1,
    dilation: Sequence[int] = (1,),
) -> Value:
    if x.rank < weight.rank:
        options = stride, padding, output_padding, groups, dilation
        return conv_transpose(x.unsqueeze(0), weight, bias, *options).without([0])
    count = weight.rank - 2
    strides, crops, extras, dilations = (
        per_axis(values, count) for values in (stride, padding, output_padding, dilation)
    )
    ends = [(-crop, extra - crop) for crop, extra in zip(crops, extras)]
    if count < 3 and groups == max(dilations) == 1 < max(strides):
        return _transposed2d(x, weight, bias, strides, ends)
    # Otherwise it is a plain convolution with the reversed kernel, on the input with zeros between.
    weight, pads = _swap_channels(weight, groups), []
    for axis, ((before, after), step, gap) in enumerate(zip(ends, strides, dilations), start=2):
        x, weight = _with_zeros_between(x, axis, step), weight.apply(Op.REVERSE, axis=axis)
        reach = (weight.shape[axis] - 1) * gap
        before, after = reach + before, reach + after - (step - 1)
        if min(before, after) < 0:
            x, before, after = x.pad_axis(axis, before, after), 0, 0
        pads.append((before, after))
    return _convolved(x, weight, bias, [1] * count, pads, dilations, groups)


@lowers(aten.convolution.default, aten._convolution.default)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *backend_flags: bool,
) -> Value:
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


@lowers(aten.convolution_backward.default)
def convolution_backward(
    gradient: Value,
    x: Value,
    weight: Value,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Value, Value, Value]:
    """The gradients of the input, the weight and the bias."""
    count = weight.rank - 2
    stride, padding, dilation = (per_axis(v, count) for v in (stride, padding, dilation))
    if transposed:
        input_gradient = conv(gradient, weight, None, stride, padding, dilation, groups)
    else:
        geometry = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation)
        unread = [(n + 2 * p - (k - 1) * d - 1) % s for n, k, s, p, d in geometry]
        input_gradient = conv_transpose(
            gradient, weight, None, stride, padding, unread, groups, dilation
        )
    # For the weight, the batch takes the place of the channels, and the gradient is the kernel.
    image, kernel = (gradient, x) if transposed else (x, gradient)
    image = _swap_channels(image.move(1, 0), groups).move(1, 0)
    weight_gradient = conv(image, kernel.move(1, 0), None, dilation, padding, stride, groups).move(
        1, 0
    )
    for axis in range(2, x.rank):
        input_gradient = input_gradient.narrow(axis, 0, x.shape[axis])
        weight_gradient = weight_gradient.narrow(axis, 0, weight.shape[axis])
    return input_gradient, weight_gradient, gradient.wide().sum(0, *range(2, x.rank)).reshape(-1)
