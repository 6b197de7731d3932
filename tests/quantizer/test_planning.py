"""Finishing more than once, keeping a model's own scales, and claims that hold to the end."""

import pickle
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import tosa_ref
import tosakit
from tests.support import (
    INT,
    INT16,
    U55,
    U85,
    Net,
    check_integer,
    check_with_arm,
    draws_like,
    eager,
    source_of,
    sqnr,
)
from tosa_ref import Op
from tosakit import Precision, pipeline
from tosakit.compiling.quantizing import whole_recipe

quantized = torch.ops.quantized_decomposed


def pinned(x, scale, dtype=torch.int8, zero_point=0):
    grid = scale, zero_point, torch.iinfo(dtype).min, torch.iinfo(dtype).max, dtype
    return quantized.dequantize_per_tensor(quantized.quantize_per_tensor(x, *grid), *grid)


# One calibration, several recipes.


def residual_block(m, x):
    y = m.stem(x).relu()
    y = (y + m.depthwise(y)).mean((2, 3))
    return m.head(F.gelu(m.norm(m.head(y)))).softmax(-1)


def file_of(prepared, recipe):
    return pipeline.finish(prepared, recipe).shapes[0].delegates[0].tosa


@pytest.mark.parametrize("target", [INT16, U55])
def test_one_calibration_serves_several_recipes(target):
    model = Net(
        residual_block,
        stem=nn.Conv2d(3, 8, 3),
        depthwise=nn.Conv2d(8, 8, 3, padding=1, groups=8),
        norm=nn.LayerNorm(8),
        head=nn.Linear(8, 8),
    )
    x = randn(2, 3, 12, 12)
    source = source_of(model, (x,), target, draws_like((x,)))
    prepared = pipeline.prepare(source)
    first, (part,) = prepared.recipe, prepared.shapes[0].parts
    float_ir, original = tosa_ref.listing(part.graph), file_of(prepared, first)
    assert file_of(prepared, first) == original

    names = [node.name for node in source.traces[0].captured.graph.nodes]
    for bits, dtype in ((8, "int8"), (16, "int16")):
        recipe = replace(first, widths=dict.fromkeys(names, Precision(bits)))
        (delegate,) = pipeline.finish(prepared, recipe).shapes[0].delegates
        nodes = delegate.graph().nodes
        assert {str(n.inputs[0].dtype) for n in nodes if n.op == Op.CONV2D} == {dtype}
        assert delegate.inputs[0].dtype == dtype

    assert file_of(prepared, first) == original
    assert tosa_ref.listing(part.graph) == float_ir
    assert file_of(pipeline.prepare(source), first) == original


def test_a_recipe_is_frozen_data_that_decides_the_scales_whatever_the_data():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), randn(64, 8)
    quiet, loud = (pipeline.prepare(source_of(model, (x,), INT, [(x * k,)])) for k in (1, 5))
    recipe = whole_recipe(pipeline.finish(quiet, quiet.recipe))
    recipe = pickle.loads(pickle.dumps(replace(recipe, rounded_to_nearest={"linear", "linear_1"})))
    assert file_of(loud, loud.recipe) != file_of(quiet, quiet.recipe)
    assert file_of(loud, recipe) == file_of(quiet, recipe)
    with pytest.raises(FrozenInstanceError):
        recipe.widened = frozenset()
    with pytest.raises(TypeError):
        recipe.ranges.clear()


# Weights that bring their own scales.


def dequantized(m, axis=0):
    if m.scales.dim() == 0:
        return quantized.dequantize_per_tensor(m.levels, m.scale, 0, -128, 127, torch.int8)
    return quantized.dequantize_per_channel(m.levels, m.scales, None, axis, -128, 127, torch.int8)


