"""Keeps a call's inputs, its results, the state and the constants from sharing memory by chance.

A compiled graph treats each tensor as a value. That is right only while a write to one tensor
cannot reach another.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from lowering.frontend.arrays import share_memory
from lowering.frontend.signature import Signature


def require_separate_writes(
    signature: Signature, inputs: Sequence[torch.Tensor], state: Mapping[str, torch.Tensor]
) -> None:
    """Refuse a call in which the model's write to one input would also change something else."""
    if not signature.written_inputs:
        return
    names = [f"input {spec.name!r}" for spec in signature.tensors]
    names += [f"state {name!r}" for name in state]
    tensors = [*inputs, *state.values()]
    for written in signature.written_inputs:
        for other, tensor in enumerate(tensors):
            if other != written and _overlap(tensors[written], tensor):
                raise ValueError(
                    f"the model writes {names[written]}, which shares memory with {names[other]}: "
                    "it was compiled for separate tensors, so pass a clone of one"
                )


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """As `share_memory`, on any device."""
    if a.is_cpu or a.device != b.device:
        return share_memory(a, b)
    if a is b:
        return True
    try:
        if not _storage(a) or _storage(a) != _storage(b):
            return False
    except RuntimeError:  # A device that only records operations has no memory to show.
        return False
    # The same views of memory on the CPU overlap in the same way. Nothing ever touches it.
    memory = torch.UntypedStorage(a.untyped_storage().nbytes(), device="cpu")
    views = (
        x.new_empty(0, device="cpu").set_(memory, x.storage_offset(), x.shape, x.stride())
        for x in (a, b)
    )
    return share_memory(*views)


def with_own_memory(results: Iterable[Any], others: Iterable[torch.Tensor]) -> list[Any]:
    """The results, with a copy of each that lies in the memory of another or of one of `others`."""
    taken = {_storage(tensor) for tensor in others}
    separate = []
    for result in results:
        if isinstance(result, torch.Tensor):
            result = result.clone() if _storage(result) in taken else result
            taken.add(_storage(result))
        separate.append(result)
    return separate


def _storage(tensor: torch.Tensor) -> int:
    # A sparse tensor has no single storage. All count as one, so they are copied to be safe.
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0
