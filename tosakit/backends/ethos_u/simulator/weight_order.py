"""The order in which an NPU takes a convolution's weights from its streams.

The hardware works on blocks of channels, on microblocks within those, and on parts of the kernel
of at most 8x8. A stream lists the weights in the order of those loops, padded with zeros.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Self

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator import feature_maps
from tosakit.backends.ethos_u.simulator.blocks import microblock
from tosakit.backends.ethos_u.simulator.commands import Operation
from tosakit.backends.ethos_u.simulator.npu import Npu
from tosakit.backends.ethos_u.simulator.windows import LARGEST_SUBKERNEL, Kernel

_INPUT_GROUP = 8  # The input channels that are multiplied at once.
_U85_INTERLEAVE = 4  # A U85's streams take turns at this many output channels.
_U85_DEPTHWISE_TAPS = 10  # The taps that a U85's depthwise convolution takes at once.


@dataclass(frozen=True)
class Layout:
    """Everything that the order depends on."""

    npu: Npu
    kernel: Kernel
    outputs: int
    inputs: int
    """The input channels of each output channel, so 1 if depthwise."""
    output_block: int
    output_microblock: int
    depthwise: bool
    kernel_first: bool
    """Whether taps vary faster than groups of input channels, which suits few channels."""
    wide_input: bool
    """Whether the input has 16 bits."""
    fast: bool
    """Whether the weights are in the format of the U85's fast decoder."""
    sparse: bool
    """Whether the U85 skips two zeros in every four weights. The stream still lists them."""

    @classmethod
    def of(cls, op: Operation, kernel: Kernel) -> Self:
        npu, depthwise = op.npu, op.name == "DEPTHWISE"
        kernel_first = bool(op.bits("KERNEL_STRIDE", 2)) and not depthwise
        follows_stride = npu.is_u85 and (kernel_first or depthwise)
        return cls(
            npu,
            kernel if follows_stride else replace(kernel, stride=(1, 1)),
            outputs=op.size("OFM_DEPTH"),
            inputs=1 if depthwise else op.size("IFM_DEPTH"),
            output_block=op.size("OFM_BLK_DEPTH"),
            output_microblock=microblock(op)[2],
            depthwise=depthwise,
            kernel_first=kernel_first,
            wide_input=feature_maps.dtype(op, "IFM").itemsize == 2,
            fast=npu.is_u85 and bool(op.bits("WEIGHT_FORMAT", 0)),
            sparse=npu.is_u85 and bool(op.bits("WEIGHT_FORMAT", 4)),
        )

    @property
    def padding_tap(self) -> int:
        return self.kernel.taps[0] * self.kernel.taps[1]

    @property
    def padded_shape(self) -> tuple[int, int, int]:
        """Outputs, taps and inputs, each with one more place that receives the padding."""
        return self.outputs + 1, self.padding_tap + 1, self.inputs + 1

    def positions(self, outputs: Array, taps: Array, inputs: Array) -> Array:
        """Flat indices into an array of the padded shape. The arguments are broadcast."""
        _, tap_count, input_count = self.padded_shape
        rows = np.minimum(outputs, self.outputs) * tap_count + taps
        positions: Array = rows * input_count + np.minimum(inputs, self.inputs)
        return positions


# Vela splits a layer into slices of output channels, which follow each other and share a layout.
@lru_cache(maxsize=2)
def stream_positions(layout: Layout) -> list[Array]:
    """For each stream, where each of its weights belongs."""
    if not layout.npu.is_u85:
        cores = (list(_u55_blocks(layout, core)) for core in range(layout.npu.weight_streams))
        return [np.concatenate(blocks or [np.zeros(0, np.int64)], None) for blocks in cores]
    # Each block's axes are its stream, its rounds of taps, and the weights of one round.
    blocks = list(_u85_blocks(layout))
    if layout.fast:
        return [np.concatenate([block.swapaxes(0, 1) for block in blocks], None)]
    streams = range(layout.npu.weight_streams)
    return [np.concatenate([block[stream] for block in blocks], None) for stream in streams]


