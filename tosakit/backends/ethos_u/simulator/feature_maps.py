"""Reads and writes feature maps, which are arrays of height, width and channels.

An operation has up to three: its input IFM, a second input IFM2, and its output OFM. Each has
registers of its own, whose names start with the map's.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import MemoryFault
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.memory import View

_BRICK_CHANNELS = 16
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
    if _is_chained(op, name):
        chained = machine.chain_buffers.get(number)
        if chained is None or chained.shape != shape:
            raise MemoryFault(f"reads {shape} values from chain buffer {number}, which lacks them")
        values = chained.astype(dtype(op, name)).astype(np.int64)
    else:
        values, region = np.empty(shape, np.int64), machine.region(number)
        for part, view in _pieces(op, name, shape):
            machine.pending_reads.append((region, view))
            target = values[part]
            target[...] = region.read(view).reshape(target.shape)
    if offset := zero_point(op, name):
        values -= offset
    return values


def write(machine: Machine, op: Operation, values: Array) -> None:
    machine.last_result = values
    if _is_chained(op, "OFM"):
        machine.chain_buffers[op["OFM_REGION"]] = values.astype(dtype(op, "OFM"))
        return
    region = machine.region(op["OFM_REGION"])
    for part, view in _pieces(op, "OFM", values.shape):
        region.write(view, values[part].reshape(view.shape))
        # The NPU writes one block while it reads the next, whereas we read everything first.
        # The two agree only if no result lands on an input, other than the one that it replaces.
        for source, earlier in machine.pending_reads:
            if source is region and region.clash(view, earlier):
                raise MemoryFault(
                    f"overwrites its own input near address {view.offset} of {region.name}"
                )
    machine.pending_reads.clear()


def _is_chained(op: Operation, name: str) -> bool:
    storage = op.bits(f"{name}_PRECISION", 14, 2) if op.npu.is_u85 else 0
    return choose(_IS_CHAINED_BY_STORAGE, storage, f"{name} storage mode")


def _pieces(
    op: Operation, name: str, shape: tuple[int, ...]
) -> Iterator[tuple[tuple[slice, ...], View]]:
    """Splits a feature map into parts that each have regular strides in memory."""
    kind, depth = dtype(op, name), shape[2]
    item, row_stride = kind.itemsize, op.signed(f"{name}_STRIDE_Y", 32)
    in_bricks = choose({0: False, 1: True}, op.bits(f"{name}_PRECISION", 6, 2), f"{name} format")
    for base, rows, columns in _tiles(op, name, shape[0], shape[1]):
        area = (rows.stop - rows.start, columns.stop - columns.start)
        if not in_bricks:
            strides = (row_stride, op.signed(f"{name}_STRIDE_X", 32), item)
            yield (rows, columns), View(base, (*area, depth), strides, kind)
            continue
        # In the NHCWB16 format, a row holds its first 16 channels for every column, then the
        # next 16. The unused channels of the last brick never affect a result.
        brick_stride = op.signed(f"{name}_STRIDE_C", 32)
        brick_strides = (row_stride, _BRICK_CHANNELS * item, brick_stride, item)
        whole, rest = divmod(depth, _BRICK_CHANNELS)
        if whole:
            view = View(base, (*area, whole, _BRICK_CHANNELS), brick_strides, kind)
            yield (rows, columns, slice(depth - rest)), view
        if rest:
            view = View(base + whole * brick_stride, (*area, 1, rest), brick_strides, kind)
            yield (rows, columns, slice(depth - rest, depth)), view


def _tiles(op: Operation, name: str, height: int, width: int) -> Iterator[tuple[int, slice, slice]]:
    """A map has up to four tiles with a base address each, so that a rolling buffer can wrap."""
    middle = min(op.size(f"{name}_WIDTH0"), width)
    for side, columns in enumerate((slice(0, middle), slice(middle, width))):
        if columns.start == columns.stop:
            continue
        top = min(op.size(f"{name}_HEIGHT{side}"), height)
        yield op[f"{name}_BASE{side}"], slice(0, top), columns
        if top < height:
            yield op[f"{name}_BASE{side + 2}"], slice(top, height), columns
