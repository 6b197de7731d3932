"""The simulator reports a stream that is wrong, damaged or beyond what it models."""

import runpy
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from ethosu import mlw_codec
from numba.core import caching

import tosa_ref
from tests.simulator.editing import with_registers
from tests.simulator.layers import I32, Layers
from tests.simulator.plain_vela import compile_stream
from tests.tosa_ref.building import countdown, graph_of, tensor
from tosakit.backends.ethos_u.simulator import (
    MemoryFault,
    NotModelled,
    SimulationError,
    execute,
    program,
    simulate,
    weight_codecs,
)


@pytest.fixture(scope="module", params=["u55-128", "u85-256"])
def convolution(request):
    layers = Layers(0)
    y = layers.conv(layers.input(1, 8, 8, 4), 4, (3, 3), (1, 1), (1, 1), "normal")
    tosa, inputs, _ = layers.finish(y)
    return compile_stream(tosa, request.param), inputs


@pytest.mark.parametrize(
    ("registers", "error", "message"),
    [
        ({"OFM_BASE0": 1 << 20}, MemoryFault, r"CONV at 0x\w+: writes addresses 1048576 to"),
        ({"OFM_STRIDE_Y": (1 << 32) - 4096}, MemoryFault, "writes addresses -"),
        ({"IFM_BASE0": 1 << 20}, MemoryFault, "reads addresses 1048576 to .* of the arena"),
        ({"IFM_REGION": 2}, MemoryFault, "the fast arena, which has 0 bytes"),
        ({"IFM_REGION": 5}, MemoryFault, "region 5, which was not given"),
        ({"OFM_REGION": 0, "OFM_BASE0": 0, "OFM_HEIGHT_M1": 0}, MemoryFault, "read-only"),
        ({"OFM_HEIGHT_M1": 2}, MemoryFault, "output 0 reads .* which nothing wrote"),
        ({"SCALE0_LENGTH": 16}, MemoryFault, "16 bytes of scales, and needs 40"),
        ({"WEIGHT0_LENGTH": 32}, SimulationError, "weight stream does not hold"),
        ({"IFM_UPSCALE": 3}, NotModelled, "upscale mode 3"),
        ({"ACTIVATION": 2}, NotModelled, "activation function 2"),
        ({"KERNEL_STRIDE": 32}, NotModelled, "4x4"),
    ],
    ids=lambda each: "+".join(each) if isinstance(each, dict) else "",
)
def test_a_wrong_register(convolution, registers, error, message):
    stream, inputs = convolution
    with pytest.raises(error, match=message):
        simulate(with_registers(stream, **registers), inputs)


def test_an_input_that_nothing_wrote(convolution):
    stream, _ = convolution
    address = stream.inputs[0].offset
    with pytest.raises(MemoryFault, match=f"reads address {address} of the arena, which nothing"):
        simulate(replace(stream, inputs=()), [])


def test_a_result_that_lands_on_its_own_input(convolution):
    stream, inputs = convolution
    with pytest.raises(MemoryFault, match="overwrites its own input"):
        simulate(
            with_registers(stream, OFM_BASE0=stream.inputs[0].offset + 4, OFM_HEIGHT_M1=2), inputs
        )


def test_a_copy_of_unwritten_memory_stays_unwritten():
    layers = Layers(0)
    tosa, (_, indices), _ = layers.finish(layers.gather(layers.input(1, 1, 9, 4)))
    stream = compile_stream(tosa, "u85-256")
    with pytest.raises(MemoryFault, match=r"output 0 .* nothing wrote"):
        simulate(replace(stream, inputs=stream.inputs[1:]), [indices])


@pytest.mark.parametrize("index", [-1, 9])
def test_an_index_outside_its_tensor(index):
    layers = Layers(0)
    tosa, (x, indices), _ = layers.finish(layers.gather(layers.input(1, 1, 9, 4)))
    with pytest.raises(MemoryFault, match=f"index {index}, which is not between 0 and 8"):
        simulate(compile_stream(tosa, "u85-256"), [x, np.full_like(indices, index)])


