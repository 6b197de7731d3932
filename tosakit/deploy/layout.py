"""Gives buffers their offsets in one block of memory, which they share when they can."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tosa_ref.alignment import round_up
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.plan import Buffer, Step

ALIGNMENT = 32
"""A Cortex-M's cache line. The NPU and the runtimes need half of that."""


class Block(NamedTuple):
    """Bytes that are in use from one time to another, both included."""

    offset: int
    size: int
    first: int
    last: int


def aligned(size: int) -> int:
    return round_up(size, ALIGNMENT)


def shared_offsets(
    steps: Sequence[Step], inputs: Collection[Buffer], outputs: Collection[Buffer]
) -> dict[Buffer, int]:
    """Places the inputs, which keep their values, and each result that does not outlive a call."""
    first = dict.fromkeys(inputs, -1)
    first |= {b: at for at, step in enumerate(steps) for b in step.results if b.initial is None}
    last = first | {b: at for at, step in enumerate(steps) for b in step.operands}
    last |= dict.fromkeys([*inputs, *outputs], len(steps))
    return lowest_offsets({buffer: (first[buffer], last[buffer]) for buffer in first})


def lowest_offsets(
    lifetimes: Mapping[Buffer, tuple[int, int]], taken: Sequence[Block] = ()
) -> dict[Buffer, int]:
    """Places the largest buffer first, each as low as it fits from its first time to its last."""
    blocks, offsets = list(taken), {}
    for buffer in sorted(lifetimes, key=lambda buffer: -size_bytes(buffer.form)):
        (first, last), size, offset = lifetimes[buffer], size_bytes(buffer.form), 0
        for other in sorted(b for b in blocks if b.first <= last and first <= b.last):
            if offset + size > other.offset:
                offset = max(offset, aligned(other.offset + other.size))
        blocks.append(Block(offset, size, first, last))
        offsets[buffer] = offset
    return offsets


def consecutive_offsets(buffers: Sequence[Buffer]) -> dict[Buffer, int]:
    return shared_offsets((), buffers, ())


def extent(offsets: Mapping[Buffer, int]) -> int:
    return aligned(max((at + size_bytes(buffer.form) for buffer, at in offsets.items()), default=0))
