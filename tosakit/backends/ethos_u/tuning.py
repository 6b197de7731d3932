"""Rewrites that change no result, and that Vela's per-layer figures show to take fewer cycles."""

import math
from dataclasses import replace

import numpy as np

from lowering.build import rebuilt, reshape, scalar, squarest_divisor, transpose
from lowering.passes.rules.algebra import has_scale_one
from lowering.passes.views import Step, applied, at_lowest_rank, shortest
from quantizer.forms.fixed_point import requantized
from tosa_ref import DType, Graph, Node, Target, const, make, objection, ordered, originating
from tosa_ref.ir.operators import BROADCASTING, CONVOLUTIONS, VIEWS, Op
from tosakit.backends.ethos_u.barriers import idle
from tosakit.backends.ethos_u.forms import with_merged_axes
from tosakit.backends.ethos_u.limits import NATIVE_RANK
from tosakit.backends.ethos_u.reductions import faster_maximum, faster_sum, separated_max_pool
from tosakit.backends.ethos_u.shuffles import (
    interleaved,
    tiled_as_an_image,
    with_channels_kept_together,
)
from tosakit.backends.ethos_u.strides import with_short_strides
from tosakit.backends.ethos_u.transposed import as_ordinary_convolutions

# Below this many elements, a rewrite's extra operator costs more than it saves.
_MIN_ELEMENTS = 1024
_MIN_ELEMENTS_TO_PACK = 1 << 15
_MIN_REPEATS_TO_STAGE = 8
# A U85 transposes a last axis of this length faster if it is first split in two.
_LONG_ROW_U85 = 96
_TO_CHANNELS_LAST = (0, 2, 3, 1)
# The multiply-accumulate units take this many input channels at a time.
_CHANNEL_BLOCK = 8
# Folding pixels into channels pays from a 3x3 kernel up. On a U85 it costs a copy, so from 5x5.
_MIN_TAPS_TO_FOLD, _MIN_TAPS_TO_FOLD_U85 = 9, 25
# These take the RESCALE that follows them into their own pass over the data.
_ABSORB_RESCALE = CONVOLUTIONS | {
    Op.MATMUL,
    Op.REDUCE_SUM,
    Op.ADD,
    Op.SUB,
    Op.ABS,
    Op.RESIZE,
    Op.TABLE,
}
# These do so only if it keeps the scale.
_ABSORB_SATURATION = (Op.MAXIMUM, Op.MINIMUM, Op.MUL)


