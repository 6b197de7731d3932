"""Packs a product's weights for its kernel, and folds the zero points into them and the bias."""

import math
from typing import NamedTuple

import numpy as np

from tosa_ref import Array, DType
from tosakit.codegen.arithmetic import Range, Scalars, fits, number
from tosakit.codegen.elementwise import Element, loop_nest
from tosakit.codegen.layers import Layer
from tosakit.codegen.products.shapes import Dense, Depthwise, Types, half_of
from tosakit.codegen.syntax import loop, loops
from tosakit.codegen.tensors import Tensor
from tosakit.codegen.vectors import lane_loop


class Weights(NamedTuple):
    """`values` is [batch, channels, *taps], with the taps in the order of a window."""

    values: Tensor
    zero_point: int
    bias: Tensor | None
    x: DType
    x_zero_point: int

    @property
    def depth(self) -> int:
        return math.prod(self.values.shape[2:])

    @property
    def in_half_bytes(self) -> bool:
        is_constant = self.values.array is not None
        return is_constant and self.values.dtype is DType.INT4 and not self.zero_point

    @property
    def matrix(self) -> Array | None:
        """A row for each channel, if they can be packed ahead of time."""
        array = self.values.array
        if array is None or len(array) > 1:
            return None
        matrix = array.reshape(-1, self.depth)
        return matrix if self.x.is_float else matrix.astype(np.int16) - np.int16(self.zero_point)


class Sums(NamedTuple):
    """A kernel's types, what must be added to its sums, and their range with the constant part."""

    types: Types
    bounds: Range
    constant: Tensor | None
    bias: Tensor | None
    """A bias that is not folded into `constant`."""


def sums_of(weights: Weights, depthwise: bool) -> Sums:
    x, matrix, bias = weights.x, weights.matrix, weights.bias
    if x.is_float:
        return Sums(Types(x, x, x), (0, 0), None, bias)
    low, high = (limit - weights.x_zero_point for limit in x.limits)
    if matrix is None:
        dtype = DType.INT16 if weights.zero_point or weights.values.itemsize > 1 else DType.INT8
        largest = 2 ** (weights.values.dtype.bits - 1) + abs(weights.zero_point)
        reach = weights.depth * largest * max(-low, high)
        bounds, constant = (-reach, reach), None
    else:
        dtype = DType.INT8 if fits((matrix.min(), matrix.max()), DType.INT8.limits) else DType.INT16
        up, down = (part(matrix, 0).sum(1, dtype=np.int64) for part in (np.maximum, np.minimum))
        added: Array | int = 0
        if bias and bias.array is not None:
            added, bias = bias.array.astype(np.int64), None
        reach = int((up - down).max()) * max(-low, high)
        bounds = (
            int((added + up * low + down * high).min()),
            int((added + up * high + down * low).max()),
        )
        folded = added - weights.x_zero_point * (up + down)
        narrow = fits((folded.min(), folded.max()))
        constant = Tensor.of(folded, DType.INT32 if narrow else DType.INT48)
    sums = DType.INT32 if fits(bounds) and fits((0, reach)) else DType.INT48
    # A kernel may multiply by an int4 where it lies, in the high half of a byte.
    if weights.in_half_bytes and not depthwise and sums is DType.INT32 and fits((0, 16 * reach)):
        dtype = DType.INT4
    return Sums(Types(x, dtype, sums), bounds, constant, bias)


class Packed(NamedTuple):
    pointer: str
    lines: list[str]
    """What packs the weights of batch `n` at run time."""
    correction: str | None
    """A pointer to what the input's zero point adds to each channel, if found at run time."""


def as_packed(table: Tensor) -> Tensor:
    """A constant [1, rows, depth] in the very bytes that a layer with those weights stores."""
    assert table.array is not None
    _, rows, depth = table.shape
    shape = Dense(Types(table.dtype, table.dtype, DType.INT32), 1, rows, depth, True)
    padding = (0, 0), (0, shape.sum_row - rows), (0, shape.weight_row - depth)
    return Tensor.of(np.pad(table.array, padding), table.dtype).box((0, 0, 0), table.shape)


def _in_pairs(array: Array) -> Array:
    """Bytes of two int4, which are neighbours along the first axis."""
    return np.asarray(array[1::2] * 16 + array[::2] % 16)


def _expanded(layer: Layer, weights: Array) -> Packed:
    """A depthwise layer has few weights and reads each many times, so it unpacks them first."""
    pairs = layer.table(_in_pairs(weights), DType.INT8, "weights")
    pointer = layer.scratch(DType.INT8, weights.size, "packed")
    weight = half_of(f"{pairs}[i / 2]", "i")
    return Packed(pointer, loop("i", weights.size, [f"{pointer}[i] = (int8_t)({weight});"]), None)


def pack(layer: Layer, weights: Weights, shape: Dense | Depthwise) -> Packed:
    channels, depth, types = shape.channels, weights.depth, shape.types
    if isinstance(shape, Dense):
        order, room = (0, 1), (shape.sum_row, shape.weight_row)
    else:
        order, room = (1, 0), (depth, shape.sum_row)
    packed = Tensor.new(types.weights, room).transposed(order)
    if (matrix := weights.matrix) is not None:
        padding = [(0, full - used) for full, used in zip(packed.shape, matrix.shape)]
        array = np.pad(matrix, padding).transpose(order)
        if types.weights is DType.INT4:
            return Packed(layer.table(_in_pairs(array), DType.INT8, "weights"), [], None)
        if weights.in_half_bytes and isinstance(shape, Depthwise):
            return _expanded(layer, array.ravel())
        return Packed(layer.table(array, types.weights, "weights"), [], None)
    values, pointer = weights.values, layer.temporary(packed, "packed")
    taps = loop_nest(depth, [period for period in values.periods if period < depth])
    position = [("n", values.shape[0]), ("channel", channels), *taps]
    target = packed.box((0, 0), (channels, depth))

    def build(c: Scalars) -> None:
        value = Element(layer, c, position).load(values, "weights")
        value = value if types.x.is_float else c.subtract(value, number(weights.zero_point))
        c.store(pointer, target.index(position[1:]), types.weights, packed.strides[1], value)
        if weights.x_zero_point:
            c.add_lanes("total", value)

    row, correction = loops(taps[:-1], lane_loop(*taps[-1], build)), None
    if weights.x_zero_point:
        correction = layer.scratch(types.sums, channels, "correction")
        product = f"{'(int64_t)' * (types.sums is DType.INT48)}total * {-weights.x_zero_point}"
        row = ["int32_t total = 0;", *row, f"{correction}[channel] = {product};"]
    cleared = [f"tk_fill({pointer}, 0, {packed.size * packed.itemsize});"]
    lines = cleared * (packed.size > target.size) + loop("channel", channels, row)
    return Packed(pointer, lines, correction)
