"""The types, layouts and alignments that the hardware allows an operation.

Arm states these rules in Vela's source: in SUPPORTED_OPS.md, the constraints.cpp files and the
assertions of the register_cs_generator.cpp files, and for its older Python core in
register_command_stream_generator.py and register_command_stream_util.py. Vela does not apply them
all to a TOSA file.
"""

from collections.abc import Iterator, Mapping, Sequence

from tosakit.backends.ethos_u.simulator import (
    accumulators,
    blocks,
    elementwise,
    feature_maps,
    opcodes,
    output,
    pooling,
)
from tosakit.backends.ethos_u.simulator.commands import Operation
from tosakit.backends.ethos_u.simulator.errors import IllegalCommand
from tosakit.backends.ethos_u.simulator.memory import Access
from tosakit.backends.ethos_u.simulator.windows import Kernel

_ALIGNMENT = 16
_MAX_STRIDE = 3
_MAX_DIVIDED_WINDOW = 8
_U55_LARGEST_KERNELS = {"CONV": 64, "MAX": 256}
_U85_ELEMENTWISE_ORDERS = ((0, 1, 2), (0, 2, 1), (2, 0, 1))
_WITHOUT_ADDRESSES = {
    name: 0
    for name in (*opcodes.U55_REGISTERS.values(), *opcodes.U85_REGISTERS.values())
    if "_BASE" in name or name.startswith("DMA_")
}


class Checker:
    """Checks the operations of one stream."""

    def __init__(self) -> None:
        # Vela unrolls some operators into thousands of operations that differ only in addresses.
        self._allowed: set[tuple[object, ...]] = set()

    def check(
        self, op: Operation, accesses: Sequence[Access], inputs: Mapping[str, tuple[int, ...]]
    ) -> None:
        """`inputs` has the shapes of the feature maps that it read from memory."""
        if op.name == "DMA_START":
            _refuse(op, _misaligned_dma(op))
            return
        _refuse(op, _misaligned(op, accesses))
        form = (op.name, op.mode, *{**op.registers, **_WITHOUT_ADDRESSES}.values())
        if form not in self._allowed:
            _refuse(op, _forbidden(op, inputs))
            self._allowed.add(form)


def _refuse(op: Operation, forbidden: Iterator[str]) -> None:
    if what := next(forbidden, None):
        raise IllegalCommand(f"a {op.npu} does not allow {what}")


def _misaligned_dma(op: Operation) -> Iterator[str]:
    """A U55 copies in units of 16 bytes. A U65 does so only to and from its own RAM."""
    from_inside, to_inside = op.bits("DMA_SRC_REGION", 8), op.bits("DMA_DST_REGION", 8)
    is_u55 = op.npu.family == "U55"
    for register, inside in (("SRC", from_inside), ("DST", to_inside), ("LEN", to_inside)):
        value = op[f"DMA_{register}"]
        if value % _ALIGNMENT and (is_u55 or (inside and not op.npu.is_u85)):
            yield f"a DMA_{register} of {value}, which is not a multiple of {_ALIGNMENT}"


def _misaligned(op: Operation, accesses: Sequence[Access]) -> Iterator[str]:
    for _, view, use, _ in accesses:
        if use == "weights" and (view.offset % _ALIGNMENT or view.shape[0] % _ALIGNMENT):
            yield f"weights whose address or length is not a multiple of {_ALIGNMENT}"
        if use in ("IFM", "IFM2", "OFM"):
            unit = _ALIGNMENT if feature_maps.in_bricks(op, use) else view.dtype.itemsize
            strides = (stride for size, stride in zip(view.shape, view.strides[:-1]) if size > 1)
            if unit > 1 and (view.offset % unit or any(stride % unit for stride in strides)):
                yield f"an {use} whose address or strides are not multiples of {unit}"


def _forbidden(op: Operation, inputs: Mapping[str, tuple[int, ...]]) -> Iterator[str]:
    if op.name == "ELEMENTWISE":
        yield from _forbidden_elementwise(op)
    elif op.name == "POOL":
        yield from _forbidden_pooling(op)
    elif _bits(op, "IFM") > 16:
        yield f"{op.name} of {_bits(op, 'IFM')}-bit values"
    if accumulators.uses_accumulators(op) and max(Kernel.of(op).stride) > _MAX_STRIDE:
        yield f"a stride above {_MAX_STRIDE}"
    if op.npu.is_u85:
        yield from _forbidden_u85_output(op)
    else:
        yield from _forbidden_u55_kernel(op)
        for name in inputs:
            if _bits(op, name) > 16 and feature_maps.zero_point(op, name):
                yield f"a zero point for a 32-bit {name}"
    yield from blocks.forbidden(op, inputs)


def _forbidden_elementwise(op: Operation) -> Iterator[str]:
    mode, bits = elementwise.mode_of(op), _bits(op, "IFM")
    if elementwise.is_binary(op) and bits != _bits(op, "IFM2"):
        yield f"{mode} of a {bits}-bit and a {_bits(op, 'IFM2')}-bit operand"
    if bits > 32 or (not op.npu.is_u85 and mode in ("CLZ", "SHL", "SHR") and bits != 32):
        yield f"{mode} of {bits}-bit values"
    if not op.npu.is_u85 and mode in ("CLZ", "SHL") and _bits(op, "OFM") != 32:
        yield f"{mode} with {_bits(op, 'OFM')}-bit results"


def _forbidden_pooling(op: Operation) -> Iterator[str]:
    mode, bits, npu = pooling.mode_of(op), _bits(op, "IFM"), op.npu
    takes_32_bits = mode == "REDUCE_SUM" or (npu.is_u85 and mode in ("MIN", "MAX"))
    if bits > (32 if takes_32_bits else 16):
        yield f"{mode} pooling of {bits}-bit values"
    if pooling.divides(op) and max(Kernel.of(op).taps) > _MAX_DIVIDED_WINDOW:
        yield f"an average that divides by a window of more than {_MAX_DIVIDED_WINDOW} a side"
    if mode != "REDUCE_SUM":
        return
    if accumulators.width(op) > 32 and (npu.is_u85 or bits == 32):
        yield f"REDUCE_SUM of {bits}-bit values with {accumulators.width(op)}-bit accumulators"
    if not npu.is_u85 and feature_maps.in_bricks(op, "IFM") and (bits == 32 or npu.macs == 512):
        yield f"REDUCE_SUM of {bits}-bit values in bricks of 16 channels"


def _forbidden_u55_kernel(op: Operation) -> Iterator[str]:
    kind = pooling.mode_of(op) if op.name == "POOL" else op.name
    if kind in _U55_LARGEST_KERNELS:
        (height, width), side = Kernel.of(op).taps, _U55_LARGEST_KERNELS[kind]
        if height > side or height * width > side * side:
            yield f"a kernel of {height}x{width}, which is taller or larger than {side}x{side}"


def _forbidden_u85_output(op: Operation) -> Iterator[str]:
    order = output.stored_order(op)
    transposed, flipped = order != (0, 1, 2), output.reversed_axis(op) is not None
    chained = not accumulators.keeps_results(op) and feature_maps.is_chained(op, "OFM")
    if transposed + flipped + chained > 1:
        yield "more than one of transposing, reversing and chaining an output"
    if (op.name == "RESIZE" and transposed) or (
        op.name == "ELEMENTWISE" and order not in _U85_ELEMENTWISE_ORDERS
    ):
        yield f"{op.name} with an output in the order {order}"


def _bits(op: Operation, name: str) -> int:
    return 8 * feature_maps.dtype(op, name).itemsize
