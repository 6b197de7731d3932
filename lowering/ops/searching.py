"""Operators that compare or combine every pair of elements: searches, distances and bags."""

import math
from typing import Any

import numpy as np

from lowering.frontend.importer import operand_type
from lowering.frontend.tensors import ir_type
from lowering.frontend.torch_operators import aten
from lowering.ops.arithmetic import floor
from lowering.ops.exact import quotient
from lowering.ops.reductions import running_total, vector_norm
from lowering.ops.taking import accumulate, require_few_pairs, take
from lowering.registry import Unsupported, call, lowers
from lowering.value import Operand, Value, constant, float_only, full, like, select
from tosa_ref import DType
from tosa_ref.ir.operators import Op

_MAX_DIRECT_ROWS = 25  # Beyond it, PyTorch finds Euclidean distances by a matrix product.
_NEVER_BY_PRODUCT = 2  # PyTorch's number for the mode "donot_use_mm_for_euclid_dist".


def _comparable(a: Operand, b: Operand) -> list[Value]:
    """The call's first two operands, rounded to the type in which PyTorch compares them."""
    common = operand_type(call().node)
    prototype = full((), 0, ir_type(common) if common.is_floating_point else DType.INT64)
    return [like(x, prototype).cast(prototype.dtype).wide() for x in (a, b)]


@lowers(aten.isin)
def isin(x: Operand, members: Operand, *, invert: bool = False, **_: Any) -> Value:
    x, members = _comparable(x, members)
    require_few_pairs(x.size * members.size)
    found = x.reshape(-1, 1).eq(members.reshape(-1)).reduce(Op.REDUCE_ANY, [1]).reshape(*x.shape)
    return ~found if invert else found


@lowers(aten.searchsorted)
def searchsorted(
    sequence: Value,
    x: Operand,
    *,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
    out_int32: bool = False,
) -> Value:
    """The position is the number of smaller entries, so their order does not matter."""
    sequence, x = _comparable(sequence, x)
    require_few_pairs(x.size * sequence.shape[-1])
    sequence = sequence.reshape(-1, 1, sequence.shape[-1])
    x = x.reshape(sequence.shape[0], -1, 1)
    beyond = sequence > x if right or side == "right" else sequence >= x
    return (~beyond).cast(DType.INT32).sum(2).reshape(*call().shape)


@lowers(aten.bucketize)
def bucketize(x: Operand, boundaries: Value, **options: Any) -> Value:
    return searchsorted(boundaries, x, **options)


@lowers(aten.histc.default)
def histc(x: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    require_few_pairs(x.size * bins)
    if x.dtype is not DType.FP32:
        raise Unsupported("it has a lowering only for float32")
    x = float_only(x).reshape(-1, 1)
    low, high = like(min, x), like(max, x)
    if min == max:
        low, high = x.reduce(Op.REDUCE_MIN, [0]), x.reduce(Op.REDUCE_MAX, [0])
        low, high = (select(low.eq(high), end + step, end) for end, step in ((low, -1), (high, 1)))
    position = floor(quotient((x - low) * bins, high - low)).clamp(high=bins - 1)
    hits = position.eq(constant(np.arange(bins), x.dtype)) & (x >= low) & (x <= high)
    return hits.cast(x.dtype).sum(0).without([0])


@lowers(aten.nonzero_static.default)
def nonzero_static(x: Value, *, size: int, fill_value: int = -1) -> Value:
    """The nth nonzero element comes after all those whose running count is at most n."""
    require_few_pairs(x.size * size)
    counts = running_total(x.cast(DType.BOOL).cast(DType.INT32).reshape(-1), 0)
    earlier = counts <= constant(np.arange(size)[:, None], DType.INT32)
    coordinates = np.indices(x.shape).reshape(x.rank, -1).T
    table = constant(np.vstack([coordinates, [fill_value] * x.rank]), DType.INT64)
    return take(table, 0, earlier.cast(DType.INT32).sum(1).without([1]))


@lowers(aten.masked_scatter.default)
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    mask = mask.expand(*call().shape).reshape(-1)
    chosen = mask.cast(DType.INT32)
    values = take(source.reshape(-1), 0, (running_total(chosen, 0) - 1) * chosen)
    return select(mask, values, x.expand(*call().shape).reshape(-1)).reshape(*call().shape)


@lowers(aten.cdist.default, aten._cdist_forward.default)
def cdist(a: Value, b: Value, p: float = 2, compute_mode: int | None = None) -> Any:
    by_product = (
        p == 2
        and compute_mode != _NEVER_BY_PRODUCT
        and max(a.shape[-2], b.shape[-2]) > _MAX_DIRECT_ROWS
    )
    if by_product and call().node.target is aten.cdist.default:
        return NotImplemented
    require_few_pairs(math.prod(call().shape) * a.shape[-1])
    return vector_norm(a.wide().unsqueeze(-2) - b.wide().unsqueeze(-3), p, -1)


@lowers(aten._pdist_forward.default)
def pdist(x: Value, p: float = 2) -> Value:
    require_few_pairs(call().shape[0] * x.shape[1])
    first, second = np.triu_indices(x.shape[0], 1)
    return vector_norm(take(x.wide(), 0, first) - take(x.wide(), 0, second), p, -1)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
@lowers(aten.embedding_bag)
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Value]:
    if indices.rank != 1:
        raise Unsupported("its indices are not a vector")
    (bags, width), how = call().shape, ("sum", "mean", "amax")[mode]
    rows = take(weight, 0, indices)
    rows = rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)
    if padding_idx is not None and padding_idx < 0:
        # The public operator counts from the end; the private ones mean that there is none.
        is_public = call().node.target is aten.embedding_bag.padding_idx
        padding_idx = padding_idx + weight.shape[0] if is_public else None
    evenly_spaced = np.arange(offsets.size) * (indices.size / bags)
    if (
        padding_idx is None
        and offsets.array is not None
        and np.array_equal(offsets.array, evenly_spaced)
    ):
        rows = rows.reshape(bags, -1, width)
        reduced = {"sum": rows.wide().sum(1), "mean": rows.mean(1)}
        return (reduced.get(how, rows.reduce(Op.REDUCE_MAX, [1])).without([1]),)
    require_few_pairs(offsets.size * indices.size)
    positions = constant(np.arange(indices.size)[:, None], offsets.dtype)
    bag = (positions >= offsets.narrow(0, 0, bags)).cast(DType.INT32).sum(1).without([1]) - 1
    if padding_idx is not None:  # Padding goes to a spare bag.
        bag = select(indices.eq(padding_idx), bags, bag)
    empty = full((1, bags + 1, width), 0, rows.dtype)
    y = accumulate(empty, bag.unsqueeze(0), rows.unsqueeze(0), how, include_self=False)
    return (y.narrow(1, 0, bags).without([0]),)
