"""On graphs that Vela compiles correctly, its commands give the interpreter's bits."""

import numpy as np
import pytest

import tosa_ref
from tests.simulator import conformance
from tests.simulator.layers import I8, I16, I32, Layers
from tests.simulator.plain_vela import compile_stream
from tests.tosa_ref.building import SHARED, countdown, graph_of, tensor
from tosakit.backends.ethos_u import NAMES
from tosakit.backends.ethos_u.simulator import commands, execute, simulate

NPUS = [name.removeprefix("ethos-") for name in NAMES]
U85S = [npu for npu in NPUS if npu.startswith("u85")]
FAMILIES = ["u55-64", "u65-512", "u85-256"]
EVERYWHERE = (
    "max_pool average_pool add fused_add multiply maximum clamp table transpose reverse concat "
    "reduce_sum reduce_max"
).split()
INT8_ONLY_ON_U55 = ["transposed_conv", "matmul"]
U85_ONLY = ["resize", "select", "gather", "scatter", "argmax"]
FAST, SPARSE = 0x01, 0x10  # Bits of the register WEIGHT_FORMAT.


def check(layers, y, npu, *options):
    tosa, inputs, expected = layers.finish(y)
    stream = compile_stream(tosa, npu, *options)
    (result,) = simulate(stream, inputs)
    assert len(np.unique(expected)) > 2
    assert result.dtype == expected.dtype
    np.testing.assert_array_equal(result.reshape(expected.shape), expected)
    return stream


def settings(stream, register):
    """Every value that the stream gives a register, to show that a test reaches its feature."""
    _, steps = commands.decode(stream.commands)
    return {step.settings[register] for step in steps if register in step.settings}


@pytest.mark.parametrize("dtype", [I8, I16], ids=str)
@pytest.mark.parametrize("npu", NPUS)
def test_convolutions_on_every_size(npu, dtype):
    layers = Layers(NPUS.index(npu), dtype)
    x = layers.conv(layers.input(1, 20, 20, 3), channels=70, kernel=(9, 10))
    x = layers.conv(layers.depthwise(x), channels=128, kernel=(3, 3), stride=(1, 1))
    x = layers.conv(x, channels=136, kernel=(1, 1), stride=(1, 1), style="normal")
    check(layers, layers.depthwise(x, kernel=(9, 11)), npu)


@pytest.mark.parametrize(
    ("name", "npu", "dtype"),
    [
        (name, npu, dtype)
        for npu in FAMILIES
        for dtype in (I8, I16)
        for name in EVERYWHERE + INT8_ONLY_ON_U55 + U85_ONLY
        if npu in U85S or name in EVERYWHERE or (name in INT8_ONLY_ON_U55 and dtype is I8)
    ],
    ids=str,
)
def test_layer(name, npu, dtype):
    for seed in range(2):
        layers = Layers([seed, FAMILIES.index(npu), len(name)], dtype)
        check(layers, getattr(layers, name)(layers.input(1, 10, 9, 19)), npu)


@pytest.mark.parametrize("dtype", [I8, I16], ids=str)
@pytest.mark.parametrize("npu", U85S)
def test_weight_formats(npu, dtype):
    formats = set()
    for style in ("2:4", "3 values", "12 values", "any"):
        for depth, kernel in ((256, (1, 1)), (48, (3, 3))):
            layers = Layers(0, dtype)
            y = layers.conv(layers.input(1, 2, 4, depth), 136, kernel, (1, 1), (1, 1), style)
            formats |= settings(check(layers, y, npu, "--memory-mode=Sram_Only"), "WEIGHT_FORMAT")
    assert any(each & FAST for each in formats)
    assert any(each & SPARSE for each in formats)


def widening_network(layers):
    x = layers.input(1, 48, 48, 8)
    for channels in (64, 64, 8):
        x = layers.conv(x, channels, (3, 3), (1, 1), (1, 1), "normal")
    return x


