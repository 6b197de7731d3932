"""PyTorch's tensors and types, as the IR sees them."""

import torch

from lowering.build import quantized_const, unbroadcast
from lowering.frontend.arrays import as_pairs, to_numpy
from lowering.registry import Unsupported
from lowering.value import Value, constant
from tosa_ref import DType, Target

NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16)
_TYPES = {
    torch.float32: DType.FP32,
    torch.float16: DType.FP16,
    torch.bfloat16: DType.BF16,
    torch.float8_e4m3fn: DType.FP8E4M3,
    torch.float8_e5m2: DType.FP8E5M2,
    torch.complex64: DType.FP32,  # With a last axis for the real and imaginary parts.
    torch.bool: DType.BOOL,
    torch.int64: DType.INT64,
    # TOSA computes in int32 alone, so the narrower integers are held in it.
    **dict.fromkeys((torch.int32, *NARROW_INTEGERS), DType.INT32),
}


def ir_type(dtype: torch.dtype) -> DType:
    """The IR type of a PyTorch type."""
    if dtype not in _TYPES:
        raise Unsupported(f"TOSA has no {str(dtype).removeprefix('torch.')}")
    return _TYPES[dtype]


def ir_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def require_extension(dtype: torch.dtype, target: Target) -> None:
    """Refuse an 8-bit float that the target lacks. Its rounding is too coarse to be left out."""
    held = _TYPES.get(dtype)
    if held in (DType.FP8E4M3, DType.FP8E5M2) and held.label not in target.extensions:
        raise Unsupported(f"{held} needs +{held}, which {target} lacks")


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def constant_value(tensor: torch.Tensor, scales: torch.Tensor | None = None) -> Value:
    """A constant. A large one that was broadcast stays small, behind a TILE."""
    if tensor.layout is not torch.strided:
        raise Unsupported("TOSA has no sparse tensors")
    dtype, array = ir_type(tensor.dtype), to_numpy(as_pairs(tensor))
    if array.size == 0:
        return constant(array, dtype)
    if scales is not None:
        return Value(quantized_const(array, dtype, to_numpy(scales)))
    return constant(unbroadcast(array), dtype).expand(*array.shape)
