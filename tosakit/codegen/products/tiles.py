"""The loops of a product's layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tosa_ref import DType, Node, Op
from tosa_ref.ir.operators import PRODUCTS
from tosakit.codegen.arithmetic import INT32, INT64, Scalars, Value, fits, limits_of
from tosakit.codegen.elementwise import Element
from tosakit.codegen.layers import Layer
from tosakit.codegen.products import dsp, kernels
from tosakit.codegen.products.shapes import Dense, Depthwise
from tosakit.codegen.products.weights import Packed, Sums, Weights, pack, sums_of
from tosakit.codegen.products.windows import (
    Geometry,
    Windows,
    dense_windows,
    depthwise_windows,
    geometry_of,
)
from tosakit.codegen.syntax import indices, linear, loop, loops
from tosakit.codegen.tensors import Tensor
from tosakit.codegen.vectors import lane_loop

_PAIR = 2
_BY_COLUMN = (0, 1, 3, 2, 4)
# A larger tile loads each channel's constants less often, but its sums take more RAM.
# It may have this many sums, or more in a large layer.
_TILE_SUMS, _RESULTS_PER_SUM, _MOST_TILE_PIXELS = 256, 64, 16
_LEAST_BLOCK = 32
# So many pixels fit in registers. The first that divides a row is taken, which saves code.
_DEPTHWISE_TILES = (4, 5, 3)
# The compiler may unroll the loop over a tile's pixels up to this, for scalars and for vectors.
_MOST_UNROLLED_PIXELS = {1: 5, 4: 2}


class _Part(NamedTuple):
    """One of a layer's products. Its kernel leaves the sums of a tile in `scratch`."""

    node: Node
    sums: Sums
    shape: Dense | Depthwise
    packed: Packed
    scratch: str


