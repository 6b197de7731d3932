"""The buffers that carry over from one call of a program to the next."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from weakref import WeakKeyDictionary

import torch

# The locks are kept outside the states, so that a program can still be copied.
_locks: "WeakKeyDictionary[State, threading.RLock]" = WeakKeyDictionary()


class State:
    """One set of buffers, which a program and all of its variants share."""

    def __init__(self, first: Mapping[str, torch.Tensor]) -> None:
        self._first = first
        self.assign(first)

    def lock(self) -> AbstractContextManager[object]:
        """Calls that carry state take turns. Others may run side by side."""
        return _locks.setdefault(self, threading.RLock()) if self._first else nullcontext()

    def assign(self, values: Mapping[str, torch.Tensor]) -> None:
        with self.lock():
            self.values = {name: value.clone() for name, value in self.checked(values).items()}

    def checked(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The state in the graph's order, provided that it has the right names and types."""
        first = self._first
        if state.keys() != first.keys():
            raise ValueError(f"the state must have the names {list(first)}, but has {list(state)}")
        for name, wanted in first.items():
            given = state[name]
            if not isinstance(given, torch.Tensor):
                raise TypeError(f"state {name!r} must be a tensor, not {type(given).__name__}")
            if (given.dtype, given.shape) != (wanted.dtype, wanted.shape):
                raise ValueError(
                    f"state {name!r} must be {wanted.dtype}{list(wanted.shape)}, "
                    f"but is {given.dtype}{list(given.shape)}"
                )
        return {name: state[name].detach() for name in first}
