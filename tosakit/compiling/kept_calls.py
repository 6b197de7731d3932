"""The calibration calls that a compilation keeps, since the user's data is read only once."""

import heapq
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
    state. Otherwise they are spread over the data.
    """

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        size = sum(
            torch.Size(spec.shape).numel() * spec.dtype.itemsize for spec in signature.tensors
        )
        self._capacity = min(max(_MAX_BYTES // max(size, 1), 1), _MAX_CALLS)
        self._heap: list[tuple[float, int, list[torch.Tensor]]] = []
        """Each call's priority, its position in the data, and its tensors."""
        self.seen = 0
        """How many calls the data had."""

    def __len__(self) -> int:
        return len(self._heap)

    def add(self, tensors: list[torch.Tensor]) -> None:
        priority = -self.seen if self._signature.state else -(self.seen * _GOLDEN_RATIO % 1)
        if len(self) == self._capacity and priority > self._heap[0][0]:
            heapq.heappop(self._heap)
        if len(self) < self._capacity:
            # A loader may use the same memory for its next batch.
            copies = [tensor.detach().clone() for tensor in tensors]
            heapq.heappush(self._heap, (priority, self.seen, copies))
        self.seen += 1

    def calls(self, most: int | None = None) -> list[list[torch.Tensor]]:
        """All the calls in the data's order, or so many of them, chosen as the kept ones were."""
        chosen = heapq.nlargest(len(self) if most is None else most, self._heap)
        return [tensors for _, _, tensors in sorted(chosen, key=lambda entry: entry[1])]

    def batches(self) -> list[Any]:
        """All the calls, in a form that `calibration=` takes."""
        calls = (arguments_of(self._signature, tensors) for tensors in self.calls())
        return [(args, kwargs) if kwargs else args for args, kwargs in calls]
