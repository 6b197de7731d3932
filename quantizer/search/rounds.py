"""The search: estimate, widen and score again, for as long as that helps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from quantizer.planning.widening import Widened
from quantizer.policy import Policy
from quantizer.recipe import Recipe
from quantizer.search.choosing import Candidates
from quantizer.tuning import TUNING


class Score(Protocol):
    """How close the program of one recipe is to its float model, in decibels, for each shape."""

    @property
    def held_back(self) -> Sequence[float]:
        """On calibration calls that nothing was fitted to."""

    @property
    def derived(self) -> Sequence[float]:
        """On the worst kind of derived call, such as louder ones."""


SomeScore = TypeVar("SomeScore", bound=Score)


class Estimate(Protocol):
    def __call__(self, recipe: Recipe, shape: int, turn: int | None) -> Candidates:
        """Each turn uses other calibration calls. None uses derived calls in their place."""


@dataclass(frozen=True)
class Trial(Generic[SomeScore]):
    recipe: Recipe
    score: SomeScore

    @property
    def sqnr(self) -> float:
        """That of the worst shape."""
        return min(self.score.held_back)

    @property
    def worst_shape(self) -> int:
        return self.score.held_back.index(self.sqnr)

    @property
    def derived_sqnr(self) -> float:
        return min(self.score.derived)


@dataclass(frozen=True)
class Goal:
    sqnr: float | None
    """None widens nothing for the sake of the SQNR."""
    is_required: bool = False
    """Whether the user asked for it. If not, it is pursued only as far as that pays."""
    shortfall: Callable[[Recipe], float] = lambda _: 0
    """By how much a recipe misses the user's own score. It is met at zero or below."""
    beside_4_bits: Widened = frozenset()
    """The choices that would give every product a 16-bit input, if some have 4-bit weights."""
    has_thin_ranges: bool = False
    """Whether some hidden layer's range rests on only one value of each channel a call."""


def search(
    recipe: Recipe,
    score: Callable[[Recipe], SomeScore],
    estimate: Estimate,
    goal: Goal,
    policy: Policy,
) -> Trial[SomeScore]:
    """Return the recipe that scored best."""
    steps = _Search(score, estimate, goal, policy)
    trial = steps.tried(recipe)
    if goal.sqnr is not None:
        trial = steps.fit_for_other_data(steps.accurate(trial, goal.sqnr))
    return steps.validated(trial, goal.shortfall)


def _cautious(measured: float, estimated: float) -> float:
    """The decibels to go by. A few held-back calls may all be easy, so the estimate counts too.

    A score far below the estimate comes from a few wrong decisions, and is doubly uncertain.
    """
    if estimated > measured + TUNING.decisive_db:
        estimated = measured - TUNING.margin_db
    return min(measured, max(estimated, TUNING.usable_db))


