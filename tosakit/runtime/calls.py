"""Turns data, in the forms that users have it, into calls of the flat model."""

from collections.abc import Iterable, Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from lowering.frontend.signature import Signature, TensorSpec
from lowering.frontend.torch_private import pytree


class _Marker(Enum):
    RESET = "RESET"


RESET = _Marker.RESET
"""Among batches, it starts the model's state afresh."""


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


def dispatched_calls(
    signatures: Sequence[Signature], batch: Any
) -> list[tuple[int, list[torch.Tensor]]]:
    """The flat inputs of a batch, with the position of the signature that takes them.

    A batch of a size that none takes is cut or filled to fit the first that it can.
    """
    # What a signature does not take counts as a label, so the one that takes the most goes first.
    order = sorted(range(len(signatures)), key=lambda index: -len(signatures[index].tensors))
    errors = {}
    for resize in (False, True):
        for index in order:
            signature = signatures[index]
            call = _as_call(signature, batch)
            try:
                pieces = _in_batches_of(signature, call) if resize else [call]
                return [(index, signature.flatten(*piece)) for piece in pieces]
            except (TypeError, ValueError) as error:
                errors[index] = error
    others = "".join(f"\nNor does it fit the variant {variant}" for variant in signatures[1:])
    raise ValueError(f"does not fit the example inputs: {errors[0]}{others}")


def _as_call(signature: Signature, batch: Any) -> tuple[Any, Any]:
    """A batch as arguments and keywords, without its labels."""
    example_args, example_kwargs = signature.in_spec.unflatten(signature.inputs)
    count = len(example_args)
    values = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    names = [getattr(spec, "name", None) for spec in example_args]
    constants = {name: example for name, example in example_kwargs.items() if _is_constant(example)}
    wanted = [name for name in example_kwargs if name not in constants]
    args: Sequence[Any]
    if isinstance(batch, Mapping) and all(name in batch for name in names):
        args, kwargs = [batch[name] for name in names], batch
    elif len(values) == 2 and example_kwargs and _holds_keywords(values[1], wanted):
        args, kwargs = values[0] if isinstance(values[0], tuple | list) else values[:1], values[1]
    else:
        # A DataLoader's labels come after the inputs.
        keywords = example_kwargs if len(values) == count + len(example_kwargs) else wanted
        args, kwargs = values[:count], dict(zip(keywords, values[count:]))
    return args, constants | {name: kwargs[name] for name in example_kwargs if name in kwargs}


def _holds_keywords(value: Any, names: Iterable[str]) -> bool:
    return isinstance(value, Mapping) and all(name in value for name in names)


def _is_constant(example: Any) -> bool:
    return not any(isinstance(leaf, TensorSpec) for leaf in pytree.tree_leaves(example))


def _in_batches_of(signature: Signature, call: tuple[Any, Any]) -> list[tuple[Any, Any]]:
    """A call, cut or filled to the signature's batch size if that is all that differs."""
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
                for rows in (_rows(at, want, have) for at in range(0, have, want))
            ]
    return pieces


def _rows(first: int, count: int, batch_size: int) -> torch.Tensor:
    """Positions that go round a batch. On the CPU, they can index a tensor on any device."""
    return torch.arange(first, first + count, device="cpu") % batch_size
