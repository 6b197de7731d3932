"""Transposes that reorder a tensor's channels, as pixel shuffles and channel shuffles do.

An NPU copies whole runs of channels quickly, and single ones very slowly. A convolution can write
or read its channels in any order for nothing, which leaves a transpose that keeps them together.
"""

import math
from typing import NamedTuple

import numpy as np

from lowering.build import behind, inverse, rebuilt, reshape, squarest_divisor
from lowering.passes.views import Step, applied, at_lowest_rank, shortest
from lowering.value import Value, concat
from quantizer.forms.fixed_point import requantized
from tosa_ref import Array, DType, Graph, Node, Op, Shape, const, make, originating

_POINTWISE = (Op.RESCALE, Op.CLAMP, Op.TABLE)
# A convolution that only reorders takes longer than a transpose beyond this many channels.
_MOST_CHANNELS_TO_REORDER = 256
_LEAST_PIXELS, _LEAST_ELEMENTS = 32, 1024
_MOST_SLICES = 8


class _Split(NamedTuple):
    """A transpose as a new order of the channels, and then one that keeps them in that order."""

    order: Array
    shape: Shape
    perms: tuple[int, ...]


def _split(shape: Shape, perms: tuple[int, ...], channels: int) -> _Split | None:
    first = next((i for i in range(len(shape)) if math.prod(shape[i:]) == channels), len(shape))
    inner = [axis for axis in perms if axis >= first]
    if perms[-1] < first or inner == sorted(inner):
        return None
    axes = (*range(first), *inner)
    order = (
        np.arange(channels)
        .reshape(shape[first:])
        .transpose([axis - first for axis in inner])
        .ravel()
    )
    return _Split(order, tuple(shape[axis] for axis in axes), tuple(map(axes.index, perms)))


def _moved(x: Node, shape: Shape, perms: tuple[int, ...], result: Shape) -> Node:
    steps = [Step(Op.RESHAPE, shape), Step(Op.TRANSPOSE, perms), Step(Op.RESHAPE, result)]
    return applied(x, shortest(x.shape, steps))


def with_channels_kept_together(graph: Graph, is_u85: bool) -> Graph:
    new: dict[Node, Node] = {}

    def is_private(node: Node) -> bool:
        return len(graph.users[node]) == 1 and node not in graph.outputs

    def behind_private(node: Node, ops: tuple[str, ...]) -> Node | None:
        while is_private(node) and node.op in ops:
            node = node.inputs[0]
        return node if is_private(node) else None

    def has_own_weights(conv: Node | None) -> bool:
        weights = conv.inputs[1:] if conv and conv.op == Op.CONV2D else ()
        return bool(weights) and is_private(weights[0]) and all(v.op == Op.CONST for v in weights)

    def written_in_order(transpose: Node) -> Node | None:
        x = behind(transpose.inputs[0], (Op.RESHAPE,))
        split = x.rank and _split(transpose.inputs[0].shape, transpose.attrs["perms"], x.shape[-1])
        if not split or x.size < _LEAST_PIXELS * x.shape[-1]:
            return None
        is_own = behind_private(transpose.inputs[0], (Op.RESHAPE,))
        if is_own and has_own_weights(behind_private(x, _POINTWISE)):
            x = _with_outputs_in_order(new[x], split.order)
        elif read_in_order(transpose):
            return None
        elif x.dtype is DType.INT8 and x.shape[-1] <= _MOST_CHANNELS_TO_REORDER:
            if not is_u85 and list(split.perms) == sorted(split.perms):
                return None
            x = _reordered_by_convolution(new[x], split.order)
        else:
            return None
        return _moved(x, split.shape, split.perms, transpose.shape)

    def read_in_order(transpose: Node) -> tuple[Node, _Split] | None:
        """The one convolution that reads a transpose, and the split of the transpose's inverse."""
        node = transpose
        while is_private(node) and graph.users[node][0].op == Op.RESHAPE:
            (node,) = graph.users[node]
        if not is_private(node) or not has_own_weights(conv := graph.users[node][0]):
            return None
        split = _split(transpose.shape, inverse(transpose.attrs["perms"]), node.shape[-1])
        return split and (conv, split)

    readers: dict[Node, tuple[Node, _Split]] = {}

    def visit(old: Node, inputs: tuple[Node, ...]) -> Node:
        new[old] = rebuilt(old, inputs)
        with originating(old.origins):
            if old.op == Op.TRANSPOSE and (written := written_in_order(old)):
                new[old] = written
            elif old.op == Op.TRANSPOSE and (found := read_in_order(old)):
                readers[found[0]] = inputs[0], found[1]
            elif old in readers:
                source, split = readers[old]
                x = _moved(source, source.shape, inverse(split.perms), inputs[0].shape)
                new[old] = rebuilt(old, (x, _taken(inputs[1], split.order, -1), inputs[2]))
        return new[old]

    return graph.mapped(visit)


def interleaved(transpose: Node) -> Node | None:
    """A swap of the middle two of four axes, as a few slices that are joined along another axis.

    The hardware transposes three axes, so Vela would make five transposes of it.
    """
    x = transpose.inputs[0]
    if x.dtype is not DType.INT8 or x.size < _LEAST_ELEMENTS:
        return None
    (_, shape), (_, perms) = at_lowest_rank(x.shape, transpose.attrs["perms"])
    if perms != (0, 2, 1, 3) or min(shape[1:3]) > _MOST_SLICES:
        return None
    outer, first, second, channels = shape
    if second <= first:
        image = Value(x).reshape(1, outer, first, -1)
        y = concat([image.narrow(3, at * channels, channels) for at in range(second)], 2)
    else:
        image = Value(x).reshape(1, outer, -1, channels)
        y = concat([image.narrow(2, at * second, second) for at in range(first)], 3)
    return y.reshape(*transpose.shape).node


def tiled_as_an_image(tile: Node) -> Node | None:
    """Repeats along a middle axis of length one. As an image's width, it idles half the NPU."""
    x, count = Value(tile.inputs[0]), tile.size // tile.inputs[0].size
    if x.dtype is not DType.INT8 or x.rank != 3 or x.shape[1] > 1 or tile.shape[1] != count:
        return None
    height = squarest_divisor(x.shape[0])
    if count > _MOST_SLICES or height == 1 or x.size < _LEAST_ELEMENTS:
        return None
    return concat([x.reshape(1, height, -1, x.shape[2])] * count, 3).reshape(*tile.shape).node


def _taken(constant: Node, order: Array, axis: int) -> Node:
    is_shared = constant.shape[axis] == 1
    return constant if is_shared else const(constant.array.take(order, axis), constant.dtype)


def _with_outputs_in_order(node: Node, order: Array) -> Node:
    """A convolution and the pointwise operators after it, with their channels in a new order."""
    x, *constants = node.inputs
    if node.op == Op.CONV2D:
        return rebuilt(node, (x, *(_taken(v, order, 0) for v in constants)))
    names = ("multiplier", "shift") if node.attrs.get("per_channel") else ()
    scales = {name: node.attrs[name][order] for name in names}
    return rebuilt(node, (_with_outputs_in_order(x, order),), **scales)


def _reordered_by_convolution(x: Node, order: Array) -> Node:
    image = x if x.rank == 4 else reshape(x, (1, 1, x.size // len(order), len(order)))
    weight = const(np.eye(len(order))[order, None, None], DType.INT8)
    bias = const(np.zeros(len(order)), DType.INT32)
    total = make(Op.CONV2D, image, weight, bias, pad=(0, 0, 0, 0), stride=(1, 1), dilation=(1, 1))
    return requantized(total, 1.0, x.dtype)
