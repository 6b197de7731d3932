"""Files that a device can load: C, .tflite, .pte and VGF. None of this imports the compiler.

`plan` turns a wholly delegated program into buffers and steps, which each format then writes in
its own way.
"""

from typing import NamedTuple


class MemoryUse(NamedTuple):
    """One line of what a format takes on the device."""

    memory: str
    size_bytes: int
    note: str = ""


class DeployError(ValueError):
    """A format cannot hold a program, or a tool that writes it is missing."""
