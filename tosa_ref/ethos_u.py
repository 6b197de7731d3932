"""Arm's Ethos-U NPUs: their sizes, and what each takes beyond the rules of TOSA."""

from __future__ import annotations

from dataclasses import dataclass

from tosa_ref.ir import Node

_FAMILIES = {
    "u55": ((32, 64, 128, 256), "Ethos_U55_High_End_Embedded"),
    "u65": ((256, 512), "Ethos_U65_High_End"),
    "u85": ((128, 256, 512, 1024, 2048), "Ethos_U85_SYS_DRAM_Mid"),
}
NAMES = [f"ethos-{family}-{macs}" for family, (sizes, _) in _FAMILIES.items() for macs in sizes]


@dataclass(frozen=True)
class Npu:
    name: str
    system_config: str
    memory_mode: str

    @classmethod
    def named(cls, name: str, system_config: str | None, memory_mode: str | None) -> Npu:
        name = name.strip().lower()
        if name not in NAMES:
            raise ValueError(f"unknown target {name!r}: the NPUs are {', '.join(NAMES)}")
        _, default_system = _FAMILIES[name.split("-")[1]]
        return cls(name, system_config or default_system, memory_mode or "Shared_Sram")

    @property
    def family(self) -> str:
        return self.name.split("-")[1]

    def objection(self, node: Node) -> str | None:
        """Why this NPU cannot run an operator that TOSA allows, if it cannot."""
        return None
