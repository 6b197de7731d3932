"""The few operations for which processors have instructions that LLVM does not find by itself."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any, TypeVar

import numpy as np

from tosa_ref.interpreter.native.language import (
    Operand,
    Pointer,
    Span,
    Value,
    Variable,
    by_register,
    clip,
    joined,
    where,
)
from tosa_ref.interpreter.native.machine import FEATURES, LANES
from tosa_ref.ir.dtypes import Array

_BITS = 32 * LANES
_Row = TypeVar("_Row")


def _best_dot() -> tuple[str, type[np.integer[Any]], int]:
    if ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES and LANES > 4:
        return f"llvm.x86.avx512.vpdpbusd.{_BITS}", np.uint8, 4
    # x86's older product of bytes saturates, so its product of 16-bit values is used.
    if LANES == 16:
        return "llvm.x86.avx512.pmaddw.d.512", np.int16, 2
    if LANES == 8:
        return "llvm.x86.avx2.pmadd.wd", np.int16, 2
    # Both factors are signed on Arm, so USDOT would do no more than SDOT.
    if "dotprod" in FEATURES:
        return "llvm.aarch64.neon.sdot.v4i32.v16i8", np.int8, 4
    return "", np.int8, 2


_DOT, _LEFT, GROUP = _best_dot()
"""`dot` adds a group of this many products to each lane."""
LEFT = np.dtype(_LEFT)
"""The type of `dot`'s left factor."""
RIGHT = np.dtype(np.int16 if LEFT.itemsize == 2 else np.int8)
"""The type in which `dot` takes its right factor, whose values are signed bytes."""
MOST_PRODUCTS = (2**31 - 1) // (128 * max(np.iinfo(LEFT).max, -np.iinfo(LEFT).min))
"""A sum of this many of `dot`'s products fits in its lane."""
_MULTIPLIES_MATRICES = {"dotprod", "i8mm"} <= FEATURES
RUN = 8 if _MULTIPLIES_MATRICES else GROUP
"""`Sums` takes this many elements of a row and of a column at a time."""


def dot(total: Value, left: Value, right: Value) -> Value:
    """Add to each 32-bit lane of a register the products of the factors' next `GROUP` elements."""
    code, right = total.code, right.to(RIGHT)
    if not _DOT:
        products = left.to(np.int16) * right
        if "neon" in FEATURES:
            return total + code.call("llvm.aarch64.neon.saddlp.v4i32.v8i16", np.int32, 4, products)
        pairs = products.view(np.int32)
        return total + (pairs << 16 >> 16) + (pairs >> 16)
    if GROUP == 2:
        return total + code.call(_DOT, np.int32, LANES, left, right)
    return code.call(_DOT, np.int32, LANES, total, left, right)


class _DotSums:
    """A block of a matrix product, with a register for each row and each vector of columns."""

    def __init__(self, starts: Sequence[Sequence[Value]]) -> None:
        self._totals = [[Variable(start) for start in row] for row in starts]

    def add_products(self, rows: Sequence[Pointer], vectors: Sequence[Pointer]) -> None:
        """Each row holds a run of elements, and each vector holds one for each of its columns."""
        rights = [vector[Span(0, RUN * LANES)].to(RIGHT) for vector in vectors]
        for row, totals in zip(rows, self._totals):
            repeated = row.moved(0, f"u{RUN * LEFT.itemsize}")[0].spread(LANES).view(LEFT)
            for total, right in zip(totals, rights):
                total.value = dot(total.value, repeated, right)

    def values(self) -> list[list[Value]]:
        return [[total.value for total in row] for row in self._totals]


