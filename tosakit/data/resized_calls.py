"""Makes calibration calls for a variant that has none, out of calls of another shape.

Most ranges carry over from shape to shape, but not all: a sum grows with its axis, a short mean
varies more than a long one, and a longer input reaches later positions.
"""

from collections.abc import Iterator, Sequence

import torch

from lowering.frontend.signature import TensorSpec

Tensors = Sequence[torch.Tensor]


def can_resize(source: Sequence[TensorSpec], wanted: Sequence[TensorSpec]) -> bool:
    """Whether two lists of inputs differ in nothing but the lengths of their axes."""
    first, second = ([(s.name, s.dtype, len(s.shape)) for s in specs] for specs in (source, wanted))
    return first == second and all(all(spec.shape) for spec in source)


def resized_calls(
    sources: Sequence[Tensors], example: Tensors, stateful: bool
) -> Iterator[list[torch.Tensor]]:
    """One call with the example's shapes for each source. It starts as that source does.

    An axis that grows is filled from the following sources, or else by repeating the source. Real
    data lies between the two: repeats add up in a sum, while unrelated samples partly cancel.
    """
    for number, source in enumerate(sources):
        pieces = [*sources[number:], *sources[:number]]
        if not stateful and number % 2 == 0:
            pieces = [_without_padding(source, example)]
        yield [_like(wanted, parts) for wanted, *parts in zip(example, *pieces)]


def resized(parts: Tensors, shape: Sequence[int]) -> torch.Tensor:
    """The first tensor, cut to a shape, or filled up from the others and then by repeating."""
    tensor, *following = parts
    for axis, length in enumerate(shape):
        if tensor.shape[axis] != length:
            tensor = torch.cat([tensor, *following[: length // tensor.shape[axis]]], axis)
            tensor = tensor.index_select(axis, torch.arange(length) % tensor.shape[axis])
            following = []
    return tensor


def _like(wanted: torch.Tensor, parts: Tensors) -> torch.Tensor:
    """As `resized`, except that positions go on counting."""
    tensor = resized(parts, wanted.shape)
    for axis, length in enumerate(wanted.shape):
        grows = length > parts[0].shape[axis]
        if grows and _counts_up(parts[0], axis) and _counts_up(wanted, axis):
            return wanted - wanted.narrow(axis, 0, 1) + tensor.narrow(axis, 0, 1)
    return tensor


def _counts_up(tensor: torch.Tensor, axis: int) -> bool:
    """Whether a tensor holds positions along an axis."""
    return tensor.dtype in (torch.int32, torch.int64) and bool((tensor.diff(dim=axis) == 1).all())


def _without_padding(call: Tensors, example: Tensors) -> Tensors:
    """The call without the positions that its attention mask leaves out, if it has such a mask.

    Otherwise no resized call would be full, as a real one may be.
    """
    resized = [
        tensor.dim() > 1 and tensor.shape[1] != wanted.shape[1]
        for tensor, wanted in zip(call, example)
    ]
    masks = [
        tensor.bool().all(0)
        for tensor, is_resized in zip(call, resized)
        if is_resized and tensor.dim() == 2 and bool(((tensor == 0) | (tensor == 1)).all())
    ]
    kept = max(masks, key=lambda mask: int(mask.sum()), default=None)
    if kept is None or not kept.any():
        return call
    return [
        tensor[:, kept] if is_resized and tensor.shape[1] == len(kept) else tensor
        for tensor, is_resized in zip(call, resized)
    ]
