"""Rounds weights to integers, with error feedback and bias correction from calibration."""

from dataclasses import dataclass

import numpy as np
import torch

from quantizer.calibration.patches import PatchStatistics
from quantizer.tuning import TUNING
from quantizer.weights.scales import Layer, weight_scales
from tosa_ref import Array

# Weights are rounded about this many at a time, so that the float copies stay in the cache.
_CHUNK_SIZE = 1 << 20
# Error feedback takes this many weights at a time, so that most of its work is matrix products.
_FEEDBACK_STRIDE = 16
# An input's own rounding adds up to this to its variance, in steps.
_ROUNDING_VARIANCE = 0.25


@dataclass(frozen=True)
class IntegerWeights:
    weight: Array
    bias: Array
    scale: Array
    """The scale of each output channel's accumulator and bias."""
    max_accumulator: Array
    """For each output channel, the largest magnitude that any input can sum to."""
    bits: int
    zero_point: int = 0
    channels: range | None = None
    """The input channels that the weights are for, if not all."""


def quantize_weights(layer: Layer, patches: PatchStatistics | None, pinned: bool) -> IntegerWeights:
    """A layer's integer weights and bias. If its input is `pinned`, they round to nearest."""
    outputs = len(layer.weight)
    size = outputs if layer.depthwise else max(32, _CHUNK_SIZE // layer.weight[0].size)
    chunks = [slice(start, start + size) for start in range(0, outputs, size)]
    fit_to_data = patches is not None and patches.rows >= TUNING.min_windows_for_bias
    fit_to_data = fit_to_data and not pinned and layer.own_scales is None
    rounder = _Rounder(layer, patches) if fit_to_data and patches else None
    may_clip = layer.precision.fits_int4 and layer.precision.per_channel
    importance = rounder.importance if rounder and may_clip else None
    scale = np.concatenate([weight_scales(layer, chunk, importance) for chunk in chunks])
    if not layer.precision.per_channel:
        scale[:] = scale.max()

    weight, bias = np.empty(layer.weight.shape, np.int8), layer.bias / scale
    worst_sum = np.empty(outputs)
    for chunk in chunks:
        levels = layer.weight[chunk] * layer.input_scale
        levels *= (1 / scale[chunk, None, None]).astype(np.float32)
        if rounder:
            levels, correction = rounder.round(levels)
            bias[chunk] += correction
        else:
            np.clip(np.rint(levels, out=levels), *layer.levels, out=levels)
        weight[chunk] = levels + layer.zero_point
        worst_sum[chunk] = np.abs(levels).sum((1, 2), np.float64) * layer.max_input
    bias = np.rint(
        np.clip(bias, worst_sum - layer.accumulator_limit, layer.accumulator_limit - worst_sum)
    )
    bits = layer.precision.weight_bits
    return IntegerWeights(weight, bias, scale, worst_sum + np.abs(bias), bits, layer.zero_point)


class _Rounder:
    """Rounds each weight to make up for the errors of those before it, as GPTQ and LDLQ do."""

    def __init__(self, layer: Layer, patches: PatchStatistics) -> None:
        self._patches, self._depthwise = patches, layer.depthwise
        self._max_level = layer.precision.max_weight
        channels = patches.mean.shape[0] * patches.width
        # From real inputs to integer steps, in the order of the blocks.
        scales = layer.input_scale.reshape(-1)
        scales = scales[:: len(scales) // channels] if len(scales) > 1 else scales.repeat(channels)
        inverse_scales = np.tile(1 / scales.reshape(-1, patches.width), patches.taps)
        self._mean = (patches.mean * inverse_scales)[:, None]
        covariance = patches.covariance
        self._feedback: Array | None = None
        self.importance: Array | None = None
        """How much an error in each of an output's weights counts: the variance of its input."""
        # Feedback can more than double a small weight, so any weights at all must be safe.
        cannot_overflow = layer.weight[0].size * 128 * layer.max_input < layer.accumulator_limit / 2
        if covariance is not None:
            # The mean is shrunk towards zero by its own uncertainty, which is high on few windows.
            variance = covariance.diagonal(0, 1, 2) * inverse_scales**2
            variance_of_mean = variance.sum() / (patches.rows - 1)
            self._mean *= max(0, 1 - variance_of_mean / (np.square(self._mean).sum() + 1e-30))
            if not layer.depthwise:
                # A few windows miss an input that is seldom active, so each is drawn to the rest.
                variance = variance + np.quantile(variance, 0.75) / 2
                self.importance = self._as_weights(variance[..., None]).ravel().astype(np.float32)
        enough = patches.rows >= TUNING.min_windows_for_feedback
        if covariance is not None and enough and cannot_overflow and inverse_scales.shape[1] > 1:
            self._feedback = _feedback(
                covariance * inverse_scales[:, None] * inverse_scales[:, :, None], patches.rows
            )

    def round(self, unrounded: Array) -> tuple[Array, Array]:
        """The integer weights, and what to add to the bias so that the mean output is kept."""
        blocks = self._as_blocks(unrounded)
        if self._feedback is None:
            rounded = np.clip(np.rint(blocks), -self._max_level, self._max_level)
        else:
            rounded = self._with_feedback(blocks, self._feedback)
        blocks -= rounded
        by_block = (self._mean @ blocks)[:, 0]
        correction = by_block.ravel() if self._depthwise else by_block.sum(0)
        return self._as_weights(rounded.astype(np.int8)), correction

    def _as_blocks(self, weight: Array) -> Array:
        """The weights as [block, tap and channel, output], to match the patch statistics."""
        taps, width, count = self._patches.taps, self._patches.width, len(self._mean)
        if self._depthwise:
            return weight.reshape(count, -1, taps).transpose(0, 2, 1).copy()
        blocks = torch.from_numpy(weight).reshape(len(weight), -1).T.contiguous().numpy()
        blocks = blocks.reshape(taps, count, width, -1).transpose(1, 0, 2, 3)
        return blocks.reshape(count, taps * width, -1)

    def _as_weights(self, blocks: Array) -> Array:
        taps, width, count = self._patches.taps, self._patches.width, len(self._mean)
        if self._depthwise:
            return blocks.transpose(0, 2, 1).reshape(-1, taps, 1)
        columns = blocks.reshape(count, taps, width, -1).transpose(1, 0, 2, 3)
        rows = torch.from_numpy(columns.reshape(taps * count * width, -1)).T.contiguous()
        return rows.numpy().reshape(-1, taps, count * width)

    def _with_feedback(self, blocks: Array, feedback: Array) -> Array:
        rounded, errors = np.empty_like(blocks), np.empty_like(blocks)
        # A pruned weight takes on no error, since NPUs skip zeros and store them in less room.
        kept = None if blocks.all() else blocks != 0
        for start in range(0, blocks.shape[1], _FEEDBACK_STRIDE):
            run = slice(start, start + _FEEDBACK_STRIDE)
            wanted = blocks[:, run] + feedback[:, run, :start] @ errors[:, :start]
            for offset in range(wanted.shape[1]):
                at = start + offset
                value = (feedback[:, at : at + 1, start:at] @ errors[:, start:at])[:, 0]
                value += wanted[:, offset]
                if kept is not None:
                    value *= kept[:, at]
                np.minimum(np.rint(value, out=value), self._max_level, out=value)
                np.maximum(value, -self._max_level, out=rounded[:, at])
                np.subtract(blocks[:, at], rounded[:, at], out=errors[:, at])
        return rounded


def _feedback(covariance: Array, rows: int) -> Array | None:
    """How much of each earlier weight's error a weight takes on: [block, this, earlier]."""
    matrix = torch.from_numpy(np.ascontiguousarray(covariance[:, ::-1, ::-1], np.float32))
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    diagonal.clamp_(min=TUNING.least_variance_share * diagonal.quantile(0.9, 1, keepdim=True))
    # As Ledoit and Wolf do, discount the correlations by the share that chance would explain.
    size, inverse = matrix.shape[1], 1 / (diagonal + _ROUNDING_VARIANCE)
    observed = (inverse[:, None] @ matrix.square() @ inverse[..., None])[:, 0]
    observed -= (diagonal * inverse).square().sum(1, keepdim=True)
    real_share = (1 - size * (size - 1) / rows / observed.clamp(min=1e-9)).clamp(min=1e-3)
    diagonal.mul_((1 + TUNING.damping) / real_share).add_(_ROUNDING_VARIANCE)
    lower, failures = torch.linalg.cholesky_ex(matrix)
    if failures.any():
        return None
    unit = lower / lower.diagonal(dim1=1, dim2=2)[:, None]
    return np.ascontiguousarray(unit.flip(1, 2).mT.numpy())
