"""Sums, maxima and minima along one axis."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tosa_ref.interpreter.native.calling import Matrix, Tile
from tosa_ref.interpreter.native.kernels.elementwise import Formula, greater, lesser, running_sum
from tosa_ref.interpreter.native.kernels.movement import as_rows, new_rows, reshape
from tosa_ref.interpreter.native.kernels.windows import Window, accumulator_of, neutral, pool
from tosa_ref.interpreter.native.language import Variable, maximum, where
from tosa_ref.interpreter.native.machine import LANES
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import View
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import Op


def _reduce_rows(tile: Tile, out: Matrix, x: Matrix, *, combine: Formula) -> None:
    is_sum, start = combine is running_sum, neutral(combine, x.dtype)
    wide = accumulator_of(combine, x.dtype)
    with tile.loop(0, tile.rows) as row:
        total, magnitude = (Variable(tile.constant(n, wide, LANES)) for n in (start, 0))
        for span in tile.spans(tile.columns):
            values = x.row(row)[span]
            values = values if (mask := span.mask) is None else where(mask, values, start)
            total.value = total.value + values if is_sum else combine(total.value, values)
            if x.dtype == np.int32:
                magnitude.value = maximum(magnitude.value, values ^ values >> 31)
        lanes = total.value
        while lanes.lanes > 1:
            half = lanes.lanes // 2
            low, high = lanes.pick(range(half)), lanes.pick(range(half, 2 * half))
            lanes = low + high if is_sum else combine(low, high)
        out.row(row)[0] = lanes.lane(tile.constant(0))
        if is_sum and x.dtype == np.int32:
            # Each running sum must fit. They are computed only if the largest value leaves a doubt.
            reach = (magnitude.value.reduce("smax").to(np.int64) + 1) * tile.columns
            running = Variable(tile.constant(0, np.int32))
            with tile.when(reach >= 2**31), tile.loop(0, tile.columns) as column:
                running.value = running_sum(running.value, x.row(row)[column])


def _reduce(combine: Formula, schedule: Schedule, node: Node, x: View, axis: int, **_: Any) -> View:
    if x.dtype == np.bool_:
        x = x._replace(dtype=np.dtype(np.uint8))
    outer, length, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    if not length:
        result = View.of(np.full(node.shape, neutral(combine, x.dtype), x.dtype))
    elif inner > 1:
        window = Window((1,), (length,), (0,), (1,), (1,))
        result = pool(
            schedule, combine, x.dtype, reshape(schedule, x, (outer, length, inner)), window
        )
    else:
        rows = as_rows(schedule, reshape(schedule, x, x.shape[: axis + 1]), shared=False)
        result, out = new_rows(x.dtype, (outer, 1))
        schedule.call(_reduce_rows, (outer, length), out, rows, combine=combine)
    return reshape(schedule, result, node.shape)._replace(dtype=node.dtype.numpy)


RULES: dict[str, Callable[..., View]] = {
    Op.REDUCE_ALL: partial(_reduce, lesser),
    Op.REDUCE_ANY: partial(_reduce, greater),
    Op.REDUCE_MAX: partial(_reduce, greater),
    Op.REDUCE_MIN: partial(_reduce, lesser),
    Op.REDUCE_SUM: partial(_reduce, running_sum),
}
