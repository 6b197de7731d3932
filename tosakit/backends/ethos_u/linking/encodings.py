"""Has convolutions with equal weights read one encoding of them.

Vela orders a layer's weights by the depth of the blocks in which it is computed, and cuts them
into slices of channels if it buffers them. Both depend on the layer's shape. An operation can
always work in thinner slices and shallower blocks, which need less of the NPU's own RAM. So the
finest encoding is kept, and the other operations are cut to fit it. Nothing is encoded anew.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from tosakit.backends.ethos_u.linking.commands import KERNELS, Command, Listing, Span
from tosakit.backends.ethos_u.simulator import accumulators, feature_maps, output, weights
from tosakit.backends.ethos_u.simulator.commands import Operation
from tosakit.backends.ethos_u.simulator.feature_maps import BRICK_CHANNELS
from tosakit.backends.ethos_u.simulator.weight_order import Layout
from tosakit.backends.ethos_u.simulator.windows import Kernel
from tosakit.backends.ethos_u.stream import WEIGHTS_REGION

# About what the commands for one more slice take.
_BYTES_PER_OPERATION = 48


@dataclass(eq=False)
class _Encoding:
    """The stored weights of some channels, and the operations that read them."""

    layout: Layout
    streams: dict[str, Span]
    """By address register."""
    listing: int
    readers: list[Command] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(span.size for span in self.streams.values())

    @property
    def block_depth(self) -> int:
        return min(self.layout.output_block, self.layout.outputs)

    @cached_property
    def bricks(self) -> list[bytes]:
        """A digest of the weights of each 16 channels, which is the same in any encoding."""
        spans = self.streams
        names = (f"WEIGHT{n}_BASE" for n in range(len(weights.stream_lengths(self.readers[0].op))))
        streams = tuple(spans[name].data if name in spans else b"" for name in names)
        values = weights.decoded(self.layout, streams)
        bricks = np.split(values, range(BRICK_CHANNELS, len(values), BRICK_CHANNELS))
        return [hashlib.sha256(f"{x.shape}".encode() + x.tobytes()).digest() for x in bricks]


def share_encodings(listings: Sequence[Listing]) -> list[int]:
    """Edits the listings. Returns the bytes of weights that each must still store again."""
    kept: dict[bytes, list[_Encoding]] = defaultdict(list)
    stored, pieces = set[bytes](), set[bytes]()
    edits: dict[Command, list[Command]] = {}
    repeated = [0] * len(listings)
    for encoding in sorted(_encodings(listings), key=_fineness):
        loads = {c.load.reads["DMA_SRC"].data for c in encoding.readers if c.load}
        own = {span.data for span in encoding.streams.values()}
        if (loads or own) <= pieces:
            continue  # The pool stores equal bytes once.
        if (parts := _cover(encoding, kept)) and _pays(encoding, parts):
            edits |= _edits(encoding, parts)
            continue
        known = sum(brick in stored for brick in encoding.bricks)
        repeated[encoding.listing] += encoding.size * known // len(encoding.bricks)
        kept[encoding.bricks[0]].append(encoding)
        stored.update(encoding.bricks)
        pieces |= loads | own
    for listing in listings:
        listing.commands = list(_edited(listing.commands, edits))
    return repeated


def _encodings(listings: Sequence[Listing]) -> list[_Encoding]:
    found: dict[object, _Encoding] = {}
    for index, listing in enumerate(listings):
        for command in listing.commands:
            if "WEIGHT0_BASE" in command.reads:
                streams = {k: v for k, v in command.reads.items() if k.startswith("WEIGHT")}
                new = _Encoding(Layout.of(command.op, Kernel.of(command.op)), streams, index)
                found.setdefault((new.layout, *streams.values()), new).readers.append(command)
    return list(found.values())


def _fineness(encoding: _Encoding) -> tuple[int, int, bool, bool]:
    layout, is_buffered = encoding.layout, encoding.readers[0].load is not None
    # A buffered encoding lies beside its scales, and its one DMA can stay if it is the one kept.
    return layout.outputs, encoding.block_depth, not layout.fast, not is_buffered


def _cover(encoding: _Encoding, kept: dict[bytes, list[_Encoding]]) -> list[_Encoding] | None:
    """Kept encodings that hold the same weights, one after another, and that its readers suit."""
    bricks, covers = encoding.bricks, {0: list[_Encoding]()}
    for start, brick in enumerate(bricks):
        for part in kept.get(brick, ()) if start in covers else ():
            end = start + len(part.bricks)
            if part.bricks == bricks[start:end] and _suits(encoding, part):
                covers.setdefault(end, [*covers[start], part])
    return covers.get(len(bricks))


def _suits(encoding: _Encoding, part: _Encoding) -> bool:
    own, other = encoding.layout, part.layout
    if other.fast and not own.depthwise:
        # Any convolution can use a U85's fast decoder, but the standard one might hold it up.
        own = replace(own, fast=True)
    if replace(other, outputs=own.outputs, output_block=own.output_block) != own:
        return False
    if (other.outputs, part.block_depth) == (own.outputs, encoding.block_depth):
        return True
    allows = _allows_new_blocks if other.outputs == own.outputs else _allows_slices
    fits = part.block_depth <= own.output_block
    return fits and all(allows(reader.op) for reader in encoding.readers)


def _allows_new_blocks(op: Operation) -> bool:
    """A U85 can hand sums or inputs from one operation to the next, in blocks that must match."""
    is_tied = accumulators.source(op) != "reset" or accumulators.keeps_results(op)
    return op.name == "CONV" and not is_tied and not feature_maps.is_chained(op, "IFM")


def _allows_slices(op: Operation) -> bool:
    in_order = output.stored_order(op) == (0, 1, 2) and output.reversed_axis(op) is None
    return _allows_new_blocks(op) and in_order and not feature_maps.is_chained(op, "OFM")


def _pays(encoding: _Encoding, parts: Sequence[_Encoding]) -> bool:
    """Whether the parts fit each reader's buffer, and save more than their commands take."""
    size, readers = sum(part.size for part in parts), encoding.readers
    fits = all(size <= reader.load.op["DMA_LEN"] for reader in readers if reader.load)
    return fits and _BYTES_PER_OPERATION * len(parts) * len(readers) < encoding.size


