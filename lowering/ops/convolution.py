"""Convolutions. TOSA's are channels-last, so each is wrapped in transposes that later cancel."""

from collections.abc import Sequence

import torch

from lowering.registry import Unsupported, lowers
from lowering.value import Value, concat, operator, zeros

aten = torch.ops.aten


def per_axis(values: Sequence[int] | int, count: int) -> list[int]:
    values = [values] if isinstance(values, int) else list(values)
    return values * count if len(values) == 1 else values


def trimmed(
    x: Value, pads: Sequence[tuple[int, int]], spans: Sequence[int], strides: Sequence[int]
) -> tuple[Value, list[int]]:
    """A channels-last input and padding that the strides divide exactly, as TOSA demands."""
    flat = []
    for axis, ((before, after), span, stride) in enumerate(zip(pads, spans, strides), start=1):
        unread = (x.shape[axis] + before + after - span) % stride
        if unread - after >= x.shape[axis]:
            raise Unsupported("its windows read only padding")
        x = x.narrow(axis, 0, x.shape[axis] - max(0, unread - after))
        flat += [before, max(0, after - unread)]
    return x, flat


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
        return operator("DEPTHWISE_CONV2D", x, weight, bias, **attrs)
    width = channels // groups
    parts = [
        operator(
            "CONV2D" if x.rank == 4 else "CONV3D",
            x.narrow(-1, group * width, width),
            weight.narrow(0, group * outputs, outputs),
            bias.narrow(0, group * outputs, outputs),
            **attrs,
        )
        for group in range(groups)
    ]
    return concat(parts, -1)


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
    if count == 1:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        strides, dilations, pads = [1, *strides], [1, *dilations], [(0, 0), *pads]
    bias = zeros(weight.shape[0], x.dtype) if bias is None else bias
    y = _channels_last(x.move(1, -1), weight.move(1, -1), bias, strides, pads, dilations, groups)
    return y.move(-1, 1).without([2] if count == 1 else [])


@lowers(aten.convolution.default)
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
) -> Value:
    if transposed:
        raise Unsupported("transposed convolution has no lowering")
    return conv(x, weight, bias, stride, padding, dilation, groups)
