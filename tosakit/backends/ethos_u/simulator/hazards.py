"""Finds operations that a device would run at the same time, although one needs the other's memory.

The DMA unit and the compute unit each have a queue, and only a wait orders one after the other. An
operation also starts before the one before it has finished, by as many jobs as BLOCKDEP says. The
model is that of CalcCommandWaits and CalcBlockDep in Vela's source. Vela compares ranges of
addresses, whereas this compares the very bytes, so a wait that Vela adds needlessly may be missing.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product
from typing import NamedTuple

from tosakit.backends.ethos_u.simulator import accumulators, blocks, feature_maps, output, windows
from tosakit.backends.ethos_u.simulator.commands import Operation, Step
from tosakit.backends.ethos_u.simulator.errors import MemoryFault
from tosakit.backends.ethos_u.simulator.feature_maps import Box
from tosakit.backends.ethos_u.simulator.memory import Access, Region, View
from tosakit.backends.ethos_u.simulator.npu import Npu

# When one more than this many have been started, the first has finished.
_KERNELS_AT_ONCE = 2
_TRANSFERS_AT_ONCE = {"U55": 1, "U65": 2, "U85": 4}


class _Kernel(NamedTuple):
    """An operation of the compute unit. On a U85, a chain counts as its last operation."""

    op: Operation
    accesses: Sequence[Access]


class Pipeline:
    """What may still be running."""

    def __init__(self, npu: Npu) -> None:
        self._most_transfers = _TRANSFERS_AT_ONCE[npu.family]
        self._transfers: list[Sequence[Access]] = []
        self._kernels: list[_Kernel] = []
        self._chain: list[Access] = []

    def wait(self, step: Step) -> None:
        """A wait's parameter is how many of the latest operations may go on running."""
        if step.name == "DMA_WAIT":
            _keep_last(self._transfers, step.parameter & 15)
        else:
            _keep_last(self._kernels, step.parameter & 3)

    def check(
        self, op: Operation, accesses: Sequence[Access], inputs: Mapping[str, tuple[int, ...]]
    ) -> None:
        """Starts the operation. `inputs` has the shapes of the feature maps that it read."""
        is_transfer = op.name == "DMA_START"
        if is_transfer:
            _keep_last(self._transfers, self._most_transfers - 1)
            for kernel in self._kernels:
                _require_apart(accesses, kernel.accesses, "an operation", "KERNEL_WAIT")
        for transfer in self._transfers:
            _require_apart(accesses, transfer, "a DMA", "DMA_WAIT")
        if is_transfer:
            self._transfers.append(accesses)
            return
        if self._kernels and op["BLOCKDEP"]:
            _require_blocks_apart(op, accesses, inputs, self._kernels[-1])
        self._chain += accesses
        if accumulators.keeps_results(op) or not feature_maps.is_chained(op, "OFM"):
            self._kernels.append(_Kernel(op, self._chain))
            self._chain = []
            _keep_last(self._kernels, _KERNELS_AT_ONCE)


def _keep_last(queue: list[_Kernel] | list[Sequence[Access]], count: int) -> None:
    del queue[: max(len(queue) - count, 0)]


def _require_apart(now: Sequence[Access], earlier: Sequence[Access], who: str, wait: str) -> None:
    for one, other in product(now, earlier):
        if (one.writes or other.writes) and _overlap(one, other):
            address = max(one.view.span[0], other.view.span[0])
            raise MemoryFault(
                f"{'writes' if one.writes else 'reads'} {one.region.name} near address {address}, "
                f"which {who} may still be {'writing' if other.writes else 'reading'}: "
                f"a {wait} is missing"
            )


def _overlap(one: Access, other: Access) -> bool:
    return one.region is other.region and one.region.overlap(one.view, other.view)


