"""The conformance suites and other people's files, where they are present beside the checkout."""

import numpy as np
import pytest

import tosa_ref
from tests.tosa_ref import conformance
from tests.tosa_ref.building import SHARED, random_inputs
from tosa_ref import arm

SUITES = sorted(SHARED.glob("conformance/*.tar.gz"))
PUBLIC = sorted(SHARED.glob("public/*.tosa"))


@pytest.mark.parametrize("suite", SUITES, ids=lambda path: path.name)
def test_every_case_passes(suite):
    failures = {case.name: conformance.failure(case) for case in conformance.cases(suite)}
    assert failures
    assert {name: reason for name, reason in failures.items() if reason} == {}


@pytest.mark.parametrize("path", PUBLIC, ids=lambda path: path.stem)
def test_public_file_runs_and_can_be_written_as_1_0(path):
    model = tosa_ref.load(path)
    inputs = random_inputs(model.inputs)
    outputs = model.run(inputs)
    assert {name: y.shape for name, y in outputs.items()} == {
        n: t.shape for n, t in model.outputs.items()
    }
    rewritten = tosa_ref.write(model.graph)
    again = tosa_ref.load(rewritten).run(inputs)
    theirs = arm.run_reference_model(rewritten, inputs) if arm.available() else again
    for name, y in outputs.items():
        np.testing.assert_array_equal(again[name], y)
        np.testing.assert_allclose(theirs[name], y, atol=1e-5, rtol=1e-5)
