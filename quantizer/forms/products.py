"""Convolutions and matrix products. They give their accumulator, for the reader to rescale."""

import math
from dataclasses import replace

import numpy as np

from lowering.build import own_scales, reshape
from lowering.registry import Unsupported
from lowering.value import Value
from quantizer.calibration.patches import geometry
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import Fixed, multiplied, on_grid, plain
from quantizer.forms.normalization import exponential_digits
from quantizer.grids import Grid, Scale
from quantizer.weights.scales import IntegerWeights, Layer, quantize_weights
from tosa_ref import Array, DType, Node, Shape, const, make, supports
from tosa_ref.ir.operators import CONVOLUTIONS, Op

# TOSA sums 16-bit products in 48 bits, but NPUs have only 40, so every file keeps within those.
_ACCUMULATORS = {DType.INT8: (DType.INT32, 2.0**31 - 1), DType.INT16: (DType.INT48, 2.0**39 - 1)}


def _operand(b: Builder, node: Node, position: int) -> Fixed:
    x = b.operand(node, position)
    if not supports(b.target, node.op, x.dtype):
        raise Unsupported(f"{node.op} of {x.dtype} activations needs +int16")
    return x


def _convolve(node: Node, x: Fixed, weight: Node, bias: Node, weight_zp: int = 0) -> Node:
    shape = {k: v for k, v in node.attrs.items() if k in ("pad", "out_pad", "stride", "dilation")}
    return make(node.op, x.node, weight, bias, input_zp=x.zero_point, weight_zp=weight_zp, **shape)


