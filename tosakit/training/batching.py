"""Runs a graph that was traced at one batch size on a batch of any other."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowering.frontend.signature import Signature


def batch_sizes(signature: Signature, tensors: Sequence[Tensor]) -> tuple[int, int] | None:
    """A call's batch size and the example's, if that is all in which their shapes differ."""
    pairs = [(t.shape, s.shape) for t, s in zip(tensors, signature.tensors) if t.shape != s.shape]
    if not pairs or any(not given or not own or given[1:] != own[1:] for given, own in pairs):
        return None
    sizes = {(given[0], own[0]) for given, own in pairs}
    return sizes.pop() if len(sizes) == 1 and pairs[0][0][0] else None


def in_batches(
    run: Callable[..., Sequence[Any]],
    signature: Signature,
    tensors: Sequence[Tensor],
    shapes: Sequence[torch.Size | None],
) -> list[Any]:
    """Cut a call into batches of the example's size. `shapes` are those of the joined outputs."""
    sizes = batch_sizes(signature, tensors)
    assert sizes is not None
    given, own = sizes
    count = math.ceil(given / own)
    rows = torch.arange(count * own).view(count, own) % given
    axes = [None if t.shape == spec.shape else 0 for t, spec in zip(tensors, signature.tensors)]
    operands = [t if axis is None else t[rows] for t, axis in zip(tensors, axes)]

    def one_batch(*batch: Tensor) -> list[Tensor]:
        return [value for value, shape in zip(run(*batch), shapes) if shape is not None]

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            stacked = torch.vmap(one_batch, tuple(axes), randomness="different")(*operands)
    except RuntimeError:
        # Some operators, such as LSTM, cannot be vectorized.
        batches = (
            one_batch(*(t if axis is None else t[i] for t, axis in zip(operands, axes)))
            for i in range(count)
        )
        stacked = list(map(torch.stack, zip(*batches)))
    remaining = iter(stacked)
    return [None if shape is None else _joined(next(remaining), shape, own) for shape in shapes]


def _joined(stacked: Tensor, shape: torch.Size, own: int) -> Tensor:
    """Each batch's output, joined along the axis that grows with the batch."""
    if stacked.dim() <= len(shape):  # The model squeezed a batch of one away.
        return stacked.reshape(shape)
    axes = [axis for axis, (a, b) in enumerate(zip(stacked.shape[1:], shape)) if a != b]
    if len(axes) != 1 or stacked.dim() != len(shape) + 1:
        raise ValueError(
            f"an output of shape {tuple(shape)} does not have one part for each sample, "
            f"so the student takes only batches of {own}, as in the example"
        )
    (axis,) = axes
    return stacked.movedim(0, axis).flatten(axis, axis + 1).narrow(axis, 0, shape[axis])
