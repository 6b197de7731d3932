"""Modules that round as the program does, and pass gradients straight through the rounding."""

from typing import Any

import torch
from torch import Tensor, nn

from quantizer import Grid, Precision
from tosakit.compiling.layer_weights import LayerWeights

# A weight starts this near to the integer that calibration chose, so that it rounds to that.
_MAX_FIRST_ERROR = 0.45


def _straight_through(value: Tensor, rounded: Tensor) -> Tensor:
    return rounded.detach() + (value - value.detach())


class ActivationRounding(nn.Module):
    """Rounds to a grid, whose channels lie along `axis`. What saturates gets no gradient.

    `gain` and `shift` are for a tensor that the program rounds before it applies them.
    """

    step: Tensor
    shift: Tensor

    def __init__(self, grid: Grid, axis: int, gain: Any = 1.0, shift: Any = 0.0) -> None:
        super().__init__()
        step = (torch.tensor(grid.scale) * gain).float()
        step = step.reshape(-1, *[1] * (-1 - axis)) if step.dim() else step
        self.register_buffer("step", step.where(step != 0, 1), persistent=False)
        self.register_buffer("shift", torch.as_tensor(shift).clone(), persistent=False)
        self.low, self.high = (end - grid.zero_point for end in grid.dtype.limits)

    def forward(self, x: Tensor) -> Tensor:
        levels = ((x.float() - self.shift) / self.step).clamp(self.low - 0.5, self.high + 0.5)
        levels = _straight_through(levels, levels.round().clamp(self.low, self.high))
        return (levels * self.step + self.shift).to(x.dtype)


class WeightRounding(nn.Module):
    """Rounds a layer's weights, on a scale that follows their largest. Zeros stay zero.

    The largest weight always gets the largest integer, so the compiler finds the same integers
    when it rounds the result to nearest, whatever batch norm is then folded in.
    """

    factors: Tensor
    """From each weight to its integer, as they were before training."""
    bias_correction: Tensor

    def __init__(self, layer: LayerWeights, precision: Precision) -> None:
        super().__init__()
        gains = layer.gains()
        factors = torch.where(layer.rows != 0, gains / layer.scales, 0)
        self.register_buffer("factors", layer.restored(factors).float(), persistent=False)
        self.register_buffer("bias_correction", torch.zeros(len(factors)))
        self.max_level = precision.max_weight
        shared = None if not precision.per_channel else layer.product.output_axis
        self.axes = [axis for axis in range(self.factors.dim()) if axis != shared]

    def start_from(self, layer: LayerWeights, weight: Tensor) -> None:
        """Move the weights just enough that they round as calibration chose."""
        chosen = layer.restored(layer.levels).float()
        errors = (weight * self.factors - chosen).clamp(-_MAX_FIRST_ERROR, _MAX_FIRST_ERROR)
        levels = (chosen + errors).clamp(-self.max_level, self.max_level)
        weight.copy_(torch.where(self.factors != 0, levels / self.factors, weight))
        gains = layer.gains((1, 2))
        if layer.bias_correction is not None:
            # Factors that differ by input channel come from before the layer, and miss its bias.
            correction = layer.bias_correction / (gains.flatten() if layer.differs_by(gains) else 1)
            self.bias_correction.copy_(correction.nan_to_num(0, 0, 0))

    def forward(self, weight: Tensor) -> Tensor:
        with torch.no_grad():
            levels, kept = weight * self.factors, self.factors != 0
            scale = (levels.abs().amax(self.axes, keepdim=True) / self.max_level).clamp(min=1e-30)
            rounded = torch.where(kept, (levels / scale).round() * scale / self.factors, 0)
        return _straight_through(weight * kept, rounded.to(weight.dtype))

    def corrected(self, bias: Tensor | None) -> Tensor:
        return self.bias_correction if bias is None else bias + self.bias_correction


class Dropout(nn.Module):
    """The model was traced in evaluation mode, so its dropout is switched back on by this."""

    def __init__(self, name: str, probability: float) -> None:
        super().__init__()
        self.name, self.probability = name, probability

    def forward(self, x: Tensor) -> Any:
        return getattr(torch, self.name)(x, self.probability, self.training)
