"""The forms of the operators that keep relative precision, and of the linear ones before them."""

import math
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from lowering.bounds import magnitude
from lowering.build import is_broadcast, scalar_value, split_constant, unbroadcast
from lowering.composites import Composite
from lowering.ops.linear import linear
from lowering.value import Value, concat, constant, elementwise, operator
from quantizer.forms import floating_point
from quantizer.forms.builder import FLOATING, FORMS, LINEAR_FEED, Builder, form
from quantizer.forms.fixed_point import RESCALE_LIMIT, Fixed, int32_at_scale, requantized
from quantizer.forms.floating_point import Floating, combined, shifted_right, with_one_exponent
from quantizer.forms.products import with_plain_weights
from quantizer.forms.tables import int16_lookup
from tosa_ref import Array, DType, Node, make
from tosa_ref.ir.operators import CONVOLUTIONS, ELEMENTWISE, MOVEMENT, Op

# A floating result may be this many octaves from what the function gives for calibration's top.
_MOST_OCTAVES = 64


@form(FLOATING)
def floating(builder: Builder, node: Node) -> Fixed:
    """Floating readers find the mantissas and exponents in the cache. Others get fixed point."""
    curve = builder.plan.wide.curves.get(node)
    if (
        curve
        and not curve.power
        and not (curve.is_positive and node in builder.plan.wide.unrounded)
    ):
        y = _fixed_function(builder, node)
    else:
        builder.cache[Floating, node] = _computed(builder, node)
        y = builder.cache[Floating, node].fixed(_largest(builder, node))
    return y.with_node(Value(y.node).expand(*node.shape).node)


def _largest(builder: Builder, node: Node) -> float:
    # A convolution that only a clamp reads has the clamp's range.
    known = node if builder.ranges.observed(node) else builder.plan.graph.users[node][0]
    return magnitude(builder.ranges.expected_range(known, 16) or (0, 0)) or 1


def _whole_operand(builder: Builder, x: Node) -> Floating:
    found = _operand(builder, x)
    return replace(found, mantissa=found.mantissa.expand(*x.shape))


def _operand(builder: Builder, x: Node) -> Floating:
    """It may only broadcast to the operand's shape, since repeating values is slow on an NPU."""
    if (Floating, x) not in builder.cache:
        if x.op == Op.CONST:
            return Floating.of_constant(unbroadcast(x.array))
        value = builder.values[x]
        value = value if isinstance(value, Fixed) else builder.full_precision(x)
        builder.cache[Floating, x] = Floating.of(value)
    found: Floating = builder.cache[Floating, x]
    return found


def _computed(builder: Builder, node: Node) -> Floating:
    if node.op in CONVOLUTIONS:
        return _filtered(builder, node, _whole_operand(builder, node.inputs[0]))
    if node.op == Op.MATMUL:
        return _matrix_product(builder, node)
    if is_broadcast(node):
        return _operand(builder, node.inputs[0])
    read = _operand if node.op in (*ELEMENTWISE, Composite.FUNCTION) else _whole_operand
    x, *others = (read(builder, v) for v in node.inputs if v.dtype.is_float)
    attrs, target = node.attrs, builder.target
    if node.op in MOVEMENT:
        return x.moved(lambda part: part.apply(node.op, **attrs))
    match node.op:
        case Composite.FUNCTION:
            return _floating_function(builder, node, x)
        case Op.GATHER:
            indices = Value(builder.unquantized(node.inputs[1]))
            return x.moved(lambda part: operator(Op.GATHER, part, indices))
        case Op.NEGATE:
            return x.times(-1)
        case Op.MUL:
            for factor, other in zip(map(scalar_value, node.inputs), (others[0], x)):
                if factor:
                    return other.times(factor)
            return floating_point.product(x, others[0])
        case Op.CLAMP:
            return combined(Op.MAXIMUM, x, Floating.of_constant(attrs["min_val"]))
        case Op.REDUCE_SUM:
            return floating_point.total(x, attrs["axis"], target)
        case Composite.MEAN:
            for axis in reversed(attrs["axes"]):
                x = floating_point.total(x, axis, target).times(1 / x.mantissa.shape[axis])
            return x
        case Op.REDUCE_MAX:
            x = with_one_exponent(x, [attrs["axis"]], 1, target)
            top = floating_point.greatest(x.mantissa, [attrs["axis"]], 14, target)
            return replace(x, mantissa=top)
        case Op.PAD:
            x, amounts = x.normal(), list(zip(attrs["padding"][::2], attrs["padding"][1::2]))
            exponent = x.exponents.pad(amounts, floating_point.ZERO_EXPONENT)
            return replace(x, mantissa=x.mantissa.pad(amounts), exponent=exponent)
        case Op.CONCAT:
            return _joined(node, [x, *others])
    return combined(node.op, x, others[0])