# Each layer has 6 outputs: its function, its input's shape, its weight's shape, and the order of
# axes that gives the weight as TOSA stores it.
LAYERS = {
    "linear": (lambda m, x: F.linear(x, dequantized(m), m.bias), (16, 8), (6, 8), (0, 1)),
    "transposed": (lambda m, x: x @ dequantized(m).T, (16, 8), (6, 8), (0, 1)),
    "by_columns": (lambda m, x: torch.addmm(m.bias, x, dequantized(m, 1)), (16, 8), (8, 6), (1, 0)),
    "conv": (lambda m, x: F.conv2d(x, dequantized(m)), (2, 4, 7, 7), (6, 4, 3, 3), (0, 2, 3, 1)),
    "conv1d": (lambda m, x: F.conv1d(x, dequantized(m)), (2, 4, 19), (6, 4, 3), (0, 2, 1)),
    "depthwise": (
        lambda m, x: F.conv2d(x, dequantized(m), groups=6),
        (2, 6, 7, 7),
        (6, 1, 3, 3),
        (2, 3, 0, 1),
    ),
    "conv_transpose": (
        lambda m, x: F.conv_transpose2d(x, dequantized(m, 1), stride=2),
        (1, 4, 5, 5),
        (4, 6, 3, 3),
        (1, 2, 3, 0),
    ),
}


def with_quantized_weight(function, shape, per_channel, levels=(-40, 41), **parts):
    scales = torch.linspace(0.003, 0.02, 6) if per_channel else torch.tensor(2.0**-7 * 1.25)
    levels = torch.randint(*levels, shape, dtype=torch.int8)
    model = Net(function, levels=levels, scales=scales, bias=randn(6), **parts)
    model.scale = float(scales.flatten()[0])
    return model


def stored_layer(program):
    """The integer weights of a program's one layer, and the scales that its file gives them."""
    (delegate,) = program.delegates
    graph = tosa_ref.load(delegate.tosa).graph
    (conv,) = (node for node in graph.nodes if "CONV" in node.op)
    (rescale,) = graph.users[conv]
    ratios = rescale.attrs["multiplier"] / 2.0 ** rescale.attrs["shift"].astype(np.int64)
    scales = ratios * delegate.outputs[0].scale / delegate.inputs[0].scale
    return conv.inputs[1].array.ravel(), np.broadcast_to(scales, 6)


@pytest.mark.parametrize("pin_activations", [True, False])
@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("layer", LAYERS)
def test_weights_keep_their_integers_and_scales(layer, per_channel, pin_activations):
    function, input_shape, weight_shape, order = LAYERS[layer]

    def forward(m, x):
        return pinned(function(m, pinned(x, 0.03)), 0.06) if pin_activations else function(m, x)

    # No level reaches 127, so the scales cannot be guessed from the weights' range.
    model, x = with_quantized_weight(forward, weight_shape, per_channel), randn(input_shape)
    calibration = None if pin_activations else draws_like((x,))
    program = tosakit.compile(model, (x,), INT, calibration=calibration)
    levels, scales = stored_layer(program)
    np.testing.assert_array_equal(levels, model.levels.permute(order).flatten())
    np.testing.assert_allclose(scales, model.scales.expand(6), rtol=1e-6)
    assert sqnr(model(x), program(x)) > 25


@pytest.mark.parametrize("target", [INT, INT16, U55])
@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("levels", [(-40, 41), (-128, 128), (-128, -120)])
def test_a_batch_norm_changes_only_the_scales_and_signs(levels, per_channel, target):
    function, input_shape, weight_shape, order = LAYERS["conv"]
    norm = nn.BatchNorm2d(6, eps=1e-12)
    # A channel that holds -128 cannot be negated in int8.
    gains = torch.tensor([0.3, 1.7, 1.0, 2.1, 0.9, 1.2 if levels[0] == -128 else -1.2])
    norm.weight.data, norm.bias.data = gains, randn(6)
    model = with_quantized_weight(
        lambda m, x: m.norm(function(m, x)), weight_shape, per_channel, levels, norm=norm
    )
    program = check_integer(model, randn(input_shape), target=target)
    stored, scales = stored_layer(program)
    signed = model.levels * gains.sign().reshape(6, 1, 1, 1)
    np.testing.assert_array_equal(stored, signed.permute(order).flatten())
    # RESCALE has a 16-bit multiplier for a 48-bit accumulator.
    np.testing.assert_allclose(scales, model.scales * gains.abs(), rtol=1e-4)