@dataclass(frozen=True)
class _Search(Generic[SomeScore]):
    score: Callable[[Recipe], SomeScore]
    estimate: Estimate
    goal: Goal
    policy: Policy

    def tried(self, recipe: Recipe) -> Trial[SomeScore]:
        return Trial(recipe, self.score(recipe))

    def accurate(self, trial: Trial[SomeScore], goal: float) -> Trial[SomeScore]:
        """Widen until the held-back calls reach the goal, or nothing more pays."""
        is_required = self.goal.is_required
        if not is_required and self.policy.default_bits == 16:
            goal = TUNING.goal_with_16_bits_db
        aim = goal + TUNING.margin_db
        if trial.sqnr >= (goal if is_required else aim):
            if self.goal.has_thin_ranges:
                return self._guarded_against_saturation(trial, goal)
            return trial
        best = trial = self._with_wide_inputs_beside_4_bits(trial)
        # On a device, the default goal is pursued within a budget of time.
        is_thrifty = not is_required and self.policy.widening_budget < math.inf
        is_liberal, budget, spent = not (is_required or is_thrifty), 0.0, 0.0

        def least_rate(sqnr: float, cost: float) -> float:
            if sqnr < aim and is_required:
                return 0
            if sqnr < TUNING.usable_db:
                return TUNING.rate_until_usable
            # A program that would get a warning may spend the budget twice over.
            allowed = budget * (2 if sqnr < goal else 1)
            # Without a budget, a round that starts below the aim takes whatever pays.
            is_optional = spent + cost > allowed or (trial.sqnr if is_liberal else sqnr) >= aim
            return self.policy.cheap_widening_rate if is_optional else TUNING.rate_that_pays

        for turn in range(TUNING.max_rounds):
            if is_liberal and trial.sqnr >= max(aim, TUNING.goal_with_16_bits_db):
                break
            candidates = self.estimate(trial.recipe, trial.worst_shape, turn)
            sqnr = _cautious(trial.sqnr, candidates.sqnr) if is_thrifty else trial.sqnr
            # One more round at the aim guards against saturation, which the score cannot show.
            is_last = sqnr >= aim
            if turn == 0:
                budget = candidates.total_cost * self.policy.widening_budget
            # Where cost has no budget, going further at first often saves a whole round.
            share_left = TUNING.least_share_left / (2 if is_liberal and turn == 0 else 1)
            chosen = candidates.choose(sqnr, least_rate, is_thrifty and not is_last, share_left)
            if not chosen:
                if trial.sqnr >= aim:
                    return best
                return self._with_a_decisive_choice(best, trial, candidates)
            spent += candidates.cost_of(chosen)
            trial = self.tried(trial.recipe.widening(chosen))
            # Past the aim, the estimate counts for more than a slightly lower score on a few calls.
            chance = TUNING.margin_db if is_last else 0
            is_near_best = trial.sqnr >= max(goal, best.sqnr - chance)
            if trial.sqnr > best.sqnr + TUNING.least_gain_db or is_near_best:
                best = trial
            if is_last:
                break
        return best

    def _guarded_against_saturation(
        self, before: Trial[SomeScore], goal: float
    ) -> Trial[SomeScore]:
        """Widen what other data would saturate, if that costs little. No score can show it."""
        candidates = self.estimate(before.recipe, before.worst_shape, 0)
        chosen = candidates.choose(before.sqnr, lambda *_: self.policy.cheap_widening_rate)
        if not chosen:
            return before
        trial = self.tried(before.recipe.widening(chosen))
        return trial if trial.sqnr >= max(goal, before.sqnr - TUNING.margin_db) else before

    def _with_a_decisive_choice(
        self, best: Trial[SomeScore], latest: Trial[SomeScore], candidates: Candidates
    ) -> Trial[SomeScore]:
        """Try the largest cure left, beyond any budget. A few samples may understate its gain."""
        if not (chosen := candidates.largest()):
            return best
        trial = self.tried(latest.recipe.widening(chosen))
        to_pay = TUNING.rate_that_pays * candidates.cost_of(chosen) / candidates.total_cost
        return trial if trial.sqnr >= best.sqnr + max(TUNING.decisive_db, to_pay) else best

    def _with_wide_inputs_beside_4_bits(self, before: Trial[SomeScore]) -> Trial[SomeScore]:
        """Wide inputs free the channels' scales to suit the weights, which no estimate foresees."""
        if not self.goal.beside_4_bits:
            return before
        trial = self.tried(before.recipe.widening(self.goal.beside_4_bits))
        return trial if trial.sqnr >= before.sqnr + TUNING.rate_until_usable else before

    def fit_for_other_data(self, best: Trial[SomeScore]) -> Trial[SomeScore]:
        """If derived calls ruin the program, widen what they saturate, where that costs little."""
        trial, rate = best, self.policy.cheap_widening_rate
        for _ in range(TUNING.max_rounds if best.derived_sqnr < TUNING.usable_db else 0):
            worst = trial.score.derived.index(trial.derived_sqnr)
            candidates = self.estimate(trial.recipe, worst, None)
            # In a tiny model, even twice the work takes next to no time.
            total_cost = max(candidates.total_cost, self.policy.costs.negligible)
            chosen = replace(candidates, total_cost=total_cost).choose(
                trial.derived_sqnr, lambda *_: rate
            )
            if not chosen:
                break
            trial = self.tried(trial.recipe.widening(chosen))
            keeps_accuracy = trial.sqnr >= min(best.sqnr, self.goal.sqnr or 0)
            if keeps_accuracy and trial.derived_sqnr > best.derived_sqnr + TUNING.least_gain_db:
                best = trial
            if trial.derived_sqnr >= TUNING.usable_db + TUNING.margin_db:
                break
        return best

    def validated(
        self, trial: Trial[SomeScore], shortfall: Callable[[Recipe], float]
    ) -> Trial[SomeScore]:
        """Gain a few decibels at a time, at any cost, until the user's own score is met."""
        best, least = trial, shortfall(trial.recipe)
        for turn in range(TUNING.max_rounds):
            if least <= 0:
                break
            candidates = self.estimate(trial.recipe, trial.worst_shape, turn)
            aim = trial.sqnr + TUNING.validation_step_db
            chosen = candidates.choose(
                trial.sqnr,
                lambda sqnr, _, aim=aim: 0 if sqnr < aim else math.inf,  # type: ignore[misc]
            )
            if not chosen:
                break
            trial = self.tried(trial.recipe.widening(chosen))
            if (missed := shortfall(trial.recipe)) < least:
                best, least = trial, missed
        return best