class _SquareSums:
    """The same for Arm's SMMLA, whose register holds the sums of two rows by two columns."""

    def __init__(self, starts: Sequence[Sequence[Value]]) -> None:
        self._height = len(starts)
        self._squares = [
            [[Variable(square) for square in _halves_exchanged(*pair)] for pair in zip(*two_rows)]
            for two_rows in _in_pairs(starts)
        ]

    def add_products(self, rows: Sequence[Pointer], vectors: Sequence[Pointer]) -> None:
        lefts = [joined(pair) for pair in _in_pairs([row[Span(0, RUN)] for row in rows])]
        for (v, vector), half in product(enumerate(vectors), (0, 1)):
            right = vector[Span(half * 2 * RUN, 2 * RUN)]
            for left, squares in zip(lefts, self._squares):
                total = squares[v][half]
                total.value = left.code.call(
                    "llvm.aarch64.neon.smmla.v4i32.v16i8", np.int32, LANES, total.value, left, right
                )

    def values(self) -> list[list[Value]]:
        rows: list[list[Value]] = []
        for squares in self._squares:
            rows += map(list, zip(*(_halves_exchanged(a.value, b.value) for a, b in squares)))
        return rows[: self._height]


def _in_pairs(rows: Sequence[_Row]) -> list[tuple[_Row, _Row]]:
    """A row that is left over is paired with itself."""
    return list(zip(rows[::2], [*rows[1::2], rows[-1]]))


def _halves_exchanged(a: Value, b: Value) -> tuple[Value, Value]:
    """Two rows of four as two squares, or the reverse."""
    return a.pick([0, 1, 4, 5], b), a.pick([2, 3, 6, 7], b)


Sums = _SquareSums if _MULTIPLIES_MATRICES else _DotSums


