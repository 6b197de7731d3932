"""Small models with traits that compilers tend to get wrong, in float."""

import pytest
import torch

import tosakit
from tests.cases.field_cases import CASES
from tests.support import FP, MI, check_float

ON_THE_HOST = {
    "partition_around_host_operator": ["aten.special_airy_ai.default"],
    "int64_beyond_int32": ["aten.floor_divide.default"],
}


@pytest.mark.parametrize("target", [FP, MI])
@pytest.mark.parametrize("name", CASES)
def test_field_case(name, target):
    model, args = CASES[name]()
    check_float(model, *args, target=target, host=ON_THE_HOST.get(name, []))


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("state_")])
def test_state_carries_over(name):
    (model, args), (reference, _) = CASES[name](), CASES[name]()
    program = tosakit.compile(model, args, FP)
    for _ in range(3):
        torch.testing.assert_close(program(*args), reference(*args))
