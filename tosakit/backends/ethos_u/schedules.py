"""Chooses among Vela's schedules, which trade SRAM against cycles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tosakit.backends.ethos_u import vela
from tosakit.backends.ethos_u.board import Board
from tosakit.backends.ethos_u.stream import Stream
from tosakit.backends.ethos_u.vela import VelaError, VelaFailure

# A schedule counts as fast if it takes at most this many times the fewest cycles.
_CYCLE_TOLERANCE = 1.01
# Another run of Vela is worthwhile only if it could save this many bytes, and this share.
_LEAST_SAVING_BYTES, _LEAST_SAVING_SHARE = 16 << 10, 0.1
_MAX_BISECTIONS = 3
# Vela takes too long over a graph that unrolls into more commands than this to try it many times.
_MAX_COMMAND_BYTES_TO_SEARCH = 1 << 20
_SMALLEST = "--optimise=Size"


@dataclass(frozen=True)
class Schedule:
    """One run of Vela."""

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
    return Schedule(board, arguments, output, Stream.from_npz(output.npz))


def best_schedule(
    tosa: bytes, board: Board, arguments: Sequence[str], budget: int | None, smallest: bool
) -> Schedule:
    """Of the schedules within the budget, the smallest that is about as fast as the fastest."""
    search = _Search(tosa, board, arguments, budget)
    if not smallest:
        search.try_fastest()
        search.try_smaller()
    chosen = search.smallest() if smallest or not search.within_budget else search.best
    if budget is not None and chosen.sram_bytes > budget:
        raise VelaError(
            f"the model does not fit in {budget:,} bytes of SRAM: the least that would do is "
            f"{chosen.sram_bytes:,} bytes (sram_bytes={chosen.sram_bytes})"
        )
    return chosen


class _Search:
    def __init__(
        self, tosa: bytes, board: Board, arguments: Sequence[str], budget: int | None
    ) -> None:
        self._tosa, self._board, self._arguments = tosa, board, arguments
        self._budget = math.inf if budget is None else budget
        self.found: dict[tuple[str, ...], Schedule] = {}
        """By the options that gave each."""

    @property
    def within_budget(self) -> list[Schedule]:
        return [found for found in self.found.values() if found.sram_bytes <= self._budget]

    @property
    def best(self) -> Schedule:
        most_cycles = min(found.cycles for found in self.within_budget) * _CYCLE_TOLERANCE
        fast = (found for found in self.within_budget if found.cycles <= most_cycles)
        return min(fast, key=lambda found: (found.sram_bytes, found.cycles))

    def try_fastest(self) -> None:
        first = self._run()
        excess = first.sram_bytes - self._budget
        if excess <= 0:
            return
        limit = first.working_bytes - excess
        # The limit is only Vela's aim, so one that it overshoots is lowered by as much.
        for _ in range(_MAX_BISECTIONS):
            limited = self._try_limit(int(limit)) if limit > 0 else None
            if not limited or self.within_budget:
                break
            limit -= limited.sram_bytes - self._budget

    def smallest(self) -> Schedule:
        """It does not depend on the budget, so a budget of its size is sure to be met."""
        if not self._board.arena_in_sram:
            # The SRAM is only a cache, which Vela fills up to the limit.
            return self._run(_SMALLEST, "--arena-cache-size=0")
        first = self._run(_SMALLEST)
        # A limit that cannot be met makes Vela cascade more layers, which is sometimes faster.
        is_large = first.working_bytes > 2 * _LEAST_SAVING_BYTES
        second = self._try_limit(first.working_bytes // 2) if is_large else None
        return min(first, second or first, key=lambda found: (found.sram_bytes, found.cycles))

    def try_smaller(self) -> None:
        """Bisect between the best so far and a size that is too small to be fast."""
        if not self.within_budget:
            return
        best = self.best
        ports = (*best.stream.inputs, *best.stream.outputs) if self._board.arena_in_sram else ()
        too_small = max((port.size_bytes for port in ports), default=0)
        slow = len(best.stream.commands) > _MAX_COMMAND_BYTES_TO_SEARCH
        if slow or not _worth_trying(too_small, best.working_bytes):
            return
        if self._board.arena_in_sram:
            too_small = self.smallest().working_bytes
        enough = self.best.working_bytes
        for _ in range(_MAX_BISECTIONS):
            if not _worth_trying(too_small, enough):
                break
            limit = math.isqrt(max(too_small, _LEAST_SAVING_BYTES) * enough)
            self._try_limit(limit)
            enough = min(enough, self.best.working_bytes)
            if enough > limit:
                too_small = limit

    def _run(self, *options: str) -> Schedule:
        if options not in self.found:
            self.found[options] = schedule(self._tosa, self._board, [*self._arguments, *options])
        return self.found[options]

    def _try_limit(self, limit: int) -> Schedule | None:
        try:
            return self._run(f"--arena-cache-size={limit}")
        except VelaFailure:
            return None  # The same file built without the limit, so this one is too tight.


def _worth_trying(smaller: int, size: int) -> bool:
    return size - smaller > max(_LEAST_SAVING_BYTES, _LEAST_SAVING_SHARE * size)
