"""Convolutions and matrix products. They give their accumulator, for the reader to rescale."""

import math
from dataclasses import replace

import numpy as np

from lowering.build import own_scales, reshape
from lowering.registry import Unsupported
from lowering.value import Value
from quantizer.calibration.patches import window_key
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import Fixed, as_int32, multiplied, on_grid
from quantizer.forms.normalization import MAX_PROBABILITY, softmax_terms
from quantizer.grids import Grid, Scale
from quantizer.weights.rounding import IntegerWeights, quantize_weights
from quantizer.weights.scales import Layer
from tosa_ref import Array, DType, Node, Shape, const, make, supports
from tosa_ref.ir.operators import CONVOLUTIONS, Op

# TOSA sums 16-bit products in 48 bits, but NPUs have only 40, so every file keeps within those.
_ACCUMULATORS = {DType.INT8: (DType.INT32, 2.0**31 - 1), DType.INT16: (DType.INT48, 2.0**39 - 1)}


def _operand(builder: Builder, node: Node, position: int) -> Fixed:
    x = builder.operand(node, position)
    if not supports(builder.target, node.op, x.dtype):
        raise Unsupported(f"{node.op} of {x.dtype} activations needs +int16")
    return x


def _convolve(node: Node, x: Fixed, weight: Node, bias: Node, weight_zp: int = 0) -> Node:
    shape = {k: v for k, v in node.attrs.items() if k in ("pad", "out_pad", "stride", "dilation")}
    return make(node.op, x.node, weight, bias, input_zp=x.zero_point, weight_zp=weight_zp, **shape)


@form(*CONVOLUTIONS)
def convolution(builder: Builder, node: Node) -> Fixed:
    x, (_, weight, bias) = _operand(builder, node, 0), node.inputs
    builder.input_grids[node] = x.grid
    accumulator, limit = _ACCUMULATORS[x.dtype]
    constant_bias = weight.op == Op.CONST and bias.op == Op.CONST
    if weight.op == Op.CONST:
        integers = _weights(builder, node, x, limit, constant_bias)
        builder.weights[node] = integers, x.scale
        choice = builder.plan.precision[node]
        levels = const(integers.weight, DType.INT4 if choice.weight_bits == 4 else DType.INT8)
        scale: Scale = integers.scale
        max_integer: Scale = integers.max_accumulator
        if np.ptp(scale) == 0:
            scale, max_integer = float(scale[0]), float(max_integer.max())
        y = Fixed(
            _convolve(node, x, levels, const(integers.bias, accumulator)), scale, 0, max_integer
        )
    else:
        w = builder.operand(node, 1)
        max_integer = _accumulator_bound(x, w, weight.size // node.shape[-1], limit)
        zero = const(np.zeros(node.shape[-1]), accumulator)
        y = Fixed(_convolve(node, x, w.node, zero, w.zero_point), x.scale * w.scale, 0, max_integer)
    if constant_bias:
        return y
    y, offset = builder.aligned([y, bias])
    total = make(Op.ADD, y.node, Value(offset.node).with_rank(node.rank).node)
    return Fixed(total, y.scale, 0, y.max_integer + offset.max_integer)


def by_output(conv: Node, weight: Array) -> Array:
    """A convolution's weights as [output, tap, input channel]."""
    if conv.op == Op.DEPTHWISE_CONV2D:
        return weight.reshape(-1, conv.shape[-1]).T[:, :, None]
    return weight.reshape(conv.shape[-1], -1, weight.shape[-1])


def _weights(
    builder: Builder, node: Node, x: Fixed, limit: float, constant_bias: bool
) -> IntegerWeights:
    weight, outputs = node.inputs[1], node.shape[-1]
    if builder.rehearsal:
        # Any plausible values will do, since a rehearsal is never run.
        ones = np.ones(outputs)
        return IntegerWeights(
            np.broadcast_to(np.int8(1), weight.shape), ones, ones * x.scale / 1e3, ones * 1e5
        )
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

    def quantized(layer: Layer) -> IntegerWeights:
        integers = quantize_weights(
            layer, builder.ranges.patches.get(window_key(node, builder.plan.graph)), pinned
        )
        levels = integers.weight[:, :, 0].T if depthwise else integers.weight
        return replace(integers, weight=np.ascontiguousarray(levels).reshape(weight.shape))

    if len(builder.plan.graph.users[weight]) == 1 or np.ndim(x.scale):
        return quantized(layer)
    # A tied weight is quantized once, and only its bias follows each input's scale.
    key = weight, x.dtype, layer.precision
    if key not in builder.cache:
        max_integer = 2.0**x.dtype.bits - 1
        builder.cache[key] = quantized(
            replace(layer, bias=0 * bias, input_scale=scale / scale, max_input=max_integer)
        )
    shared: IntegerWeights = builder.cache[key]
    levels = np.rint(bias / (shared.scale * x.scale))
    if (shared.max_accumulator + np.abs(levels)).max() > limit:
        return quantized(layer)
    return IntegerWeights(
        shared.weight, levels, shared.scale * x.scale, shared.max_accumulator + np.abs(levels)
    )


def _accumulator_bound(left: Fixed, right: Fixed, terms: int, limit: float) -> float:
    if terms * left.max_integer * right.max_integer > limit:
        raise Unsupported(f"a sum of {terms} products could overflow its accumulator")
    return float(terms * left.max_integer * right.max_integer)


@form(Op.MATMUL)
def matmul(builder: Builder, node: Node) -> Fixed:
    right, softmax = _operand(builder, node, 1), builder.plan.attention_softmax(node)
    if softmax is None:
        return _product(_operand(builder, node, 0), right)
    # Attention multiplies by the exponentials and divides by their sum afterwards. They reach 1
    # in every row, so they use their whole grid, which probabilities do not.
    terms, factor = softmax_terms(builder, softmax, right.dtype.bits)
    y, *rest = (_product(_reshaped(e, node.inputs[0].shape), right) for e in terms)
    for part in rest:
        y, part = builder.aligned([y, part])
        y = Fixed(make(Op.ADD, y.node, part.node), y.scale, 0, y.max_integer + part.max_integer)
    y = y if y.is_per_tensor_int32 else as_int32(y)
    return multiplied(
        y, _reshaped(factor, (*node.shape[:2], 1)), max_real=MAX_PROBABILITY * right.max_real
    )


def _reshaped(x: Fixed, shape: Shape) -> Fixed:
    return x.with_node(reshape(x.node, shape))


def _product(left: Fixed, right: Fixed) -> Fixed:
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
    product = make(Op.MATMUL, left.node, right.node, a_zp=left.zero_point, b_zp=right.zero_point)
    return Fixed(product, left.scale * right.scale, 0, terms * left.max_integer * right.max_integer)
