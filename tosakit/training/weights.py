"""Rounds a layer's weights as the program does, and keeps them from flipping between integers."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantizer import Precision
from tosakit.compiling.layer_weights import LayerWeights, Product

# A weight starts this near to the integer that calibration chose, so that it rounds to that.
_MAX_FIRST_ERROR = 0.45
# A weight's damping is its pull halfway between two integers, as a multiple of a typical gradient.
# It grows by a step whenever the weight turns back, and fades so that the weight can move on later.
_DAMPING_STEP, _DAMPING_DECAY = 0.05, 0.999
# With a high learning rate, more would throw a weight past its integer.
_MAX_DAMPING = 3.0


class Layer(NamedTuple):
    """A convolution or a linear layer whose weights are rounded in training."""

    product: Product
    shape: tuple[int, ...]
    precision: Precision
    parameter: str | None
    """The model's name for the weights, unless it computes them, as a pruned layer does."""
    is_coarse: bool
    """Whether its weights are coarser than its input. Only then is damping worth its time."""


class WeightRounding(nn.Module):
    """Rounds a layer's weights, on a scale that follows their largest. Zeros stay zero.

    The largest weight always gets the largest integer, so the compiler finds the same integers
    when it rounds the result to nearest, whatever batch norm is then folded in.
    """

    factors: Tensor
    """From each weight to its integer, as they were before training."""
    offset: Tensor | None
    """What moves weights that the model computes to where calibration rounded them."""
    bias_correction: Tensor
    damping: Tensor | None
    """None unless the layer is coarse."""
    integers: Tensor
    """Those of the last training step."""
    last_moves: Tensor
    """Whether each integer last rose or fell."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self.register_buffer("factors", torch.zeros(layer.shape))
        self.register_buffer("offset", None if layer.parameter else torch.zeros(layer.shape))
        self.register_buffer("bias_correction", torch.zeros(layer.shape[layer.product.output_axis]))
        if layer.is_coarse:
            self.register_buffer("damping", torch.zeros(layer.shape))
            self.register_buffer("integers", torch.zeros(layer.shape, dtype=torch.int8))
            self.register_buffer("last_moves", torch.zeros(layer.shape, dtype=torch.int8))
        else:
            self.damping = None
        shared = layer.product.output_axis if layer.precision.per_channel else None
        self.axes = [axis for axis in range(len(layer.shape)) if axis != shared]

    def start_from(self, layer: LayerWeights) -> Tensor:
        """Take calibration's scales, and return the nearest weights that round as it chose."""
        factors = layer.restored(torch.where(layer.rows != 0, layer.gains() / layer.scales, 0))
        self.factors.copy_(factors)
        gains = layer.gains((1, 2))
        if layer.bias_correction is not None:
            # Factors that differ by input channel come from before the layer, and miss its bias.
            correction = layer.bias_correction / (gains.flatten() if layer.differs_by(gains) else 1)
            self.bias_correction.copy_(correction.nan_to_num(0, 0, 0))
        chosen, weight = layer.restored(layer.levels).float(), layer.weight
        errors = (weight * factors - chosen).clamp(-_MAX_FIRST_ERROR, _MAX_FIRST_ERROR)
        largest = self.layer.precision.max_weight
        levels = (chosen + errors).clamp(-largest, largest)
        start = torch.where(factors != 0, levels / factors, weight)
        if self.damping is not None:
            self.integers.copy_(chosen)
        if self.offset is not None:
            self.offset.copy_(start - weight)
        return start

    def forward(self, weight: Tensor) -> Tensor:
        if self.offset is not None:
            weight = weight + self.offset * (weight != 0)
        with torch.no_grad():
            levels = weight * self.factors
            scale = levels.abs().amax(self.axes, keepdim=True) / self.layer.precision.max_weight
            levels /= scale.clamp_(min=1e-30)
        is_training = self.training and weight.requires_grad and torch.is_grad_enabled()
        integers = self.integers_of(levels, is_training)
        rounded = (integers * scale / self.factors.where(self.factors != 0, 1)).to(weight.dtype)
        coarse = None if self.damping is None else (levels, integers)
        gradient = partial(self.gradient, coarse)
        result: Tensor = _Replace.apply(weight, rounded, gradient)  # type: ignore[no-untyped-call]
        return result

    def integers_of(self, levels: Tensor, is_training: bool) -> Tensor:
        """Round to nearest. In training, damp each weight that turns back to its last integer."""
        integers = levels.round()
        if is_training and self.damping is not None:
            moves = (integers - self.integers).sign_()
            turned_back = moves * self.last_moves < 0
            self.damping.mul_(_DAMPING_DECAY).add_(turned_back, alpha=_DAMPING_STEP)
            self.damping.clamp_(max=_MAX_DAMPING)
            self.last_moves.copy_(moves.where(moves != 0, self.last_moves))
            self.integers.copy_(integers)
        return integers

    def gradient(self, coarse: tuple[Tensor, Tensor] | None, of_rounded: Tensor) -> Tensor:
        """Pass the gradient straight through. `coarse` has a coarse layer's levels and integers."""
        gradient = of_rounded * (self.factors != 0)
        if coarse is None:
            return gradient
        levels, integers = coarse
        errors = (levels - integers) * self.factors.sign()
        extra = self.pull(errors, gradient) + self.of_scale(levels, errors, gradient)
        return (gradient + extra).to(of_rounded.dtype)

    def pull(self, errors: Tensor, gradient: Tensor) -> Tensor:
        """Draws each damped weight to its integer, so that the loss stops pushing it over.

        It is measured in its output's own gradients, so the scale of the loss does not matter.
        """
        assert self.damping is not None
        axes = [axis for axis in range(errors.dim()) if axis != self.layer.product.output_axis]
        typical = gradient.float().square().mean(axes, keepdim=True).sqrt()
        return 2 * typical * self.damping * errors

    def of_scale(self, levels: Tensor, errors: Tensor, gradient: Tensor) -> Tensor:
        """The scale's gradient, as in LSQ. It goes to the largest weights, which set the scale."""
        sizes, magnitudes = self.factors.abs(), levels.abs()
        total = (gradient * errors / sizes.where(sizes != 0, 1)).sum(self.axes, keepdim=True)
        is_largest = magnitudes == magnitudes.amax(self.axes, keepdim=True)
        share = -total / (is_largest.sum(self.axes, keepdim=True) * self.layer.precision.max_weight)
        return share * is_largest * levels.sign() * self.factors

    def corrected(self, bias: Tensor | None, weight: Tensor) -> Tensor:
        total = self.bias_correction if bias is None else bias + self.bias_correction
        return total.to(weight.dtype)


class _Replace(torch.autograd.Function):
    """Gives `rounded` in place of `weight`, and has a function compute the weight's gradient."""

    @staticmethod
    def forward(
        context: Any, weight: Tensor, rounded: Tensor, gradient: Callable[[Tensor], Tensor]
    ) -> Tensor:
        context.gradient = gradient
        return rounded.detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return context.gradient(*gradients), None, None
