"""Turns calibration data, in the forms that users have it, into calls of the flat model."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from lowering.frontend.signature import Signature
from lowering.frontend.torch_private import pytree
from quantizer import CalibrationError


@torch.no_grad()
def run_batches(flat_model: Any, signature: Signature, data: Iterable[Any]) -> None:
    """Call a flat model on each batch, handing its state on from one to the next."""
    if isinstance(data, torch.Tensor):
        data = [data]
    console = Console(stderr=True)
    if console.is_terminal:
        data = track(data, "Calibrating", console=console, transient=True)
    state, first, calls = list(signature.state.values()), signature.out_spec.num_leaves, 0
    for number, batch in enumerate(data):
        try:
            for tensors in _calls(signature, batch):
                state = flat_model(*tensors, *state)[first : first + len(state)]
                calls += 1
        except CalibrationError as error:
            raise CalibrationError(f"calibration batch {number} {error}") from None
    if not calls:
        raise CalibrationError("the calibration data is empty, or was already read")


def _calls(signature: Signature, batch: Any) -> Iterator[list[torch.Tensor]]:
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
            raise CalibrationError(f"does not fit the example inputs: {error}") from None
