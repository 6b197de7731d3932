"""Convolutions and matrix products. They give their accumulator, for the reader to rescale."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from lowering.build import own_scales, reshape
from lowering.registry import Unsupported
from lowering.value import Value
from quantizer.calibration.patches import window_key
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import (
    RESCALE_LIMIT,
    Fixed,
    as_int32,
    multiplied,
    on_grid,
    requantized,
)
from quantizer.forms.normalization import MAX_PROBABILITY, softmax_terms
from quantizer.grids import Grid, Scale
from quantizer.precision import Precision
from quantizer.weights.given import four_bit_group_size, group_of, with_zero_point
from quantizer.weights.rounding import IntegerWeights, quantize_weights
from quantizer.weights.scales import Layer
from tosa_ref import Array, DType, Node, Shape, const, make, supports
from tosa_ref.ir.operators import CONVOLUTIONS, Op

# TOSA sums 16-bit products in 48 bits, but NPUs have only 40, so every file keeps within those.
_ACCUMULATORS = {DType.INT8: (DType.INT32, 2.0**31 - 1), DType.INT16: (DType.INT48, 2.0**39 - 1)}
_BYTE = 256
# The most that an int16 input may sum to, if each of its bytes is summed in 32 bits.
_LIMIT_IN_BYTES = (2.0**31 - 2 * _BYTE) * _BYTE


def _operand(builder: Builder, node: Node, position: int) -> Fixed:
    x = builder.operand(node, position)
    if not supports(builder.target, node.op, x.dtype) and not builder.plan.is_widened(node):
        raise Unsupported(f"{node.op} of {x.dtype} activations needs +int16")
    return x


def _bytes_of(x: Fixed) -> tuple[Fixed, Fixed]:
    """Two int8 tensors that sum to an int16 one, for a target that cannot multiply int16."""
    high = requantized(x.node, 1 / _BYTE, DType.INT8)
    rest = make(Op.SUB, requantized(x.node, 1, DType.INT32), requantized(high, _BYTE, DType.INT32))
    low = requantized(rest, 1, DType.INT8)
    return Fixed(high, x.scale * _BYTE, 0, _BYTE / 2), Fixed(low, x.scale, 0, _BYTE / 2)


def _joined(builder: Builder, products: list[Fixed]) -> list[Fixed]:
    """The products of a high and a low byte with one factor, as their sum if that is cheap.

    Each channel keeps its scale, and only the bits that have no room are lost. The interpreter can
    then compute the sum as one product of 16-bit values.
    """
    if len(products) == 1 or not builder.policy.cheap_32_bit_sums:
        return products
    high, low = products
    gain = 2.0 ** np.clip(np.floor(np.log2(RESCALE_LIMIT / np.max(high.max_integer))), 0, 8)
    terms = (
        x.node if ratio == 1 else requantized(x.node, ratio, DType.INT32)
        for x, ratio in ((high, gain), (low, gain / _BYTE))
    )
    max_integer = (high.max_integer + low.max_integer / _BYTE) * gain + 1
    return [Fixed(make(Op.ADD, *terms), high.scale / gain, 0, max_integer)]


def _sum(builder: Builder, parts: Sequence[Fixed]) -> Fixed:
    if len(parts) == 1:
        return parts[0]
    parts = builder.aligned(parts)
    total = reduce(partial(make, Op.ADD), (part.node for part in parts))
    return Fixed(total, parts[0].scale, 0, sum(part.max_integer for part in parts))


def _convolve(node: Node, x: Fixed, weight: Node, bias: Node, weight_zp: int = 0) -> Node:
    shape = {k: v for k, v in node.attrs.items() if k in ("pad", "out_pad", "stride", "dilation")}
    return make(node.op, x.node, weight, bias, input_zp=x.zero_point, weight_zp=weight_zp, **shape)


@form(*CONVOLUTIONS)
def convolution(builder: Builder, node: Node) -> Fixed:
    x, (_, weight, bias) = _operand(builder, node, 0), node.inputs
    builder.input_grids[node] = x.grid
    constant_bias = weight.op == Op.CONST and bias.op == Op.CONST
    if weight.op == Op.CONST:
        y = _with_constant_weights(builder, node, x, constant_bias)
    else:
        w, (accumulator, limit) = builder.operand(node, 1), _ACCUMULATORS[x.dtype]
        max_integer = _accumulator_bound(x, w, weight.size // node.shape[-1], limit)
        zero = const(np.zeros(node.shape[-1]), accumulator)
        y = Fixed(_convolve(node, x, w.node, zero, w.zero_point), x.scale * w.scale, 0, max_integer)
    if constant_bias:
        return y
    y, offset = builder.aligned([y, bias])
    total = make(Op.ADD, y.node, Value(offset.node).with_rank(node.rank).node)
    return Fixed(total, y.scale, 0, y.max_integer + offset.max_integer)


def _with_constant_weights(builder: Builder, node: Node, x: Fixed, constant_bias: bool) -> Fixed:
    groups = _four_bit_groups(builder, node)
    four_bits = groups or builder.plan.needs_int4(node)
    # TOSA has 4-bit weights only with 8-bit activations.
    direct = supports(builder.target, node.op, x.dtype) and (x.dtype is DType.INT8 or not four_bits)
    limit = _ACCUMULATORS[x.dtype][1] if direct else _LIMIT_IN_BYTES
    terms = _weights(builder, node, x, limit, constant_bias, groups)
    if len(terms) == 1:
        builder.weights[node] = terms[0], x.scale
    return _in_parts(builder, node, x, terms, direct)


def with_plain_weights(builder: Builder, node: Node, x: Fixed) -> Fixed:
    """A convolution without its bias, with weights of its input's width that suit any data."""
    direct = supports(builder.target, node.op, x.dtype)
    limit = _ACCUMULATORS[x.dtype][1] if direct else _LIMIT_IN_BYTES
    weight, depthwise = by_output(node, node.inputs[1].array), node.op == Op.DEPTHWISE_CONV2D
    ones, no_bias = np.ones(1, np.float32), np.zeros(node.shape[-1])
    layer = Layer(weight, no_bias, ones, x.max_integer, limit, Precision(), depthwise, None)
    first, rest = _first_term(layer, pinned=False)
    terms = [first]
    if x.dtype is DType.INT16 and np.abs(rest.weight).max() > np.abs(weight).max() / 2**16:
        terms.append(quantize_weights(rest, None, pinned=False))
    y = _in_parts(
        builder, node, replace(x, scale=1.0), [_in_ir_order(node, t) for t in terms], direct
    )
    return replace(y, scale=y.scale * x.scale)


