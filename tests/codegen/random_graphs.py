"""Random integer graphs: `python -m tests.codegen.random_graphs FIRST_SEED COUNT [MACHINE ...]`.

They are chains of layers with forks, so that they also test fusion and the plan of the arena.
"""

import sys

import numpy as np

from tests.codegen.running import SANITIZERS, differences, run
from tests.tosa_ref.building import random_values
from tosa_ref import DType, Graph, const, evaluate, make, ordered, placeholder
from tosakit.backends.cortex_m.qemu.harness import Case

I8, I16, I32, I48 = DType.INT8, DType.INT16, DType.INT32, DType.INT48
_CHANNELS = (1, 2, 3, 4, 7, 8, 16, 17, 24, 32, 45, 64, 130, 264)
_MOST_ELEMENTS = 12_000


class _Builder:
    """Each layer takes an image of int8 or int16, and gives one that fills most of its range."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.inputs, self.images, self.values = [], [], {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def zero_point(self, dtype):
        return self.pick(0, -128, self.number(-128, 127)) if dtype is I8 else 0

    def input(self, dtype, shape):
        self.inputs.append(placeholder(f"x{len(self.inputs)}", dtype, shape))
        self.values[self.inputs[-1]] = random_values(self.rng, dtype, shape)
        return self.inputs[-1]

    def value(self, node):
        for each in ordered([node], self.values):
            self.values[each] = evaluate(each, *(self.values[x] for x in each.inputs))
        return self.values[node]

    def operand(self, dtype, shape):
        if self.number(0, 4) == 0:
            return self.input(dtype, shape)
        # Some kernels are faster if no weight is the least of its type.
        least = dtype.limits[0] + self.pick(0, 1, 1)
        return const(np.maximum(random_values(self.rng, dtype, shape), least), dtype)

    def rescale(self, x, dtype=None, out_bits=None):
        """Fitted to the values, so that few saturate and no layer's errors are rounded away."""
        bits = (
            9
            if x.dtype is I8
            else max(int(np.abs(self.value(x), dtype=np.int64).max()).bit_length(), 8)
        )
        dtype = dtype or self.pick(I8, I8, I16)
        scale32, count = x.dtype is not I48, self.pick(1, x.shape[-1])
        width = 31 if scale32 else 15
        shift = bits - (out_bits or dtype.bits) + width
        return make(
            "RESCALE",
            x,
            multiplier=self.rng.integers(2 ** (width - 2), 2**width, count),
            shift=shift + self.rng.integers(0, 2, count),
            out_type=dtype,
            scale32=scale32,
            per_channel=count > 1,
            input_zp=self.zero_point(x.dtype),
            output_zp=self.zero_point(dtype) // 2,
            rounding_mode=self.pick(*["SINGLE_ROUND"] * 7, "DOUBLE_ROUND")
            if scale32
            else "SINGLE_ROUND",
        )

    def window(self, x, dilates=True):
        kernel, attrs = [], {"pad": [], "stride": [], "dilation": []}
        pads = self.pick(False, True, True)
        for length in x.shape[1:3]:
            gap, step = self.pick(1, 1, 1, 2) if dilates else 1, self.pick(1, 1, 1, 2, 3)
            taps = self.pick(1, 1, 2, 3, 3, 3, 5, 7)
            taps = taps if pads else min(taps, (length - 1) // gap + 1)
            reach = (taps - 1) * gap + 1
            before = self.number(0, reach - 1) if pads else 0
            after = max(self.number(0, reach - 1) if pads else 0, reach - length - before)
            attrs["pad"] += [before, after]
            attrs["stride"].append(step if (length + before + after - reach) % step == 0 else 1)
            attrs["dilation"].append(gap)
            kernel.append(taps)
        return kernel, attrs

    def weighted(self, op, x, shape, channels, **attrs):
        dtype = self.pick(I8, I8, DType.INT4) if x.dtype is I8 else I8
        weights = self.operand(dtype, shape)
        bias = const(
            self.rng.integers(-9000, 9000, self.pick(1, channels, channels)),
            I32 if x.dtype is I8 else I48,
        )
        zeros = {"input_zp": self.zero_point(x.dtype), "weight_zp": 0}
        if dtype is I8:
            zeros["weight_zp"] = self.pick(0, 0, 0, 0, 5)
        y = make(op, x, weights, bias, **attrs, **zeros)
        if self.number(0, 3) == 0:
            # Wide weights come in two parts.
            other = make(op, x, self.operand(dtype, shape), bias, **attrs, **zeros)
            y = make("ADD", self.rescale(y, I32, 14), self.rescale(other, I32, 12))
        return self.rescale(y)

    def convolution(self, x):
        (kernel, attrs), channels = self.window(x), self.pick(x.shape[3], *_CHANNELS[:-2])
        return self.weighted("CONV2D", x, (channels, *kernel, x.shape[3]), channels, **attrs)

    def pointwise(self, x):
        channels = self.pick(x.shape[3], self.pick(*_CHANNELS))
        attrs = {"pad": (0,) * 4, "stride": (1, 1), "dilation": (1, 1)}
        return self.weighted("CONV2D", x, (channels, 1, 1, x.shape[3]), channels, **attrs)

    def depthwise(self, x):
        (kernel, attrs), each = self.window(x), self.pick(1, 1, 1, 1, 2)
        shape = (*kernel, x.shape[3], each)
        return self.weighted("DEPTHWISE_CONV2D", x, shape, x.shape[3] * each, **attrs)

    def transposed_convolution(self, x):
        channels, kernel = self.pick(*_CHANNELS[:7]), (self.number(1, 3), self.number(1, 3))
        attrs = {"out_pad": (0, 1, (1 - kernel[1]) // 2, 0), "stride": (self.number(1, 2), 2)}
        return self.weighted(
            "TRANSPOSE_CONV2D", x, (channels, *kernel, x.shape[3]), channels, **attrs
        )

    def matmul(self, x):
        n, h, w, depth = x.shape
        batch, columns = self.pick(1, n * h), self.pick(*_CHANNELS)
        a = make("RESHAPE", x, shape=(batch, n * h * w // batch, depth))
        zeros = {name: self.zero_point(x.dtype) for name in ("a_zp", "b_zp")}
        y = make("MATMUL", a, self.operand(x.dtype, (batch, depth, columns)), **zeros)
        y = make("RESHAPE", y, shape=(n, h, w, columns)) if y.dtype is I32 else y
        y = self.rescale(y)
        return make("RESHAPE", y, shape=(n, h, w, columns))

    def pool(self, x):
        kernel, attrs = self.window(x, dilates=False)
        del attrs["dilation"]
        if self.number(0, 1):
            return make("MAX_POOL2D", x, kernel=kernel, **attrs)
        zeros = {name: self.zero_point(x.dtype) // 4 for name in ("input_zp", "output_zp")}
        return make("AVG_POOL2D", x, kernel=kernel, **attrs, **zeros)

    def binary(self, x):
        alike = [other for other in self.images if other.shape == x.shape and other is not x]
        thin = tuple(self.pick(n, 1) for n in x.shape)
        other = self.pick(*alike) if alike and self.number(0, 3) else self.operand(I8, thin)
        a, b = (self.rescale(each, I32, 25) for each in (x, other))
        op = self.pick("ADD", "ADD", "SUB", "MAXIMUM", "MUL", "SELECT", "BITWISE_XOR", "SHIFT")
        if op == "MUL":
            shift = self.number(24, 36)
            return self.rescale(make(op, a, b, shift=shift))
        if op == "SELECT":
            test = make(self.pick("GREATER", "EQUAL", "GREATER_EQUAL"), a, b)
            return self.rescale(make(op, test, make("ABS", a), make("NEGATE", b)))
        if op == "SHIFT":
            amount = make("BITWISE_AND", make("CLZ", b), const([[[[3]]]], I32))
            return self.rescale(
                make("ARITHMETIC_RIGHT_SHIFT", a, amount, round=self.pick(False, True))
            )
        return self.rescale(make(op, a, b))

    def unary(self, x):
        low, high = x.dtype.limits
        if self.number(0, 1):
            return make("CLAMP", x, min_val=low // 2, max_val=self.pick(high, high // 2))
        if x.dtype is I8:
            return make("TABLE", x, table=random_values(self.rng, I8, (256,)))
        return self.rescale(make("TABLE", x, table=random_values(self.rng, I16, (513,)) // 2))

    def halves(self, x):
        """Slices of a wider tensor, joined the other way round."""
        axis, wide = self.number(1, 3), self.rescale(x, I32, 20)
        cut, parts = x.shape[axis] // 2, []
        for first, end in ((cut, x.shape[axis]), (0, cut))[: 1 + bool(cut)]:
            start, size = [0] * 4, list(x.shape)
            start[axis], size[axis] = first, end - first
            parts.append(make("SLICE", wide, start=start, size=size))
        return self.rescale(make("CONCAT", *parts, axis=axis))

    def reduction(self, x):
        axis, op = self.number(1, 3), self.pick("REDUCE_SUM", "REDUCE_MAX", "REDUCE_MIN")
        wide = self.rescale(x, I32, 17)
        total = make(op, wide, axis=axis)
        if op == "REDUCE_SUM":
            total = make("INTDIV", total, const([[[[x.shape[axis]]]]], I32))
        return self.rescale(make("SUB", wide, total))

    def movement(self, x):
        axis, start = self.number(1, 3), [self.number(0, n // 3) for n in x.shape]
        op, attrs = self.pick(
            ("TRANSPOSE", {"perms": (0, *self.rng.permutation(3) + 1)}),
            ("SLICE", {"start": start, "size": [n - 2 * s for n, s in zip(x.shape, start)]}),
            ("REVERSE", {"axis": axis}),
            ("RESHAPE", {"shape": (x.shape[0], *self.rng.permutation(x.shape[1:]))}),
            ("PAD", {"padding": [0, 0, *self.rng.integers(0, 3, 6)], "pad_const": 5}),
            ("TILE", {"multiples": [1 + (n == axis) for n in range(4)]}),
            ("CONCAT", {"axis": axis}),
        )
        return make(op, *([x, make("NEGATE", x)] if op == "CONCAT" else [x]), **attrs)

    def case(self):
        shape = (
            self.pick(1, 1, 1, 2),
            self.pick(1, 5, 8, 11),
            self.pick(1, 4, 9, 12),
            self.pick(*_CHANNELS),
        )
        self.images.append(self.input(self.pick(I8, I8, I16), shape))
        layers = [self.convolution, self.pointwise, self.depthwise, self.binary, self.movement] * 2
        layers += [self.matmul, self.pool, self.unary, self.reduction, self.transposed_convolution]
        layers.append(self.halves)
        for _ in range(self.number(2, 6)):
            x = self.images[-1]
            y = self.pick(*layers)(x) if x.size <= _MOST_ELEMENTS else self.unary(x)
            self.images.append(y)
        outputs = (self.images[-1], *[self.pick(*self.images)] * (self.number(0, 3) == 0))
        arrays = [self.values[x] for x in self.inputs]
        return Case(Graph(tuple(self.inputs), outputs), arrays)


def cases(first, count):
    return [_Builder(seed).case() for seed in range(first, first + count)]


def main(first, count, *machines):
    batch, status = cases(int(first), int(count)), 0
    for machine in machines or ("gcc", "cortex-m55", "cortex-m4"):
        flags = ("-O2",) if machine.startswith("cortex") else ("-O0", *SANITIZERS)
        wrong = [int(first) + n for n in differences(batch, run(batch, machine, flags))]
        print(f"{machine}: {len(batch) - len(wrong)} of {len(batch)} are exact", *wrong)
        status |= bool(wrong)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
