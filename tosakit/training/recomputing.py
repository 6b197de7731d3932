"""Lets a student round what `torch.utils.checkpoint` computes again in the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.autograd.graph import saved_tensors_hooks

from lowering.frontend.torch_private import current_saved_tensors_hooks


def around_recomputation(start: Callable[[], Callable[[], AbstractContextManager[Any]]]) -> None:
    """If a checkpointed part has just begun, have it recomputed in a context that `start` makes."""
    hooks = current_saved_tensors_hooks()
    if hooks is None or getattr(hooks[1], "__module__", "") != "torch.utils.checkpoint":
        return
    (pack, unpack), context = hooks, start()

    def unpack_in_context(packed: Any) -> Any:
        with context():
            return unpack(packed)

    # These take the place of the checkpoint's own hooks, so it removes them when its part ends.
    replacement = saved_tensors_hooks(pack, unpack_in_context)
    replacement.__exit__()
    replacement.__enter__()
