"""Runs a schedule in one call of machine code, on one thread or several.

Threads take tiles by drawing numbered tickets, and start a tile once all those of earlier stages
are done. So no thread waits for another that has not yet started.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tosa_ref.interpreter.kernels.checks import NodeError
from tosa_ref.interpreter.native import calling, workers
from tosa_ref.interpreter.native.calling import WORD, Tile
from tosa_ref.interpreter.native.language import Pointer, Value, Variable, minimum
from tosa_ref.interpreter.native.schedule import Schedule, StageWords, lay_out
from tosa_ref.interpreter.native.tensors import CACHE_LINE, Buffer, View, aligned_bytes
from tosa_ref.ir.dtypes import Array

# The counters that threads share. Each has a cache line of its own.
_TICKETS, _DONE, _FAILED = 0, 8, 16
_Counters = ctypes.c_int64 * (_FAILED + 1)
# Waking a thread takes about as long as this much work.
_WORK_PER_THREAD = 1 << 20
# A busy machine is slow to give a core back, so a thread first waits for longer than a tile takes.
_SPINS_BEFORE_YIELDING = 1 << 19
_YIELD = (
    ctypes.CDLL(None).sched_yield if os.name == "posix" else ctypes.CDLL("kernel32").SwitchToThread
)


def _run_tiles(code: Tile) -> None:
    _, frame, stages, records, tiles, shared = code.arguments
    counters, builder = Pointer(shared, WORD), code.builder

    def add_to(counter: int) -> Value:
        one = code.constant(1).llvm
        return shared.holding(builder.atomic_rmw("add", counters.at(counter), one, "acq_rel"))

    def read(counter: int) -> Value:
        word = shared.llvm.type
        return shared.holding(builder.load_atomic(counters.at(counter), "acquire", 8, typ=word))

    def wait_for(count: Value) -> None:
        spins = Variable(code.constant(0))
        with code.repeat(lambda: read(_DONE) < count):
            with code.when(read(_FAILED) > 0):
                code.finish(-1)
            spins.value += 1
            with code.when(spins.value > _SPINS_BEFORE_YIELDING):
                code.call_address(code.constant(ctypes.cast(_YIELD, ctypes.c_void_p).value or 0))

    place, ticket = Variable(stages), Variable(add_to(_TICKETS))

    def current_stage() -> Any:
        words: list[Any] = [Pointer(place.value, WORD)[i] for i in range(len(StageWords._fields))]
        return StageWords(*words)

    with code.repeat(lambda: ticket.value < tiles):
        with code.repeat(lambda: ticket.value >= current_stage().end_tile):
            place.value += len(StageWords._fields) * WORD.itemsize
        stage = current_stage()
        wait_for(stage.first_tile)
        index = ticket.value - stage.first_tile
        row = index // stage.tiles_across * stage.tile_rows
        column = index % stage.tiles_across * stage.tile_columns
        tile = (row, minimum(stage.rows - row, stage.tile_rows), column, stage.tile_columns)
        word = Variable(stage.first_record)
        with code.repeat(lambda: word.value < stage.end_record):
            record = Pointer(records + word.value * WORD.itemsize, WORD)
            status = code.call_address(record[calling.KERNEL], record.address, frame, *tile)
            with code.when(status > 0, likely=False):
                Pointer(frame, WORD)[calling.FAILED_RECORD] = word.value
                add_to(_FAILED)
                code.finish(status)
            word.value += record[calling.LENGTH]
        add_to(_DONE)
        ticket.value = add_to(_TICKETS)
    wait_for(tiles)


@cache
def _runner() -> Any:
    """ctypes releases the global interpreter lock while this runs."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(calling.compiled(_run_tiles))


class Routine:
    """A schedule that is ready to run. Runs share nothing but constants, so they may overlap."""

    def __init__(self, schedule: Schedule, tensors: Sequence[Buffer]) -> None:
        """`tensors` are the buffers that the caller provides for each run."""
        for slot, buffer in enumerate(tensors, calling.FIRST_TENSOR):
            buffer.base = slot
        layout = lay_out(schedule.stages)
        self._constants, self._nodes = layout.constants, layout.nodes
        self._arena_bytes, self._scratch_bytes = layout.arena_bytes, layout.scratch_bytes
        self._words = np.array(layout.stages + layout.records, WORD)
        stages = self._words.ctypes.data
        tiles = StageWords(*layout.stages[-len(StageWords._fields) :]).end_tile
        self._arguments = (stages, stages + len(layout.stages) * WORD.itemsize, tiles)
        work = sum(call.work for stage in schedule.stages for call in stage.calls)
        self._most_threads = max(1, work // _WORK_PER_THREAD) if tiles > len(schedule.stages) else 1
        self._frame = ctypes.c_int64 * (calling.FIRST_TENSOR + len(tensors))
        self._run_tiles = _runner()

    def run(self, tensors: Sequence[Array], threads: int = 1) -> None:
        """The arrays must be contiguous, and as large as their buffers."""
        threads = max(1, min(threads, self._most_threads))
        memory = np.empty(self._arena_bytes + threads * self._scratch_bytes + CACHE_LINE, np.uint8)
        # Other threads may start after this call has ended, so they are given what they point to.
        shared: tuple[Any, ...] = (_Counters(), memory, *tensors)
        helpers = []
        if threads > 1:
            helpers = [workers.Job(partial(self._work, n, *shared)) for n in range(1, threads)]
            workers.offer(helpers)
        status, frame = self._work(0, *shared)
        if status and helpers:
            for helper in helpers:
                helper.withdraw()
            # Which check fails first depends on the threads' timing, and the message should not.
            self.run(tensors)
        elif status:
            culprits = frame[calling.CULPRIT : calling.FIRST_TENSOR]
            message = calling.MESSAGES[status].format(*culprits)
            raise NodeError(message, self._nodes[frame[calling.FAILED_RECORD]])

    def _work(self, thread: int, counters: Any, memory: Array, *tensors: Array) -> tuple[int, Any]:
        arena = _address(memory) + CACHE_LINE - 1 & -CACHE_LINE
        scratch = arena + self._arena_bytes + thread * self._scratch_bytes
        frame = self._frame(0, arena, scratch, 0, 0, 0, *map(_address, tensors))
        frame_at, counters_at = ctypes.addressof(frame), ctypes.addressof(counters)
        return self._run_tiles(0, frame_at, *self._arguments, counters_at), frame


def _address(array: Array) -> int:
    """As `array.ctypes.data`, but several times as fast for an array that can be written."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return array.ctypes.data


def precomputed(schedule: Schedule, build: Callable[[Schedule], View], *operands: View) -> View:
    """What `build` gives. If all its operands are constant, it runs now and never again."""
    if any(operand.buffer.constant is None for operand in operands):
        return build(schedule)
    early = Schedule()
    result = build(early)
    memory = aligned_bytes(result.buffer.size)
    Routine(early, [result.buffer]).run([memory])
    return result._replace(buffer=Buffer(result.buffer.size, memory))
