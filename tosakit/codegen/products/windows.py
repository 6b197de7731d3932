"""Finds the inputs of each output pixel, copying as few of them as it can."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tosa_ref import Node, Op, Shape
from tosakit.codegen.arena import Overlap
from tosakit.codegen.layers import Layer
from tosakit.codegen.syntax import grouped, indices, linear, loop, loops
from tosakit.codegen.tensors import Tensor, dense_strides

# A copy of a few rows may be this large even if that is more than the whole input.
_SMALL_COPY_BYTES = 4096


class Geometry(NamedTuple):
    """A convolution's input, as [batch, *space, channels], and its attributes for each axis."""

    x: Tensor
    extent: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    zero_point: int
    transposed: bool = False

    def span(self, axis: int) -> int:
        """How many places the windows cover along an axis, with their padding."""
        reach = (self.kernel[axis] - 1) * self.dilation[axis] + 1
        return (self.extent[axis] - 1) * self.stride[axis] + reach

    def pads(self, axis: int) -> bool:
        return self.before[axis] > 0 or self.span(axis) > self.x.shape[axis + 1]

    def swapped(self) -> "Geometry":
        """With height and width exchanged."""
        extent, kernel, stride, dilation, before = (axes[::-1] for axes in self[1:6])
        x = self.x.transposed((0, 2, 1, 3))
        return Geometry(x, extent, kernel, stride, dilation, before, *self[6:])


def geometry_of(node: Node, x: Tensor) -> Geometry:
    attrs = node.attrs
    if node.op == Op.MATMUL:
        (batch, rows, depth), ones = x.shape, (1, 1)
        image = x.reshaped((batch, 1, rows, depth))
        assert image
        return Geometry(image, (1, rows), ones, ones, ones, (0, 0), attrs["a_zp"])
    weights, transposed = node.inputs[1].shape, node.op == Op.TRANSPOSE_CONV2D
    return Geometry(
        x,
        node.shape[1:-1],
        weights[:2] if node.op == Op.DEPTHWISE_CONV2D else weights[1:-1],
        attrs["stride"],
        attrs.get("dilation", (1, 1)),
        attrs["out_pad" if transposed else "pad"][::2],
        attrs["input_zp"],
        transposed,
    )


class Windows(NamedTuple):
    """The code that finds windows. The output is `rows` rows of `width` pixels in each batch.

    The loops around it have the indices `n` and `oy`.
    """

    rows: int
    width: int
    start: Callable[[str, int], str]
    """A pointer to a window, given the first pixel of a kernel's call and a number after it."""
    aligned: bool
    setup: list[str]
    each_row: list[str]
    each_call: Callable[[str, int], list[str]] = lambda first, pixels: []
    tap_steps: tuple[int, int] = (0, 0)
    pixel_step: int = 0
    by_column: bool = False
    """Whether a window holds its taps column by column, instead of row by row."""


def _on_words(x: Tensor, *distances: int) -> bool:
    return all(distance * x.itemsize % 4 == 0 for distance in distances)


