"""Chooses among Vela's schedules, which trade SRAM against cycles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tosakit.backends.budget import Budget
from tosakit.backends.ethos_u import vela
from tosakit.backends.ethos_u.board import Board
from tosakit.backends.ethos_u.stream import Stream
from tosakit.backends.ethos_u.vela import VelaFailure

# A schedule counts as fast if it takes at most this many times the fewest cycles.
_CYCLE_TOLERANCE = 1.01
# Strips may take a little more, as they save far more SRAM than any schedule can.
_STRIP_TOLERANCE = 1.015
# Another run of Vela is worthwhile only if it could save this many bytes, and this share.
_LEAST_SAVING_BYTES, _LEAST_SAVING_SHARE = 16 << 10, 0.1
_MAX_BISECTIONS = 3
# Vela takes too long over a graph that unrolls into more commands than this to try it many times.
_MAX_COMMAND_BYTES_TO_SEARCH = 1 << 20
# The weights of one file's schedules differ in size by less than this factor.
_FLASH_SPREAD = 1.02
_SMALLEST = "--optimise=Size"


@dataclass(frozen=True)
class Schedule:
    """One run of Vela."""

    tosa: bytes
    board: Board
    arguments: tuple[str, ...]
    output: vela.VelaOutput
    stream: Stream

    @property
    def cycles(self) -> int:
        return self.output.cycles

    def bytes_in(self, *memories: str) -> int:
        stream = self.stream
        sizes = {
            "const": len(stream.weights) + len(stream.commands),
            "arena": stream.arena_bytes,
            "cache": stream.fast_arena_bytes,
        }
        return sum(size for use, size in sizes.items() if self.board.memory_for(use) in memories)

    @property
    def sram_bytes(self) -> int:
        return self.bytes_in("Sram")

    @property
    def working_bytes(self) -> int:
        """The part of the SRAM that Vela's --arena-cache-size limits."""
        stream = self.stream
        return stream.arena_bytes if self.board.arena_in_sram else stream.fast_arena_bytes


def schedule(tosa: bytes, board: Board, arguments: Sequence[str]) -> Schedule:
    arguments = (*arguments, f"--system-config={board.name}", f"--memory-mode={board.name}")
    output = vela.compile_raw(tosa, board.ini(), arguments)
    return Schedule(tosa, board, arguments, output, Stream.from_npz(output.npz))


