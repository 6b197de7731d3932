"""The Ethos-U back end. Its methods import the compiler only when they are called."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tosa_ref import Array, Graph, Node, Target, TargetError
from tosakit.backends.backend import Backend, BuildError, Estimates
from tosakit.backends.budget import Budget
from tosakit.backends.build import Build, Driver
from tosakit.backends.ethos_u import board, limits
from tosakit.backends.ethos_u.build import NpuBuild
from tosakit.backends.ethos_u.vela import NpuWarning, VelaError, require_numba
from tosakit.warning import warn

if TYPE_CHECKING:
    import torch

    from quantizer import Policy
    from tosakit.runtime.delegate import Delegate


class _Family(NamedTuple):
    macs: tuple[int, ...]
    default_system: str


_FAMILIES = {
    "u55": _Family((32, 64, 128, 256), "Ethos_U55_High_End_Embedded"),
    "u65": _Family((256, 512), "Ethos_U65_High_End"),
    "u85": _Family((128, 256, 512, 1024, 2048), "Ethos_U85_SYS_DRAM_Mid"),
}
NAMES = [f"ethos-{name}-{macs}" for name, family in _FAMILIES.items() for macs in family.macs]


@dataclass(frozen=True)
class EthosU(Budget, Backend):
    tosa: ClassVar[str] = "TOSA-1.0+INT+int16+int4+doubleround"
    compiler = "Vela"
    keeps_unread_inputs: ClassVar[bool] = False
    usual_processor: ClassVar[str] = "cortex-m55"
    error: ClassVar[type[BuildError]] = VelaError
    default_accelerator: ClassVar[str] = ""
    """The NPU that a subclass's own `name` stands for, such as "ethos-u55-128"."""

    accelerator: str
    system_config: str
    memory_mode: str
    config_text: str | None = field(default=None, repr=False)
    """A board's own .ini file. Its text is kept, so that a saved program needs no path."""
    smallest: bool = False

    @classmethod
    def configured(
        cls,
        name: str,
        system_config: str | None = None,
        memory_mode: str | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        config_text: str | None = None,
        smallest: bool = False,
        accelerator: str | None = None,
        **options: Any,
    ) -> EthosU:
        """`name` is the NPU's, unless it is a subclass's own. `accelerator` then names the NPU."""
        name = (
            (accelerator or (name == cls.name and cls.default_accelerator) or name).strip().lower()
        )
        if name not in NAMES:
            raise TargetError(f"unknown target {name!r}: the NPUs are {', '.join(NAMES)}")
        if config is not None and config != board.ARM_CONFIG:
            config_text = board.read_config(config)
        usual_system = _FAMILIES[name.split("-")[1]].default_system
        return cls(
            name,
            system_config or board.default_name(config_text, board.SYSTEM, usual_system),
            memory_mode or board.default_name(config_text, board.MEMORY_MODE, "Shared_Sram"),
            config_text,
            bool(smallest),
            **options,
        )

    @classmethod
    def named(cls, name: str, **options: Any) -> EthosU | None:
        is_own = name == cls.name != "" or name.lower().startswith("ethos")
        return cls.configured(name, **options) if is_own else None

    def options(self) -> dict[str, Any]:
        implied = {own.name: own.default for own in fields(self)} | {"accelerator": str(self)}
        return {key: value for key, value in asdict(self).items() if value != implied[key]}

    def __str__(self) -> str:
        # A subclass that takes over one NPU's name may still be configured as another.
        return self.name if self.name and self.name not in NAMES else self.accelerator

    @property
    def family(self) -> str:
        return self.accelerator.split("-")[1]

    @property
    def macs(self) -> int:
        """Multiply-accumulates in each cycle, with which the NPU's name ends."""
        return int(self.accelerator.rpartition("-")[2])

    @property
    def is_u85(self) -> bool:
        """The U55 and the U65 have the same operators, and the U85 has many more."""
        return self.family == "u85"

    def objection(self, node: Node) -> str | None:
        lacking = limits.lacked_by_all(node) or (not self.is_u85 and limits.lacked_by_u55(node))
        return f"Ethos-{self.family.upper()} has no {lacking}" if lacking else None

    def substitute(self, node: Node) -> Node | None:
        from tosakit.backends.ethos_u.forms import integer_substitute

        return integer_substitute(node) if self.objection(node) else None

    def tune(self, graph: Graph, target: Target) -> Graph:
        from tosakit.backends.ethos_u.tuning import tune
        from tosakit.backends.ethos_u.workarounds import avoid_faults

        # A subclass's rules come first, so that what they build avoids Vela's faults too.
        graph = super().tune(graph, target)
        return avoid_faults(tune(graph, target, self.is_u85), self.accelerator)

    def fits(self, graph: Graph) -> bool:
        from lowering import optimize

        return self.is_u85 or limits.fits_one_u55_stream(optimize(graph))

    def policy(self, target: Target) -> Policy:
        from tosakit.backends.ethos_u.policy import quantization_policy

        return quantization_policy(self, target)

    @cached_property
    def board(self) -> board.Board:
        return board.Board.described(
            self.family, self.config_text, self.system_config, self.memory_mode
        )

    def require_tools(self) -> None:
        _ = self.board
        require_numba()

    def review(self, model: torch.nn.Module) -> None:
        from tosakit.backends.training_mode import training_mode_advice

        if advice := training_mode_advice(model):
            warn(f"{advice} for {self}", NpuWarning)

    def build(self, delegate: Delegate) -> Build | None:
        from tosakit.backends.ethos_u.repairing import checked_build

        return checked_build(self, delegate)

    def build_and_check(
        self, delegate: Delegate, samples: Sequence[Mapping[str, Array]], state: Mapping[str, str]
    ) -> tuple[Delegate, Build | None]:
        from tosakit.backends.ethos_u.repairing import SampledDelegate

        build = self.build(SampledDelegate(**vars(delegate), samples=samples, state=state))
        if isinstance(build, NpuBuild):
            delegate = replace(delegate, tosa=build.uncut_tosa or build.tosa)
        return delegate, build

    def unpack(self, entry: Mapping[str, Any], files: Mapping[str, bytes]) -> Build | None:
        return NpuBuild.unpack(entry, files) if "vela" in entry else None

    def estimates(self, build: Any) -> Estimates | None:
        return build.estimates() if isinstance(build, NpuBuild) else None

    def driver(self, build: Any) -> Driver:
        # A build keeps its board, so that a saved program deploys where Vela is not installed.
        saved = build.vela_config if isinstance(build, NpuBuild) else ""
        own = board.Board.from_ini(self.family, saved) if saved else self.board
        return Driver(self.family, self.macs, self.memory_mode, own.driver_settings, own.memories)
