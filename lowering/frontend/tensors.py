"""PyTorch's tensors and types, as the IR sees them."""

import torch

from lowering.build import quantized_const, unbroadcast
from lowering.frontend.arrays import to_numpy
from lowering.registry import Unsupported
from lowering.value import Value, constant
from tosa_ref import DType

_TYPES = {
    torch.float32: DType.FP32,
    torch.float16: DType.FP16,
    torch.bfloat16: DType.BF16,
    torch.bool: DType.BOOL,
    torch.int64: DType.INT64,
    # TOSA computes in int32 alone, so the narrower integers are held in it.
    **dict.fromkeys((torch.int32, torch.int16, torch.int8, torch.uint8), DType.INT32),
}


def ir_type(dtype: torch.dtype) -> DType:
    """The IR type of a PyTorch type."""
    if dtype not in _TYPES:
        raise Unsupported(f"TOSA has no {str(dtype).removeprefix('torch.')}")
    return _TYPES[dtype]


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def constant_value(tensor: torch.Tensor, scales: torch.Tensor | None = None) -> Value:
    """A constant. A large one that was broadcast stays small, behind a TILE."""
    if tensor.layout is not torch.strided:
        raise Unsupported("TOSA has no sparse tensors")
    dtype, array = ir_type(tensor.dtype), to_numpy(tensor)
    if array.size == 0:
        return constant(array, dtype)
    if scales is not None:
        return Value(quantized_const(array, dtype, to_numpy(scales)))
    return constant(unbroadcast(array), dtype).expand(*array.shape)
