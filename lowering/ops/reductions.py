"""Reductions."""

from collections.abc import Sequence

import torch

from lowering.registry import call, lowers
from lowering.value import Value

aten = torch.ops.aten


@lowers(aten.mean.dim, aten.mean.default, promote=True)
def mean(
    x: Value, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: object = None
) -> Value:
    return x.mean(*(dim or range(x.rank))).reshape(*call().shape)
