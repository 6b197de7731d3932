"""The search by itself, on made-up scores and estimates."""

import math
from typing import NamedTuple

import pytest

from quantizer import Policy, Precision, Recipe, Widen
from quantizer.search.choosing import Candidates
from quantizer.search.noise import Noise
from quantizer.search.rounds import Goal, search
from tosa_ref import Target

INT = Policy(Target.parse("TOSA-1.0+INT"))
AUTO = Goal(20, is_required=False)


class Score(NamedTuple):
    held_back: list
    derived: list


def wide(*names):
    return frozenset(Widen("activations", name) for name in names)


class MadeUp:
    """A model whose layers each add some noise until they are widened. It costs 100 in all."""

    def __init__(self, noises, costs=None, floor=1e-6, believed=None, on_other_data=None):
        self.noises, self.costs, self.floor = noises, costs or {}, floor
        self.believed, self.scored = believed or noises, []
        self.on_other_data = on_other_data

    def sqnr(self, recipe):
        left = (noise for name, noise in self.noises.items() if not wide(name) <= recipe.widened)
        return -10 * math.log10(self.floor + sum(left))

    def score(self, recipe):
        self.scored.append(recipe.widened)
        return Score([self.sqnr(recipe)], [(self.on_other_data or self).sqnr(recipe)])

    def estimate(self, recipe, shape, turn):
        if turn is None and self.on_other_data:
            return self.on_other_data.estimate(recipe, shape, turn)
        left = {wide(name) - recipe.widened: noise for name, noise in self.believed.items()}
        cured_by = {cure: Noise(noise) for cure, noise in left.items() if cure}
        costs = {min(wide(name)): self.costs.get(name, 1) for name in self.believed}
        return Candidates({**cured_by, frozenset(): Noise(self.floor)}, costs, 100)

    def searched(self, goal=AUTO, policy=INT, recipe=Recipe()):  # noqa: B008
        return search(recipe, self.score, self.estimate, goal, policy)


def test_a_recipe_that_is_good_enough_is_scored_once_and_kept():
    model, recipe = MadeUp({"a": 1e-3}), Recipe()
    assert model.searched(recipe=recipe).recipe is recipe
    assert len(model.scored) == 1


def test_only_the_layer_that_causes_the_error_is_widened():
    model = MadeUp({"good": 1e-5, "bad": 0.1}, floor=1e-3)
    trial = model.searched()
    assert trial.recipe.widened == wide("bad")
    assert trial.sqnr == pytest.approx(model.sqnr(trial.recipe))


def test_of_two_equal_gains_the_cheaper_is_taken():
    model = MadeUp({"dear": 0.004, "cheap": 0.004}, {"dear": 60, "cheap": 2}, floor=0.002)
    with_budget = Policy(INT.target, widening_budget=1)
    assert model.searched(policy=with_budget).recipe.widened == wide("cheap")
    # Without a budget, the search goes past its goal for whatever pays.
    assert model.searched().recipe.widened == wide("cheap", "dear")


def test_once_the_aim_is_passed_only_cheap_gains_are_taken():
    noises = {"bad": 0.2, "dear": 0.002, "cheap": 0.001}
    model = MadeUp(noises, {"dear": 25}, floor=0.002)
    assert model.searched().recipe.widened == wide("bad", "cheap")
    assert model.scored == [wide(), wide("bad"), wide("bad", "cheap")]


def test_a_choice_beyond_the_budget_is_kept_if_it_proves_decisive():
    frugal = Policy(INT.target, widening_budget=0.025, cheap_widening_rate=100)
    for noise, kept in ((0.015, wide("stem")), (0.004, wide())):
        model = MadeUp({"stem": noise}, {"stem": 10}, floor=0.01, believed={"stem": 0.004})
        assert model.searched(policy=frugal).recipe.widened == kept


@pytest.mark.parametrize("harm", [0, 0.02])
def test_a_widening_that_does_not_help_is_undone(harm):
    model = MadeUp({"a": -harm}, floor=0.05, believed={"a": 0.05})
    trial = model.searched()
    assert wide("a") in model.scored
    assert not trial.recipe.widened and trial.sqnr == pytest.approx(model.sqnr(Recipe()))