def tune(graph: Graph, target: Target, is_u85: bool) -> Graph:
    graph = with_channels_kept_together(_with_unshared_widening(graph), is_u85)

    def visit(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = rebuilt(old, inputs)
        with originating(old.origins):
            if old.op == Op.RESCALE and old.inputs[0].op == Op.TRANSPOSE_CONV2D:
                is_only_reader = len(graph.users[old.inputs[0]]) == 1
                new = as_ordinary_convolutions(node) if is_only_reader else None
            elif old.op == Op.RESCALE and _is_absorbed(old, graph):
                return node
            else:
                new = _tuned(node, is_u85)
        parts = ordered([new], inputs) if new else []
        return new if new and not any(objection(v, target) for v in parts if v.inputs) else node

    tuned = graph.mapped(visit)
    return tuned if is_u85 else _with_staged_constants(tuned)


def _tuned(node: Node, is_u85: bool) -> Node | None:
    if shortened := with_short_strides(node):
        return shortened
    if node.op == Op.CONV2D:
        return _pixels_folded_into_channels(
            node, min_taps=_MIN_TAPS_TO_FOLD_U85 if is_u85 else _MIN_TAPS_TO_FOLD
        )
    if node.op == Op.TRANSPOSE:
        return interleaved(node) or _reshaped_transpose(node, is_u85)
    if node.op == Op.TILE:
        return tiled_as_an_image(node)
    if node.op == Op.SLICE and math.prod(node.shape[:-3]) > 1:
        return with_merged_axes(node, NATIVE_RANK - 1)
    if node.op in (Op.REDUCE_MAX, Op.REDUCE_SUM) and node.inputs[0].size >= _MIN_ELEMENTS:
        return (faster_sum if node.op == Op.REDUCE_SUM else faster_maximum)(node, is_u85)
    if node.op == Op.MAX_POOL2D and node.size >= _MIN_ELEMENTS:
        return separated_max_pool(node)
    if node.op in (Op.ADD, Op.SUB, Op.MUL) and all(map(_widens, node.inputs)):
        return (is_u85 and _multiplied_in_16_bits(node)) or _with_equal_widths(node)
    if node.op == Op.MATMUL and is_u85:
        return _with_separate_transpose(node)
    if node.op == Op.RESCALE and (is_u85 or node.inputs[0].dtype.bits <= 16):
        return _fused_with_identity(node)
    return None


def _widens(node: Node) -> bool:
    return node.op == Op.RESCALE and node.dtype is DType.INT32 and node.inputs[0].dtype.bits <= 16


def _with_unshared_widening(graph: Graph) -> Graph:
    """An adder scales its own operands, but only if no other operator reads the scaled ones."""

    def unshared(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op in (Op.ADD, Op.SUB, Op.MUL) and all(map(_widens, inputs)):
            inputs = tuple(replace(operand) for operand in inputs)
        return rebuilt(node, inputs)

    return graph.mapped(unshared)


def _with_staged_constants(graph: Graph) -> Graph:
    """A U55 reads a broadcast constant again for each block, so it is first copied to SRAM."""

    def staged(x: Node, reader: Node) -> Node:
        if _widens(x):
            return rebuilt(x, (staged(x.inputs[0], reader),))
        repeats = x.op == Op.CONST and 1 < x.size <= reader.size // _MIN_REPEATS_TO_STAGE
        return idle(x) if repeats and x.dtype.is_int else x

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op in BROADCASTING and node.size >= _MIN_ELEMENTS:
            with originating(node.origins):
                inputs = tuple(staged(x, node) for x in inputs)
        return rebuilt(node, inputs)

    return graph.mapped(visit)


def _multiplied_in_16_bits(product: Node) -> Node | None:
    """A U85 widens a product's operands in passes of their own, so it widens them less far."""

    def narrower(x: Node) -> Node | None:
        if x.attrs["per_channel"] or x.attrs["multiplier"][0] != 1 << int(x.attrs["shift"][0]):
            return None
        source = x.inputs[0]
        return (
            source if source.dtype is DType.INT16 else rebuilt(x, (source,), out_type=DType.INT16)
        )

    x, y = map(narrower, product.inputs)
    return (
        make(Op.MUL, x, y)
        if x and y and product.op == Op.MUL and not product.attrs["shift"]
        else None
    )


def _with_equal_widths(node: Node) -> Node | None:
    """An operator scales its own operands only if they have one type, so int8 becomes int16."""
    if len({x.inputs[0].dtype for x in node.inputs}) == 1:
        return None

    def by_way_of_int16(x: Node) -> Node:
        if x.inputs[0].dtype is DType.INT16:
            return x
        wider = requantized(x.inputs[0], 1.0, DType.INT16, x.attrs["input_zp"])
        return rebuilt(x, (wider,), input_zp=0)

    return rebuilt(node, tuple(map(by_way_of_int16, node.inputs)))


def _with_separate_transpose(matmul: Node) -> Node | None:
    """A MATMUL whose right operand ends in a TRANSPOSE of just the last two axes.

    Vela transposes that operand itself, and the two then cancel.
    """
    a, b = matmul.inputs
    steps, source = [Step(Op.TRANSPOSE, (0, 2, 1))], b
    while source.op in VIEWS:
        steps.insert(0, Step.of(source))
        source = source.inputs[0]
    short = shortest(source.shape, steps)
    moves_channels = any(op == Op.TRANSPOSE and to[-1] != len(to) - 1 for op, to in short)
    if source is b or moves_channels:
        return None
    return rebuilt(matmul, (a, transpose(applied(source, short), (0, 2, 1))))


def _reshaped_transpose(node: Node, is_u85: bool) -> Node | None:
    """Vela unrolls axes beyond the fourth, even of length one, and a U85 is slow on long rows."""
    x, perms = node.inputs[0], node.attrs["perms"]
    shape = x.shape
    (_, fewest), (_, order) = at_lowest_rank(shape, perms)
    last, row = len(fewest) - 1, squarest_divisor(max(fewest[-1:], default=1))
    moves_long_rows = (
        0 < last < NATIVE_RANK - 1 and order[-1] != last and fewest[-1] >= _LONG_ROW_U85
    )
    if is_u85 and perms == _TO_CHANNELS_LAST and _wastes_bricks(node):
        # Vela does not use bricks for a tensor that is read in another shape than it is written.
        shape = (*shape[:2], shape[2] * 2, shape[3] // 2)
    elif is_u85 and moves_long_rows and row >= _CHANNEL_BLOCK:
        shape = (*fewest[:-1], row, fewest[-1] // row)
        perms = tuple(i for axis in order for i in ((axis, axis + 1) if axis == last else (axis,)))
    elif x.rank > NATIVE_RANK or max(shape) >= _MIN_ELEMENTS:
        shape, perms = fewest, order
    return None if shape == x.shape else reshape(transpose(reshape(x, shape), perms), node.shape)


def _wastes_bricks(image: Node) -> bool:
    """Whether an image would take far more SRAM in Vela's usual layout, of 16 channels a brick."""
    is_large = image.size >= _MIN_ELEMENTS_TO_PACK
    return is_large and image.shape[3] <= _CHANNEL_BLOCK // 2 and image.shape[2] % 2 == 0


def _pixels_folded_into_channels(conv: Node, min_taps: int) -> Node | None:
    """A strided convolution of few channels, with neighbouring pixels as extra channels.

    That fills more of each channel block, as in a network's first layer on an RGB image.
    """
    x, weight, bias = conv.inputs
    (stride_y, fold), (top, bottom, left, right) = conv.attrs["stride"], conv.attrs["pad"]
    if x.op == Op.SLICE and not right and not any(x.attrs["start"]):
        # Columns that were cut off on the right would meet only weights of zero.
        whole = x.inputs[0]
        x = (
            whole
            if whole.shape == (*x.shape[:2], x.shape[2] + -x.shape[2] % fold, x.shape[3])
            else x
        )
    outputs, height, width, channels = weight.shape
    fits = 1 < fold <= _CHANNEL_BLOCK // channels and x.shape[2] % fold == 0
    constant_and_undilated = weight.op == Op.CONST and conv.attrs["dilation"] == (1, 1)
    if not fits or not constant_and_undilated or height * width < min_taps:
        return None
    before = -left % fold
    padding = [(0, 0), (0, 0), (before, -(before + width) % fold), (0, 0)]
    taps = np.pad(weight.array, padding, constant_values=conv.attrs["weight_zp"])
    taps = taps.reshape(outputs, height, -1, fold * channels)
    x = reshape(x, (*x.shape[:2], x.shape[2] // fold, fold * channels))
    left = (left + before) // fold
    right = conv.shape[2] - 1 + taps.shape[2] - left - x.shape[2]
    if right < 0:
        return None
    inputs = (x, const(taps, weight.dtype), bias)
    return rebuilt(conv, inputs, stride=(stride_y, 1), pad=(top, bottom, left, right))


def _is_absorbed(rescale: Node, graph: Graph) -> bool:
    """Whether Vela fuses a RESCALE into the operator before it or the one after it."""
    x, readers = rescale.inputs[0], graph.users[rescale]
    if len(graph.users[x]) == 1 and x.op in _ABSORB_SATURATION and has_scale_one(rescale):
        return True
    narrow_product = x.op == Op.MUL and all(v.dtype.bits <= 16 or _widens(v) for v in x.inputs)
    if len(graph.users[x]) == 1 and (x.op in _ABSORB_RESCALE or narrow_product):
        return True
    if len(readers) != 1 or not all(map(_widens, readers[0].inputs)):
        return False
    return readers[0].op != Op.MUL or all(map(has_scale_one, readers[0].inputs))


def _fused_with_identity(rescale: Node) -> Node | None:
    """A RESCALE after adding 0 or multiplying by 1. Fused like that, it is several times faster."""
    x = rescale.inputs[0]
    if x.size < _MIN_ELEMENTS or rescale.attrs["per_channel"]:
        return None
    if zero_point := rescale.attrs["input_zp"]:
        operands = (
            requantized(v, 1.0, DType.INT32, own)
            for v, own in ((x, zero_point), (scalar(1, x.dtype, x.rank), 0))
        )
        return rebuilt(rescale, (make(Op.MUL, *operands),), input_zp=0)
    if x.dtype is DType.INT32:
        return rebuilt(rescale, (make(Op.ADD, x, scalar(0, x.dtype, x.rank)),))
    if x.dtype in (DType.INT8, DType.INT16):
        return rebuilt(rescale, (make(Op.MUL, x, scalar(1, x.dtype, x.rank)),))
    return None
