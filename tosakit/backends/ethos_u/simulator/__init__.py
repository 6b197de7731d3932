"""A functional simulator of the Ethos-U55, U65 and U85, which runs Vela's binary commands.

`commands` turns the binary stream into steps, and `program` carries them out in order. An
operation reads its `feature_maps` from `memory`, computes accumulators (in `convolution`,
`pooling`, `elementwise` or `resize`), and leaves `output` to scale, clamp and store them.

The hardware is stricter than that arithmetic. `rules` and `blocks` say which operations it allows,
and `hazards` which of them may overlap in time.
"""

from tosakit.backends.ethos_u.simulator.errors import (
    IllegalCommand,
    MemoryFault,
    NotModelled,
    SimulationError,
)
from tosakit.backends.ethos_u.simulator.running import execute, simulate

__all__ = ["IllegalCommand", "MemoryFault", "NotModelled", "SimulationError", "execute", "simulate"]
