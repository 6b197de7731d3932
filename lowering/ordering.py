"""Puts rows in order. TOSA has no sort, so there are three forms, each for the sizes that it suits.

They work on `Keys`: matrices of one shape, of which the first decides, and the second breaks its
ties if there is one. Within a row the last matrix holds no value twice.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from lowering.composites import Composite, expands
from lowering.value import Value, concat, constant, maximum, minimum, select
from tosa_ref import DType, Op

Keys: TypeAlias = tuple[Value, ...]
LONGEST_ROW = 1 << 16
# Up to this many, the greatest are picked one at a time.
_MOST_PICKED = 8
# In rows this short, comparing every pair is no more work than a sorting network. It takes
# more memory, though, so the pairs of all the rows together are limited too.
_LONGEST_ROW_BY_PAIRS, _MOST_PAIRS = 128, 1 << 20


@expands(Composite.ORDER)
def order(x: Value, count: int, descending: bool) -> Value:
    """The positions of each row's first `count` elements in a stable sort. NaN is greatest."""
    x, length = x.wide(), x.shape[1]
    earliness = constant(np.arange(length)[None, ::-1], x.dtype)
    if x.dtype.is_int:
        keys = (x if descending else -1 - x, earliness.expand(*x.shape))
        return (length - 1 - greatest(keys, count, lowest=-1)).clamp(0, length - 1)
    # NaN becomes an infinity, and is moved past the true infinities by the key that breaks ties.
    is_number, sign = x.eq(x), 1 if descending else -1
    keys = (
        select(is_number, x if descending else -x, sign * math.inf),
        select(is_number, earliness, earliness + sign * length),
    )
    chosen = greatest(keys, count, lowest=-length - 1)
    from_nan = chosen >= length if descending else chosen < 0
    return (length - 1 - select(from_nan, chosen - sign * length, chosen)).cast(DType.INT32)


def greatest(keys: Keys, count: int, lowest: int) -> Value:
    """The last key of each row's greatest elements, greatest first. `lowest` is below them all."""
    if count <= _MOST_PICKED:
        return _one_at_a_time(keys, count, lowest)
    length = keys[0].shape[1]
    if length <= _LONGEST_ROW_BY_PAIRS and keys[0].size * length <= _MOST_PAIRS:
        return _by_pairs(keys, count)
    return _by_network(keys, count, lowest)


def _each(keys: Keys, function: Callable[[Value], Value]) -> Keys:
    return tuple(map(function, keys))


def _exceeds(a: Keys, b: Keys) -> Value:
    return a[0] > b[0] if len(a) == 1 else select(a[0].eq(b[0]), a[1] > b[1], a[0] > b[0])


def _below_all(keys: Keys, lowest: int) -> Keys:
    """For each row, the keys of an element that comes after all the others."""
    last = constant([[lowest]], keys[-1].dtype)
    return (*(key.reduce(Op.REDUCE_MIN, [1]) for key in keys[:-1]), last)


def _one_at_a_time(keys: Keys, count: int, lowest: int) -> Value:
    removed, picked = _below_all(keys, lowest), []
    for _ in range(count):
        best = keys[0].reduce(Op.REDUCE_MAX, [1])
        if len(keys) == 2:
            best = select(keys[0].eq(best), keys[1], lowest).reduce(Op.REDUCE_MAX, [1])
        picked.append(best)
        stays = keys[0] < best if len(keys) == 1 else ~keys[1].eq(best)
        keys = tuple(select(stays, key, filler) for filler, key in zip(removed, keys))
    return concat(picked, 1)


def _by_pairs(keys: Keys, count: int) -> Value:
    """An element's place is the number of elements that exceed it."""
    others, own = (_each(keys, lambda key, at=axis: key.unsqueeze(at)) for axis in (1, 2))  # type: ignore[misc]
    dtype, (rows, length) = keys[-1].dtype, keys[-1].shape
    places = _exceeds(others, own).cast(dtype).sum(2).reshape(rows, 1, length)
    is_there = places.eq(constant(np.arange(count)[:, None], dtype))
    return select(is_there, others[-1], 0).reduce(Op.REDUCE_SUM, [2]).without([2])


def _by_network(keys: Keys, count: int, lowest: int) -> Value:
    """A bitonic sort of runs that are just long enough, which are then merged in pairs.

    Each merge keeps only the greater half. The keys have the shape [places in a run, runs, rows]
    here, so that every step works on large blocks of neighbouring elements.
    """
    rows, length = keys[0].shape
    run, padded = (1 << (n - 1).bit_length() for n in (count, length))
    if padded > length:
        fillers = _each(_below_all(keys, lowest), lambda key: key.expand(rows, padded - length))
        keys = tuple(concat(pair, 1) for pair in zip(keys, fillers))
    keys = _each(keys, lambda key: key.permute(1, 0).reshape(1, -1))
    while keys[0].shape[1] > rows:
        keys = _merged(keys, keep_both_halves=keys[0].shape[0] < run)
    return keys[-1].narrow(0, 0, count).permute(1, 0)


def _merged(keys: Keys, keep_both_halves: bool) -> Keys:
    """Each column is a sorted run. Merges those of the left half with those of the right."""
    run, columns = keys[0].shape[0], keys[0].shape[1] // 2
    left, right = _halves(keys)
    upper, lower = _exchanged(left, _each(right, lambda key: _reversed(key) if run > 1 else key))
    keys = tuple(concat(pair, 0) for pair in zip(upper, lower)) if keep_both_halves else upper
    for step in reversed(range(run.bit_length() - 1)):
        block = columns << step
        pairs = _halves(tuple(key.reshape(-1, 2 * block) for key in keys))
        keys = tuple(concat(pair, 1) for pair in zip(*_exchanged(*pairs)))
    return _each(keys, lambda key: key.reshape(-1, columns))


def _reversed(key: Value) -> Value:
    return key.apply(Op.REVERSE, axis=0)


def _halves(keys: Keys) -> tuple[Keys, Keys]:
    half = keys[0].shape[1] // 2
    left = _each(keys, lambda key: key.narrow(1, 0, half))
    return left, _each(keys, lambda key: key.narrow(1, half, half))


def _exchanged(a: Keys, b: Keys) -> tuple[Keys, Keys]:
    """The greater of each pair of elements, and the lesser."""
    upper, lower = (maximum(a[0], b[0]),), (minimum(a[0], b[0]),)
    if len(a) == 1:
        return upper, lower
    in_order = _exceeds(a, b)
    return (*upper, select(in_order, a[1], b[1])), (*lower, select(in_order, b[1], a[1]))
