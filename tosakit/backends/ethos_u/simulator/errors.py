"""The ways in which a simulation fails."""


class SimulationError(Exception):
    """A command stream cannot be run."""


class MemoryFault(SimulationError):
    """The commands reach outside a region, or read memory that nothing wrote."""


class NotModelled(SimulationError):
    """The commands use a feature that the simulator lacks. They may still be right."""