@form(*CONVOLUTIONS)
def convolution(b: Builder, node: Node) -> Fixed:
    x, (_, weight, bias) = _operand(b, node, 0), node.inputs
    accumulator, limit = _ACCUMULATORS[x.dtype]
    fused = weight.op == Op.CONST and bias.op == Op.CONST
    if weight.op == Op.CONST:
        integers = _weights(b, node, x, limit, fused)
        b.weights[node] = integers, x.scale
        choice = b.plan.precision[node]
        levels = const(integers.weight, DType.INT4 if choice.weight_bits == 4 else DType.INT8)
        scale: Scale = integers.scale
        peak: Scale = integers.peak
        if np.ptp(scale) == 0:
            scale, peak = float(scale[0]), float(peak.max())
        y = Fixed(_convolve(node, x, levels, const(integers.bias, accumulator)), scale, 0, peak)
    else:
        w = b.operand(node, 1)
        peak = _worst_sum(x, w, weight.size // node.shape[-1], limit)
        zero = const(np.zeros(node.shape[-1]), accumulator)
        y = Fixed(_convolve(node, x, w.node, zero, w.zero_point), x.scale * w.scale, 0, peak)
    if fused:
        return y
    y, shift = b.aligned([y, bias])
    total = make(Op.ADD, y.node, Value(shift.node).with_rank(node.rank).node)
    return Fixed(total, y.scale, 0, y.peak + shift.peak)


def by_output(conv: Node, weight: Array) -> Array:
    """A convolution's weights as [output, tap, input channel]."""
    if conv.op == Op.DEPTHWISE_CONV2D:
        return weight.reshape(-1, conv.shape[-1]).T[:, :, None]
    return weight.reshape(conv.shape[-1], -1, weight.shape[-1])


def _weights(b: Builder, node: Node, x: Fixed, limit: float, fused: bool) -> IntegerWeights:
    weight, outputs = node.inputs[1], node.shape[-1]
    if b.rehearsal:
        ones = np.ones(outputs)
        return IntegerWeights(
            np.broadcast_to(np.int8(1), weight.shape), ones, ones * x.scale / 1e3, ones * 1e5
        )
    bias = np.broadcast_to(node.inputs[2].array if fused else 0, outputs).astype(np.float64)
    if not np.isfinite(bias).all() or not math.isfinite(weight.array.sum(dtype=np.float32)):
        where = next((origin.module or origin.node for origin in node.origins), node.op)
        raise ValueError(
            f"the weights of {where!r} hold NaN or infinity, which have no integer form"
        )
    depthwise = node.op == Op.DEPTHWISE_CONV2D
    scale = np.atleast_1d(np.asarray(x.scale, np.float32))
    if depthwise:
        scale = np.broadcast_to(scale, weight.shape[2]).repeat(weight.shape[3])[:, None, None]
    brought = own_scales(weight)
    layer = Layer(
        by_output(node, weight.array),
        bias,
        scale,
        x.peak,
        limit,
        b.plan.precision[node],
        depthwise,
        None if brought is None else by_output(node, brought),
    )
    pinned = node.inputs[0] in b.plan.pins

    def quantized(layer: Layer) -> IntegerWeights:
        done = quantize_weights(layer, b.ranges.patches.get(geometry(node, b.plan.graph)), pinned)
        levels = done.weight[:, :, 0].T if depthwise else done.weight
        return replace(done, weight=np.ascontiguousarray(levels).reshape(weight.shape))

    if len(b.plan.graph.users[weight]) == 1 or np.ndim(x.scale):
        return quantized(layer)
    # A tied weight is quantized once, and only its bias follows each input's scale.
    key = weight, x.dtype, layer.precision
    if key not in b.cache:
        peak = 2.0**x.dtype.bits - 1
        b.cache[key] = quantized(
            replace(layer, bias=0 * bias, input_scale=scale / scale, input_peak=peak)
        )
    shared: IntegerWeights = b.cache[key]
    levels = np.rint(bias / (shared.scale * x.scale))
    if (shared.peak + np.abs(levels)).max() > limit:
        return quantized(layer)
    return IntegerWeights(
        shared.weight, levels, shared.scale * x.scale, shared.peak + np.abs(levels)
    )


def _worst_sum(a: Fixed, b: Fixed, terms: int, limit: float) -> float:
    if terms * a.peak * b.peak > limit:
        raise Unsupported(f"a sum of {terms} products could overflow its accumulator")
    return float(terms * a.peak * b.peak)


@form(Op.MATMUL)
def matmul(b: Builder, node: Node) -> Fixed:
    right, softmax = _operand(b, node, 1), b.plan.attention(node)
    if softmax is None:
        return _product(_operand(b, node, 0), right)
    # The exponentials fill their grid in every row, which probabilities do not.
    digits, factor = exponential_digits(b, softmax, right.dtype.bits)
    y, *rest = (_product(_reshaped(e, node.inputs[0].shape), right) for e in digits)
    for part in rest:
        y, part = b.aligned([y, part])
        y = Fixed(make(Op.ADD, y.node, part.node), y.scale, 0, y.peak + part.peak)
    y = y if y.is_plain else plain(y)
    return multiplied(y, _reshaped(factor, (*node.shape[:2], 1)), worst=1.1 * right.worst)


def _reshaped(x: Fixed, shape: Shape) -> Fixed:
    return x.holding(reshape(x.node, shape))


def _product(a: Fixed, b: Fixed) -> Fixed:
    if a.dtype is not b.dtype:
        a, b = (x if x.dtype.bits == 16 else on_grid(x, Grid(DType.INT16, x.scale)) for x in (a, b))
    terms, limit = a.node.shape[2], 2.0**47 - 1 if a.dtype is DType.INT16 else 2.0**31 - 1
    # Calibration decides the zero points, and the claim must hold whichever they are.
    _worst_sum(replace(a, peak=max(a.peak, 255)), replace(b, peak=max(b.peak, 255)), terms, limit)
    product = make(Op.MATMUL, a.node, b.node, a_zp=a.zero_point, b_zp=b.zero_point)
    return Fixed(product, a.scale * b.scale, 0, terms * a.peak * b.peak)
