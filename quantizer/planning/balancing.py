"""Moves scale between a convolution's input and its weights, by the error that each would add.

RESCALE has a multiplier for each channel, so a tensor that only convolutions read can have a scale
for each channel at no cost: the convolutions take those scales into their weights.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from quantizer.calibration.ranges import clipped, headroom
from quantizer.calibration.statistics import Summary
from quantizer.grids import Grid
from tosa_ref import Array, Node
from tosa_ref.ir.operators import Op

_SAMPLED_OUTPUTS = 48
_MIN_ROWS = 64
# No channel counts as smaller than this share of the largest.
_LEAST_SHARE = 1 / 256
_POWERS = (0.0, 0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class _Reader:
    """What noise in each input channel, or in the weights, does to a convolution's output."""

    gain: Array
    largest: Array | None
    taps: int

    @classmethod
    def of(cls, conv: Node) -> "_Reader":
        weight = conv.inputs[1].array
        if conv.op == Op.DEPTHWISE_CONV2D:
            return cls(np.square(weight).sum((0, 1, 3)) / weight.shape[2], None, 1)
        rows = weight[:: max(1, len(weight) // _SAMPLED_OUTPUTS)]
        rows = rows.reshape(len(rows), -1, weight.shape[-1])
        return cls(np.square(rows).sum(1).mean(0), np.abs(rows).max(1), rows.shape[1])


def _likely_reach(greatest: Array, by_batch: Array) -> Array:
    """How far each channel may go on other data. What one channel did by chance, any may do."""
    greatest = np.maximum(greatest, 0)
    unsteadiness = np.quantile(np.maximum(by_batch, 0).std(0), 0.9)
    likely = np.maximum(greatest, np.quantile(greatest, 0.9)) + 3 * unsteadiness
    return np.asarray(np.minimum(likely, greatest.max()))


class Balance:
    """Estimates the noise in the outputs of the convolutions that read one tensor."""

    def __init__(self, summary: Summary, convs: list[Node], weight_bits: int) -> None:
        assert summary.channel_low is not None and summary.channel_high is not None
        self._summary = summary
        tails, _ = summary.tails
        self._low = -_likely_reach(-summary.channel_low, -tails[0::2])
        self._high = _likely_reach(summary.channel_high, tails[1::2])
        self._readers = [_Reader.of(conv) for conv in convs]
        variance = summary.sample.var(0, dtype=np.float64)
        # A small sample misses a channel that is seldom active, so each is drawn towards the rest.
        self._variance = variance + np.quantile(variance, 0.75) / 2
        self._gain: Array = np.sum([r.gain for r in self._readers], 0, np.float64) + 1e-30
        self._weight_levels = (1 << weight_bits - 1) - 1

    def _interval(self, spread: Array) -> tuple[float, float]:
        return float((self._low / spread).min()), float((self._high / spread).max())

    def _input_noise(self, spread: Array, bits: int) -> float:
        step = Grid.spanning(*self._interval(spread), bits).scale * headroom(
            self._summary.count, bits
        )
        return float(step**2 / 12 * (self._gain * spread**2).sum())

    def _weight_noise(self, spread: Array) -> float:
        total = 0.0
        for reader in self._readers:
            if reader.largest is not None:
                steps = (reader.largest * spread).max(1) / self._weight_levels
                total += (
                    np.square(steps).mean() / 12 * reader.taps * (self._variance / spread**2).sum()
                )
        # Error-aware rounding removes about half.
        return total / 2

    def needs_16_bits(self) -> bool:
        """Whether 8-bit inputs would add noise that counts, beside the weights' and the signal."""
        flat = np.ones(len(self._gain))
        signal = float((self._gain * self._variance).sum())
        return self._input_noise(flat, 8) > max(0.05 * self._weight_noise(flat), 1e-6 * signal)

    def grid(self, bits: int, by_channel: bool, ceiling: float) -> Grid:
        """The best grid for the input. A finite `ceiling` is the top of a clamp from zero."""
        spread = np.ones(len(self._gain))
        rows = self._summary.count // len(spread)
        if by_channel and rows >= _MIN_ROWS:
            # Eight bits are short of range; sixteen only have the weights' error to care for.
            sizes = np.maximum(-self._low, self._high) if bits == 8 else np.sqrt(self._variance)
            sizes, gains = (
                np.maximum(v, v.max() * _LEAST_SHARE + 1e-30, dtype=np.float64)
                for v in (sizes, np.sqrt(self._gain))
            )
            spreads = [sizes**a / gains**b for a, b in product(_POWERS, _POWERS[:-1])]
            spread = min(spreads, key=lambda s: self._input_noise(s, bits) + self._weight_noise(s))
            spread /= spread.max()
        low, high = (end * headroom(self._summary.count, bits) for end in self._interval(spread))
        high = min(high, ceiling / spread.min())
        if bits == 8:
            weights = self._gain * spread**2
            (low, high), _ = clipped(self._summary, (low, high), spread.astype(np.float32), weights)
        grid = Grid.spanning(low, high, bits)
        if spread.min() == 1:
            return grid
        # A channel that would reach past a clamp stops there, so that saturation does the clamping.
        reach = ceiling / grid.span[1] if grid.span[1] else 1
        return Grid(grid.dtype, grid.scale * np.minimum(spread, reach), grid.zero_point)
