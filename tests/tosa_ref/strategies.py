"""Hypothesis strategies for one valid operator with constant operands."""

import math

import numpy as np
from hypothesis import strategies as st

from tests.tosa_ref.building import random_values
from tosa_ref import DType, const, make
from tosa_ref.ir.inference import product_type
from tosa_ref.ir.table import OPERATORS
from tosa_ref.spec.support import SUPPORT

_WITHOUT_DATA = {"CONST", "CONST_SHAPE", "CUSTOM", "COND_IF", "WHILE_LOOP"}
COMPUTING = sorted(op for op in SUPPORT["1.0"] if op not in _WITHOUT_DATA and "VARIABLE" not in op)


class _Drawing:
    def __init__(self, draw, op):
        self.draw, self.op = draw, op
        self.types = self.choice(*SUPPORT["1.0"][op])
        self.dtype = self.types[0]
        self.rng = np.random.default_rng(self.number(0, 2**32))
        self.special = self.choice(False, False, True)

    def choice(self, *options):
        return self.draw(st.sampled_from(options))

    def number(self, low, high):
        return self.draw(st.integers(low, high))

    def numbers(self, count, low=1, high=4):
        return tuple(self.number(low, high) for _ in range(count))

    def tensor(self, shape, dtype=None, bits=0, special=(np.nan, np.inf, -np.inf, 0)):
        """Random values, of at most so many bits if they are integers."""
        dtype = dtype or self.dtype
        values = np.array(random_values(self.rng, dtype, shape))
        if dtype.is_int and 0 < bits < dtype.bits:
            values >>= dtype.bits - bits
        if dtype.is_float and self.special and special:
            chosen = self.rng.random(shape) < 0.1
            values[chosen] = self.rng.choice(special, chosen.sum()).astype(np.float32)
        return const(values, dtype)

    def zero_point(self, dtype=None):
        return self.number(-128, 127) if (dtype or self.dtype) is DType.INT8 else 0

    def window(self, kernel, dilation, most_pad):
        """An input extent that fits a drawn stride and padding."""
        stride, extent, pad = self.numbers(len(kernel)), [], []
        for taps, gap, step, most in zip(kernel, dilation, stride, most_pad):
            before, after = self.numbers(2, 0, most)
            length = (taps - 1) * gap + 1 + step * self.number(0, 4) - before - after
            extent.append(length if length > 0 else (length - 1) % step + 1)
            pad += [before, after]
        return extent, {"pad": pad, "stride": stride}

    def convolution(self):
        _, weight_type, acc_type = self.types
        batch, taken, given = self.numbers(3, 1, 3)
        kernel = self.numbers(3 if self.op == "CONV3D" else 2, 1, 3)
        if self.op == "TRANSPOSE_CONV2D":
            extent = self.numbers(2, 1, 4)
            lows = [(1 - taps) // 2 + (taps % 2 == 0) for taps in kernel for _ in "ab"]
            attrs = {"stride": self.numbers(2), "out_pad": [self.number(low, 2) for low in lows]}
        else:
            dilation = self.numbers(len(kernel), 1, 3)
            extent, attrs = self.window(kernel, dilation, [3] * len(kernel))
            attrs["dilation"] = dilation
        shape = (given, *kernel, taken)
        if self.op == "DEPTHWISE_CONV2D":
            shape, given = (*kernel, taken, given), taken * given
        # TOSA lets an implementation multiply the padding or skip it, so weights stay finite.
        weight = self.tensor(shape, weight_type, special=())
        bias = self.tensor((self.choice(given, 1),), product_type(self.dtype), bits=24)
        zeros = {"input_zp": self.zero_point(), "weight_zp": self.zero_point(weight_type)}
        x = self.tensor((batch, *extent, taken))
        return (x, weight, bias), attrs | zeros | {"acc_type": acc_type}

    def pool(self):
        kernel = self.numbers(2)
        extent, attrs = self.window(kernel, (1, 1), [taps - 1 for taps in kernel])
        if self.op == "AVG_POOL2D":
            attrs |= {"input_zp": self.zero_point(), "output_zp": self.zero_point()}
            attrs["acc_type"] = self.types[1]
        return (self.tensor((self.number(1, 2), *extent, self.number(1, 3))),), attrs | {
            "kernel": kernel
        }

    def matmul(self):
        batch, rows, depth, columns = self.numbers(4, 1, 5)
        operands = self.tensor((batch, rows, depth)), self.tensor((batch, depth, columns))
        return operands, {
            "a_zp": self.zero_point(),
            "b_zp": self.zero_point(),
            "out_type": self.types[1],
        }

    def rescale(self):
        source, result = self.types
        shape = self.numbers(self.number(1, 3))
        scale32 = source is not DType.INT48 and self.choice(True, False)
        per_channel = self.choice(False, True)
        channels, width = shape[-1] if per_channel else 1, 31 if scale32 else 15
        bits = self.number(4, source.bits)
        unsigned = self.choice("", "input", "output") if max(source.bits, result.bits) <= 16 else ""
        reach = source.bits + 1 if source.bits <= 16 else bits
        least = reach if scale32 else max(2, reach + width - 29)
        usual = min(max(least, bits + width - result.bits), 62)
        attrs = {
            "multiplier": self.rng.integers(0, 2**width, channels),
            "shift": [self.choice(usual, self.number(least, 62)) for _ in range(channels)],
            "out_type": result,
            "scale32": scale32,
            "per_channel": per_channel,
            "rounding_mode": self.choice("SINGLE_ROUND", *["DOUBLE_ROUND"] * scale32),
        }
        for side, dtype in (("input", source), ("output", result)):
            attrs[f"{side}_unsigned"] = side == unsigned
            attrs[f"{side}_zp"] = self.zero_point(dtype) + (side == unsigned) * 2 ** (
                dtype.bits - 1
            )
        return (self.tensor(shape, bits=bits),), attrs

    def resize(self):
        shape, scale, offset, border = self.numbers(4), [], [], []
        for length in shape[1:3]:
            up, down = self.numbers(2, 1, 5)
            offset.append(self.number(-up, 0))
            end = self.number(0, up - 1)
            border.append(end - ((length - 1) * up - offset[-1] + end) % down)
            scale += [up, down]
        attrs = {
            "scale": scale,
            "offset": offset,
            "border": border,
            "mode": self.choice("NEAREST", "BILINEAR"),
        }
        return (self.tensor(shape, special=()),), attrs

    def indexed(self):
        batch, rows, channels = self.numbers(3)
        count = self.number(1, rows)
        indices = const([self.rng.permutation(rows)[:count] for _ in range(batch)], DType.INT32)
        updates = [self.tensor((batch, count, channels))] * (self.op == "SCATTER")
        return (self.tensor((batch, rows, channels)), indices, *updates), {}

    def fft(self):
        shape = (self.number(1, 2), *(2**n for n in self.numbers(2, 0, 3)))
        operands = [self.tensor(shape, special=()) for _ in range(OPERATORS[self.op].arity)]
        return operands, {"inverse": self.choice(False, True)} if self.op == "FFT2D" else {}

    def other(self):
        """Elementwise operators, reductions and data movement."""
        op, operator, shape = self.op, OPERATORS[self.op], self.numbers(self.number(1, 4))
        rank, axis = len(shape), self.number(0, len(shape) - 1)
        shapes = [shape] * (operator.arity or self.number(1, 3))
        if operator.arity in (2, 3):
            shapes = [tuple(self.choice(n, n, 1) for n in shape) for _ in shapes]
        operands = [self.tensor(each, bits=28 if op != "MUL" else 24) for each in shapes]
        first, last = (node.array for node in (operands[0], operands[-1]))
        if op == "SELECT":
            operands[0] = self.tensor(first.shape, DType.BOOL)
        elif "SHIFT" in op:
            operands[1] = const(last % self.dtype.bits, self.dtype)
        elif op == "INTDIV":
            operands[1] = const((last >> self.number(0, 26)) | 1, self.dtype)
        elif op == "POW":
            base, exponent = (self.tensor(each, special=()) for each in shapes)
            operands = [const(abs(base.array.astype(np.float32)) + 0.25, self.dtype), exponent]
        elif op == "CAST":
            # What NaN becomes as an integer is not defined.
            operands = [self.tensor(shape, special=(np.inf, -np.inf, 0.5, 1.5, 300, -1e5))]
        start = [self.number(0, n - 1) for n in shape]
        low, high = sorted(self.tensor((2,), special=()).array.tolist())
        options = {
            "axis": axis,
            "min_val": low,
            "max_val": high,
            "pad_const": low,
            "round": self.choice(False, True),
            "shift": self.choice(0, self.number(17, 63)) if self.dtype is DType.INT32 else 0,
            "input_zp": self.zero_point(),
            "output_zp": self.zero_point(),
            "table": self.tensor((256 if self.dtype is DType.INT8 else 513,), bits=15).array,
            "padding": self.numbers(2 * rank, 0, 2),
            "shape": (math.prod(shape[:axis]), math.prod(shape[axis:])),
            "start": start,
            "size": [self.number(1, n - first) for n, first in zip(shape, start)],
            "multiples": self.numbers(rank, 1, 2),
            "perms": self.draw(st.permutations(range(rank))),
            "out_type": self.types[-1],
        }
        return operands, {name: options[name] for name in operator.attrs if name in options}


_FAMILIES = {
    "CONV": _Drawing.convolution,
    "POOL": _Drawing.pool,
    "MATMUL": _Drawing.matmul,
    "RESCALE": _Drawing.rescale,
    "RESIZE": _Drawing.resize,
    "GATHER": _Drawing.indexed,
    "SCATTER": _Drawing.indexed,
    "FFT": _Drawing.fft,
}


@st.composite
def operators(draw, op):
    drawing = _Drawing(draw, op)
    family = next((how for word, how in _FAMILIES.items() if word in op), _Drawing.other)
    operands, attrs = family(drawing)
    if "nan_mode" in OPERATORS[op].attrs:
        attrs["nan_mode"] = drawing.choice("PROPAGATE", "IGNORE")
    return make(op, *operands, **attrs)
