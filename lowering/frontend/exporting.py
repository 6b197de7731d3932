"""`torch.export`, one call at a time, and without changing the model."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from lowering.frontend.held_tensors import held_tensors_as_buffers
from lowering.frontend.observers import frozen_fake_quantizers
from lowering.frontend.torch_private import pytree

TRACING = threading.RLock()
"""Held while tracing, for which PyTorch patches classes and flags that all threads share."""

_GROWING_CACHE_ADVICE = (
    "the model returns a cache that grows with each call, and TOSA shapes are fixed. To compile it "
    "without a cache, pass example_kwargs={'use_cache': False}. To generate text, wrap it in "
    "transformers.integrations.executorch.TorchExportableModuleWithStaticCache"
)


def export(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> ExportedProgram:
    # Export takes a tensor that is passed twice for one input, so each gets a copy.
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda t: t.detach().clone(), (tuple(args), dict(kwargs or {}))
    )
    with TRACING, held_tensors_as_buffers(model), frozen_fake_quantizers(model):
        try:
            return torch.export.export(model, tuple(args), kwargs)
        except RuntimeError as error:
            if "transformers.cache_utils" in str(error) and "in output" in str(error):
                raise ValueError(_GROWING_CACHE_ADVICE) from error
            raise
