"""The state that one operation leaves for the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator.errors import MemoryFault
from tosakit.backends.ethos_u.simulator.memory import Access, Region, View


@dataclass
class Machine:
    regions: Mapping[int, Region]
    internal: Region
    """The NPU's own RAM, where DMA puts lookup tables."""
    decoded_weights: dict[object, Array]
    """Weights by their encoded bytes and layout. Every run of a stream shares this cache."""
    chain_buffers: dict[int, Array] = field(default_factory=dict)
    """Results that a U85 passes to the next operations without storing them in memory."""
    accumulators: Array | None = None
    """The last operation's accumulators, from which a U85 can continue."""
    last_result: Array | None = None
    pending_reads: list[tuple[Region, View]] = field(default_factory=list)
    """What the operation under way has read, or the whole chain of them on a U85."""
    accesses: list[Access] = field(default_factory=list)
    """All the memory that the operation under way has used."""
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The feature maps that it has read from memory, by name."""

    def read(self, region: Region, view: View, use: str) -> Array:
        self.accesses.append(Access(region, view, use))
        return region.read(view)

    def region(self, number: int) -> Region:
        if number not in self.regions:
            raise MemoryFault(f"uses region {number}, which was not given")
        return self.regions[number]
