"""PyTorch's tensors and types, as the IR sees them."""

import numpy as np
import torch

from lowering.build import unbroadcast
from lowering.registry import Unsupported
from lowering.value import Value, constant
from tosa_ref import Array, DType

_TYPES = {
    torch.float32: DType.FP32,
    torch.float16: DType.FP16,
    torch.bfloat16: DType.BF16,
    torch.bool: DType.BOOL,
    torch.int64: DType.INT64,
    # TOSA computes in int32 alone, so the narrower integers are held in it.
    **dict.fromkeys((torch.int32, torch.int16, torch.int8, torch.uint8), DType.INT32),
}


def ir_type(dtype: torch.dtype, quantized: bool = False) -> DType:
    """The IR type of a PyTorch type. A graph that will be quantized holds every float in fp32."""
    if dtype not in _TYPES:
        raise Unsupported(f"TOSA has no {str(dtype).removeprefix('torch.')}")
    return DType.FP32 if quantized and _TYPES[dtype].is_float else _TYPES[dtype]


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def to_numpy(tensor: torch.Tensor) -> Array:
    """A view of a tensor's memory."""
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy(force=True).view(DType.BF16.numpy)
    return tensor.numpy(force=True)


def from_numpy(array: Array) -> torch.Tensor:
    array = np.asarray(array)
    if any(stride < 0 for stride in array.strides):  # PyTorch has no reversed views.
        array = array.copy()
    if array.dtype == DType.BF16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def constant_value(tensor: torch.Tensor, quantized: bool) -> Value:
    """A constant. A large one that was broadcast stays small, behind a TILE."""
    if tensor.layout is not torch.strided:
        raise Unsupported("TOSA has no sparse tensors")
    dtype, array = ir_type(tensor.dtype, quantized), to_numpy(tensor)
    if array.size == 0:
        return constant(array, dtype)
    return constant(unbroadcast(array), dtype).expand(*array.shape)
