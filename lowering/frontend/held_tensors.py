"""Lets export see the tensors that a model keeps inside plain objects, such as a KV cache.

Export traces a module's own attributes only. It takes any other tensor for a constant, and a
write to one would change the user's model rather than become state.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from lowering.frontend.attributes import MAX_DEPTH, MODULE_INTERNALS


class _Reference(NamedTuple):
    """`holder[key]` is `tensor`. The holder is a list, a dict, or an object's attributes."""

    holder: Any
    key: Any
    tensor: torch.Tensor
    path: str


@contextmanager
def held_tensors_as_buffers(model: nn.Module) -> Iterator[None]:
    """While the model is traced, each such tensor is a buffer, whose traced form its holder has."""
    homes = {
        id(buffer): (module, name)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    }
    references: list[_Reference] = []
    seen: set[int] = set()

    def lend(*_: Any) -> None:
        for holder, key, tensor, _path in references:
            holder[key] = getattr(*homes[id(tensor)])

    def restore(*_: Any) -> None:
        for holder, key, tensor, _path in references:
            holder[key] = tensor

    with ExitStack() as undo:
        for module in (m for m in model.modules() if not isinstance(m, fx.GraphModule)):
            for name in sorted(vars(module).keys() - MODULE_INTERNALS):
                for reference in _references(vars(module)[name], name, seen, MAX_DEPTH):
                    references.append(reference)
                    if id(reference.tensor) not in homes:
                        buffer = re.sub(r"\W", "_", reference.path)
                        module.register_buffer(buffer, reference.tensor, persistent=False)
                        undo.callback(delattr, module, buffer)
                        homes[id(reference.tensor)] = module, buffer
        if references:
            undo.enter_context(model.register_forward_pre_hook(lend, prepend=True))
            undo.enter_context(model.register_forward_hook(restore, always_call=True))
        yield


def _references(value: Any, path: str, seen: set[int], depth: int) -> Iterator[_Reference]:
    if isinstance(value, torch.Tensor | nn.Module | type | FunctionType | ModuleType):
        return
    holder = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", None)
    if not depth or not holder or id(holder) in seen:
        return
    seen.add(id(holder))
    for key, item in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if type(item) is not torch.Tensor:
            yield from _references(item, f"{path}_{key}", seen, depth - 1)
        elif not isinstance(holder, tuple) and not item.requires_grad:
            yield _Reference(holder, key, item, f"{path}_{key}")
