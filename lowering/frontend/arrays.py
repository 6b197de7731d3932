"""PyTorch's tensors as NumPy's arrays, and back."""

import numpy as np
import torch

from tosa_ref import Array, DType

# The floats that NumPy lacks, each with an integer type of its size to pass its bits through.
_BY_BITS = {
    torch.bfloat16: (DType.BF16.numpy, torch.int16),
    torch.float8_e4m3fn: (DType.FP8E4M3.numpy, torch.int8),
    torch.float8_e5m2: (DType.FP8E5M2.numpy, torch.int8),
}
_TORCH_TYPES = {held: dtype for dtype, (held, _) in _BY_BITS.items()}


def to_numpy(tensor: torch.Tensor) -> Array:
    """A view of a tensor's memory."""
    if tensor.dtype in _BY_BITS:
        held, bits = _BY_BITS[tensor.dtype]
        return tensor.view(bits).numpy(force=True).view(held)
    try:
        return tensor.numpy()
    except (RuntimeError, TypeError):  # Forcing takes longer, even where it changes nothing.
        return tensor.numpy(force=True)


def as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as floats, with a last axis for its two parts. Others stay as they are."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def from_numpy(array: Array) -> torch.Tensor:
    array = np.asarray(array)
    if array.ndim and min(array.strides) < 0:  # PyTorch has no reversed views.
        array = array.copy()
    if array.dtype in _TORCH_TYPES:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_TORCH_TYPES[array.dtype])
    return torch.from_numpy(array)


def share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether writing to one tensor would change the other."""
    if a.layout is not torch.strided or b.layout is not torch.strided:
        return False
    if a.untyped_storage().device.type != "cpu" or b.untyped_storage().device.type != "cpu":
        return False
    return bool(np.shares_memory(_as_bytes(a), _as_bytes(b)))


def _as_bytes(tensor: torch.Tensor) -> Array:
    """A view with one more axis, for the bytes of each element. Every type has one."""
    size = tensor.element_size()
    return (
        torch.empty(0, dtype=torch.uint8)
        .set_(
            tensor.untyped_storage(),
            int(tensor.storage_offset()) * size,
            (*tensor.shape, size),
            (*(stride * size for stride in tensor.stride()), 1),
        )
        .numpy()
    )
