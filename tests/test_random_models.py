"""Random models against eager PyTorch, on inputs other than the example and the calibration."""

import pytest
import torch

import tosakit
from tests.cases.random_models import ARGS, Model, Recipe
from tests.support import FP, INT, MI

SEEDS = [*range(120), 143]  # The last writes through `unfold`.
CALLS, CALIBRATION_BATCHES = 3, 32
# This finds wrong results, not slight losses. An output that is nearly zero, as when two terms
# cancel, is judged as if it had the least signal.
LEAST_DECIBELS, LEAST_SIGNAL = 12, 0.3


def rms(tensor):
    return float(tensor.double().square().mean().sqrt())


def check_close(name, got, want, quantized):
    assert (got.shape, got.dtype) == (want.shape, want.dtype), name
    if not want.is_floating_point():
        assert torch.equal(got, want), name
    elif quantized:
        assert rms(got - want) < max(rms(want), LEAST_SIGNAL) / 10 ** (LEAST_DECIBELS / 20), name
    else:
        assert torch.allclose(got, want, 1e-3, 1e-3 * max(1, float(want.abs().max()))), name


@pytest.mark.parametrize("seed", SEEDS)
def test_results_written_inputs_and_state_match(seed, tmp_path):
    target = (FP, MI, INT)[seed % 3]
    quantized = target == INT
    recipe = Recipe(seed, continuous=quantized)
    print(recipe.source)  # pytest shows this if the test fails.
    data = [recipe.inputs(1 + i) for i in range(CALIBRATION_BATCHES)] if quantized else None
    example, eager = recipe.inputs(0, example=True), Model(recipe)
    program = tosakit.compile(
        Model(recipe), example, target, calibration=data, nhwc_io=seed % 4 == 0
    )
    program.save(tmp_path)
    loaded = tosakit.load(tmp_path)
    for call in range(CALLS):
        args, eager_args, loaded_args = (recipe.inputs(100 + call) for _ in range(3))
        outputs = program(*args)
        torch.testing.assert_close(loaded(*loaded_args), outputs, rtol=0, atol=0)
        state = [program.state.get(name, first) for name, first in recipe.buffers.items()]
        names = [*recipe.results, *ARGS, *recipe.buffers]
        expected = (*eager(*eager_args), *eager_args, *eager.buffers())
        for name, got, want in zip(names, (*outputs, *args, *state), expected, strict=True):
            check_close(f"{name} in call {call}", got, want, quantized)