@pytest.mark.parametrize("npu", FAMILIES)
def test_a_cascade_with_rolling_buffers(npu):
    layers = Layers(0)
    stream = check(layers, widening_network(layers), npu, "--optimise=Size")
    assert settings(stream, "IFM_BASE2") > {0}


@pytest.mark.parametrize(
    ("npu", "mode", "weights_region"),
    [
        ("u55-128", "Shared_Sram", 1),
        ("u55-256", "Sram_Only", 0),
        ("u65-256", "Shared_Sram", 1),
        ("u65-512", "Dedicated_Sram", 2),
        ("u85-128", "Shared_Sram", 1),
        ("u85-512", "Sram_Only", 0),
        ("u85-1024", "Dedicated_Sram_256KB", 2),
    ],
)
def test_memory_modes_and_buffered_weights(npu, mode, weights_region):
    layers = Layers(0)
    stream = check(layers, widening_network(layers), npu, f"--memory-mode={mode}")
    assert weights_region in settings(stream, "WEIGHT_REGION")


def test_a_row_too_long_to_multiply_at_once():
    layers = Layers(0)
    y = layers.conv(layers.input(1, 3, 3000, 64), 4, (3, 3), (1, 1), (1, 1), "normal")
    check(layers, y, "u55-128")


def test_chained_operations():
    layers = Layers(0)
    x = layers.conv(layers.input(1, 8, 8, 16), 32, (3, 3))
    stream = check(layers, layers.table(layers.fused_add(layers.multiply(x))), "u85-256")
    assert any(precision >> 14 == 2 for precision in settings(stream, "OFM_PRECISION"))


@pytest.mark.parametrize("dtype", [I8, I16], ids=str)
def test_a_long_stride_continues_from_earlier_accumulators(dtype):
    layers = Layers(0, dtype)
    x, weights = layers.input(1, 19, 19, 4), layers.weights((8, 5, 5, 4), "any")
    window = {"pad": (1, 1, 2, 0), "stride": (4, 4), "dilation": (1, 1)}
    y = layers.weighted("CONV2D", x, weights, 8, 100, **window)
    assert any(each >> 4 & 3 for each in settings(check(layers, y, "u85-256"), "ACC_FORMAT"))


def test_a_part_of_a_max_pool_that_sees_only_padding_changes_nothing():
    layers = Layers(0)
    x = layers.input(1, 11, 14, 4, values=layers.rng.integers(-128, 0, (1, 11, 14, 4)))
    y = tosa_ref.make("MAX_POOL2D", x, kernel=(3, 3), stride=(5, 5), pad=(1, 1, 2, 2))
    check(layers, y, "u85-256")


def test_a_loop():
    (end,) = tosa_ref.results(countdown(tensor(I32)))
    stream = compile_stream(tosa_ref.write(graph_of(end), "1.0"), "u85-256")
    ends = [simulate(stream, [np.int32(start)])[0].item() for start in (5, 0, -3)]
    assert ends == [0, 0, -3]


def test_execute_runs_in_place_on_raw_memory():
    layers = Layers(0)
    tosa, (x,), expected = layers.finish(layers.conv(layers.input(1, 8, 8, 4), 8, (3, 3)))
    stream = compile_stream(tosa, "u55-128")
    (source,), (result,) = stream.inputs, stream.outputs
    arena = np.full(stream.arena_bytes, 0x5A, np.uint8)
    arena[source.offset :][: x.size] = x.ravel().view(np.uint8)
    execute(stream.commands, {0: np.frombuffer(stream.weights, np.uint8), 1: arena})
    assert arena[result.offset :][: result.size_bytes].tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "suite", sorted(SHARED.glob("conformance/tosa-1.0*")), ids=lambda path: path.name
)
def test_a_sample_of_the_conformance_suite(suite):
    cases = conformance.integer_cases(suite)
    verdicts = [
        conformance.verdict(case, npu)
        for start, npu in enumerate(conformance.NPUS)
        for case in cases[start::30]
    ]
    assert [each for each in verdicts if each.startswith(conformance.UNEXPLAINED)] == []
    assert verdicts.count(conformance.EXACT) > len(verdicts) / 2