def _first_term(layer: Layer, pinned: bool) -> tuple[IntegerWeights, Layer]:
    """A layer's weights rounded to nearest, and the layer of what that leaves."""
    first = quantize_weights(layer, None, pinned)
    steps = first.scale.astype(np.float32)[:, None, None] / layer.input_scale
    weight, bias = layer.weight - first.weight * steps, layer.bias - first.bias * first.scale
    return first, replace(layer, weight=weight, bias=bias)


def _in_ir_order(conv: Node, integers: IntegerWeights) -> IntegerWeights:
    levels = integers.weight[:, :, 0].T if conv.op == Op.DEPTHWISE_CONV2D else integers.weight
    shape = *conv.inputs[1].shape[:-1], -1
    return replace(integers, weight=np.ascontiguousarray(levels).reshape(shape))


def _in_parts(
    builder: Builder, node: Node, x: Fixed, terms: Sequence[IntegerWeights], direct: bool
) -> Fixed:
    """The sum of a convolution for each term of the weights, and for each byte unless `direct`."""
    halves = None if direct else _bytes_of(x)

    def convolved(x: Fixed, levels: Node, integers: IntegerWeights) -> Fixed:
        scale: Scale = integers.scale
        max_integer: Scale = integers.max_accumulator
        if np.ptp(scale) == 0:
            scale, max_integer = float(scale[0]), float(max_integer.max())
        bias = const(integers.bias, _ACCUMULATORS[x.dtype][0])
        return Fixed(_convolve(node, x, levels, bias, integers.zero_point), scale, 0, max_integer)

    parts = []
    for integers in terms:
        is_int4 = integers.bits <= 4 and (x.dtype is DType.INT8 or not direct)
        levels = const(integers.weight, DType.INT4 if is_int4 else DType.INT8)
        pieces = zip(halves, _for_each_byte(integers)) if halves else [(x, integers)]
        sums = [convolved(_channels(piece, own.channels), levels, own) for piece, own in pieces]
        parts += _joined(builder, sums)
    return _sum(builder, parts)


