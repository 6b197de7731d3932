"""`torch.export`, one call at a time."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from lowering.frontend.torch_private import pytree

TRACING = threading.RLock()
"""Held while tracing, for which PyTorch patches classes and flags that all threads share."""


def export(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> ExportedProgram:
    # Export takes a tensor that is passed twice for one input, so each gets a copy.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().clone(), (tuple(args), dict(kwargs or {}))
    )
    with TRACING:
        return torch.export.export(model, tuple(args), kwargs)
