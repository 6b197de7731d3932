"""Rules that fold padding, scales and shifts into convolutions. Each removes an operator."""

import numpy as np

from lowering.build import (
    own_scales,
    quantized_const,
    rebuilt,
    scalar_value,
    split_constant,
    unbroadcast,
)
from lowering.composites import Composite
from lowering.passes.rewrite import Pass, RuleSet
from tosa_ref import Array, DType, Node, const, make
from tosa_ref.ir.operators import CONVOLUTIONS, Op

rules = RuleSet()

# Models add a large number in order to round, and in a bias it would swamp the products.
_LARGEST_BIAS = 1e4
# A shift of the input is summed apart from the input once it is folded, so large ones cancel badly.
_LARGEST_INPUT_SHIFT = 16
_LARGEST_PADDING = 127  # More than fits in int8 stays in a PAD.


def _as_channel_affine(node: Node) -> tuple[Node, Array, Array] | None:
    """(x, scale, shift), if the node is `x * scale + shift` with a constant for each channel."""
    if node.op not in (Op.ADD, Op.SUB, Op.MUL) or node.dtype is not DType.FP32 or node.rank == 0:
        return None
    if (pair := split_constant(node)) is None:
        return None
    x, constant = pair
    if x.shape != node.shape or constant.size != constant.shape[-1]:
        return None
    if not np.isfinite(constant).all():
        return None
    values = np.broadcast_to(constant.reshape(-1), node.shape[-1:])
    one, zero = np.ones_like(values), np.zeros_like(values)
    if node.op == Op.MUL:
        return x, values, zero
    if node.op == Op.SUB:
        return (x, one, -values) if x is node.inputs[0] else (x, -one, values)
    return x, one, values


def _has_constant_weights(node: Node) -> bool:
    return node.op in CONVOLUTIONS and all(operand.op == Op.CONST for operand in node.inputs[1:])


def _scaled_convolution(conv: Node, x: Node, factors: Array, bias: Array) -> Node | None:
    """The convolution on another input, with its weights multiplied and a new bias."""
    if not np.isfinite(bias).all():
        return None
    weight = conv.inputs[1]
    if (factors != 1).any():
        scales = own_scales(weight)
        scales = None if scales is None else unbroadcast(scales) * abs(factors)
        weight = quantized_const(np.multiply(weight.array, factors, order="C"), DType.FP32, scales)
    return rebuilt(conv, (x, weight, const(bias, DType.FP32)))


@rules.on(Op.ADD, Op.SUB, Op.MUL)
def fold_into_producer(node: Node, graph: Pass) -> Node | None:
    if (affine := _as_channel_affine(node)) is None:
        return None
    conv, scale, shift = affine
    if not _has_constant_weights(conv) or not graph.sole(conv) or abs(shift).max() > _LARGEST_BIAS:
        return None
    x, weight, bias = conv.inputs
    if (scale != 1).any() and graph.is_tied(weight):
        return None
    depthwise = conv.op == Op.DEPTHWISE_CONV2D
    shape = weight.shape[2:] if depthwise else (-1, *[1] * (weight.rank - 1))
    return _scaled_convolution(conv, x, scale.reshape(shape), bias.array * scale + shift)


@rules.on(Op.CONV2D, Op.CONV3D, Op.DEPTHWISE_CONV2D)
def fold_into_consumer(conv: Node, graph: Pass) -> Node | None:
    operand = conv.inputs[0]
    if not _has_constant_weights(conv) or (affine := _as_channel_affine(operand)) is None:
        return None
    # The operand goes away only if every reader folds it. A tied weight would be stored twice.
    if set(graph.readers(operand)) != {conv.op} or graph.is_tied(conv.inputs[1]):
        return None
    x, scale, shift = affine
    weight, bias = conv.inputs[1].array, conv.inputs[2].array
    depthwise = conv.op == Op.DEPTHWISE_CONV2D
    # Weights that bring their own scales cannot have another for each input channel.
    if own_scales(conv.inputs[1]) is not None and not depthwise and np.ptp(scale):
        return None
    if shift.any():
        # Padding is added after the shift, so it would have to be shifted too.
        if any(conv.attrs["pad"]) or abs(shift).max() > _LARGEST_INPUT_SHIFT:
            return None
        if depthwise:
            bias = bias + (weight.sum((0, 1)) * shift[:, None]).reshape(-1)
        else:
            bias = bias + (weight @ shift).reshape(len(weight), -1).sum(1)
    return _scaled_convolution(conv, x, scale[:, None] if depthwise else scale, bias)


@rules.on(Op.CONV2D, Op.CONV3D, Op.DEPTHWISE_CONV2D)
def fold_padding(conv: Node, graph: Pass) -> Node | None:
    pad = conv.inputs[0]
    if pad.op != Op.PAD or pad.attrs["pad_const"] != 0 or not graph.sole(pad):
        return None
    padding = pad.attrs["padding"]
    total = [a + b for a, b in zip(padding[2:-2], conv.attrs["pad"])]
    if any(padding[:2] + padding[-2:]) or max(total) > _LARGEST_PADDING:
        return None
    return rebuilt(conv, (pad.inputs[0], *conv.inputs[1:]), pad=total)


@rules.on(Op.MUL)
def recognize_rms_norm(node: Node, _: Pass) -> Node | None:
    """`x * rsqrt(mean(x * x) + eps)`, as language models spell it."""
    for x, root in (node.inputs, node.inputs[::-1]):
        if root.op != Op.RSQRT or (total := root.inputs[0]).op != Op.ADD:
            continue
        for mean, constant in (total.inputs, total.inputs[::-1]):
            if mean.op != Composite.MEAN or (eps := scalar_value(constant)) is None or eps < 0:
                continue
            if mean.inputs[0].op == Op.MUL and mean.inputs[0].inputs == (x, x):
                return make(Composite.NORM, x, axes=mean.attrs["axes"], eps=eps, center=False)
    return None
