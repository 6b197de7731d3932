"""A .tflite file with one `ethos-u` operator, for TensorFlow Lite Micro."""

import os
from collections.abc import Iterable, Iterator

import numpy as np

from tosakit.backends import CommandStream
from tosakit.deploy import DeployError, MemoryUse
from tosakit.deploy.files import write_file
from tosakit.deploy.flatbuffer import Writer
from tosakit.deploy.layout import aligned
from tosakit.deploy.methods import MAIN, command_streams, one_delegate, verified
from tosakit.deploy.plan import Buffer, Method, make_plan
from tosakit.deploy.repeats import repeated_bytes, repeats_row
from tosakit.runtime.contents import Contents

_FORM = "a .tflite file"
_SCHEMA_VERSION = 3
_TENSOR_TYPES = {"float32": 0, "int32": 2, "uint8": 3, "int64": 4, "bool": 6, "int16": 7, "int8": 9}
_CUSTOM_OPERATOR = 32
_ETHOS_U_OPTIONS = (1, 4, 1)  # The number 1 as a FlexBuffer, which the operator insists on.
_NOT_IN_ARENA = -1


def write(
    program: Contents, path: str | os.PathLike[str], variant: str | None = None
) -> Iterator[MemoryUse]:
    """Returns the memory that it needs to run, which is counted only if it is read."""
    command_streams(program, _FORM)  # A wrong target is the first thing to report.
    methods = verified({MAIN: one_delegate(program, variant, _FORM)})
    model = _Model(make_plan(methods, own_types=False).methods[MAIN])
    write_file(path, model.to_bytes())
    return _memory_needed(model.stream, methods.values())


def _memory_needed(stream: CommandStream, methods: Iterable[Contents]) -> Iterator[MemoryUse]:
    planned = aligned(stream.arena_bytes) + stream.fast_arena_bytes
    yield MemoryUse("tensor arena", planned, "to which the interpreter adds its own tables")
    yield repeats_row(repeated_bytes(methods))


def _ports(method: Method) -> tuple[list[tuple[str, Buffer]], list[tuple[str, Buffer]]]:
    """The file's inputs and outputs. State comes after the model's own."""
    call, *others = method.steps
    inputs = [(b.name, b) for b in (*method.inputs, *call.operands) if b in call.operands]
    inputs = list(dict.fromkeys(inputs))
    outputs = method.outputs + [
        (f"new_{name}", method.updates[state]) for name, state in inputs if state in method.updates
    ]
    for name, buffer in outputs:
        if buffer not in call.results:
            converted = any(step.converts and buffer in step.results for step in others)
            cause = "needs converting after the NPU" if converted else "does not come from the NPU"
            raise DeployError(f"{_FORM} cannot hold {name!r}, which {cause}: C or a .pte can")
    return inputs, outputs


class _Model:
    def __init__(self, method: Method) -> None:
        self.method = method
        self.stream = command_streams(method.contents, _FORM)[0]
        self.writer = Writer(len(self.stream.commands) + len(self.stream.weights))
        self.buffers = [self.writer.table()]  # Buffer 0 means "no data".
        self.tensors: list[int] = []
        self.offsets: list[int] = []

    def to_bytes(self) -> bytes:
        w, stream, call = self.writer, self.stream, self.method.steps[0]
        inputs, outputs = _ports(self.method)
        # The operator hands the addresses of the last three to the driver, as its regions.
        memories = [
            self._memory("ethos_u_command_stream", len(stream.commands), data=stream.commands),
            self._memory("read_only", len(stream.weights), data=stream.weights),
            self._memory("scratch", stream.arena_bytes, offset=0),
            self._memory("scratch_fast", stream.fast_arena_bytes, aligned(stream.arena_bytes)),
        ]
        names = {buffer: name for name, buffer in reversed([*inputs, *outputs])}
        slots = zip((*call.operands, *call.results), (*stream.inputs, *stream.outputs), strict=True)
        index = {b: self._port(names.get(b, b.name), b, slot.offset) for b, slot in slots}
        operator = w.table(
            ("Uint32", 0),
            w.numbers([*memories, *map(index.__getitem__, call.operands)]),
            w.numbers(map(index.__getitem__, call.results)),
            None,
            None,
            w.numbers(_ETHOS_U_OPTIONS, "u1"),
        )
        subgraph = w.table(
            w.tables(self.tensors),
            *(w.numbers(index[buffer] for _, buffer in side) for side in (inputs, outputs)),
            w.tables([operator]),
            w.text("main"),
        )
        # The memory plan has a version, the number of subgraphs, and the tensors' offsets.
        notes = {
            "OfflineMemoryAllocation": np.array([0, 1, len(self.offsets), *self.offsets], "<i4")
        }
        notes |= {f"initial_{name}": b.initial for name, b in inputs if b.initial is not None}
        metadata = [
            w.table(w.text(name), ("Uint32", self._buffer(array.tobytes())))
            for name, array in notes.items()
        ]
        code = ("Int8", _CUSTOM_OPERATOR), w.text("ethos-u"), None, ("Int32", _CUSTOM_OPERATOR)
        model = w.table(
            ("Uint32", _SCHEMA_VERSION),
            w.tables([w.table(*code)]),
            w.tables([subgraph]),
            w.text(f"tosakit, for {self.method.contents.target}"),
            w.tables(self.buffers),
            None,
            w.tables(metadata),
        )
        return w.finish(model, b"TFL3")

    def _buffer(self, data: bytes) -> int:
        self.buffers.append(self.writer.table(self.writer.aligned_bytes(data)))
        return len(self.buffers) - 1

    def _memory(self, name: str, size: int, offset: int = _NOT_IN_ARENA, data: bytes = b"") -> int:
        return self._tensor(name, (size,), "uint8", offset, self._buffer(data) if data else 0)

    def _port(self, name: str, buffer: Buffer, offset: int) -> int:
        w, form, grid = self.writer, buffer.form, None
        if form.scale is not None and form.zero_point is not None:
            scales, zero_points = (
                w.numbers([form.scale], "<f4"),
                w.numbers([form.zero_point], "<i8"),
            )
            grid = w.table(None, None, scales, zero_points)
        return self._tensor(name, form.shape, form.dtype.name, offset, grid=grid)

    def _tensor(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        offset: int,
        buffer: int = 0,
        grid: int | None = None,
    ) -> int:
        w, kind = self.writer, ("Int8", _TENSOR_TYPES[dtype])
        self.tensors.append(w.table(w.numbers(shape), kind, ("Uint32", buffer), w.text(name), grid))
        self.offsets.append(offset)
        return len(self.tensors) - 1
