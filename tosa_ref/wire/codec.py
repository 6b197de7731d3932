"""Flatbuffer tables to and from dicts. The runtime, which checks nothing, only writes."""

import io
import struct
from typing import Any

import flatbuffers
import numpy as np

from tosa_ref.errors import TosaError
from tosa_ref.wire.data import Blob
from tosa_ref.wire.schema import GRAPH, IDENTIFIER, TABLES, Fields

Record = dict[str, Any]

_U32 = struct.Struct("<I")
# Enums are u32. A kind that ends in "?" has no zero default, so is always written.
_SCALARS = {
    kind: struct.Struct("<" + code)
    for kind, code in {
        "i32": "i",
        "i32?": "i",
        "u8": "B",
        "u32": "I",
        "u64": "Q",
        "bool": "?",
        "bool?": "?",
    }.items()
} | dict.fromkeys(("acc_type", "nan_mode", "mode", "rounding_mode"), _U32)
_NUMBERS: dict[str, np.dtype[Any]] = {"i32[]": np.dtype("<i4"), "i16[]": np.dtype("<i2")}
_ABSENT = {"str": "", "bytes": b"", "i32?": -1, "bool?": True, "bool": False}
_SLOT_WRITERS = {"i": "Int32", "I": "Uint32", "B": "Uint8", "Q": "Uint64", "?": "Bool"}
_LARGEST_FILE = 2**31 - 1


class Decoder:
    """Reads tables. A table inside another is given as its position, and is 0 if absent."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.strings: dict[int, str] = {}
        # Offsets may be shared, so that a small file could stand for an enormous one.
        self.allowance = 8 * len(data)

    def root(self) -> Record:
        return self.table(_U32.unpack_from(self.data)[0], GRAPH)

    def table(self, position: int, fields: Fields) -> Record:
        data, record = self.data, {}
        try:
            offsets: tuple[int, ...] = ()
            if position:
                vtable = position - _SCALARS["i32"].unpack_from(data, position)[0]
                if vtable < 0:
                    raise struct.error
                slots = min(struct.unpack_from("<H", data, vtable)[0] // 2 - 2, len(fields))
                offsets = struct.unpack_from(f"<{slots}H", data, vtable + 4)
                self._spend(8)
            for slot, (name, kind) in enumerate(fields):
                if slot < len(offsets) and offsets[slot]:
                    record[name] = self._field(position + offsets[slot], kind)
                else:
                    record[name] = () if kind[-1] == "]" else _ABSENT.get(kind, 0)
        except struct.error:
            raise TosaError(
                f"the file is truncated or damaged: the table at byte {position} "
                f"points outside its {len(data)} bytes"
            ) from None
        return record

    def _field(self, position: int, kind: str) -> Any:
        if scalar := _SCALARS.get(kind):
            return scalar.unpack_from(self.data, position)[0]
        position += _U32.unpack_from(self.data, position)[0]
        if kind == "str":
            return self._string(position)
        if kind == "bytes":
            return self._vector(position, 1)
        if kind[-1] != "]":
            return position
        numbers = _NUMBERS.get(kind)
        vector = self._vector(position, numbers.itemsize if numbers else 4)
        self._spend(len(vector))
        if numbers:
            return tuple(np.frombuffer(vector, numbers).tolist())
        items = [
            position + 4 * slot + offset
            for slot, (offset,) in enumerate(_U32.iter_unpack(vector), 1)
        ]
        return [self._string(item) for item in items] if kind == "str[]" else items

    def _vector(self, position: int, item_size: int) -> memoryview:
        end = position + 4 + item_size * _U32.unpack_from(self.data, position)[0]
        if end > len(self.data):
            raise struct.error
        return self.data[position + 4 : end]

    def _string(self, position: int) -> str:
        if position not in self.strings:
            raw = self._vector(position, 1)
            self._spend(len(raw))
            self.strings[position] = str(raw, "utf-8", "backslashreplace")
        return self.strings[position]

    def _spend(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise TosaError("the file is damaged: its tables overlap, or repeat many times over")


def encode(graph: Record) -> bytes:
    """A file from nested records. A union is given as its fields and its record."""
    blobs: dict[object, Blob] = {}
    size = _bound(graph, blobs) + 64
    data_size = sum(blob.size + 16 for blob in blobs.values())
    try:
        if data_size > _LARGEST_FILE:
            raise flatbuffers.builder.BuilderSizeError
        # Room for everything, since each growth of the builder would copy the weights.
        # A stream then hands its buffer over as bytes, where a bytearray would be copied.
        stream = io.BytesIO(bytes(min(size + data_size, _LARGEST_FILE)))
        builder = flatbuffers.Builder(0)
        builder.Bytes = buffer = stream.getbuffer()
        builder.head = len(buffer)
        root = _Encoder(builder).table(graph, GRAPH)
        builder.Finish(root, file_identifier=IDENTIFIER)
    except flatbuffers.builder.BuilderSizeError:
        raise TosaError(
            f"the constants take {data_size / 2**30:.2f} GiB, but a TOSA file holds at most 2 GiB: "
            "use a narrower type, or split the model"
        ) from None
    length = builder.Offset()
    buffer[:length] = builder.Bytes[-length:]
    buffer.release()
    stream.truncate(length)
    return stream.getvalue()


def _bound(value: Any, blobs: dict[object, Blob]) -> int:
    """At least the encoded size of a value apart from its blobs, which it collects."""
    if isinstance(value, dict):
        return 16 + sum([_bound(item, blobs) for item in value.values()])
    if isinstance(value, list | tuple):
        return 16 + sum([_bound(item, blobs) for item in value])
    if isinstance(value, Blob):
        blobs[value.key] = value
    return 16 + len(value.encode(errors="replace")) if isinstance(value, str) else 8


class _Encoder:
    def __init__(self, builder: Any) -> None:
        self.builder = builder
        self.shared: dict[object, int] = {}
        self.slot_writers = {
            kind: getattr(builder, f"Prepend{_SLOT_WRITERS[scalar.format[1]]}Slot")
            for kind, scalar in _SCALARS.items()
        }

    def table(self, record: Record, fields: Fields) -> int:
        present = [
            (slot, kind, record[name] if kind in _SCALARS else self._object(record[name], kind))
            for slot, (name, kind) in enumerate(fields)
            if name in record
        ]
        self.builder.StartObject(present[-1][0] + 1 if present else 0)
        for slot, kind, value in present:
            write = self.slot_writers.get(kind, self.builder.PrependUOffsetTRelativeSlot)
            write(slot, value, None if kind[-1] == "?" else 0)
        return int(self.builder.EndObject())

    def _object(self, value: Any, kind: str) -> int:
        builder = self.builder
        if kind == "str":
            return int(builder.CreateSharedString(value, errors="replace"))
        if kind == "bytes":
            if value.key not in self.shared:
                value.fill(self._reserve(value.size, 1, 8))
                self.shared[value.key] = builder.EndVector()
            return self.shared[value.key]
        if kind == "union":
            return self.table(value[1], value[0])
        if kind in TABLES:
            return self.table(value, TABLES[kind])
        if numbers := _NUMBERS.get(kind):
            self._reserve(len(value), numbers.itemsize, 4).view(numbers)[:] = value
        else:
            items = [self._object(item, kind[:-2]) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
        return int(builder.EndVector())

    def _reserve(self, count: int, item_size: int, alignment: int) -> Any:
        """Start a vector, and give its bytes to be filled in place."""
        builder = self.builder
        builder.StartVector(item_size, count, alignment)
        builder.head -= count * item_size
        return np.frombuffer(builder.Bytes, np.uint8, count * item_size, builder.head)
