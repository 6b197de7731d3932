"""A target: the TOSA that a device takes, and the back end that knows the rest."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import tosa_ref
from tosa_ref import Node, TargetError
from tosakit.backends.backend import Backend, find_backend
from tosakit.backends.budget import Budget
from tosakit.backends.cortex_m import CortexM
from tosakit.backends.ethos_u import EthosU

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Target(tosa_ref.Target):
    backend: Backend = field(default_factory=Backend)
    companion: Target | None = None
    """The device that takes what this one lacks, such as the processor beside an NPU."""

    @classmethod
    def parse(cls, text: str | tosa_ref.Target | Backend, **options: Any) -> Target:
        """A target from its name or its back end. `options` go to the first device's back end."""
        # A device's name may hold the word TOSA too, but no version follows it.
        if isinstance(text, str) and not re.match(r"\s*TOSA-\d+\.", text, re.IGNORECASE):
            return cls._of_devices(text.strip(), options)
        if options:
            option = next(iter(options))
            raise TargetError(f"{option} is for an NPU or another device given by name, not {text}")
        if isinstance(text, Backend):
            return cls(**vars(tosa_ref.Target.parse(text.tosa)), backend=text)
        if isinstance(text, Target):
            return text
        return cls(**vars(tosa_ref.Target.parse(text)))

    @classmethod
    def _of_devices(cls, name: str, options: dict[str, Any]) -> Target:
        first, plus, others = name.partition("+")
        try:
            target = cls.parse(find_backend(first.strip(), **options))
            return replace(target, companion=cls.parse(others)) if plus else target
        except TargetError:
            # One device's own name may hold a plus sign.
            with suppress(TargetError):
                return cls.parse(find_backend(name, **options))
            raise

    @classmethod
    def ethos_u(
        cls,
        name: str,
        system_config: str | None = None,
        memory_mode: str | None = None,
        *,
        config: str | os.PathLike[str] | None = None,
        sram_bytes: int | None = None,
        flash_bytes: int | None = None,
        smallest: bool = False,
    ) -> Target:
        """An Ethos-U, such as "ethos-u55-128", or with its processor, "ethos-u55-128+cortex-m55".

        Args:
            system_config: The name of a system in the configuration.
            memory_mode: The name of a memory mode in the configuration.
            config: A board's own .ini file for Vela. It adds to Arm's systems and modes.
            sram_bytes: The most SRAM that the program's `footprint` may have.
            flash_bytes: The most flash that it may have.
            smallest: Use the least SRAM, whatever that costs in cycles.
        """
        name, plus, companion = name.partition("+")
        npu = EthosU.configured(
            name,
            system_config,
            memory_mode,
            config=config,
            sram_bytes=sram_bytes,
            flash_bytes=flash_bytes,
            smallest=smallest,
        )
        return replace(cls.parse(npu), companion=cls.parse(companion) if plus else None)

    @classmethod
    def cortex_m(
        cls, name: str, *, sram_bytes: int | None = None, flash_bytes: int | None = None
    ) -> Target:
        """A Cortex-M with no NPU, such as "cortex-m55". The budgets are as for `ethos_u`."""
        return cls.parse(CortexM.configured(name, sram_bytes=sram_bytes, flash_bytes=flash_bytes))

    @property
    def budget(self) -> dict[str, int]:
        """The bounds on the program's footprint that are set, such as "sram_bytes"."""
        return self.backend.limits if isinstance(self.backend, Budget) else {}

    @property
    def quantizes_by_default(self) -> bool:
        """Whether a float model needs calibration data. Otherwise it stays in float without."""
        return self.has_integer and (self.backend.is_processor or not self.has_float)

    @property
    def processor_advice(self) -> str:
        """A line for an error about operators on the host, if a processor could take them."""
        if self.companion or not self.backend.usual_processor:
            return ""
        both = f"{self}+{self.backend.usual_processor}"
        return f"\nTo run what the NPU lacks as C on its processor, use a target like {both!r}"

    @property
    def region_targets(self) -> tuple[Target, ...]:
        """The targets that a region may have, in the order in which each operator is offered."""
        if self.companion is None:
            return (self,)
        return replace(self, companion=None), *self.companion.region_targets

    def review(self, model: torch.nn.Module) -> None:
        for own in self.region_targets:
            # A processor has only the warning that its NPU has already given.
            if not (self.companion and own.backend.is_processor):
                own.backend.review(model)

    def device_objection(self, node: Node) -> str | None:
        return self.backend.objection(node)

    def __str__(self) -> str:
        own = str(self.backend) or super().__str__()
        return f"{own}+{self.companion}" if self.companion else own
