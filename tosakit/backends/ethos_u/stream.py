"""What Vela makes of a TOSA file: commands, encoded weights, and where the ports lie in memory."""

import io
import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

# The NPU addresses memory as an offset into a region, and the driver gives each region's base.
WEIGHTS_REGION = 0
ARENA_REGION = 1
FAST_ARENA_REGION = 2


@dataclass(frozen=True)
class Slot:
    """Where one input or output lies. Vela pads its shape in front with ones, to rank 6."""

    region: int
    offset: int
    shape: tuple[int, ...]
    item_size: int

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_size


@dataclass(frozen=True)
class Stream:
    """Everything that a driver needs to run one delegate."""

    commands: bytes = field(repr=False)
    """The driver's payload: a header that names the NPU, and then the commands."""
    weights: bytes = field(repr=False)
    arena_bytes: int
    fast_arena_bytes: int
    """The size of the second arena, which only the Dedicated_Sram memory modes use."""
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    @classmethod
    def from_npz(cls, data: bytes) -> Self:
        """Reads Vela's raw output. Its pickled entries are left unread."""
        with np.load(io.BytesIO(data), allow_pickle=False) as raw:

            def slots(side: str) -> tuple[Slot, ...]:
                keys = ("region", "offset", "shape", "elem_size")
                rows = zip(*(raw[f"{side}_{key}"].tolist() for key in keys), strict=True)
                return tuple(
                    Slot(region, at, tuple(shape), size) for region, at, shape, size in rows
                )

            # NumPy's own conversions of byte strings drop trailing zeros, and tobytes() does not.
            return cls(
                commands=raw["cmd_data"].tobytes(),
                weights=raw["weight_data"].tobytes(),
                arena_bytes=int(raw["scratch_size"]),
                fast_arena_bytes=int(raw["scratch_fast_size"]),
                inputs=slots("input"),
                outputs=slots("output"),
            )
