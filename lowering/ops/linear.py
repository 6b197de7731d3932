"""Matrix products and attention."""

import math

import numpy as np

from lowering.build import is_broadcast
from lowering.composites import Composite
from lowering.frontend.torch_operators import aten
from lowering.ops.logic import as_result
from lowering.registry import Unsupported, lowers
from lowering.value import Value, constant, corrected, operator, select, zeros
from tosa_ref import DType
from tosa_ref.ir.operators import Op


def computable(x: Value, weight: Value, bias: Value | None) -> tuple[Value, Value, Value | None]:
    """A layer's operands, with 8-bit floats widened."""
    return x.computable(), weight.computable(), None if bias is None else bias.computable()


@lowers(aten.linear.default)
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    """A 1x1 convolution, because unlike MATMUL that has a bias and per-channel scales."""
    x, weight, bias = computable(x, weight, bias)
    if weight.rank != 2 or weight.array is None or not x.dtype.is_float:
        y = _product(x, weight.permute(1, 0) if weight.rank == 2 else weight)
        return y if bias is None else y + bias.wide()
    outputs, inputs = weight.shape
    fused = bias is not None and bias.array is not None and bias.shape == (outputs,)
    y = operator(
        Op.CONV2D,
        # The rows lie along the width. Along the height, half of an NPU's multipliers would idle.
        x.reshape(1, 1, -1, inputs),
        weight.reshape(outputs, 1, 1, inputs),
        bias if fused and bias is not None else zeros(outputs, x.dtype),
        pad=(0, 0, 0, 0),
        stride=(1, 1),
        dilation=(1, 1),
    ).reshape(*x.shape[:-1], outputs)
    return y if bias is None or fused else y + bias


@lowers(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def matmul(a: Value, b: Value) -> Value:
    if b.rank == 2 and b.array is not None and a.dtype.is_float:
        return linear(a, b.permute(1, 0))
    return _product(a, b)


def _product(a: Value, b: Value) -> Value:
    """The matrix product. For floats the result stays in fp32, the accumulator's type."""
    a, b = a.computable(), b.computable()
    if a.rank == 1:
        y = _product(a.unsqueeze(0), b)
        return y.without([-1 if b.rank == 1 else -2])
    if b.rank == 1:
        return _product(a, b.unsqueeze(1)).without([-1])
    if not a.dtype.is_float:
        return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2).without([-2])
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if math.prod(b.shape[:-2]) == 1:
        a, b = a.reshape(1, -1, a.shape[-1]), b.reshape(1, *b.shape[-2:])
    else:
        a, b = (v.expand(*batch, *v.shape[-2:]).reshape(-1, *v.shape[-2:]) for v in (a, b))
    return operator(Op.MATMUL, a, b, out_type=DType.FP32).reshape(*shape)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def addmm(bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    if beta == alpha == 1 and b.rank == 2:
        return linear(a, b.permute(1, 0), bias)
    y = matmul(a, b) * alpha
    return y + bias.cast(y.dtype) * beta if beta else y


@lowers(aten._scaled_mm.default)
def scaled_mm(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    bias: Value | None = None,
    result_scale: Value | None = None,
    out_dtype: object = None,
    use_fast_accum: bool = False,
) -> Value:
    if result_scale is not None or a_scale.size * b_scale.size > 1:
        raise Unsupported("it has scales other than one for each operand")
    y = _product(a, b) * (a_scale * b_scale).reshape()
    return as_result(y if bias is None else y + bias.wide())


@lowers(aten.addbmm.default)
def addbmm(bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    a, b = a.move(0, 1).reshape(a.shape[1], -1), b.reshape(-1, b.shape[2])
    return addmm(bias, a, b, beta, alpha)


@lowers(aten.bilinear.default)
def bilinear(a: Value, b: Value, weight: Value, bias: Value | None = None) -> Value:
    outputs, left, right = weight.shape
    rows = linear(b, weight.reshape(-1, right)).reshape(-1, outputs, left)
    y = _product(rows, a.reshape(-1, left, 1)).reshape(*a.shape[:-1], outputs)
    return y if bias is None else y + bias.wide()


@lowers(aten.scaled_dot_product_attention.default)
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout_p:
        raise Unsupported("TOSA has no random numbers for its dropout")
    if enable_gqa:
        key, value = (_repeated_heads(v, query.shape[-3]) for v in (key, value))
    if is_causal:
        rows, columns = (constant(np.arange(v.shape[-2]), DType.INT32) for v in (query, key))
        attn_mask = rows.unsqueeze(1) >= columns
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    # On the query the scale folds into its layer, but in a narrow float it would round once more.
    scale_first = query.dtype is DType.FP32
    scores = _product(query * scale if scale_first else query, key.move(-1, -2))
    scores = scores if scale_first else scores * scale

    def weighted(scores: Value) -> Value:
        weights = scores.apply(Composite.SOFTMAX, axis=scores.rank - 1, log=False)
        return _product(weights.cast(value.dtype), value)

    attn_mask = None if attn_mask is None else _simplified_mask(attn_mask)
    if attn_mask is None:
        return weighted(scores)

    # A row that is wholly masked gives zeros, so it is unmasked here and cleared afterwards.
    attended = attn_mask if attn_mask.dtype is DType.BOOL else ~attn_mask.eq(-math.inf)
    row_has_keys = attended.reduce(Op.REDUCE_ANY, [-1])
    if attn_mask.dtype is DType.BOOL:
        bias = select(attended | ~row_has_keys, 0, -math.inf, scores.dtype)
    else:
        bias = select(row_has_keys, attn_mask.cast(scores.dtype), 0)
    y = weighted(scores + bias)
    if row_has_keys.array is not None:
        return y if row_has_keys.array.all() else y * row_has_keys.cast(y.dtype)
    y = y * row_has_keys.cast(y.dtype)
    if attn_mask.dtype is DType.BOOL:
        return y
    # In integers every mask is finite, so an additive one needs no booleans, which an NPU may lack.
    mask = attn_mask.cast(scores.dtype)
    has_keys = select(mask.eq(-math.inf), 0, 1, y.dtype).reduce(Op.REDUCE_MAX, [-1])
    return corrected(y, weighted(scores + mask) * has_keys)


@lowers(aten._scaled_dot_product_flash_attention_for_cpu.default)
def flash_attention(
    query: Value,
    key: Value,
    value: Value,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> tuple[Value]:
    if is_causal and attn_mask is not None:
        raise Unsupported("it is both causal and masked")
    return (attention(query, key, value, attn_mask, dropout_p, is_causal, scale, True),)


def _simplified_mask(mask: Value) -> Value | None:
    """The mask before it was broadcast, or None if it is known to change nothing."""
    if is_broadcast(mask.node):
        mask = Value(mask.node.inputs[0])
    changes_nothing = mask.array is not None and (mask.array == (mask.dtype is DType.BOOL)).all()
    return None if changes_nothing else mask


def _repeated_heads(x: Value, heads: int) -> Value:
    *batch, own_heads, length, width = x.shape
    x = x.reshape(-1, 1, length, width).tile(1, heads // own_heads, 1, 1)
    return x.reshape(*batch, heads, length, width)
