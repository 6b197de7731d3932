"""Fits a recipe to a board's memory, by giving up widenings and narrowing weights.

Only a real build tells what a recipe takes, so each round builds once, and the next one corrects
the estimates by what that measured.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Generic, NamedTuple, Protocol, TypeVar

from quantizer.planning.widening import Widened
from quantizer.recipe import Recipe
from quantizer.search.choosing import Candidates
from quantizer.search.narrowing import Narrowing, saved_by, widths_to_save
from quantizer.tuning import TUNING


class Crowding(NamedTuple):
    """A moment of a run at which more SRAM is in use than the board has."""

    excess_bytes: int
    freed_bytes: Mapping[Widened, int]
    """What giving up each set of widenings would free at that moment."""


class Usage(Protocol):
    """The memory that a recipe's program takes, against its budget."""

    @property
    def fits(self) -> bool: ...

    @property
    def excess_constant_bytes(self) -> float:
        """By how much its constants must shrink. Below zero, they have that much room."""

    @property
    def crowded(self) -> Sequence[Crowding]:
        """The moments at which the SRAM is over its budget, the worst first."""


SomeUsage = TypeVar("SomeUsage", bound=Usage)


@dataclass(frozen=True)
class Fitter(Generic[SomeUsage]):
    measure: Callable[[Recipe], SomeUsage]
    candidates: Candidates
    """The estimate for the recipe that has no widenings and 8-bit weights."""
    narrowings: Sequence[Narrowing]
    most_bits: Mapping[str, int]
    """The widths that weights were trained for. They may lose more bits, but get none back."""

    def fit(self, recipe: Recipe, usage: SomeUsage) -> SomeUsage:
        """Return the usage of the first recipe found that fits, or else of the last one tried."""
        first = recipe, usage
        for turn in range(TUNING.max_builds):
            if usage.fits:
                break
            # Once the worst moment has room, a new schedule often mends the others by itself.
            crowded = usage.crowded if turn else usage.crowded[:1]
            widened = recipe.widened - self._to_give_up(recipe.widened, crowded)
            smaller = replace(recipe, widened=self._still_useful(recipe.widened, widened))
            if (excess := usage.excess_constant_bytes) > 0:
                # Each round aims further past the budget, and the last at the narrowest weights.
                wanted = excess / self._real_over_estimated(first, (recipe, usage)) * (1 + turn / 2)
                smaller = self._narrowed(smaller, wanted if turn < TUNING.max_builds - 1 else inf)
            if (smaller.widened, smaller.weight_bits) == (recipe.widened, recipe.weight_bits):
                break
            recipe, usage = smaller, self.measure(smaller)
        if not usage.fits or recipe.weight_bits == first[0].weight_bits:
            return usage
        correction = self._real_over_estimated(first, (recipe, usage))
        return self._with_spare_room_used(recipe, usage, correction)

    def _with_spare_room_used(
        self, recipe: Recipe, usage: SomeUsage, correction: float
    ) -> SomeUsage:
        """Give some bits back. If that takes too much, half as many are tried."""
        spare = -usage.excess_constant_bytes / correction
        if spare > saved_by(self.narrowings, recipe.weight_bits) * TUNING.spare_share_to_use:
            share = 1 - TUNING.spare_share_to_keep
            for wider in (self._narrowed(recipe, -spare * part) for part in (share, share / 2)):
                if wider.weight_bits != recipe.weight_bits and (own := self.measure(wider)).fits:
                    return own
        return usage

    def _real_over_estimated(
        self, first: tuple[Recipe, SomeUsage], latest: tuple[Recipe, SomeUsage]
    ) -> float:
        """The bytes that were really saved between two builds, for each byte of the estimate."""
        (before, larger), (after, smaller) = first, latest
        estimate = saved_by(self.narrowings, after.weight_bits)
        estimate -= saved_by(self.narrowings, before.weight_bits)
        real = larger.excess_constant_bytes - smaller.excess_constant_bytes
        return real / estimate if estimate > 0 and real > 0 else 1

    def _narrowed(self, recipe: Recipe, more_bytes: float) -> Recipe:
        wanted = saved_by(self.narrowings, recipe.weight_bits) + more_bytes
        widths = widths_to_save(self.narrowings, wanted)
        widths |= {name: min(bits, widths.get(name, 8)) for name, bits in self.most_bits.items()}
        # 16-bit weights are stored twice over, so they go before any weight loses a bit.
        widened = frozenset(choice for choice in recipe.widened if choice.part != "weights")
        return replace(recipe, weight_bits=widths, widened=widened)

    def _to_give_up(self, widened: Widened, crowded: Sequence[Crowding]) -> Widened:
        """The widenings that make room at each moment, with least error for each byte freed."""
        given_up: Widened = frozenset()
        for excess, freed in crowded:
            while _freed_by(given_up, freed) < excess:
                kept, before = widened - given_up, _freed_by(given_up, freed)
                offers = [
                    (self._loss(kept, group) / more, sorted(group))
                    for group in freed
                    if (more := _freed_by(given_up | group, freed) - before)
                ]
                if not offers:
                    break
                given_up |= frozenset(min(offers)[1])
        return given_up

    def _cures(self, widened: Widened) -> Iterator[Widened]:
        return (cure for cure in self.candidates.cured_by if cure and cure <= widened)

    def _loss(self, widened: Widened, given_up: Widened) -> float:
        lost = (self.candidates.cured_by[c] for c in self._cures(widened) if c & given_up)
        return sum(noise.observed + noise.saturation for noise in lost)

    def _still_useful(self, before: Widened, after: Widened) -> Widened:
        """Leave out the widenings that helped only together with one that was given up."""
        helped, help_now = (frozenset().union(*self._cures(own)) for own in (before, after))
        return after - (helped - help_now)


def _freed_by(given_up: Widened, freed: Mapping[Widened, int]) -> int:
    return sum(size for group, size in freed.items() if group <= given_up)
