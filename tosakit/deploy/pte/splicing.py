"""Puts the delegates' data into a .pte that was written with stand-ins for it.

A back end is given one run of bytes. Delegates can therefore share their weights only if their
runs overlap, which no FlatBuffer builder would write, but which every reader allows.
"""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tosa_ref.alignment import round_up
from tosakit.deploy.flatbuffer import require_room
from tosakit.deploy.layout import aligned
from tosakit.deploy.pte.blobs import Blob
from tosakit.deploy.pte.reading import HEADER, HEADER_AT, HEADER_MAGIC, inline_data_fields

_NUMBER = struct.Struct("<I")
# What follows the FlatBuffer moves by a multiple of this, which is ExecuTorch's own alignment.
_SEGMENT_ALIGNMENT = 128


@dataclass
class Splicer:
    _contents: list[bytes | memoryview] = field(default_factory=list)

    def stand_ins(self, blobs: Mapping[str, Sequence[Blob]]) -> dict[str, list[Blob]]:
        """The blobs, each with a number in place of its data."""
        return {name: list(map(self._stand_in, own)) for name, own in blobs.items()}

    def _stand_in(self, blob: Blob) -> Blob:
        self._contents.append(blob.data)
        return blob._replace(data=_NUMBER.pack(len(self._contents) - 1))

    def completed(self, pte: bytes) -> bytes:
        """The file with the real data at the end of its FlatBuffer."""
        magic, length, end, segments, segment_bytes = HEADER.unpack_from(pte, HEADER_AT)
        if magic != HEADER_MAGIC:
            end = segments = len(pte)
        out = bytearray(pte[:end])
        vectors = self._append_contents(out)
        for at, stand_in in inline_data_fields(pte):
            _NUMBER.pack_into(out, at, vectors[_NUMBER.unpack(stand_in)[0]] - at)
        if magic == HEADER_MAGIC:
            moved = round_up(len(out), _SEGMENT_ALIGNMENT)
            HEADER.pack_into(out, HEADER_AT, magic, length, len(out), moved, segment_bytes)
            out += bytes(moved - len(out)) + pte[segments:]
        return bytes(out)

    def _append_contents(self, out: bytearray) -> dict[int, int]:
        """Where each one's vector starts. One that is already the end of another is not added."""
        vectors, ends = dict[int, int](), list[int]()
        for number, data in sorted(enumerate(self._contents), key=lambda item: -len(item[1])):
            size = _NUMBER.pack(len(data))
            holders = (
                end
                for end in ends
                if out.endswith(size, 0, max(end - len(data), 0)) and out.endswith(data, 0, end)
            )
            if (end := next(holders, None)) is None:
                require_room(len(out) + len(data))
                out += bytes(aligned(len(out) + len(size)) - len(size) - len(out)) + size
                out += data
                ends.append(end := len(out))
            vectors[number] = end - len(data) - len(size)
        return vectors
