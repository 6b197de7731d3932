"""The ways in which a simulation fails."""


class SimulationError(Exception):
    """A command stream cannot be run."""


class MemoryFault(SimulationError):
    """The commands reach outside a region, read memory that nothing wrote, or race for memory."""


class IllegalCommand(SimulationError):
    """An operation has a type, layout, alignment or block size that the hardware forbids."""


class NotModelled(SimulationError):
    """The commands use a feature that the simulator lacks. They may still be right."""
