"""Equal forms for windows whose stride is longer than the hardware's.

Vela would emit one operation for each output pixel, in time and memory that grow with the square
of their number, so it could not compile a long recording.
"""

import math

import numpy as np

from lowering.build import rebuilt
from lowering.value import Value
from tosa_ref import Node, Op, const
from tosakit.backends.ethos_u.limits import MAX_STRIDE


def with_short_strides(node: Node) -> Node | None:
    if max(node.attrs.get("stride", (1,))) <= MAX_STRIDE:
        return None
    if node.op == Op.MAX_POOL2D:
        return _pool_by_axes(node)
    is_plain = node.op == Op.CONV2D and node.attrs["dilation"] == (1, 1)
    return _strides_as_channels(node) if is_plain and node.inputs[1].op == Op.CONST else None


def _strides_as_channels(conv: Node) -> Node:
    """Each block of pixels that a long stride steps over becomes one pixel with more channels."""
    x, weight, bias = conv.inputs
    pad, stride = conv.attrs["pad"], conv.attrs["stride"]
    block = [step if step > MAX_STRIDE else 1 for step in stride]
    stride = tuple(step // size for step, size in zip(stride, block))
    taps = [math.ceil(length / size) for length, size in zip(weight.shape[1:3], block)]
    if x.op == Op.SLICE and not any((*x.attrs["start"], *pad[1::2])):
        # What was cut off the ends would meet only weights of zero, so it need not be copied.
        x = x.inputs[0] if x.inputs[0].shape[::3] == x.shape[::3] else x
    lengths = [
        ((outputs - 1) * step + count) * size
        for outputs, step, count, size in zip(conv.shape[1:3], stride, taps, block)
    ]
    image = _resized(Value(x), pad[::2], lengths, conv.attrs["input_zp"])
    whole_blocks = [count * size for count, size in zip(taps, block)]
    extra = [(0, wanted - length) for wanted, length in zip(whole_blocks, weight.shape[1:3])]
    array = np.pad(weight.array, [(0, 0), *extra, (0, 0)], constant_values=conv.attrs["weight_zp"])
    operands = (
        _blocks_as_pixels(v, *block).node for v in (image, Value(const(array, weight.dtype)))
    )
    return rebuilt(conv, (*operands, bias), stride=stride, pad=(0, 0, 0, 0))


def _blocks_as_pixels(image: Value, down: int, across: int) -> Value:
    batch, height, width, _ = image.shape
    if down > 1:
        image = image.reshape(batch * height // down, down, width // across, -1).permute(0, 2, 1, 3)
    return image.reshape(batch, height // down, width // across, -1)


def _resized(image: Value, before: tuple[int, ...], lengths: list[int], fill: int) -> Value:
    """Padded or cut to this height and width. Whole rows are copied, which is fastest."""
    batch, height, width, channels = image.shape
    down = (before[0], lengths[0] - before[0] - height)
    across = (before[1] * channels, (lengths[1] - before[1] - width) * channels)
    if not any((*down, *across)):
        return image
    rows = image.reshape(batch, height, -1).pad([(0, 0), down, across], fill)
    return rows.reshape(batch, *lengths, channels)


def _pool_by_axes(pool: Node) -> Node:
    """A max pool along one axis at a time, with each window in a row of its own."""
    kernel, stride, pad = (pool.attrs[name] for name in ("kernel", "stride", "pad"))
    lengths = [
        (outputs - 1) * step + max(size, step)
        for outputs, step, size in zip(pool.shape[1:3], stride, kernel)
    ]
    x = _resized(Value(pool.inputs[0]), pad[::2], lengths, pool.dtype.limits[0])
    for axis, size, step in zip((1, 2), kernel, stride):
        shape = x.shape_with(axis, pool.shape[axis])
        lines = x.reshape(1, math.prod(x.shape[:axis]), x.shape[axis], -1)
        # Where windows overlap, each element first takes in those that its window overhangs.
        lines = _max_across(lines, max(size - step, 0) + 1)
        windows = lines.reshape(1, -1, step, lines.shape[3]).narrow(2, 0, min(size, step))
        x = _max_across(windows, windows.shape[2]).reshape(*shape)
    return x.node


def _max_across(x: Value, size: int) -> Value:
    window = {"kernel": (1, size), "stride": (1, 1), "pad": (0, 0, 0, 0)}
    return x if size == 1 else x.apply(Op.MAX_POOL2D, **window)
