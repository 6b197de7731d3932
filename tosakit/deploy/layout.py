"""Gives buffers their offsets in one block of memory, which they share when they can."""

from collections.abc import Collection, Mapping, Sequence

from tosakit.deploy.forms import size_bytes
from tosakit.deploy.plan import Buffer, Step

ALIGNMENT = 32
"""A Cortex-M's cache line. The NPU and the runtimes need half of that."""


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def shared_offsets(
    steps: Sequence[Step], inputs: Collection[Buffer], outputs: Collection[Buffer]
) -> dict[Buffer, int]:
    """Places the inputs, which keep their values, and each result that does not outlive a call."""
    first = dict.fromkeys(inputs, -1)
    first |= {b: at for at, step in enumerate(steps) for b in step.results if b.initial is None}
    last = first | {b: at for at, step in enumerate(steps) for b in step.operands}
    last |= dict.fromkeys([*inputs, *outputs], len(steps))
    offsets: dict[Buffer, int] = {}
    for buffer in sorted(first, key=lambda buffer: -size_bytes(buffer.form)):
        alive = [b for b in offsets if first[b] <= last[buffer] and first[buffer] <= last[b]]
        offset = 0
        for other in sorted(alive, key=offsets.__getitem__):
            if offset + size_bytes(buffer.form) > offsets[other]:
                offset = max(offset, aligned(offsets[other] + size_bytes(other.form)))
        offsets[buffer] = offset
    return offsets


def consecutive_offsets(buffers: Sequence[Buffer]) -> dict[Buffer, int]:
    return shared_offsets((), buffers, ())


def extent(offsets: Mapping[Buffer, int]) -> int:
    return aligned(max((at + size_bytes(buffer.form) for buffer, at in offsets.items()), default=0))
