"""Tensors of one value, and padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lowering.frontend.importer import UNINITIALIZED
from lowering.frontend.torch_operators import aten
from lowering.ops.logic import as_result
from lowering.ops.taking import take
from lowering.registry import call, lowers
from lowering.value import Operand, Value


def _filled(fill: Operand) -> Value | torch.Tensor:
    """A known fill gives a constant tensor, so that what depends on it folds too."""
    if isinstance(fill, Value):
        return as_result(fill).expand(*call().shape)
    return torch.full((), fill, dtype=call().node.meta["val"].dtype).expand(call().shape)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero.default, *UNINITIALIZED)
def zeros(*_: Any, **__: Any) -> Value | torch.Tensor:
    return _filled(0)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(*_: Any, **__: Any) -> Value | torch.Tensor:
    return _filled(1)


@lowers(aten.full, aten.full_like, aten.fill)
def full(_: Any, fill_value: Operand, **__: Any) -> Value | torch.Tensor:
    return _filled(fill_value)


@lowers(aten.new_full.default)
def new_full(x: Value, size: Any, fill_value: float, **_: Any) -> Value | torch.Tensor:
    return _filled(fill_value)


def _padding_by_axis(x: Value, amounts: Sequence[int]) -> list[tuple[int, int]]:
    pairs = list(zip(amounts[::2], amounts[1::2]))
    return [(0, 0)] * (x.rank - len(pairs)) + pairs[::-1]


@lowers(aten.constant_pad_nd.default)
def constant_pad(x: Value, amounts: Sequence[int], value: float = 0) -> Value:
    fill = as_result(value).array
    assert fill is not None
    return x.pad(_padding_by_axis(x, amounts), fill.item())


@lowers(aten.pad.default)
def pad(
    x: Value, amounts: Sequence[int], mode: str = "constant", value: float | None = None
) -> Value:
    if mode == "constant":
        return constant_pad(x, amounts, 0 if value is None else value)
    for axis, (before, after) in enumerate(_padding_by_axis(x, amounts)):
        if mode == "circular":  # Only this mode crops before it pads.
            x = x.pad_axis(axis, min(before, 0), min(after, 0))
            before, after = max(before, 0), max(after, 0)
        last = x.shape[axis] - 1
        positions = np.arange(-before, last + after + 1)
        if mode == "reflect":
            positions = last - abs(last - abs(positions))
        x = take(x, axis, positions % (last + 1) if mode == "circular" else positions.clip(0, last))
    return x


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(x: Value, amounts: Sequence[int]) -> Value:
    return pad(x, amounts, "reflect")


@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(x: Value, amounts: Sequence[int]) -> Value:
    return pad(x, amounts, "replicate")
