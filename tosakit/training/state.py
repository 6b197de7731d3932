"""The tensors that a student's model carries from one call to the next."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lowering.frontend import attributes
from tosakit.runtime.borrowing import give_state


class State:
    """Knows where a model keeps its program's state, and how that state starts."""

    def __init__(self, model: nn.Module, first: Mapping[str, Tensor]) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        # A parameter that `forward` writes is trained, so it never starts again.
        self._first = {name: value for name, value in first.items() if name not in parameters}
        self._paths = {name: _paths_of(model, name, value) for name, value in self._first.items()}

    def reset(self, model: nn.Module) -> None:
        give_state(model, self._first)

    def values(self, model: nn.Module, names: Mapping[str, Tensor]) -> list[Tensor]:
        leaves = attributes.leaves(model) if names else {}
        return [
            leaves[self._paths[name][0]] if name in self._paths else model.get_parameter(name)
            for name in names
        ]

    @contextmanager
    def carrying(self, model: nn.Module) -> Iterator[None]:
        """Surrounds a call, so that its gradients reach no earlier call and need no later state."""
        if not self._first:
            yield
            return
        # The call may overwrite a state that its own backward pass needs.
        with torch.autograd.graph.saved_tensors_hooks(_saved, lambda tensor: tensor):
            yield
        leaves = attributes.leaves(model)
        copies: dict[attributes.Path, Tensor] = {}
        for paths in self._paths.values():
            copies |= dict.fromkeys(paths, leaves[paths[0]].detach().clone())
        attributes.replace_leaves(model, copies.get)


def _saved(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().clone()


def _paths_of(model: nn.Module, name: str, value: Tensor) -> list[attributes.Path]:
    before = attributes.leaves(model)
    with attributes.restoring(model):
        give_state(model, {name: value})
        return [path for path, leaf in attributes.leaves(model).items() if leaf is not before[path]]
