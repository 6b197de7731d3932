"""Chooses the scales of weights, so that no input can overflow the accumulator."""

from dataclasses import dataclass

import numpy as np

from lowering.build import unbroadcast
from quantizer.precision import Precision
from tosa_ref import Array

# Rounding at most doubles a weight, so the unrounded sum may use just under half the accumulator.
_ACCUMULATOR_SHARE = 0.49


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


def weight_scales(layer: Layer, outputs: slice, max_level: int) -> Array:
    """The accumulator's scale for some output channels: the input's scale times the weights'."""
    magnitudes = np.abs(layer.weight[outputs] * layer.input_scale).reshape(
        len(layer.bias[outputs]), -1
    )
    scale = magnitudes.max(1).astype(np.float64) / max_level
    if layer.own_scales is not None:
        scale = _kept_scales(layer, outputs, max_level, scale)
    worst_sum = magnitudes.sum(1, dtype=np.float64) * layer.max_input + np.abs(layer.bias[outputs])
    return np.asarray(
        np.maximum(
            np.maximum(scale, worst_sum / (_ACCUMULATOR_SHARE * layer.accumulator_limit)), 1e-30
        )
    )


def _kept_scales(layer: Layer, outputs: slice, max_level: int, fallback: Array) -> Array:
    """The model's own scale for each output that has just one, and whose integers fit."""
    assert layer.own_scales is not None
    given, count = layer.own_scales[outputs], len(fallback)
    scales = (unbroadcast(given) * layer.input_scale).astype(np.float64)
    scales = np.broadcast_to(scales, (count, *scales.shape[1:])).reshape(count, -1)
    with np.errstate(all="ignore"):
        levels = np.rint(layer.weight[outputs] / given).reshape(count, -1)
    # TOSA's int8 weights go down to -128, but its int4 weights only to -7.
    fits = (levels.min(1) >= -max_level - (max_level == 127)) & (levels.max(1) <= max_level)
    return np.where(fits & (np.ptp(scales, axis=1) == 0), scales[:, 0], fallback)
