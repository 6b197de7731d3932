"""The kernels' inner loops for Helium, in assembly because GCC spills their intrinsics."""

from collections.abc import Sequence
from itertools import product

from tosa_ref import DType
from tosakit.codegen.products.shapes import Dense, Depthwise, Types, passes
from tosakit.codegen.syntax import C_TYPES, assembly, loop

_MOST_UNROLLED_VECTORS = 16
_MOST_UNROLLED_TAPS = 32
_FREE_VECTORS = 6
_LARGEST_IMMEDIATE = 4095


def _clobbered(vectors: int) -> list[str]:
    return ["lr", *(f"d{n}" for n in range(2 * vectors))]


def _advance(pointer: str, distance: int) -> list[str]:
    """Any distance is a sum of immediates: twelve bits, and then eight bits at a time."""
    name, size = "add" if distance > 0 else "sub", abs(distance)
    parts = [(f"{name}w", size & _LARGEST_IMMEDIATE)]
    parts += [(name, size & 0xFF << shift) for shift in (12, 20, 28)]
    return [f"{op} %[{pointer}], %[{pointer}], #{part}" for op, part in parts if part]


def _load(
    register: int, pointer: str, dtype: DType, lanes: int, step: int, aligned: bool = True
) -> list[str]:
    """Load a vector, and then move the pointer by some elements. Wider loads can move further."""
    size = dtype.numpy.itemsize
    distance = step * size
    if size * lanes < 16:
        name, unit = "vldrb.s16", 1
    elif aligned and distance % 4 == 0:
        name, unit = "vldrw.u32", 4
    else:
        name, unit = ("vldrb.u8", 1) if size == 1 else ("vldrh.u16", 2)
    load = f"{name} q{register}, [%[{pointer}]]"
    if 0 < abs(distance) <= 127 * unit:
        return [f"{load}, #{distance}"]
    return [load, *_advance(pointer, distance)]


def _count_in_lr(turns: int) -> list[str]:
    upper = [f"movt lr, #{turns >> 16}"] if turns >> 16 else []
    return [f"movw lr, #{turns & 0xFFFF}", *upper, "dls lr, lr"]


def _repeated(turns: int, body: Sequence[str]) -> list[str]:
    """A loop inside the one that LR counts."""
    if not turns:
        return []
    return [f"movw %[turns], #{turns}", "2:", *body, "subs %[turns], #1", "bne 2b"]


def _bytes_only(types: Types) -> bool:
    return types.x is DType.INT8 and types.weights.bits <= 8 and types.sums is DType.INT32


