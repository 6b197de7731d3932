"""The bytes of constants."""

import math

import numpy as np
from numpy.typing import ArrayLike

from tosa_ref.errors import TosaError
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.nodes import TensorType

_HASHED_ELEMENTS = 1024


def _stored_type(dtype: DType, version: str) -> DType:
    """TOSA 0.80 stores bf16 constants as fp32."""
    return DType.FP32 if dtype is DType.BF16 and version == "0.80" else dtype


def _byte_size(dtype: DType, count: int) -> int:
    """Two int4 values share a byte, and a bool takes a whole one."""
    return (count + 1) // 2 if dtype is DType.INT4 else count * ((dtype.bits + 7) // 8)


def decode(data: bytes | memoryview, type_: TensorType, version: str) -> Array:
    """Decode a constant, without a copy if NumPy has the same layout. Padding is ignored."""
    dtype, count = _stored_type(type_.dtype, version), math.prod(type_.shape)
    size = _byte_size(dtype, count)
    if len(data) < size:
        raise TosaError(f"{type_} needs {size} bytes of data, but has {len(data)}")
    raw = np.frombuffer(data, np.int8, size)
    values: Array
    if dtype is DType.INT4:
        # The low half of a byte comes first. Shifting right extends the sign.
        values = np.stack([(raw << 4) >> 4, raw >> 4], axis=1).ravel()[:count]
    elif dtype is DType.INT48:
        # The six bytes go to the top of an int64, so that shifting down extends the sign.
        values = np.pad(raw.reshape(count, 6), ((0, 0), (2, 0))).view("<i8") >> 16
    elif dtype is DType.BOOL:
        values = raw != 0
    else:
        with np.errstate(all="ignore"):
            values = raw.view(dtype.numpy).astype(type_.dtype.numpy, copy=False)
    values = values.reshape(type_.shape)
    values.flags.writeable = False
    return values


def decode_number(data: bytes | memoryview, dtype: DType) -> float:
    return decode(data, TensorType(dtype, ()), "1.0").item()  # type: ignore[no-any-return]


class Blob:
    """The values of a constant to be written. Blobs with equal keys are stored only once."""

    def __init__(self, values: ArrayLike, dtype: DType, version: str = "1.0") -> None:
        with np.errstate(over="ignore"):
            self.values = np.asarray(values, dtype.numpy)
        self.dtype = _stored_type(dtype, version)
        self.size = _byte_size(self.dtype, self.values.size)
        is_small = self.values.size <= _HASHED_ELEMENTS
        self.key = (dtype, self.values.tobytes() if is_small else _Content(self.values))

    def fill(self, target: Array) -> None:
        """Encode the values into `target`, an array of `size` bytes."""
        values = self.values
        if self.dtype is DType.INT4:
            nibbles = values.ravel().view(np.uint8)
            target[:] = nibbles[::2] & 15
            target[: values.size // 2] |= nibbles[1::2] << 4
        elif self.dtype is DType.INT48:
            target.reshape(-1, 6)[:] = values.ravel().view(np.uint8).reshape(-1, 8)[:, :6]
        else:
            target.view(self.dtype.numpy).reshape(values.shape)[...] = values


class _Content:
    """Equal for arrays with the same bits in the same order. Its hash reads only a few of them."""

    def __init__(self, values: Array) -> None:
        self._bits = values.view(f"u{values.itemsize}")
        places = np.linspace(0, values.size - 1, _HASHED_ELEMENTS).astype(np.int64)
        self._hash = hash((values.size, self._bits.flat[places].tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Content) or self._bits.size != other._bits.size:
            return False
        ours, theirs = self._bits, other._bits.reshape(self._bits.shape)
        same_memory = (ours.ctypes.data, ours.strides) == (theirs.ctypes.data, theirs.strides)
        return same_memory or np.array_equal(ours, theirs)
