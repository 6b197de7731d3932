"""Each rule: the operators before and after it, and equal outputs."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lowering import Value, concat, constant, legalize, operator, optimize, select, tidy
from lowering.passes.rules import layout
from lowering.passes.views import Step, applied, price, shortest
from lowering.value import elementwise
from quantizer.forms.fixed_point import requantized
from tests.support import FP, INT, check_float, check_integer, operators
from tosa_ref import DType, Executor, Graph, Target, const, make, placeholder

RANDOM = np.random.default_rng(0)


def sequence(graph):
    return " ".join(node.op for node in graph.nodes if node.inputs)


def simplified(function, *shapes, dtype=DType.FP32):
    """The graph of a function of values, and its simplified form, which gives the same outputs."""
    inputs = tuple(placeholder(f"x{i}", dtype, shape) for i, shape in enumerate(shapes))
    results = function(*map(Value, inputs))
    results = results if isinstance(results, list | tuple) else [results]
    before = Graph(inputs, tuple(value.node for value in results))
    target = Target.parse(FP if dtype.is_float else INT)
    after = optimize(before) if dtype.is_float else tidy(before, target)
    arrays = [(RANDOM.standard_normal(shape) * 3).astype(dtype.numpy) for shape in shapes]
    outputs = (Executor(legalize(graph, target)).run(arrays) for graph in (before, after))
    for expected, actual in zip(*outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    return before, after


def weights(*shape):
    return constant(RANDOM.standard_normal(shape), DType.FP32)


def conv(x, kernel=1, pad=0, op="CONV2D"):
    channels = x.shape[3]
    shape = (
        (channels, kernel, kernel, channels) if op == "CONV2D" else (kernel, kernel, channels, 1)
    )
    attrs = {"pad": [pad] * 4, "stride": (1, 1), "dilation": (1, 1)}
    return operator(op, x, weights(*shape), weights(channels), **attrs)


def nchw_conv(x):
    return conv(x.move(1, -1)).move(-1, 1)


def linear(x):
    return conv(x.reshape(1, 1, -1, x.shape[-1])).reshape(*x.shape)


def unfolded_sum():
    return Value(make("ADD", weights(1, 1, 1, 1).node, weights(1, 1, 1, 3).node))


def two_readers(x):
    y = conv(x)
    return y * weights(3), y


def residual(x):
    y = nchw_conv(x)
    return nchw_conv((nchw_conv(y) + y).clamp(0))


def transformer_block(x):
    y = linear(x)
    return linear((y + linear(y)).apply("NORM", axes=(3,), eps=1e-5, center=True))


RULES = {
    "constant folding": (lambda x: x * unfolded_sum(), "ADD MUL", "MUL"),
    "common subexpressions": (lambda x: abs(x) + abs(x), "ABS ABS ADD", "ABS ADD"),
    "dead code": (
        lambda x: concat([abs(x), -x], 0).narrow(0, 2, 2),
        "ABS NEGATE CONCAT SLICE",
        "NEGATE",
    ),
    "neutral operands": (
        lambda x: abs(elementwise("SUB", elementwise("ADD", x * 1, -0.0), 0)),
        "MUL ADD SUB ABS",
        "ABS",
    ),
    "adding zero is not neutral": (lambda x: elementwise("ADD", x, 0), "ADD", "ADD"),
    "clamps merge": (lambda x: x.clamp(0).clamp(-1, 2), "CLAMP CLAMP", "CLAMP"),
    "disjoint clamps": (lambda x: x.clamp(0, 1).clamp(2, 3), "CLAMP CLAMP", "CLAMP"),
    "negated condition": (
        lambda x: select(~(x > 0), x, 1),
        "GREATER LOGICAL_NOT SELECT",
        "GREATER SELECT",
    ),
    "lossy casts stay": (lambda x: x.cast(DType.FP16).cast(DType.FP32), "CAST CAST", "CAST CAST"),
    "lossless casts": (
        lambda x: x.cast(DType.FP16).cast(DType.FP32).cast(DType.FP16),
        "CAST CAST CAST",
        "CAST",
    ),
    "broadcast": (lambda x: x + x.sum(1).expand(*x.shape), "REDUCE_SUM TILE ADD", "REDUCE_SUM ADD"),
    "slices merge": (lambda x: x.narrow(1, 1, 3).narrow(2, 2, 2), "SLICE SLICE", "SLICE"),
    "pads merge": (lambda x: x.pad_axis(1, 1, 0).pad_axis(2, 0, 2), "PAD PAD", "PAD"),
    "transposes cancel": (lambda x: abs(x.move(1, 3).move(3, 1)), "TRANSPOSE TRANSPOSE ABS", "ABS"),
    "idle transpose": (lambda x: x.sum(1).move(1, 3), "REDUCE_SUM TRANSPOSE", "REDUCE_SUM RESHAPE"),
    "views shorten": (
        lambda x: x.reshape(2, 20, 3).permute(0, 2, 1).reshape(2, 3, 4, 5),
        "RESHAPE TRANSPOSE RESHAPE",
        "TRANSPOSE",
    ),
    "transposes sink": (
        lambda x: x.move(1, 3).apply("TANH").move(3, 1),
        "TRANSPOSE TANH TRANSPOSE",
        "TANH",
    ),
    "pad into convolution": (lambda x: conv(x.pad_axis(1, 1, 2), 3), "PAD CONV2D", "CONV2D"),
    "other pads stay": (lambda x: conv(x.pad_axis(1, 1, 2, fill=1), 3), "PAD CONV2D", "PAD CONV2D"),
    "affine after": (lambda x: weights(3) - conv(x) * weights(3), "CONV2D MUL SUB", "CONV2D"),
    "affine after, depthwise": (
        lambda x: conv(x, 3, op="DEPTHWISE_CONV2D") * weights(3),
        "DEPTHWISE_CONV2D MUL",
        "DEPTHWISE_CONV2D",
    ),
    "affine before": (lambda x: conv(x * weights(3) + weights(3), 3), "MUL ADD CONV2D", "CONV2D"),
    "a shift before padding stays": (
        lambda x: conv(x + weights(3), 3, 1),
        "ADD CONV2D",
        "ADD CONV2D",
    ),
    "affine of a shared result stays": (two_readers, "CONV2D MUL", "CONV2D MUL"),
    "affine after linear": (
        lambda x: linear(x) * weights(3),
        "RESHAPE CONV2D RESHAPE MUL",
        "RESHAPE CONV2D RESHAPE",
    ),
    "layout of a residual block": (
        residual,
        "TRANSPOSE CONV2D TRANSPOSE " * 2 + "ADD CLAMP TRANSPOSE CONV2D TRANSPOSE",
        "TRANSPOSE CONV2D CONV2D ADD CLAMP CONV2D TRANSPOSE",
    ),
    "layout of a transformer block": (
        transformer_block,
        "RESHAPE CONV2D RESHAPE RESHAPE CONV2D RESHAPE ADD NORM RESHAPE CONV2D RESHAPE",
        "RESHAPE CONV2D CONV2D ADD NORM CONV2D RESHAPE",
    ),
    "RMS norm": (
        lambda x: x * ((x * x).mean(3) + 1e-6).apply("RSQRT"),
        "MUL MEAN ADD RSQRT MUL",
        "NORM",
    ),
}


@pytest.mark.parametrize("name", RULES)
def test_float_rule(name):
    function, *expected = RULES[name]
    assert list(map(sequence, simplified(function, (2, 4, 5, 3)))) == expected


@pytest.mark.parametrize(
    ("first", "after"),
    [
        ((1, DType.INT8, 3, 3), "RESCALE"),
        ((1, DType.INT32, 3), "RESCALE"),
        ((0.3, DType.INT32), "RESCALE RESCALE"),
    ],
    ids=["idle", "widening", "rounding"],
)
def test_a_rescale_goes_only_if_that_is_exact(first, after):
    def function(x):
        return Value(requantized(requantized(x.node, *first), 7.5, DType.INT8))

    graphs = simplified(function, (40,), dtype=DType.INT8)
    assert list(map(sequence, graphs)) == ["RESCALE RESCALE", after]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x: x.permute(3, 1, 2, 0).reshape(2, 2, 1, 2, 3, 1).permute(2, 3, 0, 4, 1, 5),
        lambda x: x.transpose(0, 3).contiguous().view(2, 2, 2, 3).movedim(0, 2).permute(1, 2, 3, 0),
        lambda x: F.pixel_shuffle(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1),
    ],
    ids=["batch_to_space", "stepwise", "pixel_shuffle"],
)
def test_depth_to_space_is_one_transpose(spelling):
    def function(x):
        return spelling(x).reshape(1, 4, 6, 1)

    pixels = torch.tensor([[1.0, 2, 3, 4], [10, 20, 30, 40], [100, 200, 300, 400]])
    x = torch.stack([pixels, -pixels])[None]
    program = check_float(function, x)
    assert operators(program) == ["RESHAPE", "TRANSPOSE", "RESHAPE"]
    assert program(x)[0, :2, :, 0].tolist() == [[1, 2, 10, 20, 100, 200], [3, 4, 30, 40, 300, 400]]
    assert operators(check_integer(function, x)) == operators(program)


def test_two_transposes_stay_apart_if_one_would_need_too_many_axes():
    def function(x):
        y = x.reshape(2, 2, 2, 2, 16).permute(3, 2, 1, 0, 4)
        return y.reshape(16, 2, 2, 2, 2).permute(0, 4, 3, 2, 1)

    assert operators(check_float(function, torch.randn(256))).count("TRANSPOSE") == 2


def random_view(draw, shape):
    if draw.random() < 0.5:
        return Step("TRANSPOSE", tuple(draw.sample(range(len(shape)), len(shape))))
    lengths, rest = [], math.prod(shape)
    for _ in range(draw.randint(0, 4)):
        lengths.append(draw.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= lengths[-1]
    return Step("RESHAPE", (*lengths, rest))


def test_the_shortest_form_of_any_chain_moves_elements_alike():
    for seed in range(1500):
        draw = random.Random(seed)
        start = shape = draw.choice([(2, 3, 4), (1, 6, 1, 8), (4, 4, 2, 2), (12, 5)])
        steps = []
        for _ in range(draw.randint(1, 6)):
            steps.append(random_view(draw, shape))
            shape = steps[-1].shape(shape)
        short = shortest(start, steps)
        x = const(np.arange(math.prod(start)).reshape(start), DType.INT32)
        np.testing.assert_array_equal(applied(x, short).array, applied(x, steps).array, strict=True)
        assert price(short) <= price(steps), (start, steps)


@pytest.mark.parametrize("seed", range(150))
def test_random_graphs_keep_results_and_gain_no_movement(seed):
    draw = random.Random(seed)

    def step(x, others):
        axis = draw.randrange(x.rank)
        match draw.choice("view view view join join unary scale reduce softmax slice conv".split()):
            case "view":
                return Value(applied(x.node, [random_view(draw, x.shape)]))
            case "join":
                return x + draw.choice([v for v in others if v.size == x.size]).reshape(*x.shape)
            case "unary":
                return x.apply("TANH")
            case "scale":
                return x * weights(*[n if draw.random() < 0.3 else 1 for n in x.shape])
            case "reduce":
                return x - x.mean(axis)
            case "softmax":
                return x.apply("SOFTMAX", axis=axis, log=False)
            case "slice":
                return concat([x, abs(x)], axis).narrow(axis, 1, x.shape[axis])
            case _:
                return (nchw_conv(x) if x.rank == 4 else linear(x)).apply("TANH")

    def function(x):
        values = [x]
        for _ in range(25):
            values.append(step(draw.choice(values[-3:]), values))
        return [values[-1], draw.choice(values)]

    before, after = simplified(function, (2, 3, 4, 2))
    assert layout.cost(after) <= layout.cost(before)
    assert layout.cost(optimize(after)) == layout.cost(after)


def test_a_slice_that_folds_to_a_constant_ends_a_deep_residual_network():
    def function(x):
        for _ in range(60):
            x = x + x.tanh()
        return torch.cat([x, torch.ones(4)])[4:] + x

    check_float(function, torch.randn(4))


@pytest.mark.parametrize("batch", [1, 2])
def test_grouped_attention_repeats_no_keys_or_values(batch):
    def function(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    inputs = torch.randn(batch, 6, 3, 8), torch.randn(batch, 2, 5, 8), torch.randn(batch, 2, 5, 8)
    assert "TILE" not in operators(check_float(function, *inputs))


def test_a_product_whose_repeats_interleave_keeps_them():
    def function(a, b):
        return a @ b.expand(3, 2, 4, 5).reshape(6, 4, 5)

    check_float(function, torch.randn(6, 3, 4), torch.randn(1, 2, 4, 5))


@pytest.mark.parametrize("positions", [[4], [1, 5, 2], [3, 0, 3]])
def test_a_cache_is_written_without_a_transpose(positions):
    def function(cache, index, new):
        return cache.index_copy(2, index, new)

    inputs = (
        torch.randn(2, 3, 6, 16),
        torch.tensor(positions),
        torch.randn(2, 3, len(positions), 16),
    )
    assert "TRANSPOSE" not in operators(check_float(function, *inputs))
