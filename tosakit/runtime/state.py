"""The buffers that carry over from one call of a program to the next."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch

from tosa_ref.forking import delays_forks
from tosakit.runtime.ports import Port

# The locks are kept outside the states, so that a program can still be copied.
_locks: "WeakKeyDictionary[State, threading.RLock]" = WeakKeyDictionary()


class State:
    """One set of buffers, which a program and all of its variants share.

    Those that have `ports` are held as integers, and turned into floats only when asked for.
    """

    def __init__(self, first: Mapping[str, torch.Tensor], ports: Mapping[str, Port]) -> None:
        self._first, self.ports = first, ports
        self.assign(first)

    @delays_forks
    def __getstate__(self) -> dict[str, Any]:
        """The buffers as they are between two calls."""
        with self.lock():
            return dict(vars(self))

    def lock(self) -> AbstractContextManager[object]:
        """Calls that carry state take turns. Others may run side by side."""
        return _locks.setdefault(self, threading.RLock()) if self._first else nullcontext()

    @delays_forks
    def assign(
        self, values: Mapping[str, torch.Tensor], integers: Mapping[str, torch.Tensor] = {}
    ) -> None:
        """`integers` are kept wherever they stand for the same values."""
        shown = {name: value.clone() for name, value in self.checked(values).items()}
        with self.lock():
            self._held = dict(integers)
            self._shown: dict[str, torch.Tensor] | None = shown

    @property
    @delays_forks
    def values(self) -> dict[str, torch.Tensor]:
        """The buffers in the model's types. Changes to them count, until the next call."""
        with self.lock():
            if (shown := self._shown) is None:
                self._shown = shown = {name: self._as_shown(name) for name in self._held}
            return shown

    def operands(self) -> dict[str, torch.Tensor]:
        """The buffers as a call takes them."""
        if (shown := self._shown) is None:
            return self._held
        shown = self.checked(shown)
        return shown | {name: self._as_held(name, shown[name]) for name in self.ports}

    def update(self, results: Sequence[torch.Tensor]) -> None:
        """Take the buffers that a call gave."""
        self._held = {name: new.contiguous() for name, new in zip(self._first, results)}
        self._shown = None

    def finer_than_shown(self) -> dict[str, torch.Tensor]:
        """The integers that the model's own type, such as bfloat16, is too coarse to give back."""
        coarse = [name for name, port in self.ports.items() if port.host_dtype.itemsize < 4]
        operands = self.operands() if coarse else {}
        return {name: operands[name] for name in coarse}

    def _as_shown(self, name: str) -> torch.Tensor:
        held, port = self._held[name], self.ports.get(name)
        return port.to_tensor(held.numpy()) if port else held

    def _as_held(self, name: str, shown: torch.Tensor) -> torch.Tensor:
        if name in self._held and torch.equal(shown, self._as_shown(name)):
            return self._held[name]
        return self.ports[name].for_integers().to_tensor(self.ports[name].to_array(shown))

    def checked(self, state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The state on the CPU and in the graph's order, if its names and types are right."""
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
        return {name: state[name].detach().cpu() for name in first}
