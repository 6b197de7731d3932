"""A stream as ExecuTorch's Ethos-U back end takes it: a row of named blocks."""

import struct
from collections.abc import Sequence

from tosakit.backends.build import Slot
from tosakit.backends.ethos_u.stream import Stream

BACKEND_ID = "EthosUBackend"
_BLOCK_HEADER = struct.Struct("<16sI12x")
_BLOCK_ALIGNMENT = 16


def pack(stream: Stream) -> bytes:
    blocks = {
        b"vela_bin_stream": b"",
        b"cmd_data": stream.commands,
        b"weight_data": stream.weights,
        b"scratch_size": struct.pack("<I", stream.arena_bytes),
        b"inputs": _ports(stream.inputs),
        b"outputs": _ports(stream.outputs),
        b"vela_end_stream": b"",
    }
    return b"".join(
        _BLOCK_HEADER.pack(name, len(data)) + data + bytes(-len(data) % _BLOCK_ALIGNMENT)
        for name, data in blocks.items()
    )


def _ports(slots: Sequence[Slot]) -> bytes:
    rows = (struct.pack("<9i", *s.shape, s.item_size, s.offset, s.region) for s in slots)
    return struct.pack("<i", len(slots)) + b"".join(rows)
