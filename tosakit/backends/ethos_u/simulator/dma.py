"""DMA, which loads weights and tables, copies tensors, and gathers and scatters rows.

It copies unwritten bytes without complaint, because Vela rounds lengths up and copies the padding
of bricks. They stay unwritten at their new address, so any later use of them is reported.
"""

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import MemoryFault, NotModelled
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.memory import Access, Region, View

_SIDES = ("SRC", "DST")
_INDEX = np.dtype("<i4")


def transfer(machine: Machine, op: Operation) -> None:
    source, target = (_region(machine, op, side) for side in _SIDES)
    if not op.npu.is_u85 and any(op.bits(f"DMA_{side}_REGION", 9, 2) for side in _SIDES):
        raise NotModelled("strided DMA is modelled for the U85 only")
    reads, writes = (_view(op, side) for side in _SIDES)
    machine.accesses += [
        Access(source, _reach(op, "SRC", reads), "DMA"),
        Access(target, _reach(op, "DST", writes), "DMA", writes=True),
    ]
    if any(_is_indexed(op, side) for side in _SIDES):
        for read, write in zip(_rows(machine, op, "SRC", reads), _rows(machine, op, "DST", writes)):
            target.write(write, *source.peek(read))
    else:
        target.write(writes, *source.peek(reads))


def sources(op: Operation) -> dict[str, View]:
    """All that it may read, by the register that holds the address."""
    reads = _view(op, "SRC")
    views = {"DMA_SRC": _reach(op, "SRC", reads)}
    if any(_is_indexed(op, side) for side in _SIDES):
        views["DMA_IDX"] = _index_view(op, *reads.shape[:2])
    return views


def _region(machine: Machine, op: Operation, side: str) -> Region:
    register = f"DMA_{side}_REGION"
    return machine.internal if op.bits(register, 8) else machine.region(op.bits(register, 0, 3))


def _view(op: Operation, side: str) -> View:
    """One side of a transfer, as planes, rows in a plane, and bytes in a row."""
    rank = choose({0: 1, 1: 2, 2: 3}, op.bits("DMA_SRC_REGION", 9, 2), "DMA stride mode")
    planes = op["DMA_SIZE1"] if rank > 2 else 1
    rows = op["DMA_SIZE0"] if rank > 1 else 1
    row_stride = op.signed(f"DMA_{side}_STRIDE0", 40) if rows > 1 or _is_indexed(op, side) else 0
    plane_stride = op.signed(f"DMA_{side}_STRIDE1", 40) if planes > 1 else 0
    return View(op[f"DMA_{side}"], (planes, rows, op["DMA_LEN"]), (plane_stride, row_stride, 1))


def _is_indexed(op: Operation, side: str) -> bool:
    return bool(op.bits(f"DMA_{side}_REGION", 11))


def _reach(op: Operation, side: str, view: View) -> View:
    """All that one side may touch, whatever the indices are."""
    if not _is_indexed(op, side):
        return view
    planes, _, length = view.shape
    return view._replace(shape=(planes, _last_index(op) + 1, length))


def _last_index(op: Operation) -> int:
    return op.bits("DMA_IDX_MAX", 0, 31)


def _rows(machine: Machine, op: Operation, side: str, view: View) -> list[View]:
    """The rows of one side of a gather or scatter, in the order in which they are copied."""
    planes, rows, length = view.shape
    numbers = _indices(machine, op, planes, rows) if _is_indexed(op, side) else np.arange(rows)
    offsets = view.offset + np.arange(planes)[:, None] * view.strides[0] + numbers * view.strides[1]
    return [View.flat(offset, length) for offset in offsets.ravel().tolist()]


def _index_view(op: Operation, planes: int, rows: int) -> View:
    plane_stride = rows * _INDEX.itemsize + (op["DMA_IDX_SKIP1"] if planes > 1 else 0)
    return View(op["DMA_IDX"], (planes, rows), (plane_stride, _INDEX.itemsize), _INDEX)


def _indices(machine: Machine, op: Operation, planes: int, rows: int) -> Array:
    view = _index_view(op, planes, rows)
    indices = machine.read(machine.region(op["DMA_IDX_REGION"]), view, "DMA").astype(np.int64)
    last = _last_index(op)
    if (outside := indices[(indices < 0) | (indices > last)]).size:
        raise MemoryFault(f"has the index {outside[0]}, which is not between 0 and {last}")
    return indices
