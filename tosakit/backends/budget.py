"""The memory that a board has for a whole program."""

from dataclasses import dataclass, fields
from numbers import Integral

from tosa_ref import TargetError


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Bounds on a program's footprint. A back end takes them as options by deriving from this."""

    sram_bytes: int | None = None
    flash_bytes: int | None = None

    def __post_init__(self) -> None:
        for name, size in self.limits.items():
            if not isinstance(size, Integral) or isinstance(size, bool) or size <= 0:
                raise TargetError(f"{name} must be a whole number above zero, not {size!r}")
            object.__setattr__(self, name, int(size))

    @property
    def limits(self) -> dict[str, int]:
        """The bounds that are set, by name."""
        sizes = {field.name: getattr(self, field.name) for field in fields(Budget)}
        return {name: size for name, size in sizes.items() if size is not None}
