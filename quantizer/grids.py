"""Grids: the real numbers that the integers of a narrow type stand for."""

import math
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from lowering.build import unbroadcast
from tosa_ref import Array, DType, Node, Target

Scale: TypeAlias = Any
"""A float, or an array with one for each channel of the last axis."""

# What an all-zero tensor is taken to span, so that later values are not all lost.
_DEFAULT_SPAN = 1.0
# The activation type for each number of bits.
TYPES = {8: DType.INT8, 16: DType.INT16}


@dataclass(frozen=True, eq=False)
class Grid:
    """real = (integer - zero_point) * scale"""

    dtype: DType
    scale: Scale
    zero_point: int = 0

    @classmethod
    def spanning(cls, low: float, high: float, bits: int) -> "Grid":
        """The finest grid that holds a range, and zero. TOSA has no zero point for int16."""
        low, high = min(float(low), 0.0), max(float(high), 0.0)
        if high - low < 1e-30:
            low, high = -_DEFAULT_SPAN, _DEFAULT_SPAN
        if bits == 16:
            return cls(DType.INT16, max(-low, high) / 32767)
        scale = (high - low) / 255
        return cls(DType.INT8, scale, -128 - round(low / scale))

    @classmethod
    def of_pin(cls, pin: Node) -> "Grid":
        """The narrowest type that holds the levels of a PIN or QUANTIZE."""
        scale, zero_point, low, high = (
            pin.attrs[k] for k in ("scale", "zero_point", "low", "high")
        )
        if high - low < 256:
            # Unsigned levels are shifted into int8's range, and the zero point with them.
            shift = 0 if low >= -128 and high <= 127 else low + 128
            if -128 <= zero_point - shift <= 127:
                return cls(DType.INT8, scale, zero_point - shift)
        fits = low - zero_point >= -32768 and high - zero_point <= 32767
        return cls(DType.INT16 if fits else DType.INT32, scale)

    @property
    def bits(self) -> int:
        return self.dtype.bits

    @property
    def per_channel(self) -> bool:
        return bool(np.ndim(self.scale))

    @property
    def span(self) -> tuple[Scale, Scale]:
        """The lowest and highest real number on the grid."""
        low, high = ((end - self.zero_point) * self.scale for end in self.dtype.limits)
        return low, high

    def in_16_bits(self) -> "Grid":
        """The int16 grid with one scale that holds the span of every channel."""
        return Grid.spanning(np.min(self.span[0]), np.max(self.span[1]), 16)

    def exact_for_integers(self) -> "Grid":
        """A slightly coarser grid on which counts stay exact, if this one is fine enough."""
        if self.scale > 1:
            return self
        scale = 1 / math.floor(1 / self.scale)
        return Grid(self.dtype, scale, -128 - round(self.span[0] / scale) if self.bits == 8 else 0)

    def matches(self, other: "Grid | None") -> bool:
        """Whether two grids are the same, apart from rounding in their scales."""
        return (
            other is not None
            and (self.dtype, self.zero_point) == (other.dtype, other.zero_point)
            and bool(np.all(np.abs(self.scale - other.scale) <= 1e-9 * self.scale))
        )

    def quantize(self, values: Any) -> Array:
        values = np.asarray(values)
        float_type = np.float64 if self.bits > 16 else np.float32
        with np.errstate(over="ignore", invalid="ignore"):
            levels = (
                np.rint(unbroadcast(values) * np.asarray(1 / self.scale, float_type))
                + self.zero_point
            )
        levels = np.clip(np.nan_to_num(levels), *self.dtype.limits).astype(self.dtype.numpy)
        return np.broadcast_to(levels, np.broadcast_shapes(values.shape, levels.shape))

    def dequantize(self, levels: Array) -> Array:
        return np.asarray((levels.astype(np.float64) - self.zero_point) * self.scale)


def state_bits(target: Target) -> int:
    """Errors in state add up over calls, so it has 16 bits unless it must be a variable."""
    return 8 if "variable" in target.extensions else 16


@dataclass(frozen=True)
class SharedGrids:
    """The grids that a recipe fixes, for the nodes of one graph."""

    state: dict[Node, Grid] = field(default_factory=dict)
    """For the inputs and outputs that hold state."""
    layer_inputs: dict[Node, Grid] = field(default_factory=dict)
    """For each convolution, that of its input. The integer weights depend on it."""
