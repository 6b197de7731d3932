"""The loops of a product's layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from tosa_ref import DType, Node, Op
from tosakit.codegen.arithmetic import INT32, INT64, Scalars, Value, fits, limits_of
from tosakit.codegen.elementwise import Element
from tosakit.codegen.layers import Layer
from tosakit.codegen.products import dsp, kernels
from tosakit.codegen.products.shapes import Dense, Depthwise
from tosakit.codegen.products.weights import Sums, Weights, pack, sums_of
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
# A larger tile loads each channel's constants less often, but its sums take more RAM.
# It may have this many sums, or more in a large layer.
_TILE_SUMS, _RESULTS_PER_SUM, _MOST_TILE_PIXELS = 256, 64, 16
_LEAST_BLOCK = 32
# So many pixels fit in registers. The first that divides a row is taken, which saves code.
_DEPTHWISE_TILES = (4, 5, 3)
# The compiler may unroll the loop over a tile's pixels up to this, for scalars and for vectors.
_MOST_UNROLLED_PIXELS = {1: 5, 4: 2}


def product(
    layer: Layer,
    node: Node,
    x: Tensor,
    fused: Sequence[Node],
    tensors: Mapping[Node, Tensor],
    y: Tensor,
) -> list[str]:
    """`x` has its channels next to each other, and one for each output channel if depthwise."""
    g, channels = geometry_of(node, x), node.shape[-1]
    values = _weight_view(node, tensors[node.inputs[1]])
    if len(g.extent) == 2 and g.extent[1] == 1 and g.extent[0] > 1:
        # Tiles run along the width.
        g, values = g.swapped(), values.transposed((0, 1, 3, 2, 4))
    g = _one_batch_if_possible(g) if values.shape[0] == 1 else g
    is_depthwise = node.op == Op.DEPTHWISE_CONV2D
    windows = depthwise_windows(layer, g, y) if is_depthwise else dense_windows(layer, g, y, _PAIR)
    weights = Weights(
        values.transposed((0, 1, 3, 2, 4)) if windows.by_column else values,
        node.attrs["b_zp" if node.op == Op.MATMUL else "weight_zp"],
        None if node.op == Op.MATMUL else tensors[node.inputs[2]],
        x.dtype,
        g.zero_point,
    )
    sums = sums_of(weights)
    shape = (_depthwise_shape if is_depthwise else _dense_shape)(g, windows, weights, sums)
    packed = pack(layer, weights, shape)
    tile = shape.pixels
    if isinstance(shape, Dense):
        shape = shape._replace(channels=_block(channels))
        tile = _dense_tile(windows.width, shape.channels, y.size)
    blocks = indices(["block"], [channels // shape.channels])
    block = blocks[0][0]
    if shape.channels < channels:
        # Later blocks read the windows again, so the result may not overwrite them.
        layer.keeps(x)
    spare = dsp.widened_words(shape) if isinstance(shape, Dense) and x.dtype.is_int else 0
    scratch = layer.scratch(sums.types.sums, tile * shape.sum_row + spare, "sums")

    def multiply(pixels: int) -> list[str]:
        if isinstance(shape, Depthwise):
            kernel = kernels.depthwise(layer.functions, shape._replace(pixels=pixels))
            return [f"{kernel}({windows.start('ox', 0)}, {packed.pointer}, {scratch});"]
        at_once, p = min(pixels, _PAIR), "p" if pixels > _PAIR else "0"
        first = linear(("ox", 1), (p, 1))
        kernel = kernels.dense(layer.functions, shape._replace(pixels=at_once))
        starts = ", ".join(windows.start(first, n) for n in range(at_once))
        first_row = linear((packed.pointer, 1), (block, shape.channels * shape.weight_row))
        call = f"{kernel}({starts}, {first_row}, &{scratch}[{linear((p, shape.sum_row))}]);"
        lines = [*windows.each_call(first, at_once), call]
        return loop("p", pixels, lines, _PAIR) if pixels > _PAIR else lines

    def finish(pixels: int, c: Scalars) -> None:
        p, dtype = "p" if pixels > 1 else "0", sums.types.sums
        position = [
            (linear(("pixel", 1), (p, 1)), node.size // channels),
            *blocks,
            ("c", shape.channels),
        ]
        element = Element(layer, c, position, y, tile * channels)
        total = c.load(scratch, linear((p, shape.sum_row), ("c", 1)), dtype, 1, limits_of(dtype))
        if packed.correction:
            channel = linear((block, shape.channels), ("c", 1))
            total = c.add(total, c.load(packed.correction, channel, dtype, 1, limits_of(dtype)))
        known = {node: _biased(element, node, total, sums)}
        element.store(y, element.evaluate(fused, tensors, known)[[node, *fused][-1]])
        if pixels > 1:
            c.repeat("p", pixels, may_unroll=pixels <= _MOST_UNROLLED_PIXELS[c.lanes])

    batches, rows = indices(["n"], g.x.shape[:1]), indices(["oy"], [windows.rows])
    row_starts = (batches[0][0], windows.rows * windows.width), (rows[0][0], windows.width)

    def run_tile(pixels: int) -> list[str]:
        pixel = [f"const int32_t pixel = {linear(*row_starts, ('ox', 1))};"]
        finished = lane_loop("c", shape.channels, partial(finish, pixels))
        return [*pixel * (node.size > channels), *loops(blocks, [*multiply(pixels), *finished])]

    each_batch = loops(rows, [*windows.each_row, *_tiles(windows.width, tile, run_tile)])
    if values.shape[0] > 1:
        return [*windows.setup, *loops(batches, [*packed.each_batch, *each_batch])]
    return [*windows.setup, *packed.each_batch, *loops(batches, each_batch)]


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


def _dense_shape(g: Geometry, windows: Windows, weights: Weights, sums: Sums) -> Dense:
    pixels, channels = min(windows.width, _PAIR), weights.values.shape[1]
    return Dense(sums.types, pixels, channels, weights.depth, windows.aligned)


def _block(channels: int) -> int:
    """How many channels to sum at a time: all, unless they are many and divide into vectors."""
    sizes = range(_TILE_SUMS, _LEAST_BLOCK - 1, -4)
    return next((size for size in sizes if channels % size == 0), channels)


def _dense_tile(width: int, channels: int, results: int) -> int:
    """Whole pairs of pixels, in tiles that leave at most one pixel of a row over."""
    sums = max(_TILE_SUMS, results // _RESULTS_PER_SUM)
    most = min(_MOST_TILE_PIXELS, max(_PAIR, sums // channels), width)
    return max((n for n in range(_PAIR, most + 1, _PAIR) if width % n <= 1), default=1)


def _depthwise_shape(g: Geometry, windows: Windows, weights: Weights, sums: Sums) -> Depthwise:
    (height, width), matrix = g.kernel, weights.matrix
    return Depthwise(
        sums.types,
        min(windows.width, min(_DEPTHWISE_TILES, key=lambda n: windows.width % n > 0)),
        weights.values.shape[1],
        (height, width),
        windows.tap_steps,
        windows.pixel_step,
        windows.aligned,
        pairs_fit=matrix is not None and matrix.min() > -128,
    )


def _biased(element: Element, node: Node, total: Value, sums: Sums) -> Value:
    """The product's own result."""
    c = element.c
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
