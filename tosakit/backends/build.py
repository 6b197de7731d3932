"""What a device's own compiler makes of a delegate, and what deployment may ask of that."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

from tosa_ref import Array
from tosakit.backends.memory_plan import MemoryPlan

Runner: TypeAlias = Callable[[Mapping[str, Array]], Mapping[str, Array]]
Memory: TypeAlias = Literal["SRAM", "flash", "DRAM"]


@dataclass(frozen=True)
class Slot:
    """Where one input or output lies, as an offset into one of the device's memory regions."""

    region: int
    offset: int
    shape: tuple[int, ...]
    item_size: int

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.item_size


@dataclass(frozen=True, kw_only=True)
class Firmware(ABC):
    """One delegate as firmware runs it. A program's memory is laid out from these fields alone.

    A subclass adds the code itself.
    """

    arena_bytes: int
    """The working memory, ports included. Delegates use the same arena in turn."""
    fast_arena_bytes: int
    """The size of a second arena in faster memory, or 0."""
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    @property
    @abstractmethod
    def constant_bytes(self) -> int:
        """The read-only memory that it takes."""


@dataclass(frozen=True)
class CommandStream(Firmware):
    """Commands that firmware hands to an NPU's driver."""

    commands: bytes = field(repr=False)
    """The driver's payload: a header that names the NPU, and then the commands."""
    weights: bytes = field(repr=False)
    repeated_bytes: int = field(default=0, kw_only=True)
    """The part of its weights that the program also holds in another encoding."""

    @property
    def constant_bytes(self) -> int:
        return len(self.commands) + len(self.weights)


@dataclass(frozen=True)
class Driver:
    """What Arm's Ethos-U driver and the linker must be told, to run a command stream."""

    family: str
    """Such as "u55"."""
    macs: int
    memory_mode: str
    settings: Mapping[str, int]
    """The driver's macros that choose a bus port for each region, such as NPU_REGIONCFG_0."""
    memories: Mapping[str, Memory]
    """The memory that holds the "constants", the "arena" and the "fast_arena"."""


class Build:
    """What a device's own compiler made of one delegate. A subclass overrides what it offers."""

    def pack(self, stem: str) -> tuple[dict[str, Any], dict[str, bytes]]:
        """What to add to the delegate's entry in a manifest, and files named `stem.*` to save."""
        return {}, {}

    @classmethod
    def linked(cls, builds: Sequence[Self]) -> Sequence[Self]:
        """All of one file's builds of this class, changed so that they share their constants."""
        return builds

    def checked(self) -> Self:
        """The build to deploy. Raises `BuildError` if it must not reach a device."""
        return self

    def inputs_read(self) -> Sequence[str] | None:
        """The names of the inputs that it takes, in order, if its compiler may drop some."""
        return None

    def for_executorch(self) -> tuple[str, bytes | memoryview] | None:
        """The name of ExecuTorch's back end for this build, and the bytes that it takes."""
        return None

    def for_firmware(self) -> Firmware | None:
        """Its code and memory, for the formats that need no ExecuTorch."""
        return None

    def memory_plan(self) -> MemoryPlan | None:
        """What lies in its memory at each step, for `tosakit inspect` and the report."""
        return None

    def runner(self) -> Runner | None:
        """A function that runs the build on this computer, with arrays by port name."""
        return None


def as_build(made: object) -> Build:
    """A back end may return an object of any class. What that lacks is taken from `Build`."""
    if isinstance(made, Build):
        return made
    build = Build()
    members = {name for name in vars(Build) if not name.startswith("_")} & set(dir(made))
    vars(build).update({name: getattr(made, name) for name in members})
    return build