def test_own_weights_take_in_no_scales_from_the_layer_before():
    first, norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
    norm.weight.data = torch.logspace(-1, 1, 8)
    model = with_quantized_weight(
        lambda m, x: F.linear(m.norm(m.first(x).relu()), dequantized(m)),
        (6, 8),
        per_channel=True,
        first=first,
        norm=norm,
    )
    nodes = tosa_ref.load(check_integer(model, randn(64, 8)).delegates[0].tosa).graph.nodes
    last = [node for node in nodes if node.op == Op.CONV2D][-1]
    np.testing.assert_array_equal(last.inputs[1].array.reshape(6, 8), model.levels)


# A claimed node does not fail later.

OPERATORS = {
    "conv": lambda m, x: m.conv(x),
    "conv_transpose": lambda m, x: m.up(x),
    "linear": lambda m, x: m.linear(x),
    "linear_through_views": lambda m, x: m.linear(x.transpose(1, 2).flatten(0, 1)[1:]),
    "linear_after_relu": lambda m, x: m.linear(x.relu()),
    "linear_after_factor": lambda m, x: m.linear(x * 0.5),
    "linear_after_cat": lambda m, x: m.linear(torch.cat([x, x.flip(2)], 1)),
    "linear_after_split": lambda m, x: m.linear(x.chunk(2, 1)[1]),
    "matmul": lambda m, x: x @ x.mT,
    "attention": lambda m, x: F.scaled_dot_product_attention(x, x, x),
    "max_pool": lambda m, x: F.max_pool2d(x, 2),
    "avg_pool": lambda m, x: F.avg_pool2d(x, 3, 1, 1),
    "mean": lambda m, x: x.mean((2, 3)),
    "amax": lambda m, x: x.amax(-1),
    "table": lambda m, x: x.tanh(),
    "softmax": lambda m, x: x.softmax(-1),
    "layer_norm": lambda m, x: F.layer_norm(x, (8,)),
    "nearest": lambda m, x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda m, x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "cat": lambda m, x: torch.cat([x, x * 0.5], 1),
    "pad": lambda m, x: F.pad(x, (1, 1), value=0.5),
    "clamp": lambda m, x: x.clamp(-0.5, 1),
    "product": lambda m, x: x * x.flip(3) * 0.25,
}


wide_pins = pytest.mark.parametrize(
    ("dtype", "scale", "target"),
    [(torch.int16, 1e-3, INT), (torch.int16, 1e-3, U55), (torch.int32, 1e-5, U55)],
    ids=["int16", "int16-u55", "int32-u55"],
)


def with_layers(function):
    layers = {"conv": nn.Conv2d(4, 4, 3), "up": nn.ConvTranspose2d(4, 4, 2, 2)}
    return Net(function, linear=nn.Linear(8, 4), **layers)


def check_runs(model, x, target, **options):
    """Whatever is delegated or left on the host, the program compiles and is right."""
    program = tosakit.compile(model, (x,), target, **options)
    check_with_arm(program, x)
    assert sqnr(eager(model, x), program(x)) > 20
    assert all(fallback.reason for fallback in program.fallbacks)
    return program


@wide_pins
@pytest.mark.parametrize("name", OPERATORS)
def test_wide_pins_around_an_operator(name, dtype, scale, target):
    def forward(m, x):
        return pinned(OPERATORS[name](m, pinned(x, scale, dtype)), scale, dtype)

    x = randn(1, 4, 8, 8)
    check_runs(with_layers(forward), x, target, calibration=draws_like((x,)))


