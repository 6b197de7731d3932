"""Puts kernel calls into stages that run tile by tile, and gives each buffer its place.

Every call computes a matrix. Calls in a row that have the same number of rows, and that read only
the same rows of each other's results, form a stage. A stage runs all its calls on one tile before
it starts the next, so what only the stage reads never leaves the cache.
"""

from bisect import insort
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tosa_ref.alignment import round_up
from tosa_ref.interpreter.native import calling
from tosa_ref.interpreter.native.calling import Argument
from tosa_ref.interpreter.native.tensors import CACHE_LINE, Buffer, Rows, View
from tosa_ref.ir.nodes import Node

# Two or three results of this size fit in the first-level cache.
_TILE_BYTES = 1 << 14
# Starting a tile takes time, so tiles grow to this while there are still enough for all threads.
_MOST_TILE_BYTES, _LEAST_GROWN_TILES = 1 << 16, 16
# This is a multiple of every height in which a product works.
_ROW_MULTIPLE = 12


class Call(NamedTuple):
    """The first argument is the result. `work` is in the steps of `cost`."""

    node: Node | None
    kernel: int
    rows: int
    columns: int
    arguments: tuple[Argument, ...]
    work: int
    whole_rows: bool


@dataclass
class Stage:
    """With a `column_multiple`, tiles may be narrower than the matrix, in steps of that."""

    rows: int
    least_rows: int
    column_multiple: int
    calls: list[Call] = field(default_factory=list)
    written: dict[Buffer, Rows | View] = field(default_factory=dict)

    def accepts(self, call: Call) -> bool:
        if call.rows != self.rows:
            return False
        if self.column_multiple and (call.whole_rows or call.columns != self.calls[0].columns):
            return False
        for read in call.arguments:
            if isinstance(read, Rows | View) and (write := self.written.get(read.buffer)):
                if not (isinstance(read, Rows) and isinstance(write, Rows)):
                    return False
                if read._replace(shared=False) != write:
                    return False
        return True

    def tile_shape(self) -> tuple[int, int]:
        columns = max(call.columns for call in self.calls)
        row_bytes = max(call.columns * _result(call).dtype.itemsize for call in self.calls)
        if self.column_multiple:
            fitting = _TILE_BYTES * columns // (row_bytes * min(self.rows, self.least_rows))
            width = min(columns, round_up(max(fitting, 1), self.column_multiple))
            columns, row_bytes = width, row_bytes * width // columns
        grown = min(self.rows // _LEAST_GROWN_TILES, _MOST_TILE_BYTES // row_bytes)
        rows = max(self.least_rows, _TILE_BYTES // row_bytes, grown)
        if rows >= _ROW_MULTIPLE:
            # Tiles of equal height leave no sliver at the end.
            rows = round_up(-(-self.rows // max(1, self.rows // rows)), _ROW_MULTIPLE)
        return min(rows, self.rows), columns


def _result(call: Call) -> Rows | View:
    result = call.arguments[0]
    assert isinstance(result, Rows | View)
    return result


class Schedule:
    """The calls so far. They are blamed on `node` if they fail."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.node: Node | None = None
        self._next: Stage | None = None

    def start_stage(self, rows: int, least_rows: int, column_multiple: int = 0) -> None:
        """Make the next call the first of a stage whose tiles have at least `least_rows`."""
        self._next = Stage(rows, least_rows, column_multiple)

    def call(
        self,
        kernel: Callable[..., None],
        size: tuple[int, int],
        *arguments: Argument,
        work: int = 0,
        whole_rows: bool = True,
        **keywords: object,
    ) -> None:
        """Add a call that covers `size` rows and columns."""
        rows, columns = size
        address = calling.compiled(kernel, *arguments, **keywords)
        call = Call(self.node, address, *size, arguments, work or rows * columns, whole_rows)
        if self._next or not (self.stages and self.stages[-1].accepts(call)):
            long_rows = not whole_rows and columns > 2 * _TILE_BYTES
            self.stages.append(self._next or Stage(rows, 1, CACHE_LINE if long_rows else 0))
            self._next = None
        result = _result(call)
        self.stages[-1].calls.append(call)
        self.stages[-1].written[result.buffer] = result


class Layout(NamedTuple):
    """What the runner reads, and the bytes that it needs for all threads and for each."""

    stages: list[int]
    records: list[int]
    nodes: dict[int, Node | None]
    constants: list[Buffer]
    arena_bytes: int
    scratch_bytes: int


class StageWords(NamedTuple):
    """A stage as the runner reads it. Tiles are numbered through all stages."""

    first_tile: int
    end_tile: int
    first_record: int
    end_record: int
    rows: int
    tile_rows: int
    tile_columns: int
    tiles_across: int


def lay_out(stages: list[Stage]) -> Layout:
    """Place each buffer that has no place yet, and encode the calls."""
    uses = _lifetimes((index, call) for index, stage in enumerate(stages) for call in stage.calls)
    constants = [buffer for buffer in uses if buffer.constant is not None]
    for buffer in constants:
        assert buffer.constant is not None
        buffer.base, buffer.offset = calling.NULL, buffer.constant.ctypes.data
    shapes = [stage.tile_shape() for stage in stages]
    tile_strides: dict[Buffer, int] = {}
    scratch_bytes = 0
    for index, (stage, (rows, columns)) in enumerate(zip(stages, shapes)):
        sizes = {}
        for buffer, write in stage.written.items():
            if buffer.base is None and isinstance(write, Rows) and uses[buffer] == [index, index]:
                tile_strides[buffer] = min(columns, write.columns) * write.dtype.itemsize
                sizes[buffer] = rows * tile_strides[buffer]
        if sizes:
            lives = _lifetimes(enumerate(stage.calls))
            scratch_bytes = max(scratch_bytes, _place(sizes, lives, calling.SCRATCH))
    sizes = {buffer: buffer.size for buffer in uses if buffer.base is None}
    layout = Layout([], [], {}, constants, _place(sizes, uses, calling.ARENA), scratch_bytes)
    tiles = 0
    for stage, (rows, columns) in zip(stages, shapes):
        first_record = len(layout.records)
        for call in stage.calls:
            words = [0, call.kernel, call.columns]
            for x in call.arguments:
                words += calling.encode(x, tile_strides.get(x.buffer) if type(x) is Rows else None)
            words[calling.LENGTH] = len(words)
            layout.nodes[len(layout.records)] = call.node
            layout.records.extend(words)
        across = -(-stage.calls[0].columns // columns)
        first, tiles = tiles, tiles + across * -(-stage.rows // rows)
        ends = (first, tiles, first_record, len(layout.records))
        layout.stages.extend(StageWords(*ends, stage.rows, rows, columns, across))
    return layout


def _lifetimes(calls: Iterable[tuple[int, Call]]) -> dict[Buffer, list[int]]:
    """The first and last time at which each buffer is used."""
    lives: dict[Buffer, list[int]] = {}
    for time, call in calls:
        for argument in call.arguments:
            if isinstance(argument, Rows | View):
                lives.setdefault(argument.buffer, [time, time])[1] = time
    return lives


def _place(sizes: dict[Buffer, int], lives: dict[Buffer, list[int]], base: int) -> int:
    """Put each buffer in the first gap among those that are alive with it. Gives the total size."""
    alive: list[tuple[int, int, int]] = []
    total = 0
    for buffer, size in sizes.items():
        born, dies = lives[buffer]
        alive = [block for block in alive if block[2] >= born]
        size, offset = round_up(size, CACHE_LINE), 0
        for start, end, _ in alive:
            if start - offset >= size:
                break
            offset = end
        insort(alive, (offset, offset + size, dies))
        buffer.base, buffer.offset, total = base, offset, max(total, offset + size)
    return total