def dense_windows(layer: Layer, g: Geometry, y: Tensor, at_once: int) -> Windows:
    """Windows whose taps are next to each other in memory."""
    x, channels = g.x, g.x.shape[-1]
    if len(g.kernel) != 2 or g.transposed or (g.dilation[1] > 1 and g.kernel[1] > 1):
        return _patches(layer, g, at_once)
    adjacent = g.kernel[0] == 1 and (g.kernel[1] == 1 or x.strides[2] == channels)
    if adjacent and not (g.pads(0) or g.pads(1)):
        return _direct(layer, g, y)
    if g.span(1) * g.kernel[0] * channels > max(_SMALL_COPY_BYTES // x.itemsize, 1.25 * x.size):
        return _patches(layer, g, at_once)
    return _copied(layer, g, y, (channels, g.kernel[0] * channels))._replace(by_column=True)


def depthwise_windows(layer: Layer, g: Geometry, y: Tensor) -> Windows:
    if not (g.pads(0) or g.pads(1)):
        return _direct(layer, g, y)
    channels = g.x.shape[-1]
    return _copied(layer, g, y, (g.span(1) * channels, channels))


def _overlap(g: Geometry, y: Tensor, rows_read: int) -> Overlap | None:
    """Let each output row end before the first input row that is still to be read.

    `rows_read` is 1 if a row's inputs are all read before any of it is written, and otherwise 0.
    """
    x, rows = g.x, g.extent[0]
    if x.shape[0] > 1 or not x.strides[1] >= x.strides[2] >= 0:
        return None
    written, row_bytes = y.size * y.itemsize // rows, x.strides[1] * x.itemsize
    leads = [
        (row + 1) * written - max(0, (row + rows_read) * g.stride[0] - g.before[0]) * row_bytes
        for row in range(rows - rows_read)
    ]
    return Overlap(max([0, *leads]))


def _direct(layer: Layer, g: Geometry, y: Tensor) -> Windows:
    x, (rows, width) = g.x, g.extent
    batch_step, row_step, step = (
        x.strides[0],
        g.stride[0] * x.strides[1],
        g.stride[1] * x.strides[2],
    )
    overlap = _overlap(g, y, 0)
    if rows == 1 or row_step == width * step:
        rows, width, row_step = 1, rows * width, 0
        if x.shape[0] == 1 and min(x.strides) >= 0:
            # A tile's sums are complete before any of it is written.
            pixel_bytes = y.size * y.itemsize // width
            overlap = Overlap(max(0, width * (pixel_bytes - step * x.itemsize)))
    pointer = layer.reads(x, "x", overlap, overreads=True)
    terms = ("n", batch_step * (x.shape[0] > 1)), ("oy", row_step)
    taps = g.dilation[0] * x.strides[1], g.dilation[1] * x.strides[2]
    return Windows(
        rows,
        width,
        lambda first, p: f"&{pointer}[{linear(*terms, (first, step), plus=p * step)}]",
        _on_words(x, x.offset, *x.strides[:3]),
        [],
        [],
        tap_steps=taps,
        pixel_step=step,
    )


def _copied(layer: Layer, g: Geometry, y: Tensor, steps: tuple[int, int]) -> Windows:
    """Copy the rows under one output row, with padding. `steps` lead to the next row and column."""
    x, (rows, width) = g.x, g.extent
    _, height, columns, channels = x.shape
    size, pixel_bytes = g.kernel[0] * g.span(1) * channels, channels * x.itemsize
    source, copy = layer.reads(x, "x", _overlap(g, y, 1)), layer.scratch(x.dtype, size, "rows")
    columns = min(columns, g.span(1) - g.before[1])
    in_one_run = steps[1] == channels and (x.strides[2] == channels or columns == 1)
    nest = indices(["ix"], [1 if in_one_run else columns])
    run_bytes = pixel_bytes * (columns if in_one_run else 1)
    to = f"&{copy}[{linear(('ky', steps[0]), (nest[0][0], steps[1]), plus=g.before[1] * steps[1])}]"
    place = linear(
        ("n", x.strides[0] * (x.shape[0] > 1)), ("iy", x.strides[1]), (nest[0][0], x.strides[2])
    )
    iy = linear(("oy", g.stride[0] * (rows > 1)), ("ky", g.dilation[0]), plus=-g.before[0])
    row = [
        f"const int32_t iy = {iy};",
        f"if (iy >= 0 && iy < {height}) {{",
        *loops(nest, [f"tk_copy({to}, &{source}[{place}], {run_bytes});"]),
        "} else {",
        *loops(nest, [f"tk_fill({to}, {g.zero_point}, {run_bytes});"]),
        "}",
    ]
    step = g.stride[1] * steps[1]
    return Windows(
        rows,
        width,
        lambda first, p: f"&{copy}[{linear((first, step), plus=p * step)}]",
        _on_words(x, *steps),
        [f"tk_fill({copy}, {g.zero_point}, {size * x.itemsize});"] if g.pads(1) else [],
        loop("ky", g.kernel[0], row) if columns > 0 else [f"(void){source};"],
        tap_steps=(steps[0], g.dilation[1] * steps[1]),
        pixel_step=step,
    )


def _patches(layer: Layer, g: Geometry, at_once: int) -> Windows:
    """Copy each window tap by tap, which serves any convolution."""
    x, channels = g.x, g.x.shape[-1]
    depth, width = math.prod(g.kernel) * channels, math.prod(g.extent)
    source, patch = layer.reads(x), layer.scratch(x.dtype, at_once * depth, "patches")
    taps = indices((f"k{axis}" for axis in range(len(g.kernel))), g.kernel)
    places, tests, terms = [], [], [("n", x.strides[0] * (x.shape[0] > 1))]
    for axis, inner in enumerate(dense_strides(g.extent)):
        name, tap, stride = f"i{axis}", taps[axis][0], g.stride[axis]
        out = f"at / {inner} % {g.extent[axis]}"
        if g.transposed:
            place = linear((out, 1), (tap, -1), plus=-g.before[axis])
            tests.append(f"{name} % {stride} == 0")
        else:
            place = linear((out, stride), (tap, g.dilation[axis]), plus=-g.before[axis])
        places.append(f"const int32_t {name} = {place};")
        index = f"{name} / {stride}" if g.transposed else name
        tests.append(f"{name} >= 0 && {grouped(index)} < {x.shape[axis + 1]}")
        terms.append((index, x.strides[axis + 1]))
    # Every kind of window has its taps in one order, so that all shapes can share their weights.
    by_column = len(g.kernel) == 2
    steps = (
        (channels, g.kernel[0] * channels) if by_column else dense_strides((*g.kernel, channels))
    )
    to = f"&{patch}[{linear(('patch', depth), *zip((tap for tap, _ in taps), steps))}]"
    body = [
        *places,
        f"if ({' && '.join(tests)}) {{",
        f"tk_copy({to}, &{source}[{linear(*terms)}], {channels * x.itemsize});",
        "} else {",
        f"tk_fill({to}, {g.zero_point}, {channels * x.itemsize});",
        "}",
    ]
    return Windows(
        1,
        width,
        lambda first, p: f"&{patch}[{p * depth}]",
        _on_words(x, depth),
        [],
        [],
        lambda first, pixels: loop(
            "patch", pixels, [f"const int32_t at = {first} + patch;", *loops(taps, body)]
        ),
        by_column=by_column,
    )
