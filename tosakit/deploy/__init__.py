"""Files that a device can load: C, .tflite, .pte and VGF. None of this imports the compiler.

`plan` turns a wholly delegated program into buffers and steps, which each format then writes in
its own way.
"""


class DeployError(ValueError):
    """A format cannot hold a program, or a tool that writes it is missing."""
