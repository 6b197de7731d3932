"""Everything that one call of a model does: its outputs, the inputs that it writes, its state."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from lowering.frontend.signature import Signature
from lowering.frontend.torch_private import pytree
from tosakit.program import Program

Effects: TypeAlias = dict[str, torch.Tensor]
"""Tensors by what a message calls them, such as "output 0", "input 1" or "state 'cache'"."""


def effect_names(signature: Signature) -> list[str]:
    """What each result of a flat graph is called."""
    return [
        *(f"output {index}" for index in range(signature.out_spec.num_leaves)),
        *(f"state {name!r}" for name in signature.state),
        *(f"input {index}" for index in signature.written_inputs),
    ]


def tensors_in(inputs: Sequence[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]


def state_of(model: Callable[..., Any]) -> dict[str, torch.Tensor]:
    """The tensors that a call could write, by name."""
    if isinstance(model, Program):
        return dict(model.state)
    assert isinstance(model, torch.nn.Module)
    attributes = {
        f"{path}.{name}".removeprefix("."): value
        for path, module in model.named_modules(remove_duplicate=False)
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }
    return {
        **attributes,
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }


@torch.no_grad()
def observe(model: Callable[..., Any], inputs: Sequence[Any], state: Sequence[str]) -> Effects:
    """Call a model on a copy of the inputs. `state` names the tensors of its own to look at."""
    inputs = pytree.tree_map_only(torch.Tensor, torch.clone, tuple(inputs))
    outputs = pytree.tree_leaves(model(*inputs))
    held = state_of(model)
    effects = {
        **{f"output {i}": torch.as_tensor(0 if v is None else v) for i, v in enumerate(outputs)},
        **{f"state {name!r}": held[name] for name in state if name in held},
        **{f"input {index}": value for index, value in enumerate(tensors_in(inputs))},
    }
    return {name: value.detach().clone() for name, value in effects.items()}


def paired(
    actual: Effects, expected: Effects, reference: str
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each pair of tensors with its name, once their number, shapes and dtypes agree."""
    ours, theirs = (sum(name.startswith("output") for name in e) for e in (actual, expected))
    if ours != theirs:
        raise AssertionError(f"there are {ours} outputs, but {reference} has {theirs}")
    for name, want in expected.items():
        got = actual.get(name)
        if got is None:
            raise AssertionError(f"{reference} has {name}, and what is tested does not")
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise AssertionError(
                f"{name} differs from {reference}: {got.dtype}{list(got.shape)}, "
                f"not {want.dtype}{list(want.shape)}"
            )
        yield name, got, want
