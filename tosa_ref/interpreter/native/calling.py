"""How a kernel is compiled and called.

A call is a record of 64-bit words: its length, the kernel's address, the number of columns, and the
arguments. A kernel is compiled once for each combination of its arguments' types and its keywords.
Sizes and values are not part of that, so all graphs share a small set of compiled kernels.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from tosa_ref.interpreter.native.language import Code, Pointer, Span, Value, where
from tosa_ref.interpreter.native.machine import compile_function
from tosa_ref.interpreter.native.tensors import Rows, View
from tosa_ref.ir.dtypes import Shape

Argument: TypeAlias = Rows | View | int | Shape
WORD = np.dtype(np.int64)
LENGTH, KERNEL, COLUMNS, FIRST_ARGUMENT = range(4)
"""The words of a record."""
NULL, ARENA, SCRATCH, FAILED_RECORD, CULPRIT, _, FIRST_TENSOR = range(7)
"""The slots of a frame, which holds one thread's addresses and up to two values for an error."""

MESSAGES: list[str] = [""]
"""What each result of a kernel means. Zero is success."""
_compiled: dict[object, int] = {}
_serial_numbers = count()
_lock = threading.Lock()


@dataclass
class Matrix(Pointer):
    """`Rows`, inside a kernel. It starts at the tile's first row and column."""

    stride: Value
    shared: bool

    def row(self, index: Value) -> Pointer:
        return self.moved(index * self.stride)


@dataclass
class Tensor(Pointer):
    """A `View`, inside a kernel."""

    shape: tuple[Value, ...]
    strides: tuple[Value, ...]


class Tile(Code):
    """A kernel that is being written. It computes `rows` by `columns` elements of its result."""

    def __init__(self, name: str) -> None:
        super().__init__(name, 6)
        record, frame, self.first_row, self.rows, self.first_column, width = self.arguments
        self._record, self._frame = Pointer(record, WORD), Pointer(frame, WORD)
        remaining = self._record[COLUMNS] - self.first_column
        self.columns = where(remaining < width, remaining, width)
        self.has_whole_rows = self.columns.equals(self._record[COLUMNS])
        self._words: Iterator[Value] = (self._record[i] for i in count(FIRST_ARGUMENT))
        self.span_in_use: Span | None = None
        """The elements that `require` judges, where a vector reaches past them."""

    def read(self, argument: Argument) -> Any:
        """The next argument, from the words that `encode` gave for it."""
        if isinstance(argument, int):
            return next(self._words)
        if not isinstance(argument, Rows | View):
            return tuple(next(self._words) for _ in argument)
        address = self._frame[next(self._words)] + next(self._words)
        if isinstance(argument, View):
            shape, strides = self.read(argument.shape), self.read(argument.strides)
            return Tensor(address, argument.dtype, shape, strides)
        stride, row_step, column_step = self.read((0, 0, 0))
        address += self.first_row * row_step + self.first_column * column_step
        return Matrix(address, argument.dtype, stride, argument.shared)

    def require(
        self,
        condition: Value,
        message: str,
        *culprits: Value,
        shown: Callable[..., Value] | None = None,
    ) -> None:
        """Stop the run unless a condition holds.

        The message has a `{}` for each culprit, or one for what `shown` makes of them in 64 bits.
        """
        failed = ~condition
        with ExitStack() as branches:
            if failed.lanes and self.span_in_use and (mask := self.span_in_use.mask) is not None:
                branches.enter_context(self.when(failed.reduce("or"), likely=False))
                failed = where(mask, failed, 0)
            some = failed.reduce("or") if failed.lanes else failed
            branches.enter_context(self.when(some, likely=False))
            values = [(x.lane(failed.first_true()) if x.lanes else x).to(WORD) for x in culprits]
            for slot, value in enumerate([shown(*values)] if shown else values, CULPRIT):
                self._frame[slot] = value
            MESSAGES.append(message)
            self.finish(len(MESSAGES) - 1)


def encode(argument: Argument, tile_stride: int | None = None) -> tuple[Any, ...]:
    """An argument's words. Rows with a `tile_stride` exist only one tile at a time."""
    if isinstance(argument, Rows):
        buffer, dtype, _, stride, offset, shared = argument
        if tile_stride is not None:
            return buffer.base, buffer.offset, tile_stride, 0, 0
        return buffer.base, buffer.offset + offset, stride, stride, 0 if shared else dtype.itemsize
    if isinstance(argument, View):
        buffer = argument.buffer
        return buffer.base, buffer.offset + argument.offset, *argument.shape, *argument.strides
    return (argument,) if isinstance(argument, int) else argument


def _type_of(argument: Argument) -> object:
    if isinstance(argument, Rows):
        return "rows", argument.dtype, argument.shared
    if isinstance(argument, View):
        return "view", argument.dtype, len(argument.shape)
    return None if isinstance(argument, int) else len(argument)


def compiled(kernel: Callable[..., None], *arguments: Argument, **keywords: object) -> int:
    """The address of a kernel's machine code for arguments of these types."""
    key = (kernel, *map(_type_of, arguments), *keywords.items())
    if key not in _compiled:
        with _lock:
            tile = Tile(f"{kernel.__name__}_{next(_serial_numbers)}")
            kernel(tile, *map(tile.read, arguments), **keywords)
            tile.finish(0)
            _compiled[key] = compile_function(tile.function)
    return _compiled[key]
