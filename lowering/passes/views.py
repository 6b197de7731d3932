"""Finds the shortest chain of views (reshapes and transposes) that moves elements as another does.

A chain's effect is described by runs. Each run is like an axis of a strided array: a number of
elements, and the distance between them in the source.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from lowering.build import behind, inverse, reshape, transpose
from tosa_ref import Node, Shape
from tosa_ref.ir.operators import VIEWS, Op
from tosa_ref.spec.verifier import LEVELS

_MAX_RANK = LEVELS["8k"].rank


class Step(NamedTuple):
    """A RESHAPE to a shape, or a TRANSPOSE by a permutation."""

    op: str
    argument: tuple[int, ...]

    @classmethod
    def of(cls, node: Node) -> "Step":
        return cls(node.op, node.shape if node.op == Op.RESHAPE else node.attrs["perms"])

    def shape(self, before: Shape) -> Shape:
        return self.argument if self.op == Op.RESHAPE else tuple(before[i] for i in self.argument)

    def undo(self, before: Shape) -> "Step":
        return Step(self.op, before if self.op == Op.RESHAPE else inverse(self.argument))


def applied(x: Node, steps: Iterable[Step]) -> Node:
    for op, argument in steps:
        x = reshape(x, argument) if op == Op.RESHAPE else transpose(x, argument)
    return x


def price(steps: Sequence[Step]) -> tuple[int, int]:
    """The number of transposes, which copy their data, and then the number of all steps."""
    return sum(step.op == Op.TRANSPOSE for step in steps), len(steps)


def behind_views(node: Node) -> Node:
    """The tensor that a chain of reshapes and transposes starts from."""
    return behind(node, VIEWS)


class _Run(NamedTuple):
    """Elements that lie `stride` apart in the source."""

    size: int
    stride: int


def _merged(runs: Iterable[_Run]) -> list[_Run]:
    """The runs without those of one element, and with contiguous neighbours joined."""
    merged: list[_Run] = []
    for run in runs:
        if merged and merged[-1].stride == run.size * run.stride:
            merged[-1] = _Run(merged[-1].size * run.size, run.stride)
        elif run.size > 1:
            merged.append(run)
    return merged


def _by_axis(runs: list[_Run], shape: Shape) -> list[list[_Run]] | None:
    """The runs that make up each axis, or None if an axis ends part-way through a run."""
    pending, axes = runs[::-1], []
    for length in shape:
        axis: list[_Run] = []
        while length > 1:
            run = pending.pop()
            if run.size > length and run.size % length == 0:
                pending.append(_Run(run.size // length, run.stride))
                run = _Run(length, run.stride * run.size // length)
            if length % run.size:
                return None
            axis.append(run)
            length //= run.size
        axes.append(axis)
    return axes


def shortest(shape: Shape, steps: Sequence[Step]) -> list[Step]:
    """The cheapest steps that move the elements as these do."""
    short = _shortest(shape, tuple(steps))
    return list(short if all(len(step.argument) <= _MAX_RANK for step in short) else steps)


@lru_cache(maxsize=4096)
def _shortest(shape: Shape, steps: tuple[Step, ...]) -> list[Step]:
    runs, current = _merged([_Run(math.prod(shape), 1)]), shape
    for done, step in enumerate(steps):
        if step.op == Op.TRANSPOSE:
            axes = _by_axis(runs, current)
            if axes is None:
                # No one transpose can do both what came before and this.
                return _steps_for_runs(shape, runs, current) + shortest(current, steps[done:])
            runs = _merged(run for axis in step.argument for run in axes[axis])
        current = step.shape(current)
    return _steps_for_runs(shape, runs, current)


def _steps_for_runs(source: Shape, runs: list[_Run], result: Shape) -> list[Step]:
    """At most a reshape, a transpose and a reshape, which read the source in the runs' order."""
    if len(runs) <= 1:
        return [] if source == result else [Step(Op.RESHAPE, result)]
    strides = [math.prod(source[axis + 1 :]) for axis in range(len(source))]
    own = [_Run(*pair) for pair in zip(source, strides)]

    def place(run: _Run) -> tuple[int, int]:
        holder = next(i for i, r in enumerate(runs) if r.stride <= run.stride < r.stride * r.size)
        return holder, -run.stride

    # Without a first reshape, if the source's axes can be put in the right order as they are.
    order = sorted((i for i, n in enumerate(source) if n > 1), key=lambda i: place(own[i]))
    if _merged(own[axis] for axis in order) == runs:
        ones = [axis for axis, length in enumerate(source) if length == 1]
        if len(source) == len(result) and [source[i] for i in order] == [
            n for n in result if n > 1
        ]:
            return [Step(Op.TRANSPOSE, tuple((order if n > 1 else ones).pop(0) for n in result))]
        return [Step(Op.TRANSPOSE, (*ones, *order)), Step(Op.RESHAPE, result)]
    # Without a last reshape, if each axis of the result is one run.
    axes = _by_axis(runs, result)
    if axes is not None and all(len(axis) <= 1 for axis in axes):
        runs, last = [axis[0] if axis else _Run(1, math.prod(source)) for axis in axes], []
    else:
        last = [Step(Op.RESHAPE, result)]
    return [*_with_an_axis_per_run(runs), *last]


def _with_an_axis_per_run(runs: list[_Run]) -> list[Step]:
    by_stride = tuple(sorted(range(len(runs)), key=lambda i: -runs[i].stride))
    first = Step(Op.RESHAPE, tuple(runs[i].size for i in by_stride))
    return [first, Step(Op.TRANSPOSE, inverse(by_stride))]


def at_lowest_rank(shape: Shape, perms: tuple[int, ...]) -> list[Step]:
    """A RESHAPE to as few axes as a permutation needs, and its TRANSPOSE of those."""
    return _with_an_axis_per_run(_merged(_Run(shape[i], math.prod(shape[i + 1 :])) for i in perms))


def regrouped(shape: Shape, before: Shape, after: Shape) -> Shape | None:
    """What a shape that broadcasts to `before` becomes when that is reshaped to `after`."""
    if len(shape) != len(before) or any(n not in (1, full) for n, full in zip(shape, before)):
        return None
    spans = [
        (math.prod(before[:axis]), math.prod(before[: axis + 1]), shape[axis] > 1)
        for axis in range(len(before))
    ]
    result = []
    for start, end in pairwise(math.prod(after[:axis]) for axis in range(len(after) + 1)):
        kept = {full for low, high, full in spans if max(low, start) < min(high, end)}
        if len(kept) > 1:
            return None
        result.append(end // start if True in kept else 1)
    return tuple(result) if math.prod(result) == math.prod(shape) else None


def regrouped_axis(axis: int, before: Shape, after: Shape) -> int | None:
    """Where an axis is after a reshape, if it is still one axis."""
    outer = math.prod(before[:axis])
    matches = (
        i for i, n in enumerate(after) if n == before[axis] and math.prod(after[:i]) == outer
    )
    return next(matches, None)
