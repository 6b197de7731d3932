"""What the quantizer's search needs to know of a model: its goal, scores and estimates."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from quantizer import Recipe
from quantizer.calibration.room import has_thin_ranges
from quantizer.planning.widening import Widen, name_of
from quantizer.search.choosing import Candidates
from quantizer.search.estimating import estimate_candidates
from quantizer.search.rounds import Goal
from tosa_ref.ir.operators import PRODUCTS
from tosakit.compiling.debugging import naming_failures
from tosakit.compiling.judging import judged
from tosakit.compiling.measuring import Measurer, program_score, with_accuracies
from tosakit.compiling.stages import SAMPLES_AT_A_TIME, Finished, Source
from tosakit.runtime.accuracy import POOR_SQNR_DB, Accuracy


class Score:
    """How the programs of one recipe do. `measurer` gives them, and may make them again."""

    def __init__(self, measurer: Callable[[], Measurer]) -> None:
        self._measurer = measurer
        self._measured = measurer().held_back()
        # A number from the user is for the figure that is stated, which takes longer to find.
        has_number = measurer().finished.source.options.min_sqnr not in ("auto", None)
        accuracies = self._stated if has_number else self._measured
        self.held_back = [math.inf if a is None else a.decibels for a in accuracies]

    @cached_property
    def _stated(self) -> list[Accuracy | None]:
        with naming_failures("measure"):
            return self._measurer().for_new_data(self._measured)

    @cached_property
    def by_kind(self) -> list[dict[str, float]]:
        """For each shape, the decibels on each kind of derived call."""
        measurer = self._measurer()
        with naming_failures("measure"):
            return [measurer.derived(shape) for shape in measurer.finished.shapes]

    @property
    def derived(self) -> list[float]:
        return [min(kinds.values(), default=math.inf) for kinds in self.by_kind]

    @cached_property
    def by_user(self) -> float:
        return program_score(self._measurer().finished)

    def attached(self) -> Finished:
        """The finished model, with all that was measured of it."""
        accuracies = [a and replace(a, derived=own) for a, own in zip(self._stated, self.by_kind)]
        finished = with_accuracies(self._measurer().finished, accuracies)
        return replace(finished, score=self.by_user if finished.source.validation else None)

    def candidates(self, position: int, turn: int | None) -> Candidates:
        """The search's estimate for one shape. Without a turn, it is on the worst derived calls."""
        kinds = self.by_kind[position] if turn is None else {}
        kind = min(kinds, key=kinds.__getitem__, default=None)
        # An estimate is the search's peak of memory.
        self._measurer().unload()
        return candidates_of(self._measurer().finished, position, turn or 0, kind)


def candidates_of(
    finished: Finished, position: int, turn: int = 0, kind: str | None = None
) -> Candidates:
    shape, target = finished.shapes[position], finished.source.target
    # More samples choose better. Under a budget, that is worth the time even for a slow model.
    has_budget = target.backend.policy(target).widening_budget < math.inf
    most = SAMPLES_AT_A_TIME * (2 if has_budget or shape.is_quick else 1)
    samples = (region.some_samples(turn, kind, most) for region in shape.calibrations)
    with naming_failures("search"):
        return estimate_candidates(
            zip(shape.quantized, samples), fixed_ports=finished.source.options.integer_io
        )


def rank(scored: Finished) -> tuple[float, float]:
    """Higher is better. The user's own score comes first, until it is met."""
    validation = scored.source.validation
    missed = validation.shortfall(scored.score) if validation and scored.score is not None else 0
    accuracies = (shape.accuracy for shape in scored.shapes if shape.accuracy)
    decibels = (judged(each, scored.source.options.min_sqnr).decibels for each in accuracies)
    return -max(missed, 0), min(decibels, default=math.inf)


def falls_short(scored: Finished) -> bool:
    min_sqnr = scored.source.options.min_sqnr
    return rank(scored) < (0, POOR_SQNR_DB if min_sqnr in ("auto", None) else min_sqnr)


def is_required(source: Source) -> bool:
    """Whether the user has asked for some accuracy, which is then worth any number of cycles."""
    has_max_drop = source.validation is not None and source.validation.max_drop is not None
    return has_max_drop or source.options.min_sqnr not in ("auto", None)


def goal_of(finished: Finished, shortfall: Callable[[Recipe], float]) -> Goal:
    min_sqnr, widths = finished.source.options.min_sqnr, finished.recipe.widths
    target = finished.source.target
    has_4_bits = any(choice.fits_int4 for choice in widths.values())
    has_4_bits = has_4_bits and target.backend.policy(target).cheap_32_bit_sums
    products = frozenset(
        Widen("activations", name_of(node))
        for region in (finished.shapes[0].quantized if has_4_bits else ())
        for node in region.source.nodes
        if node.op in PRODUCTS and region.plan.can_widen(node)
    )
    if isinstance(min_sqnr, str):
        is_thin = any(has_thin_ranges(region.source) for region in finished.shapes[0].quantized)
        return Goal(POOR_SQNR_DB, False, shortfall, products, is_thin)
    return Goal(min_sqnr, True, shortfall, products)
