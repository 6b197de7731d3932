"""The blocks in which the hardware computes an output, and the sizes that it allows them.

A block is made of microblocks, and its inputs and accumulators must fit the NPU's own RAM. The
figures are those of ethos_u55.cpp, ethos_u65.cpp and ethos_u85.cpp in Vela's source.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tosa_ref.alignment import round_up
from tosakit.backends.ethos_u.simulator import (
    accumulators,
    feature_maps,
    output,
    pooling,
)
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.feature_maps import BRICK_CHANNELS
from tosakit.backends.ethos_u.simulator.npu import TABLE_RAM_BYTES
from tosakit.backends.ethos_u.simulator.windows import LARGEST_SUBKERNEL, Kernel


class _U55(NamedTuple):
    """One core. Its RAM is divided into banks, which it hands out several at a time."""

    microblock: tuple[int, int, int]
    banks_by_input_bits: Mapping[int, int]
    banks_by_accumulator_bits: Mapping[int, int]


class _U85(NamedTuple):
    microblocks: tuple[tuple[int, int], ...]
    """The heights and widths to choose from."""
    input_bytes: int
    accumulator_bytes: int


_U55_CORES = {
    32: _U55((1, 1, 4), {8: 2, 16: 2, 32: 4}, {32: 4, 40: 4}),
    64: _U55((1, 1, 8), {8: 2, 16: 2, 32: 4}, {32: 4, 40: 8}),
    128: _U55((1, 2, 8), {8: 4, 16: 4, 32: 8}, {32: 8, 40: 12}),
    256: _U55((2, 2, 8), {8: 8, 16: 8, 32: 16}, {32: 16, 40: 20}),
}
_U85S = {
    128: _U85(((1, 2), (1, 1)), 8 << 10, 8 << 10),
    256: _U85(((1, 2), (1, 4), (2, 2)), 16 << 10, 16 << 10),
    512: _U85(((2, 2), (1, 4)), 16 << 10, 32 << 10),
    1024: _U85(((2, 2), (1, 4), (2, 4)), 16 << 10, 64 << 10),
    2048: _U85(((2, 2), (1, 4), (4, 4)), 32 << 10, 128 << 10),
}
_U85_MICROBLOCKS = {0: (1, 1), 1: (1, 2), 2: (1, 4), 3: (2, 2), 4: (2, 4), 5: (4, 4)}
_U55_LARGEST, _U85_LARGEST = (32, 64, 128), (128, 128, 1024)
_BANK_BYTES = 1024
_OUTPUT_BANKS = 2  # These come first, and the inputs' banks follow.


def shape(op: Operation) -> tuple[int, int, int]:
    return op.size("OFM_BLK_HEIGHT"), op.size("OFM_BLK_WIDTH"), op.size("OFM_BLK_DEPTH")


def microblock(op: Operation) -> tuple[int, int, int]:
    if not op.npu.is_u85:
        return _u55_core(op).microblock
    height, width = choose(_U85_MICROBLOCKS, op.bits("ACC_FORMAT", 8, 3), "microblock")
    # Each output takes eight input channels at once.
    return height, width, op.npu.macs // (height * width * 8)


def input_depth(op: Operation) -> int | None:
    """How many input channels it takes at a time, if it sums over them."""
    if op.name != "CONV" and not (op.name == "POOL" and pooling.mode_of(op) == "REDUCE_SUM"):
        return None
    size = feature_maps.dtype(op, "IFM").itemsize
    if op.name == "CONV" and op.bits("KERNEL_STRIDE", 2):
        return 16
    if not op.npu.is_u85:
        return 32 // size
    sparse = op.name == "CONV" and op.bits("WEIGHT_FORMAT", 4)
    if size == 4 or (op.npu.macs <= 256 and microblock(op)[2] == 16 and not sparse):
        return 32
    return 128 if sparse and size == 1 else 64


def forbidden(op: Operation, inputs: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
    """What is wrong with the block, worded to follow "does not allow"."""
    block, unit = shape(op), microblock(op)
    stored = [block[axis] for axis in output.stored_order(op)]
    largest = _U85_LARGEST if op.npu.is_u85 else _U55_LARGEST
    if any(size > most for size, most in zip(stored, largest)):
        yield f"a block of {block}, which is larger than {largest}"
    if op.name != "RESIZE" and (block[0] % unit[0] or block[1] % unit[1]):
        yield f"a block of {block}, which is not made of microblocks of {unit}"
    if block[2] % BRICK_CHANNELS and block[2] < op.size("OFM_DEPTH"):
        yield f"a block of {block}, which splits the channels other than in sixteens"
    yield from (_forbidden_on_u85 if op.npu.is_u85 else _forbidden_on_u55)(op, inputs)


def _forbidden_on_u55(op: Operation, inputs: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
    core, cores = _u55_core(op), op.npu.weight_streams
    height, width, depth = block = shape(op)
    # Two cores share out the output's channels.
    depth = -(-depth // cores)
    has_tables = output.uses_u55_table(op) or not op.npu.tables_share_buffers
    end = (op.npu.internal_bytes - has_tables * TABLE_RAM_BYTES) // _BANK_BYTES

    size, summed = feature_maps.dtype(op, "IFM").itemsize, input_depth(op)
    pixels = math.prod(map(round_up, _input_area(op), core.microblock))
    channels = min(summed, op.size("IFM_DEPTH")) if summed else depth
    input_bytes = pixels * round_up(channels * size, 8)
    banks = _double_buffered(input_bytes, core.banks_by_input_bits[8 * size])
    input_end = _OUTPUT_BANKS + banks
    is_elementwise = op.name == "ELEMENTWISE"
    if is_elementwise and "IFM2" in inputs and (size > 2 or math.prod(inputs["IFM2"]) > 1):
        if op["IFM2_IB_START"] < input_end:
            yield f"a block of {block}, whose two inputs overlap in its RAM"
        input_end = op["IFM2_IB_START"] + banks
    if not input_end <= op["IFM_IB_END"] <= (end if is_elementwise else op["AB_START"]):
        yield f"a block of {block}, whose inputs do not fit their part of its RAM"
    if not is_elementwise:
        bits = accumulators.width(op)
        if op.size("OFM_HEIGHT") == op.size("KERNEL_HEIGHT") == 1:
            height = 1
        sum_bytes = height * width * round_up(depth, 8) * bits // 8
        if op["AB_START"] + _double_buffered(sum_bytes, core.banks_by_accumulator_bits[bits]) > end:
            yield f"a block of {block}, whose accumulators do not fit their part of its RAM"


def _forbidden_on_u85(op: Operation, inputs: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
    npu, block, unit = _U85S[op.npu.macs], shape(op), microblock(op)
    if unit[:2] not in npu.microblocks or not _suits_u85_microblock(op):
        yield f"a microblock of {unit} for this operation"
    last = output.stored_order(op)[2]
    if last != 2 and feature_maps.in_bricks(op, "OFM") and block[last] % BRICK_CHANNELS:
        yield f"a block of {block}, which does not fill bricks when it is transposed"
    if output.reversed_axis(op) == 2 and block[2] > BRICK_CHANNELS:
        yield f"a block of {block}, which reverses more than {BRICK_CHANNELS} channels"
    if op.name == "RESIZE" and (block[0] > 1 or block[2] > BRICK_CHANNELS):
        yield f"a block of {block} for RESIZE, which takes one row of {BRICK_CHANNELS} channels"
    if not accumulators.uses_accumulators(op):
        return
    # A 48-bit accumulator takes eight bytes.
    sums = block[0] * block[1] * round_up(block[2], BRICK_CHANNELS)
    if sums * (4 if accumulators.width(op) == 32 else 8) > npu.accumulator_bytes:
        yield f"a block of {block}, whose accumulators do not fit its RAM"
    if "IFM" in inputs:
        needed = map(min, (*_input_area(op), input_depth(op) or block[2]), inputs["IFM"])
        if math.prod(needed) * feature_maps.dtype(op, "IFM").itemsize > npu.input_bytes:
            yield f"a block of {block}, whose inputs do not fit its RAM"


def _suits_u85_microblock(op: Operation) -> bool:
    """Vela's SetupOfmUBlockToOpTable, for all that is not allowed every microblock."""
    depth, size = microblock(op)[2], feature_maps.dtype(op, "IFM").itemsize
    if op.name == "ELEMENTWISE" or op.npu.macs == 512:
        return True
    if op.name == "POOL" and pooling.mode_of(op) == "NONE" and accumulators.keeps_results(op):
        return True
    is_matmul = op.name == "CONV" and bool(op.mode & 1)
    if op.npu.macs > 512:
        return depth > 16 if is_matmul else op.name == "CONV" or depth == 16
    if op.name == "RESIZE":
        return True
    if op.name == "CONV" and depth == 16:
        return size == 2 and Kernel.of(op).taps == (1, 1) and not op.bits("KERNEL_STRIDE", 2)
    return depth == (16 if size == 1 and not input_depth(op) else 8)


def _input_area(op: Operation) -> tuple[int, ...]:
    """The rows and columns of input that one block needs at once."""
    if op.name == "ELEMENTWISE":
        return shape(op)[:2]
    kernel = op.size("KERNEL_HEIGHT"), op.size("KERNEL_WIDTH")
    upscale = 2 if op["IFM_UPSCALE"] else 1
    return tuple(
        -(-((outputs - 1) * stride + min(size, LARGEST_SUBKERNEL)) // upscale)
        for outputs, stride, size in zip(shape(op), Kernel.of(op).stride, kernel)
    )


def _u55_core(op: Operation) -> _U55:
    return _U55_CORES[op.npu.macs // op.npu.weight_streams]


def _double_buffered(size_bytes: int, banks_at_a_time: int) -> int:
    return round_up(2 * -(-size_bytes // _BANK_BYTES), banks_at_a_time)
