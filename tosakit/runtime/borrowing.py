"""Lets the user's model run, and then gives it back as it was."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from lowering.frontend import attributes


def devices_of(model: nn.Module) -> set[torch.device]:
    return {tensor.device for tensor in chain(model.parameters(), model.buffers())}


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Undo what happens inside to the model's attributes and tensors, and to random generators.

    A copy would not do: a pruned model cannot be copied, and a closure leads to the original.
    """
    with ExitStack() as undo:
        undo.enter_context(attributes.restoring(model, tensor_values=True))
        for layer in model.modules():  # A scripted module keeps its mode outside its attributes.
            undo.callback(setattr, layer, "training", layer.training)
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices_of(model):
            backend: Any = getattr(torch, device.type, None)
            if hasattr(backend, "get_rng_state"):
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


def give_state(model: nn.Module, state: Mapping[str, torch.Tensor]) -> None:
    """Put a program's state where the model keeps it. Use it on a borrowed model."""
    tensors = {
        path: leaf for path, leaf in attributes.leaves(model).items() if torch.is_tensor(leaf)
    }
    # State in a container is named after its path, as `cache[0]` becomes "cache_0".
    paths = {_as_words(".".join(map(str, path))): path for path in tensors}
    paths |= {attributes.spelled(path): path for path in tensors}
    modules = dict(model.named_modules(remove_duplicate=False))
    by_path, by_identity = {}, {}
    for name, value in state.items():
        # A module that has two names has only one path, and the state may go by the other.
        owner, _, attribute = name.rpartition(".")
        path = paths.get(name) or paths.get(_as_words(name))
        old = tensors[path] if path else getattr(modules.get(owner), attribute, None)
        if not isinstance(old, torch.Tensor):
            raise ValueError(f"the program has the state {name!r}, which the model lacks")
        if isinstance(old, nn.Parameter):
            old.data.copy_(value)
        else:
            by_path[path] = by_identity[id(old)] = value.to(old.device, old.dtype, copy=True)
    # A cache may hold the same tensors under other names.
    attributes.replace_leaves(
        model, lambda path, leaf: by_path.get(path, by_identity.get(id(leaf), leaf))
    )


def _as_words(name: str) -> str:
    return re.sub(r"\W", "_", name).rstrip("_")
