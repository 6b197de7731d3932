"""Lets the user's model run, and then gives it back as it was."""

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

# How many objects and containers deep to look from a module, as in looking for its state.
_MAX_DEPTH = 6
# Objects of these packages, such as loggers, queues and optimizers, are not the model's own.
_FOREIGN_PACKAGES = sys.stdlib_module_names | {"torch"}


def devices_of(model: nn.Module) -> set[torch.device]:
    return {tensor.device for tensor in chain(model.parameters(), model.buffers())}


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Undo what happens inside to the model's attributes and tensors, and to random generators.

    A copy would not do: a pruned model cannot be copied, and a closure leads to the original.
    """
    with ExitStack() as undo:
        for part in _parts(model):
            if isinstance(part, torch.Tensor):
                if part.layout is torch.strided and not part.is_meta:
                    undo.callback(_restore_tensor, part, part.data, part.data.to("cpu", copy=True))
            elif isinstance(part, torch.Generator):
                undo.callback(part.set_state, part.get_state())
            elif isinstance(part, dict):
                undo.callback(_restore_dict, part, list(part.items()))
            elif isinstance(part, list | deque | set):
                undo.callback(_restore_collection, part, list(part))
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in devices_of(model):
            backend: Any = getattr(torch, device.type, None)
            if hasattr(backend, "get_rng_state"):
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


def _parts(model: nn.Module) -> list[Any]:
    """The model's tensors and containers, with each object's attributes as a dict."""
    pending: list[tuple[Any, int]] = [(vars(module), 0) for module in model.modules()]
    found = {}
    for value, depth in pending:
        if id(value) not in found:
            found[id(value)] = value
            if depth <= _MAX_DEPTH:
                pending += [(inner, depth + 1) for inner in _inside(value)]
    # Subclasses of Tensor include those that have no values, such as a traced graph's.
    return [
        part
        for part in found.values()
        if not isinstance(part, torch.Tensor) or type(part) in (torch.Tensor, nn.Parameter)
    ]


def _inside(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple | deque):
        return list(value)
    is_foreign = type(value).__module__.partition(".")[0] in _FOREIGN_PACKAGES
    if isinstance(value, type) or (
        is_foreign and not isinstance(value, SimpleNamespace | nn.Module)
    ):
        return []
    return [vars(value)] if hasattr(value, "__dict__") else []


def _restore_tensor(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
    now = memory.cpu()
    if not torch.equal(now, values):
        both_nan = (now != now) & (values != values)
        if not ((now == values) | both_nan).all():
            # Autograd does not see a write through `data`, so a pending backward pass still works.
            memory.copy_(values)
    tensor.data = memory


def _restore_dict(holder: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if list(map(id, chain(*holder.items()))) != list(map(id, chain(*items))):
        holder.clear()
        for key, value in items:
            holder[key] = value


def _restore_collection(holder: list[Any] | deque[Any] | set[Any], items: list[Any]) -> None:
    if list(map(id, holder)) != list(map(id, items)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(items)
