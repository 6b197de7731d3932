"""Lays out one method's arena. Each delegate works at its start, and buffers go where they fit."""

from collections.abc import Sequence

from tosakit.backends import Firmware
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.layout import Block, lowest_offsets
from tosakit.deploy.plan import Buffer, Method, Step

# A delegate's step has three moments: its inputs are copied in, it runs, and its outputs are
# copied out. It needs its whole arena only while it runs, so a buffer that goes straight from one
# delegate to the next can wait inside that arena.
COPY_IN, RUN, COPY_OUT, MOMENTS = range(4)
_BEFORE_THE_CALL = -1


def arena_offsets(
    method: Method, steps: Sequence[Step], firmware: Sequence[Firmware]
) -> dict[Buffer, int]:
    """Where each buffer lies, apart from state and constants."""
    lifetimes = buffer_lifetimes(method, steps)
    calls = [(at, s, firmware[s.delegate]) for at, s in enumerate(steps) if s.delegate is not None]
    taken = []
    for at, _, code in calls:
        for moment, slots in ((COPY_IN, code.inputs), (COPY_OUT, code.outputs)):
            time = at * MOMENTS + moment
            taken += [Block(slot.offset, slot.size_bytes, time, time) for slot in slots]
        taken.append(Block(0, code.arena_bytes, at * MOMENTS + RUN, at * MOMENTS + RUN))

    # A port stays where its delegate has it, if no delegate runs while it is needed.
    (_, first, first_code), (_, last, last_code) = calls[0], calls[-1]
    in_place = {
        buffer: slot.offset
        for buffer, slot in zip(first.operands, first_code.inputs)
        if lifetimes.get(buffer) == (_BEFORE_THE_CALL, COPY_IN)
    }
    in_place |= {b: s.offset for b, s in zip(last.results, last_code.outputs) if b in lifetimes}
    taken += [Block(at, size_bytes(b.form), *lifetimes.pop(b)) for b, at in in_place.items()]
    return in_place | lowest_offsets(lifetimes, taken)


def buffer_lifetimes(method: Method, steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last moment at which each buffer of the arena is needed."""
    first, last = dict.fromkeys(method.inputs, _BEFORE_THE_CALL), dict[Buffer, int]()
    for at, step in enumerate(steps):
        reads, writes = (RUN, RUN) if step.delegate is None else (COPY_IN, COPY_OUT)
        first |= {b: at * MOMENTS + writes for b in step.results if b.initial is None}
        last |= dict.fromkeys(step.operands, at * MOMENTS + reads)
    last |= {buffer: len(steps) * MOMENTS for _, buffer in method.outputs}
    return {buffer: (start, last.get(buffer, start)) for buffer, start in first.items()}
