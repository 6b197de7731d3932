"""TOSA's element types, and the NumPy types that hold them."""

from enum import Enum
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]


class DType(Enum):
    """An element type. INT64 is not TOSA's: the compiler narrows it before it writes a file."""

    BOOL = ("bool", 1, np.bool_)
    INT4 = ("int4", 4, np.int8)
    INT8 = ("int8", 8, np.int8)
    INT16 = ("int16", 16, np.int16)
    INT32 = ("int32", 32, np.int32)
    INT48 = ("int48", 48, np.int64)
    INT64 = ("int64", 64, np.int64)
    SHAPE = ("shape", 64, np.int64)
    FP8E4M3 = ("fp8e4m3", 8, ml_dtypes.float8_e4m3fn)
    FP8E5M2 = ("fp8e5m2", 8, ml_dtypes.float8_e5m2)
    FP16 = ("fp16", 16, np.float16)
    BF16 = ("bf16", 16, ml_dtypes.bfloat16)
    FP32 = ("fp32", 32, np.float32)

    def __init__(self, label: str, bits: int, storage: type) -> None:
        self.label = label
        self.bits = bits
        self.numpy: np.dtype[Any] = np.dtype(storage)
        self.is_float = label.startswith(("fp", "bf"))
        self.is_int = label.startswith("int")

    def __str__(self) -> str:
        return self.label

    __repr__ = __str__
    # Types are dict keys in hot loops, and Enum's own hash is slow because it is written in Python.
    __hash__ = object.__hash__

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type."""
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1


NOT_IN_NUMPY = (DType.BF16, DType.FP8E4M3, DType.FP8E5M2)
"""The types that need ml_dtypes, and that a model therefore gives as float32."""
NARROW_FLOATS = (DType.FP16, *NOT_IN_NUMPY)
