"""Where everything lies in C's memory, and what each port and function is called."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, count
from typing import Self

from tosakit.backends import CommandStream, Driver, Firmware
from tosakit.backends.build import Memory
from tosakit.codegen import Constants
from tosakit.deploy import DeployError
from tosakit.deploy.c.arena import arena_offsets
from tosakit.deploy.c.processor import ProcessorCode, with_processor_code
from tosakit.deploy.c.text import Identifiers, identifier
from tosakit.deploy.layout import ALIGNMENT, aligned, extent
from tosakit.deploy.methods import MAIN, require_wholly_delegated
from tosakit.deploy.plan import Buffer, Method, Step, make_plan
from tosakit.runtime.contents import Contents

FORM = "the C format"


@dataclass(frozen=True)
class Function:
    """One method as a C function."""

    name: str
    starter: str
    """The name of the function that starts it and does not wait."""
    stages: str
    """The name of the function that does its work, one delegate at a time."""
    variant: str
    method: Method
    steps: list[Step]
    inputs: dict[str, Buffer]
    """By the name of the function that gives its address."""
    outputs: dict[str, Buffer]
    offsets: dict[Buffer, int]
    """Where each buffer lies in the arena, apart from state and constants."""
    firmware: Sequence[Firmware]
    """The code of each delegate."""

    @property
    def arena_bytes(self) -> int:
        return max(extent(self.offsets), *(aligned(code.arena_bytes) for code in self.firmware))


@dataclass(frozen=True)
class Bundle:
    name: str
    functions: list[Function]
    lasting: dict[Buffer, str]
    """The array that holds each state and each constant."""
    converters: dict[str, str]
    """The function that quantizes or dequantizes one value of a port, by the port's accessor."""
    driver: Driver | None
    """None if no delegate is for an NPU."""
    constants: Constants
    """Those of the delegates that are C."""

    @classmethod
    def of(
        cls, name: str, methods: Mapping[str, Contents], output_names: Sequence[str] = ()
    ) -> Self:
        require_wholly_delegated(methods.values(), FORM)
        # No variant's names can start as those of the generated code do.
        stems = Identifiers(f"{name}_{identifier(variant)}" for variant in methods)
        constants = Constants(stems.new(f"{name}_cpu"), for_several_shapes=len(methods) > 1)
        prefixes = (stems.new(f"{name}_cpu{number}") for number in count())
        methods = {v: with_processor_code(m, constants, prefixes) for v, m in methods.items()}
        plan, names = make_plan(methods, own_types=False), Identifiers()
        main = plan.methods[MAIN]
        main.outputs[: len(output_names)] = zip(output_names, (b for _, b in main.outputs))
        functions = [
            _function(name, f"stages{number}", variant, method, names)
            for number, (variant, method) in enumerate(plan.methods.items())
        ]
        converters = {
            accessor: names.new(f"{name}_{verb}{accessor.removeprefix(name)}")
            for function in functions
            for verb, ports in (("quantize", function.inputs), ("dequantize", function.outputs))
            for accessor, buffer in ports.items()
            if buffer.form.scale is not None
        }
        lasting = {buffer: f"kept{index}" for index, buffer in enumerate(plan.lasting)}
        return cls(name, functions, lasting, converters, _driver(functions), constants)

    @property
    def macro(self) -> str:
        return self.name.upper()

    @property
    def arena_bytes(self) -> int:
        return max(ALIGNMENT, *(function.arena_bytes for function in self.functions))

    @property
    def fast_arena_bytes(self) -> int:
        return max(code.fast_arena_bytes for f in self.functions for code in f.firmware)

    @property
    def memories(self) -> Mapping[str, Memory]:
        """The memory that holds the "constants", the "arena" and the "fast_arena"."""
        usual: Mapping[str, Memory] = {"constants": "flash", "arena": "SRAM", "fast_arena": "SRAM"}
        return self.driver.memories if self.driver else usual

    @property
    def streams(self) -> list[CommandStream]:
        return [c for f in self.functions for c in f.firmware if isinstance(c, CommandStream)]

    @property
    def processor_code(self) -> list[ProcessorCode]:
        return [c for f in self.functions for c in f.firmware if isinstance(c, ProcessorCode)]

    @cached_property
    def commands(self) -> dict[bytes, str]:
        """The array that holds each distinct stream's commands."""
        distinct = dict.fromkeys(stream.commands for stream in self.streams)
        return {data: f"commands{index}" for index, data in enumerate(distinct)}

    @cached_property
    def weight_offsets(self) -> dict[bytes, int]:
        """Where each stream's weights lie in `weights`. Equal ones are stored once."""
        distinct = dict.fromkeys(stream.weights for stream in self.streams)
        return dict(zip(distinct, accumulate(map(aligned, map(len, distinct)), initial=0)))

    @cached_property
    def weights(self) -> bytes:
        """All of the NPU's weights, as one block that can be flashed apart."""
        return b"".join(data.ljust(aligned(len(data)), b"\0") for data in self.weight_offsets)

    @property
    def weights_file(self) -> str:
        return f"{self.name}_weights.bin"

    def address(self, function: Function, buffer: Buffer) -> str:
        return self.lasting.get(buffer) or f"arena + {function.offsets[buffer]}"


def _function(
    model: str,
    stages: str,
    variant: str,
    method: Method,
    names: Identifiers,
) -> Function:
    suffix = "" if variant == MAIN else f"_{identifier(variant)}"
    firmware = _firmware(method.contents)
    fallible = [index for index, code in enumerate(firmware) if isinstance(code, ProcessorCode)]
    steps, stem = method.steps_with_updates(fallible), model + suffix
    outputs = [(f"output_{n.removeprefix('output_')}", buffer) for n, buffer in method.outputs]
    return Function(
        names.new(f"{model}_run{suffix}"),
        names.new(f"{model}_start{suffix}"),
        stages,
        variant,
        method,
        steps,
        {names.new(f"{stem}_input_{identifier(b.name)}"): b for b in method.inputs},
        {names.new(f"{stem}_{identifier(name)}"): buffer for name, buffer in outputs},
        arena_offsets(method, steps, firmware),
        firmware,
    )


def _firmware(method: Contents) -> list[Firmware]:
    found: list[Firmware] = []
    for index, target in enumerate(method.delegate_targets):
        code = method.build_of(index).for_firmware()
        if not isinstance(code, CommandStream | ProcessorCode):
            raise DeployError(
                f"{FORM} holds commands for an Ethos-U and code for a processor, and delegate "
                f"{index} is for {target}"
            )
        found.append(code)
    return found


def _driver(functions: Sequence[Function]) -> Driver | None:
    drivers = [
        function.method.contents.delegate_targets[index].backend.driver(build)
        for function in functions
        for index, build in enumerate(function.method.contents.builds)
        if isinstance(function.firmware[index], CommandStream)
    ]
    if any(driver is None or driver != drivers[0] for driver in drivers):
        raise DeployError(
            f"{FORM} is set up for one NPU, which its back end must describe in `driver`, and "
            f"{functions[0].method.contents.target} does not have exactly one"
        )
    return drivers[0] if drivers else None
