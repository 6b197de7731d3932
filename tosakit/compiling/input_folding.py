"""Folds what is done to an input into the first convolution, which then reads the port itself.

A signal's window goes into its Fourier transform, and an image's normalization into its first
layer. The optimizer cannot do the latter for a padded convolution, whose zeros stand for the
normalized mean. Here the image gets a border of that mean instead, rounded to the port's grid, so
the result is close rather than equal, and only a quantized model may have it.
"""

import numpy as np

from lowering.build import behind, own_scales, rebuilt, reshape, split_constant
from lowering.composites import Composite
from lowering.value import Value, concat, constant
from quantizer.planning.readings import linear_in_inputs
from tosa_ref import Array, DType, Graph, Node, Op, const, evaluate, originating
from tosa_ref.ir.operators import MOVEMENT

_AFFINE = (Op.ADD, Op.SUB, Op.MUL)


def fold_into_first_layers(graph: Graph) -> Graph:
    signals = linear_in_inputs(graph.nodes, graph)

    def visit(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = rebuilt(old, inputs)
        with originating(node.origins):
            if node.op != Op.CONV2D:
                return node
            # A transform has one convolution for its real parts, and one for the imaginary ones.
            is_transform = old in signals and len(graph.users[old.inputs[0]]) > 1
            return (is_transform and _with_window(node)) or _folded(node) or node

    return graph.mapped(visit)


def _with_window(conv: Node) -> Node | None:
    """The convolution with a factor for each channel in its weights, and without padded ones."""
    frames, weight, bias = conv.inputs
    product, weights = behind(frames, (Op.RESHAPE,)), weight.array
    if product.op == Op.PAD and product.shape[-1] == frames.shape[-1]:
        *others, before, after = product.attrs["padding"]
        if any(others) or product.attrs["pad_const"]:
            return None
        weights = weights[..., before : frames.shape[-1] - after]
        product = behind(product.inputs[0], (Op.RESHAPE,))
    if product.op != Op.MUL or own_scales(weight) is not None:
        return None
    x, window = split_constant(product) or (product, np.empty(0))
    if x.shape != product.shape or not window.shape[-1:] == (window.size,) == weights.shape[-1:]:
        return None
    windowed = const(weights * window.reshape(-1), DType.FP32)
    return rebuilt(conv, (reshape(x, (*frames.shape[:-1], window.size)), windowed, bias))


def _folded(conv: Node) -> Node | None:
    x, weight, bias = conv.inputs
    if weight.op != Op.CONST or bias.op != Op.CONST or own_scales(weight) is not None:
        return None
    steps: list[Node] = []
    while x.op in MOVEMENT or x.op in _AFFINE:
        tensors = [operand for operand in x.inputs if operand.op != Op.CONST]
        if len(tensors) != 1 or (x.op in _AFFINE and tensors[0].shape != x.shape):
            return None
        steps.insert(0, x)
        x = tensors[0]
    pin = x
    is_port = pin.op == Composite.PIN and behind(pin.inputs[0], MOVEMENT).op == Op.INPUT
    if not is_port or pin.origins or all(step.op in MOVEMENT for step in steps):
        return None
    # The steps are affine, so two points give each element's factor and shift.
    reach = (pin.attrs["high"] - pin.attrs["low"]) * pin.attrs["scale"]
    shifts, far = (_through(steps, np.full(pin.shape, value, np.float32)) for value in (0, reach))
    shift, factor = shifts[0, 0, 0], (far[0, 0, 0] - shifts[0, 0, 0]) / np.float32(reach)
    if (shifts != shift).any() or (far != far[0, 0, 0]).any() or not factor.all():
        return None
    for step in steps:
        x = rebuilt(step, (x,)) if step.op in MOVEMENT else x
    mean, pad = -shift / factor, conv.attrs["pad"]
    levels = np.rint(mean / pin.attrs["scale"]) + pin.attrs["zero_point"]
    if any(pad) and mean.any():
        if not pin.attrs["low"] <= levels.min() <= levels.max() <= pin.attrs["high"]:
            return None
        # A back end may fold neighbouring pixels into channels if the rows hold whole strides.
        width = x.shape[2] + pad[2] + pad[3]
        border = (*pad[:3], pad[3] + -width % conv.attrs["stride"][1])
        bordered = rebuilt(pin, (_with_border(Value(x), border, mean).node,))
        x, pad = Value(bordered).narrow(2, 0, width).node, (0, 0, 0, 0)
    new_bias = bias.array + (weight.array @ shift).sum((1, 2))
    inputs = (x, const(weight.array * factor, DType.FP32), const(new_bias, DType.FP32))
    return rebuilt(conv, inputs, pad=pad)


def _through(steps: list[Node], array: Array) -> Array:
    for step in steps:
        array = evaluate(step, *(x.array if x.op == Op.CONST else array for x in step.inputs))
    return array


def _with_border(image: Value, pad: tuple[int, ...], colour: Array) -> Value:
    """Whole rows are joined, since an NPU is slow to copy a few channels at a time."""
    batch, _, _, channels = image.shape
    rows = image.reshape(batch, image.shape[1], -1)
    for axis, amounts in ((2, [pixels * channels for pixels in pad[2:]]), (1, list(pad[:2]))):
        before, after = (
            constant(np.resize(colour, rows.shape_with(axis, amount)), image.dtype)
            for amount in amounts
        )
        rows = concat([before, rows, after], axis)
    return rows.reshape(*rows.shape[:2], -1, channels)
