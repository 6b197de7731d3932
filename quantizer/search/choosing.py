"""Picks the widenings that remove most error for their cost."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from quantizer.planning.widening import Widen, Widened
from quantizer.search.noise import Noise
from quantizer.tuning import TUNING


@dataclass(frozen=True)
class Candidates:
    """The error that each set of choices would remove from some graphs, and its cost."""

    cured_by: Mapping[Widened, Noise]
    """The empty set has the error that nothing removes."""
    costs: Mapping[Widen, float]
    total_cost: float
    """The cost of the graphs as they are."""

    def choose(self, sqnr: float, least_rate: Callable[[float, float], float]) -> Widened:
        """The best choices, one after another, for as long as they pay.

        `sqnr` is what the graphs measure now. For an SQNR and the cost of the choices so far,
        `least_rate` gives the decibels that one must gain for a cost equal to the graphs' own.
        """
        cured_by, chosen = self.cured_by, frozenset[Widen]()
        at_first = _total(cured_by.values()).observed
        while at_first and any(cured_by):
            best, gain, cost = self._best(cured_by)
            left = _total(cured_by.values())
            observed = max(left.observed, at_first * TUNING.least_share_left)
            before = observed + left.saturation
            after = max(before - gain, at_first * TUNING.least_share_left)
            decibels = 10 * math.log10(before / after)
            reached = sqnr + TUNING.gain_over_estimate * 10 * math.log10(at_first / observed)
            spent = 0 if decibels >= TUNING.decisive_db else self.cost_of(chosen) + cost
            if decibels * self.total_cost / cost <= least_rate(reached, spent):
                break
            chosen, cured_by = chosen | best, _after(cured_by, best)
        return chosen

    def largest(self) -> Widened:
        """The cure that removes most error."""
        cures = filter(None, self.cured_by)
        return max(cures, key=lambda cure: self.cured_by[cure].observed, default=frozenset())

    def cost_of(self, choices: Widened) -> float:
        return sum(self.costs.get(choice, 0.0) for choice in sorted(choices))

    def _best(self, cured_by: Mapping[Widened, Noise]) -> tuple[Widened, float, float]:
        """The cure with the most gain for its cost, counting the lesser cures that it includes."""
        by_first_choice: dict[Widen, list[Widened]] = defaultdict(list)
        for cure in filter(None, cured_by):
            by_first_choice[min(cure)].append(cure)

        def offer(cure: Widened) -> tuple[Widened, float, float]:
            included = (c for choice in sorted(cure) for c in by_first_choice[choice] if c <= cure)
            gain = _total(cured_by[c] for c in included)
            return cure, gain.observed + gain.saturation, max(self.cost_of(cure), 1.0)

        return max(map(offer, filter(None, cured_by)), key=lambda best: best[1] / best[2])


def _total(noises: Iterable[Noise]) -> Noise:
    return sum(noises, Noise())


def _after(cured_by: Mapping[Widened, Noise], chosen: Widened) -> dict[Widened, Noise]:
    left: dict[Widened, Noise] = defaultdict(Noise)
    for cure, noise in cured_by.items():
        if not cure or not cure <= chosen:
            left[cure - chosen] += noise
    return left
