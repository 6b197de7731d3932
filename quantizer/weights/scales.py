"""Chooses the scales of weights, so that no input can overflow the accumulator."""

from dataclasses import dataclass

import numpy as np
import torch

from lowering.build import unbroadcast
from quantizer.precision import Precision
from tosa_ref import Array

# Rounding at most doubles a weight, so the unrounded sum may use just under half the accumulator.
_ACCUMULATOR_SHARE = 0.49
# The shares of an output's largest weight at which its 4-bit weights may saturate.
_CLIPPING_SHARES = 0.87 ** np.arange(8)


@dataclass(frozen=True)
class Layer:
    """A convolution whose input is in integer steps, and the limits of its arithmetic."""

    weight: Array
    """As [output, tap, input channel]. A depthwise layer has one input channel for each output."""
    bias: Array
    input_scale: Array
    """Broadcasts against the weight."""
    max_input: float
    """The largest |integer - zero_point| that the input can hold."""
    accumulator_limit: float
    precision: Precision
    depthwise: bool
    own_scales: Array | None
    """The scale of each weight, if the model brings them quantized."""
    zero_point: int = 0

    @property
    def levels(self) -> tuple[int, int]:
        """The least and the greatest weight, less the zero point. TOSA's int4 has no -8."""
        if self.precision.weight_bits < 8:
            return -self.precision.max_weight, self.precision.max_weight
        return -128 - self.zero_point, 127 - self.zero_point


def weight_scales(layer: Layer, outputs: slice, importance: Array | None) -> Array:
    """The accumulator's scale for some output channels: the input's scale times the weights'.

    `importance` weighs the error in each weight of an output. If given, the largest may saturate.
    """
    magnitudes = np.abs(layer.weight[outputs] * layer.input_scale).reshape(
        len(layer.bias[outputs]), -1
    )
    scale = magnitudes.max(1).astype(np.float64) / layer.precision.max_weight
    if layer.own_scales is not None:
        scale = _kept_scales(layer, outputs, scale)
    elif importance is not None:
        scale *= _best_clipping(magnitudes, scale, importance, layer.precision.max_weight)
    worst_sum = magnitudes.sum(1, dtype=np.float64) * layer.max_input + np.abs(layer.bias[outputs])
    return np.asarray(
        np.maximum(
            np.maximum(scale, worst_sum / (_ACCUMULATOR_SHARE * layer.accumulator_limit)), 1e-30
        )
    )


def _best_clipping(magnitudes: Array, scale: Array, importance: Array, max_level: int) -> Array:
    """For each output, the share of its largest weight at which saturating gives least error."""
    levels = torch.from_numpy(magnitudes / np.maximum(scale, 1e-30).astype(np.float32)[:, None])
    weights, errors = torch.from_numpy(importance), []
    for share in _CLIPPING_SHARES:
        rounded = (levels / share).round_().clamp_(max=max_level)
        errors.append(rounded.mul_(share).sub_(levels).square_() @ weights)
    return np.asarray(_CLIPPING_SHARES[torch.stack(errors).argmin(0).numpy()])


def _kept_scales(layer: Layer, outputs: slice, fallback: Array) -> Array:
    """The model's own scale for each output that has just one, and whose integers fit."""
    assert layer.own_scales is not None
    given, count = layer.own_scales[outputs], len(fallback)
    scales = (unbroadcast(given) * layer.input_scale).astype(np.float64)
    scales = np.broadcast_to(scales, (count, *scales.shape[1:])).reshape(count, -1)
    with np.errstate(all="ignore"):
        levels = np.rint(layer.weight[outputs] / given).reshape(count, -1)
    # PyTorch's 4-bit weights go down to -8, which saturates at TOSA's -7.
    low, high = layer.levels
    fits = (levels.min(1) >= low - (layer.precision.weight_bits < 8)) & (levels.max(1) <= high)
    return np.where(fits & (np.ptp(scales, axis=1) == 0), scales[:, 0], fallback)
