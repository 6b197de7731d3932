"""The ExecuTorch kernels that take a tensor between the model's type and a port's form."""

from typing import Any, NamedTuple

import numpy as np
import torch

from tosakit.deploy.forms import plain_form
from tosakit.runtime.ports import Port

CAST = "aten::_to_copy"
FLIP_SIGN = "aten::bitwise_xor"
"""Takes 128 from a uint8. Its result has the right bits for an int8, but is still a uint8."""
_TO_NHWC, _TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]


class Kernel(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    """Those that follow the tensor."""
    result: Port
    overload: str = "out"


def into_port(port: Port) -> list[Kernel]:
    """As `Port.to_array`."""
    kernels, shape, dtype = [], port.host_shape, port.torch_dtype
    floats = plain_form(shape, torch.float32)
    if (port.host_dtype, dtype, port.scale, port.zero_point) == (torch.uint8, torch.int8, 1, -128):
        # By way of float32, a camera's frame would take four times its size.
        kernels.append(Kernel(FLIP_SIGN, (128,), plain_form(shape, dtype), "Scalar_out"))
    elif port.is_quantized:
        kernels += _cast(port.host_dtype, floats)
        if (scale := _scale_with_reciprocal(port.reciprocal)) is None:
            kernels.append(Kernel("aten::mul", (float(port.reciprocal),), floats, "Scalar_out"))
        grid = _grid(port, scale or 1.0)
        kernels.append(
            Kernel("quantized_decomposed::quantize_per_tensor", grid, plain_form(shape, dtype))
        )
    else:
        kernels += _cast(port.host_dtype, plain_form(shape, dtype))
    if port.nhwc:
        kernels.append(Kernel("aten::permute_copy", (_TO_NHWC,), plain_form(port.shape, dtype)))
    return kernels


def out_of_port(port: Port) -> list[Kernel]:
    """As `Port.to_tensor`."""
    kernels, shape, dtype = [], port.host_shape, port.torch_dtype
    if port.nhwc:
        kernels.append(Kernel("aten::permute_copy", (_TO_NCHW,), plain_form(shape, dtype)))
    if port.is_quantized:
        grid, dtype = _grid(port, port.scale), torch.float32
        kernels.append(
            Kernel("quantized_decomposed::dequantize_per_tensor", grid, plain_form(shape, dtype))
        )
    return kernels + _cast(dtype, plain_form(shape, port.host_dtype))


def _cast(dtype: torch.dtype, result: Port) -> list[Kernel]:
    return [] if dtype == result.host_dtype else [Kernel(CAST, (), result)]


def _grid(port: Port, scale: float | None) -> tuple[Any, ...]:
    return scale, port.zero_point, *port.integer_range, port.torch_dtype


def _scale_with_reciprocal(wanted: np.float32) -> float | None:
    """ExecuTorch inverts a scale in float32, which can move a value across a rounding boundary.

    This is the scale that it inverts to the program's own factor. About one in six has none.
    """
    one = np.float32(1)
    nearest = one / wanted
    candidates = (nearest, np.nextafter(nearest, one * 0), np.nextafter(nearest, one * np.inf))
    return next((float(scale) for scale in candidates if one / scale == wanted), None)
