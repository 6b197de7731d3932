"""How a call of the model maps to the tensors of its flat graph."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from lowering.frontend.torch_private import pytree


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Signature:
    """The graph takes the tensors among `inputs`, then the state. It gives the model's outputs,
    then the new state, then the new value of each input in `written_inputs`.
    """

    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec
    inputs: tuple[Any, ...]
    """For each leaf of (args, kwargs): a `TensorSpec`, or the plain value that export fixed."""
    state: Mapping[str, torch.Tensor]
    """Each buffer that the model writes, with its first value."""
    written_inputs: tuple[int, ...]

    @property
    def tensors(self) -> list[TensorSpec]:
        return [spec for spec in self.inputs if isinstance(spec, TensorSpec)]

    def state_among(self, results: Sequence[Any]) -> list[torch.Tensor]:
        """The next state, out of the flat model's results."""
        return list(results[self.out_spec.num_leaves :][: len(self.state)])

    def without_state(self, results: Sequence[Any]) -> list[Any]:
        """The other results: the outputs, and then the inputs that were written."""
        count = self.out_spec.num_leaves
        return [*results[:count], *results[count + len(self.state) :]]

    def __str__(self) -> str:
        return _call_text(*self.in_spec.unflatten([_describe(spec) for spec in self.inputs]))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """The tensors of a call, checked against those that the model was compiled for."""
        is_plain = not kwargs and len(args) == self._plain_arguments
        leaves = args if is_plain else self._leaves(args, kwargs)
        tensors = []
        for spec, leaf in zip(self.inputs, leaves):
            if not isinstance(spec, TensorSpec):
                if isinstance(leaf, torch.Tensor) or not _same(leaf, spec):
                    raise ValueError(f"an argument was fixed to {spec!r} at export, not {leaf!r}")
            elif not isinstance(leaf, torch.Tensor) or leaf.dtype != spec.dtype:
                raise TypeError(
                    f"input {spec.name!r} has the wrong dtype: "
                    f"expected {_describe(spec)}, got {_describe(leaf)}"
                )
            elif leaf.shape != spec.shape:
                raise ValueError(
                    f"input {spec.name!r} has the wrong shape: expected {spec.shape}, "
                    f"got {tuple(leaf.shape)}. TOSA shapes are fixed when compiling"
                )
            else:
                tensors.append(leaf)
        return tensors

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        """The model's result, from its leaves."""
        return outputs[0] if self.out_spec.is_leaf() else self.out_spec.unflatten(outputs)

    @cached_property
    def _plain_arguments(self) -> int | None:
        """How many arguments there are, if all are positional and none is a container."""
        plain = pytree.tree_flatten(((0,) * len(self.inputs), {}))[1]
        return len(self.inputs) if self.in_spec == plain else None

    def _leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        kwargs = in_exported_order(self.in_spec, kwargs)
        try:
            return self.in_spec.flatten_up_to((tuple(args), kwargs))
        except ValueError:
            raise ValueError(
                f"the model takes {self}, but was given {_given_text(args, kwargs)}"
            ) from None


def in_exported_order(in_spec: pytree.TreeSpec, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments in the order that export saw, if they are the same ones."""
    keywords = in_spec.child(1).context
    return {name: kwargs[name] for name in (keywords if set(kwargs) == set(keywords) else kwargs)}


def matching(
    example: Signature,
    variants: Mapping[str, Signature],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[str | None, list[torch.Tensor]]:
    """The name of the variant that takes a call, or None for the example, and its tensors."""
    if not variants:
        return None, example.flatten(args, kwargs)
    for name, signature in ((None, example), *variants.items()):
        with suppress(TypeError, ValueError):
            return name, signature.flatten(args, kwargs)
    compiled = "".join(f"\n  variant {name!r}: {variant}" for name, variant in variants.items())
    raise ValueError(
        f"the program was given {_given_text(args, kwargs)}, but TOSA shapes are fixed when "
        f"compiling, and it takes only:\n  the example: {example}{compiled}"
    )


def _given_text(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    return _call_text(*pytree.tree_map(_describe, (tuple(args), dict(kwargs))))


def _same(given: Any, fixed: Any) -> bool:
    """Equality, except that NaN is the same as NaN."""
    return bool(given == fixed or (given != given and fixed != fixed))


def _describe(leaf: Any) -> str:
    if isinstance(leaf, TensorSpec | torch.Tensor):
        return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)}"
    return repr(leaf) if isinstance(leaf, int | float | str | None) else type(leaf).__name__


def _call_text(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    parts = [*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())]
    return "(" + ", ".join(parts).replace("'", "") + ")"
