"""Poolings and reductions. With a 1x1 kernel they also serve to copy, rescale and transpose."""

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator import accumulators, output, scaling, windows
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import NotModelled
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.windows import Kernel

_U55_MODES = {0: "MAX", 1: "AVERAGE", 2: "REDUCE_SUM"}
_U85_MODES = {**_U55_MODES, 3: "SUM", 4: "NONE", 5: "MIN", 6: "ARGMAX_X", 7: "ARGMAX_Y"}
_TAPS = (2, 3)  # The axes of a window's rows and columns.
_LEAST, _GREATEST = -(1 << 31), (1 << 31) - 1  # Padding that no maximum or minimum picks.
_ARGMAX_INDEX_SHIFT = 16  # The accumulator holds the index above the value.


def pool(machine: Machine, op: Operation) -> None:
    mode = mode_of(op)
    if mode == "NONE":
        # The accumulators pass on their starting values, which is how wide inputs are rescaled.
        accumulators.finish(machine, op, np.zeros(op.output_shape, np.int64))
        return
    kernel = Kernel.of(op)
    depth = op.size("IFM_DEPTH" if mode == "REDUCE_SUM" else "OFM_DEPTH")
    values = windows.read_input(machine, op, kernel, depth)

    if not op.npu.is_u85 and (divides(op) or mode == "MAX"):
        # These bypass the scale, so older releases of Vela leave its registers unset or stale.
        if accumulators.has_global_scale(op):
            scaling.from_register(op, "OFM_SCALE").require_unit(f"this {mode} pooling")
        if mode == "MAX":
            output.store(machine, op, windows.slide(op, kernel, values, _LEAST).max(_TAPS))
        else:
            output.store(machine, op, _average(op, kernel, values))
        return
    if divides(op):
        scaling.from_register(op, "OFM_SCALE").require_unit(f"this {mode} pooling")

    if mode == "MAX":
        largest = windows.slide(op, kernel, values, _LEAST).max(_TAPS)
        accumulators.finish(machine, op, largest, np.maximum)
    elif mode == "MIN":
        least = windows.slide(op, kernel, values, _GREATEST).min(_TAPS)
        accumulators.finish(machine, op, least, np.minimum)
    elif mode.startswith("ARGMAX"):
        accumulators.finish(machine, op, _argmax(op, kernel, values, mode), _cannot_continue)
    elif mode == "REDUCE_SUM":
        if op.size("OFM_DEPTH") != 1:
            raise NotModelled("a sum over channels is modelled for one output channel only")
        sums = windows.slide(op, kernel, values.sum(2, keepdims=True)).sum(_TAPS)
        accumulators.finish(machine, op, sums)
    elif divides(op):
        accumulators.finish(machine, op, _average(op, kernel, values), _cannot_continue)
    else:
        # Without padding a U55 only sums, and Vela puts the division in the output's scale.
        accumulators.finish(machine, op, windows.slide(op, kernel, values).sum(_TAPS))


def mode_of(op: Operation) -> str:
    return choose(_U85_MODES if op.npu.is_u85 else _U55_MODES, op.mode, "pooling mode")


def divides(op: Operation) -> bool:
    """Whether the hardware itself divides by the size of the window."""
    return mode_of(op) == "AVERAGE" and (op.npu.is_u85 or any(windows.padding(op)))


def _average(op: Operation, kernel: Kernel, values: Array) -> Array:
    """Padding does not count, and halves are rounded away from zero."""
    sums = windows.slide(op, kernel, values).sum(_TAPS)
    counts = windows.slide(op, kernel, np.ones_like(values[..., :1])).sum(_TAPS)
    averages: Array = np.sign(sums) * ((2 * np.abs(sums) + counts) // np.maximum(2 * counts, 1))
    return averages


def _argmax(op: Operation, kernel: Kernel, values: Array, mode: str) -> Array:
    if kernel.taps[0 if mode == "ARGMAX_X" else 1] != 1:
        raise NotModelled("an argmax is modelled for a kernel along its own axis only")
    height, width, depth = op.output_shape
    rows = windows.slide(op, kernel, values, _LEAST).reshape(height, width, -1, depth)
    packed: Array = rows.argmax(2) << _ARGMAX_INDEX_SHIFT | rows.max(2) & 0xFFFF
    return packed


def _cannot_continue(start: Array, results: Array) -> Array:
    raise NotModelled("an average or argmax that continues from earlier results is not modelled")
