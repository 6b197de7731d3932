"""The simulator refuses what the hardware forbids, and commands that race for memory."""

from functools import cache

import numpy as np
import pytest

import tosa_ref
from tests.simulator import witnesses
from tests.simulator.editing import with_registers, without
from tests.simulator.layers import I8, I16, Layers
from tests.simulator.plain_vela import compile_stream
from tosakit.backends.ethos_u.simulator import IllegalCommand, MemoryFault, sigmoid, simulate
from tosakit.backends.ethos_u.simulator.scaling import Rounding, Scale

U55, U65, U85 = "u55-128", "u65-512", "u85-256"
# Values of the registers IFM_PRECISION and ACC_FORMAT.
INT16, INT32, MICROBLOCK_2X2 = 5, 9, 3 << 8


def pooled(x, kernel=(2, 2)):
    return tosa_ref.make("MAX_POOL2D", x, kernel=kernel, stride=(1, 1), pad=(0, 0, 0, 0))


def table_then_pool(layers, x):
    return pooled(layers.table(x))


def pool_then_table(layers, x):
    return layers.table(pooled(pooled(x)))


GRAPHS = {
    "POOL": lambda layers, x: pooled(x),
    "ELEMENTWISE": lambda layers, x: tosa_ref.make("MUL", x, layers.input(*x.shape)),
    "DMA_START": lambda layers, x: layers.table(x),
}


@cache
def built(make, npu, dtype=I8):
    layers = Layers(0, dtype)
    tosa, inputs, _ = layers.finish(make(layers, layers.input(1, 12, 12, 16)))
    stream = compile_stream(tosa, npu, "--memory-mode=Sram_Only")
    simulate(stream, inputs)
    return stream, inputs


def block(height, width, depth):
    sizes = zip(("HEIGHT", "WIDTH", "DEPTH"), (height, width, depth))
    return {f"OFM_BLK_{axis}_M1": size - 1 for axis, size in sizes}


ONE_ROW = {"OFM_HEIGHT_M1": 0, "OFM_WIDTH_M1": 1}


@pytest.mark.parametrize(
    ("npu", "operation", "registers", "message"),
    [
        (U55, "POOL", {"IFM_PRECISION": INT32, **ONE_ROW}, "MAX pooling of 32-bit values"),
        (U55, "POOL", {"IFM_PRECISION": INT16, "IFM_STRIDE_X": 17, **ONE_ROW}, "multiples of 2"),
        (U55, "POOL", {"KERNEL_STRIDE": 0x41, **ONE_ROW}, "a stride above 3"),
        (U55, "POOL", block(33, 2, 16), r"larger than \(32, 64, 128\)"),
        (U55, "POOL", block(2, 3, 16), "not made of microblocks"),
        (U55, "POOL", block(2, 2, 8), "other than in sixteens"),
        (U55, "POOL", block(32, 64, 16), "inputs do not fit"),
        (U55, "POOL", {"AB_START": 20}, "accumulators do not fit"),
        (U55, "ELEMENTWISE", {"IFM2_PRECISION": INT16, **ONE_ROW}, "8-bit and a 16-bit operand"),
        (U55, "ELEMENTWISE", {"IFM2_IB_START": 3}, "two inputs overlap"),
        (U55, "DMA_START", {"DMA_LEN": 250}, "DMA_LEN of 250"),
        (U65, "DMA_START", {"DMA_LEN": 250}, "DMA_LEN of 250"),
        (U85, "POOL", block(130, 2, 16), r"larger than \(128, 128, 1024\)"),
        (U85, "POOL", block(32, 32, 16), "accumulators do not fit"),
        (U85, "POOL", {"ACC_FORMAT": MICROBLOCK_2X2, **block(2, 2, 16)}, "a microblock of"),
        (U85, "POOL", {"OFM_PRECISION": 0x0B01, "OFM_WIDTH_M1": 10}, "more than one of transpos"),
    ],
    ids=lambda each: "+".join(each) if isinstance(each, dict) else str(each)[:12],
)
def test_a_forbidden_operation(npu, operation, registers, message):
    stream, inputs = built(GRAPHS[operation], npu)
    with pytest.raises(IllegalCommand, match=f"{operation} at .* does not allow .*{message}"):
        simulate(with_registers(stream, operation, **registers), inputs)


