"""The Ethos-U back end. Its methods import the compiler only when they are called."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tosa_ref import Graph, Node, Target, TargetError
from tosakit.backends.backend import Backend
from tosakit.backends.ethos_u import limits, vela

if TYPE_CHECKING:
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
class EthosU(Backend):
    tosa: ClassVar[str] = "TOSA-1.0+INT+int16+int4+doubleround"

    accelerator: str
    system_config: str
    memory_mode: str

    @classmethod
    def configured(
        cls, name: str, system_config: str | None = None, memory_mode: str | None = None
    ) -> EthosU:
        name = name.strip().lower()
        if name not in NAMES:
            raise TargetError(f"unknown target {name!r}: the NPUs are {', '.join(NAMES)}")
        default_system = _FAMILIES[name.split("-")[1]].default_system
        return cls(name, system_config or default_system, memory_mode or "Shared_Sram")

    @classmethod
    def named(cls, name: str, **options: Any) -> EthosU | None:
        return cls.configured(name, **options) if name.lower().startswith("ethos") else None

    def options(self) -> dict[str, Any]:
        return {"system_config": self.system_config, "memory_mode": self.memory_mode}

    def __str__(self) -> str:
        return self.accelerator

    @property
    def family(self) -> str:
        return self.accelerator.split("-")[1]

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

        return tune(graph, target, self.is_u85)

    def fits(self, graph: Graph) -> bool:
        from lowering import optimize

        return self.is_u85 or limits.fits_one_u55_stream(optimize(graph))

    def policy(self, target: Target) -> Policy:
        from tosakit.backends.ethos_u.policy import quantization_policy

        return quantization_policy(self, target)

    def require_tools(self) -> None:
        vela.require_vela()

    def build(self, delegate: Delegate) -> vela.NpuBuild:
        return vela.build(delegate.tosa, self.accelerator, self.system_config, self.memory_mode)

    def unpack(self, entry: Mapping[str, Any], files: Mapping[str, bytes]) -> vela.NpuBuild:
        return vela.NpuBuild.unpack(entry, files)
