"""Integer sums of products, computed exactly on floating-point BLAS.

Floats add and multiply whole numbers exactly while no partial sum passes 2**24 (float32) or 2**53
(float64), whatever the order. So a bound on the sum of the products' magnitudes picks the type.
"""

from itertools import pairwise
from typing import Any

import numpy as np

from tosa_ref.ir.dtypes import Array

_FLOAT32_EXACT, _FLOAT64_EXACT = 2**24, 2**53
_PIECES = 16


def centred_range(dtype: np.dtype[Any], zero_point: int) -> tuple[int, int]:
    """How far below and above its zero point a value of this type can be."""
    info = np.iinfo(dtype)
    return zero_point - int(info.min), int(info.max) - zero_point


class Weights:
    """The right-hand side, [..., K, N], of products with values of one type and zero point.

    `matrix` is in the type to compute in, and `runs` splits K into sums that are each exact in it.
    `bound` is at least the magnitude of any whole sum.
    """

    def __init__(
        self, w: Array, zero_point: int, x_type: np.dtype[Any], x_zp: int, split: bool = True
    ) -> None:
        depth = w.shape[-2]
        self.runs, self.bound = [slice(None)], 0
        if w.dtype.kind not in "iu":
            self.matrix = np.require(w, np.float32, "A")
            return
        below, above = centred_range(x_type, x_zp)
        self.bound = depth * max(below, above) * max(centred_range(w.dtype, zero_point))
        if self.bound <= _FLOAT32_EXACT or (split and x_type.itemsize == 1):
            self.matrix = np.subtract(w, zero_point, dtype=np.float32)
            if self.bound <= _FLOAT32_EXACT or self._split(below, above):
                return
        wide = np.float64 if self.bound <= _FLOAT64_EXACT else np.int64
        self.matrix = np.subtract(w, zero_point, dtype=wide)

    def _split(self, below: int, above: int) -> bool:
        """Find runs that suit these very weights, which are seldom near the worst of their type."""
        depth = self.matrix.shape[-2]
        edges = sorted({depth * i // _PIECES for i in range(_PIECES + 1)})
        starts, total = [0], np.zeros(())
        for start, end in pairwise(edges):
            piece = self.matrix[..., start:end, :]
            if (end - start) * 255 > _FLOAT32_EXACT:
                return False
            magnitude, signed = np.abs(piece).sum(-2).astype(np.float64), piece.sum(-2)
            positive, negative = (magnitude + signed) / 2, (magnitude - signed) / 2
            reach = np.stack(
                [above * positive + below * negative, below * positive + above * negative]
            )
            if reach.max(initial=0) > _FLOAT32_EXACT:
                return False
            total = total + reach
            if total.max(initial=0) > _FLOAT32_EXACT:
                starts.append(start)
                total = reach
        self.runs = [slice(*run) for run in pairwise([*starts, depth])]
        return True

    def multiply(self, x: Array, out: Array) -> None:
        """`out = x @ matrix`, where `out` may be of an integer type."""
        if out.dtype == x.dtype:
            np.matmul(x, self.matrix, out=out)
            return
        first, *rest = self.runs
        out[...] = x[..., first] @ self.matrix[..., first, :]
        for run in rest:
            out += (x[..., run] @ self.matrix[..., run, :]).astype(out.dtype)
