"""Seeded random layers in integer TOSA. Each takes an NHWC tensor and keeps its element type.

They are built without the compiler, so that they reach forms which it emits only rarely.
"""

import math

import numpy as np

import tosa_ref
from tests.tosa_ref.building import graph_of, random_values
from tosa_ref import DType, const, make, placeholder

I8, I16, I32, I48 = DType.INT8, DType.INT16, DType.INT32, DType.INT48


class Layers:
    def __init__(self, seed, dtype=I8):
        self.rng, self.dtype = np.random.default_rng(seed), dtype
        self.inputs = {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def input(self, *shape, values=None, dtype=None):
        name, dtype = f"x{len(self.inputs)}", dtype or self.dtype
        drawn = random_values(self.rng, dtype, shape) if values is None else values
        self.inputs[name] = drawn.astype(dtype.numpy)
        return placeholder(name, dtype, shape)

    def finish(self, y):
        """The file, its inputs in order, and the interpreter's result."""
        tosa = tosa_ref.write(graph_of(y), "1.0")
        model = tosa_ref.load(tosa)
        inputs = {name: self.inputs[name] for name in model.inputs}
        return tosa, list(inputs.values()), model.run(inputs)["y0"]

    def zero_point(self, dtype):
        return int(self.rng.integers(-20, 20)) if dtype is I8 else 0

    def rescale(self, x, factor, to=None, per_channel=False, rounding=None):
        to, scale32 = to or self.dtype, x.dtype is not I48
        bits = 31 if scale32 else 15
        factors = factor * self.rng.uniform(0.7, 1, x.shape[-1] if per_channel else 1)
        fractions, exponents = np.frexp(factors)
        rounding = rounding or self.pick("SINGLE_ROUND", "DOUBLE_ROUND")
        return make(
            "RESCALE",
            x,
            multiplier=(fractions * 2**bits).astype(np.int64),
            shift=bits - exponents,
            input_zp=self.zero_point(x.dtype),
            output_zp=self.zero_point(to),
            out_type=to,
            scale32=scale32,
            per_channel=per_channel,
            rounding_mode=rounding if scale32 else "SINGLE_ROUND",
        )

    def weights(self, shape, style):
        """The styles lead Vela to its different ways of compressing weights."""
        values = self.rng.integers(-127, 128, shape)
        if style == "normal":
            values = np.clip(self.rng.normal(0, 20, shape).round(), -127, 127)
        elif style == "pruned":
            values *= self.rng.random(shape) < self.pick(0.03, 0.15, 0.4)
        elif style in ("3 values", "12 values"):
            values = self.rng.choice(self.rng.integers(-127, 128, int(style.split()[0])), shape)
        elif style == "2:4":
            groups = self.rng.random((*shape[:-1], -(-shape[-1] // 4), 4)).argsort(-1) < 2
            values *= groups.reshape(*shape[:-1], -1)[..., : shape[-1]]
        elif style == "int4" and self.dtype is I8:
            return const(values % 15 - 7, DType.INT4)
        return const(values, I8)

    def window(self, x, kernel, stride, dilation=(1, 1)):
        """Pads the window, and crops the input so that the strides fit it exactly."""
        pad, size = [], []
        for length, taps, step, gap in zip(x.shape[1:3], kernel, stride, dilation):
            reach = (taps - 1) * gap + 1
            before, after = (int(n) for n in self.rng.integers(0, reach // 2 + 1, 2))
            before = max(before, -(-(reach - length) // 2))
            after = max(after, reach - length - before)
            spare = (length + before + after - reach) % step
            pad += [before, max(after - spare, 0)]
            size.append(length - max(spare - after, 0))
        if tuple(size) != x.shape[1:3]:
            x = make("SLICE", x, start=(0, 0, 0, 0), size=(x.shape[0], *size, x.shape[3]))
        return x, {"pad": pad, "stride": stride}

    def weighted(self, op, x, weights, channels, terms, **attrs):
        wide = I32 if self.dtype is I8 else I48
        bias = const(self.rng.integers(-5000, 5000, channels), wide)
        sums = make(op, x, weights, bias, input_zp=self.zero_point(x.dtype), **attrs)
        spread = max(float(weights.array.std()), 1) * math.sqrt(terms)
        return self.rescale(sums, 0.7 / spread, per_channel=self.pick(True, False))

    def conv(self, x, channels=None, kernel=None, stride=None, dilation=None, style=None):
        channels = channels or self.pick(1, 5, 16, 24, 40, 70, 136)
        kernel = kernel or self.pick((1, 1), (1, 1), (3, 3), (3, 3), (1, 5), (5, 2), (9, 10))
        stride = stride or self.pick((1, 1), (1, 1), (2, 2), (1, 3), (3, 2))
        dilation = dilation or self.pick((1, 1), (1, 1), (2, 2), (1, 2))
        style = style or self.pick(
            "any", "normal", "pruned", "3 values", "12 values", "2:4", "int4"
        )
        x, attrs = self.window(x, kernel, stride, dilation)
        weights = self.weights((channels, *kernel, x.shape[3]), style)
        terms = math.prod(weights.shape[1:])
        return self.weighted("CONV2D", x, weights, channels, terms, dilation=dilation, **attrs)

    def depthwise(self, x, kernel=None):
        kernel = kernel or self.pick((3, 3), (5, 5), (1, 7), (2, 5), (9, 11))
        stride, dilation = self.pick((1, 1), (2, 2), (3, 1)), self.pick((1, 1), (1, 1), (2, 2))
        x, attrs = self.window(x, kernel, stride, dilation)
        weights = self.weights((*kernel, x.shape[3], 1), self.pick("any", "normal", "pruned"))
        return self.weighted(
            "DEPTHWISE_CONV2D",
            x,
            weights,
            x.shape[3],
            math.prod(kernel),
            dilation=dilation,
            **attrs,
        )

    def transposed_conv(self, x):
        channels, kernel = self.pick(3, 20), self.pick((2, 2), (3, 3), (4, 4))
        weights = self.weights((channels, *kernel, x.shape[3]), "any")
        attrs = {"stride": (2, 2), "out_pad": self.pick((0, 0, 0, 0), (-1, 0, -1, 0))}
        return self.weighted("TRANSPOSE_CONV2D", x, weights, channels, 2 * x.shape[3], **attrs)

    def max_pool(self, x):
        kernel = self.pick((2, 2), (3, 3), (1, 4))
        x, attrs = self.window(x, kernel, self.pick((1, 1), (2, 2)))
        return make("MAX_POOL2D", x, kernel=kernel, **attrs)

    def average_pool(self, x):
        kernel = self.pick((2, 2), (3, 3), (2, 5), x.shape[1:3])
        attrs = {"pad": (0, 0, 0, 0), "stride": (1, 1)}
        if max(kernel) <= 8:
            x, attrs = self.window(x, kernel, self.pick((1, 1), (2, 2)))
        zero_points = {name: self.zero_point(x.dtype) for name in ("input_zp", "output_zp")}
        return make("AVG_POOL2D", x, kernel=kernel, **attrs, **zero_points)

    def operand_for(self, x):
        """Another input or a constant, which may need broadcasting."""
        shape = self.pick(x.shape, x.shape, (1, 1, 1, x.shape[3]), (*x.shape[:3], 1), (1, 1, 1, 1))
        if self.pick(True, False):
            return self.input(*shape)
        return const(random_values(self.rng, self.dtype, shape), self.dtype)

    def add(self, x):
        pair = [self.rescale(each, 2**12, I32) for each in (x, self.operand_for(x))]
        total = make(self.pick("ADD", "SUB"), *pair[:: self.pick(1, -1)])
        return self.rescale(total, 2**-12.5)

    def fused_add(self, x):
        """A sum in the one form whose rescales a U55 can do within the addition."""
        shift = 20 if self.dtype is I8 else 15
        scales = [(1 << 30, 31 - shift), (int(self.rng.integers(1 << 30, 1 << 31)), 33 - shift)]
        pair = [
            make(
                "RESCALE",
                each,
                multiplier=[multiplier],
                shift=[right_shift],
                input_zp=self.zero_point(self.dtype),
                out_type=I32,
            )
            for each, (multiplier, right_shift) in zip(
                (x, self.operand_for(x)), scales[:: self.pick(1, -1)]
            )
        ]
        total = make(self.pick("ADD", "SUB"), *pair[:: self.pick(1, -1)])
        return self.rescale(total, 2.0 ** (1 - shift))

    def multiply(self, x):
        return self.rescale(make("MUL", x, self.operand_for(x)), 1 / self.dtype.limits[1])

    def maximum(self, x):
        pair = [make("CAST", each, out_type=I32) for each in (x, self.operand_for(x))]
        return make("CAST", make(self.pick("MAXIMUM", "MINIMUM"), *pair), out_type=self.dtype)

    def clamp(self, x):
        low, high = self.dtype.limits
        return make("CLAMP", x, min_val=low // 2, max_val=high // 3)

    def table(self, x):
        if self.dtype is I8:
            return make("TABLE", x, table=self.rng.integers(-128, 128, 256))
        wide = make("TABLE", x, table=self.rng.integers(-16000, 16000, 513))
        if self.pick(True, False):
            return self.rescale(wide, 2**-6)
        return make("RESCALE", wide, multiplier=[1 << 30], shift=[37], out_type=I16, scale32=True)

    def transpose(self, x):
        return make("TRANSPOSE", x, perms=(0, *self.rng.permutation([1, 2, 3])))

    def reverse(self, x):
        return make("REVERSE", x, axis=self.pick(1, 2))

    def concat(self, x):
        return make("CONCAT", x, self.input(*x.shape), axis=self.pick(1, 2, 3))

    def reduce_sum(self, x):
        axis = self.pick(1, 2, 3)
        sums = make("REDUCE_SUM", make("CAST", x, out_type=I32), axis=axis)
        return self.rescale(sums, x.shape[axis] ** -0.5)

    def reduce_max(self, x):
        return make("REDUCE_MAX", x, axis=self.pick(1, 2, 3))

    def matmul(self, x):
        _, batch, rows, depth = x.shape
        columns = self.pick(3, 20)
        a, b = make("RESHAPE", x, shape=x.shape[1:]), self.input(batch, depth, columns)
        sums = make("MATMUL", a, b, a_zp=self.zero_point(a.dtype), b_zp=self.zero_point(b.dtype))
        y = self.rescale(sums, 1 / (self.dtype.limits[1] * math.sqrt(depth)))
        return make("RESHAPE", y, shape=(1, batch, rows, columns))

    def resize(self, x):
        factor, mode = self.pick(2, 4), self.pick("NEAREST", "BILINEAR")
        y = make(
            "RESIZE",
            x,
            scale=(2 * factor, 2) * 2,
            offset=(1 - factor,) * 2,
            border=(factor - 1,) * 2,
            mode=mode,
        )
        if mode == "NEAREST":
            return y
        shift = 2 * factor.bit_length()
        scale32 = y.dtype is I32
        bits = 30 if scale32 else 14
        attrs = {"multiplier": [1 << bits], "shift": [bits + shift], "scale32": scale32}
        return make("RESCALE", y, out_type=self.dtype, **attrs)

    def select(self, x):
        other = self.input(*x.shape)
        wide = [make("CAST", each, out_type=I32) for each in (x, other)]
        mask = make(self.pick("GREATER", "GREATER_EQUAL", "EQUAL"), *wide)
        return make("SELECT", mask, self.input(*x.shape), other)

    def gather(self, x):
        _, batch, rows, depth = x.shape
        indices = self.input(batch, 7, values=self.rng.integers(0, rows, (batch, 7)), dtype=I32)
        y = make("GATHER", make("RESHAPE", x, shape=x.shape[1:]), indices)
        return make("RESHAPE", y, shape=(1, batch, 7, depth))

    def scatter(self, x):
        _, batch, rows, depth = x.shape
        count = (rows + 1) // 2
        distinct = self.rng.random((batch, rows)).argsort(1)[:, :count]
        indices = self.input(batch, count, values=distinct, dtype=I32)
        into = make("RESHAPE", x, shape=x.shape[1:])
        y = make("SCATTER", into, indices, self.input(batch, count, depth))
        return make("RESHAPE", y, shape=x.shape)

    def argmax(self, x):
        indices = make("ARGMAX", x, axis=3)
        return make("RESHAPE", make("CAST", indices, out_type=self.dtype), shape=(*x.shape[:3], 1))