@pytest.mark.parametrize("npu", [U55, U65, U85])
def test_a_table_must_have_arrived(npu):
    stream, inputs = built(GRAPHS["DMA_START"], npu)
    with pytest.raises(MemoryFault, match=r"reads the table RAM .* a DMA_WAIT is missing"):
        simulate(without(stream, "DMA_WAIT"), inputs)


def test_a_table_must_not_land_in_buffers_that_are_in_use():
    stream, inputs = built(pool_then_table, "u55-32")
    with pytest.raises(MemoryFault, match=r"writes the table RAM .* a KERNEL_WAIT is missing"):
        simulate(without(stream, "KERNEL_WAIT"), inputs)


def test_buffers_must_not_land_on_a_table_that_is_in_use():
    stream, inputs = built(table_then_pool, "u55-32")
    with pytest.raises(MemoryFault, match="overwrites a table"):
        simulate(with_registers(stream, "POOL", -1, BLOCKDEP=1), inputs)


@pytest.mark.parametrize("npu", [U55, U65, U85])
def test_a_table_must_not_replace_one_that_is_in_use(npu):
    stream, inputs = built(lambda layers, x: layers.table(pooled(layers.table(x))), npu, I16)
    with pytest.raises(MemoryFault, match="may still be reading: a KERNEL_WAIT is missing"):
        simulate(without(stream, "KERNEL_WAIT"), inputs)


@pytest.mark.parametrize("npu", [U55, U65, U85])
def test_an_operation_may_run_ahead_only_of_blocks_that_it_does_not_read(npu):
    stream, inputs = built(lambda layers, x: pooled(pooled(x, (1, 5)), (3, 1)), npu)
    # The first pooling has six blocks of two rows. The second's first three jobs read rows 0 to 7.
    stream = with_registers(stream, "POOL", 0, **block(2, 8, 16))
    simulate(with_registers(stream, "POOL", 1, BLOCKDEP=3, **block(2, 8, 16)), inputs)
    # With taller blocks, its first job reads rows 0 to 7 and its second needs the last block.
    simulate(with_registers(stream, "POOL", 1, BLOCKDEP=1, **block(6, 8, 16)), inputs)
    with pytest.raises(MemoryFault, match="a BLOCKDEP of 2 is too high"):
        simulate(with_registers(stream, "POOL", 1, BLOCKDEP=2, **block(6, 8, 16)), inputs)


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        (Rounding.HALF_UP, [-2, -1, -1, 1, 2, 2]),
        (Rounding.HALF_AWAY, [-2, -2, -1, 1, 2, 2]),
        (Rounding.TO_ZERO, [-1, -1, -1, 1, 1, 1]),
        (Rounding.DOWN, [-2, -2, -2, 1, 1, 1]),
    ],
)
def test_roundings(rounding, expected):
    assert Scale(1, 2, rounding).apply(np.array([-7, -6, -5, 5, 6, 7])).tolist() == expected


def test_the_built_in_functions_are_tanh_and_sigmoid():
    x, table = np.arange(-150_000, 150_000, 7), sigmoid.built_in_table()
    real = x / (3 * 4096)
    np.testing.assert_allclose(sigmoid.tanh(x, table), np.tanh(real) * 2**15, atol=3)
    np.testing.assert_allclose(sigmoid.logistic(x, table), 2**15 / (1 + np.exp(-real)), atol=2)


def test_the_witness_runner_tells_right_from_wrong_and_forbidden(tmp_path, capsys):
    stream, (x,) = built(GRAPHS["DMA_START"], U55)
    y = simulate(stream, [x])[0].reshape(1, -1)

    def run(name, commands, expected):
        (folder := tmp_path / name).mkdir()
        np.savez(
            folder / name,
            commands=np.frombuffer(commands, np.uint8),
            weights=np.frombuffer(stream.weights, np.uint8),
            arena_bytes=stream.arena_bytes,
            fast_arena_bytes=0,
            input_offsets=[stream.inputs[0].offset],
            output_offsets=[stream.outputs[0].offset],
            input0=x.reshape(1, -1),
            expected0=expected,
        )
        return witnesses.main([str(folder)])

    racing = without(stream, "DMA_WAIT").commands
    assert (run("right", stream.commands, y), run("fault_refused", racing, y)) == (0, 0)
    assert (run("refused", racing, y), run("fault_missed", stream.commands, y)) == (1, 1)
    assert run("wrong", stream.commands, y ^ 1) == 1
    assert f"different: {y.size} of {y.size} values" in capsys.readouterr().out
