"""What lies in SRAM at each step of a run. Needs no torch."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import NamedTuple, Self

from tosakit.backends.memory_plan import Allocation


class Step(NamedTuple):
    delegate: int | None
    """None for a copy or a conversion between delegates."""
    layers: Sequence[str]


class Live(NamedTuple):
    allocation: Allocation
    bytes: int
    """Its size, less what it shares with another, as when a result overwrites its operand."""


@dataclass(frozen=True)
class Timeline:
    steps: Sequence[Step]
    allocations: Sequence[Allocation]
    """Those in SRAM. Their first and last steps count through the whole run."""
    constant_bytes: Sequence[Mapping[str, int]]
    """For each delegate, the weights and commands of each layer."""
    footprint: Mapping[str, int] | None = None
    """The whole program's "sram_bytes", "flash_bytes" and "dram_bytes", if C can hold it."""

    def to_json(self) -> bytes:
        return json.dumps([getattr(self, own.name) for own in fields(self)]).encode()

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        steps, allocations, *rest = json.loads(data)
        steps = [Step(delegate, tuple(layers)) for delegate, layers in steps]
        return cls(steps, [Allocation(*row) for row in allocations], *rest)

    @cached_property
    def _alive(self) -> list[list[Allocation]]:
        """For each step, in the order of their addresses."""
        alive: list[list[Allocation]] = [[] for _ in self.steps]
        for allocation in sorted(self.allocations, key=_address):
            for step in range(allocation.first, allocation.last + 1):
                alive[step].append(allocation)
        return alive

    @cached_property
    def sram_bytes(self) -> list[int]:
        """The bytes in use at each step. The footprint also has the gaps between them."""
        return [sum(size for _, size in _unshared(alive)) for alive in self._alive]

    @cached_property
    def peak(self) -> int:
        """The position of the first step that uses the most."""
        return self.sram_bytes.index(max(self.sram_bytes))

    def live_at(self, step: int) -> list[Live]:
        """What is in use at a step, the largest first. The bytes add up to the step's."""
        return sorted(map(Live._make, _unshared(self._alive[step])), key=lambda live: -live.bytes)

    def layer_peaks(self) -> Counter[tuple[int | None, str]]:
        """The most that is in use while each layer runs, by its delegate and its name."""
        peaks: Counter[tuple[int | None, str]] = Counter()
        for (delegate, layers), size in zip(self.steps, self.sram_bytes):
            for layer in layers:
                peaks[delegate, layer] = max(peaks[delegate, layer], size)
        return peaks


def _address(allocation: Allocation) -> tuple[str, int, int]:
    return allocation.block, allocation.offset, -allocation.size_bytes


def _unshared(by_address: Iterable[Allocation]) -> Iterator[tuple[Allocation, int]]:
    block, covered = "", 0
    for allocation in by_address:
        start, end = allocation.offset, allocation.offset + allocation.size_bytes
        if allocation.block != block:
            block, covered = allocation.block, 0
        if end > max(start, covered):
            yield allocation, end - max(start, covered)
            covered = end
