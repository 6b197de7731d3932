"""The last stage of every operation: zero point, clamp, lookup table, and the store."""

from typing import Any, NamedTuple

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator import feature_maps, sigmoid
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import NotModelled
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.memory import Access, View
from tosakit.backends.ethos_u.simulator.npu import TABLE_RAM_BYTES

_U8, _I8, _I16, _I32 = (np.dtype(name) for name in ("u1", "i1", "<i2", "<i4"))
_FRACTION_BITS = 7  # A 16-bit table has 512 segments, and interpolates within each.
_SEGMENTS = 512


class _TableType(NamedTuple):
    key: np.dtype[Any]
    result: np.dtype[Any]


_U85_TABLES = {
    0: None,
    1: _TableType(_U8, _U8),
    4: _TableType(_I8, _I8),
    5: _TableType(_I8, _I16),
    7: _TableType(_I8, _I32),
    8: _TableType(_I16, _I16),
    9: _TableType(_I16, _I32),
}
_U85_TRANSPOSES = {
    code: tuple(map("HWC".index, axes))
    for code, axes in {0: "HWC", 1: "WHC", 2: "HCW", 3: "WCH", 6: "CHW", 7: "CWH"}.items()
}
_U85_SIGMOIDS = {10: sigmoid.tanh, 11: sigmoid.logistic}
_U55_SIGMOIDS = {3: sigmoid.tanh, 4: sigmoid.logistic}
_U55_FIRST_TABLE = 16
_U55_TABLE_SLOT_BYTES = 256


def store(machine: Machine, op: Operation, values: Array) -> None:
    """Takes the scaled results, in the output's shape."""
    finish = _finish_on_u85 if op.npu.is_u85 else _finish_on_u55
    feature_maps.write(machine, op, finish(machine, op, values))


def uses_u55_table(op: Operation) -> bool:
    return op.bits("ACTIVATION", 0, 5) >= _U55_FIRST_TABLE


def stored_order(op: Operation) -> tuple[int, ...]:
    """For each axis of the output in memory, the axis of the results that it holds."""
    code = op.bits("OFM_PRECISION", 11, 3) if op.npu.is_u85 else 0
    return choose(_U85_TRANSPOSES, code, "transpose")


def reversed_axis(op: Operation) -> int | None:
    code = op.bits("OFM_PRECISION", 9, 2) if op.npu.is_u85 else 0
    return code - 1 if code else None


def _finish_on_u55(machine: Machine, op: Operation, values: Array) -> Array:
    stored, function = feature_maps.dtype(op, "OFM"), op.bits("ACTIVATION", 0, 5)
    if function and not uses_u55_table(op):
        built_in = choose(_U55_SIGMOIDS, function, "activation function")
        _require_16_bits(op)
        values = built_in(values, sigmoid.built_in_table())
    clip_ranges = {0: stored, 2: _U8, 3: _I8, 5: _I16}
    clipped = choose(clip_ranges, op.bits("ACTIVATION", 12, 3), "clip range")
    # The zero point and the bounds have 16 bits, and a 32-bit result bypasses them.
    if clipped.itemsize <= 2:
        values = _clamp(op, values + feature_maps.zero_point(op, "OFM"), clipped)
    # Vela's source does not say what a 32-bit overflow gives. We assume that it saturates too.
    values = _saturate(values, clipped)

    if uses_u55_table(op):
        offset = (function - _U55_FIRST_TABLE) * _U55_TABLE_SLOT_BYTES
        return _look_up(machine, op, values, _TableType(clipped, stored), offset)
    if op.npu.tables_share_buffers:
        tables = View.flat(op.npu.internal_bytes - TABLE_RAM_BYTES, TABLE_RAM_BYTES)
        machine.accesses.append(Access(machine.internal, tables, "buffers", writes=True))
        machine.internal.forget()
    return values


def _finish_on_u85(machine: Machine, op: Operation, values: Array) -> Array:
    function, table = op.bits("ACTIVATION", 0, 5), None
    if function in _U85_SIGMOIDS:
        _require_16_bits(op)
        values = _U85_SIGMOIDS[function](values, _segments(machine, 0))
    else:
        table = choose(_U85_TABLES, function, "activation function")
    values = values + feature_maps.zero_point(op, "OFM")
    # With clipping off, a result that is too wide loses its high bits.
    if not op.bits("ACTIVATION", 12):
        values = _clamp(op, values, table.key if table else feature_maps.dtype(op, "OFM"))
    if table:
        size = 256 * table.result.itemsize if table.key.itemsize == 1 else TABLE_RAM_BYTES
        values = _look_up(machine, op, values, table, op.bits("ACTIVATION", 5, 3) * size)

    if (axis := reversed_axis(op)) is not None:
        values = np.flip(values, axis)
    return values.transpose(stored_order(op))


def _require_16_bits(op: Operation) -> None:
    if feature_maps.dtype(op, "OFM") != _I16:
        raise NotModelled("tanh and sigmoid are modelled for 16-bit results only")


def _clamp(op: Operation, values: Array, kind: np.dtype[Any]) -> Array:
    low = feature_maps.in_range_of(op, "ACTIVATION_MIN", kind)
    high = feature_maps.in_range_of(op, "ACTIVATION_MAX", kind)
    clamped: Array = np.minimum(np.maximum(values, low), high)
    return clamped


def _saturate(values: Array, kind: np.dtype[Any]) -> Array:
    limits = np.iinfo(kind)
    saturated: Array = np.minimum(np.maximum(values, limits.min), limits.max)
    return saturated


def _look_up(
    machine: Machine, op: Operation, values: Array, table: _TableType, offset: int
) -> Array:
    address = op.npu.internal_bytes - TABLE_RAM_BYTES + offset
    index: Array = values.astype(table.key).astype(np.int64) - np.iinfo(table.key).min
    if table.key.itemsize == 1:
        return machine.read(machine.internal, View.flat(address, 256, table.result), "table")[index]
    if table.key != _I16:
        raise NotModelled(f"a table that is indexed by {table.key} is not modelled")
    bases, slopes = _segments(machine, address)
    segment, fraction = index >> _FRACTION_BITS, index & (1 << _FRACTION_BITS) - 1
    exact: Array = (bases[segment] << _FRACTION_BITS) + slopes[segment] * fraction
    if table.result == _I32:
        return exact
    return _saturate(exact + (1 << _FRACTION_BITS - 1) >> _FRACTION_BITS, _I16)


def _segments(machine: Machine, address: int) -> tuple[Array, Array]:
    """The value at the start of each segment of a 16-bit table, and its rise over the segment."""
    view = View.flat(address, 2 * _SEGMENTS, _I16)
    entries = machine.read(machine.internal, view, "table").astype(np.int64)
    return entries[0::2], entries[1::2]
