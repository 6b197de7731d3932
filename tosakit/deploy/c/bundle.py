"""Where each buffer lies in C's memory, and what each port and function is called."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tosakit.backends import CommandStream, Firmware
from tosakit.deploy.c.text import Identifiers, identifier
from tosakit.deploy.layout import aligned, extent, shared_offsets
from tosakit.deploy.methods import MAIN, command_streams
from tosakit.deploy.plan import Buffer, Method, Plan, Step

FORM = "the C format"


@dataclass(frozen=True)
class Function:
    """One method as a C function."""

    name: str
    variant: str
    method: Method
    steps: list[Step]
    inputs: dict[str, Buffer]
    """By the name of the function that gives its address."""
    outputs: dict[str, Buffer]
    offsets: dict[Buffer, int]
    """Where each buffer lies in the arena, apart from state and constants."""
    firmware: Sequence[CommandStream]
    """The code of each delegate."""

    @property
    def arena_bytes(self) -> int:
        return max(_working_bytes(self.firmware), extent(self.offsets))


@dataclass(frozen=True)
class Bundle:
    name: str
    functions: list[Function]
    lasting: dict[Buffer, str]
    """The array that holds each state and each constant."""

    @classmethod
    def of(cls, name: str, plan: Plan) -> Self:
        names = Identifiers()
        functions = [_function(name, *entry, names) for entry in plan.methods.items()]
        return cls(name, functions, {b: f"kept_{i}" for i, b in enumerate(plan.lasting)})

    @property
    def macro(self) -> str:
        return self.name.upper()

    @property
    def fast_arena_bytes(self) -> int:
        return max(code.fast_arena_bytes for f in self.functions for code in f.firmware)

    def address(self, function: Function, buffer: Buffer) -> str:
        return self.lasting.get(buffer) or f"{self.name}_arena + {function.offsets[buffer]}"


def _function(model: str, variant: str, method: Method, names: Identifiers) -> Function:
    suffix = "" if variant == MAIN else f"_{identifier(variant)}"
    steps, stem = method.steps_with_updates(), model + suffix
    outputs = [(f"output_{n.removeprefix('output_')}", buffer) for n, buffer in method.outputs]
    firmware = command_streams(method.contents, FORM)
    return Function(
        names.new(f"{model}_run{suffix}"),
        variant,
        method,
        steps,
        {names.new(f"{stem}_input_{identifier(b.name)}"): b for b in method.inputs},
        {names.new(f"{stem}_{identifier(name)}"): buffer for name, buffer in outputs},
        _offsets(method, steps, firmware),
        firmware,
    )


def _working_bytes(firmware: Sequence[Firmware]) -> int:
    return aligned(max(code.arena_bytes for code in firmware))


def _offsets(method: Method, steps: list[Step], firmware: Sequence[Firmware]) -> dict[Buffer, int]:
    """A port stays where its delegate has it if no other delegate's run would destroy it.

    All other buffers lie beyond the part of the arena that the delegates work in.
    """
    calls, outputs = [s for s in steps if s.delegate is not None], [b for _, b in method.outputs]
    read_later = {*outputs, *(buffer for step in steps[1:] for buffer in step.operands)}
    in_place = {
        buffer: slot.offset
        for buffer, slot in zip(calls[0].operands, firmware[0].inputs)
        if buffer in method.inputs and buffer not in read_later
    }
    last = zip(calls[-1].results, firmware[-1].outputs)
    in_place |= {buffer: slot.offset for buffer, slot in last if buffer.initial is None}
    others = [
        Step(step.operands, tuple(b for b in step.results if b not in in_place)) for step in steps
    ]
    beyond = shared_offsets(others, [b for b in method.inputs if b not in in_place], outputs)
    return in_place | {buffer: _working_bytes(firmware) + at for buffer, at in beyond.items()}
