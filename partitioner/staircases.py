"""Integers that are computed from one integer by way of floats, as T5's position buckets are.

Quantized floats would move the places at which such a function steps. So the steps are found with
PyTorch's own operators, and the delegate compares the integer with them.
"""

import numpy as np
import torch
from torch import fx

from lowering.bounds import Interval
from lowering.frontend.tensors import is_integer
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import packet_of
from lowering.value import Value, constant, maximum, minimum
from partitioner.spans import Span
from tosa_ref import Array, DType

# Each element is compared with each step.
_MAX_STEPS, _MAX_COMPARISONS = 1 << 10, 1 << 18
# Every integer up to this size is tried. Beyond it, only some are, and the rest are bisected.
_DENSE, _SPARSE_POINTS = 1 << 12, 1 << 10
# Larger results could overflow the sum of the steps.
_MAX_RESULT = 1 << 20
_CASTS = (aten.to, aten._to_copy, aten.type_as, aten.clone, aten.alias, aten.detach)
_RESHAPES = (aten.view, aten.reshape, aten.unsqueeze, aten.squeeze, aten.flatten)


def casts_float_to_integer(node: fx.Node) -> bool:
    if packet_of(node) not in _CASTS or not is_integer(node.meta["val"].dtype):
        return False
    return bool(node.all_input_nodes[0].meta["val"].is_floating_point())


def is_function_of_an_integer(span: Span) -> bool:
    """Whether a span does the same to each element of an integer tensor."""
    constants = [
        span.constants[v]
        for node in span.nodes
        for v in node.all_input_nodes
        if v in span.constants
    ]
    return (
        is_integer(span.source.meta["val"].dtype)
        and all(isinstance(v, torch.Tensor) and v.numel() == 1 for v in constants)
        and span.nodes[-1].meta["val"].numel() == span.source.meta["val"].numel()
        and not any(map(_divides_integers, span.nodes))
        and all(
            torch.Tag.pointwise in getattr(node.target, "tags", ())
            or packet_of(node) in (*_CASTS, *_RESHAPES)
            for node in span.nodes
        )
    )


def _divides_integers(node: fx.Node) -> bool:
    """PyTorch raises an error if such an operator is tried on a divisor of zero."""
    divides = packet_of(node) in (aten.div, aten.floor_divide, aten.remainder, aten.fmod)
    return divides and is_integer(node.meta["val"].dtype)


def staircase(span: Span, n: Value, bounds: Interval) -> Value | None:
    """The span's result for any `n` within the bounds, or None if it has too many steps."""
    low, high = (int(np.clip(end, *DType.INT32.limits)) for end in bounds)
    sparse = np.geomspace(_DENSE, 2**31, _SPARSE_POINTS).astype(np.int64)
    points = np.unique(
        np.concatenate([-sparse, np.arange(-_DENSE, _DENSE), sparse]).clip(low, high)
    )
    most = min(_MAX_STEPS, _MAX_COMPARISONS // n.size)
    if not _is_monotonic(span, points[points <= -_DENSE]):
        return None
    if not _is_monotonic(span, points[points >= _DENSE]):
        return None
    while True:
        results = _results(span, points)
        steps = np.flatnonzero(np.diff(results))
        if len(steps) > most or np.abs(results).max() > _MAX_RESULT:
            return None
        wide = steps[points[steps + 1] - points[steps] > 1]
        if not len(wide):
            break
        points = np.union1d(points, (points[wide] + points[wide + 1]) // 2)
    steps = steps if len(steps) else np.zeros(1, int)
    heights = np.diff(results, append=results[-1])[steps]
    before, column = constant(points[steps], n.dtype), n.reshape(-1, 1)
    passed = minimum(maximum(column, before), before + 1) - before
    total = (passed.cast(DType.INT32) * constant(heights, DType.INT32)).sum(1) + int(results[0])
    # The clamp changes nothing, but shows interval analysis how small the result is.
    total = total.clamp(int(results.min()), int(results.max()))
    return total.reshape(*span.nodes[-1].meta["val"].shape)


def _run(span: Span, points: Array) -> dict[fx.Node, torch.Tensor]:
    return span.run(torch.from_numpy(points).to(span.source.meta["val"].dtype), _RESHAPES)


def _is_monotonic(span: Span, points: Array) -> bool:
    """Whether no operator turns back among the points, which could hide steps between them."""
    for values in _run(span, points).values():
        changes = values.flatten().double().diff()
        if (changes > 0).any() and (changes < 0).any():
            return False
    return True


def _results(span: Span, points: Array) -> Array:
    """A cast of an infinity or NaN has no defined result, so it gets that of a neighbour."""
    known, cast = _run(span, points), span.nodes[-1]
    defined = known[cast.all_input_nodes[0]].flatten().isfinite().numpy()
    results = np.where(defined, known[cast].flatten().numpy(), 0).astype(np.int64)
    nearest = np.maximum.accumulate(np.where(defined, np.arange(len(points)), defined.argmax()))
    return np.asarray(results[nearest])
