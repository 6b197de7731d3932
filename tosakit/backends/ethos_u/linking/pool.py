"""Stores the constants that commands read, each distinct piece once."""

from collections.abc import Iterable, Sequence

from tosa_ref.alignment import round_up
from tosakit.backends.ethos_u.linking.commands import Command, Span
from tosakit.backends.ethos_u.linking.reads import region_of
from tosakit.backends.ethos_u.stream import WEIGHTS_REGION

# No address needs more alignment than this, so each piece keeps its place within such a unit.
_UNIT = 16


def pooled(commands: Sequence[Command]) -> bytes:
    """The pool. The commands' addresses are changed to point into it."""
    spans = {_in_whole_units(span): None for c in commands for span in c.reads.values()}
    pool, known, moves = bytearray(), dict[bytes, int](), dict[Span, int]()
    # Larger blocks come first, since a smaller one may be equal to one of their parts.
    for block, parts in sorted(_blocks(spans).items(), key=lambda item: -item[0].size):
        if (start := known.setdefault(data := block.data, len(pool))) == len(pool):
            pool += data.ljust(block.size, b"\0")
        for part in parts:
            moves[part] = start - block.start
            known.setdefault(part.data, part.start + moves[part])
    for command in commands:
        for address, span in command.reads.items():
            if region_of(command.op, address) == WEIGHTS_REGION:
                command.registers[address] += moves[_in_whole_units(span)]
    return bytes(pool)


def _in_whole_units(span: Span) -> Span:
    start = span.start - span.start % _UNIT
    return Span(span.constants, start, round_up(span.end, _UNIT) - start)


def _blocks(spans: Iterable[Span]) -> dict[Span, list[Span]]:
    """Spans that overlap must move together. This gives each such block, with its spans."""
    by_stream: dict[bytes, list[Span]] = {}
    for span in spans:
        by_stream.setdefault(span.constants, []).append(span)
    blocks: list[tuple[Span, list[Span]]] = []
    for constants, own in by_stream.items():
        end = 0
        for span in sorted(own, key=lambda span: span.start):
            first, parts = blocks.pop() if span.start < end else (span, [])
            end = max(end, span.end)
            parts.append(span)
            blocks.append((Span(constants, first.start, end - first.start), parts))
    return dict(blocks)
