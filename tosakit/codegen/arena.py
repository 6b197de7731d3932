"""Gives each buffer a place in one arena."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tosa_ref.alignment import round_up
from tosakit.codegen.tensors import Buffer

ALIGNMENT = 16
# The search for a better order stops after this many tries, or this many buffers placed.
_MOST_TRIES, _MOST_PLACEMENTS = 400, 30_000


class Overlap(NamedTuple):
    """How a layer's result may share bytes with an operand that nothing reads later."""

    lead: int
    """The result may start this many bytes before the operand, or more."""
    in_place: bool = False
    """Whether it may also start exactly where the operand does."""

    def both(self, other: "Overlap") -> "Overlap":
        in_place = all(each.in_place or not each.lead for each in (self, other))
        return Overlap(max(self.lead, other.lead), in_place)


class Use(NamedTuple):
    """The buffers that one step touches, and those of them that its result may overlap."""

    buffers: Sequence[Buffer]
    result: Buffer | None = None
    overlaps: Mapping[Buffer, Overlap] = {}


# For each buffer, the others that are alive with it, each with an open range of forbidden
# distances from that other's offset to its own.
_Conflicts = dict[Buffer, list[tuple[Buffer, int, int]]]


def lifetimes(steps: Sequence[Use]) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """The first and the last step that touches each buffer. It is alive in between."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, step in enumerate(steps):
        for buffer in step.buffers:
            first.setdefault(buffer, time)
            last[buffer] = time
    return first, last


def plan(steps: Sequence[Use]) -> dict[Buffer, int]:
    """The offset of each buffer."""
    first, last = lifetimes(steps)
    conflicts: _Conflicts = {buffer: [] for buffer in first}
    alive: list[Buffer] = []
    for buffer, time in first.items():
        alive = [other for other in alive if last[other] >= time]
        for other in alive:
            ends_here = steps[time].result is buffer and last[other] == time
            overlap = steps[time].overlaps.get(other) if ends_here else None
            for low, high in _forbidden(buffer, other, overlap):
                conflicts[buffer].append((other, low, high))
                conflicts[other].append((buffer, -high, -low))
        alive.append(buffer)
    # A result lies below the operand that it overlaps, so going back in time suits a chain.
    backwards = list(first)[::-1]
    by_size = sorted(backwards, key=lambda buffer: -buffer.size_bytes)
    scratch_last = sorted(backwards, key=lambda buffer: first[buffer] == last[buffer])
    return _search([by_size, scratch_last, list(first)], conflicts)


def _forbidden(new: Buffer, old: Buffer, overlap: Overlap | None) -> list[tuple[int, int]]:
    if overlap is None:
        return [(-new.size_bytes, old.size_bytes)]
    low = -min(overlap.lead, new.size_bytes)
    return [(low, 0), (0, old.size_bytes)] if overlap.in_place else [(low, old.size_bytes)]


def _search(orders: list[list[Buffer]], conflicts: _Conflicts) -> dict[Buffer, int]:
    """Start with the best order, and keep moving a buffer near the peak to an earlier turn."""
    order, best = min(((x, _place(x, conflicts)) for x in orders), key=lambda x: extent(x[1]))
    rng = random.Random(0)
    for _ in range(min(_MOST_TRIES, _MOST_PLACEMENTS // len(order)) if order else 0):
        peak = extent(best)
        moved = rng.choice([x for x in order if best[x] + x.size_bytes == peak])
        for _ in range(rng.randrange(4)):
            moved = rng.choice(conflicts[moved])[0] if conflicts[moved] else moved
        tried = [x for x in order if x is not moved]
        tried.insert(rng.choice([0, rng.randint(0, order.index(moved))]), moved)
        if extent(offsets := _place(tried, conflicts)) <= peak:
            order, best = tried, offsets
    return best


def _place(order: list[Buffer], conflicts: _Conflicts) -> dict[Buffer, int]:
    """Give each buffer in turn the lowest offset that is free."""
    offsets: dict[Buffer, int] = {}
    for buffer in order:
        offset = 0
        for low, high in sorted(
            (offsets[other] + low, offsets[other] + high)
            for other, low, high in conflicts[buffer]
            if other in offsets
        ):
            if low < offset < high:
                offset = round_up(high, ALIGNMENT)
        offsets[buffer] = offset
    return offsets


def extent(offsets: Mapping[Buffer, int]) -> int:
    return max((offset + buffer.size_bytes for buffer, offset in offsets.items()), default=0)
