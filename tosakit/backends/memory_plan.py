"""How one delegate uses its memory, step by step, as its compiler laid it out."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

Kind: TypeAlias = Literal["input", "result", "scratch", "weights", "state"]
PORTS = "(ports)"
"""Stands for a layer's name in work that only moves or converts inputs and outputs."""


class Allocation(NamedTuple):
    """Bytes that are in use from one step to another, both included."""

    owner: str
    """The layer that writes them, or the name of the input or the state."""
    kind: Kind
    type: str
    """The tensor's type and shape, if it has one in the TOSA file."""
    offset: int
    size_bytes: int
    first: int
    last: int
    block: str = "arena"
    """The block of memory in which the offset counts, such as "arena" or "fast_arena"."""


class MemoryPlan(NamedTuple):
    steps: Sequence[Sequence[str]]
    """The layers that run in each step. Layers that are fused or interleaved share a step."""
    allocations: Sequence[Allocation]
    constant_bytes: Mapping[str, int]
    """The weights and commands of each layer. What layers share counts for the first of them."""

    @classmethod
    def from_json(cls, stored: Sequence[Any]) -> Self:
        steps, allocations, constant_bytes = stored
        allocations = tuple(Allocation(*row) for row in allocations)
        return cls(tuple(map(tuple, steps)), allocations, constant_bytes)
