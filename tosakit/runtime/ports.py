"""A delegate's ports, and how PyTorch's tensors pass through them."""

import contextvars
import math
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lowering.frontend.arrays import as_pairs, from_numpy, to_numpy
from tosa_ref import Array
from tosakit.runtime.accuracy import AccuracyWarning
from tosakit.warning import warn

_SATURATED_SHARE_IN_8_BITS = 0.1
# A copy of this context is much quicker to enter than `np.errstate`.
_IGNORING_FLOAT_ERRORS = contextvars.Context()
_IGNORING_FLOAT_ERRORS.run(np.seterr, all="ignore")


@dataclass(frozen=True)
class Port:
    """One input or output of a TOSA file. `shape` and `dtype` are the file's."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    host_dtype: torch.dtype
    scale: float | None = None
    zero_point: int | None = None
    limits: tuple[int, int] | None = None
    """The values for which a narrowed integer input gives exact results."""
    nhwc: bool = False
    holds_masks: bool = False
    """Whether values far beyond its range are expected, since they only mean "leave this out"."""
    calibrated: tuple[float, float] | None = field(default=None, compare=False)
    """What an input held in calibration. Its range may be narrower, where the model levels off."""
    saturates_at: tuple[int, ...] = field(default=(), compare=False)
    """The integers that an output has only if the model's value lies beyond its range."""
    state: str | None = field(default=None, compare=False)
    """The buffer of which an output is the next value."""

    @property
    def host_shape(self) -> tuple[int, ...]:
        if self.host_dtype.is_complex:
            return self.shape[:-1]  # The file has a last axis for the real and imaginary parts.
        return tuple(self.shape[axis] for axis in (0, 3, 1, 2)) if self.nhwc else self.shape

    @property
    def torch_dtype(self) -> torch.dtype:
        """The file's type, as PyTorch names it."""
        return dtype_named(self.dtype.name)

    @cached_property
    def is_quantized(self) -> bool:
        """Whether its integers are scaled on their way to and from the model's own type."""
        return self.scale is not None and self.host_dtype != self.torch_dtype

    @cached_property
    def reciprocal(self) -> np.float32:
        """The factor by which values are multiplied to quantize them."""
        assert self.scale is not None
        return np.float32(1 / self.scale)

    @cached_property
    def integer_range(self) -> tuple[int, int]:
        info = np.iinfo(self.dtype)
        return info.min, info.max

    @cached_property
    @np.errstate(all="ignore")
    def _grid(self) -> tuple[Array, ...]:
        """The scale, its reciprocal and the zero point, as arrays, which NumPy takes quickest."""
        return tuple(
            np.array(x, np.float32) for x in (self.scale, self.reciprocal, self.zero_point)
        )

    def for_integers(self) -> "Port":
        """The port as it is for a host that gives and takes its integers."""
        return replace(self, host_dtype=self.torch_dtype)

    def to_array(self, tensor: torch.Tensor) -> Array:
        if self.nhwc:
            tensor = tensor.permute(0, 2, 3, 1)
        if self.is_quantized:
            floats = tensor if tensor.dtype is torch.float32 else as_pairs(tensor).float()
            return self._quantized(to_numpy(floats))
        array = to_numpy(as_pairs(tensor))
        if self.limits:
            (low, high), (least, greatest) = self.limits, map(int, _extremes(array))
            if least < low or greatest > high:
                raise ValueError(
                    f"input {self.name!r} holds {least if least < low else greatest}, but it was "
                    f"narrowed to the range {low}..{high}: compile with an example that holds "
                    "such values, and calibrate on some too if the model is quantized"
                )
        return array.astype(self.dtype, copy=False)

    def _quantized(self, values: Array) -> Array:
        _, reciprocal, zero_point = self._grid
        levels = np.asarray(_IGNORING_FLOAT_ERRORS.copy().run(np.multiply, values, reciprocal))
        np.rint(levels, levels)
        levels += zero_point
        lowest, highest = _extremes(levels)
        if math.isnan(lowest):
            raise ValueError(f"input {self.name!r} holds NaN, which has no integer form")
        least, greatest = self.integer_range
        if lowest < least or highest > greatest:
            self._warn_if_far_outside(lowest, highest)
            # A float32 would round the greatest int32 up, and it would then wrap around.
            levels = levels.astype(np.promote_types(np.float32, self.dtype), copy=False)
            levels.clip(least, greatest, out=levels)
        return levels.astype(self.dtype)

    def _warn_if_far_outside(self, lowest: float, highest: float) -> None:
        """Calibration may clip a rare value on purpose, but hardly by the whole range's width."""
        given, span = (self._real(ends) for ends in ((lowest, highest), self.integer_range))
        seen = self.calibrated or span
        low, high = min(span[0], seen[0]), max(span[1], seen[1])
        if max(low - given[0], given[1] - high) > high - low and not self.holds_masks:
            warn(
                f"input {self.name!r} holds values far outside its calibrated range, {low:.3g} to "
                f"{high:.3g}, and they saturate: prepare it as the calibration data was prepared",
                AccuracyWarning,
            )

    def warn_if_saturated(self, array: Array) -> None:
        """A port of 8 bits has little room, so a few of its values may saturate by design."""
        allowed = array.size * _SATURATED_SHARE_IN_8_BITS + 1 if array.itemsize == 1 else 0
        reached = _extremes(array) if self.saturates_at and array.size else ()
        for end in self.saturates_at:
            if end in reached and np.count_nonzero(array == end) > allowed:
                what = f"state {self.state!r}" if self.state else f"output {self.name!r}"
                warn(
                    f"{what} has saturated at {self._real((end, end))[0]:.3g}: calibrate on data "
                    f"that takes it further{', or call reset() sooner' if self.state else ''}",
                    AccuracyWarning,
                )

    def _real(self, ends: tuple[float, float]) -> tuple[float, float]:
        assert self.scale is not None and self.zero_point is not None
        return (ends[0] - self.zero_point) * self.scale, (ends[1] - self.zero_point) * self.scale

    def to_tensor(self, array: Array) -> torch.Tensor:
        if self.is_quantized:
            scale, _, zero_point = self._grid
            array = np.array(array, np.float32, order="C")
            if self.zero_point:
                array -= zero_point
            array *= scale
            if self.host_dtype is torch.float32 and not self.nhwc:
                return torch.from_numpy(array)
        if self.host_dtype.is_complex:
            return torch.complex(*from_numpy(array).float().unbind(-1)).contiguous()
        tensor = from_numpy(array)
        if tensor.dtype is not self.host_dtype:
            tensor = tensor.to(self.host_dtype)
        if self.nhwc:
            return tensor.permute(0, 3, 1, 2).contiguous()
        return tensor if array.flags.c_contiguous else tensor.contiguous()

    def to_json(self) -> dict[str, Any]:
        types = {"dtype": self.dtype.name, "host_dtype": dtype_name(self.host_dtype)}
        return asdict(self) | types

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Port":
        typed = {
            "shape": tuple(fields["shape"]),
            "dtype": np.dtype(fields["dtype"]),
            "host_dtype": dtype_named(fields["host_dtype"]),
            "limits": fields["limits"] and tuple(fields["limits"]),
            "calibrated": fields.get("calibrated") and tuple(fields["calibrated"]),
            "saturates_at": tuple(fields.get("saturates_at", ())),
        }
        return cls(**{**fields, **typed})


def _extremes(array: Array) -> tuple[Any, Any]:
    """The least and greatest elements, or NaN. On small arrays, `min` and `max` take far longer."""
    flat = array.ravel("K")
    return flat.item(flat.argmin()), flat.item(flat.argmax())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a PyTorch dtype")
    return dtype
