"""The functions that sum a tile's products, each with its portable form."""

from tosa_ref import DType
from tosakit.codegen.layers import Functions
from tosakit.codegen.products import dsp, helium
from tosakit.codegen.products.shapes import Dense, Depthwise, Types, half_of
from tosakit.codegen.syntax import C_TYPES, by_processor, linear, loop, loops

_TOTALS = {DType.INT32: "int32_t", DType.INT48: "int64_t", DType.FP32: "float"}


def _parameters(types: Types, inputs: list[str]) -> str:
    pointers = [f"const {C_TYPES[types.x]} *{name}" for name in inputs]
    return ", ".join(
        [*pointers, f"const {C_TYPES[types.weights]} *w", f"{C_TYPES[types.sums]} *sums"]
    )


def _each_channel(
    shape: Dense | Depthwise, taps: list[tuple[str, int]], weight: str, inputs: list[str]
) -> list[str]:
    factor = "float" if shape.types.x.is_float else "int32_t"
    step = [f"const {factor} weight = {weight};"]
    step += [f"s{p} += {x} * weight;" for p, x in enumerate(inputs)]
    body = [
        f"{_TOTALS[shape.types.sums]} {', '.join(f's{p} = 0' for p in range(shape.pixels))};",
        *loops(taps, step),
        *(f"sums[{linear(('c', 1), plus=p * shape.sum_row)}] = s{p};" for p in range(shape.pixels)),
    ]
    return loop("c", shape.channels, body)


def dense(functions: Functions, shape: Dense) -> str:
    inputs = [f"x{p}" for p in range(shape.pixels)]
    weight = f"w[c * {shape.weight_row} + k]"
    if shape.types.weights is DType.INT4:
        weight = half_of(f"w[c / 2 * {shape.weight_row} + k]", "c")
    body = _each_channel(shape, [("k", shape.depth)], weight, [f"{x}[k]" for x in inputs])
    if not shape.types.x.is_float:
        body = by_processor(body, helium.dense(shape), dsp.dense(shape))
    name = f"dot_{shape.pixels}x{shape.depth}x{shape.channels}"
    comment = f"Windows of {shape.depth} inputs times {shape.channels} rows of weights."
    return functions.define(name, comment, _parameters(shape.types, inputs), body)


def depthwise(functions: Functions, shape: Depthwise) -> str:
    height, width = shape.kernel
    terms = (*zip(("ky", "kx"), shape.tap_steps), ("c", 1))
    inputs = [f"x[{linear(*terms, plus=p * shape.pixel_step)}]" for p in range(shape.pixels)]
    weight = f"w[(ky * {width} + kx) * {shape.sum_row} + c]"
    body = _each_channel(shape, [("ky", height), ("kx", width)], weight, inputs)
    if not shape.types.x.is_float:
        body = by_processor(body, helium.depthwise(shape), dsp.depthwise(shape))
    name = f"taps_{shape.pixels}x{height}x{width}x{shape.channels}"
    comment = f"Windows of {height} by {width} in each of {shape.channels} channels."
    return functions.define(name, comment, _parameters(shape.types, ["x"]), body)
