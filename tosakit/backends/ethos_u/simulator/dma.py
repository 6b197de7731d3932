"""DMA, which loads weights and tables, copies and tiles tensors, and gathers and scatters rows.

It copies unwritten bytes without complaint, because Vela rounds lengths up and copies the padding
of bricks. They stay unwritten at their new address, so any later use of them is reported.
"""

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import MemoryFault, NotModelled
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.memory import Region, View

_INDEX = np.dtype("<i4")


def transfer(machine: Machine, op: Operation) -> None:
    source, target = (_region(machine, op, side) for side in ("SRC", "DST"))
    if op.npu.is_u85:
        reads, writes = (_u85_view(op, side) for side in ("SRC", "DST"))
        if _is_indexed(op, "SRC") or _is_indexed(op, "DST"):
            rows = (_rows(machine, op, *each) for each in (("SRC", reads), ("DST", writes)))
            for read, write in zip(*rows):
                target.write(write, *source.peek(read))
            return
    else:
        writes = _u65_target(op)
        _, count, length = writes.shape
        reads = View(op["DMA_SRC"], writes.shape, (count * length, length, 1))
    target.write(writes, *source.peek(reads))


def _region(machine: Machine, op: Operation, side: str) -> Region:
    register = f"DMA_{side}_REGION"
    return machine.internal if op.bits(register, 8) else machine.region(op.bits(register, 0, 3))


def _shape(op: Operation, register: str) -> tuple[int, int, int]:
    """Planes, rows in a plane, and bytes in a row."""
    rank = choose({0: 1, 1: 2, 2: 3}, op.bits(register, 9, 2), "DMA stride mode")
    return op["DMA_SIZE1"] if rank > 2 else 1, op["DMA_SIZE0"] if rank > 1 else 1, op["DMA_LEN"]


def _u65_target(op: Operation) -> View:
    """A U65 can skip bytes after each row and each plane that it writes. A U55 cannot."""
    if op.bits("DMA_SRC_REGION", 9, 2):
        raise NotModelled("DMA from a strided source is not modelled for this NPU")
    planes, rows, length = _shape(op, "DMA_DST_REGION")
    row_stride = length + (op["DMA_SKIP0"] if rows > 1 else 0)
    plane_stride = (rows - 1) * row_stride + length + (op["DMA_SKIP1"] if planes > 1 else 0)
    return View(op["DMA_DST"], (planes, rows, length), (plane_stride, row_stride, 1))


def _u85_view(op: Operation, side: str) -> View:
    planes, rows, length = _shape(op, "DMA_SRC_REGION")
    row_stride = op.signed(f"DMA_{side}_STRIDE0", 40) if rows > 1 or _is_indexed(op, side) else 0
    plane_stride = op.signed(f"DMA_{side}_STRIDE1", 40) if planes > 1 else 0
    return View(op[f"DMA_{side}"], (planes, rows, length), (plane_stride, row_stride, 1))


def _is_indexed(op: Operation, side: str) -> bool:
    return bool(op.bits(f"DMA_{side}_REGION", 11))


def _rows(machine: Machine, op: Operation, side: str, view: View) -> list[View]:
    """The rows of one side of a gather or scatter, in the order in which they are copied."""
    planes, rows, length = view.shape
    numbers = _indices(machine, op, planes, rows) if _is_indexed(op, side) else np.arange(rows)
    offsets = view.offset + np.arange(planes)[:, None] * view.strides[0] + numbers * view.strides[1]
    return [View.flat(offset, length) for offset in offsets.ravel().tolist()]


def _indices(machine: Machine, op: Operation, planes: int, rows: int) -> Array:
    plane_stride = rows * _INDEX.itemsize + (op["DMA_IDX_SKIP1"] if planes > 1 else 0)
    view = View(op["DMA_IDX"], (planes, rows), (plane_stride, _INDEX.itemsize), _INDEX)
    indices = machine.region(op["DMA_IDX_REGION"]).read(view).astype(np.int64)
    last = op.bits("DMA_IDX_MAX", 0, 31)
    if (outside := indices[(indices < 0) | (indices > last)]).size:
        raise MemoryFault(f"has the index {outside[0]}, which is not between 0 and {last}")
    return indices
