"""Links the streams of one program, so that they read their constants from one pool.

Vela gives each file constants of its own, and encodes a layer's weights anew for each shape.
`commands` turns a stream into commands that can be edited, and `reads` finds the constants that
each one reads. `encodings` has convolutions with equal weights use one encoding of them. `pool`
then stores each distinct piece of constants once, and moves the addresses.
"""

from dataclasses import replace
from functools import lru_cache

from tosakit.backends.ethos_u.linking.commands import Listing
from tosakit.backends.ethos_u.linking.encodings import share_encodings
from tosakit.backends.ethos_u.linking.pool import pooled
from tosakit.backends.ethos_u.linking.reads import find_reads
from tosakit.backends.ethos_u.simulator import SimulationError
from tosakit.backends.ethos_u.stream import Stream

# Edited commands must be checked again, which a smaller share of the constants is not worth.
_LEAST_SAVING = 0.01


# The footprint, a report and each format all ask for the same.
@lru_cache(maxsize=1)
def link(streams: tuple[Stream, ...]) -> tuple[Stream, ...]:
    """Streams that compute the same. They have the same `weights`, unless that saves too little."""
    distinct = list(dict.fromkeys(streams))
    try:
        listings = [Listing.of(stream.commands) for stream in distinct]
        for listing, stream in zip(listings, distinct):
            find_reads(listing, stream.weights)
        repeated = share_encodings(listings)
    except SimulationError:
        return streams  # Commands that the simulator cannot follow are not safe to edit.
    weights = pooled([command for listing in listings for command in listing.commands])
    commands = [listing.to_bytes() for listing in listings]
    before = sum(stream.constant_bytes for stream in distinct)
    pays = len(weights) + sum(map(len, commands)) < (1 - _LEAST_SAVING) * before
    linked = {
        stream: replace(stream, commands=own, weights=weights) if pays else stream
        for stream, own in zip(distinct, commands)
    }
    again = dict(zip(distinct, repeated))
    return tuple(replace(linked[stream], repeated_bytes=again[stream]) for stream in streams)
