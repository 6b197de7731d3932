"""Reads a convolution's weights: fetches its streams, decodes them, and restores their order."""

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator.commands import Operation
from tosakit.backends.ethos_u.simulator.errors import SimulationError
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.memory import View
from tosakit.backends.ethos_u.simulator.weight_order import Layout, stream_positions
from tosakit.backends.ethos_u.simulator.windows import Kernel


def are_ifm2(op: Operation) -> bool:
    """A U85 multiplies matrices by taking a convolution's weights from its second input."""
    return op.npu.is_u85 and bool(op.mode & 1)


def stream_lengths(op: Operation) -> list[int]:
    is_fast = op.npu.is_u85 and op.bits("WEIGHT_FORMAT", 0)
    count = 1 if is_fast else op.npu.weight_streams
    return [op.bits(f"WEIGHT{index}_LENGTH", 0, 32) for index in range(count)]


def read(machine: Machine, op: Operation, kernel: Kernel) -> Array:
    """The weights by output channel, tap and input channel. They have no zero point."""
    layout = Layout.of(op, kernel)
    region = machine.region(op["WEIGHT_REGION"])
    streams = tuple(
        machine.read(region, View.flat(op[f"WEIGHT{index}_BASE"], length), "weights").tobytes()
        if length
        else b""
        for index, length in enumerate(stream_lengths(op))
    )
    # The bytes are part of the key, so weights that were overwritten in a buffer are noticed.
    key = (layout, streams)
    if key not in machine.decoded_weights:
        machine.decoded_weights[key] = decoded(layout, streams)
    return machine.decoded_weights[key]


def decoded(layout: Layout, streams: tuple[bytes, ...]) -> Array:
    # Imported here because Numba is slow to import, and most uses of a back end decode nothing.
    from tosakit.backends.ethos_u.simulator import weight_codecs

    decode = weight_codecs.decode_fast if layout.fast else weight_codecs.decode_standard
    weights = np.zeros(layout.padded_shape, np.int16)
    for stream, positions in zip(streams, stream_positions(layout), strict=True):
        values = decode(stream, len(positions))
        if len(values) != len(positions):
            raise SimulationError(f"its weight stream does not hold {len(positions)} weights")
        weights.ravel()[positions] = values
    return weights[:-1, :-1, :-1]
