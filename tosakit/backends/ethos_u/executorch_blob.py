"""Streams as ExecuTorch's Ethos-U back end takes them: each is a row of named blocks."""

import struct
from collections.abc import Sequence
from functools import lru_cache

from tosakit.backends.build import Slot
from tosakit.backends.ethos_u.stream import Stream

BACKEND_ID = "EthosUBackend"
_BLOCK_HEADER = struct.Struct("<16sI12x")
_BLOCK_ALIGNMENT = 16
# A FlatBuffer has the length of a run of bytes just before it.
_LENGTH = struct.Struct("<12xI")


def pack(stream: Stream) -> bytes:
    weights = _block(b"weight_data", stream.weights)
    return b"".join([_commands(stream), weights, _layout(stream), _block(b"vela_end_stream")])


def blob_among(streams: Sequence[Stream], own: Stream) -> bytes | memoryview:
    """A stream's blob, which overlaps those of any others that have the same weights."""
    sharing = tuple(dict.fromkeys(x for x in streams if x.weights == own.weights))
    return _pack_together(sharing)[sharing.index(own)] if len(sharing) > 1 else pack(own)


@lru_cache(maxsize=1)
def _pack_together(streams: tuple[Stream, ...]) -> list[memoryview]:
    """A blob for each of several streams with the same weights. Each ends with the next one.

    The back end heeds the last block of each name. So a blob can hide the starts of the later ones
    in a first block of weights, and share the real weights with them.
    """
    end = _block(b"weight_data", streams[0].weights) + _block(b"vela_end_stream")
    starts, sizes = b"", list[int]()
    for stream in reversed(streams):
        hidden = _block(b"weight_data", _LENGTH.pack(sizes[-1]) + starts) if sizes else b""
        starts = _commands(stream) + _layout(stream) + hidden
        sizes.append(len(starts) + len(end))
    whole = memoryview(starts + end)
    return [whole[-size:] for size in reversed(sizes)]


def _commands(stream: Stream) -> bytes:
    return _block(b"vela_bin_stream") + _block(b"cmd_data", stream.commands)


def _layout(stream: Stream) -> bytes:
    arena = _block(b"scratch_size", struct.pack("<I", stream.arena_bytes))
    return arena + _ports(b"inputs", stream.inputs) + _ports(b"outputs", stream.outputs)


def _ports(name: bytes, slots: Sequence[Slot]) -> bytes:
    rows = (struct.pack("<9i", *s.shape, s.item_size, s.offset, s.region) for s in slots)
    return _block(name, struct.pack("<i", len(slots)) + b"".join(rows))


def _block(name: bytes, data: bytes = b"") -> bytes:
    return _BLOCK_HEADER.pack(name, len(data)) + data + bytes(-len(data) % _BLOCK_ALIGNMENT)
