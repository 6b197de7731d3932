"""Composites: operators that TOSA lacks, kept whole so that the quantizer sees what they mean.

Each has an expansion into TOSA's float operators. A model that is quantized may get another form,
which the quantizer chooses, so no lowering needs to know whether its model will be quantized.
"""

from collections.abc import Callable
from enum import auto
from typing import Any, TypeVar

import numpy as np

from tosa_ref import Array, DType, Node, TensorType, TosaError, define
from tosa_ref.ir import inference
from tosa_ref.ir.operators import OperatorName

Expansion = TypeVar("Expansion", bound=Callable[..., Any])


class Composite(OperatorName):
    MEAN = auto()
    NORM = auto()
    """Normalizes some axes to a mean square of one, after subtracting the mean if `center`."""
    SOFTMAX = auto()
    QUANTIZE = auto()
    """The integers of a float, by a scale and zero point that the model brings."""
    PIN = auto()
    """QUANTIZE and then dequantize: a float that is pinned to the model's own scale."""
    FUNCTION = auto()
    """A chain of pointwise operators on one tensor, which the quantizer makes into one TABLE."""
    PRELU = auto()
    """Its operand, times `slopes` where it is negative. The quantizer makes it."""
    ANGLE = auto()
    """An integer times frequencies, plus offsets, less whole turns. The quantizer makes it."""
    FMOD = auto()
    """The remainder that has the sign of the dividend."""
    ORDER = auto()
    """The positions of the first `count` elements of each row of a matrix, once it is sorted."""

    CUMSUM = auto()
    RESAMPLE = auto()
    """Along one axis, each output is a weighted sum of some inputs."""
    CORRECTED = auto()
    """The first of two forms of a value. The second is simpler, and differs from it only at NaN,
    at infinities or in a float's last bits, which integers do not have."""
    FLOAT_ONLY = auto()
    """Its operand, unchanged. It keeps an operator from being quantized."""


KEPT_UNTIL_LEGALIZATION: frozenset[str] = frozenset(
    {
        Composite.MEAN,
        Composite.NORM,
        Composite.SOFTMAX,
        Composite.QUANTIZE,
        Composite.PIN,
        Composite.FUNCTION,
        Composite.PRELU,
        Composite.ANGLE,
        Composite.FMOD,
        Composite.ORDER,
    }
)
"""These have integer forms of their own. The rest are expanded before a graph is optimized."""

EXPANSIONS: dict[str, Callable[..., Any]] = {}


def expands(composite: Composite) -> Callable[[Expansion], Expansion]:
    """Register a composite's float form: a function of its operands' values and its attributes."""

    def register(expansion: Expansion) -> Expansion:
        EXPANSIONS[composite] = expansion
        return expansion

    return register


def _float_type(x: Node, *axes: int) -> TensorType:
    if not x.dtype.is_float:
        raise TosaError(f"input must be a float, but is {x.dtype}")
    if not all(0 <= axis < x.rank for axis in axes) or len(set(axes)) < len(axes):
        raise TosaError(f"axes {list(axes)} are not distinct axes of {x.type}")
    return x.type


def _mean(x: Node, *, axes: tuple[int, ...]) -> TensorType:
    dtype, shape = _float_type(x, *axes)
    return TensorType(dtype, tuple(1 if axis in axes else n for axis, n in enumerate(shape)))


def _pin(x: Node, *, scale: float, zero_point: int, low: int, high: int) -> TensorType:
    if not scale > 0 or low > high:
        raise TosaError(f"scale {scale} must be positive, and low {low} at most high {high}")
    return _float_type(x)


def _quantize(x: Node, *, scale: float, zero_point: int, low: int, high: int) -> TensorType:
    return _pin(x, scale=scale, zero_point=zero_point, low=low, high=high)._replace(
        dtype=DType.INT32
    )


def _resample(x: Node, *, axis: int, positions: Array, weights: Array) -> TensorType:
    dtype, shape = _float_type(x, axis)
    if positions.ndim != 2 or positions.shape != weights.shape:
        raise TosaError("positions and weights must both have the shape [outputs, taps]")
    return TensorType(dtype, (*shape[:axis], len(positions), *shape[axis + 1 :]))


def _order(x: Node, *, count: int, descending: bool) -> TensorType:
    if len(_float_type(x).shape) != 2 or not 0 < count <= x.shape[1]:
        raise TosaError(f"{x.type} is not a matrix with {count} or more columns")
    return TensorType(DType.INT32, (x.shape[0], count))


def _angle(n: Node, *, frequencies: Array, offsets: Array) -> TensorType:
    return TensorType(DType.FP32, np.broadcast_shapes(n.shape, frequencies.shape, offsets.shape))


define(Composite.FMOD, lambda a, b: inference.binary(a, b))
define(Composite.ORDER, _order)
define(Composite.FLOAT_ONLY, lambda x: _float_type(x))
define(Composite.ANGLE, _angle)
define(Composite.MEAN, _mean)
define(Composite.NORM, lambda x, *, axes, eps, center: _float_type(x, *axes))
define(Composite.SOFTMAX, lambda x, *, axis, log: _float_type(x, axis))
define(Composite.QUANTIZE, _quantize)
define(Composite.PIN, _pin)
define(Composite.FUNCTION, lambda x, *, chain: _float_type(x))
define(Composite.PRELU, lambda x, *, slopes: _float_type(x))
define(Composite.CUMSUM, lambda x, *, axis: _float_type(x, axis))
define(Composite.RESAMPLE, _resample)
define(Composite.CORRECTED, lambda precise, simple: inference.binary(precise, simple))