def product(
    layer: Layer, members: Sequence[Node], x: Tensor, tensors: Mapping[Node, Tensor], y: Tensor
) -> list[str]:
    """The products among the members all have the same windows on x.

    x has its channels next to each other, and one for each output channel if depthwise.
    """
    nodes = [node for node in members if node.op in PRODUCTS]
    fused = [node for node in members if node.op not in PRODUCTS]
    g, channels, size = geometry_of(nodes[0], x), nodes[0].shape[-1], y.size
    views = [_weight_view(node, tensors[node.inputs[1]]) for node in nodes]
    may_swap = 1 in g.kernel or not layer.constants.for_several_shapes
    if may_swap and len(g.extent) == 2 and g.extent[1] == 1 and g.extent[0] > 1:
        # Tiles run along the width.
        g, views = g.swapped(), [view.transposed(_BY_COLUMN) for view in views]
    weights_per_batch = views[0].shape[0] > 1
    g = g if weights_per_batch else _one_batch_if_possible(g)
    if nodes[0].op == Op.DEPTHWISE_CONV2D:
        windows, block = depthwise_windows(layer, g, y), channels
        tile = min(windows.width, min(_DEPTHWISE_TILES, key=lambda n: windows.width % n > 0))
    else:
        windows, block = dense_windows(layer, g, y, _PAIR), _block(channels)
        tile = _dense_tile(windows.width, block, size)
    parts = [_part(layer, *pair, tensors, g, windows, tile, block) for pair in zip(nodes, views)]
    blocks = indices(["block"], [channels // block])
    if block < channels:
        # Later blocks read the windows again, so the result may not overwrite them.
        layer.keeps(x)

    def finish(pixels: int, c: Scalars) -> None:
        p = "p" if pixels > 1 else "0"
        position = [(linear(("pixel", 1), (p, 1)), size // channels), *blocks, ("c", block)]
        element = Element(layer, c, position, y, tile * channels)
        channel = linear((blocks[0][0], block), ("c", 1))
        known = {part.node: _result(element, part, p, channel) for part in parts}
        element.store(y, element.evaluate(fused, tensors, known)[members[-1]])
        if pixels > 1:
            c.repeat("p", pixels, may_unroll=pixels <= _MOST_UNROLLED_PIXELS[c.lanes])

    batches, rows = indices(["n"], g.x.shape[:1]), indices(["oy"], [windows.rows])
    row_starts = (batches[0][0], windows.rows * windows.width), (rows[0][0], windows.width)

    def run_tile(pixels: int) -> list[str]:
        pixel = [f"const int32_t pixel = {linear(*row_starts, ('ox', 1))};"]
        body = _multiply(layer, parts, windows, pixels, blocks[0][0])
        body += lane_loop("c", block, partial(finish, pixels))
        return [*pixel * (size > channels), *loops(blocks, body)]

    packing = [line for part in parts for line in part.packed.lines]
    each_batch = loops(rows, [*windows.each_row, *_tiles(windows.width, tile, run_tile)])
    if weights_per_batch:
        return [*windows.setup, *loops(batches, [*packing, *each_batch])]
    return [*windows.setup, *packing, *loops(batches, each_batch)]


def _part(
    layer: Layer,
    node: Node,
    view: Tensor,
    tensors: Mapping[Node, Tensor],
    g: Geometry,
    windows: Windows,
    tile: int,
    block: int,
) -> _Part:
    weights = Weights(
        view.transposed(_BY_COLUMN) if windows.by_column else view,
        node.attrs["b_zp" if node.op == Op.MATMUL else "weight_zp"],
        None if node.op == Op.MATMUL else tensors[node.inputs[2]],
        g.x.dtype,
        g.zero_point,
    )
    depthwise = node.op == Op.DEPTHWISE_CONV2D
    sums, channels, spare = sums_of(weights, depthwise), node.shape[-1], 0
    shape: Dense | Depthwise
    if depthwise:
        (height, width), matrix = g.kernel, weights.matrix
        steps = windows.tap_steps, windows.pixel_step
        pairs_fit = matrix is not None and matrix.min() > -128
        shape = Depthwise(
            sums.types, tile, channels, (height, width), *steps, windows.aligned, pairs_fit
        )
    else:
        shape = Dense(sums.types, min(tile, _PAIR), channels, weights.depth, windows.aligned)
        spare = dsp.widened_words(shape) if g.x.dtype.is_int else 0
    packed, shape = pack(layer, weights, shape), shape._replace(channels=block)
    scratch = layer.scratch(sums.types.sums, tile * shape.sum_row + spare, "sums")
    return _Part(node, sums, shape, packed, scratch)


def _multiply(
    layer: Layer, parts: Sequence[_Part], windows: Windows, pixels: int, block: str
) -> list[str]:
    """Call the kernels on the tile that starts at `ox`."""
    at_once = min(pixels, parts[0].shape.pixels)
    p = "p" if pixels > at_once else "0"
    first = linear(("ox", 1), (p, 1))
    lines = windows.each_call(first, at_once)
    for _, _, shape, packed, scratch in parts:
        if isinstance(shape, Depthwise):
            kernel = kernels.depthwise(layer.functions, shape._replace(pixels=at_once))
            operands = [windows.start(first, 0), packed.pointer]
        else:
            kernel = kernels.dense(layer.functions, shape._replace(pixels=at_once))
            operands = [windows.start(first, n) for n in range(at_once)]
            operands.append(linear((packed.pointer, 1), (block, shape.row_of(shape.channels))))
        lines.append(f"{kernel}({', '.join(operands)}, &{scratch}[{linear((p, shape.sum_row))}]);")
    return loop("p", pixels, lines, at_once) if pixels > at_once else lines


def _weight_view(node: Node, w: Tensor) -> Tensor:
    """As [batch, channels, *kernel, depth]."""
    if node.op == Op.MATMUL:
        view = w.transposed((0, 2, 1)).reshaped((w.shape[0], w.shape[2], 1, 1, w.shape[1]))
    elif node.op == Op.DEPTHWISE_CONV2D:
        view = w.reshaped((1, *w.shape[:2], node.shape[-1], 1))
        view = view and view.transposed((0, 3, 1, 2, 4))
    else:
        view = w.reshaped((1, *w.shape))
    assert view
    return view


def _one_batch_if_possible(g: Geometry) -> Geometry:
    """A product of single pixels is one long row, however they are arranged."""
    single = g.kernel == g.stride == (1, 1) and not (g.transposed or g.pads(0) or g.pads(1))
    pixels = g.x.size // g.x.shape[-1]
    row = g.x.reshaped((1, 1, pixels, g.x.shape[-1])) if single else None
    return g._replace(x=row, extent=(1, pixels)) if row else g


def _block(channels: int) -> int:
    """How many channels to sum at a time: all, unless they are many and divide into vectors."""
    sizes = range(_TILE_SUMS, _LEAST_BLOCK - 1, -4)
    return next((size for size in sizes if channels % size == 0), channels)


def _dense_tile(width: int, channels: int, results: int) -> int:
    """Whole pairs of pixels, in tiles that leave at most one pixel of a row over."""
    sums = max(_TILE_SUMS, results // _RESULTS_PER_SUM)
    most = min(_MOST_TILE_PIXELS, max(_PAIR, sums // channels), width)
    return max((n for n in range(_PAIR, most + 1, _PAIR) if width % n <= 1), default=1)


def _result(element: Element, part: _Part, pixel: str, channel: str) -> Value:
    """A product's own result, for a pixel of the tile."""
    c, (node, sums, shape, packed, scratch) = element.c, part
    dtype = sums.types.sums
    total = c.load(scratch, linear((pixel, shape.sum_row), ("c", 1)), dtype, 1, limits_of(dtype))
    if packed.correction:
        total = c.add(total, c.load(packed.correction, channel, dtype, 1, limits_of(dtype)))
    if sums.constant:
        total = c.add(total, element.load(sums.constant.broadcast(node.shape), "bias"))
    total = total._replace(low=sums.bounds[0], high=sums.bounds[1])
    if sums.bias:
        if node.dtype is DType.INT48:
            total = c.let(total.text, INT64, total.range)
        total = c.add(total, element.load(sums.bias.broadcast(node.shape), "bias"))
    if total.type == INT64 and (node.dtype is DType.INT32 or fits(total.range)):
        return c.let(f"(int32_t){total.text}", INT32, total.range)
    return total


def _tiles(width: int, tile: int, run_tile: Callable[[int], list[str]]) -> list[str]:
    whole = width - width % tile
    lines = loop("ox", whole, run_tile(tile), tile)
    if whole < width:
        lines += ["{", f"const int32_t ox = {whole};", *run_tile(width - whole), "}"]
    return lines
