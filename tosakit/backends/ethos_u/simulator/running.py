"""Gives a stream its memory and inputs, runs it, and collects its outputs."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.build import Slot
from tosakit.backends.ethos_u.simulator.errors import MemoryFault
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.memory import Region, View
from tosakit.backends.ethos_u.simulator.program import Program
from tosakit.backends.ethos_u.stream import (
    ARENA_REGION,
    FAST_ARENA_REGION,
    WEIGHTS_REGION,
    Stream,
)

# A compile checks each stream on several inputs, and decoding costs more than a run.
_decoded = lru_cache(maxsize=4)(Program)


def simulate(stream: Stream, inputs: Sequence[Array]) -> list[Array]:
    """Runs the stream on inputs in the order of its slots, and returns its outputs likewise.

    An input needs its slot's number and size of elements. Outputs are signed integers.
    """
    if len(inputs) != len(stream.inputs):
        raise ValueError(f"the stream takes {len(stream.inputs)} inputs, not {len(inputs)}")
    weights = np.frombuffer(stream.weights, np.uint8)
    regions = {
        WEIGHTS_REGION: Region("the weights", weights, initialized=True),
        ARENA_REGION: Region.blank("the arena", stream.arena_bytes),
        FAST_ARENA_REGION: Region.blank("the fast arena", stream.fast_arena_bytes),
    }
    program = _decoded(stream.commands)
    machine = program.machine(regions)
    for index, (slot, array) in enumerate(zip(stream.inputs, inputs)):
        view = _view(slot)
        if array.dtype.kind not in "iub" or (array.size, array.itemsize) != (
            *view.shape,
            slot.item_size,
        ):
            raise ValueError(
                f"input {index} must be {view.shape[0]} integers of {8 * slot.item_size} bits, "
                f"not {array.size} of type {array.dtype}"
            )
        machine.region(slot.region).write(view, array.ravel())
    program.run(machine)
    return [_output(machine, index, slot) for index, slot in enumerate(stream.outputs)]


def execute(commands: bytes, regions: Mapping[int, Array]) -> None:
    """Runs commands in place on flat uint8 arrays, by region. Every byte counts as written."""
    for number, data in regions.items():
        if data.dtype != np.uint8 or data.ndim != 1 or not data.flags.c_contiguous:
            raise ValueError(f"region {number} must be a flat, contiguous array of uint8")
    program = _decoded(bytes(commands))
    given = {n: Region(f"region {n}", data, initialized=True) for n, data in regions.items()}
    program.run(program.machine(given))


def _view(slot: Slot) -> View:
    return View.flat(slot.offset, math.prod(slot.shape), np.dtype(f"<i{slot.item_size}"))


def _output(machine: Machine, index: int, slot: Slot) -> Array:
    try:
        return machine.region(slot.region).read(_view(slot)).reshape(slot.shape).copy()
    except MemoryFault as fault:
        raise MemoryFault(f"output {index} {fault}") from None
