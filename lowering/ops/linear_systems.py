"""Determinants, inverses and solutions for small matrices, by elimination that is written out.

Each row takes its own operators, which is why the size is limited. TOSA cannot raise an error, so
a matrix that PyTorch would refuse gives infinities or NaN, as it does in the `_ex` operators.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from lowering.frontend.torch_operators import aten
from lowering.ops.arithmetic import sign
from lowering.ops.elementary import log, root
from lowering.registry import Unsupported, call, lowers
from lowering.value import Value, concat, constant, float_only, full, operator, select
from tosa_ref import DType, Op

_MOST_ROWS = 16


class _Elimination(NamedTuple):
    rows: Value
    """[matrices, rows, columns], upper triangular in the leading square."""
    pivots: Value
    """[matrices, rows, 1]"""
    sign: Value
    """Minus one for each matrix whose rows were swapped an odd number of times."""


def _matrices(x: Value, batch: tuple[int, ...] | None = None) -> Value:
    """With one batch axis, after broadcasting to `batch`."""
    if x.shape[-2] > _MOST_ROWS:
        raise Unsupported(f"its matrix has {x.shape[-2]} rows, and the limit is {_MOST_ROWS}")
    x = x if batch is None else x.expand(*batch, *x.shape[-2:])
    return float_only(x).reshape(-1, *x.shape[-2:])


def _identity_like(a: Value) -> Value:
    return constant(np.eye(a.shape[-1]), a.dtype).expand(*a.shape)


def _without_first(x: Value, *axes: int) -> Value:
    for axis in axes:
        x = x.narrow(axis, 1, x.shape[axis] - 1)
    return x


def _eliminated(rest: Value) -> _Elimination:
    """Gaussian elimination with partial pivoting."""
    rows, pivots, parity = [], [], full((rest.shape[0], 1), 1, rest.dtype)
    for done in range(rest.shape[1]):
        if rest.shape[1] > 1:
            best = abs(rest.narrow(2, 0, 1)).apply(Op.ARGMAX, axis=1)
            order = constant(np.arange(rest.shape[1]), DType.INT32)
            swapped = select(order.eq(0), best, select(order.eq(best), 0, order))
            rest, parity = operator(Op.GATHER, rest, swapped), select(best > 0, -parity, parity)
        top = rest.narrow(1, 0, 1)
        rows.append(top.pad_axis(2, done, 0))
        pivots.append(pivot := top.narrow(2, 0, 1))
        if rest.shape[1] > 1:
            # Below a pivot of zero there are only zeros.
            factors = _without_first(rest, 1).narrow(2, 0, 1) / select(pivot.eq(0), 1, pivot)
            rest = _without_first(rest, 1, 2) - factors * _without_first(top, 2)
    return _Elimination(concat(rows, 1), concat(pivots, 1), parity)


def _substituted(a: Value, b: Value, upper: bool, unit_diagonal: bool = False) -> Value:
    """The solution of `a @ x = b`, reading only one triangle of `a`."""
    size, found = a.shape[1], []
    for row in reversed(range(size)) if upper else range(size):
        column, left = a.narrow(2, row, 1), b.shape[1] - 1
        x = b.narrow(1, left if upper else 0, 1)
        found.append(x := x if unit_diagonal else x / column.narrow(1, row, 1))
        if left:
            b = b.narrow(1, 0 if upper else 1, left)
            b = b - column.narrow(1, 0 if upper else row + 1, left) * x
    return concat(found[::-1] if upper else found, 1)


def _with_info(x: Value, failed: Value, check_errors: bool) -> tuple[Value, Value]:
    """A result, and the number of the first row that failed in each matrix, or zero."""
    if check_errors:
        raise Unsupported("TOSA cannot raise the error that check_errors=True asks for")
    x = x.reshape(*call().shape)
    first = failed.pad_axis(1, 1, 0).cast(DType.FP32).apply(Op.ARGMAX, axis=1)
    traced = call().node.meta["val"]
    shape = () if isinstance(traced, torch.Tensor) else traced[1].shape
    return x, first.reshape(-1).narrow(0, 0, math.prod(shape)).reshape(*shape)


def _solved(a: Value, b: Value) -> tuple[Value, Value]:
    """The solutions, and which pivots are zero."""
    size, elimination = a.shape[1], _eliminated(concat([a, b], 2))
    triangle, right = (
        elimination.rows.narrow(2, 0, size),
        elimination.rows.narrow(2, size, b.shape[2]),
    )
    return _substituted(triangle, right, upper=True), elimination.pivots.eq(0)


@lowers(aten.linalg_det.default, aten.det.default)
def det(a: Value) -> Value:
    _, pivots, parity = _eliminated(_matrices(a))
    return (pivots.reduce(Op.REDUCE_PRODUCT, [1]).without([1]) * parity).reshape(*call().shape)


@lowers(aten.linalg_slogdet.default, aten.slogdet.default)
def slogdet(a: Value) -> tuple[Value, Value]:
    _, pivots, parity = _eliminated(_matrices(a))
    signs = sign(pivots).reduce(Op.REDUCE_PRODUCT, [1]).without([1]) * parity
    return signs.reshape(*call().shape), log(abs(pivots)).sum(1).reshape(*call().shape)


@lowers(aten.logdet.default)
def logdet(a: Value) -> Value:
    signs, logarithm = slogdet(a)
    return select(signs < 0, math.nan, logarithm)


@lowers(aten.linalg_inv_ex.default)
def inverse_with_info(a: Value, *, check_errors: bool = False) -> tuple[Value, Value]:
    a = _matrices(a)
    return _with_info(*_solved(a, _identity_like(a)), check_errors)


@lowers(aten.linalg_inv.default, aten.inverse.default)
def inverse(a: Value) -> Value:
    return inverse_with_info(a)[0]


def _transposed(x: Value) -> Value:
    return x.move(-1, -2)


def _left_system(a: Value, b: Value, left: bool) -> tuple[Value, Value]:
    """Both with one batch axis. `x @ a = b` is transposed, to put `a` on the left."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (_matrices(x if left else _transposed(x), batch) for x in (a, b))
    return a, b