def test_the_smallest_npus_lose_their_tables_to_other_operations():
    layers = Layers(0)
    table = layers.rng.integers(-128, 128, 256)
    x = tosa_ref.make("TABLE", layers.input(1, 4, 8, 4), table=table)
    for shape in ((1, 2, 16, 4), (1, 4, 4, 8)):
        x = tosa_ref.make("RESHAPE", tosa_ref.make("TRANSPOSE", x, perms=(0, 1, 3, 2)), shape=shape)
    tosa, inputs, expected = layers.finish(tosa_ref.make("TABLE", x, table=table))
    assert simulate(compile_stream(tosa, "u55-128"), inputs)[0].tobytes() == expected.tobytes()
    with pytest.raises(MemoryFault, match="table RAM, which nothing wrote"):
        simulate(compile_stream(tosa, "u55-32"), inputs)


def test_an_endless_loop(monkeypatch):
    monkeypatch.setattr(program, "MOST_BRANCHES", 50)
    (end,) = tosa_ref.results(countdown(tensor(I32)))
    stream = compile_stream(tosa_ref.write(graph_of(end), "1.0"), "u85-256")
    with pytest.raises(SimulationError, match="gave up after 50 branches"):
        simulate(stream, [np.int32(1 << 30)])


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda data: b"", SimulationError, "not an Ethos-U command stream"),
        (lambda data: data[:16], SimulationError, "header"),
        (lambda data: data[:-4], SimulationError, "without a STOP"),
        (lambda data: data[:-4] + b"\x3f\0\0\0", NotModelled, "command with code 63"),
        (lambda data: data[:11] + b"\x70" + data[12:], NotModelled, "unknown NPU"),
        (lambda data: data[:32] + b"\2\0\0\0", SimulationError, "no command has set"),
    ],
)
def test_damaged_commands(convolution, damage, error, message):
    stream, inputs = convolution
    with pytest.raises(error, match=message):
        simulate(replace(stream, commands=damage(stream.commands)), inputs)


def test_other_weights_are_not_taken_from_the_cache(convolution):
    stream, inputs = convolution
    simulate(stream, inputs)
    with pytest.raises(SimulationError, match="weight stream"):
        simulate(replace(stream, weights=b"\xff" * len(stream.weights)), inputs)


def test_wrong_arguments(convolution):
    stream, (x,) = convolution
    with pytest.raises(ValueError, match="takes 1 inputs, not 2"):
        simulate(stream, [x, x])
    for wrong in (x[:, 1:], x.astype(np.int16)):
        with pytest.raises(ValueError, match="input 0 must be 256 integers of 8 bits"):
            simulate(stream, [wrong])
    with pytest.raises(ValueError, match="region 1 must be a flat"):
        execute(stream.commands, {1: x})


@pytest.mark.parametrize("density", [0, 0.01, 0.3, 1])
@pytest.mark.parametrize("spread", [1, 12, 300])
def test_the_weight_decoder_undoes_velas_encoder_and_survives_damage(spread, density):
    rng = np.random.default_rng(0)
    weights = np.clip(rng.laplace(0, spread, 40_000), -255, 255).astype(int)
    weights *= rng.random(len(weights)) < density
    encoded = bytes(mlw_codec.encode(weights.tolist()))
    np.testing.assert_array_equal(weight_codecs.decode_standard(encoded, len(weights)), weights)
    for damaged in (encoded[: len(encoded) // 2 - 1], encoded + encoded, rng.bytes(len(encoded))):
        assert len(weight_codecs.decode_standard(damaged, len(weights))) < len(weights)


def test_weights_decode_where_no_folder_can_be_written(monkeypatch):
    def refuse(locator):
        raise PermissionError(locator.get_cache_path())

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    decode = runpy.run_path(weight_codecs.__file__)["decode_standard"]
    weights = [3, 0, -7, 100]
    assert decode(bytes(mlw_codec.encode(weights)), len(weights)).tolist() == weights


def test_the_simulator_needs_neither_torch_nor_vela():
    code = (
        "import sys, tosakit.backends.ethos_u.simulator.weight_codecs\n"
        "print(sorted({'torch', 'ethosu'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
