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

_DENSE_TILE = 2
# The most pixels that fit in registers comes first. A size that divides a row saves code.
_DEPTHWISE_TILES = (4, 5, 3)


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
    if is_depthwise:
        tile = min(g.extent[1], min(_DEPTHWISE_TILES, key=lambda n: g.extent[1] % n > 0))
        windows = depthwise_windows(layer, g, y, tile)
    else:
        windows = dense_windows(layer, g, y, _DENSE_TILE)
        tile = min(windows.width, _DENSE_TILE)
    weights = Weights(
        values.transposed((0, 1, 3, 2, 4)) if windows.by_column else values,
        node.attrs["b_zp" if node.op == Op.MATMUL else "weight_zp"],
        None if node.op == Op.MATMUL else tensors[node.inputs[2]],
        x.dtype,
        g.zero_point,
    )
    sums = sums_of(weights)
    types, shape = sums.types, _kernel_shape(is_depthwise, g, windows, weights, sums, tile)
    scratch_size = tile * shape.sum_row
    if isinstance(shape, Dense):
        room = Tensor.new(types.weights, (shape.sum_row, shape.weight_row))
        scratch_size += 0 if x.dtype.is_float else dsp.widened_words(shape)
    else:
        room = Tensor.new(types.weights, (weights.depth, shape.sum_row)).transposed((1, 0))
    packed = pack(layer, weights, types, room)
    scratch = layer.scratch(types.sums, scratch_size, "sums")

    def finish(pixels: int, c: Scalars) -> None:
        for p in range(pixels):
            position = [(linear(("pixel", 1), plus=p), node.size // channels), ("c", channels)]
            element = Element(layer, c, position, y, tile * channels)
            index = linear(("c", 1), plus=p * shape.sum_row)
            total = c.load(scratch, index, types.sums, 1, limits_of(types.sums))
            if packed.correction:
                total = c.add(
                    total, c.load("correction", "c", types.sums, 1, limits_of(types.sums))
                )
            known = {node: _biased(element, node, total, sums)}
            element.store(y, element.evaluate(fused, tensors, known)[[node, *fused][-1]])

    def run_tile(pixels: int) -> list[str]:
        if isinstance(shape, Dense):
            kernel = kernels.dense(layer.functions, shape._replace(pixels=pixels))
        else:
            kernel = kernels.depthwise(layer.functions, shape._replace(pixels=pixels))
        starts = map(windows.start, range(1 if is_depthwise else pixels))
        lines = [
            *windows.each_tile(pixels),
            f"{kernel}({', '.join(starts)}, {packed.pointer}, {scratch});",
            *lane_loop("c", channels, partial(finish, pixels)),
        ]
        first = linear(
            (batches[0][0], windows.rows * windows.width), (rows[0][0], windows.width), ("ox", 1)
        )
        return [f"const int32_t pixel = {first};"] * (node.size > channels) + lines

    batches, rows = indices(["n"], g.x.shape[:1]), indices(["oy"], [windows.rows])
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


def _kernel_shape(
    is_depthwise: bool, g: Geometry, windows: Windows, weights: Weights, sums: Sums, tile: int
) -> Dense | Depthwise:
    channels = weights.values.shape[1]
    if not is_depthwise:
        return Dense(sums.types, tile, channels, weights.depth, windows.aligned)
    pairs_fit = weights.matrix is not None and weights.matrix.min() > -128
    height, width = g.kernel
    return Depthwise(
        sums.types,
        tile,
        channels,
        (height, width),
        windows.tap_steps,
        windows.pixel_step,
        windows.aligned,
        pairs_fit,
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