def _u55_blocks(layout: Layout, core: int) -> Iterator[Array]:
    cores, microblock = layout.npu.weight_streams, layout.output_microblock
    own_outputs = len(range(core, layout.outputs, cores))
    output_block = len(range(core, layout.output_block, cores))
    input_block = 16 if layout.kernel_first or layout.wide_input else 32
    group = 1 if layout.depthwise else _INPUT_GROUP
    if layout.kernel_first:
        tap_round = 2 if layout.wide_input else 4
    else:
        tap_round = 4 if layout.depthwise else 1
    subkernels = [
        _padded(layout, part.ravel(), tap_round) for row in _subkernels(layout) for part in row
    ]
    for first_output, first_input, taps in product(
        range(0, own_outputs, output_block), range(0, layout.inputs, input_block), subkernels
    ):
        outputs = _groups(first_output, min(output_block, own_outputs - first_output), microblock)
        if layout.kernel_first or layout.depthwise:
            count = min(input_block, layout.inputs - first_input)
            inputs = _groups(first_input, count, group).reshape(-1, 1, 1, 1, 1, group)
        else:
            inputs = _groups(first_input, input_block, group).reshape(-1, 1, group)
        # The axes are: input group if the kernel comes first, output microblock, tap, input
        # group otherwise, output channel, and input channel.
        outputs = (outputs * cores + core).reshape(-1, 1, 1, microblock, 1)
        yield layout.positions(outputs, taps.reshape(-1, 1, 1, 1), inputs)


def _u85_blocks(layout: Layout) -> Iterator[Array]:
    streams, microblock = layout.npu.weight_streams, layout.output_microblock
    input_block, input_microblock, group, tap_round = _u85_sizes(layout)
    subkernels = [
        _u85_taps(layout, part, tap_round)
        for column in zip(*_subkernels(layout))
        for part in column
    ]
    input_starts = range(0, layout.inputs, input_block)
    for first_output in range(0, layout.outputs, layout.output_block):
        count = min(layout.output_block, layout.outputs - first_output)
        outputs = _groups(first_output, count, microblock)
        outputs = outputs.reshape(len(outputs), -1, streams, _U85_INTERLEAVE).transpose(2, 0, 1, 3)
        outputs = outputs.reshape(streams, 1, -1, 1, 1, microblock // streams, 1)
        for first_input, taps in product(input_starts, subkernels):
            count = min(input_block, layout.inputs - first_input)
            inputs = _groups(first_input, count, input_microblock)
            # The axes are: stream, input microblock, output microblock, tap, input group,
            # output channel, and input channel.
            inputs = inputs.reshape(len(inputs), 1, 1, -1, 1, group)
            block = layout.positions(outputs, taps.reshape(-1, 1, 1, 1), inputs)
            round_size = 1 if layout.depthwise else tap_round * input_microblock
            yield block.reshape(streams, -1, round_size * microblock // streams)
        # The next block of outputs starts with the inputs that the NPU has just loaded.
        input_starts = input_starts[::-1]


def _u85_sizes(layout: Layout) -> tuple[int, int, int, int]:
    """The input channels of a block, of a microblock and of a group, and the taps of a round."""
    if layout.depthwise:
        return 1, 1, 1, _U85_DEPTHWISE_TAPS
    group = 2 * _INPUT_GROUP if layout.sparse else _INPUT_GROUP
    if layout.kernel_first:
        microblock = 8 if layout.wide_input and not layout.sparse else 16
        return 16, microblock, group, 10 if layout.wide_input or layout.sparse else 5
    if layout.sparse:
        block = 64 if layout.wide_input else 128
    else:
        block = 32 if layout.npu.macs <= 256 and layout.output_microblock == 16 else 64
    return block, block, group, 1


def _u85_taps(layout: Layout, subkernel: Array, tap_round: int) -> Array:
    """Taps that are a stride apart come together, and every second row of them runs backwards."""
    down, across = layout.kernel.stride
    rows = [
        row[::-1] if index % 2 else row
        for y, x in product(range(down), range(across))
        for index, row in enumerate(subkernel[y::down, x::across])
    ]
    taps = _padded(layout, np.concatenate(rows), tap_round)
    if not layout.depthwise:
        return taps
    macs = layout.npu.macs
    gap = 0 if macs <= 256 and not layout.wide_input else 2 if macs <= 512 else 6
    rounds = taps.reshape(-1, tap_round)
    return np.pad(rounds, ((0, 0), (0, gap)), constant_values=layout.padding_tap).ravel()


def _subkernels(layout: Layout) -> list[list[Array]]:
    """The kernel's tap numbers, cut into rows and columns of parts."""
    height, width = layout.kernel.taps
    down, across = (LARGEST_SUBKERNEL // dilation for dilation in layout.kernel.dilation)
    taps = np.arange(height * width).reshape(height, width)
    return [
        [taps[y : y + down, x : x + across] for x in range(0, width, across)]
        for y in range(0, height, down)
    ]


def _padded(layout: Layout, taps: Array, multiple: int) -> Array:
    return np.append(taps, np.full(-len(taps) % multiple, layout.padding_tap))


def _groups(first: int, count: int, size: int) -> Array:
    """Consecutive channel numbers in rows of `size`. The last row is filled up."""
    return np.arange(first, first + count + -count % size).reshape(-1, size)
