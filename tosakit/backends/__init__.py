"""Back ends: what the compiler knows about each device. Importing this needs no torch."""

from tosakit.backends.backend import Backend, BuildError, Estimates, Refusal
from tosakit.backends.build import Build, CommandStream, Driver, Firmware, Slot
from tosakit.backends.target import Target

__all__ = [
    "Backend",
    "Build",
    "BuildError",
    "CommandStream",
    "Driver",
    "Estimates",
    "Firmware",
    "Refusal",
    "Slot",
    "Target",
]
