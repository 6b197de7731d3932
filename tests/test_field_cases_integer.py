"""The field cases that are worth quantizing, on every integer target."""

import pytest

from tests.cases.field_cases import CASES, INT8_OK
from tests.support import BI, CALIBRATION_BATCHES, INT, INT16, U55, U85, check_integer

# The test input of each of these gives an output far in the tail, which a few batches would clip.
MORE_BATCHES = {
    "adaptive_pool_non_divisible": 256,
    "attention_infinite_mask": 256,
    "max_pool_dilated": 32,
}


@pytest.mark.parametrize("target", [INT, INT16, BI, U55, U85])
@pytest.mark.parametrize("name", [*sorted(INT8_OK), "cat_unequal_scales"])
def test_keeps_20_decibels(name, target):
    module, args = CASES[name]()
    host = ["aten.special_airy_ai.default"] if name == "partition_around_host_operator" else []
    batches = MORE_BATCHES.get(name, CALIBRATION_BATCHES)
    calibration = [CASES[name](1 + batch)[1] for batch in range(batches)]
    program = check_integer(module, *args, target=target, host=host, calibration=calibration)
    assert len(program.npu) == (len(program.delegates) if target in (U55, U85) else 0)
