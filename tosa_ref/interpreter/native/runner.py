"""Runs a schedule in one call of machine code, on one thread or several.

Threads take tiles by drawing numbered tickets, and start a tile once all those of earlier stages
are done. So no thread waits for another that has not yet started.
"""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from tosa_ref.alignment import round_up
from tosa_ref.interpreter.kernels.checks import NodeError
from tosa_ref.interpreter.native import calling, workers
from tosa_ref.interpreter.native.calling import WORD, Tile
from tosa_ref.interpreter.native.language import Pointer, Value, Variable, minimum
from tosa_ref.interpreter.native.schedule import Schedule, StageWords, lay_out
from tosa_ref.interpreter.native.tensors import CACHE_LINE, Buffer, View, aligned_bytes
from tosa_ref.ir.dtypes import Array

# The counters that threads share. Each has a cache line of its own.
_TICKETS, _DONE, _FAILED = 0, 8, 16
_COUNTERS_BYTES = 3 * CACHE_LINE
_ZERO_COUNTERS = bytes(_COUNTERS_BYTES)
# A run that needs more memory than this takes far longer than allocating it does.
_REUSED_BYTES = 1 << 19
# Waking a thread takes about as long as this much work.
_WORK_PER_THREAD = 1 << 20
# A busy machine is slow to give a core back, so a thread first waits for longer than a tile takes.
_SPINS_BEFORE_YIELDING = 1 << 19
_pointer_at, _OBJECT_HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__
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


class _Workspace(NamedTuple):
    """A run's counters and arena, and then a frame and scratch memory for each thread."""

    memory: memoryview
    address: int

    @classmethod
    def of_size(cls, size: int) -> "_Workspace":
        memory = np.empty(size + CACHE_LINE, np.uint8)
        address = _address(memory)
        skipped = -address % CACHE_LINE
        return cls(memory.data[skipped:], address + skipped)


# Workspaces of `_REUSED_BYTES` that no run is using. Taking one and returning one are atomic.
_idle_workspaces: list[_Workspace] = []


class Routine:
    """A schedule that is ready to run. Runs share nothing but constants, so they may overlap."""

    def __init__(self, schedule: Schedule, tensors: Sequence[Buffer]) -> None:
        """`tensors` are the buffers that the caller provides for each run."""
        for slot, buffer in enumerate(tensors, calling.FIRST_TENSOR):
            buffer.base = slot
        layout = lay_out(schedule.stages)
        self._constants, self._nodes = layout.constants, layout.nodes
        self._words = np.array(layout.stages + layout.records, WORD)
        stages = self._words.ctypes.data
        tiles = StageWords(*layout.stages[-len(StageWords._fields) :]).end_tile
        self._arguments = (stages, stages + len(layout.stages) * WORD.itemsize, tiles)
        work = sum(call.work for stage in schedule.stages for call in stage.calls)
        self._most_threads = max(1, work // _WORK_PER_THREAD) if tiles > len(schedule.stages) else 1
        self._frame = struct.Struct(f"{calling.FIRST_TENSOR + len(tensors)}q")
        self._frame_bytes = round_up(self._frame.size, CACHE_LINE)
        self._shared_bytes = _COUNTERS_BYTES + layout.arena_bytes
        self._thread_bytes = self._frame_bytes + layout.scratch_bytes
        self._run_tiles = _runner()

    def run(self, tensors: Sequence[Array], threads: int = 1) -> None:
        """The arrays must be contiguous, and as large as their buffers."""
        # Which check fails first depends on the threads' timing, so a failure is repeated alone.
        if threads > 1 and self._most_threads > 1 and self._succeeds_on_threads(tensors, threads):
            return
        size = self._shared_bytes + self._thread_bytes
        if size > _REUSED_BYTES:
            self._run_alone(_Workspace.of_size(size), tensors)
            return
        try:
            workspace = _idle_workspaces.pop()
        except IndexError:
            workspace = _Workspace.of_size(_REUSED_BYTES)
        self._run_alone(workspace, tensors)
        _idle_workspaces.append(workspace)

    def _run_alone(self, workspace: _Workspace, tensors: Sequence[Array]) -> None:
        workspace.memory[:_COUNTERS_BYTES] = _ZERO_COUNTERS
        if status := self._work(0, workspace, tensors):
            frame = self._frame.unpack_from(workspace.memory, self._shared_bytes)
            culprits = frame[calling.CULPRIT : calling.FIRST_TENSOR]
            message = calling.MESSAGES[status].format(*culprits)
            raise NodeError(message, self._nodes[frame[calling.FAILED_RECORD]])

    def _succeeds_on_threads(self, tensors: Sequence[Array], threads: int) -> bool:
        threads = min(threads, self._most_threads)
        # Other threads may start after this call has ended, so their workspace is never reused,
        # and they are given what they point to.
        workspace = _Workspace.of_size(self._shared_bytes + threads * self._thread_bytes)
        workspace.memory[:_COUNTERS_BYTES] = _ZERO_COUNTERS
        shared = (workspace, tuple(tensors))
        helpers = [workers.Job(partial(self._work, n, *shared)) for n in range(1, threads)]
        workers.offer(helpers)
        if not self._work(0, *shared):
            return True
        for helper in helpers:
            helper.withdraw()
        return False

    def _work(self, thread: int, workspace: _Workspace, tensors: Sequence[Array]) -> int:
        memory, counters = workspace
        offset = self._shared_bytes + thread * self._thread_bytes
        arena, frame = counters + _COUNTERS_BYTES, counters + offset
        scratch = frame + self._frame_bytes
        self._frame.pack_into(memory, offset, 0, arena, scratch, 0, 0, 0, *map(_address, tensors))
        status: int = self._run_tiles(0, frame, *self._arguments, counters)
        return status


def _address(array: Array) -> int:
    """As `array.ctypes.data`, but many times as fast. NumPy's C interface fixes where it is."""
    return _pointer_at(id(array) + _OBJECT_HEADER_BYTES).value


def precomputed(schedule: Schedule, build: Callable[[Schedule], View], *operands: View) -> View:
    """What `build` gives. If all its operands are constant, it runs now and never again."""
    if any(operand.buffer.constant is None for operand in operands):
        return build(schedule)
    early = Schedule()
    result = build(early)
    memory = aligned_bytes(result.buffer.size)
    Routine(early, [result.buffer]).run([memory])
    return result._replace(buffer=Buffer(result.buffer.size, memory))
