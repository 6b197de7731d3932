"""The last stage of every operation: zero point, clamp, lookup table, and the store."""

from typing import Any, NamedTuple

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator import feature_maps
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import NotModelled
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.memory import View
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
_U85_TRANSPOSES = {0: "HWC", 1: "WHC", 2: "HCW", 3: "WCH", 6: "CHW", 7: "CWH"}
_U55_FIRST_TABLE = 16
_U55_TABLE_SLOT_BYTES = 256


def store(machine: Machine, op: Operation, values: Array) -> None:
    """Takes the scaled results, in the output's shape."""
    finish = _finish_on_u85 if op.npu.is_u85 else _finish_on_u55
    feature_maps.write(machine, op, finish(machine, op, values))


def _finish_on_u55(machine: Machine, op: Operation, values: Array) -> Array:
    stored = feature_maps.dtype(op, "OFM")
    clip_ranges = {0: stored, 2: _U8, 3: _I8, 5: _I16}
    clipped = choose(clip_ranges, op.bits("ACTIVATION", 12, 3), "clip range")
    # The zero point and the bounds have 16 bits, and a 32-bit result bypasses them.
    if clipped.itemsize <= 2:
        values = _clamp(op, values + feature_maps.zero_point(op, "OFM"), clipped)
    values = _saturate(values, clipped)

    function = op.bits("ACTIVATION", 0, 5)
    if function >= _U55_FIRST_TABLE:
        offset = (function - _U55_FIRST_TABLE) * _U55_TABLE_SLOT_BYTES
        return _look_up(machine, op, values, _TableType(clipped, stored), offset)
    if function:
        raise NotModelled("the built-in tanh and sigmoid are not modelled")
    if op.npu.tables_share_buffers:
        machine.internal.forget()
    return values


def _finish_on_u85(machine: Machine, op: Operation, values: Array) -> Array:
    table = choose(_U85_TABLES, op.bits("ACTIVATION", 0, 5), "activation function")
    values = values + feature_maps.zero_point(op, "OFM")
    # With clipping off, a result that is too wide loses its high bits.
    if not op.bits("ACTIVATION", 12):
        values = _clamp(op, values, table.key if table else feature_maps.dtype(op, "OFM"))
    if table:
        size = 256 * table.result.itemsize if table.key.itemsize == 1 else TABLE_RAM_BYTES
        values = _look_up(machine, op, values, table, op.bits("ACTIVATION", 5, 3) * size)

    if reversed_axis := op.bits("OFM_PRECISION", 9, 2):
        values = np.flip(values, reversed_axis - 1)
    order = choose(_U85_TRANSPOSES, op.bits("OFM_PRECISION", 11, 3), "transpose")
    return values.transpose(["HWC".index(axis) for axis in order])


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
        return machine.internal.read(View.flat(address, 256, table.result)).take(index)
    if table.key != _I16:
        raise NotModelled(f"a table that is indexed by {table.key} is not modelled")
    entries = machine.internal.read(View.flat(address, 2 * _SEGMENTS, _I16)).astype(np.int64)
    bases, slopes = entries[0::2], entries[1::2]
    segment, fraction = index >> _FRACTION_BITS, index & (1 << _FRACTION_BITS) - 1
    exact: Array = (bases[segment] << _FRACTION_BITS) + slopes[segment] * fraction
    if table.result == _I32:
        return exact
    return _saturate(exact + (1 << _FRACTION_BITS - 1) >> _FRACTION_BITS, _I16)
