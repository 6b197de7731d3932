"""Elementwise operations. The two instruction sets differ in how they scale their operands."""

from collections.abc import Callable

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator import accumulators, feature_maps, output, scaling
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import NotModelled
from tosakit.backends.ethos_u.simulator.machine import Machine
from tosakit.backends.ethos_u.simulator.opcodes import numbered
from tosakit.backends.ethos_u.simulator.scaling import Rounding, Scale

_U55_MODES = numbered(0, "MUL ADD SUB MIN MAX LRELU ABS CLZ SHR SHL")
_U85_MODES = {
    **_U55_MODES,
    **numbered(10, "LSR DIV"),
    **numbered(16, "EQ NE GE GT"),
    **numbered(33, "AND OR XOR NOT"),
    42: "AND_NOT",
}

_UNARY: dict[str, Callable[[Array], Array]] = {
    "ABS": np.abs,
    "CLZ": lambda a: 32 - np.frexp(a & 0xFFFFFFFF)[1].astype(np.int64),
    "NOT": np.invert,
}
# A comparison gives -1 for true, so that its result can be used as a mask.
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "MUL": np.multiply,
    "ADD": np.add,
    "SUB": np.subtract,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "DIV": lambda a, b: np.sign(a) * np.sign(b) * (np.abs(a) // np.maximum(np.abs(b), 1)),
    "EQ": lambda a, b: np.where(a == b, -1, 0),
    "NE": lambda a, b: np.where(a != b, -1, 0),
    "GE": lambda a, b: np.where(a >= b, -1, 0),
    "GT": lambda a, b: np.where(a > b, -1, 0),
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
    "AND_NOT": lambda a, b: a & ~b,
}
_U85_SCALAR = 8  # The broadcast mode of an operand that is given in a register.
# Before a U55 scales an operand of a sum, it shifts it left by this much, by its size in bytes.
_U55_SUM_SHIFTS = {1: 20, 2: 15}


def compute(machine: Machine, op: Operation) -> None:
    if op["IFM_UPSCALE"]:
        raise NotModelled("upscaling is not modelled for elementwise operations")
    results = _on_u85(machine, op) if op.npu.is_u85 else _on_u55(machine, op)
    output.store(machine, op, np.broadcast_to(results, op.output_shape))


def mode_of(op: Operation) -> str:
    return choose(_U85_MODES if op.npu.is_u85 else _U55_MODES, op.mode, "elementwise mode")


def is_binary(op: Operation) -> bool:
    return mode_of(op) not in (*_UNARY, "LRELU")


def operand_shape(op: Operation, name: str) -> tuple[int, ...] | None:
    """None if there is no such operand, or if it is a scalar in a register."""
    if name == "IFM2" and not is_binary(op):
        return None
    if op.npu.is_u85:
        return None if op[f"{name}_BROADCAST"] == _U85_SCALAR else _broadcast_shape(op, name)
    if name == "IFM":
        return op.output_shape
    return None if op.bits("IFM2_BROADCAST", 7) else _broadcast_shape(op, name)


def _on_u55(machine: Machine, op: Operation) -> Array:
    mode = mode_of(op)
    scale = _output_scale(op, mode)
    a = feature_maps.read(machine, op, "IFM", op.output_shape)
    if mode == "LRELU":
        return np.where(a < 0, scale.apply(a), a)
    if mode in _UNARY:
        return scale.apply(_UNARY[mode](a))

    if operand_shape(op, "IFM2") is None:
        scalar = feature_maps.in_range_of(op, "IFM2_SCALAR", feature_maps.dtype(op, "IFM2"))
        b = np.full((1, 1, 1), scalar - feature_maps.zero_point(op, "IFM2"))
    else:
        b = _read_broadcast(machine, op, "IFM2")
    if op.bits("IFM2_BROADCAST", 6):
        a, b = b, a
    if mode in ("ADD", "SUB"):
        a, b = _scale_u55_summands(op, a, b)
    return scale.apply(_combine(op, mode, a, b, scale.rounding))


