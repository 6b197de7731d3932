"""Regions of memory that check their bounds, and know which bytes have been written."""

from typing import Any, NamedTuple, Self

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator.errors import MemoryFault

BYTE = np.dtype(np.uint8)


class View(NamedTuple):
    """An array's place in a region. Its offset and strides are in bytes."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any] = BYTE

    @classmethod
    def flat(cls, offset: int, count: int, dtype: np.dtype[Any] = BYTE) -> Self:
        return cls(offset, (count,), (dtype.itemsize,), dtype)

    @property
    def span(self) -> tuple[int, int]:
        """The address of its lowest byte, and the one after its highest."""
        start, end = self.offset, self.offset + self.dtype.itemsize
        for size, stride in zip(self.shape, self.strides):
            if stride < 0:
                start += (size - 1) * stride
            else:
                end += (size - 1) * stride
        return start, end

    @property
    def geometry(self) -> tuple[object, ...]:
        """What is equal in two views of the same elements. Axes of size 1 do not count."""
        axes = [axis for axis in zip(self.shape, self.strides) if axis[0] > 1]
        return self.offset, self.dtype.itemsize, axes


class Region:
    def __init__(self, name: str, data: Array, *, initialized: bool) -> None:
        self.name = name
        self._data = data
        self._unwritten = np.zeros(len(data), BYTE) if initialized else np.ones(len(data), BYTE)

    @classmethod
    def blank(cls, name: str, size: int) -> Self:
        return cls(name, np.zeros(size, BYTE), initialized=False)

    def read(self, view: View) -> Array:
        """The result shares the region's memory, so copy it before the next write."""
        values, unwritten = self.peek(view)
        if unwritten.any():
            index = np.argwhere(unwritten)[0]
            address = view.offset + int(index @ view.strides)
            raise MemoryFault(f"reads address {address} of {self.name}, which nothing wrote")
        return values

    def peek(self, view: View) -> tuple[Array, Array]:
        """The values, and an array that is not zero where they are unwritten."""
        return self._arrays(view, "reads")

    def write(self, view: View, values: Array, unwritten: Array | int = 0) -> None:
        """Stores the values' low bits. A copy passes on which of its bytes were unwritten."""
        target, flags = self._arrays(view, "writes")
        if not target.flags.writeable:
            raise MemoryFault(f"writes address {view.offset} of {self.name}, which is read-only")
        target[...] = values
        flags[...] = unwritten

    def clash(self, one: View, other: View) -> bool:
        """Whether the views share bytes without being the same elements in the same order."""
        return self.overlap(one, other) and one.geometry != other.geometry

    def overlap(self, one: View, other: View) -> bool:
        (start, end), (other_start, other_end) = one.span, other.span
        if end <= other_start or other_end <= start:
            return False
        return np.shares_memory(self.peek(one)[0], self.peek(other)[0])

    def forget(self) -> None:
        self._unwritten[:] = 1

    def _arrays(self, view: View, verb: str) -> tuple[Array, Array]:
        start, end = view.span
        if start < 0 or end > len(self._data):
            raise MemoryFault(
                f"{verb} addresses {start} to {end - 1} of {self.name}, "
                f"which has {len(self._data)} bytes"
            )
        return (
            np.ndarray(view.shape, view.dtype, self._data, view.offset, view.strides),
            np.ndarray(view.shape, view.dtype, self._unwritten, view.offset, view.strides),
        )


class Access(NamedTuple):
    """Memory that an operation reads or writes."""

    region: Region
    view: View
    use: str
    """The name of a feature map, or "weights", "scales", "table", "buffers" or "DMA"."""
    writes: bool = False
