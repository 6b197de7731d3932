"""The TOSA forms of weights that a model brings quantized: with a zero point, or in groups."""

from dataclasses import replace

import numpy as np

from lowering.build import unbroadcast
from quantizer.precision import Precision
from quantizer.weights.scales import Layer
from tosa_ref import Array

# Each group has a bias and a multiplier for each output, so smaller ones would save no room.
_MIN_GROUP_SIZE = 32


def with_zero_point(layer: Layer) -> Layer:
    """The layer with a zero point that brings all of its own integers into int8, if one does."""
    if layer.own_scales is None or layer.precision.weight_bits < 8:
        return layer
    low, high = _integer_range(layer.weight, layer.own_scales)
    if high - low > 255 or not -255 <= low <= 0 <= high:
        return layer
    return replace(layer, zero_point=int(np.clip(0, -128 - low, 127 - high)))


def four_bit_group_size(weight: Array, scales: Array) -> int | None:
    """How many input channels share a scale, if the weights have 4 bits and several such groups.

    Both arrays are laid out as [output, tap, input channel].
    """
    distinct, channels = unbroadcast(scales), weight.shape[2]
    starts = np.flatnonzero((distinct[..., 1:] != distinct[..., :-1]).any((0, 1))) + 1
    size = int(np.gcd.reduce([channels, *starts]))
    if not _MIN_GROUP_SIZE <= size < channels or np.ptp(distinct, axis=1).any():
        return None
    low, high = _integer_range(weight, scales)
    return size if low >= -8 and high <= 7 else None


def group_of(layer: Layer, channels: range) -> Layer:
    """The part of a layer that reads one group. The first has the bias."""
    assert layer.own_scales is not None
    return replace(
        layer,
        weight=layer.weight[..., channels],
        own_scales=layer.own_scales[..., channels],
        bias=layer.bias * (channels.start == 0),
        precision=Precision(weight_bits=4),
    )


def _integer_range(weight: Array, scales: Array) -> tuple[float, float]:
    """The least and the greatest of the model's own integers, less their zero points."""
    with np.errstate(all="ignore"):
        levels = np.rint(np.nan_to_num(weight / scales))
    return float(levels.min()), float(levels.max())
