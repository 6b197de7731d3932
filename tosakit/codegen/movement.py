"""Layers that copy, index, resize or transform a tensor."""

import math

import numpy as np

from tosa_ref import DType, Node
from tosakit.codegen.arena import Overlap
from tosakit.codegen.arithmetic import Scalars
from tosakit.codegen.elementwise import Element, loop_nest
from tosakit.codegen.layers import Layer
from tosakit.codegen.syntax import C_TYPES, indices, linear, loop, loops
from tosakit.codegen.tensors import Tensor
from tosakit.codegen.vectors import lane_loop

# Shorter runs of bytes are quicker to copy one element at a time.
_SHORTEST_RUN = 8


def copy(layer: Layer, x: Tensor, y: Tensor) -> list[str]:
    """x and y have one shape, or y is dense."""
    nest = loop_nest(y.size, x.periods | y.periods)
    run_bytes = nest[-1][1] * y.itemsize
    if x.inner_stride == y.inner_stride == 1 and run_bytes >= _SHORTEST_RUN:
        start = [*nest[:-1], ("0", nest[-1][1])]
        to, source = layer.writes(y), layer.reads(x)
        run = f"tk_copy(&{to}[{y.index(start)}], &{source}[{x.index(start)}], {run_bytes});"
        return loops(nest[:-1], [run])

    def build(c: Scalars) -> None:
        element = Element(layer, c, nest)
        element.store(y, element.load(x))

    return loops(nest[:-1], lane_loop(*nest[-1], build))


def _by_index(layer: Layer, places: Tensor, rows: int, statement: str) -> list[str]:
    """Run a statement with each `index` in `places`, after checking it."""
    layer.can_fail = True
    nest = list(zip("nw", places.shape))
    index = f"const int32_t index = {layer.reads(places, 'indices')}[{places.index(nest)}];"
    return loops(nest, [index, f"if (index < 0 || index >= {rows}) return 1;", statement])


def _row(pointer: str, x: Tensor, row: str) -> str:
    return f"&{pointer}[{linear(('n', x.strides[0]), (row, x.strides[1]))}]"


def gather(layer: Layer, values: Tensor, places: Tensor, y: Tensor) -> list[str]:
    to, source = _row(layer.writes(y), y, "w"), _row(layer.reads(values), values, "index")
    statement = f"tk_copy({to}, {source}, {y.shape[2] * y.itemsize});"
    return _by_index(layer, places, values.shape[1], statement)


def scatter(layer: Layer, values: Tensor, places: Tensor, updates: Tensor, y: Tensor) -> list[str]:
    result, old = layer.writes(y), layer.reads(values, "values", Overlap(0))
    to, source = _row(result, y, "index"), _row(layer.reads(updates, "updates"), updates, "w")
    statement = f"tk_copy({to}, {source}, {y.shape[2] * y.itemsize});"
    kept = f"if ({result} != {old}) memmove({result}, {old}, {y.size * y.itemsize});"
    return [kept, *_by_index(layer, places, values.shape[1], statement)]


def resize(layer: Layer, node: Node, x: Tensor, y: Tensor) -> list[str]:
    nest = list(zip(("n", "oy", "ox", "c"), y.shape))
    source, bilinear = layer.reads(x), node.attrs["mode"] == "BILINEAR"
    setup = []
    for axis, name in enumerate("yx"):
        up, down = node.attrs["scale"][2 * axis : 2 * axis + 2]
        # Positions are moved up by one pixel, so that C's division rounds them down.
        place = linear((f"o{name}", down), plus=node.attrs["offset"][axis] + up)
        pixel = f"tk_min(tk_max(%s, 0), {x.shape[axis + 1] - 1})"
        whole, part = f"at_{name} / {up}", f"at_{name} % {up}"
        setup.append(f"const int32_t at_{name} = {place};")
        if not bilinear:
            setup.append(f"const int32_t {name}0 = {pixel % f'{whole} - (2 * ({part}) < {up})'};")
            continue
        setup.append(
            f"const int32_t {name}0 = {pixel % f'{whole} - 1'}, {name}1 = {pixel % whole};"
        )
        share, unit = (f"(float)({part}) / {up}.0f", "1.0f") if x.dtype.is_float else (part, up)
        setup.append(f"const {C_TYPES[y.dtype]} w{name}1 = {share}, w{name}0 = {unit} - w{name}1;")

    def at(row: int, column: int) -> str:
        return f"{source}[{linear(*zip(('n', f'y{row}', f'x{column}', 'c'), x.strides))}]"

    blend = " + ".join(f"({at(i, 0)} * wx0 + {at(i, 1)} * wx1) * wy{i}" for i in (0, 1))
    store = f"{layer.writes(y)}[{y.index(nest)}] = {blend if bilinear else at(0, 0)};"
    return loops(nest[:3], [*setup, *loops(nest[3:], [store])])


def fft(layer: Layer, real: Tensor, imaginary: Tensor, axis: int, inverse: bool) -> list[str]:
    """A radix-2 transform along one axis of two dense tensors, in place."""
    length, step = real.shape[axis], real.strides[axis]
    angles = (2 if inverse else -2) * np.pi * np.arange(length // 2) / length
    turns = layer.table(np.stack([np.cos(angles), np.sin(angles)], 1), DType.FP32, "turns")
    nest = indices(("row", "column"), (math.prod(real.shape[:axis]), step))
    start = linear((nest[0][0], length * step), (nest[1][0], 1))
    parts = layer.writes(real, "real"), layer.writes(imaginary, "imaginary")
    reorder = [
        "int32_t j = 0;",
        f"for (int32_t bit = 1; bit < {length}; bit *= 2) j = 2 * j + ((i & bit) != 0);",
        "if (i < j) {",
        f"const float r = re[i * {step}], m = im[i * {step}];",
        f"re[i * {step}] = re[j * {step}], im[i * {step}] = im[j * {step}];",
        f"re[j * {step}] = r, im[j * {step}] = m;",
        "}",
    ]
    butterfly = [
        f"const int32_t k = i & (half - 1), a = (2 * i - k) * {step}, b = a + half * {step};",
        f"const tk_float *turn = &{turns}[k * ({length} / half)];",
        "const float r = re[b] * turn[0] - im[b] * turn[1], m = re[b] * turn[1] + im[b] * turn[0];",
        "re[b] = re[a] - r, im[b] = im[a] - m;",
        "re[a] += r, im[a] += m;",
    ]
    return loops(
        nest,
        [
            f"tk_float *re = &{parts[0]}[{start}], *im = &{parts[1]}[{start}];",
            *loop("i", length, reorder),
            f"for (int32_t half = 1; half < {length}; half *= 2) {{",
            *loop("i", length // 2, butterfly),
            "}",
        ],
    )
