"""The NPU that a stream was built for."""

from dataclasses import dataclass
from typing import Self

from tosakit.backends.ethos_u.simulator.errors import NotModelled

TABLE_RAM_BYTES = 2048
_FAMILIES = {0: "U55", 1: "U65", 2: "U85"}
_SIZES = {"U55": (32, 64, 128, 256), "U65": (256, 512), "U85": (128, 256, 512, 1024, 2048)}


@dataclass(frozen=True)
class Npu:
    family: str
    macs: int
    """Multiply-accumulates per cycle."""
    weight_streams: int
    """How many streams share the weights: one per core (U65) or per weight decoder (U85)."""
    internal_bytes: int
    """The size of the internal RAM that DMA can write. The lookup tables are at its end."""

    @classmethod
    def from_config(cls, word: int) -> Self:
        """Reads the value that the driver expects in the NPU's CONFIG register."""
        product, macs = word >> 28, 1 << (word & 15)
        family = _FAMILIES.get(product, "")
        if macs not in _SIZES.get(family, ()):
            raise NotModelled(f"an unknown NPU: product {product} with {macs} MACs")
        if family == "U85":
            return cls(family, macs, 1 << (word >> 12 & 3), TABLE_RAM_BYTES)
        cores = 2 if macs == 512 else 1
        return cls(family, macs, cores, (word >> 8 & 255) * 1024 // cores)

    def __str__(self) -> str:
        return f"{self.family}-{self.macs}"

    @property
    def is_u85(self) -> bool:
        """The U55 and U65 share one instruction set, and the U85 has another."""
        return self.family == "U85"

    @property
    def tables_share_buffers(self) -> bool:
        """Whether an operation with no table uses the tables' RAM for its own buffers."""
        return not self.is_u85 and self.macs <= 64
