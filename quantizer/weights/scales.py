"""Integer weights: scales that cannot overflow, error-aware rounding and bias correction."""

from dataclasses import dataclass

import numpy as np
import torch

from lowering.build import unbroadcast
from quantizer.calibration.patches import PatchStatistics
from quantizer.precision import Precision
from tosa_ref import Array

# Weights are [output, tap, input channel]. A depthwise one has one input channel for each output.
_CHUNK = 1 << 20
_MIN_ROWS_FOR_MEAN, _MIN_ROWS_FOR_COVARIANCE = 2, 64
_RUN = 16


@dataclass(frozen=True)
class Layer:
    """A convolution whose input is in integer steps, and the limits of its arithmetic."""

    weight: Array
    bias: Array
    input_scale: Array
    """Broadcasts against the weight."""
    input_peak: float
    accumulator: float
    precision: Precision
    depthwise: bool
    own_scales: Array | None
    """The scale of each weight, if the model brings them quantized."""


@dataclass(frozen=True)
class IntegerWeights:
    weight: Array
    bias: Array
    scale: Array
    peak: Array


def quantize_weights(layer: Layer, patches: PatchStatistics | None, pinned: bool) -> IntegerWeights:
    outputs = len(layer.weight)
    top = (1 << layer.precision.weight_bits - 1) - 1
    # In pieces, so that the float copies are small and stay in the cache.
    size = outputs if layer.depthwise else max(32, _CHUNK // layer.weight[0].size)
    pieces = [slice(start, start + size) for start in range(0, outputs, size)]
    scale = np.concatenate([_scales(layer, piece, top) for piece in pieces])
    if not layer.precision.per_channel:
        scale[:] = scale.max()
    usable = patches is not None and patches.rows >= _MIN_ROWS_FOR_MEAN
    usable = usable and not pinned and layer.own_scales is None
    rounder = _Rounder(layer, patches, top) if usable and patches else None

    weight, bias = np.empty(layer.weight.shape, np.int8), layer.bias / scale
    for piece in pieces:
        exact = layer.weight[piece] * layer.input_scale
        exact *= (1 / scale[piece, None, None]).astype(np.float32)
        if rounder:
            weight[piece], correction = rounder.round(exact)
            bias[piece] += correction
        else:
            weight[piece] = np.clip(np.rint(exact, out=exact), -top - 1, top, out=exact)
    reach = np.abs(weight.reshape(outputs, -1)).view(np.uint8).sum(1, np.int64) * layer.input_peak
    bias = np.rint(np.clip(bias, reach - layer.accumulator, layer.accumulator - reach))
    return IntegerWeights(weight, bias, scale, reach + np.abs(bias))


def _scales(layer: Layer, piece: slice, top: int) -> Array:
    sizes = np.abs(layer.weight[piece] * layer.input_scale).reshape(len(layer.bias[piece]), -1)
    scale = sizes.max(1).astype(np.float64) / top
    if layer.own_scales is not None:
        scale = _kept_scales(layer, piece, top, scale)
    # Rounding at most doubles a weight, and half the accumulator is left for that.
    reach = sizes.sum(1, dtype=np.float64) * layer.input_peak + np.abs(layer.bias[piece])
    return np.asarray(np.maximum(np.maximum(scale, reach / (0.49 * layer.accumulator)), 1e-30))


def _kept_scales(layer: Layer, piece: slice, top: int, otherwise: Array) -> Array:
    """The model's own scale for each output that has just one, and whose integers fit."""
    assert layer.own_scales is not None
    own, count = layer.own_scales[piece], len(otherwise)
    scales = (unbroadcast(own) * layer.input_scale).astype(np.float64)
    scales = np.broadcast_to(scales, (count, *scales.shape[1:])).reshape(count, -1)
    with np.errstate(all="ignore"):
        levels = np.rint(layer.weight[piece] / own).reshape(count, -1)
    fits = (levels.min(1) >= -top - (top == 127)) & (levels.max(1) <= top)
    return np.where(fits & (np.ptp(scales, axis=1) == 0), scales[:, 0], otherwise)


class _Rounder:
    """Rounds each weight to make up for the errors of those before it, as GPTQ and LDLQ do."""

    def __init__(self, layer: Layer, patches: PatchStatistics, top: int) -> None:
        self._patches, self._top, self._depthwise = patches, top, layer.depthwise
        channels = patches.mean.shape[0] * patches.width
        # From real inputs to integer steps, in the order of the blocks.
        scales = layer.input_scale.reshape(-1)
        scales = scales[:: len(scales) // channels] if len(scales) > 1 else scales.repeat(channels)
        steps = np.tile(1 / scales.reshape(-1, patches.width), patches.taps)
        self._mean = (patches.mean * steps)[:, None]
        covariance, test = patches.covariance, patches.test
        self._test = None if test is None else test * steps[:, None]
        self._feedback: Array | None = None
        # Feedback may move a small weight by more than the accumulator's room allows for.
        roomy = layer.weight[0].size * 128 * layer.input_peak < layer.accumulator / 2
        if covariance is not None:
            # A mean of few rows is trusted as far as it stands out from its own uncertainty.
            doubt = (covariance.diagonal(0, 1, 2) * steps**2).sum() / (patches.rows - 1)
            self._mean *= max(0, 1 - doubt / (np.square(self._mean).sum() + 1e-30))
        enough = test is not None and patches.rows >= _MIN_ROWS_FOR_COVARIANCE
        if covariance is not None and enough and roomy and steps.shape[1] > 1:
            self._feedback = _feedback(
                covariance * steps[:, None] * steps[:, :, None], patches.rows
            )

    def round(self, exact: Array) -> tuple[Array, Array]:
        """The integer weights, and what to add to the bias so that the mean output is kept."""
        blocks = self._as_blocks(exact)
        rounded = None
        if self._feedback is not None:
            rounded = self._with_feedback(blocks, self._feedback)
            if self._test is not None:
                # Measured once, on windows that the covariance has not seen.
                few = blocks[:, :, :64]
                if self._error(few - rounded[:, :, :64]) >= self._error(few - np.rint(few)):
                    rounded = self._feedback = None
                self._test = None
        if rounded is None:
            rounded = np.rint(blocks)
        blocks -= rounded
        correction = self._per_output(self._mean @ blocks)[0]
        return self._as_weights(rounded.astype(np.int8)), correction

    def _as_blocks(self, weight: Array) -> Array:
        """[block, tap and channel, output]"""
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

    def _per_output(self, by_block: Array) -> Array:
        if self._depthwise:
            return by_block.transpose(1, 0, 2).reshape(by_block.shape[1], -1)
        return np.asarray(by_block.sum(0))

    def _error(self, residual: Array) -> float:
        return float(np.square(self._per_output(self._test @ residual)).sum())

    def _with_feedback(self, blocks: Array, feedback: Array) -> Array:
        rounded, errors = np.empty_like(blocks), np.empty_like(blocks)
        for start in range(0, blocks.shape[1], _RUN):
            run = slice(start, start + _RUN)
            wanted = blocks[:, run] + feedback[:, run, :start] @ errors[:, :start]
            for offset in range(wanted.shape[1]):
                at = start + offset
                value = (feedback[:, at : at + 1, start:at] @ errors[:, start:at])[:, 0]
                value += wanted[:, offset]
                np.minimum(np.rint(value, out=value), self._top, out=value)
                np.maximum(value, -self._top, out=rounded[:, at])
                np.subtract(blocks[:, at], rounded[:, at], out=errors[:, at])
        return rounded


def _feedback(covariance: Array, rows: int) -> Array | None:
    """How much of each earlier weight's error a weight takes on: [block, this, earlier]."""
    matrix = torch.from_numpy(np.ascontiguousarray(covariance[:, ::-1, ::-1], np.float32))
    diagonal = matrix.diagonal(dim1=1, dim2=2)
    # Few rows give a noisy covariance, which is trusted less. A quarter step is rounding noise.
    diagonal += diagonal.clamp(min=0) * (0.01 + 0.5 * matrix.shape[1] / rows) + 0.25
    lower, failures = torch.linalg.cholesky_ex(matrix)
    if failures.any():
        return None
    unit = lower / lower.diagonal(dim1=1, dim2=2)[:, None]
    return np.ascontiguousarray(unit.flip(1, 2).mT.numpy())