def test_past_the_aim_a_widening_is_kept_if_chance_explains_its_lower_score():
    for harm, kept in ((0.0005, wide("bad", "a")), (0.003, wide("bad"))):
        model = MadeUp({"bad": 0.1, "a": -harm}, floor=0.005, believed={"bad": 1, "a": 0.005})
        model.costs = {"a": 20}
        assert model.searched().recipe.widened == kept
        assert wide("bad", "a") in model.scored


def test_a_goal_that_the_user_set_is_reached_at_any_cost():
    model = MadeUp({"dear": 0.02}, {"dear": 10_000}, floor=1e-3)
    assert not model.searched().recipe.widened
    assert model.searched(Goal(25, is_required=True)).sqnr > 25


@pytest.mark.parametrize(("noise", "affordable"), [(0.0009, 2), (0.0028, 5)])
def test_a_usable_model_keeps_to_the_devices_budget_or_to_twice_that_below_its_goal(
    noise, affordable
):
    model = MadeUp(dict.fromkeys("abcdefghijk", noise), dict.fromkeys("abcdefghijk", 5))
    frugal = Policy(INT.target, widening_budget=0.125, cheap_widening_rate=100)
    assert len(model.searched(policy=frugal).recipe.widened) == affordable
    assert len(model.searched().recipe.widened) > affordable


def test_a_model_with_thin_ranges_is_guarded_although_it_meets_the_goal():
    model = MadeUp({"squeeze": 1e-3, "dear": 1e-3}, {"dear": 50})
    assert not model.searched().recipe.widened
    assert model.searched(Goal(20, has_thin_ranges=True)).recipe.widened == wide("squeeze")


def test_a_layer_that_only_derived_calls_ruin_is_widened():
    model = MadeUp({"a": 1e-4, "b": 1e-4}, on_other_data=MadeUp({"a": 1e-4, "b": 0.5}, floor=1e-3))
    assert model.searched().recipe.widened == wide("b")


def test_that_is_undone_if_it_costs_the_held_back_calls_their_accuracy():
    model = MadeUp({"b": -0.049}, floor=0.05, on_other_data=MadeUp({"b": 0.5}))
    assert not model.searched().recipe.widened and wide("b") in model.scored


def test_the_users_own_score_takes_the_search_past_the_goal_and_no_further():
    model = MadeUp({"a": 1e-3, "b": 1e-4, "c": 1e-7}, dict.fromkeys("abc", 500))
    trial = model.searched(Goal(20, shortfall=lambda recipe: 45 - model.sqnr(recipe)))
    assert trial.recipe.widened == wide("a", "b")


def test_a_score_that_cannot_be_met_gives_the_nearest_recipe():
    model = MadeUp({"a": 1e-3, "b": 1e-4})
    goal = Goal(None, shortfall=lambda recipe: 1 if recipe.widened == wide("a") else 2)
    assert model.searched(goal).recipe.widened == wide("a")


def test_the_worst_shape_is_the_one_that_is_estimated():
    model, asked = MadeUp({"a": 0.1}), []

    def estimate(recipe, shape, turn):
        asked.append(shape)
        return model.estimate(recipe, shape, turn)

    def score(recipe):
        return Score([70, model.sqnr(recipe), 80], [50] * 3)

    assert search(Recipe(), score, estimate, AUTO, INT).sqnr > 20
    assert set(asked) == {1}


def test_the_search_keeps_the_rest_of_the_recipe():
    recipe = Recipe({"linear": Precision(8)})
    assert MadeUp({"a": 0.1}).searched(recipe=recipe).recipe.widths == recipe.widths
    assert not recipe.widened


def test_like_errors_are_removed_in_bulk_though_the_first_alone_does_not_pay():
    model = MadeUp(dict.fromkeys("abcdefgh", 0.002), floor=0.002)
    candidates = model.estimate(Recipe(), 0, 0)
    assert not candidates.choose(17, lambda *_: 70)
    assert candidates.choose(17, lambda *_: 70, in_bulk=True) == wide(*"abcdefgh")
    assert not candidates.choose(17, lambda *_: 200, in_bulk=True)


def test_a_conversion_is_paid_only_while_one_of_two_neighbours_is_wide():
    costs = {min(wide("table")): 0, min(wide("layer")): 2}
    candidates = Candidates({}, costs, 100, {wide("table", "layer"): 5})
    assert candidates.cost_of(wide("table")) == 5
    assert candidates.cost_of(wide("table", "layer")) == 2
    assert candidates.cost_of(wide("layer"), earlier=wide("table")) == -3
