"""Convolutions, depthwise convolutions, and the U85's matrix products.

The sums are taken in float64 for its speed. That is exact, since they stay below 2**53.
"""

from itertools import product

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator import accumulators, feature_maps, weights, windows
from tosakit.backends.ethos_u.simulator.commands import Operation
from tosakit.backends.ethos_u.simulator.errors import NotModelled
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.windows import Kernel

_PIECE_ELEMENTS = 1 << 20


def convolve(machine: Machine, op: Operation) -> None:
    kernel, depth = Kernel.of(op), op.size("IFM_DEPTH")
    height, _, channels = op.output_shape
    values = windows.read_input(machine, op, kernel, depth).astype(np.float64)
    if weights.are_ifm2(op):
        if kernel.taps != (1, 1) or height != 1:
            raise NotModelled("weights from a feature map are modelled for one matrix product only")
        filters = feature_maps.read(machine, op, "IFM2", (1, channels, depth))
    else:
        filters = weights.read(machine, op, kernel)
    matrix = filters.astype(np.float64).reshape(channels, -1).T
    accumulators.finish(machine, op, _multiply(windows.slide(op, kernel, values), matrix))


def _multiply(patches: Array, matrix: Array) -> Array:
    """Works in pieces, because a copy of all the windows is many times the size of the input."""
    (height, width), (terms, channels) = patches.shape[:2], matrix.shape
    columns = max(_PIECE_ELEMENTS // terms, 1)
    rows = max(columns // width, 1)
    sums = np.empty((height, width, channels), np.int64)
    for y, x in product(range(0, height, rows), range(0, width, columns)):
        piece = patches[y : y + rows, x : x + columns]
        products = piece.reshape(-1, terms) @ matrix
        sums[y : y + rows, x : x + columns] = products.reshape(*piece.shape[:2], channels)
    return sums


def convolve_depthwise(machine: Machine, op: Operation) -> None:
    kernel, channels = Kernel.of(op), op.size("OFM_DEPTH")
    values = windows.read_input(machine, op, kernel, channels).astype(np.float64)
    filters = weights.read(machine, op, kernel).reshape(channels, *kernel.taps)
    by_tap = np.ascontiguousarray(filters.transpose(1, 2, 0), np.float64)
    sums = np.einsum("hwyxc,yxc->hwc", windows.slide(op, kernel, values), by_tap)
    accumulators.finish(machine, op, sums.astype(np.int64))