@wide_pins
@pytest.mark.parametrize("name", OPERATORS)
def test_wide_pins_that_optimizing_brings_next_to_an_operator(name, dtype, scale, target):
    model = with_layers(lambda m, x: OPERATORS[name](m, pinned(x, scale, dtype) * 1))
    x = randn(1, 4, 8, 8)
    check_runs(model, x, target, calibration=draws_like((x,)))


def test_such_a_pin_without_calibration_asks_for_it():
    model = with_layers(lambda m, x: pinned(m.linear(pinned(x, 1e-3, torch.int16) * 1), 0.05))
    with pytest.raises(tosakit.CalibrationError, match=r"needs \+int16: pass calibration="):
        tosakit.compile(model, (randn(4, 8),), INT)


@pytest.mark.parametrize(
    ("name", "target", "reason"), [("linear", INT, "needs +int16"), ("matmul", U55, "MATMUL")]
)
def test_sixteen_bit_pins_that_the_target_lacks_stay_on_the_host(name, target, reason):
    def forward(m, x):
        return pinned(OPERATORS[name](m, pinned(x, 1e-3, torch.int16)), 1e-3, torch.int16)

    program = check_runs(with_layers(forward), randn(1, 4, 8, 8), target)
    assert any(reason in fallback.reason for fallback in program.fallbacks)


@pytest.mark.parametrize("name", OPERATORS)
def test_sixteen_bits_by_request_on_a_u55(name):
    inner = with_layers(OPERATORS[name])
    model, x = Net(lambda m, x: m.inner(x + x.flip(3)), inner=inner), randn(1, 4, 8, 8)
    check_runs(model, x, U55, calibration=draws_like((x,)), precision={"inner": 16})


# Forms that the quantizer simplifies.


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_quantize(dtype, target):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Linear(6, 16), nn.LayerNorm(16)
    )
    check_integer(model.eval().to(dtype), randn(2, 3, 8, 8).to(dtype), target=target, decibels=25)


@pytest.mark.parametrize("target", [INT, U85])
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x.cumsum(1), (32, 64, 4)),
        (lambda x: F.interpolate(x, (13, 21), mode="bilinear"), (1, 4, 8, 8)),
        (lambda x: F.interpolate(x, (15, 15), mode="bilinear", align_corners=True), (1, 4, 8, 8)),
        (lambda x: F.prelu(x, torch.tensor([0.1, -0.3, 0.5, 1.5])), (1, 4, 8, 8)),
    ],
    ids=["cumsum", "bilinear", "bilinear_corners", "prelu"],
)
def test_simplified_forms_keep_their_accuracy(function, shape, target):
    calibration = [(randn(shape),) for _ in range(16)]
    check_integer(function, randn(shape), target=target, calibration=calibration, decibels=30)


@pytest.mark.parametrize(("target", "decibels"), [(INT, 30), (U85, 25)])
def test_a_cumsum_too_long_for_one_product(target, decibels):
    # It takes ten rounds of sums, and an NPU rounds each of them to 8 bits.
    x, calibration = randn(32, 600), [(randn(32, 600),) for _ in range(16)]
    check_integer(
        lambda x: x.cumsum(-1), x, target=target, calibration=calibration, decibels=decibels
    )


@pytest.mark.parametrize("target", [f"{INT}+int16", "ethos-u85-256", "ethos-u55-128"])
def test_chosen_16_bits_reach_a_function_of_counts_and_a_permutation(target):
    counts = torch.arange(-9.0, 9).repeat(32)
    options = {"target": target, "precision": {"": 16}, "decibels": 75}
    check_integer(lambda x: (x / 3).exp(), counts, calibration=[(counts.flip(0),)], **options)
    check_integer(lambda x: x.permute(0, 2, 1), torch.randn(2, 8, 6), **options)
