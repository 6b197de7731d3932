"""What each composite computes in float. Calibration and the search's gradients both run these."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowering.composites import Composite
from quantizer.chains import Chain
from quantizer.patterns.angles import wrapped
from tosa_ref import Array

# A function's slope is taken over this share of its input, and over more than that near zero.
_SLOPE_STEP, _NEAR_ZERO = 2.0**-9, 2.0**-4


def as_tensor(array: Array) -> Tensor:
    """A view if there can be one. Nothing here writes to it, so it may be read-only."""
    array = np.asarray(array)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array if min(array.strides, default=0) >= 0 else array.copy())


def with_gradient_of(stand_in: Tensor, value: Tensor) -> Tensor:
    return value + (stand_in - stand_in.detach()).nan_to_num()


class _Function(torch.autograd.Function):
    """A chain, which keeps only its input for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, chain: Chain) -> Tensor:
        value = as_tensor(chain(x.detach().numpy()))
        context.chain = chain
        context.save_for_backward(x, value)
        return value

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # A slope over a short step is finite even at a jump, or where a branch of `where` is NaN.
        x, value = (saved.detach() for saved in context.saved_tensors)
        step = x.abs().add_(_NEAR_ZERO).mul_(_SLOPE_STEP)
        slope = (as_tensor(context.chain((x + step).numpy())) - value).div_(step)
        return slope.nan_to_num_(0, 0, 0).mul_(gradient), None


def _angle(n: Tensor, frequencies: Array, offsets: Array) -> Tensor:
    return as_tensor(wrapped(n.numpy() * frequencies + offsets)).float()


def _norm(x: Tensor, axes: tuple[int, ...], eps: float, center: bool) -> Tensor:
    if center and axes == (x.dim() - 1,):
        return torch.layer_norm(x, x.shape[-1:], eps=eps)
    x = x - x.mean(axes, keepdim=True) if center else x
    return x * (x.square().mean(axes, keepdim=True) + eps).rsqrt()


def _steps(x: Tensor, scale: float, zero_point: int, low: int, high: int) -> Tensor:
    """The integers of a pinned grid, less its zero point."""
    steps = np.rint(x.detach().numpy() / np.float32(scale))
    return as_tensor(np.clip(steps, low - zero_point, high - zero_point))


def _pin(x: Tensor, **grid: Any) -> Tensor:
    value = _steps(x, **grid) * float(np.float32(grid["scale"]))
    return with_gradient_of(x, value) if x.requires_grad else value


IN_PYTORCH: dict[str, Callable[..., Tensor]] = {
    Composite.ANGLE: _angle,
    Composite.FMOD: lambda a, b: a.detach().fmod(b.detach()),
    Composite.FUNCTION: lambda x, chain: _Function.apply(x, chain),  # type: ignore[no-untyped-call]
    Composite.MEAN: lambda x, axes: x.mean(axes, keepdim=True),
    Composite.NORM: _norm,
    Composite.ORDER: lambda x, count, descending: x.argsort(stable=True, descending=descending)[
        :, :count
    ].int(),
    Composite.PIN: _pin,
    Composite.PRELU: lambda x, slopes: x.where(x >= 0, x * as_tensor(slopes)),
    Composite.QUANTIZE: lambda x, **grid: (_steps(x, **grid) + grid["zero_point"]).int(),
    Composite.SOFTMAX: lambda x, axis, log: (x.log_softmax if log else x.softmax)(axis),
}
"""Each takes the operands and then the attributes."""


def _on_arrays(function: Callable[..., Tensor]) -> Callable[..., Array]:
    return lambda *arrays, **attrs: function(*map(as_tensor, arrays), **attrs).numpy()


KERNELS: dict[str, Callable[..., Any]] = {
    op: _on_arrays(function) for op, function in IN_PYTORCH.items()
}
"""The same, for the interpreter."""
