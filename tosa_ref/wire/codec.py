"""Flatbuffer tables to and from dicts.

The flatbuffers package checks no bounds when it reads, so it is used only for writing.
"""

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
# `schema.Fields` explains the kinds.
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
_NUMBER_VECTORS: dict[str, np.dtype[Any]] = {"i32[]": np.dtype("<i4"), "i16[]": np.dtype("<i2")}
# What a field that the file leaves out reads as. Other scalars read as 0, and vectors as empty.
_DEFAULTS = {"str": "", "bytes": b"", "i32?": -1, "bool?": True, "bool": False}
_SLOT_WRITERS = {"i": "Int32", "I": "Uint32", "B": "Uint8", "Q": "Uint64", "?": "Bool"}
_LARGEST_FILE = 2**31 - 1
# Tables may share their contents, so a small hostile file could expand to an enormous one.
# Decoding stops once it has read this many times the file's size.
_MAX_EXPANSION = 8
_BYTES_PER_TABLE = 8
# Upper bounds on the bytes that the format adds, for offsets, lengths and padding.
_FILE_OVERHEAD, _OBJECT_OVERHEAD, _SCALAR_SIZE = 64, 16, 8
_DATA_ALIGNMENT = 8


class Decoder:
    """Reads tables. A table inside another is given as its position, and is 0 if absent."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.strings: dict[int, str] = {}
        self.bytes_left = _MAX_EXPANSION * len(data)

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
                # A vtable has 16-bit entries: its own size, the table's, then each field's offset.
                slots = min(struct.unpack_from("<H", data, vtable)[0] // 2 - 2, len(fields))
                offsets = struct.unpack_from(f"<{slots}H", data, vtable + 4)
                self._count_read(_BYTES_PER_TABLE)
            for slot, (name, kind) in enumerate(fields):
                if slot < len(offsets) and offsets[slot]:
                    record[name] = self._field(position + offsets[slot], kind)
                else:
                    record[name] = () if kind[-1] == "]" else _DEFAULTS.get(kind, 0)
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
        numbers = _NUMBER_VECTORS.get(kind)
        vector = self._vector(position, numbers.itemsize if numbers else 4)
        self._count_read(len(vector))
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
            self._count_read(len(raw))
            self.strings[position] = str(raw, "utf-8", "backslashreplace")
        return self.strings[position]

    def _count_read(self, size: int) -> None:
        self.bytes_left -= size
        if self.bytes_left < 0:
            raise TosaError("the file is damaged: its tables overlap, or repeat many times over")


def encode(graph: Record) -> bytes:
    """Encode nested records as a file. The value of a union is a pair of Fields and a record."""
    blobs: dict[object, Blob] = {}
    size = _size_bound(graph, blobs) + _FILE_OVERHEAD
    data_size = sum(blob.size + _OBJECT_OVERHEAD for blob in blobs.values())
    try:
        if data_size > _LARGEST_FILE:
            raise flatbuffers.builder.BuilderSizeError
        # The builder gets its whole buffer at once, because growing it would copy the weights.
        # BytesIO can return that buffer as bytes without a copy, which a bytearray cannot.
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
    # The builder fills its buffer from the end, so the file is moved to the start.
    length = builder.Offset()
    buffer[:length] = builder.Bytes[-length:]
    buffer.release()
    stream.truncate(length)
    return stream.getvalue()


def _size_bound(value: Any, blobs: dict[object, Blob]) -> int:
    """An upper bound on a value's encoded size without its blobs, which are added to `blobs`."""
    if isinstance(value, dict):
        return _OBJECT_OVERHEAD + sum([_size_bound(item, blobs) for item in value.values()])
    if isinstance(value, list | tuple):
        return _OBJECT_OVERHEAD + sum([_size_bound(item, blobs) for item in value])
    if isinstance(value, Blob):
        blobs[value.key] = value
    return (
        _OBJECT_OVERHEAD + len(value.encode(errors="replace"))
        if isinstance(value, str)
        else _SCALAR_SIZE
    )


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
            # Given a str, some versions of flatbuffers count its characters instead of its bytes.
            return int(builder.CreateSharedString(value.encode(errors="replace")))
        if kind == "bytes":
            if value.key not in self.shared:
                value.fill(self._reserve(value.size, 1, _DATA_ALIGNMENT))
                self.shared[value.key] = builder.EndVector()
            return self.shared[value.key]
        if kind == "union":
            return self.table(value[1], value[0])
        if kind in TABLES:
            return self.table(value, TABLES[kind])
        if numbers := _NUMBER_VECTORS.get(kind):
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
