"""Reads and writes feature maps, which are arrays of height, width and channels.

An operation has up to three: its input IFM, a second input IFM2, and its output OFM. Each has
registers of its own, whose names start with the map's.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import MemoryFault
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.memory import Access, View

Box: TypeAlias = tuple[slice, slice, slice]
"""Some rows, columns and channels of a feature map."""

BRICK_CHANNELS = 16
_IS_CHAINED_BY_STORAGE = {0: False, 2: True}
_DTYPES = [[np.dtype(f"<{kind}{size}") for kind in "ui"] for size in (1, 2, 4, 8)]


def dtype(op: Operation, name: str) -> np.dtype[Any]:
    precision = f"{name}_PRECISION"
    return _DTYPES[op.bits(precision, 1 if name == "OFM" else 2, 2)][op.bits(precision, 0)]


def zero_point(op: Operation, name: str) -> int:
    return in_range_of(op, f"{name}_ZERO_POINT", dtype(op, name))


def in_range_of(op: Operation, register: str, kind: np.dtype[Any]) -> int:
    """The value of a 16-bit register, which is signed if the feature map's type is."""
    return op.signed(register, 16) if kind.kind == "i" else op[register]


def read(machine: Machine, op: Operation, name: str, shape: tuple[int, ...]) -> Array:
    """An input's values as int64, less its zero point."""
    number = op[f"{name}_REGION"]
    if is_chained(op, name):
        chained = machine.chain_buffers.get(number)
        if chained is None or chained.shape != shape:
            raise MemoryFault(f"reads {shape} values from chain buffer {number}, which lacks them")
        values = chained.astype(dtype(op, name)).astype(np.int64)
    else:
        values, region = np.empty(shape, np.int64), machine.region(number)
        machine.input_shapes[name] = shape
        for part, view in pieces(op, name, whole(shape)):
            machine.pending_reads.append((region, view))
            target = values[part]
            target[...] = machine.read(region, view, name).reshape(target.shape)
    if offset := zero_point(op, name):
        values -= offset
    return values


def write(machine: Machine, op: Operation, values: Array) -> None:
    machine.last_result = values
    if is_chained(op, "OFM"):
        machine.chain_buffers[op["OFM_REGION"]] = values.astype(dtype(op, "OFM"))
        return
    region = machine.region(op["OFM_REGION"])
    for part, view in pieces(op, "OFM", whole(values.shape)):
        machine.accesses.append(Access(region, view, "OFM", writes=True))
        region.write(view, values[part].reshape(view.shape))
        # The NPU writes one block while it reads the next, whereas we read everything first.
        # The two agree only if no result lands on an input, other than the one that it replaces.
        for source, earlier in machine.pending_reads:
            if source is region and region.clash(view, earlier):
                raise MemoryFault(
                    f"overwrites its own input near address {view.offset} of {region.name}"
                )
    machine.pending_reads.clear()


def is_chained(op: Operation, name: str) -> bool:
    storage = op.bits(f"{name}_PRECISION", 14, 2) if op.npu.is_u85 else 0
    return choose(_IS_CHAINED_BY_STORAGE, storage, f"{name} storage mode")


def in_bricks(op: Operation, name: str) -> bool:
    """In the NHCWB16 format, a row holds its first 16 channels for every column, then the next."""
    return choose({0: False, 1: True}, op.bits(f"{name}_PRECISION", 6, 2), f"{name} format")


def whole(shape: tuple[int, ...]) -> Box:
    height, width, depth = shape
    return slice(0, height), slice(0, width), slice(0, depth)


def pieces(op: Operation, name: str, box: Box) -> Iterator[tuple[Box, View]]:
    """Splits part of a feature map into smaller parts that each have regular strides in memory."""
    kind, channels = dtype(op, name), box[2]
    item, row_stride = kind.itemsize, op.signed(f"{name}_STRIDE_Y", 32)
    bricks = in_bricks(op, name)
    column_stride = BRICK_CHANNELS * item if bricks else op.signed(f"{name}_STRIDE_X", 32)
    for base, rows, columns in _tiles(op, name, box, row_stride, column_stride):
        area = (rows.stop - rows.start, columns.stop - columns.start)
        if not bricks:
            shape = (*area, channels.stop - channels.start)
            view = View(
                base + channels.start * item, shape, (row_stride, column_stride, item), kind
            )
            yield (rows, columns, channels), view
            continue
        # The unused channels of the last brick never affect a result.
        brick_stride, start = op.signed(f"{name}_STRIDE_C", 32), channels.start
        strides = (row_stride, column_stride, brick_stride, item)
        while start < channels.stop:
            brick, within = divmod(start, BRICK_CHANNELS)
            length = min(BRICK_CHANNELS - within, channels.stop - start)
            count = 1 if within else (channels.stop - start) // length
            offset = base + brick * brick_stride + within * item
            view = View(offset, (*area, count, length), strides, kind)
            yield (rows, columns, slice(start, start + count * length)), view
            start += count * length


def _tiles(
    op: Operation, name: str, box: Box, row_stride: int, column_stride: int
) -> Iterator[tuple[int, slice, slice]]:
    """A map has up to four tiles with a base address each, so that a rolling buffer can wrap.

    This gives the box's rows and columns in each tile, with the address at which they start.
    """
    for side, left, columns in _halves(box[1], op.size(f"{name}_WIDTH0")):
        for below, top, rows in _halves(box[0], op.size(f"{name}_HEIGHT{side}")):
            base = op[f"{name}_BASE{side + 2 * below}"]
            yield base + top * row_stride + left * column_stride, rows, columns


def _halves(span: slice, border: int) -> Iterator[tuple[int, int, slice]]:
    """The span's parts before and after the border, and how far into its half each starts."""
    if span.start < min(span.stop, border):
        yield 0, span.start, slice(span.start, min(span.stop, border))
    if (start := max(span.start, border)) < span.stop:
        yield 1, start - border, slice(start, span.stop)