def _four_bit_groups(builder: Builder, node: Node) -> list[range]:
    """The input channels of each group, if the model's weights are to keep their groups."""
    weight, scales = node.inputs[1], own_scales(node.inputs[1])
    can_keep = "int4" in builder.target.extensions and builder.policy.cheap_32_bit_sums
    if scales is None or builder.rehearsal or not can_keep:
        return []
    size = four_bit_group_size(by_output(node, weight.array), by_output(node, scales))
    return [range(at, at + size) for at in range(0, weight.shape[-1], size)] if size else []


def _channels(x: Fixed, channels: range | None) -> Fixed:
    if channels is None:
        return x
    return x.with_node(Value(x.node).narrow(-1, channels.start, len(channels)).node)


def _for_each_byte(whole: IntegerWeights) -> tuple[IntegerWeights, IntegerWeights]:
    """The same weights for the high and the low byte of an int16 input, with the bias shared."""
    high_bias = np.rint(whole.bias / _BYTE)
    bound = whole.max_accumulator / _BYTE + _BYTE
    return (
        replace(whole, bias=high_bias, scale=whole.scale * _BYTE, max_accumulator=bound),
        replace(whole, bias=whole.bias - high_bias * _BYTE, max_accumulator=bound),
    )


def by_output(conv: Node, weight: Array) -> Array:
    """A convolution's weights as [output, tap, input channel]."""
    if conv.op == Op.DEPTHWISE_CONV2D:
        return weight.reshape(-1, conv.shape[-1]).T[:, :, None]
    return weight.reshape(conv.shape[-1], -1, weight.shape[-1])


def _weights(
    builder: Builder, node: Node, x: Fixed, limit: float, constant_bias: bool, groups: list[range]
) -> list[IntegerWeights]:
    """The integer weights. Wide ones have a second term, and grouped ones a term for each group."""
    weight, outputs = node.inputs[1], node.shape[-1]
    if builder.rehearsal:
        # Any plausible values will do, since a rehearsal is never run.
        ones = np.ones(outputs)
        levels = np.broadcast_to(np.int8(1), weight.shape)
        bits = builder.plan.precision[node].weight_bits
        return [IntegerWeights(levels, ones, ones * x.scale / 1e3, ones * 1e5, bits)]
    bias = np.broadcast_to(node.inputs[2].array if constant_bias else 0, outputs).astype(np.float64)
    if not np.isfinite(bias).all() or not math.isfinite(weight.array.sum(dtype=np.float32)):
        where = next((origin.module or origin.node for origin in node.origins), node.op)
        raise ValueError(
            f"the weights of {where!r} hold NaN or infinity, which have no integer form"
        )
    depthwise = node.op == Op.DEPTHWISE_CONV2D
    scale = np.atleast_1d(np.asarray(x.scale, np.float32))
    if depthwise:
        scale = np.broadcast_to(scale, weight.shape[2]).repeat(weight.shape[3])[:, None, None]
    given_scales = own_scales(weight)
    layer = Layer(
        by_output(node, weight.array),
        bias,
        scale,
        x.max_integer,
        limit,
        builder.plan.precision[node],
        depthwise,
        None if given_scales is None else by_output(node, given_scales),
    )
    pinned = node.inputs[0] in builder.plan.pins
    patches = builder.ranges.patches.get(window_key(node, builder.plan.graph))
    # A bias that is corrected for loud sounds would drown quiet ones.
    patches = None if node in builder.plan.wide.spectrum_readers else patches

    def quantized(layer: Layer) -> IntegerWeights:
        # Only int8 weights of int8 activations may have a zero point on every target.
        layer = with_zero_point(layer) if x.dtype is DType.INT8 else layer
        return _in_ir_order(node, quantize_weights(layer, patches, pinned))

    def with_own_bias(shared: IntegerWeights, row_sums: Array) -> list[IntegerWeights]:
        """Integers that others use too, unless they do not suit this input."""
        levels = np.rint(bias / (shared.scale * x.scale))
        bound = row_sums * (2.0**x.dtype.bits - 1) + np.abs(levels)
        if bound.max() > limit or (shared.zero_point and x.dtype is not DType.INT8):
            return [quantized(layer)]
        return [replace(shared, bias=levels, scale=shared.scale * x.scale, max_accumulator=bound)]

    if groups:
        return [replace(quantized(group_of(layer, own)), channels=own) for own in groups]
    if builder.plan.has_wide_weights(node):
        first, rest = _first_term(layer, pinned)
        return [_in_ir_order(node, first), quantized(rest)]
    if (table := builder.plan.tied_tables.get(node)) and not np.ndim(x.scale):
        rows = builder.int8_rows(table)
        scales, sums = rows.factors.ravel() * np.float64(rows.unit), np.abs(rows.levels[0]).sum(1)
        shared = IntegerWeights(rows.levels.reshape(weight.shape), bias, scales, sums, 8)
        return with_own_bias(shared, sums)
    if len(builder.plan.graph.users[weight]) == 1 or np.ndim(x.scale):
        # Later plans mostly give a layer the same input grid, and so the same weights.
        conditions = scale.tobytes(), x.max_integer, limit, layer.precision, patches is None
        return [builder.rounded_weights.get(node, conditions, partial(quantized, layer))]
    # A tied weight is quantized once, and only its bias follows each input's scale.
    key = weight, replace(layer.precision, bits=None)
    if key not in builder.cache:
        largest = 2.0**x.dtype.bits - 1
        bare = replace(layer, bias=0 * bias, input_scale=scale / scale, max_input=largest)
        first = quantized(bare)
        builder.cache[key] = first, (first.max_accumulator - np.abs(first.bias)) / largest
    return with_own_bias(*builder.cache[key])


