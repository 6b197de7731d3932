"""What a user may choose for part of a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tosa_ref import Node, Target

WEIGHT_BITS = range(3, 9)


class CalibrationError(ValueError):
    """Calibration data is missing, or unfit for choosing scales."""


@dataclass(frozen=True)
class Precision:
    """How a module is quantized. `bits` is for its activations; None leaves that to measurement."""

    bits: Literal[8, 16, "float"] | None = None
    weight_bits: int = 8
    per_channel: bool = True

    def __post_init__(self) -> None:
        if self.bits not in (None, 8, 16, "float"):
            raise ValueError(f"a precision is 8, 16 or 'float', not {self.bits!r}")
        if not isinstance(self.weight_bits, int) or self.weight_bits not in WEIGHT_BITS:
            raise ValueError(f"weights have from 3 to 8 bits, not {self.weight_bits!r}")

    @property
    def fits_int4(self) -> bool:
        return self.weight_bits <= 4

    @property
    def max_weight(self) -> int:
        """The largest integer that a weight may be."""
        return (1 << self.weight_bits - 1) - 1

    def require(self, target: Target) -> None:
        for used, name in ((self.bits == 16, "int16"), (self.fits_int4, "int4")):
            if used and target.version == "1.0" and name not in target.extensions:
                raise ValueError(f"{self} needs +{name}, which {target} lacks")


_DEFAULT = Precision()


def precision_of(node: Node, chosen: Mapping[str, Precision]) -> Precision:
    """The precision that was chosen, by name, for a PyTorch node that an IR node came from."""
    return next((chosen[origin.node] for origin in node.origins if origin.node in chosen), _DEFAULT)
