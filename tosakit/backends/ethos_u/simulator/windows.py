"""The kernel of a convolution or a pooling, and the windows of the input that it covers."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator import feature_maps
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import NotModelled, SimulationError
from tosakit.backends.ethos_u.simulator.machine import Machine

LARGEST_SUBKERNEL = 8  # The hardware takes a kernel in parts of at most this many rows and columns.


@dataclass(frozen=True)
class Kernel:
    """Each field is a pair of height and width."""

    taps: tuple[int, int]
    stride: tuple[int, int]
    dilation: tuple[int, int]

    @classmethod
    def of(cls, op: Operation) -> Self:
        def field(first: int, count: int = 1) -> int:
            return op.bits("KERNEL_STRIDE", first, count)

        if field(5):
            raise NotModelled("kernels that are split into 4x4 parts are not modelled")
        stride = (1 + field(1) + 2 * field(9), 1 + field(0) + 2 * field(6))
        dilation = (1 + field(4), 1 + field(3))
        # The registers give the kernel's size with its dilation.
        taps = (op["KERNEL_HEIGHT_M1"] // dilation[0] + 1, op["KERNEL_WIDTH_M1"] // dilation[1] + 1)
        return cls(taps, stride, dilation)


def input_area(op: Operation, kernel: Kernel) -> tuple[int, int]:
    """No register gives the input's size, which follows from the rest. This is after upscaling."""
    top, left, bottom, right = padding(op)
    height, width, _ = op.output_shape
    height = (height - 1) * kernel.stride[0] + op.size("KERNEL_HEIGHT") - top - bottom
    width = (width - 1) * kernel.stride[1] + op.size("KERNEL_WIDTH") - left - right
    if min(height, width) < 0:
        raise SimulationError("has more padding than its kernel covers")
    return height, width


def read_input(machine: Machine, op: Operation, kernel: Kernel, depth: int) -> Array:
    """The input without its padding."""
    height, width = input_area(op, kernel)
    if not height or not width:
        return np.zeros((height, width, depth), np.int64)

    upscale = choose({0: None, 1: "repeat", 2: "zeros"}, op["IFM_UPSCALE"], "upscale mode")
    if upscale is None:
        return feature_maps.read(machine, op, "IFM", (height, width, depth))
    values = feature_maps.read(machine, op, "IFM", (-(-height // 2), -(-width // 2), depth))
    values = values.repeat(2, 0).repeat(2, 1)[:height, :width]
    if upscale == "zeros":
        values[1::2] = values[:, 1::2] = 0
    return values


def padding(op: Operation) -> tuple[int, int, int, int]:
    return (
        op.bits("IFM_PAD_TOP", 0, 7),
        op.bits("IFM_PAD_LEFT", 0, 7),
        op.bits("IFM_PAD_BOTTOM", 0, 8),
        op.bits("IFM_PAD_RIGHT", 0, 8),
    )


def slide(op: Operation, kernel: Kernel, values: Array, fill: int = 0) -> Array:
    """Pads the input, and views it by output row and column, tap row and column, and channel."""
    top, left, bottom, right = padding(op)
    height, width, depth = values.shape
    if top or left or bottom or right:
        padded = np.full((top + height + bottom, left + width + right, depth), fill, values.dtype)
        padded[top : top + height, left : left + width] = values
        values = padded
    row, column, channel = values.strides
    steps = (row * kernel.stride[0], column * kernel.stride[1])
    tap_steps = (row * kernel.dilation[0], column * kernel.dilation[1])
    shape = (*op.output_shape[:2], *kernel.taps, depth)
    return as_strided(values, shape, (*steps, *tap_steps, channel), writeable=False)
