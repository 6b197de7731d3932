"""What must hold however the quantizer is tuned, on cases that ordinary random data misses."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn

import tosakit
from quantizer import Grid, Policy, Precision, Recipe
from quantizer.forms.fixed_point import Fixed, requantized
from quantizer.forms.tables import int16_lookup
from quantizer.search.noise import estimate_noise
from quantizer.search.rounds import Goal
from tests.quantizer.test_search import MadeUp, wide
from tests.support import INT, INT16, Net, eager, module_of, source_of, sqnr
from tosa_ref import DType, Executor, Graph, Target, const
from tosakit import pipeline


def unwidened(model, data, target=INT, **options):
    """The program that the first plan gives, so that no widening can make up for a fault."""
    return tosakit.compile(model, data[0], target, calibration=data, min_sqnr=None, **options)


def finished(model, data, **options):
    prepared = pipeline.prepare(source_of(model, data[0], INT16, data, **options))
    return pipeline.finish(prepared, prepared.recipe)


def value_of(node):
    return Executor(Graph((), (node,))).run([])[0]


# Integer forms.


@pytest.mark.parametrize("dtype", [DType.INT32, DType.INT48])
def test_a_ratio_just_below_a_power_of_two_does_not_overflow_its_multiplier(dtype):
    y = requantized(const([-4000, 0, 4000], dtype), 0.25 - 1e-12, DType.INT16)
    assert value_of(y).tolist() == [-1000, 0, 1000]


@pytest.mark.parametrize("direction", [1, -1])
def test_a_16_bit_table_may_jump_across_its_whole_range(direction):
    levels = np.arange(-32768, 32768)
    x = Fixed.on(const(levels, DType.INT16), Grid(DType.INT16, 1.0))
    y = int16_lookup(x, lambda v: direction * np.sign(v - 64), 1.0, Policy(Target.parse(INT16)))
    away = np.abs(levels) > 512
    actual = y.grid.dequantize(value_of(y.node))
    np.testing.assert_allclose(actual[away], direction * np.sign(levels[away]), atol=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_wide_layer_takes_its_worst_input_whichever_end_its_zero_point_is_at(sign):
    layer = nn.Linear(70_000, 1, bias=False)
    nn.init.constant_(layer.weight, 0.01)
    program = unwidened(layer, [(sign * rand(2, 70_000),)])
    assert (sign * program(torch.full((2, 70_000), sign * 1.1)) > 300).all()


def test_padding_is_zero_whatever_the_zero_point():
    model, x = module_of(lambda x: F.pad(x, (1, 2))), rand(64, 8)
    program = unwidened(model, [(rand(64, 8),)])
    assert program.delegates[0].outputs[0].zero_point
    assert not program(x)[:, [0, -2, -1]].any()


@pytest.mark.parametrize("factor", [1 / 50, 50])
def test_a_scalar_factor_costs_no_precision(factor):
    model = module_of(lambda a, b: F.max_pool2d(a + b, 2) * factor)
    *data, unseen = [(rand(1, 4, 16, 16), rand(1, 4, 16, 16)) for _ in range(5)]
    assert sqnr(model(*unseen), unwidened(model, data)(*unseen)) > 35


# Weights.


def test_an_output_with_next_to_no_weights_keeps_its_bias():
    layer = nn.Linear(8, 4)
    layer.weight.data[0] *= 1e-9
    layer.bias.data[0] = 1
    program = unwidened(layer, [(randn(64, 8),)])
    torch.testing.assert_close(program(randn(64, 8))[:, 0], torch.ones(64), rtol=0, atol=0.02)


def test_rounding_the_weights_keeps_the_mean_output_where_most_taps_read_padding():
    layer = nn.Conv2d(4, 16, 3, padding=1)
    # One large weight makes the steps of all the others coarse.
    layer.weight.data[:, 0, 0, 0] = 10
    *data, (x,) = [(rand(256, 4, 2, 2) + 1,) for _ in range(5)]
    error = unwidened(layer, data, INT16, precision={"": 16})(x) - eager(layer, x)
    # Sampling alone moves a channel's mean by up to about a tenth of the error's deviation.
    assert error.mean((0, 2, 3)).abs().max() < 0.4 * error.std()


# Calibration and planning.


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("loud_first", [True, False])
def test_a_range_holds_the_loud_batches_wherever_they_come(sign, loud_first):
    layer, x = nn.Linear(8, 8), sign * rand(64, 8)
    loud, quiet = ([(size * rand(64, 8),) for _ in range(4)] for size in (sign, sign / 20))
    program = unwidened(layer, loud + quiet if loud_first else quiet + loud)
    assert sqnr(eager(layer, x), program(x)) > 30


def test_an_embedding_holds_the_rows_that_calibration_never_looked_up():
    table, unseen = nn.Embedding(16, 8), torch.arange(8, 16)[None]
    table.weight.data[unseen] *= 10
    program = unwidened(table, [(torch.arange(8)[None],)])
    assert sqnr(eager(table, unseen), program(unseen)) > 30


def test_state_holds_what_the_last_calibration_call_wrote():
    def delay(m, x):
        before = m.last.clone()
        m.last.copy_(x)
        return x + before

    data = [(rand(64),), (100 * rand(64),)]
    program, x = unwidened(Net(delay, last=torch.zeros(64)), data), 100 * rand(64)
    program(x)
    assert sqnr(x, program(torch.zeros(64))) > 30


def test_a_variant_with_another_number_of_columns_takes_the_others_ranges():
    model = module_of(lambda a, b: a + b)
    loud = [(10 * rand(16, 8), 10 * rand(16, 8)) for _ in range(4)]
    quiet = [(rand(16, 4), rand(16, 4)) for _ in range(4)]
    program = unwidened(model, loud + quiet, variants={"narrow": quiet[0]})
    unseen = 10 * rand(16, 4), 10 * rand(16, 4)
    assert sqnr(model(*unseen), program(*unseen)) > 30


# The recipe and the search.


def test_a_recipe_keeps_the_first_grid_that_a_layer_is_given():
    (region,) = finished(nn.Linear(8, 8), [(randn(16, 8),)]).shapes[0].quantized
    (layer,), recipe = region.input_grids, Recipe()
    for scale in (0.5, 0.25):
        recipe = recipe.keeping_layer_inputs(region.source, {layer: Grid(DType.INT8, scale)})
    assert recipe.layer_inputs_in(region.source)[layer].scale == 0.5


def test_the_search_adds_to_what_is_widened_already():
    trial = MadeUp({"a": 0.1, "b": 0.1}).searched(recipe=Recipe(widened=wide("a")))
    assert trial.recipe.widened == wide("a", "b")


def test_wide_inputs_beside_4_bit_weights_are_undone_if_they_gain_nothing():
    model = MadeUp({"a": 0}, floor=0.05, believed={"b": 0})
    trial = model.searched(Goal(20, beside_4_bits=wide("a")))
    assert wide("a") in model.scored and not trial.recipe.widened


def test_the_estimate_expects_8_bits_to_saturate_after_little_calibration():
    model, data = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), [(randn(2, 32),)]

    def saturation(bits):
        (shape,) = finished(model, data, precision={"": Precision(bits)}).shapes
        noise = estimate_noise(shape.quantized[0], shape.calibrations[0].samples)
        return sum(share.saturation for share in noise.values())

    assert saturation(8) > 10 * saturation(16) >= 0
