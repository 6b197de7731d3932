"""Picks the widenings that remove most error for their cost."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations
from typing import Self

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
    conversions: Mapping[Widened, float] = field(default_factory=dict)
    """For two neighbours, what is paid if only one of them is chosen."""

    def choose(
        self,
        sqnr: float,
        least_rate: Callable[[float, float], float],
        in_bulk: bool = False,
        least_share_left: float = TUNING.least_share_left,
    ) -> Widened:
        """The best choices, one after another, for as long as they pay.

        `sqnr` is what the graphs measure now. For an SQNR and the cost of the choices so far,
        `least_rate` gives the decibels that one must gain for a cost equal to the graphs' own.

        Of several like errors, the first to go gains least. With `in_bulk`, a choice that does not
        pay is therefore still made if those after it make up for that.
        """
        cured_by, chosen, tried = self.cured_by, frozenset[Widen](), frozenset[Widen]()
        at_first, balance = _total(cured_by.values()).observed, 0.0
        while at_first and any(cured_by):
            best, gain, cost = self._best(cured_by, tried)
            left = _total(cured_by.values())
            observed = max(left.observed, at_first * least_share_left)
            before = observed + left.saturation
            after = max(before - gain, at_first * least_share_left)
            decibels = 10 * math.log10(before / after)
            reached = sqnr + TUNING.gain_over_estimate * 10 * math.log10(at_first / observed)
            spent = -math.inf if decibels >= TUNING.decisive_db else self.cost_of(tried) + cost
            balance += decibels - least_rate(reached, spent) * cost / self.total_cost
            tried, cured_by = tried | best, _after(cured_by, best)
            if balance > 0:
                chosen, balance = tried, 0
            elif not in_bulk or balance < -TUNING.decisive_db:
                break
        return chosen

    @property
    def sqnr(self) -> float:
        """What the estimate itself comes to, in decibels."""
        observed = _total(self.cured_by.values()).observed
        return -10 * math.log10(observed) if observed else math.inf

    def without(self, banned: Widened) -> Self:
        cured_by: dict[Widened, Noise] = defaultdict(Noise)
        for cure, noise in self.cured_by.items():
            cured_by[frozenset() if cure & banned else cure] += noise
        return replace(self, cured_by=dict(cured_by))

    def largest(self) -> Widened:
        """The cure that removes most error."""
        cures = filter(None, self.cured_by)
        return max(cures, key=lambda cure: self.cured_by[cure].observed, default=frozenset())

    def cost_of(self, choices: Widened, earlier: Widened = frozenset()) -> float:
        """What some choices add to the cost, once the `earlier` ones are made."""
        cost = 0.0
        for choice in sorted(choices):
            cost += self.costs.get(choice, 0.0)
            for other, conversion in self._neighbours.get(choice, ()):
                if other not in choices:
                    cost += -conversion if other in earlier else conversion
        return cost

    @cached_property
    def _neighbours(self) -> dict[Widen, list[tuple[Widen, float]]]:
        found: dict[Widen, list[tuple[Widen, float]]] = defaultdict(list)
        for pair, cost in self.conversions.items():
            for choice, other in permutations(pair, 2):
                found[choice].append((other, cost))
        return found

    def _best(
        self, cured_by: Mapping[Widened, Noise], chosen: Widened
    ) -> tuple[Widened, float, float]:
        """The cure with the most gain for its cost, counting the lesser cures that it includes."""
        by_first_choice: dict[Widen, list[Widened]] = defaultdict(list)
        for cure in filter(None, cured_by):
            by_first_choice[min(cure)].append(cure)

        def offer(cure: Widened) -> tuple[Widened, float, float]:
            included = (c for choice in sorted(cure) for c in by_first_choice[choice] if c <= cure)
            gain = _total(cured_by[c] for c in included)
            return cure, gain.observed + gain.saturation, max(self.cost_of(cure, chosen), 1.0)

        return max(map(offer, filter(None, cured_by)), key=lambda best: best[1] / best[2])


def _total(noises: Iterable[Noise]) -> Noise:
    return sum(noises, Noise())


def _after(cured_by: Mapping[Widened, Noise], chosen: Widened) -> dict[Widened, Noise]:
    left: dict[Widened, Noise] = defaultdict(Noise)
    for cure, noise in cured_by.items():
        if not cure or not cure <= chosen:
            left[cure - chosen] += noise
    return left
