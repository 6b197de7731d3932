"""Decoders for the two formats of compressed weights. Both store the lowest bit first.

Vela has a decoder for the standard format, but it ends the process on a damaged stream, which is
just what a faulty command stream may hand us.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

import numpy as np
from numba import njit

from tosa_ref.ir.dtypes import Array

_FAST_HEADER_BYTES = 32
_FAST_PALETTE_BIT = 112
_END_OF_STREAM = 7
_NO_ZERO_RUNS = 6
_UNCOMPRESSED = 7
_LONGEST_SLICE = 1 << 15
_CHUNK_SYMBOLS = 12
_DAMAGED = -1

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def decode_fast(stream: bytes, count: int) -> Array:
    """The U85's fast format has a header, and then plain bytes or indices into a palette."""
    header = int.from_bytes(stream[:_FAST_HEADER_BYTES], "little")
    body = np.frombuffer(stream[_FAST_HEADER_BYTES:], np.uint8)
    is_plain, has_small_palette = header & 1, header & 2
    if is_plain:
        adjustment = int.from_bytes(stream[13:14], signed=True)
        return body[:count].view(np.int8).astype(np.int16) - adjustment
    codes = np.array([header >> _FAST_PALETTE_BIT + 9 * entry & 511 for entry in range(16)])
    palette = np.where(codes & 1, -(codes >> 1), codes >> 1).astype(np.int16)
    bits = 2 if has_small_palette else 4
    indices = body[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    weights: Array = palette[indices.ravel()[:count]]
    return weights


def decode_standard(stream: bytes, count: int) -> Array:
    """Gives no weights if the stream is damaged, or holds more than `count`."""
    weights = np.zeros(count, np.int16)
    # The spare bytes let a slice's header or one chunk run past the end before that is checked.
    padded = np.frombuffer(stream + bytes(128), np.uint8)
    return weights[: max(_decode_slices(padded, 8 * len(stream), weights), 0)]


def _compiled(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    # numba refuses to cache when no folder can be written. Each process then compiles anew.
    with suppress(RuntimeError):
        return njit(cache=True)(function)
    return njit(cache=False)(function)


@_compiled
def _take(data: Array, at: int, bits: int) -> tuple[int, int]:
    """Up to 16 bits, and the position after them."""
    byte = at >> 3
    window = int(data[byte]) | int(data[byte + 1]) << 8 | int(data[byte + 2]) << 16
    return np.int64(window) >> (at & 7) & (1 << bits) - 1, at + bits  # type: ignore[return-value]


@_compiled
def _decode_slices(data: Array, end: int, weights: Array) -> int:
    """A stream is a series of slices. Each lists palette indices, and may put zeros between them.

    Returns the number of weights.
    """
    palette = np.zeros(32, np.int64)
    indices = np.zeros(_LONGEST_SLICE + _CHUNK_SYMBOLS, np.int64)
    runs = np.zeros(_LONGEST_SLICE + 1 + _CHUNK_SYMBOLS, np.int64)
    at = done = palette_size = palette_bits = direct_offset = 0
    while at + 3 <= end:
        run_bits, at = _take(data, at, 3)
        if run_bits == _END_OF_STREAM:
            at += -at % 8
            continue
        count, at = _take(data, at, 15)
        count += 1
        index_bits, at = _take(data, at, 3)
        truncated, at = _take(data, at, 1)
        new_palette, at = _take(data, at, 1)
        if new_palette:
            direct_offset, at = _take(data, at, 5)
            palette_size, at = _take(data, at, 5)
            palette_size += 1 if palette_size else 0
            palette_bits, at = _take(data, at, 3)
            palette_bits += 2
            for entry in range(palette_size):
                palette[entry], at = _take(data, at, palette_bits)

        plain = index_bits == _UNCOMPRESSED
        if plain:
            index_bits = 0 if palette_size else palette_bits
            while 1 << index_bits < palette_size:
                index_bits += 1
        # A slice with a new palette starts with one more run of zeros.
        run_count = 0 if run_bits == _NO_ZERO_RUNS else count + new_palette
        at = _decode_chunks(
            data, at, end, indices, count, index_bits, plain, truncated, runs, run_count, run_bits
        )
        if at == _DAMAGED:
            return _DAMAGED

        if run_count and new_palette:
            done += runs[0]
        for position in range(count):
            if done >= len(weights):
                return _DAMAGED
            index = indices[position]
            code = palette[index] if index < palette_size else index - palette_size + direct_offset
            weights[done] = -(code >> 1) if code & 1 else code >> 1
            done += 1 + (runs[position + new_palette] if run_count else 0)
    return done if done <= len(weights) else _DAMAGED


@_compiled
def _decode_chunks(
    data: Array,
    at: int,
    end: int,
    indices: Array,
    index_count: int,
    index_bits: int,
    plain: bool,
    truncated: int,
    runs: Array,
    run_count: int,
    run_bits: int,
) -> int:
    """Fills in a slice's indices and run lengths, and returns the position after them.

    Both are Golomb-Rice codes: a quotient in unary, and a remainder of fixed width. A chunk holds
    some quotients of each, and then the remainders that belong to the chunk before.
    """
    index_quotients = run_quotients = indices_done = runs_done = 0
    index_quotient = run_quotient = 0
    index_symbols = 8 if plain and index_bits > 5 else _CHUNK_SYMBOLS
    run_symbols = _CHUNK_SYMBOLS if run_bits < 3 else 8
    while indices_done < index_count or runs_done < run_count:
        if at > end:
            return _DAMAGED
        indices_due, runs_due = index_quotients, min(run_quotients, run_count)
        # Whichever list is too far ahead of the other waits.
        lead = index_quotients - run_quotients if run_count else 0
        has_indices = lead < 8 and index_quotients < index_count
        has_runs = lead >= 0 and run_quotients < run_count

        at_least_one = 0
        if has_indices and not plain:
            at_least_one, at = _take(data, at, _CHUNK_SYMBOLS)
        if has_runs:
            unary, at = _take(data, at, run_symbols)
            for symbol in range(run_symbols):
                runs[run_quotients] = run_quotient
                goes_on = unary >> symbol & 1
                run_quotient = (run_quotient + 1) * goes_on
                run_quotients += 1 - goes_on
        if has_indices:
            # Each symbol adds 0, 1 or 2 to a quotient, and only a 2 leaves it unfinished.
            at_least_two, _ = _take(data, at, _CHUNK_SYMBOLS)
            for symbol in range(index_symbols):
                one = at_least_one >> symbol & 1
                two = at_least_two & one
                at_least_two >>= one
                at += one
                index_quotient += one + two
                indices[index_quotients] = index_quotient
                goes_on = two & (1 - truncated)
                index_quotient *= goes_on
                index_quotients += 1 - goes_on
            index_quotients = min(index_quotients, index_count)

        for position in range(indices_done, indices_due):
            remainder, at = _take(data, at, index_bits)
            indices[position] = indices[position] << index_bits | remainder
        for position in range(runs_done, runs_due):
            remainder, at = _take(data, at, run_bits)
            runs[position] = runs[position] << run_bits | remainder
        indices_done, runs_done = indices_due, runs_due
    return at if at <= end else _DAMAGED
