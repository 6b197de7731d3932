"""A stream as a list of commands that can be edited, and written as a stream again."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from tosakit.backends.ethos_u.simulator import opcodes
from tosakit.backends.ethos_u.simulator.commands import Operation, decode, with_commands
from tosakit.backends.ethos_u.simulator.errors import NotModelled

KERNELS = ("CONV", "DEPTHWISE", "POOL", "ELEMENTWISE", "RESIZE")
_CODES = {name: code for code, name in opcodes.OPERATIONS.items()}


class Span(NamedTuple):
    """Some of a stream's constants."""

    constants: bytes
    start: int
    size: int

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def data(self) -> bytes:
        return self.constants[self.start : self.end]


@dataclass(eq=False)
class Command:
    """One command that acts, with the registers that it takes its arguments from."""

    op: Operation
    registers: dict[str, int]
    """The dict behind `op.registers`."""
    stated: Sequence[str] = ()
    """What Vela set just before it. A U85's chains need some values to be set again."""
    reads: dict[str, Span] = field(default_factory=dict)
    """The constants at each address register, directly or through `load`."""
    load: "Command | None" = None
    """The DMA that has copied its weights to a buffer."""

    def edited(self, **changes: int) -> "Command":
        registers = self.registers | changes
        op = Operation(self.op.npu, self.op.name, self.op.mode, registers)
        return Command(op, registers, self.stated, dict(self.reads), self.load)


@dataclass
class Listing:
    payload: bytes
    """The stream that it was read from."""
    commands: list[Command]

    @classmethod
    def of(cls, payload: bytes) -> Self:
        (npu, steps), commands = decode(payload), []
        for_dma, for_kernels = dict[str, int](), dict[str, int]()
        stated_for_dma, stated_for_kernels = list[str](), list[str]()
        for step in steps:
            for name, value in step.settings.items():
                is_dma = name.startswith("DMA_")
                (for_dma if is_dma else for_kernels)[name] = value
                (stated_for_dma if is_dma else stated_for_kernels).append(name)
            registers, stated = dict[str, int](), list[str]()
            if step.name == "BRANCH":
                raise NotModelled("branches are not linked")
            if step.name == "DMA_START":
                registers, stated, stated_for_dma = dict(for_dma), stated_for_dma, []
            elif step.name in KERNELS:
                registers, stated, stated_for_kernels = dict(for_kernels), stated_for_kernels, []
            op = Operation(npu, step.name, step.parameter, registers)
            commands.append(Command(op, registers, stated))
        return cls(payload, commands)

    def to_bytes(self) -> bytes:
        return with_commands(self.payload, b"".join(self._encoded()))

    def _encoded(self) -> Iterator[bytes]:
        is_u85 = self.commands[0].op.npu.is_u85
        names = opcodes.U85_REGISTERS if is_u85 else opcodes.U55_REGISTERS
        codes, held = {name: code for code, name in names.items()}, dict[str, int]()
        for command in self.commands:
            wanted = command.registers
            changed = sorted(name for name, _ in wanted.items() - held.items())
            for name in dict.fromkeys((*command.stated, *changed)):
                yield _word(codes[name], wanted[name])
            held |= wanted
            yield _word(_CODES[command.op.name], command.op.mode)


def _word(code: int, value: int) -> bytes:
    if code & opcodes.LONG:
        return struct.pack("<HHI", code, value >> 32, value & 0xFFFFFFFF)
    return struct.pack("<HH", code, value)