def _require_blocks_apart(
    op: Operation,
    accesses: Sequence[Access],
    inputs: Mapping[str, tuple[int, ...]],
    before: _Kernel,
) -> None:
    """With a BLOCKDEP of n, job i may run before the last n - i blocks before it are written."""
    ahead = op["BLOCKDEP"] & (7 if op.npu.is_u85 else 3)
    uses, earlier_uses = ({access.use for access in own} for own in (accesses, before.accesses))
    if ahead and "buffers" in uses and "table" in earlier_uses:
        raise MemoryFault(f"overwrites a table that is still in use: BLOCKDEP is {ahead}, not 0")
    results = [access for access in before.accesses if access.use == "OFM"]
    for name, shape in inputs.items():
        reads = (access for access in accesses if access.use == name)
        if not any(_spans_meet(read, result) for read, result in product(reads, results)):
            continue
        late = [_views(before.op, "OFM", box) for box in _last_blocks(before.op, ahead)]
        for job, box in enumerate(islice(_jobs(op, name, shape), ahead)):
            if _any_overlap(results[0].region, _views(op, name, box), late[: ahead - job]):
                raise MemoryFault(
                    f"reads its {name} before the operation before it has written it: "
                    f"a BLOCKDEP of {ahead} is too high"
                )


def _spans_meet(one: Access, other: Access) -> bool:
    (start, end), (other_start, other_end) = one.view.span, other.view.span
    return one.region is other.region and start < other_end and other_start < end


def _any_overlap(region: Region, views: list[View], others: list[list[View]]) -> bool:
    return any(region.overlap(a, b) for block in others for a, b in product(views, block))


def _views(op: Operation, name: str, box: Box) -> list[View]:
    return [view for _, view in feature_maps.pieces(op, name, box)]


def _blocks(op: Operation, last_first: bool = False) -> Iterator[Box]:
    """The output's blocks, which go across the channels first, then the columns, then the rows."""
    (height, width, depth), (rows, columns, channels) = op.output_shape, blocks.shape(op)
    step = -1 if last_first else 1
    for y in range(0, height, rows)[::step]:
        for x in range(0, width, columns)[::step]:
            for z in range(0, depth, channels)[::step]:
                yield _span(y, rows, height), _span(x, columns, width), _span(z, channels, depth)


def _span(start: int, length: int, end: int) -> slice:
    return slice(start, min(start + length, end))


def _last_blocks(op: Operation, count: int) -> Iterator[Box]:
    """Where in the stored output they lie, which a U85 may have reversed or transposed."""
    axis, order = output.reversed_axis(op), output.stored_order(op)
    for block in islice(_blocks(op, last_first=True), count):
        spans = list(block)
        if axis is not None:
            size = op.output_shape[axis]
            spans[axis] = slice(size - block[axis].stop, size - block[axis].start)
        yield spans[order[0]], spans[order[1]], spans[order[2]]


def _jobs(op: Operation, name: str, shape: tuple[int, ...]) -> Iterator[Box]:
    """What each job reads of an input. A block that sums over channels takes several jobs."""
    height, width, depth = shape
    summed = blocks.input_depth(op)
    for rows, columns, channels in _blocks(op):
        if op.name == "RESIZE":
            # Only the corner is certain without tracing each sample, and all blocks come after it.
            yield slice(0, 1), slice(0, 1), channels
            continue
        if name == "IFM" and accumulators.uses_accumulators(op):
            rows, columns = _window(op, 0, rows, height), _window(op, 1, columns, width)
        elif op.name == "CONV" and op.mode & 1:
            rows, columns = slice(0, 1), channels
        else:
            # The input has a value for each result, unless it is broadcast.
            pairs = zip(shape, (rows, columns, channels))
            rows, columns, channels = (slice(0, 1) if size == 1 else own for size, own in pairs)
            summed = None
        for start in range(0, depth, summed or depth):
            yield rows, columns, _span(start, summed, depth) if summed else channels


def _window(op: Operation, axis: int, outputs: slice, size: int) -> slice:
    """The input's rows or columns that these of the output need."""
    stride, padding = windows.Kernel.of(op).stride[axis], windows.padding(op)[axis]
    kernel = op.size("KERNEL_WIDTH" if axis else "KERNEL_HEIGHT")
    upscale = 2 if op["IFM_UPSCALE"] else 1
    start, stop = outputs.start * stride - padding, (outputs.stop - 1) * stride + kernel - padding
    return slice(max(start, 0) // upscale, min(-(-stop // upscale), size))
