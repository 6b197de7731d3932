"""Writes a wholly delegated program as a .pte, without ExecuTorch.

Tables and their fields follow ExecuTorch's `schema/program.fbs`.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowering.frontend.torch_private import pytree
from tosakit.deploy import DeployError
from tosakit.deploy.flatbuffer import Writer
from tosakit.deploy.layout import ALIGNMENT, aligned, consecutive_offsets, extent, shared_offsets
from tosakit.deploy.plan import Buffer, Method, Plan, Step
from tosakit.deploy.pte.blobs import Blob
from tosakit.deploy.pte.kernels import CAST, FLIP_SIGN, Kernel, into_port, out_of_port
from tosakit.deploy.pte.reading import HEADER, HEADER_MAGIC

_SCALAR_TYPES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}
_NULL, _INT, _BOOL, _DOUBLE, _TENSOR, _INT_LIST = 1, 2, 3, 4, 5, 7
_KERNEL_CALL, _DELEGATE_CALL = 1, 2
# ExecuTorch's convention is that methods share their state through the second memory.
_CALL_MEMORY, _STATE_MEMORY = 1, 2
# Its runtime has no default arguments, so these follow the ones that a `Kernel` lists.
_DEFAULTS = {CAST: (False, None), "quantized_decomposed::dequantize_per_tensor": (None,)}


@dataclass(frozen=True)
class _Instruction(Step):
    kernel: Kernel | None = None


def serialize(plan: Plan, blobs: Mapping[str, Sequence[Blob]]) -> bytes:
    contents = list(dict.fromkeys(bytes(blob.data) for own in blobs.values() for blob in own))
    w, state = Writer(sum(map(len, contents))), consecutive_offsets(plan.lasting)
    stored = [w.table(w.aligned_bytes(data)) for data in contents]
    plans = []
    for name, method in plan.methods.items():
        places = (
            w.table(("Int8", 0), ("Uint32", contents.index(bytes(b.data)))) for b in blobs[name]
        )
        delegates = [
            w.table(w.text(blob.backend), place, w.tables([]))
            for blob, place in zip(blobs[name], places)
        ]
        plans.append(_ExecutionPlan(w, method, state).write(name, delegates))

    # The first values of the state follow the FlatBuffer, as its only segment.
    segment = bytearray(extent(state))
    for buffer, at in state.items():
        assert buffer.initial is not None
        segment[at : at + buffer.initial.nbytes] = buffer.initial.tobytes()
    root = w.table(
        None,
        w.tables(plans),
        w.tables([]),
        w.tables(stored),
        w.tables([w.table(("Uint64", 0), ("Uint64", len(segment)))]),
        # Index 0 means that a tensor has no data, so each list of offsets starts with a spare.
        w.table(None, w.numbers([0], "<u8")),
        w.tables([w.table(None, w.numbers([0, *state.values()], "<u8"))]),
    )
    return _with_segment(w.finish(root, b"ET12"), bytes(segment))


def _with_segment(flatbuffer: bytes, segment: bytes) -> bytes:
    """Puts the header that locates segments after the identifier. Its size keeps the alignment."""
    (root,), size = struct.unpack_from("<I", flatbuffer), len(flatbuffer) + HEADER.size
    header = HEADER.pack(HEADER_MAGIC, HEADER.size, size, aligned(size), len(segment))
    start = struct.pack("<I", root + HEADER.size) + flatbuffer[4:8] + header
    return b"".join([start, flatbuffer[8:], bytes(aligned(size) - size), segment])


def _instructions(method: Method) -> Iterator[_Instruction]:
    for step in method.steps_with_updates():
        if step.delegate is not None:
            yield _Instruction(step.operands, step.results, step.delegate)
            continue
        (source,), (result,) = step.operands, step.results
        kernels = out_of_port(source.form) + into_port(result.form) if step.converts else []
        *first, last = kernels or [Kernel(CAST, (), result.form)]
        for kernel in first:
            operand, source = source, Buffer(source.name, kernel.result)
            yield _Instruction((operand,), (source,), kernel=kernel)
        yield _Instruction((source,), (result,), kernel=last)


class _ExecutionPlan:
    """One method."""

    def __init__(self, writer: Writer, method: Method, state: Mapping[Buffer, int]) -> None:
        self.writer, self.method, self.state = writer, method, state
        self.instructions = list(_instructions(method))
        self.outputs = [buffer for _, buffer in method.outputs]
        self.offsets = shared_offsets(self.instructions, method.inputs, self.outputs)
        self.values: list[int] = []
        self.tensors = {buffer: self._tensor(buffer) for buffer in (*self.offsets, *state)}
        self.operators: dict[tuple[str, str], int] = {}

    def write(self, name: str, delegates: list[int]) -> int:
        w, sides = self.writer, (self.method.inputs, self.outputs)
        code = [self._instruction(instruction) for instruction in self.instructions]
        inputs, outputs = (w.numbers(self.tensors[buffer] for buffer in side) for side in sides)
        trees: Any = ((tuple(self.method.inputs), {}), tuple(self.outputs))
        # The runtime refuses a memory of no bytes, even for tensors that have no elements.
        memories = (self.offsets, self.state) if self.state else (self.offsets,)
        sizes = [0, *(max(extent(offsets), ALIGNMENT) for offsets in memories)]
        return w.table(
            w.text(name),
            w.table(*(w.text(pytree.treespec_dumps(pytree.tree_structure(t))) for t in trees)),
            w.tables(self.values),
            inputs,
            outputs,
            w.tables([w.table(inputs, outputs, w.tables(code))]),
            w.tables([w.table(*map(w.text, operator)) for operator in self.operators]),
            w.tables(delegates),
            w.numbers(sizes, "<i8"),
        )

    def _instruction(self, instruction: _Instruction) -> int:
        w, kernel = self.writer, instruction.kernel
        arguments = [self.tensors[b] for b in (*instruction.operands, *instruction.results)]
        kind, index = _DELEGATE_CALL, instruction.delegate
        if kernel:
            if kernel.name == FLIP_SIGN:
                # Two tensors share the result's memory, which saves a cast and its buffer.
                arguments[1] = self._tensor(instruction.results[0], torch.uint8)
            others = map(self._argument, (*kernel.arguments, *_DEFAULTS.get(kernel.name, ())))
            # The result comes twice: as the `out` argument, and as the value that is returned.
            arguments = [arguments[0], *others, arguments[1], arguments[1]]
            kind = _KERNEL_CALL
            index = self.operators.setdefault((kernel.name, kernel.overload), len(self.operators))
        return w.table(("Uint8", kind), w.table(("Int32", index), w.numbers(arguments)))

    def _argument(self, value: Any) -> int:
        match value:
            case None:
                return self._value(_NULL)
            case bool():
                return self._value(_BOOL, ("Bool", value))
            case float():
                return self._value(_DOUBLE, ("Float64", value))
            case list():
                return self._value(
                    _INT_LIST, self.writer.numbers(map(self._argument, value), "<i8")
                )
        return self._value(_INT, ("Int64", _SCALAR_TYPES.get(value, value)))

    def _tensor(self, buffer: Buffer, dtype: torch.dtype | None = None) -> int:
        w, form, lasts = self.writer, buffer.form, buffer in self.state
        dtype = dtype or (form.host_dtype if form.host_dtype.is_complex else form.torch_dtype)
        if dtype not in _SCALAR_TYPES:
            raise DeployError(f"a .pte cannot hold {buffer.name!r}, which is {dtype}")
        memory, offsets = (_STATE_MEMORY, self.state) if lasts else (_CALL_MEMORY, self.offsets)
        return self._value(
            _TENSOR,
            ("Int8", _SCALAR_TYPES[dtype]),
            None,
            w.numbers(form.shape),
            w.numbers(range(len(form.shape)), "u1"),
            None,
            ("Uint32", list(self.state).index(buffer) + 1 if lasts else 0),
            w.table(("Uint32", memory), ("Uint32", offsets[buffer])),
        )

    def _value(self, kind: int, *fields: Any) -> int:
        self.values.append(self.writer.table(("Uint8", kind), self.writer.table(*fields)))
        return len(self.values) - 1
