"""A slice of the sweep over PyTorch's operator samples. `tests.opinfo_sweep` runs them all."""

from collections import Counter

import pytest
import torch

from tests.cases.opinfo_cases import cases
from tests.opinfo_sweep import FAILURES, compare, run_case
from tests.support import FP, MI

EVERY = 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("target", "first"), [(FP, 0), (FP, 3), (MI, 7)])
def test_slice_is_right_and_mostly_delegated(target, first):
    chosen = cases(1, 0, lambda position, _: position % EVERY == first)
    outcomes = {name: run_case(module, args, target) for name, module, args in chosen}
    assert {name: o.detail for name, o in outcomes.items() if o.status in FAILURES} == {}
    statuses = Counter(outcome.status for outcome in outcomes.values())
    assert statuses["delegated"] > 2 * statuses["host"]


def test_the_sweep_takes_an_npu():
    outcome = run_case(torch.nn.ReLU(), (torch.linspace(-5, 5, 11),), "ethos-u55-128")
    assert outcome.status == "delegated"
    assert outcome.decibels > 30


def test_the_comparison_sees_a_small_error():
    expected = torch.linspace(-5, 5, 11)
    with pytest.raises(AssertionError):
        compare([expected + 1e-4], [expected])
