"""Turns data, in the forms that users have it, into calls of the flat model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from lowering.frontend.signature import Signature, TensorSpec
from lowering.frontend.torch_private import pytree


def with_progress(data: Iterable[Any], activity: str) -> Iterable[Any]:
    """The batches, with a progress bar if there is a terminal. A lone tensor is one batch."""
    batches = [data] if isinstance(data, torch.Tensor) else data
    console = Console(stderr=True)
    if console.is_terminal:
        return track(batches, activity, console=console, transient=True)
    return batches


def arguments_of(
    signature: Signature, tensors: Sequence[torch.Tensor]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments of the call that has these flat inputs."""
    remaining = iter(tensors)
    args, kwargs = signature.in_spec.unflatten(
        next(remaining) if isinstance(spec, TensorSpec) else spec for spec in signature.inputs
    )
    return args, kwargs


def flat_calls(signature: Signature, batch: Any) -> Iterator[list[torch.Tensor]]:
    """The flat inputs of a batch. One of another size than the example is cut or filled to fit."""
    args, keywords = signature.in_spec.child(0), signature.in_spec.child(1).context
    if isinstance(batch, Mapping) and keywords and not args.num_children:
        call: tuple[Any, Any] = (), batch
    else:
        values = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        if (
            keywords
            and len(values) == 2
            and isinstance(values[1], Mapping)
            and set(values[1]) == set(keywords)
        ):
            call = values[0] if isinstance(values[0], tuple | list) else values[:1], values[1]
        else:
            # A DataLoader's labels come after the inputs.
            count = args.num_children
            call = values[:count], dict(zip(keywords, values[count:]))
    specs = signature.tensors
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
    sizes = {
        (t.shape[:1], spec.shape[:1]) for t, spec in zip(tensors, specs) if t.shape != spec.shape
    }
    pieces = [call]
    if len(sizes) == 1 and len(tensors) == len(specs) and all(map(all, sizes)):
        (have,), (want,) = sizes.pop()
        if have and all(t.shape[1:] == spec.shape[1:] for t, spec in zip(tensors, specs)):
            cut = {id(t) for t, spec in zip(tensors, specs) if t.shape != spec.shape}
            pieces = [
                pytree.tree_map(lambda v, rows=rows: v[rows] if id(v) in cut else v, call)
                for rows in (torch.arange(at, at + want) % have for at in range(0, have, want))
            ]
    for piece in pieces:
        try:
            yield signature.flatten(*piece)
        except (TypeError, ValueError) as error:
            raise ValueError(f"does not fit the example inputs: {error}") from None
