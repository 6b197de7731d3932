"""Moves scale between a convolution's input and its weights, by the error that each would add.

RESCALE has a multiplier for each channel, so a tensor that only convolutions read can have a scale
for each channel at no cost: the convolutions take those scales into their weights.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from quantizer.calibration.ranges import clipped, drift, headroom
from quantizer.calibration.summary import Summary
from quantizer.grids import Grid
from quantizer.tuning import TUNING
from tosa_ref import Array, Node
from tosa_ref.ir.operators import Op

# Noise is estimated from about this many of a convolution's output channels.
_SAMPLED_OUTPUTS = 48
# The candidates for a channel's scale are range**a / gain**b, with these exponents.
_POWERS = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class _Sensitivity:
    """What noise in each input channel, or in the weights, does to a convolution's output."""

    gain: Array
    """For each input channel, the output noise power that unit noise in it causes."""
    max_weights: Array | None
    """The largest weight, as [output, input channel]. It is None for a depthwise layer."""
    taps: int

    @classmethod
    def of(cls, conv: Node) -> "_Sensitivity":
        weight = conv.inputs[1].array
        if conv.op == Op.DEPTHWISE_CONV2D:
            return cls(np.square(weight).sum((0, 1, 3)) / weight.shape[2], None, 1)
        rows = weight[:: max(1, len(weight) // _SAMPLED_OUTPUTS)]
        rows = rows.reshape(len(rows), -1, weight.shape[-1])
        return cls(np.square(rows).sum(1).mean(0), np.abs(rows).max(1), rows.shape[1])


def _likely_maxima(greatest: Array, by_batch: Array) -> Array:
    """Each channel's likely maximum on other data. An outlier in one channel may come in any."""
    greatest, by_batch = np.maximum(greatest, 0), np.maximum(by_batch, 0)
    deviation = np.quantile(by_batch.std(0), TUNING.channel_quantile)
    usual = np.quantile(greatest, TUNING.channel_quantile)
    likely = np.maximum(greatest, usual) + TUNING.channel_margin_deviations * deviation
    # Channels that detect rare features fire in bursts, and new data makes other ones fire.
    bursts = greatest[greatest > TUNING.burst_ratio * np.median(by_batch, 0)]
    if len(bursts) >= TUNING.least_bursting_share * len(greatest):
        likely = np.maximum(likely, min(bursts.max(), TUNING.greatest_burst * usual))
    return np.asarray(np.minimum(likely, greatest.max()))


def _own_margins(summary: Summary) -> Array:
    """How far each channel may go past its own extremes, by how much those vary between batches."""
    tails, _ = summary.tails
    by_batch = np.maximum(-tails[0::2], tails[1::2])
    greatest, typical = by_batch.max(0), np.median(by_batch, 0)
    with np.errstate(all="ignore"):
        spread = np.where(typical > 0, greatest / typical, np.inf)
    spread = np.maximum(spread, np.quantile(spread, 0.75, method="higher"))
    return np.asarray(np.maximum(greatest, 1e-30) * (TUNING.depthwise_margin * spread - 1))


def _typical_rows(sample: Array) -> Array:
    """The sample without its largest rows. A language model's first token dwarfs all the others."""
    energies = np.square(sample).sum(1)
    return np.asarray(sample[energies <= np.quantile(energies, TUNING.typical_row_share)])


class Balance:
    """Estimates the noise in the outputs of the convolutions that read one tensor."""

    def __init__(self, summary: Summary, convs: list[Node], weight_bits: int) -> None:
        assert summary.channel_low is not None and summary.channel_high is not None
        self._summary, self._rows = summary, summary.count // len(summary.channel_low)
        tails, _ = summary.tails
        self._low = -_likely_maxima(-summary.channel_low, -tails[0::2])
        self._high = _likely_maxima(summary.channel_high, tails[1::2])
        # A depthwise layer loses most to uneven channels, and its weights pay nothing for scales.
        self._is_depthwise = all(conv.op == Op.DEPTHWISE_CONV2D for conv in convs)
        if self._is_depthwise:
            margin = _own_margins(summary)
            self._low = np.maximum(self._low, np.minimum(summary.channel_low - margin, 0))
            self._high = np.minimum(self._high, np.maximum(summary.channel_high + margin, 0))
        self._readers = [_Sensitivity.of(conv) for conv in convs]
        sample = _typical_rows(summary.sample) if weight_bits <= 4 else summary.sample
        variance = sample.var(0, dtype=np.float64)
        # A small sample misses a channel that is seldom active, so each is drawn towards the rest.
        usual, lively = np.quantile(variance, (0.75, 0.9))
        self._variance = variance + max(usual / 2, lively / 5)
        self._gain: Array = np.sum([r.gain for r in self._readers], 0, np.float64) + 1e-30
        self._weight_bits = weight_bits
        self._weight_levels = (1 << weight_bits - 1) - 1

    def _interval(self, channel_scales: Array) -> tuple[float, float]:
        return float((self._low / channel_scales).min()), float((self._high / channel_scales).max())

    def _room(self, bits: int) -> float:
        """Beside the weights' noise, a bit of 16 costs nothing, so any channel may drift."""
        usual = headroom(self._summary, bits)
        return usual if bits == 8 else max(usual, drift(self._rows, by_channel=True))

    def _input_noise(self, channel_scales: Array, bits: int) -> float:
        step = Grid.spanning(*self._interval(channel_scales), bits).scale * self._room(bits)
        return float(step**2 / 12 * (self._gain * channel_scales**2).sum())

    def _weight_noise(self, channel_scales: Array) -> float:
        total = 0.0
        for reader in self._readers:
            if reader.max_weights is not None:
                steps = (reader.max_weights * channel_scales).max(1) / self._weight_levels
                total += (
                    np.square(steps).mean()
                    / 12
                    * reader.taps
                    * (self._variance / channel_scales**2).sum()
                )
        # Error-aware rounding removes about half.
        return total / 2

    def needs_16_bits(self) -> bool:
        """Whether 8-bit input noise would matter, beside weight noise and the signal."""
        uniform = np.ones(len(self._gain))
        signal = float((self._gain * self._variance).sum())
        return self._input_noise(uniform, 8) > max(
            TUNING.negligible_beside_weights * self._weight_noise(uniform),
            TUNING.negligible_beside_signal * signal,
        )

    def grid(self, bits: int, by_channel: bool, clamp_ceiling: float, least_top: float) -> Grid:
        """The best grid for the input.

        A finite `clamp_ceiling` is the top of a clamp from zero. No channel's own range is made
        to end below `least_top`.
        """
        channel_scales = np.ones(len(self._gain))
        if by_channel and self._rows >= TUNING.min_rows_for_channel_scales:
            # Each channel's range matters, unless the input has more bits than the weights. Their
            # error then matters more, and it grows with a channel's standard deviation. A depthwise
            # layer's weights have the same error whatever the scales.
            by_range = bits in (8, self._weight_bits) or self._is_depthwise
            sizes = np.maximum(-self._low, self._high) if by_range else np.sqrt(self._variance)
            sizes, gains = (
                np.maximum(v, v.max() * TUNING.least_channel_share + 1e-30, dtype=np.float64)
                for v in (sizes, np.sqrt(self._gain))
            )
            powers = list(product(_POWERS, _POWERS[:-1]))
            if self._weight_bits <= 4 and bits == 16:
                powers = [TUNING.powers_for_4_bits]
            candidates = [sizes**a / gains**b for a, b in powers]
            channel_scales = min(
                candidates, key=lambda s: self._input_noise(s, bits) + self._weight_noise(s)
            )
            channel_scales /= channel_scales.max()
        low, high = (end * self._room(bits) for end in self._interval(channel_scales))
        high = min(high, clamp_ceiling / channel_scales.min())
        if bits == 8:
            weights = self._gain * channel_scales**2
            (low, high), _ = clipped(
                self._summary, (low, high), channel_scales.astype(np.float32), weights
            )
        grid = Grid.spanning(low, high, bits)
        if channel_scales.min() == 1:
            return grid
        least_share = min(least_top / max(-grid.span[0], grid.span[1]), 1)
        if bits == 16 and self._is_depthwise:
            channel_scales = np.minimum(channel_scales * TUNING.depthwise_margin_in_16_bits, 1)
        channel_scales = np.maximum(channel_scales, least_share)
        # A channel that would reach past a clamp stops there, so that saturation does the clamping.
        max_scale = clamp_ceiling / grid.span[1] if grid.span[1] else 1
        return Grid(grid.dtype, grid.scale * np.minimum(channel_scales, max_scale), grid.zero_point)
