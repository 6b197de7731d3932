"""The field cases that are worth quantizing, on every integer target."""

import pytest

from tests.cases.field_cases import CASES, INT8_OK
from tests.support import BI, INT, INT16, U55, U85, check_integer


@pytest.mark.parametrize("target", [INT, INT16, BI, U55, U85])
@pytest.mark.parametrize("name", [*sorted(INT8_OK), "cat_unequal_scales"])
def test_keeps_20_decibels(name, target):
    module, args = CASES[name]()
    host = ["aten.sort.default"] if name == "partition_around_sort" else []
    program = check_integer(module, *args, target=target, host=host)
    assert len(program.npu) == (len(program.delegates) if program.target.npu else 0)