class Search:
    """Compares the schedules of one file, or of several that compute the same."""

    def __init__(
        self, board: Board, arguments: Sequence[str], budget: Budget, smallest: bool
    ) -> None:
        self._tosa, self._board, self._arguments = b"", board, arguments
        self._sram_bytes, self._wants_smallest = budget.sram_bytes or math.inf, smallest
        self._flash_bytes = budget.flash_bytes or math.inf
        self.found: dict[tuple[bytes, tuple[str, ...]], Schedule] = {}
        """By the file and the options that gave each."""
        self._smallest: dict[bytes, Schedule] = {}

    def choose(self, tosa: bytes) -> Schedule:
        """Adds a file. Of all within the budget, the smallest that is about as fast as any.

        If none is within it, this is the smallest of all.
        """
        self._tosa = tosa
        if self._flash_bytes < math.inf and self._lacks_only_flash(first := self._run()):
            return first
        if not self._wants_smallest:
            # A later file is one that saves memory, which the first may have traded for speed.
            if not self.found or self._sram_bytes < math.inf:
                self.try_fastest()
            self.try_smaller()
        if self.within_budget and not self._wants_smallest:
            return self.best
        self._smallest[tosa] = self.smallest()
        return min(self._smallest.values(), key=_by_size)

    def _lacks_only_flash(self, found: Schedule) -> bool:
        """Whether it fits the SRAM but no schedule would fit the flash, so none need be tried."""
        weights = len(found.stream.weights)
        return weights > self._flash_bytes * _FLASH_SPREAD and found.sram_bytes <= self._sram_bytes

    def may_shrink(self, chosen: Schedule) -> bool:
        """Whether the arena could be much smaller, and Vela is quick enough to try."""
        slow = len(chosen.stream.commands) > _MAX_COMMAND_BYTES_TO_SEARCH
        has_room = worth_trying(self._least_possible(chosen), chosen.working_bytes)
        return has_room and not slow and not self._lacks_only_flash(chosen)

    def _least_possible(self, chosen: Schedule) -> int:
        ports = (*chosen.stream.inputs, *chosen.stream.outputs) if self._board.arena_in_sram else ()
        return max((port.size_bytes for port in ports), default=0)

    @property
    def within_budget(self) -> list[Schedule]:
        return [found for found in self.found.values() if found.sram_bytes <= self._sram_bytes]

    @property
    def best(self) -> Schedule:
        fewest = min(found.cycles for found in self.within_budget)
        fast = (f for f in self.within_budget if f.cycles <= fewest * self._tolerance(f.tosa))
        return min(fast, key=_by_size)

    def _tolerance(self, tosa: bytes) -> float:
        uncut, _ = next(iter(self.found))
        return _CYCLE_TOLERANCE if tosa is uncut else _STRIP_TOLERANCE

    def try_fastest(self) -> None:
        first = self._run()
        excess = first.sram_bytes - self._sram_bytes
        if excess <= 0 or self.smallest().sram_bytes > self._sram_bytes:
            return
        limit = first.working_bytes - excess
        # The limit is only Vela's aim, so one that it overshoots is lowered by as much.
        for _ in range(_MAX_BISECTIONS):
            limited = self._try_limit(int(limit)) if limit > 0 else None
            if not limited or limited.sram_bytes <= self._sram_bytes:
                break
            limit -= limited.sram_bytes - self._sram_bytes

    def smallest(self) -> Schedule:
        """It does not depend on the budget, so a budget of its size is sure to be met."""
        if not self._board.arena_in_sram:
            # The SRAM is only a cache, which Vela fills up to the limit.
            return self._run(_SMALLEST, "--arena-cache-size=0")
        first = self._run(_SMALLEST)
        # A limit that cannot be met makes Vela cascade more layers, which is sometimes faster.
        is_large = first.working_bytes > 2 * _LEAST_SAVING_BYTES
        second = self._try_limit(first.working_bytes // 2) if is_large else None
        return min(first, second or first, key=_by_size)

    def try_smaller(self) -> None:
        """Bisect between the best so far and a size that is too small to be fast."""
        if not self.within_budget or not self.may_shrink(self.best):
            return
        too_small = self._least_possible(self.best)
        if self._board.arena_in_sram:
            smallest = self.smallest()
            # More SRAM does not win back what cutting a file into strips costs.
            same = [f for f in self.found.values() if f.arguments == smallest.arguments]
            if smallest.cycles > same[0].cycles * self._tolerance(self._tosa):
                return
            too_small = smallest.working_bytes
        enough = self.best.working_bytes
        for _ in range(_MAX_BISECTIONS):
            if not worth_trying(too_small, enough):
                break
            limit = math.isqrt(max(too_small, _LEAST_SAVING_BYTES) * enough)
            self._try_limit(limit)
            enough = min(enough, self.best.working_bytes)
            if enough > limit:
                too_small = limit

    def _run(self, *options: str) -> Schedule:
        key = (self._tosa, options)
        if key not in self.found:
            self.found[key] = schedule(self._tosa, self._board, [*self._arguments, *options])
        return self.found[key]

    def _try_limit(self, limit: int) -> Schedule | None:
        try:
            return self._run(f"--arena-cache-size={limit}")
        except VelaFailure:
            return None  # The same file built without the limit, so this one is too tight.


def _by_size(found: Schedule) -> tuple[int, int]:
    return found.sram_bytes, found.cycles


def worth_trying(smaller: int, size: int) -> bool:
    return size - smaller > max(_LEAST_SAVING_BYTES, _LEAST_SAVING_SHARE * size)
