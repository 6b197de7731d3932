"""Rounds activations as the program does, and passes gradients straight through the rounding."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from quantizer import Grid


class ActivationGrid(NamedTuple):
    """real = level * step + shift, where each has one value, or one for each channel of `axis`."""

    step: tuple[float, ...]
    shift: tuple[float, ...]
    low: int
    high: int
    axis: int
    """Counted from the end."""

    @classmethod
    def of(cls, grid: Grid, axis: int, gain: Any = 1.0, shift: Any = 0.0) -> Self:
        """`gain` and `shift` are for a tensor that the program rounds before it applies them."""
        step = np.ravel(grid.scale) * np.ravel(gain)
        step, shift = np.where(step != 0, step, 1).tolist(), np.ravel(shift).tolist()
        low, high = (int(end - grid.zero_point) for end in grid.dtype.limits)
        return cls(tuple(step), tuple(shift), low, high, axis if len(step + shift) > 2 else -1)

    @property
    def per_channel(self) -> bool:
        return len(self.step) > 1 or len(self.shift) > 1


def rounded(x: Tensor, grids: Sequence[ActivationGrid], headroom: float = 1) -> Tensor:
    """Round to each grid in turn, whose range `headroom` widens. What saturates has no gradient."""
    for grid in grids:
        if x.requires_grad and torch.is_grad_enabled():
            x = _StraightThrough.apply(x, grid, headroom)  # type: ignore[no-untyped-call]
        else:
            x, _ = _on_grid(x, grid, headroom)
    return x


def round_in_place(x: Tensor, grids: Sequence[ActivationGrid], headroom: float = 1) -> None:
    """For a tensor that an operator writes, and that the model may hold under other names."""
    for grid in grids:
        # Autograd does not see a write through `data`, so an operator may have saved its result.
        _, inside = _on_grid(x.data, grid, headroom, in_place=True)
        if x.grad_fn is not None:
            x.register_hook(lambda gradient, inside=inside: _masked(gradient, inside))


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, grid: ActivationGrid, headroom: float) -> Tensor:
        result, inside = _on_grid(x, grid, headroom)
        context.save_for_backward(inside)
        return result

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return _masked(gradients[0], *context.saved_tensors), None, None


def _masked(gradient: Tensor | None, inside: Tensor) -> Tensor | None:
    # On a CPU, a product of two types is slower than converting first.
    return None if gradient is None else inside.to(gradient.dtype).mul_(gradient)


def _on_grid(
    x: Tensor, grid: ActivationGrid, headroom: float, in_place: bool = False
) -> tuple[Tensor, Tensor]:
    """The rounded tensor, and a byte for each element that is 1 unless it saturated."""
    step, shift = (_along(values, grid.axis, x.device) for values in (grid.step, grid.shift))
    is_shifted = any(grid.shift)
    # Half precision cannot hold every level.
    real = x.to(torch.promote_types(x.dtype, torch.float32))
    levels = ((real - shift if is_shifted else real) / step).round_()
    limits = round(grid.low * headroom), round(grid.high * headroom)
    result = torch.clamp(levels, *limits, out=real if in_place or real is not x else None)
    # On a CPU, comparing in place and then narrowing is much faster than making booleans.
    inside = levels.eq_(result).to(torch.int8)
    result.mul_(step)
    if is_shifted:
        result.add_(shift)
    return x.copy_(result) if in_place and result is not x else result.to(x.dtype), inside


@lru_cache(maxsize=4096)
def _along(values: tuple[float, ...], axis: int, device: torch.device) -> Tensor | float:
    if len(values) == 1:
        return values[0]
    return torch.tensor(values, dtype=torch.float32).reshape(-1, *[1] * (-1 - axis)).to(device)
