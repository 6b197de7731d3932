"""Reads the `variants` argument of `tosakit.compile`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch

Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def variant_calls(
    variants: Mapping[str, Any],
    example_args: Sequence[Any] | None,
    example_kwargs: Mapping[str, Any] | None,
) -> dict[str, Call]:
    """The arguments and keywords of each variant."""
    if not isinstance(variants, Mapping) or not all(isinstance(name, str) for name in variants):
        raise TypeError("variants maps names to examples, as in variants={'short': (x,)}")
    calls: dict[str, Call] = {}
    for name, example in variants.items():
        if isinstance(example, torch.Tensor):
            calls[name] = (example,), {}
        elif isinstance(example, Mapping):
            calls[name] = (), dict(example)
        elif not isinstance(example, tuple | list):
            raise TypeError(
                f"variant {name!r} is {type(example).__name__}: give a tuple of arguments, "
                "or a pair of arguments and keywords"
            )
        # A model's own two arguments may be a tuple and a dict, which the example then shows.
        elif _is_pair(example) and (example_kwargs or not _is_pair(example_args or ())):
            calls[name] = tuple(example[0]), dict(example[1])
        else:
            calls[name] = tuple(example), {}
    return calls


def _is_pair(values: Sequence[Any]) -> bool:
    return (
        len(values) == 2 and isinstance(values[0], tuple | list) and isinstance(values[1], Mapping)
    )