def _joined(node: Node, parts: list[Floating]) -> Floating:
    parts = floating_point.on_one_scale(parts)
    return Floating(
        concat([x.mantissa for x in parts], node.attrs["axis"]),
        parts[0].scale,
        concat([x.exponents for x in parts], node.attrs["axis"]),
        max(x.max_mantissa for x in parts),
        any(x.signed for x in parts),
        max(x.spare_bits for x in parts),
    )


def _filtered(builder: Builder, conv: Node, x: Floating) -> Floating:
    """A convolution of mantissas that share an exponent, 16 bits at a time."""
    is_pointwise = conv.inputs[1].size == conv.shape[-1] * conv.inputs[0].shape[-1]
    if conv.op == Op.DEPTHWISE_CONV2D and conv.shape[-1] == conv.inputs[0].shape[-1]:
        axes = [1, 2]
    elif is_pointwise and conv.op == Op.CONV2D and conv.shape[:3] == conv.inputs[0].shape[:3]:
        axes = [3] if max(conv.attrs["stride"]) == 1 else [1, 2, 3]
    else:
        axes = list(range(1, conv.rank))
    x = with_one_exponent(x, axes, 0, builder.target)
    high = shifted_right(x.mantissa, 16)
    halves = (high, x.scale * 2**16), (x.mantissa - high * 2**16, x.scale)
    sums = (
        with_plain_weights(
            builder, conv, Fixed(requantized(v.node, 1, DType.INT16), scale, 0, 2**15)
        )
        for v, scale in halves
    )
    y = reduce(partial(combined, Op.ADD), (Floating.of(part).normal() for part in sums))
    assert x.exponent is not None and y.exponent is not None
    y = replace(y, exponent=y.exponent + x.exponent)
    bias = conv.inputs[2].array
    return combined(Op.ADD, y, Floating.of_constant(bias)) if bias.any() else y


def _matrix_product(builder: Builder, node: Node) -> Floating:
    """A constant matrix on either side, as the weights of a convolution."""
    left, right = node.inputs
    is_on_left = left.op == Op.CONST
    x, weight = (right, left.array[0]) if is_on_left else (left, right.array[0].T)
    rows = _whole_operand(builder, x)
    rows = rows.moved(lambda part: part.permute(0, 2, 1)) if is_on_left else rows
    batch, count, length = rows.mantissa.shape
    image = Value(x).reshape(1, 1, batch * count, length)
    conv = linear(image, constant(weight, DType.FP32)).node
    y = _filtered(builder, conv, rows.moved(lambda part: part.reshape(*image.shape)))
    y = y.moved(lambda part: part.reshape(batch, count, -1))
    return y.moved(lambda part: part.permute(0, 2, 1)) if is_on_left else y