def _edits(encoding: _Encoding, parts: Sequence[_Encoding]) -> dict[Command, list[Command]]:
    """What takes the place of each reader, and of each DMA that loads the weights."""
    edits: dict[Command, list[Command]] = {}
    spans = [span for part in parts for span in part.streams.values()]
    firsts = list(accumulate((part.layout.outputs for part in parts), initial=0))
    for reader in encoding.readers:
        places = [span.start for span in spans]
        if load := reader.load:
            places = list(accumulate((span.size for span in spans), initial=load.op["DMA_DST"]))
            edits[load] = [_transfer(load, span, place) for span, place in zip(spans, places)]
        remaining = iter(places)
        edits[reader] = [_slice(reader, p, first, remaining) for p, first in zip(parts, firsts)]
        for later in edits[reader][1:]:
            later.stated = ()
    return edits


def _transfer(load: Command, span: Span, place: int) -> Command:
    transfer = load.edited(DMA_SRC=span.start, DMA_DST=place, DMA_LEN=span.size)
    transfer.reads["DMA_SRC"] = span
    return transfer


def _slice(reader: Command, part: _Encoding, first: int, places: Iterator[int]) -> Command:
    """The reader for a part's channels alone. Its scales stay its own, and are not buffered."""
    op, layout = reader.op, part.layout
    new = reader.edited(OFM_DEPTH_M1=layout.outputs - 1)
    registers, reads = new.registers, new.reads
    if part.block_depth < layout.outputs:
        registers["OFM_BLK_DEPTH_M1"] = part.block_depth - 1
    if op.npu.is_u85:
        registers["WEIGHT_FORMAT"] = part.readers[0].op["WEIGHT_FORMAT"]
    for index in range(op.npu.weight_streams):
        address, length = f"WEIGHT{index}_BASE", f"WEIGHT{index}_LENGTH"
        if span := part.streams.get(address):
            registers[address], registers[length], reads[address] = next(places), span.size, span
        elif reads.pop(address, None):
            registers[length] = 0
    lists = [address for address in reads if address.startswith("SCALE")]
    for address in lists:
        before, own = (accumulators.scale_bytes(n, len(lists)) for n in (first, layout.outputs))
        reads[address] = Span(reads[address].constants, reads[address].start + before, own)
        registers[address], registers[address.replace("BASE", "LENGTH")] = reads[address][1:]
        registers["SCALE_REGION"] = WEIGHTS_REGION
    if first:
        offset = first * feature_maps.dtype(op, "OFM").itemsize
        if feature_maps.in_bricks(op, "OFM"):
            offset = first // BRICK_CHANNELS * op.signed("OFM_STRIDE_C", 32)
        for tile in _tiles_in_use(op):
            registers[f"OFM_BASE{tile}"] += offset
    return new


def _tiles_in_use(op: Operation) -> list[int]:
    height, width, _ = op.output_shape
    sides = range(1 + (width > op.size("OFM_WIDTH0")))
    return [*sides, *(2 + side for side in sides if height > op.size(f"OFM_HEIGHT{side}"))]


def _edited(commands: Sequence[Command], edits: dict[Command, list[Command]]) -> Iterator[Command]:
    """The commands with their edits, and with what new blocks mean for the operations after."""
    chain_depth, follows_new_blocks = None, False
    for command in commands:
        new = edits.get(command, [command])
        if command.op.name in KERNELS:
            # The operations of a U85's chain hand blocks to each other, so all have one size.
            registers, depth = new[0].registers, command.op["OFM_BLK_DEPTH_M1"]
            registers["OFM_BLK_DEPTH_M1"] = chain_depth or registers["OFM_BLK_DEPTH_M1"]
            has_new_blocks = len(new) > 1 or registers["OFM_BLK_DEPTH_M1"] != depth
            # BLOCKDEP counts the blocks by which an operation may overlap the one before it.
            if has_new_blocks or follows_new_blocks:
                registers["BLOCKDEP"] = 0
            is_chained = feature_maps.is_chained(command.op, "OFM")
            chain_depth = registers["OFM_BLK_DEPTH_M1"] if is_chained and has_new_blocks else None
            follows_new_blocks = has_new_blocks or (follows_new_blocks and is_chained)
        yield from new
