"""Takes bits from the weights where that costs least accuracy for the bytes that it saves."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from quantizer.planning.plan import Plan
from quantizer.planning.widening import Widen, name_of
from quantizer.precision import WEIGHT_BITS, Precision
from quantizer.quantizer import Quantized
from quantizer.search.choosing import Candidates
from tosa_ref import Array, Node

_LEVELS = np.arange(-128, 128)


class Narrowing(NamedTuple):
    """One step down in width, for the layers that read the same weights."""

    layers: frozenset[str]
    bits: int
    saved_bytes: float
    added_noise: float


def narrowings(regions: Iterable[Quantized], candidates: Candidates) -> list[Narrowing]:
    """Every step from 8 bits down, the cheapest first. Both arguments are for 8-bit weights."""
    sizes: dict[frozenset[str], Counter[int]] = defaultdict(Counter)
    for region in regions:
        readers: dict[Node, list[Node]] = defaultdict(list)
        for conv in region.weights:
            readers[conv.inputs[1]].append(conv)
        for convs in readers.values():
            if all(_may_narrow(region.plan, conv) for conv in convs):
                levels = region.weights[convs[0]][0].weight
                stored = _stored_bytes(levels, region.plan.policy.compresses_weights)
                sizes[frozenset(map(name_of, convs))].update(stored)
    noises = {layers: _noise_of(layers, candidates) for layers in sizes}
    # A few samples understate some layers' noise, and those layers would be narrowed first.
    # Adding the median to every layer's noise guards against that.
    usual = median_low(noises.values() or [0])
    steps = (step for own in sizes for step in _steps(own, sizes[own], noises[own] + usual))
    return sorted(steps, key=lambda step: (step.added_noise / step.saved_bytes, -step.bits))


def widths_to_save(steps: Sequence[Narrowing], wanted_bytes: float) -> dict[str, int]:
    """The widths that save this much with least noise, or the narrowest if none do."""
    taken: list[Narrowing] = []
    spare = -wanted_bytes
    for step in steps:
        if spare >= 0:
            break
        taken.append(step)
        spare += step.saved_bytes
    # The last step may be a large one, which makes some of those before it needless.
    widths: dict[str, int] = {}
    for step in reversed(taken):
        if step.saved_bytes <= spare and step.layers.isdisjoint(widths):
            spare -= step.saved_bytes
        else:
            widths = dict.fromkeys(sorted(step.layers), step.bits) | widths
    return widths


def saved_by(steps: Iterable[Narrowing], widths: Mapping[str, int]) -> float:
    return sum(s.saved_bytes for s in steps if widths.get(min(s.layers), 8) <= s.bits)


def _may_narrow(plan: Plan, conv: Node) -> bool:
    # A layer that reads an embedding's table stores no weights of its own.
    return bool(name_of(conv)) and conv not in plan.tied_tables and plan.can_narrow_weights(conv)


def _noise_of(layers: frozenset[str], candidates: Candidates) -> float:
    cures = (frozenset({Widen("weights", name)}) for name in sorted(layers))
    return sum(candidates.cured_by[c].observed for c in cures if c in candidates.cured_by)


def _steps(layers: frozenset[str], sizes: Mapping[int, int], noise: float) -> Iterator[Narrowing]:
    """A width that saves little is skipped, so that each step is dearer than the one before."""
    bits = max(sizes)
    while growths := {
        after: _coarseness(after) ** 2 - _coarseness(bits) ** 2
        for after in sizes
        if after < bits and sizes[after] < sizes[bits]
    }:
        saved = {after: sizes[bits] - sizes[after] for after in growths}
        bits = min((growths[after] / saved[after], after) for after in growths)[1]
        yield Narrowing(layers, bits, saved[bits], noise * growths[bits])


def _coarseness(bits: int) -> float:
    """The size of a step between two levels, in steps of an 8-bit weight."""
    return Precision().max_weight / Precision(weight_bits=bits).max_weight


def _stored_bytes(levels: Array, compressed: bool) -> dict[int, int]:
    """What 8-bit weights would take at each width. Compressed, that is about their entropy."""
    if not compressed:
        return {8: levels.size, 4: math.ceil(levels.size / 2)}
    counts = np.bincount(levels.reshape(-1).view(np.uint8) ^ 128, minlength=len(_LEVELS))
    sizes = {}
    for bits in WEIGHT_BITS:
        coarse = np.rint(_LEVELS / _coarseness(bits)).astype(int)
        used = np.bincount(coarse - coarse[0], counts)
        used = used[used > 0]
        sizes[bits] = math.ceil((used * np.log2(levels.size / used)).sum() / 8)
    return sizes
