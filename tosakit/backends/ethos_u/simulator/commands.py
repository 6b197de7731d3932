"""Decodes the driver's payload into steps.

Most commands set a register, which keeps its value until it is set again. The others start an
operation, which takes all of its arguments from the registers.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from tosakit.backends.ethos_u.simulator import opcodes
from tosakit.backends.ethos_u.simulator.errors import NotModelled, SimulationError
from tosakit.backends.ethos_u.simulator.npu import Npu

_Choice = TypeVar("_Choice")

# The driver's own commands, which come before the NPU's.
_CONFIG, _COMMANDS, _NO_OP = 1, 2, 5


class Step(NamedTuple):
    """Commands that set registers, and then one that acts.

    Positions are in bytes from the first command, as in Vela's listing.
    """

    start: int
    settings: Mapping[str, int]
    name: str
    parameter: int
    position: int
    """That of the command that acts."""


@dataclass(frozen=True, eq=False)
class Operation:
    """One operation, with the registers from which it takes its arguments."""

    npu: Npu
    name: str
    mode: int
    """The command's parameter, such as the kind of pooling."""
    registers: Mapping[str, int]
    """A long command's payload is in bits 0 to 31 of its register, and its parameter above."""

    def __getitem__(self, register: str) -> int:
        try:
            return self.registers[register]
        except KeyError:
            raise SimulationError(f"no command has set the register {register}") from None

    def bits(self, register: str, first: int, count: int = 1) -> int:
        return self[register] >> first & (1 << count) - 1

    def signed(self, register: str, count: int) -> int:
        """The register's low bits, as a number in two's complement."""
        return self.bits(register, 0, count) - (self.bits(register, count - 1) << count)

    def size(self, name: str) -> int:
        """Sizes are stored less one, in registers whose names end in `_M1`."""
        return self[f"{name}_M1"] + 1

    @property
    def output_shape(self) -> tuple[int, int, int]:
        return self.size("OFM_HEIGHT"), self.size("OFM_WIDTH"), self.size("OFM_DEPTH")


def choose(options: Mapping[int, _Choice], code: int, what: str) -> _Choice:
    """The meaning of a field's value."""
    if code not in options:
        raise NotModelled(f"{what} {code} is not modelled")
    return options[code]


def decode(payload: bytes) -> tuple[Npu, tuple[Step, ...]]:
    if payload[:4] != b"COP1" or len(payload) % 4:
        raise SimulationError("not an Ethos-U command stream: expected COP1 and whole 32-bit words")
    words = np.frombuffer(payload, "<u4").tolist()
    npu, commands = _split_header(words)
    return npu, tuple(_steps(npu, words[commands]))


def with_commands(payload: bytes, commands: bytes) -> bytes:
    """The payload with other commands for the NPU after its header."""
    _, old = _split_header(np.frombuffer(payload, "<u4").tolist())
    length = len(commands) // 4
    count = _COMMANDS | length >> 16 << 8 | (length & 0xFFFF) << 16
    return payload[: 4 * old.start - 4] + count.to_bytes(4, "little") + commands


def _split_header(words: list[int]) -> tuple[Npu, slice]:
    npu, at = None, 1
    while at + 1 < len(words):
        word = words[at]
        if word & 255 == _CONFIG:
            npu = Npu.from_config(words[at + 1])
            at += 3
        elif word & 255 == _NO_OP:
            at += 1
        elif word & 255 == _COMMANDS and npu:
            length = word >> 16 | (word >> 8 & 255) << 16
            return npu, slice(at + 1, at + 1 + length)
        else:
            break
    raise SimulationError("the command stream's header does not name an NPU and its commands")


def _steps(npu: Npu, words: list[int]) -> Iterator[Step]:
    names = opcodes.U85_REGISTERS if npu.is_u85 else opcodes.U55_REGISTERS
    start, settings = 0, {}
    remaining = enumerate(words)
    for index, word in remaining:
        code, value, last = word & 0xFFFF, word >> 16, index
        if code & opcodes.LONG:
            last, payload = next(remaining, (index, 0))
            value = value << 32 | payload
        if code in names:
            settings[names[code]] = value
        else:
            name = choose(opcodes.OPERATIONS, code, "the command with code")
            yield Step(start, settings, name, value, 4 * index)
            start, settings = 4 * (last + 1), {}