def _accumulator_bound(left: Fixed, right: Fixed, terms: int, limit: float) -> float:
    if terms * left.max_integer * right.max_integer > limit:
        raise Unsupported(f"a sum of {terms} products could overflow its accumulator")
    return float(terms * left.max_integer * right.max_integer)


@form(Op.MATMUL)
def matmul(builder: Builder, node: Node) -> Fixed:
    right, softmax = _operand(builder, node, 1), builder.plan.attention_softmax(node)
    if softmax is None:
        return _product(builder, _operand(builder, node, 0), right)
    # Attention multiplies by the exponentials and divides by their sum afterwards. They reach 1
    # in every row, so they use their whole grid, which probabilities do not.
    terms, factor = softmax_terms(builder, softmax, right.dtype.bits)
    shape = node.inputs[0].shape
    y = _sum(builder, [_product(builder, _reshaped(e, shape), right) for e in terms])
    y = y if y.is_per_tensor_int32 else as_int32(y)
    return multiplied(
        y, _reshaped(factor, (*node.shape[:2], 1)), max_real=MAX_PROBABILITY * right.max_real
    )


def _reshaped(x: Fixed, shape: Shape) -> Fixed:
    return x.with_node(reshape(x.node, shape))


def _product(builder: Builder, left: Fixed, right: Fixed) -> Fixed:
    has_int16 = Op.MATMUL not in builder.policy.only_8_bits
    if all(x.dtype is DType.INT8 for x in (left, right)) or (
        has_int16 and supports(builder.target, Op.MATMUL, DType.INT16)
    ):
        return _one_product(left, right)
    lefts, rights = (_bytes_of(x) if x.dtype is DType.INT16 else (x,) for x in (left, right))
    # The product of the two low bytes is below the rounding of either operand, so it is left out.
    high, *low = _joined(builder, [_one_product(x, rights[0]) for x in lefts])
    return _sum(builder, [high, *(_one_product(lefts[0], x) for x in rights[1:]), *low])


def _one_product(left: Fixed, right: Fixed) -> Fixed:
    if left.dtype is not right.dtype:
        left, right = (
            x if x.dtype.bits == 16 else on_grid(x, Grid(DType.INT16, x.scale))
            for x in (left, right)
        )
    terms, limit = left.node.shape[2], 2.0**47 - 1 if left.dtype is DType.INT16 else 2.0**31 - 1
    # Calibration decides the zero points, and the claim must hold whichever they are.
    _accumulator_bound(
        replace(left, max_integer=max(left.max_integer, 255)),
        replace(right, max_integer=max(right.max_integer, 255)),
        terms,
        limit,
    )
    total = make(Op.MATMUL, left.node, right.node, a_zp=left.zero_point, b_zp=right.zero_point)
    return Fixed(total, left.scale * right.scale, 0, terms * left.max_integer * right.max_integer)
