"""An embedding's table in int8, and the output layers that have that same table as weights."""

from typing import NamedTuple, Self

import numpy as np

from tosa_ref import Array, Graph, Node, Op

# Rows are quantized this many at a time, to keep the float copies small.
_ROWS_PER_CHUNK = 1024


class Int8Rows(NamedTuple):
    """A value is its level, times its row's int16 factor, times the unit."""

    levels: Array
    factors: Array
    unit: float

    @classmethod
    def of(cls, values: Array) -> Self:
        """`values` is [batch, row, column]."""
        row_maxima = np.maximum(values.max(2, keepdims=True), -values.min(2, keepdims=True))
        unit = max(float(row_maxima.max()), 1e-30) / 32767
        factors = np.maximum(np.ceil(row_maxima / np.float32(unit)), 1).clip(max=32767)
        levels = np.empty(values.shape, np.int8)
        for start in range(0, values.shape[1], _ROWS_PER_CHUNK):
            part = np.s_[:, start : start + _ROWS_PER_CHUNK]
            levels[part] = np.rint(values[part] * (127 / unit / factors[part]).astype(np.float32))
        return cls(levels, factors, unit / 127)


def tied_tables(graph: Graph) -> dict[Node, Node]:
    """The table that each layer's weights are equal to, by layer, where there is one."""
    constants = [node for node in graph.nodes if node.op == Op.CONST and node.dtype.is_float]
    tables = [x for x in constants if any(user.op == Op.GATHER for user in graph.users[x])]
    return {
        layer: table
        for table in tables
        for weights in constants
        if table.shape[0] == 1
        and weights.shape == (table.shape[1], 1, 1, table.shape[2])
        and np.array_equal(weights.array.reshape(table.shape), table.array)
        for layer in graph.users[weights]
        if layer.op == Op.CONV2D and layer.inputs[1] is weights
    }
