"""Moves strided slices and repeats out from between two transposes, which then cancel.

Their reshapes hide the axes from the choice of layouts, so each element is followed by its number.
"""

import numpy as np

from lowering.build import inverse
from lowering.passes.rewrite import Pass, RuleSet
from lowering.value import Value
from tosa_ref import Array, DType, Node, Op, evaluate

rules = RuleSet()

_PICKING = (Op.RESHAPE, Op.SLICE, Op.TILE, Op.PAD)
# Beyond this, a float32 cannot number the elements.
_MOST_ELEMENTS = 1 << 24


@rules.on(Op.TRANSPOSE)
def pick_without_transposing(node: Node, graph: Pass) -> Node | None:
    chain, x = [node], node.inputs[0]
    while x.op in _PICKING and graph.sole(x) and not x.attrs.get("pad_const"):
        chain.insert(0, x)
        x = x.inputs[0]
    cancels = x.op == Op.TRANSPOSE and x.attrs["perms"] == inverse(node.attrs["perms"])
    ops = {step.op for step in chain}
    if not cancels or Op.RESHAPE not in ops or ops.isdisjoint((Op.SLICE, Op.TILE)):
        return None
    if (positions := _positions_by_axis([x, *chain])) is None:
        return None
    y: Value | None = Value(x.inputs[0])
    # The last axes go first, so that the most is copied once the runs are longest.
    for axis in reversed(range(node.rank)):
        y = None if y is None else _evenly_picked(y, axis, positions[axis])
    return None if y is None else y.node


def _positions_by_axis(chain: list[Node]) -> list[Array] | None:
    """What a chain of operators picks along each axis, if the axes are independent."""
    source = chain[0].inputs[0]
    if source.dtype is not DType.FP32 or max(node.size for node in chain) >= _MOST_ELEMENTS:
        return None
    # Padding gives zeros, so the numbers start at one.
    picked = numbers = np.arange(1, source.size + 1, dtype=np.float32).reshape(source.shape)
    for node in chain:
        picked = evaluate(node, picked)
    if not picked.all():
        return None
    edges = (np.moveaxis(picked, axis, -1)[(0,) * (source.rank - 1)] for axis in range(source.rank))
    positions = [
        np.unravel_index(edge.astype(int) - 1, source.shape)[axis]
        for axis, edge in enumerate(edges)
    ]
    return positions if np.array_equal(numbers[np.ix_(*positions)], picked) else None


def _evenly_picked(x: Value, axis: int, positions: Array) -> Value | None:
    distinct = np.unique(positions)
    start, count = int(distinct[0]), len(distinct)
    step, repeats = int(distinct[1] - start) if count > 1 else 1, len(positions) // count
    if not np.array_equal(positions, (start + step * np.arange(count)).repeat(repeats)):
        return None
    return x.strided(axis, start, count, step).repeated(axis, repeats)
