"""The Cortex-M back end. Its methods import the compiler only when they are called."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, ClassVar

from tosa_ref import Node, Target, TargetError
from tosakit.backends.backend import Backend
from tosakit.backends.budget import Budget

if TYPE_CHECKING:
    import torch

    from quantizer import Policy

# The best instructions for products that each processor can have.
_EXTENSIONS = {
    "cortex-m55": "helium",
    "cortex-m85": "helium",
    "cortex-m33": "dsp",
    "cortex-m7": "dsp",
    "cortex-m4": "dsp",
    "cortex-m0plus": "none",
}


@dataclass(frozen=True)
class CortexM(Budget, Backend):
    """It builds nothing, since the C is made from the TOSA file when the program is deployed."""

    # It leaves out +doubleround, which has no Helium instruction.
    tosa: ClassVar[str] = "TOSA-1.0+INT+FP+int16+int4+controlflow"
    is_processor: ClassVar[bool] = True
    keeps_unread_inputs: ClassVar[bool] = False

    processor: str

    @classmethod
    def configured(cls, name: str, **options: Any) -> CortexM:
        if (processor := name.strip().lower()) not in _EXTENSIONS:
            known = ", ".join(_EXTENSIONS)
            raise TargetError(f"unknown target {name!r}: the processors are {known}")
        if others := options.keys() - {field.name for field in fields(Budget)}:
            raise TargetError(f"{min(others)} is for an NPU, not {processor}")
        return cls(processor, **options)

    @classmethod
    def named(cls, name: str, **options: Any) -> CortexM | None:
        return cls.configured(name, **options) if name.lower().startswith("cortex") else None

    def options(self) -> dict[str, Any]:
        return self.limits

    def __str__(self) -> str:
        return self.processor

    def objection(self, node: Node) -> str | None:
        from tosakit.codegen import objection

        return objection(node)

    def policy(self, target: Target) -> Policy:
        from tosakit.backends.cortex_m.policy import quantization_policy

        return quantization_policy(_EXTENSIONS[self.processor], target)

    def review(self, model: torch.nn.Module) -> None:
        from tosakit.backends.training_mode import training_mode_advice
        from tosakit.warning import warn

        if advice := training_mode_advice(model):
            warn(f"{advice} for {self}", UserWarning)
