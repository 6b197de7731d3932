"""What Vela makes of a TOSA file: commands, encoded weights, and where the ports lie in memory."""

import io
from dataclasses import dataclass
from typing import Self

import numpy as np

from tosakit.backends.build import CommandStream, Slot

# The NPU addresses memory as an offset into a region, and the driver gives each region's base.
WEIGHTS_REGION = 0
ARENA_REGION = 1
FAST_ARENA_REGION = 2


@dataclass(frozen=True)
class Stream(CommandStream):
    """Everything that a driver needs to run one delegate.

    Only the Dedicated_Sram memory modes use the fast arena. Vela pads each slot's shape in front
    with ones, to rank 6.
    """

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
