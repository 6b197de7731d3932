"""Reductions and pools, which fold many elements into one."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tosa_ref import Array, DType, Node, Op
from tosakit.codegen.arithmetic import FLOAT, Scalars, Value, limits_of, number
from tosakit.codegen.elementwise import Element, range_of
from tosakit.codegen.formulas import apply_scale, extreme
from tosakit.codegen.layers import Layer
from tosakit.codegen.syntax import indices, linear, loop, loops
from tosakit.codegen.tensors import Position, Tensor
from tosakit.codegen.vectors import lane_loop

_SUMS = (Op.REDUCE_SUM, Op.AVG_POOL2D)
_MINIMA = (Op.REDUCE_MIN, Op.REDUCE_ALL)


def _start(node: Node) -> Value:
    """The total of no elements."""
    dtype = node.inputs[0].dtype
    if node.op in (*_SUMS, Op.REDUCE_PRODUCT):
        return number((float if dtype.is_float else int)(node.op == Op.REDUCE_PRODUCT))
    if not dtype.is_float:
        return number(limits_of(dtype)[node.op in _MINIMA])
    if node.attrs["nan_mode"] == "IGNORE":
        return number(math.nan)
    return number(math.inf if node.op in _MINIMA else -math.inf)


def _combine(c: Scalars, node: Node, total: Value, x: Value) -> str:
    """The statement that takes one more element into the total."""
    if node.op in _SUMS:
        combined = c.add(total, x)
    elif node.op == Op.REDUCE_PRODUCT:
        combined = c.multiply(total, x)
    else:
        combined = extreme(c, node.op not in _MINIMA, node.attrs.get("nan_mode", ""), total, x)
    return f"{total.text} = {combined.text};"


def reduction(
    layer: Layer, members: Sequence[Node], tensors: Mapping[Node, Tensor], y: Tensor
) -> list[str]:
    """The last member reduces what the others compute."""
    *before, node = members
    (x,), axis = node.inputs, node.attrs["axis"]
    length, inner = x.shape[axis], math.prod(x.shape[axis + 1 :])
    outer = indices(["row"], [math.prod(x.shape[:axis])])

    def read(c: Scalars, position: Position) -> Value:
        element = Element(layer, c, position)
        return element.evaluate(before, tensors)[x] if before else element.load(tensors[x])

    if node.op == Op.ARGMAX:
        nest, c = [*outer, *indices(["c"], [inner])], Scalars()
        value = read(c, [*outer, ("k", length), nest[-1]])
        return loops(nest, _argmax(node, c, value, f"{layer.writes(y)}[{y.index(nest)}]"))

    if inner == 1:
        scalars = Scalars()
        total = scalars.variable("total", _start(node), DType.INT32.limits)

        def along(c: Scalars) -> None:
            value = read(c, [*outer, ("k", length)])
            across = "addva" if node.op in _SUMS else "minv" if node.op in _MINIMA else "maxv"
            if c.lanes > 1:
                c.lines.append(f"total = v{across}q_s32(total, {c.operand(value)});")
            else:
                c.lines.append(_combine(c, node, total, value))

        scalars.lines += lane_loop("k", length, along)
        Element(layer, scalars, outer).store(y, total)
        return loops(outer, scalars.lines)

    def across(c: Scalars) -> None:
        total = c.variable("total", _start(node), DType.INT32.limits)
        first = len(c.lines)
        c.lines.append(_combine(c, node, total, read(c, [*outer, ("k", length), ("c", inner)])))
        c.lines[first:] = loop("k", length, c.lines[first:])
        Element(layer, c, [*outer, ("c", inner)]).store(y, total)

    return loops(outer, lane_loop("c", inner, across))


def _argmax(node: Node, c: Scalars, x: Value, result: str) -> list[str]:
    beats = f"{x.text} > best"
    if x.type == FLOAT and node.attrs["nan_mode"] == "IGNORE":
        beats += f" || (isnan(best) && !isnan({x.text}))"
    elif x.type == FLOAT:
        beats += f" || (isnan({x.text}) && !isnan(best))"
    body = [*c.lines, f"if ({beats}) {{", f"best = {x.text};", "found = k;", "}"]
    return [
        f"{x.type} best = {_start(node).text};",
        "int32_t found = 0;",
        *loop("k", node.inputs[0].shape[node.attrs["axis"]], body),
        f"{result} = found;",
    ]


def pool(layer: Layer, node: Node, x: Tensor, y: Tensor) -> list[str]:
    nest = [*indices(("n", "oy", "ox"), y.shape), ("c", y.shape[3])]
    kernel, stride, pad = (node.attrs[name] for name in ("kernel", "stride", "pad"))
    limits = []
    for axis, name in enumerate("yx"):
        first = linear((nest[axis + 1][0], stride[axis]), plus=-pad[2 * axis])
        end = f"tk_min({first} + {kernel[axis]}, {x.shape[axis + 1]})"
        limits.append(f"const int32_t {name}0 = tk_max({first}, 0), {name}1 = {end};")
    source = [nest[0], ("iy", x.shape[1]), ("ix", x.shape[2]), nest[3]]
    most = math.prod(kernel)

    def build(c: Scalars) -> None:
        low, high = limits_of(x.dtype)
        bounds = (low * most, high * most) if node.op in _SUMS else (low, high)
        total = c.variable("total", _start(node), bounds)
        first = len(c.lines)
        c.lines.append(_combine(c, node, total, Element(layer, c, source).load(x)))
        c.lines[first:] = loop(
            "iy", "y1", loop("ix", "x1", c.lines[first:], start="x0"), start="y0"
        )
        result = _average(layer, c, node, total) if node.op in _SUMS else total
        Element(layer, c, nest).store(y, result)

    return loops(nest[:-1], [*limits, *lane_loop(*nest[-1], build)])


def _average(layer: Layer, c: Scalars, node: Node, total: Value) -> Value:
    count, most = "(y1 - y0) * (x1 - x0)", math.prod(node.attrs["kernel"])
    if node.dtype.is_float:
        return c.let(f"{total.text} / (float)({count})")
    counts = np.arange(1 if any(node.attrs["pad"]) else most, most + 1)

    def choose(array: Array, dtype: DType, name: str) -> Value:
        if np.ptp(array) == 0:
            return number(int(array[0]))
        return c.load(layer.table(array, dtype, name), f"{count} - 1", dtype, 0, range_of(array))

    bits = np.frexp(counts - 1)[1].astype(np.int64)
    centred = c.subtract(total, choose(counts * node.attrs["input_zp"], DType.INT32, "offsets"))
    mean = apply_scale(c, centred, ((2**30 + 1) << bits) // counts, bits + 30, choose)
    return c.clamp(c.add(mean, number(node.attrs["output_zp"])), *node.dtype.limits)