def _scale_u55_summands(op: Operation, a: Array, b: Array) -> tuple[Array, Array]:
    scaled = choose({0: "both", 1: "a", 2: "b"}, op.bits("IFM_PRECISION", 8, 2), "scale mode")
    factors = op.bits("OPA_SCALE", 0, 16), op.bits("OPB_SCALE", 0, 16)
    if (_is_wide(op, "IFM") or _is_wide(op, "OFM")) and (scaled, factors) != ("both", (1, 1)):
        raise NotModelled("a scale on the operands of a 32-bit sum is not modelled")
    if scaled == "both":
        return a * factors[0], b * factors[1]
    # One operand has a full multiplier and shift, and the other has the fixed scale of a half.
    shift = _U55_SUM_SHIFTS[feature_maps.dtype(op, "IFM").itemsize]
    scale = scaling.from_register(op, "OPA_SCALE")._replace(folded_shift=shift)
    return (scale.apply(a), b << shift - 1) if scaled == "a" else (a << shift - 1, scale.apply(b))


def _on_u85(machine: Machine, op: Operation) -> Array:
    mode = mode_of(op)
    scale = _output_scale(op, mode)
    if mode == "LRELU":
        # The second operand's scale is the slope below zero.
        x = _read_broadcast(machine, op, "IFM")
        above, below = (scaling.from_register(op, name) for name in ("IFM_SCALE", "IFM2_SCALE"))
        return scale.apply(np.where(x < 0, below.apply(x), above.apply(x)))
    a = _u85_operand(machine, op, mode, "IFM")
    if mode in _UNARY:
        return scale.apply(_UNARY[mode](a))
    b = _u85_operand(machine, op, mode, "IFM2")
    return scale.apply(_combine(op, mode, a, b, scale.rounding))


def _u85_operand(machine: Machine, op: Operation, mode: str, name: str) -> Array:
    scale = scaling.from_register(op, f"{name}_SCALE")
    if mode in ("MUL", "DIV") or _is_wide(op, name):
        scale.require_unit(f"this operand of {mode}")
    if operand_shape(op, name):
        return scale.apply(_read_broadcast(machine, op, name))
    scalar = np.full((1, 1, 1), op.signed("OP_SCALAR", 32)).astype(feature_maps.dtype(op, name))
    return scale.apply(scalar.astype(np.int64) - feature_maps.zero_point(op, name))


def _read_broadcast(machine: Machine, op: Operation, name: str) -> Array:
    return feature_maps.read(machine, op, name, _broadcast_shape(op, name))


def _broadcast_shape(op: Operation, name: str) -> tuple[int, ...]:
    sizes = enumerate(op.output_shape)
    return tuple(1 if op.bits(f"{name}_BROADCAST", axis) else size for axis, size in sizes)


def _combine(op: Operation, mode: str, a: Array, b: Array, rounding: Rounding) -> Array:
    if mode in _BINARY:
        return _BINARY[mode](a, b)
    distance = b & 63
    if mode == "SHL":
        return scaling.wrap(a << distance, 32)
    if mode == "LSR":
        return (a & (1 << 8 * feature_maps.dtype(op, "IFM").itemsize) - 1) >> distance
    a, distance = np.broadcast_arrays(a, distance)
    return Scale(1, distance, rounding).apply(a)


def _output_scale(op: Operation, mode: str) -> Scale:
    scale = scaling.from_register(op, "OFM_SCALE")
    if not accumulators.has_global_scale(op):
        if op.npu.is_u85:
            raise NotModelled("per-channel scales are not modelled for elementwise operations")
        return Scale(1, 0, scale.rounding)
    if mode in ("SHL", "SHR", "LSR", "DIV"):
        scale.require_unit(f"the result of {mode}")
    # These 32-bit results bypass the multiplier, and are only shifted.
    if op.npu.is_u85:
        shift_only = mode == "MUL" and _is_wide(op, "IFM")
    else:
        shift_only = _is_wide(op, "IFM") or _is_wide(op, "OFM")
    return scale._replace(multiplier=1) if shift_only else scale


def _is_wide(op: Operation, name: str) -> bool:
    return feature_maps.dtype(op, name).itemsize > 2
