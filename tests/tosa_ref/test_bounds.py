"""Kernels skip the check for overflow where they can prove it needless, and nowhere else."""

import numpy as np
import pytest

from tests.tosa_ref.building import PLAIN_WINDOW, run
from tosa_ref import DType, UnpredictableError

I8, I16, I32 = DType.INT8, DType.INT16, DType.INT32
LEAST, MOST = I32.limits
CONVOLUTIONS = ["CONV2D", "DEPTHWISE_CONV2D"]


def sum_of_products(op, height, width, left, right, bias=0):
    """One sum of `height * width` equal products. Each factor is an int8 and its zero point."""
    (a, a_zp), (b, b_zp) = left, right
    x, w = np.full((1, height, width, 1), a), np.full((1, height, width, 1), b)
    if op == "MATMUL":
        return run(op, (x.reshape(1, 1, -1), I8), (w.reshape(1, -1, 1), I8), a_zp=a_zp, b_zp=b_zp)
    w = w.reshape(height, width, 1, 1) if op == "DEPTHWISE_CONV2D" else w
    return run(op, (x, I8), (w, I8), ([bias], I32), **PLAIN_WINDOW, input_zp=a_zp, weight_zp=b_zp)


@pytest.mark.parametrize("op", ["MATMUL", *CONVOLUTIONS])
@pytest.mark.parametrize("left", [(127, -128), (-128, 127)], ids=str)
@pytest.mark.parametrize("right", [(127, -128), (-128, 127)], ids=str)
def test_a_sum_that_overflows_only_through_its_zero_points_is_refused(op, left, right):
    product = (left[0] - left[1]) * (right[0] - right[1])
    # int32 holds 33,025 products of 255 * 255, and no more.
    assert sum_of_products(op, 25, 1321, left, right).item() == 33_025 * product
    with pytest.raises(UnpredictableError, match="overflow"):
        sum_of_products(op, 98, 337, left, right)


@pytest.mark.parametrize("op", CONVOLUTIONS)
@pytest.mark.parametrize(("end", "step"), [(LEAST, -1), (MOST, 1)])
def test_a_bias_may_reach_either_end_of_int32_but_not_pass_it(op, end, step):
    assert sum_of_products(op, 1, 1, (1, 0), (step, 0), bias=end - step).item() == end
    with pytest.raises(UnpredictableError, match="overflow"):
        sum_of_products(op, 1, 1, (1, 0), (step, 0), bias=end)


@pytest.mark.parametrize(("end", "step"), [(LEAST, -1), (MOST, 1)])
def test_a_running_sum_may_reach_either_end_of_int32_but_not_pass_it(end, step):
    assert run("REDUCE_SUM", ([end - step, step, -step], I32), axis=0).item() == end - step
    with pytest.raises(UnpredictableError, match="running sum"):
        run("REDUCE_SUM", ([end, step, -step], I32), axis=0)


@pytest.mark.parametrize("value", I16.limits)
def test_an_average_whose_sum_overflows_is_refused(value):
    def average(height):
        window = {"kernel": (height, 256), "stride": (1, 1), "pad": (0, 0, 0, 0)}
        return run("AVG_POOL2D", (np.full((1, height, 256, 1), value), I16), **window)

    assert average(256).item() == value
    with pytest.raises(UnpredictableError, match="overflow"):
        average(257)
