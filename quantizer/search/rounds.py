"""The search: estimate, widen and score again, for as long as that helps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeAlias, TypeVar

from quantizer.planning.widening import Widened
from quantizer.policy import Policy
from quantizer.recipe import Recipe
from quantizer.search.choosing import Candidates
from quantizer.tuning import TUNING


class Score(Protocol):
    """How close the program of one recipe is to its float model."""

    @property
    def sqnrs(self) -> Sequence[float]:
        """In decibels: the example's, and then each variant's."""

    @property
    def calls(self) -> int:
        """How many calls that was measured on."""


SomeScore = TypeVar("SomeScore", bound=Score)
Estimate: TypeAlias = Callable[[Recipe, Sequence[int], int], Candidates]
"""Takes a recipe, the positions of some shapes, and a round's number, which picks the samples."""


@dataclass(frozen=True)
class Trial(Generic[SomeScore]):
    recipe: Recipe
    score: SomeScore

    @property
    def sqnr(self) -> float:
        """That of the worst shape."""
        return min(self.score.sqnrs)


@dataclass(frozen=True)
class Goal:
    sqnr: float
    is_required: bool
    """Whether the user asked for it. If not, it is pursued only as far as that pays."""
    token_shapes: Sequence[int] = ()
    """If the model generates tokens, the shapes that have calibration data of their own."""
    product_inputs: Widened = frozenset()
    """The choices that would give every product a 16-bit input."""


def search(
    recipe: Recipe,
    score: Callable[[Recipe, int], SomeScore],
    estimate: Estimate,
    goal: Goal,
    policy: Policy,
) -> Trial[SomeScore]:
    """Return the recipe that scored best. `score` also takes the least number of calls to use."""
    return _Search(score, estimate, goal, policy).starting_from(recipe)


@dataclass(frozen=True)
class _Search(Generic[SomeScore]):
    score: Callable[[Recipe, int], SomeScore]
    estimate: Estimate
    goal: Goal
    policy: Policy
    least_calls: int = 0

    def starting_from(self, recipe: Recipe) -> Trial[SomeScore]:
        goal, search, thorough = self.goal, self, replace(self, least_calls=TUNING.calls_in_doubt)
        trial = search._tried(recipe)
        if not goal.is_required and goal.token_shapes and trial.sqnr < TUNING.token_db:
            if any(choice.weight_bits == 4 for choice in recipe.widths.values()):
                # Wide inputs free the channels' scales to suit the weights. No estimate foresees
                # the gain, and the weights' own noise hides it from the SQNR, but perplexity shows
                # it. Such a model is near the limit for refusing it, so it is scored on more calls.
                search = thorough
                trial = search._tried(recipe.widening(goal.product_inputs))
            else:
                trial = search._widened_for_tokens(trial)
        has_16_bits = self.policy.default_bits == 16
        for _ in range(TUNING.rounds_with_16_bits if has_16_bits and not goal.is_required else 0):
            # One round at a time, so that no extra round follows once the aim is reached.
            if trial.sqnr < TUNING.aim_with_16_bits_db:
                trial = search._best_of_rounds(
                    trial, TUNING.aim_with_16_bits_db - TUNING.margin_db, 1
                )
        # The search keeps what scores best on a few calls, so those calls overstate its result.
        is_near_goal = abs(trial.sqnr - goal.sqnr) < TUNING.doubt_db
        is_in_doubt = is_near_goal or (has_16_bits and trial.recipe.widened)
        if is_in_doubt and trial.score.calls < TUNING.calls_in_doubt:
            search = thorough
            trial = search._tried(trial.recipe)
        if trial.sqnr < goal.sqnr + (0 if goal.is_required else TUNING.margin_db):
            trial = search._best_of_rounds(trial, goal.sqnr, TUNING.max_rounds)
        return trial

    def _tried(self, recipe: Recipe) -> Trial[SomeScore]:
        return Trial(recipe, self.score(recipe, self.least_calls))

    def _best_of_rounds(
        self, trial: Trial[SomeScore], goal: float, rounds: int
    ) -> Trial[SomeScore]:
        best, aim, budget = trial, goal + TUNING.margin_db, 0.0

        def least_rate(sqnr: float, cost: float) -> float:
            if sqnr < aim and self.goal.is_required:
                return 0
            if sqnr < TUNING.usable_db:
                return TUNING.rate_until_usable
            is_optional = sqnr >= aim or cost > budget
            return self.policy.cheap_widening_rate if is_optional else TUNING.rate_that_pays

        for number in range(rounds):
            # One more round at the aim guards against saturation, which the score cannot show.
            is_last = trial.sqnr >= aim
            candidates = self.estimate(trial.recipe, [trial.score.sqnrs.index(trial.sqnr)], number)
            if number == 0:
                budget = candidates.total_cost * self.policy.widening_budget
            if not (chosen := candidates.choose(trial.sqnr, least_rate)):
                break
            budget -= candidates.cost_of(chosen)
            trial = self._tried(trial.recipe.widening(chosen))
            is_near_best = trial.sqnr >= max(goal, best.sqnr - (TUNING.chance_db if is_last else 0))
            if trial.sqnr > best.sqnr + TUNING.least_gain_db or is_near_best:
                best = trial
            if is_last:
                break
        return best

    def _widened_for_tokens(self, before: Trial[SomeScore]) -> Trial[SomeScore]:
        """An extra round, since a single wrong token changes all the text after it."""
        candidates = self.estimate(before.recipe, self.goal.token_shapes, 0)
        if not (chosen := candidates.choose(before.sqnr, lambda *_: TUNING.rate_for_tokens)):
            return before
        trial = self._tried(before.recipe.widening(chosen))
        return trial if trial.sqnr > before.sqnr else before