def dense(shape: Dense) -> list[str] | None:
    """Four sums at a time, or two of 64 bits, so that each vector loaded is used twice."""
    types, pixels = shape.types, shape.pixels
    wide, lanes = types.sums is DType.INT48, 16 if _bytes_only(types) else 8
    channels, vectors = (2 if wide else 4) // pixels, -(-shape.depth // lanes)
    turns, each, _ = passes(max(vectors - 2, 0), _MOST_UNROLLED_VECTORS)
    if turns >> 16:
        return None
    # These instructions accumulate only in even registers, and loads that widen need low ones.
    evens = [4, 10] if wide else [6, 8, 10, 12]
    totals = [evens[p * channels : (p + 1) * channels] for p in range(pixels)]

    # Short windows stay in registers for all channels.
    held = pixels * vectors <= _FREE_VECTORS

    def register(p: int, vector: int) -> int:
        return 2 + (p * vectors + vector if held else p)

    def multiply(vector: int) -> list[str]:
        back = (vectors - 1) * lanes
        last = vector == vectors - 1
        x_step, w_step = (-back, shape.row_of(channels) - back) if last else (lanes, lanes)
        name = f"vml{'aldav' if wide else 'adav'}{'a' if vector else ''}.s{128 // lanes}"
        lines = []
        # Loads and multiplications take turns, because the processor overlaps the two.
        for p in range(pixels):
            lines += [] if held else load_window(p, vector, x_step)
            for o, total in enumerate(totals[p]):
                lines += [] if p else load_weights(o, w_step)
                result = f"r{total}, r{total + 1}" if wide else f"r{total}"
                lines.append(f"{name} {result}, q{o % 2}, q{register(p, vector)}")
        return lines

    def load_weights(o: int, step: int) -> list[str]:
        """Leave an even channel's weights in q0, or an odd one's in q1."""
        if types.weights is not DType.INT4:
            return _load(o % 2, f"w{o}", types.weights, lanes, step)
        bits = 128 // lanes
        if o % 2:
            return [f"vshr.s{bits} q1, q1, #4"]
        both = _load(1, f"w{o}", types.weights, lanes, step)
        return [*both, f"vshl.i{bits} q0, q1, #{bits - 4}", f"vshr.s{bits} q0, q0, #{bits - 4}"]

    def load_window(p: int, vector: int, step: int) -> list[str]:
        return _load(register(p, vector), f"x{p}", types.x, lanes, step, shape.aligned)

    loaded = product(range(pixels), range(vectors)) if held else ()
    start = [line for p, vector in loaded for line in load_window(p, vector, lanes)]
    body = [*multiply(0), *_repeated(turns, multiply(1) * each)]
    body += [line for vector in range(1 + turns * each, vectors) for line in multiply(vector)]
    for p, row in enumerate(totals):
        words = [n for total in row for n in range(total, total + 1 + wide)]
        body += [f"strd r{a}, r{b}, [%[s{p}]], #8" for a, b in zip(words[::2], words[1::2])]
    first_in_row = range(0, channels, shape.channels_per_row)
    rows = [f"*w{o} = w + {shape.row_of(o)}" for o in first_in_row]
    sums = [f"*s{p} = sums + {p * shape.sum_row}" for p in range(pixels)]
    return [
        f"const {C_TYPES[types.weights]} {', '.join(rows)};",
        f"{C_TYPES[types.sums]} {', '.join(sums)};",
        "int32_t turns;",
        *assembly(
            [*start, *_count_in_lr(-(-shape.channels // channels)), "1:", *body, "le lr, 1b"],
            [f"s{p}" for p in range(pixels)],
            ["turns"],
            [
                *(f"r{n + half}" for n in evens for half in range(1 + wide)),
                *_clobbered(register(pixels - 1, vectors - 1) + 1),
            ],
            low=[*(f"x{p}" for p in range(pixels)), *(f"w{o}" for o in first_in_row)],
        ),
    ]


def depthwise(shape: Depthwise) -> list[str] | None:
    """Sums lie in q4 and up, with the channels interleaved, and the store puts them in order."""
    (height, width), types = shape.kernel, shape.types
    if types.sums is DType.INT48 or width > _MOST_UNROLLED_TAPS or height >> 16:
        return None
    in_pairs = _bytes_only(types) and shape.pairs_fit
    lanes, rows = 16 if in_pairs else 8, height if height * width <= _MOST_UNROLLED_TAPS else 1
    looped = rows < height
    places = [
        ky * shape.tap_steps[0] + kx * shape.tap_steps[1]
        for ky in range(rows)
        for kx in range(width)
    ]
    after = (shape.tap_steps[0], width * shape.sum_row) if looped else (lanes, lanes)
    x_steps = [b - a for a, b in zip(places, [*places[1:], after[0]])]
    w_steps = [shape.sum_row] * (len(places) - 1) + [after[1] - (len(places) - 1) * shape.sum_row]

    def operands(tap: int, moves_weights: bool = True) -> list[str]:
        x = _load(0, "a", types.x, lanes, x_steps[tap], shape.aligned)
        return [*x, *_load(1, "b", types.weights, lanes, w_steps[tap] * moves_weights)]

    taps = list(range(len(places)))
    body: list[str] = []
    while taps:
        first, tap = not body and not looped, taps.pop(0)
        if not in_pairs:
            results = (4, 5) if first else (2, 3)
            body += operands(tap) + [f"vmull{h}.s16 q{q}, q0, q1" for h, q in zip("bt", results)]
            body += [] if first else ["vadd.i32 q4, q4, q2", "vadd.i32 q5, q5, q3"]
            continue
        body += [*operands(tap), "vmullb.s8 q2, q0, q1", "vmullt.s8 q3, q0, q1"]
        if len(taps) % 2:
            # No register is free, so one product overwrites the weights, which are loaded again.
            tap = taps.pop(0)
            body += [*operands(tap, False), "vmullb.s8 q1, q0, q1", "vadd.i16 q2, q2, q1"]
            body += _load(1, "b", types.weights, lanes, w_steps[tap])
            body += ["vmullt.s8 q1, q0, q1", "vadd.i16 q3, q3, q1"]
        for q in (2, 3):
            if first:
                body += [f"vmovlb.s16 q{q + 2}, q{q}", f"vmovlt.s16 q{q + 4}, q{q}"]
            else:
                # Doubling a lane and multiplying it by 2**15 leaves its upper half on top.
                body += [f"vqdmlah.s32 q{q + 4}, q{q}, %[half]", f"vmovlb.s16 q0, q{q}"]
                body.append(f"vadd.i32 q{q + 2}, q{q + 2}, q0")
    totals = [f"q{4 + n}" for n in range(lanes // 4)]
    if looped:
        body = [*(f"vmov.i32 {q}, #0" for q in totals), *_repeated(height, body)]
        body += _advance("a", (lanes - height * after[0]) * types.x.numpy.itemsize)
        body += _advance("b", (lanes - height * after[1]) * types.weights.numpy.itemsize)
    stores = [f"vst{len(totals)}{n}.32 {{{', '.join(totals)}}}, [%[s]]" for n in range(len(totals))]
    body += [*stores[:-1], f"{stores[-1]}!"]
    instructions = [*_count_in_lr(-(-shape.channels // lanes)), "1:", *body, "le lr, 1b"]
    pixel = [
        f"const {C_TYPES[types.x]} *a = x + p * {shape.pixel_step};",
        f"const {C_TYPES[types.weights]} *b = w;",
        f"{C_TYPES[types.sums]} *s = sums + p * {shape.sum_row};",
        "int32_t turns;",
        *assembly(
            instructions,
            ["s", "half"],
            ["turns"],
            _clobbered(4 + len(totals)),
            low=["a", "b"],
        ),
    ]
    return ["int32_t half = 32768;", *loop("p", shape.pixels, pixel)]
