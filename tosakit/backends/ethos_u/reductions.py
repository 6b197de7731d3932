"""Equal forms of sums, maxima and max pools that suit the way in which an NPU reads its data.

It pools many channels at once but only along rows and columns, and it sums only along channels.
"""

import math

from lowering.build import rebuilt, reshape
from lowering.passes.rules.algebra import has_scale_one
from lowering.value import Value
from quantizer.forms.fixed_point import Fixed, depthwise_sum, requantized
from tosa_ref import DType, Node
from tosakit.backends.ethos_u.limits import NATIVE_RANK

# A pool works on this many channels at a time.
_LANES = 8
# It takes as long over a smaller window as over one with this many elements.
_LEAST_TAPS = 4
_TALLEST_KERNEL = 64
# A convolution with fewer outputs for each channel only waits for its weights.
_LEAST_PIXELS = 8
# A U85's time for a transpose grows with the square of the last axis.
_LONGEST_ROW_TO_TRANSPOSE_U85 = 64
# A U55 transposes and sums an axis of this length as quickly as it adds its halves.
_LONG_AXIS = 16


def faster_maximum(node: Node, is_u85: bool) -> Node | None:
    """Pooling across channels uses one lane, so most of the work is done along another axis."""
    x = node.inputs[0]
    if node.attrs["axis"] != x.rank - 1:
        return None
    if node.size >= _LANES and not (is_u85 and x.shape[-1] > _LONGEST_ROW_TO_TRANSPOSE_U85):
        is_native = x.rank <= NATIVE_RANK and x.shape[-2] >= _LANES
        rows = Value(x) if is_native else Value(x).reshape(node.size, -1)
        return rows.move(-1, -2).apply(node.op, axis=rows.rank - 2).reshape(*node.shape).node
    lanes = math.gcd(x.shape[-1], _LANES)
    if not 1 < lanes < x.shape[-1]:
        return None
    by_lane = rebuilt(node, (reshape(x, (node.size, x.shape[-1] // lanes, lanes)),), axis=1)
    return reshape(rebuilt(node, (by_lane,), axis=2), node.shape)


def faster_sum(node: Node, is_u85: bool) -> Node | None:
    """Vela would transpose to sum along any axis but the last, which is slowest on a U85."""
    x, axis = node.inputs[0], node.attrs["axis"]
    length = x.shape[axis]
    if math.prod(x.shape[axis + 1 :]) == 1 or length == 1:
        return None
    if has_scale_one(x) and x.inputs[0].dtype.bits <= 16:
        pays = length <= _TALLEST_KERNEL and node.size >= _LEAST_PIXELS * node.shape[-1]
        return _sum_by_convolution(node) if pays else None
    return _sum_by_halves(Value(x), axis).node if is_u85 or length < _LONG_AXIS else None


def _sum_by_convolution(node: Node) -> Node:
    (widening,), axis = node.inputs, node.attrs["axis"]
    x = widening.inputs[0]
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], x.shape[axis + 1 :]
    if outer == 1:
        shape, window = (1, length, math.prod(inner[:-1]), inner[-1]), (length, 1)
    else:
        shape, window = (1, outer, length, math.prod(inner)), (1, length)
    image = Fixed(reshape(x, shape), 1.0, widening.attrs["input_zp"], 0)
    return reshape(requantized(depthwise_sum(image, window), 1.0, DType.INT32), node.shape)


def _sum_by_halves(x: Value, axis: int) -> Value:
    half, is_odd = divmod(x.shape[axis], 2)
    if not half:
        return x
    total = _sum_by_halves(x.narrow(axis, 0, half) + x.narrow(axis, half, half), axis)
    return total + x.narrow(axis, 2 * half, 1) if is_odd else total


def separated_max_pool(node: Node) -> Node | None:
    """A pool's time grows with its window's area, so a large one takes rows and then columns."""
    (height, width), (down, across), pad = (node.attrs[k] for k in ("kernel", "stride", "pad"))
    if max(width, _LEAST_TAPS) * down + max(height, _LEAST_TAPS) >= 0.75 * height * width:
        return None
    rows = rebuilt(node, node.inputs, kernel=(1, width), stride=(1, across), pad=(0, 0, *pad[2:]))
    return rebuilt(node, (rows,), kernel=(height, 1), stride=(down, 1), pad=(*pad[:2], 0, 0))