@lowers(aten.linalg_solve_ex.default)
def solve_with_info(
    a: Value, b: Value, *, left: bool = True, check_errors: bool = False
) -> tuple[Value, Value]:
    is_vector = b.rank == 1 or b.shape == a.shape[:-1]
    b = b.unsqueeze(-1) if is_vector else b
    if 1 in call().wanted and np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) != a.shape[:-2]:
        raise Unsupported("it reports on matrices that are broadcast")
    x, failed = _solved(*_left_system(a, b, left))
    return _with_info(x if left else _transposed(x), failed, check_errors)


@lowers(aten.linalg_solve.default)
def solve(a: Value, b: Value, *, left: bool = True) -> Value:
    return solve_with_info(a, b, left=left)[0]


@lowers(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Value, b: Value, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    x = _substituted(*_left_system(a, b, left), upper == left, unitriangular)
    return (x if left else _transposed(x)).reshape(*call().shape)


@lowers(aten.triangular_solve.default)
def triangular_solve(
    b: Value, a: Value, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Value, Value]:
    used = _transposed(a) if transpose else a
    x = solve_triangular(used, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@lowers(aten.linalg_cholesky_ex.default)
def cholesky_with_info(
    a: Value, *, upper: bool = False, check_errors: bool = False
) -> tuple[Value, Value]:
    rest, columns, pivots = _matrices(_transposed(a) if upper else a), [], []
    for done in range(a.shape[-1]):
        column = rest.narrow(2, 0, 1)
        pivots.append(column.narrow(1, 0, 1))
        column = column / root(pivots[-1])
        columns.append(column.pad_axis(1, done, 0))
        if rest.shape[1] > 1:
            below = _without_first(column, 1)
            rest = _without_first(rest, 1, 2) - below * _transposed(below)
    lower = concat(columns, 2)
    return _with_info(
        _transposed(lower) if upper else lower, ~(concat(pivots, 1) > 0), check_errors
    )


@lowers(aten.linalg_cholesky.default, aten.cholesky.default)
def cholesky(a: Value, upper: bool = False) -> Value:
    return cholesky_with_info(a, upper=upper)[0]


@lowers(aten.cholesky_solve.default)
def cholesky_solve(b: Value, factor: Value, upper: bool = False) -> Value:
    lower, b = _left_system(_transposed(factor) if upper else factor, b, left=True)
    halfway = _substituted(lower, b, upper=False)
    return _substituted(_transposed(lower), halfway, upper=True).reshape(*call().shape)


@lowers(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Value, upper: bool = False) -> Value:
    return cholesky_solve(_identity_like(factor), factor, upper)
