"""What a user may choose for part of a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tosa_ref import Node, Target


class CalibrationError(ValueError):
    """Calibration data is missing, or unfit for choosing scales."""


@dataclass(frozen=True)
class Precision:
    """How a module is quantized. `bits` is for its activations; None leaves that to measurement."""

    bits: Literal[8, 16, "float"] | None = None
    weight_bits: Literal[4, 8] = 8
    per_channel: bool = True

    def __post_init__(self) -> None:
        if self.bits not in (None, 8, 16, "float"):
            raise ValueError(f"a precision is 8, 16 or 'float', not {self.bits!r}")
        if self.weight_bits not in (4, 8):
            raise ValueError(f"weights have 4 or 8 bits, not {self.weight_bits!r}")
        if self.weight_bits == 4 and self.bits == 16:
            raise ValueError("TOSA has 4-bit weights only with 8-bit activations")

    @property
    def max_weight(self) -> int:
        """The largest integer that a weight may be."""
        return (1 << self.weight_bits - 1) - 1

    def require(self, target: Target) -> None:
        for used, name in ((self.bits == 16, "int16"), (self.weight_bits == 4, "int4")):
            if used and target.version == "1.0" and name not in target.extensions:
                raise ValueError(f"{self} needs +{name}, which {target} lacks")


_DEFAULT = Precision()


def precision_of(node: Node, chosen: Mapping[str, Precision]) -> Precision:
    """The precision that was chosen, by name, for a PyTorch node that an IR node came from."""
    return next((chosen[origin.node] for origin in node.origins if origin.node in chosen), _DEFAULT)