def _fixed_function(builder: Builder, node: Node) -> Fixed:
    """A table of the function, over the logarithm of its operand."""
    curve, x = builder.plan.wide.curves[node], _operand(builder, node.inputs[0])
    octaves = floating_point.octaves_of(
        x.absolute() if curve.symmetry else x, curve.octaves, builder.policy
    )
    middle = sum(curve.octaves) / 2
    y = int16_lookup(
        octaves,
        lambda v: curve.function(np.exp2(v + middle)),
        _largest(builder, node),
        builder.policy,
    )
    if curve.symmetry != "odd" or not x.signed:
        return y
    magnitudes = Floating.of(y)
    return replace(
        magnitudes, mantissa=magnitudes.mantissa * x.mantissa.clamp(-1, 1)
    ).fixed_mantissa


def _floating_function(builder: Builder, node: Node, x: Floating) -> Floating:
    """A table of the function's logarithm, over the logarithm of its operand."""
    curve, policy = builder.plan.wide.curves[node], builder.policy
    size = x.absolute() if curve.symmetry else x
    if curve.power:
        y = floating_point.product(x, x) if curve.power == 2 else size
        point = 2.0 ** curve.octaves[1]
        y = y.times(float(curve.function(np.array([point]))[0]) / point**curve.power)
    else:
        middle, usual = sum(curve.octaves) / 2, math.log2(_largest(builder, node))

        def log(octaves: Array) -> Array:
            results = np.log2(curve.function(np.exp2(octaves + middle)).astype(np.float64))
            return np.asarray(np.clip(results - usual, -_MOST_OCTAVES, _MOST_OCTAVES))

        octaves = floating_point.octaves_of(size, curve.octaves, policy)
        with np.errstate(all="ignore"):
            reach = float(np.nanmax(np.abs(log(np.linspace(*octaves.grid.span, 513))))) + 1
        y = floating_point.power_of_two(int16_lookup(octaves, log, reach, policy), policy)
        y = y.times(2.0**usual)
    if curve.symmetry == "odd" and x.signed:
        return replace(y, mantissa=y.mantissa * x.mantissa.clamp(-1, 1), signed=True)
    return y


@form(LINEAR_FEED)
def linear_feed(builder: Builder, node: Node) -> Fixed | Node:
    """Constants get all of 32 bits here, since what is left after a subtraction may be small."""
    if node in builder.plan.wide.wide_operands:
        return _convolution_of_24_bits(builder, node)
    if node.op in (Op.ADD, Op.SUB):
        x, y = builder.aligned(node.inputs)
        return Fixed(make(node.op, x.node, y.node), x.scale, 0, x.max_integer + y.max_integer)
    if node.op != Op.MUL or not (pair := split_constant(node)) or pair[1].size == 1:
        return FORMS[node.op](builder, node)
    x, largest = builder.full_precision(pair[0]), float(np.abs(pair[1]).max()) or 1
    x = int32_at_scale(x, max(x.max_real, 1e-30) / (0.999 * RESCALE_LIMIT))
    factors = constant(np.rint(pair[1].astype(np.float64) * (2**30 / largest)), DType.INT32)
    result = elementwise(Op.MUL, Value(x.node), factors, shift=30)
    return Fixed(result.node, x.scale * largest, 0, x.max_integer)


def _convolution_of_24_bits(builder: Builder, conv: Node) -> Fixed:
    """The sum of one for the input's upper 16 bits and one for the next 8."""
    x, bias = builder.full_precision(conv.inputs[0]), conv.inputs[2]
    step = max(x.max_real, 1e-30) / 32000
    x = int32_at_scale(x, step / 256)
    high = requantized(x.node, 1 / 256, DType.INT16)
    rest = make(Op.SUB, x.node, requantized(high, 256, DType.INT32))
    halves = Fixed(high, step, 0, 2**15), Fixed(requantized(rest, 1, DType.INT8), x.scale, 0, 2**7)
    sums = [with_plain_weights(builder, conv, half) for half in halves]
    parts = builder.aligned([*sums, bias] if bias.array.any() else sums)
    total = reduce(Value.__add__, (Value(part.node) for part in parts))
    return Fixed(total.node, parts[0].scale, 0, sum(part.max_integer for part in parts))
