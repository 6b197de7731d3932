"""Finds the constants that each command reads."""

import re
from collections.abc import Iterator

from tosakit.backends.ethos_u.linking.commands import KERNELS, Command, Listing, Span
from tosakit.backends.ethos_u.simulator import (
    accumulators,
    dma,
    elementwise,
    feature_maps,
    pooling,
    weights,
    windows,
)
from tosakit.backends.ethos_u.simulator.commands import Operation
from tosakit.backends.ethos_u.simulator.errors import NotModelled
from tosakit.backends.ethos_u.simulator.memory import View
from tosakit.backends.ethos_u.simulator.windows import Kernel
from tosakit.backends.ethos_u.stream import WEIGHTS_REGION

# The region's number, and for a DMA, the bit that names the NPU's own RAM.
_REGION_BITS = 0x107


def region_of(op: Operation, address: str) -> int:
    """The region into which an address register points."""
    kind = re.sub(r"\d_BASE$|_BASE0$", "", address)
    return op[f"{kind}_REGION"] & _REGION_BITS


def find_reads(listing: Listing, constants: bytes) -> None:
    """Fills in each command's `reads` and `load`."""
    loads: list[Command] = []
    for command in listing.commands:
        op = command.op
        if op.name == "DMA_START":
            for address, view in dma.sources(op).items():
                if region_of(op, address) == WEIGHTS_REGION:
                    command.reads[address] = _span(constants, [view])
            if "DMA_SRC" in command.reads:
                loads.append(command)
        elif op.name in KERNELS:
            for name, shape in _constant_inputs(op):
                pieces = feature_maps.pieces(op, name, feature_maps.whole(shape))
                if shape[0] > op.size(f"{name}_HEIGHT0") or shape[1] > op.size(f"{name}_WIDTH0"):
                    raise NotModelled("a constant in several tiles is not linked")
                command.reads[f"{name}_BASE0"] = _span(constants, [view for _, view in pieces])
            for address, size in _weights_and_scales(op):
                if region_of(op, address) == WEIGHTS_REGION:
                    command.reads[address] = Span(constants, op[address], size)
                elif load := next((x for x in reversed(loads) if _fills(x.op, op, address)), None):
                    start = load.op["DMA_SRC"] + op[address] - load.op["DMA_DST"]
                    command.reads[address] = Span(constants, start, size)
                    command.load = load if address.startswith("WEIGHT") else command.load


def _span(constants: bytes, views: list[View]) -> Span:
    start, end = min(view.span[0] for view in views), max(view.span[1] for view in views)
    return Span(constants, start, end - start)


def _fills(transfer: Operation, op: Operation, address: str) -> bool:
    start = transfer["DMA_DST"]
    same_region = region_of(transfer, "DMA_DST") == region_of(op, address)
    return same_region and start <= op[address] < start + transfer["DMA_LEN"]


def _weights_and_scales(op: Operation) -> Iterator[tuple[str, int]]:
    """Each address register that is in use, with the bytes that lie there."""
    if op.name == "DEPTHWISE" or (op.name == "CONV" and not weights.are_ifm2(op)):
        for index, length in enumerate(weights.stream_lengths(op)):
            if length:
                yield f"WEIGHT{index}_BASE", length
    if accumulators.reads_scales(op):
        for index in range(accumulators.scale_lists(op)):
            yield f"SCALE{index}_BASE", op.bits(f"SCALE{index}_LENGTH", 0, 20)


def _constant_inputs(op: Operation) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The name and shape of each feature map that it reads from the constants."""
    for name in ("IFM", "IFM2"):
        if op.registers.get(f"{name}_REGION") == WEIGHTS_REGION:
            shape = _input_shape(op, name)
            if shape and all(shape) and not feature_maps.is_chained(op, name):
                yield name, shape


def _input_shape(op: Operation, name: str) -> tuple[int, ...] | None:
    """None if it does not read that feature map."""
    if op.name == "ELEMENTWISE":
        return elementwise.operand_shape(op, name)
    if name == "IFM2":
        if op.name == "CONV" and weights.are_ifm2(op):
            return 1, op.size("OFM_DEPTH"), op.size("IFM_DEPTH")
        starts_there = accumulators.uses_accumulators(op) and accumulators.source(op) == "IFM2"
        return op.output_shape if starts_there else None
    if op.name == "RESIZE":
        raise NotModelled("a constant that is resized is not linked")
    mode = pooling.mode_of(op) if op.name == "POOL" else op.name
    if mode == "NONE":
        return None
    depth = op.size("IFM_DEPTH" if mode in ("CONV", "REDUCE_SUM") else "OFM_DEPTH")
    upscale = 2 if op["IFM_UPSCALE"] else 1
    return *(-(-size // upscale) for size in windows.input_area(op, Kernel.of(op))), depth
