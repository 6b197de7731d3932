"""The kernels' inner loops for the DSP extension, in assembly so that nothing is spilled."""

from collections.abc import Callable

from tosa_ref import DType
from tosakit.codegen.products.shapes import Dense, Depthwise, passes
from tosakit.codegen.syntax import C_TYPES, assembly

_TERMS_PER_STEP = 4
_MOST_UNROLLED_STEPS, _MOST_UNROLLED_WIDENINGS, _MOST_UNROLLED_TAPS = 16, 4, 25
_LARGEST_OFFSET = 4095
_WEIGHTS_IN_REGISTERS = 3


def widened_words(shape: Dense) -> int:
    """The room that `dense` needs after the sums."""
    return 2 * shape.pixels * -(-shape.depth // _TERMS_PER_STEP)


def _unrolled(steps: int, most: int, run: Callable[[int], list[str]]) -> list[str]:
    turns, each, rest = passes(steps, most)
    looped = [
        "{",
        f"int32_t turns = {turns};",
        "TK_HIDE(turns);",
        "do {",
        *run(each),
        "} while (--turns);",
        "}",
    ]
    return [*(looped if turns else []), *(run(rest) if rest else [])]


def _widening(shape: Dense, pointer: str) -> list[str]:
    """Store four inputs as two pairs of int16, paired as the weights will be.

    SXTB16 pairs the first byte with the third, and the second with the fourth.
    """
    lines = [f"ldr %[u], [%[{pointer}]], #4"]
    if shape.types.x is DType.INT8:
        lines += ["sxtb16 %[v], %[u], ror #8", "sxtb16 %[u], %[u]"]
    else:
        lines.append(f"ldr %[v], [%[{pointer}]], #4")
    if shape.types.x.numpy == shape.types.weights.numpy:
        return [*lines, "strd %[u], %[v], [%[t]], #8"]
    lines += ["pkhbt %[a0], %[u], %[v], lsl #16", "pkhtb %[v], %[v], %[u], asr #16"]
    return [*lines, "strd %[a0], %[v], [%[t]], #8"]


def dense(shape: Dense) -> list[str]:
    """SMLAD on windows that are widened once for all channels."""
    types, pixels = shape.types, shape.pixels
    wide, size = types.sums is DType.INT48, types.weights.numpy.itemsize
    steps, in_halves = -(-shape.depth // _TERMS_PER_STEP), types.weights is DType.INT4
    channels = (2 if wide else 4) // pixels
    while shape.row_of(channels - 1) * size + 4 > _LARGEST_OFFSET:
        channels //= 2
    totals = [f"s{p}{o}" for p in range(pixels) for o in range(channels)]
    inputs = [f"a{n}" for n in range(2 * pixels)]

    def step(first: bool) -> list[str]:
        lines = [f"ldrd %[a{2 * p}], %[a{2 * p + 1}], [%[t]], #8" for p in range(pixels)]
        for o in reversed(range(channels)):
            row = shape.row_of(o) * size
            place = f"[%[w], #{row}]" if o else f"[%[w]], #{_TERMS_PER_STEP * size}"
            if size == 1:
                lines.append(f"ldr %[u], {place}")
                if in_halves:
                    # An int4 in the high half of its byte has its sign, and 16 times its value.
                    lines += [] if o % 2 else ["lsl %[u], %[u], #4"]
                    lines.append("and %[u], %[u], #0xf0f0f0f0")
                lines += ["sxtb16 %[v], %[u], ror #8", "sxtb16 %[u], %[u]"]
            else:
                lines += [f"ldr %[v], [%[w], #{row + 4}]", f"ldr %[u], {place}"]
            for p in range(pixels):
                for half, pair in enumerate("uv"):
                    total, factors = f"[s{p}{o}]", f"%[{pair}], %[a{2 * p + half}]"
                    if wide:
                        lines.append(f"smlald %Q{total}, %R{total}, {factors}")
                    elif first and not half:
                        lines.append(f"smuad %{total}, {factors}")
                    else:
                        lines.append(f"smlad %{total}, {factors}, %{total}")
        return lines

    def widen(count: int) -> list[str]:
        lines = [line for p in range(pixels) for line in _widening(shape, f"x{p}")]
        return assembly(lines * count, ["t", *(f"x{p}" for p in range(pixels))], ["u", "v", "a0"])

    def multiply(count: int) -> list[str]:
        return assembly(step(False) * count, ["t", "w", *totals], ["u", "v", *inputs])

    if steps <= _MOST_UNROLLED_STEPS and not wide:
        lines = step(True) + step(False) * (steps - 1)
        block = [f"int32_t {', '.join(totals)};"]
        block += assembly(lines, ["t", "w"], [*totals, "u", "v", *inputs])
    else:
        block = [f"int{64 if wide else 32}_t {', '.join(f'{x} = 0' for x in totals)};"]
        block += _unrolled(steps, _MOST_UNROLLED_STEPS, multiply)
    stores = [
        f"sums[{p * shape.sum_row + o}] = s{p}{o}{' >> 4' * in_halves};"
        for p in range(pixels)
        for o in range(channels)
    ]
    skipped = shape.row_of(channels) - steps * _TERMS_PER_STEP
    end = -(-shape.channels // channels) * channels
    return [
        f"tk_int32 *const widened = (tk_int32 *)(sums + {pixels * shape.sum_row}), *t = widened;",
        f"int32_t u, v, {', '.join(inputs)};",
        *_unrolled(steps, _MOST_UNROLLED_WIDENINGS, widen),
        *_until(types.sums, end, ["t = widened;", *block, *stores, f"w += {skipped};"], channels),
    ]


def _until(dtype: DType, count: int, body: list[str], step: int) -> list[str]:
    """A loop that moves `sums`, and so needs no register for a counter."""
    end = f"const {C_TYPES[dtype]} *end = sums + {count};"
    return [end, "TK_HIDE(end);", "do {", *body, f"}} while ((sums += {step}) != end);"]


def depthwise(shape: Depthwise) -> list[str] | None:
    """One channel of several pixels, so that each input and weight is loaded once for each row.

    That takes fewer instructions than SMLAD, whose operands would first have to be paired.
    """
    (height, width), types = shape.kernel, shape.types
    x_size, w_size = types.x.numpy.itemsize, types.weights.numpy.itemsize
    last_x = (height - 1) * shape.tap_steps[0] + (width - 1) * shape.tap_steps[1]
    last_x += (shape.pixels - 1) * shape.pixel_step
    reach = max(last_x * x_size, (height * width - 1) * shape.sum_row * w_size)
    if types.sums is DType.INT48 or height * width > _MOST_UNROLLED_TAPS or reach > _LARGEST_OFFSET:
        return None
    if min(*shape.tap_steps, shape.pixel_step) < 0:
        return None
    load_x, load_w = (f"ldrs{'b' if size == 1 else 'h'}" for size in (x_size, w_size))
    lines, started = [], set()
    for ky in range(height):
        for left in range(0, width, _WEIGHTS_IN_REGISTERS):
            uses: dict[int, list[tuple[int, int]]] = {}
            for n, kx in enumerate(range(left, min(left + _WEIGHTS_IN_REGISTERS, width))):
                lines.append(
                    f"{load_w} %[w{n}], [%[w], #{(ky * width + kx) * shape.sum_row * w_size}]"
                )
                for p in range(shape.pixels):
                    place = ky * shape.tap_steps[0] + kx * shape.tap_steps[1] + p * shape.pixel_step
                    uses.setdefault(place, []).append((p, n))
            for place, products in uses.items():
                lines.append(f"{load_x} %[v], [%[x], #{place * x_size}]")
                for p, n in products:
                    factors = f"%[s{p}], %[v], %[w{n}]"
                    lines.append(
                        f"smlabb {factors}, %[s{p}]" if p in started else f"smulbb {factors}"
                    )
                    started.add(p)
    names = [*(f"s{p}" for p in range(shape.pixels)), "v", "w0", "w1", "w2"]
    body = [f"int32_t {', '.join(names)};", *assembly(lines, ["x", "w"], names)]
    body += [f"sums[{p * shape.sum_row}] = s{p};" for p in range(shape.pixels)]
    return _until(types.sums, shape.channels, [*body, "x++, w++;"], 1)
