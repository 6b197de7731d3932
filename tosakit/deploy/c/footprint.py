"""The memory that a whole program takes, as the C lays it out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from tosakit.backends.build import Memory
from tosakit.deploy import MemoryUse
from tosakit.deploy.c.bundle import Bundle
from tosakit.deploy.c.self_test import stored_bytes
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.layout import aligned
from tosakit.deploy.methods import linked, methods_of
from tosakit.deploy.repeats import repeated_bytes, repeats_row
from tosakit.runtime.contents import Contents


@dataclass(frozen=True)
class Footprint:
    """It counts every delegate and variant. The processor's instructions and stack come on top."""

    arena_bytes: int
    fast_arena_bytes: int
    state_bytes: int
    constant_bytes: int
    """The commands and the weights."""
    first_state_bytes: int
    """The initial values of the state that does not start at zero."""
    self_test_bytes: int
    """The flash for the self-test's data. It is optional, so `flash_bytes` leaves it out."""
    memories: Mapping[str, Memory] = field(repr=False)
    """The memory that holds the "constants", the "arena" and the "fast_arena" during a run."""
    copied_bytes: int = field(repr=False)
    """The part of the constants that the NPU reads, and that goes to its memory for them."""
    _methods: Sequence[Contents] = field(repr=False, compare=False)

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        firsts = [buffer.initial for buffer in bundle.lasting if buffer.initial is not None]
        on_npu = sum(aligned(len(commands)) for commands in bundle.commands) + len(bundle.weights)
        return cls(
            bundle.arena_bytes,
            bundle.fast_arena_bytes,
            sum(size_bytes(buffer.form) for buffer in bundle.lasting),
            on_npu + bundle.constants.size_bytes,
            sum(first.nbytes for first in firsts if any(first.tobytes())),
            stored_bytes(bundle),
            bundle.memories,
            on_npu * (bundle.memories["constants"] != "flash"),
            [function.method.contents for function in bundle.functions],
        )

    @cached_property
    def repeated_bytes(self) -> int:
        """The part of the constants that holds weights a second time, in a form of their own.

        It is counted only on request, since that reads every TOSA file.
        """
        return repeated_bytes(self._methods)

    @property
    def sram_bytes(self) -> int:
        return sum(self._parts("SRAM").values())

    @property
    def flash_bytes(self) -> int:
        """It has all constants, even those that are copied to another memory at start-up."""
        return sum(self._parts("flash").values())

    @property
    def dram_bytes(self) -> int:
        return sum(self._parts("DRAM").values())

    def _parts(self, memory: Memory) -> dict[str, int]:
        placed = [
            ("arena", self.arena_bytes, self.memories["arena"]),
            ("fast arena", self.fast_arena_bytes, self.memories["fast_arena"]),
            ("state", self.state_bytes, "SRAM"),
            ("constants", self.constant_bytes, "flash"),
            ("initial state", self.first_state_bytes, "flash"),
            ("copy of the constants", self.copied_bytes, self.memories["constants"]),
        ]
        return {name: size for name, size, place in placed if size and place == memory}

    def rows(self) -> list[MemoryUse]:
        rows = []
        for memory in ("SRAM", "flash", "DRAM"):
            parts = self._parts(memory)
            note = ", ".join(f"{name} {size:,}" for name, size in parts.items())
            rows.append(MemoryUse(memory, sum(parts.values()), note))
        self_test = MemoryUse("self-test", self.self_test_bytes, "more flash, unless left out")
        return [*rows, repeats_row(self.repeated_bytes), self_test]

    def __str__(self) -> str:
        has_few_repeats = self.repeated_bytes < self.flash_bytes / 100
        hidden = repeats_row(self.repeated_bytes) if has_few_repeats else None
        used = (row for row in self.rows() if row.size_bytes and row != hidden)
        return ", ".join(f"{row.size_bytes / 1024:,.1f} KiB {row.memory}" for row in used)


def footprint(program: Contents) -> Footprint:
    """It runs and verifies nothing. Raises `DeployError` if C cannot hold the program."""
    return Footprint.of(Bundle.of("net", linked(methods_of(program))))
