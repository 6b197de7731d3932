"""What a kernel is specialised for. Distances count elements."""

from typing import NamedTuple

from tosa_ref import DType
from tosa_ref.alignment import round_up

VECTOR = 16
"""Integer weights are padded with zeros to a multiple of this along their last axis."""


class Types(NamedTuple):
    x: DType
    weights: DType
    sums: DType


class Dense(NamedTuple):
    """Each sum is the dot product of one pixel's window with one channel's row of weights."""

    types: Types
    pixels: int
    channels: int
    depth: int
    aligned: bool
    """Whether each window starts on a word."""

    @property
    def weight_row(self) -> int:
        return self.depth if self.types.x.is_float else round_up(self.depth, VECTOR)

    @property
    def sum_row(self) -> int:
        return self.channels if self.types.x.is_float else round_up(self.channels, 4)

    @property
    def channels_per_row(self) -> int:
        """In a row of int4, each byte has an even channel in its low half, and the next above."""
        return 2 if self.types.weights is DType.INT4 else 1

    def row_of(self, channel: int) -> int:
        """Where a channel's weights start."""
        return channel // self.channels_per_row * self.weight_row


class Depthwise(NamedTuple):
    """Each sum is over the taps of one channel. A row of weights holds one tap of all channels."""

    types: Types
    pixels: int
    channels: int
    kernel: tuple[int, int]
    tap_steps: tuple[int, int]
    pixel_step: int
    aligned: bool
    pairs_fit: bool
    """Whether the sum of any two products fits in 16 bits."""

    @property
    def sum_row(self) -> int:
        return self.channels if self.types.x.is_float else round_up(self.channels, VECTOR)


def half_of(byte: str, index: str) -> str:
    """The C for one of the two int4 in a byte: the low one if the index is even."""
    return f"(int8_t)((uint8_t){byte} << (~{index} & 1) * 4) >> 4"


def passes(steps: int, most: int) -> tuple[int, int, int]:
    """Split steps into the turns of a loop, the steps in each turn, and those left over."""
    if steps <= most:
        return 0, 0, steps
    each = min(range(most, most // 2, -1), key=lambda each: steps % each)
    return steps // each, each, steps % each
