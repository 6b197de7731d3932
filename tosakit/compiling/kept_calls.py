"""The calibration calls that a compilation keeps, since the user's data is read only once."""

import heapq
import math
from collections.abc import Sequence
from typing import Any

import torch

from lowering.frontend.signature import Signature
from tosakit.runtime.calls import arguments_of

# The first call is kept whatever its size.
_MAX_BYTES, _MAX_CALLS = 64 << 20, 4096
# Multiples of the golden ratio, modulo 1, spread evenly whatever period the data has.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class KeptCalls:
    """As many calls of the whole model as fit in a budget, each as its flat input tensors.

    If the model has state they are its first calls, so that they can be made again from its first
    state. Otherwise they are spread over the data, as are `independent` calls.

    A call that does not follow on from the one before has its state after its inputs.
    """

    def __init__(self, signature: Signature, independent: bool = False) -> None:
        self.signature, self.independent = signature, independent
        self._heap: list[tuple[float, int, int, list[torch.Tensor]]] = []
        """Each call's priority, its position among these calls, its batch, and its tensors."""
        self._bytes, self._highest_dropped = 0, -math.inf
        self.seen = 0
        """How many calls the data had."""

    def __len__(self) -> int:
        return len(self._heap)

    def add(
        self, tensors: list[torch.Tensor], state: Sequence[torch.Tensor] = (), batch: int = 0
    ) -> None:
        in_sequence = self.signature.state and not self.independent
        priority = -self.seen if in_sequence else -(self.seen * _GOLDEN_RATIO % 1)
        self.seen += 1
        if priority <= self._highest_dropped:
            return
        # A loader may use the same memory for its next batch. Nothing writes to a state.
        call = [*(tensor.detach().clone() for tensor in tensors), *state]
        heapq.heappush(self._heap, (priority, self.seen, batch, call))
        self._bytes += sum(tensor.nbytes for tensor in call)
        while len(self) > _MAX_CALLS or (len(self) > 1 and self._bytes > _MAX_BYTES):
            self._highest_dropped, _, _, dropped = heapq.heappop(self._heap)
            self._bytes -= sum(tensor.nbytes for tensor in dropped)

    def calls(self, most: int | None = None) -> list[list[torch.Tensor]]:
        """All the calls in the data's order, or so many of them, chosen as the kept ones were."""
        chosen = heapq.nlargest(len(self) if most is None else most, self._heap)
        return [tensors for *_, tensors in sorted(chosen, key=lambda entry: entry[1])]


def kept_batches(family: Sequence[KeptCalls]) -> list[Any]:
    """The data's calls of every shape, in their order and in a form that `calibration=` takes."""
    entries = [
        (batch, position, kept.signature, tensors)
        for kept in family
        if not kept.independent
        for _, position, batch, tensors in kept._heap
    ]
    calls = (arguments_of(*entry[2:]) for entry in sorted(entries, key=lambda entry: entry[:2]))
    return [(args, kwargs) if kwargs else args for args, kwargs in calls]
