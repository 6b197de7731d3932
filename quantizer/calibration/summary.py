"""A bounded record of what one tensor held on the calibration data."""

import copy
import math

import numpy as np

from lowering.bounds import Interval, hull, magnitude
from quantizer.tuning import TUNING
from tosa_ref import Array

# In 16 bits, every tensor has at least this many times its calibrated range.
_LEAST_ROOM = 2.0


class Summary:
    """What one tensor held, masks aside. Channels are along its last axis."""

    def __init__(self, by_channel: bool, unmasked: Interval, certain: Interval) -> None:
        """Values outside `certain` are masks. Those outside `unmasked` may be."""
        self.low, self.high = math.inf, -math.inf
        self.count = self.batches = 0
        self.masked = self.holds_nan = False
        self.all_integers = True
        """Whether every value seen in the sample was an integer."""
        self.may_clip = True
        """Whether values near the ends of the range are known to be rare."""
        self.room = _LEAST_ROOM
        """How many times the calibrated range a grid of 16 bits holds."""
        self.covers_held_back = False
        """Whether the range must include every call, and not only those that are fitted to."""
        self._held_back: Summary | None = None
        self.channel_low: Array | None = None
        self.channel_high: Array | None = None
        self.by_channel, self._unmasked = by_channel, unmasked
        self._certain, self._holds_certain_masks = certain, False
        self._doubtful: Interval = (0, 0)
        """The range of the values that were left out as masks, but might not be."""
        self._rows: list[Array] = []
        self._extremes: list[Array] = []

    def add(self, value: Array, random: np.random.Generator) -> None:
        rows = value.reshape(-1, value.shape[-1]) if self.by_channel else value.reshape(-1, 1)
        extremes = _extremes(rows)
        low, high = float(extremes[0].min()), float(extremes[1].max())
        least, greatest = self._unmasked
        if not least < low <= high < greatest:
            self.holds_nan |= math.isnan(low)
            masks = (rows <= least) | (rows >= greatest)
            self.masked |= bool(masks.any())
            certain = (rows <= self._certain[0]) | (rows >= self._certain[1])
            self._holds_certain_masks |= bool(certain.any())
            if len(doubtful := rows[masks & ~certain]):
                self.all_integers &= not (doubtful % 1).any()
                self._doubtful = hull(
                    self._doubtful, (float(doubtful.min()), float(doubtful.max()))
                )
            rows = np.where(masks | np.isnan(rows), np.float32(0), rows)
            extremes = _extremes(rows)
            low, high = float(extremes[0].min()), float(extremes[1].max())
        self.low, self.high = min(self.low, low), max(self.high, high)
        if self.by_channel:
            first = self.channel_low is None or self.channel_high is None
            self.channel_low = extremes[0] if first else np.minimum(self.channel_low, extremes[0])  # type: ignore[arg-type]
            self.channel_high = extremes[1] if first else np.maximum(self.channel_high, extremes[1])  # type: ignore[arg-type]
        wanted = max(4, TUNING.sampled_elements // rows.shape[1])
        sample = (
            rows.copy() if len(rows) <= wanted else rows[random.integers(len(rows), size=wanted)]
        )
        self.all_integers = (
            self.all_integers and low % 1 == high % 1 == 0 and not (sample % 1).any()
        )
        self.count += rows.size
        self.batches += 1
        # Reservoir sampling gives every batch the same chance of being kept.
        if len(self._rows) < TUNING.sampled_batches:
            self._rows.append(sample)
            self._extremes.append(extremes)
        elif (slot := int(random.integers(self.batches))) < TUNING.sampled_batches:
            self._rows[slot], self._extremes[slot] = sample, extremes

    def add_held_back(self, value: Array, random: np.random.Generator) -> None:
        """Take note of a value that may extend the range, but that nothing else is fitted to."""
        self._held_back = self._held_back or Summary(self.by_channel, self._unmasked, self._certain)
        self._held_back.add(value, random)
        self.holds_nan |= self._held_back.holds_nan

    def settle_held_back(self) -> None:
        """Take over what only held-back calls showed, unless that is a range's ordinary scatter."""
        held, self._held_back = self._held_back, None
        if held is None:
            return
        self.masked |= held.masked
        self._holds_certain_masks |= held._holds_certain_masks
        self._doubtful = hull(self._doubtful, held._doubtful)
        self.all_integers &= held.all_integers
        slack = (TUNING.event_overshoot - 1) * magnitude((self.low, self.high))
        is_event = held.low < min(self.low, 0) - slack or held.high > max(self.high, 0) + slack
        if self.covers_held_back or self.all_integers or is_event:
            self.low, self.high = hull((self.low, self.high), (held.low, held.high))
            self._extremes += held._extremes
            self.count, self.batches = self.count + held.count, self.batches + held.batches
            if self.channel_low is not None and self.channel_high is not None:
                self.channel_low = np.minimum(self.channel_low, held.channel_low)  # type: ignore[arg-type]
                self.channel_high = np.maximum(self.channel_high, held.channel_high)  # type: ignore[arg-type]

    def make_room_for(self, value: Array, most: float) -> None:
        """Let 16 bits hold a derived call's value too, up to `most` times the range."""
        reach = magnitude((float(value.min()), float(value.max())))
        if not reach < -self._unmasked[0] or self.masked:
            return
        if seen := magnitude((self.low, self.high)):
            self.room = max(self.room, min(TUNING.event_overshoot * reach / seen, most))

    def records_like(self, other: "Summary") -> bool:
        return (self.by_channel, self._unmasked) == (other.by_channel, other._unmasked)

    def cover(self, other: "Summary") -> None:
        """Extend the range to that of another tensor, whose values this one may also hold."""
        least, greatest = self._unmasked
        if least < other.low and other.high < greatest:
            self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.all_integers &= other.all_integers
        self.room = max(self.room, other.room)

    def without_doubtful_masks(self) -> "Summary":
        """The summary, if the values that might have been masks turn out to be ordinary."""
        if self._doubtful == (0, 0):
            return self
        new = self.covering(self._doubtful, self.all_integers)
        new.masked = self._holds_certain_masks
        return new

    def covering(self, interval: Interval, all_integers: bool) -> "Summary":
        """A copy for a tensor of which any element may take any value of an interval."""
        new = copy.copy(self)
        new.all_integers = all_integers
        new.extend(interval)
        return new

    def extend(self, interval: Interval) -> None:
        """Let any element take any value of an interval."""
        if hull(interval, (self.low, self.high)) != (self.low, self.high):
            self.low, self.high = hull(interval, (self.low, self.high))
            self.may_clip = False
            ends = np.array([[self.low], [self.high]], np.float32) + 0 * self._extremes[0]
            self._extremes = [ends] * len(self._extremes)
            if self.by_channel:
                self.channel_low, self.channel_high = ends

    @property
    def sample(self) -> Array:
        """Rows drawn at random."""
        return np.concatenate(self._rows)

    @property
    def tails(self) -> tuple[Array, float]:
        """Each kept batch's minima and maxima, and the share of all values that one stands for.

        Rows of minima and maxima alternate. A random sample would miss these values.
        """
        return np.concatenate(self._extremes), self.batches / len(self._extremes) / self.count


def _extremes(rows: Array) -> Array:
    """Two rows: the minimum and the maximum of each column."""
    if rows.shape[1] == 1:
        return np.array([[rows.min()], [rows.max()]])
    # NumPy reduces long rows much faster than short ones.
    fold = math.gcd(len(rows), max(1, 1 << (1024 // rows.shape[1]).bit_length()))
    long = rows.reshape(-1, fold * rows.shape[1])
    return np.stack([long.min(0).reshape(fold, -1).min(0), long.max(0).reshape(fold, -1).max(0)])