def plane_count(dtype: np.dtype[Any], plane: np.dtype[Any]) -> int:
    return max(1, dtype.itemsize // plane.itemsize)


def plane_offset(dtype: np.dtype[Any], plane: np.dtype[Any]) -> int:
    """What `as_planes` adds to each value, so that every part of it fits the planes' type."""
    if plane.kind == "u":
        return 1 << 8 * dtype.itemsize - 1
    return -128 if plane_count(dtype, plane) == 2 else 0


def as_planes(x: Value, plane: np.dtype[Any]) -> list[Value]:
    """Signed values in a factor's type. If that is narrower, the low bytes and then the high."""
    shifted = x ^ abs(plane_offset(x.dtype, plane))
    return [(shifted >> 8 * i).to(plane) for i in range(plane_count(x.dtype, plane))]


class WideProduct:
    """`a * b + addend` in 64 bits, for int32 factors.

    x86 multiplies the even lanes of two registers, so the odd ones take a turn in their place.
    `next_b` saves moving those of `b`: each of its lanes holds what the next lane of `b` does.
    """

    def __init__(self, a: Value, b: Value, addend: Value, next_b: Value | None = None) -> None:
        if "sse2" not in FEATURES:
            self._parts = [(a.to(np.int64) * b + addend).unsigned()]
            return

        def lanes_from(first: int, v: Value) -> Value:
            order = [first + lane // 2 * 2 for lane in range(a.lanes)]
            return v.pick(order).view(np.int64) << 32 >> 32 if v.lanes else v

        rights = lanes_from(0, b), lanes_from(1, b) if next_b is None else lanes_from(0, next_b)
        self._parts = [
            (lanes_from(first, a) * right + lanes_from(first, addend)).unsigned()
            for first, right in enumerate(rights)
        ]

    def word(self, shift: Operand, index: int = 0) -> Value:
        """After a right shift by up to 32, the low word, or the high one if `index` is 1."""
        if len(self._parts) == 1:
            return (self._parts[0] >> shift >> 32 * index).to(np.int32)
        even, odd = self._parts
        even, odd = even >> shift >> 32 * index, odd >> shift if index else odd << 32 - shift
        lanes = 2 * even.lanes
        order = [lane + lane % 2 * lanes for lane in range(lanes)]
        return even.view(np.int32).pick(order, odd.view(np.int32))

    def has_any(self, bits: Value) -> Value:
        """Whether any lane has one of these bits, which is quicker to find than a word is."""
        return (~(reduce(operator.or_, self._parts) & bits).equals(0)).reduce("or")


def halved(twice: Value, zero_point: Value, low: int, high: int) -> Value:
    """Half of each int32 value, rounded up, plus a zero point, and clipped to a range.

    The result may have a narrower type that holds the range.
    """
    if (low, high, LANES, twice.lanes) != (-128, 127, 8, 32):
        return clip((twice + 1 >> 1) + zero_point, low, high)
    # What does not fit in 16 bits is clipped anyway, so the rest takes half as many registers.
    code, (a, b, c, d) = twice.code, twice.parts(LANES)
    offset = (2 * zero_point.to(np.int16) + 1).pick(range(16))
    words = (code.call("llvm.x86.avx2.packssdw", np.int16, 16, *ab) for ab in ((a, b), (c, d)))
    halves = (word.apply("sadd.sat", offset) >> 1 for word in words)
    # AVX2 narrows each half of a register apart. LLVM would restore the order after each step.
    mixed = code.call("llvm.x86.avx2.packsswb", np.int8, 32, *halves)
    return mixed.view(np.int32).pick([0, 4, 1, 5, 2, 6, 3, 7]).view(np.int8)


def _permuted(table: Pointer, index: Value, entries: int) -> Value:
    """Look up a register of indices with AVX-512.

    One instruction picks from two registers' worth of entries, and the higher bits choose a pair.
    """
    lanes = index.lanes
    name = f"llvm.x86.avx512.vpermi2var.{'qi' if index.bits == 8 else 'hi'}.512"
    found = [
        index.code.call(
            name, table.dtype, lanes, table[Span(at, lanes)], index, table[Span(at + lanes, lanes)]
        )
        for at in range(0, entries, 2 * lanes)
    ]
    bit = 2 * lanes
    while len(found) > 1:
        found = [where((index & bit).equals(0), *pair) for pair in zip(found[::2], found[1::2])]
        bit *= 2
    return found[0]


def prepared_table(table: Array) -> Array:
    """A table of 256 bytes as `look_up_bytes` takes it."""
    if "avx512vbmi" in FEATURES or "avx2" not in FEATURES:
        return table
    # In each half, a row of 16 holds what must be added to the row before it.
    return np.diff(table.reshape(2, 8, 16), axis=1, prepend=np.int8(0)).ravel()


def look_up_bytes(table: Pointer, index: Value) -> Value:
    """Entries of a `prepared_table`. Shuffles of registers are much faster than a gather."""
    code = index.code

    def with_avx2(index: Value) -> Value:
        # A shuffle gives zero for a negative index, so only the rows up to the wanted one count.
        halves = [code.constant(0, np.int8, 32)] * 2
        for at, half in product(range(0, 128, 16), (0, 1)):
            row, rest = table[Span(128 * half + at, 16)].pick([*range(16)] * 2), (index & 127) - at
            halves[half] += code.call("llvm.x86.avx2.pshuf.b", np.int8, 32, row, rest)
        return where(index < 0, halves[1], halves[0])

    def with_neon(index: Value) -> Value:
        found = code.constant(0, np.int8, 16)
        for at in range(0, 256, 64):
            # A lane whose index is outside these four registers keeps its value.
            rows = [table[Span(at + 16 * i, 16)] for i in range(4)]
            found = code.call("llvm.aarch64.neon.tbx4.v16i8", np.int8, 16, found, *rows, index - at)
        return found

    if "avx512vbmi" in FEATURES:
        return by_register(lambda part: _permuted(table, part, 256), index, 64)
    if "avx2" in FEATURES:
        return by_register(with_avx2, index, 32)
    if "neon" in FEATURES:
        return by_register(with_neon, index, 16)
    return table.gather(index.unsigned().to(np.int32))


def look_up_neighbours(table: Pointer, index: Value) -> Value:
    """In each 32-bit lane, an entry and the next from a table of 513 int16 values."""

    def with_avx512(index: Value) -> Value:
        both = (index | index + 1 << 16).view(np.int16)
        return where(both.equals(512), table[512], _permuted(table, both, 512)).view(np.int32)

    if "avx512bw" in FEATURES:
        return by_register(with_avx512, index, LANES)
    return table.moved(0, np.int32).gather(index * 2)
