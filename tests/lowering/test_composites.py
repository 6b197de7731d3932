"""Composites are checked when they are built, like TOSA's own operators."""

import pytest

from lowering.composites import Composite
from tosa_ref import DType, TosaError, make, placeholder

X = placeholder("x", DType.FP32, (2, 3))
IDS = placeholder("ids", DType.INT32, (2, 3))


def test_a_composite_infers_its_type():
    node = make("MEAN", X, axes=(1,))
    assert node.op is Composite.MEAN and node.type == (DType.FP32, (2, 1))


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        (Composite.MEAN, [X, X], {"axes": (1,)}, "too many positional"),
        (Composite.CORRECTED, [X], {}, "missing a required"),
        (Composite.MEAN, [IDS], {"axes": (1,)}, "must be a float"),
        (Composite.CORRECTED, [X, IDS], {}, "types must be equal"),
        (Composite.MEAN, [X], {}, "'axes'"),
        (Composite.MEAN, [X], {"axes": (1,), "keep": True}, "'keep'"),
        (Composite.MEAN, [X], {"axes": (1, 1)}, "not distinct axes"),
        (Composite.SOFTMAX, [X], {"axis": 2, "log": False}, "not distinct axes"),
        (Composite.CUMSUM, [X], {"axis": -1}, "not distinct axes"),
    ],
)
def test_a_wrong_composite_gives_its_cause(op, inputs, attrs, message):
    with pytest.raises(TosaError, match=f"^{op}: .*{message}"):
        make(op, *inputs, **attrs)
