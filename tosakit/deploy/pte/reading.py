"""Reads the few parts of a .pte that are needed after ExecuTorch itself may have written it."""

import struct
from collections.abc import Iterator

from flatbuffers import encode, number_types, packer
from flatbuffers.table import Table

HEADER = struct.Struct("<4sI3Q")
"""Its magic and size, the FlatBuffer's size, and the segments' offset and size."""
HEADER_AT, HEADER_MAGIC = 8, b"eh00"

# Where a vtable lists each field of ExecuTorch's `schema/program.fbs`.
_PROGRAM_PLANS, _PROGRAM_DELEGATE_DATA, _PLAN_SIZES, _INLINE_DATA = 6, 10, 20, 4


def planned_bytes(pte: bytes) -> list[int]:
    """For each method."""
    return [
        int(plan.GetVectorAsNumpy(number_types.Int64Flags, plan.Offset(_PLAN_SIZES)).sum())
        for plan in _tables(pte, _PROGRAM_PLANS)
    ]


def inline_data_fields(pte: bytes) -> Iterator[tuple[int, bytes]]:
    """The position of each offset that leads to a delegate's data, and that data."""
    for table in _tables(pte, _PROGRAM_DELEGATE_DATA):
        at = table.Pos + table.Offset(_INLINE_DATA)
        yield at, table.String(at)


def _tables(pte: bytes, slot: int) -> Iterator[Table]:
    program = Table(pte, encode.Get(packer.uoffset, pte, 0))
    if vector := program.Offset(slot):
        for index in range(program.VectorLen(vector)):
            yield Table(pte, program.Indirect(program.Vector(vector) + 4 * index))
