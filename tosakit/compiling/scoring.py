"""What the quantizer's search needs to know of a model: its goal, scores and estimates."""

import math
from collections.abc import Callable
from functools import cached_property, partial

from quantizer import Recipe
from quantizer.calibration.room import has_thin_ranges
from quantizer.planning.widening import Widen, name_of
from quantizer.search.choosing import Candidates
from quantizer.search.estimating import estimate_candidates
from quantizer.search.rounds import Goal
from tosa_ref.ir.operators import PRODUCTS
from tosakit.compiling.debugging import for_each_shape, naming_failures
from tosakit.compiling.measuring import derived_decibels, measure, program_score
from tosakit.compiling.stages import SAMPLES_AT_A_TIME, Finished
from tosakit.runtime.accuracy import POOR_SQNR_DB


class Score:
    """How the programs of one recipe do. `finished` gives them, and may make them again."""

    def __init__(self, finished: Callable[[], Finished]) -> None:
        self._finished = finished
        source, shapes = finished().source, finished().shapes
        self.accuracies = [
            s.accuracy for s in for_each_shape("measure", partial(measure, source), shapes)
        ]
        self.held_back = [math.inf if a is None else a.decibels for a in self.accuracies]

    @cached_property
    def by_kind(self) -> list[dict[str, float]]:
        """For each shape, the decibels on each kind of derived call."""
        finished = self._finished()
        with naming_failures("measure"):
            return [derived_decibels(finished.source, shape) for shape in finished.shapes]

    @property
    def derived(self) -> list[float]:
        return [min(kinds.values(), default=math.inf) for kinds in self.by_kind]

    @cached_property
    def by_user(self) -> float:
        return program_score(self._finished())

    def candidates(self, position: int, turn: int | None) -> Candidates:
        """The search's estimate for one shape. Without a turn, it is on the worst derived calls."""
        finished = self._finished()
        kinds, shape = self.by_kind[position] if turn is None else {}, finished.shapes[position]
        kind = min(kinds, key=kinds.__getitem__, default=None)
        # A budget that is spent on the wrong layers is gone, so that estimate takes more samples.
        target = finished.source.target
        has_budget = target.backend.policy(target).widening_budget < math.inf
        most = SAMPLES_AT_A_TIME * (2 if has_budget else 1)
        samples = (region.some_samples(turn or 0, kind, most) for region in shape.calibrations)
        with naming_failures("search"):
            return estimate_candidates(
                zip(shape.quantized, samples), fixed_ports=finished.source.options.integer_io
            )


def goal_of(finished: Finished, shortfall: Callable[[Recipe], float]) -> Goal:
    min_sqnr, widths = finished.source.options.min_sqnr, finished.recipe.widths
    has_4_bits = any(choice.weight_bits == 4 for choice in widths.values())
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
