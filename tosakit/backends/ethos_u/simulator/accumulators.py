"""The accumulators of a convolution or a pooling: their width, start, bias and scale."""

from collections.abc import Callable

import numpy as np

from tosa_ref.alignment import round_up
from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator import feature_maps, output, scaling
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import MemoryFault
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.memory import View
from tosakit.backends.ethos_u.simulator.scaling import Scale

_RECORD_BYTES = 10  # One channel's bias, multiplier and shift.
# The bytes of a record's bias and multiplier, by the accumulator's width on a U85.
_U85_RECORDS = {32: (4, 4), 48: (6, 2)}
_U55_RECORD = (5, 4)


def finish(
    machine: Machine,
    op: Operation,
    results: Array,
    combine: Callable[[Array, Array], Array] = np.add,
) -> None:
    """Combines the results with the accumulators' starting values, scales them and stores them."""
    if (start := starting_values(machine, op)) is not None:
        results = combine(start, results)
    results = machine.accumulators = scaling.wrap(results, width(op))
    if keeps_results(op):
        machine.pending_reads.clear()
        return
    if has_global_scale(op):
        scale = scaling.from_register(op, "OFM_SCALE")
    else:
        bias, scale = _channel_scales(machine, op)
        results = results + bias
    output.store(machine, op, scale.apply(results))


def keeps_results(op: Operation) -> bool:
    """A U85 runs a large kernel in parts, and stores nothing until the last of them."""
    return op.npu.is_u85 and uses_accumulators(op) and bool(op.bits("ACC_FORMAT", 6))


def uses_accumulators(op: Operation) -> bool:
    return op.name in ("CONV", "DEPTHWISE", "POOL")


def has_global_scale(op: Operation) -> bool:
    return bool(op.bits("OFM_PRECISION", 8))


def reads_scales(op: Operation) -> bool:
    return uses_accumulators(op) and not keeps_results(op) and not has_global_scale(op)


def scale_lists(op: Operation) -> int:
    """The two cores of a U65 take alternate channels, and each has a list of its own."""
    return 1 if op.npu.is_u85 else min(op.npu.weight_streams, op.size("OFM_DEPTH"))


def scale_bytes(channels: int, lists: int) -> int:
    """The room that so many channels take in each list."""
    return round_up(-(-channels // lists) * _RECORD_BYTES, 16)


def source(op: Operation) -> str:
    """Where the accumulators' starting values come from."""
    code = op.bits("ACC_FORMAT", 4, 2) if op.npu.is_u85 else 0
    return choose({0: "reset", 1: "keep", 2: "IFM2"}, code, "accumulator input")


def starting_values(machine: Machine, op: Operation) -> Array | None:
    """None if the accumulators start empty, as they always do on a U55 or U65."""
    if source(op) == "reset":
        return None
    if source(op) == "IFM2":
        return feature_maps.read(machine, op, "IFM2", op.output_shape)
    if machine.accumulators is None or machine.accumulators.shape != op.output_shape:
        raise MemoryFault("continues from accumulators that the operation before did not fill")
    return machine.accumulators


def width(op: Operation) -> int:
    """The bits of one accumulator."""
    widths = {0: 32, 1: 48 if op.npu.is_u85 else 40}
    return choose(widths, op.bits("ACC_FORMAT", 0, 2), "accumulator format")


def _channel_scales(machine: Machine, op: Operation) -> tuple[Array, Scale]:
    depth = op.size("OFM_DEPTH")
    records = np.empty((depth, _RECORD_BYTES), np.int64)
    lists = scale_lists(op)
    for index in range(lists):
        part = records[index::lists]
        length = op.bits(f"SCALE{index}_LENGTH", 0, 20)
        if length < part.size:
            raise MemoryFault(f"core {index} has {length} bytes of scales, and needs {part.size}")
        view = View.flat(op[f"SCALE{index}_BASE"], part.size)
        region = machine.region(op["SCALE_REGION"])
        part[...] = machine.read(region, view, "scales").reshape(part.shape)

    if op.npu.is_u85:
        bias_bytes, multiplier_bytes = _U85_RECORDS[width(op)]
        rounding = scaling.from_register(op, "OFM_SCALE").rounding
    else:
        bias_bytes, multiplier_bytes = _U55_RECORD
        rounding = scaling.u55_rounding(op, "OFM")
    shift_at = bias_bytes + multiplier_bytes
    bias = scaling.wrap(_little_endian(records[:, :bias_bytes]), 8 * bias_bytes)
    multiplier = _little_endian(records[:, bias_bytes:shift_at])
    return bias, Scale(multiplier, records[:, shift_at] & 63, rounding)


def _little_endian(rows: Array) -> Array:
    numbers: Array = rows @ (1 << 8 * np.arange(rows.shape[1]))
    return numbers
