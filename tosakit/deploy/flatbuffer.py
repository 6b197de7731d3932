"""Builds FlatBuffers from field numbers, so that no generated code is needed."""

from collections.abc import Iterable, Sequence
from typing import Any

import flatbuffers
import numpy as np

from tosakit.deploy import DeployError
from tosakit.deploy.layout import ALIGNMENT

_MOST_BYTES = 2**31 - 2**24  # Offsets have 31 bits, and the tables need room too.


def require_room(data_bytes: int) -> None:
    if data_bytes > _MOST_BYTES:
        raise DeployError(f"the file holds up to 2 GiB, and the program has {data_bytes:,} bytes")


class Writer:
    """Each method returns the position of what it wrote, for a table to refer to."""

    def __init__(self, data_bytes: int) -> None:
        require_room(data_bytes)
        self._builder = flatbuffers.Builder(data_bytes + 4096)

    def table(self, *fields: int | tuple[str, Any] | None) -> int:
        """Fields go in the schema's order: a position, a (type, number) pair, or None if absent."""
        self._builder.StartObject(len(fields))
        for slot, field in enumerate(fields):
            if field is not None:
                kind, value = field if isinstance(field, tuple) else ("UOffsetTRelative", field)
                getattr(self._builder, f"Prepend{kind}Slot")(slot, value, None)
        return int(self._builder.EndObject())

    def tables(self, positions: Sequence[int]) -> int:
        self._builder.StartVector(4, len(positions), 4)
        for position in reversed(positions):
            self._builder.PrependUOffsetTRelative(position)
        return int(self._builder.EndVector())

    def numbers(self, values: Iterable[float], dtype: str = "<i4") -> int:
        return int(self._builder.CreateNumpyVector(np.array(list(values), dtype)))

    def text(self, value: str) -> int:
        return int(self._builder.CreateString(value))

    def aligned_bytes(self, data: bytes) -> int:
        self._builder.Prep(ALIGNMENT, len(data))
        return int(self._builder.CreateByteVector(data))

    def finish(self, root: int, identifier: bytes) -> bytes:
        self._builder.Finish(root, identifier)
        return bytes(self._builder.Output())
