"""The calibration calls that a compilation keeps, since the user's data is read only once."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowering.frontend.signature import Signature
from tosakit.runtime.calls import RESET, arguments_of

# The first call is kept whatever its size.
_MAX_BYTES, _MAX_CALLS = 64 << 20, 4096
# Calls that carry state are kept in stretches of this many, each with the state that it began in.
_STRETCH = 32
# Fewer calls than this may well all be easy ones.
_ENOUGH_CALLS = 32
# Multiples of an irrational number, modulo 1, spread evenly whatever period the data has.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def spread_priority(position: int) -> float:
    """Any number of positions with the highest priority lie evenly. The first has the highest."""
    return -(position * _GOLDEN_RATIO % 1)


@dataclass(frozen=True)
class Call:
    """A call of the flat model."""

    inputs: Sequence[torch.Tensor]
    state: Sequence[torch.Tensor] = ()
    """The state that it starts from. It is empty for a call that follows on from the one before."""
    held_back: bool = False
    """Whether nothing was fitted to it, so that it can judge a program."""
    batch: int = 0
    after_reset: bool = False

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [*self.inputs, *self.state]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class KeptCalls:
    """As many calls of one shape as fit in a budget, spread over the whole data.

    If the calls are `independent`, none follows on from another, so each keeps its own state.
    """

    def __init__(self, signature: Signature, independent: bool = False) -> None:
        self.signature, self.independent = signature, independent
        self._stretch = _STRETCH if signature.state and not independent else 1
        self._heap: list[tuple[tuple[float, int], bool, Call]] = []
        """Each call with its priority, and whether it follows on from this shape's last call."""
        self._bytes, self._highest_dropped = 0, (-math.inf, 0)
        self.seen = 0
        """How many calls the data had."""
        self.ending: tuple[Sequence[torch.Tensor], int] = (), 0
        """If the data ended at this shape: its last state, and the calls since the first state."""

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, call: Call, follows_on: bool = False) -> None:
        """The call's tensors are not copied, so nothing may write to them afterwards."""
        stretch, step = divmod(self.seen, self._stretch)
        priority = spread_priority(stretch), -self.seen
        self.seen += 1
        if priority <= self._highest_dropped:
            return
        has_own_state = not follows_on or (step == 0 and stretch > 0)
        call = replace(call, state=call.state if has_own_state else ())
        heapq.heappush(self._heap, (priority, follows_on, call))
        self._bytes += call.nbytes
        while len(self) > _MAX_CALLS or (len(self) > 1 and self._bytes > _MAX_BYTES):
            self._highest_dropped, _, dropped = heapq.heappop(self._heap)
            self._bytes -= dropped.nbytes

    def calls(self, most: int | None = None) -> list[Call]:
        """All the calls in the data's order, or so many of them, chosen as the kept ones were."""
        return self._in_order(heapq.nlargest(len(self) if most is None else most, self._heap))

    def for_judging(self, most: int) -> list[Call]:
        """Calls to run, of which those that are held back count. If none was, they all count."""
        held_back = [entry for entry in self._heap if entry[2].held_back]
        if held_back and self._stretch == 1:
            return self._in_order(heapq.nlargest(most, held_back))
        return self.calls(most)

    def fitted_beside(self, most: int) -> list[Call]:
        """Calls that were fitted to, to run beside held-back ones that are too few to trust."""
        fitted = [entry for entry in self._heap if not entry[2].held_back]
        held_back = min(len(self) - len(fitted), most)
        if not held_back or self._stretch > 1:
            return []
        return self._in_order(heapq.nlargest(min(2 * most, _ENOUGH_CALLS) - held_back, fitted))

    @staticmethod
    def _in_order(entries: list[tuple[tuple[float, int], bool, Call]]) -> list[Call]:
        """Where two stretches meet, the state runs on, so that its errors can add up."""
        by_position = {-priority[1]: rest for priority, *rest in entries}
        calls: list[Any] = []
        for position, (follows_on, call) in sorted(by_position.items()):
            runs_on = follows_on and position - 1 in by_position
            calls.append(replace(call, state=()) if runs_on else call)  # type: ignore[type-var]
        return calls


def kept_batches(family: Sequence[KeptCalls]) -> list[Any]:
    """The data's calls of every shape, in their order and in a form that `calibration=` takes."""
    calls = [(call, kept) for kept in family if not kept.independent for call in kept.calls()]
    batches: list[Any] = []
    for call, kept in sorted(calls, key=lambda pair: pair[0].batch):
        args, kwargs = arguments_of(kept.signature, call.inputs)
        batches += [RESET] * call.after_reset + [(args, kwargs) if kwargs else args]
    return batches
