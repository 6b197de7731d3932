"""How far a quantized program is from its float model."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

POOR_SQNR_DB = 20
"""Below this, the error is more than a tenth of the signal."""
_EXACT_DB = 200.0
_WORST_LAYERS_SHOWN = 3


class AccuracyError(ValueError):
    """A quantized program would be too far from its float model."""


class AccuracyWarning(UserWarning):
    """A quantized program's results may be poor."""


def decibels(signal: float, noise: float) -> float:
    """The ratio of two energies. It is always finite, so that it can be saved and compared."""
    if not noise:
        return _EXACT_DB
    ratio = 10 * (math.log10(signal) - math.log10(noise)) if signal else -math.inf
    return max(min(ratio, _EXACT_DB), -_EXACT_DB)


@dataclass(frozen=True)
class OutputAccuracy:
    name: str
    sqnr: float | None
    """Decibels against the float model, or None if the output is not a float."""
    agreement: float | None
    """The share of equal integers, or of equal top classes along the last axis of a float."""


@dataclass(frozen=True)
class Widening:
    """A layer that was given more bits than its default, and the widths that it now has."""

    name: str
    bits: int = 16
    weight_bits: int = 8

    def __str__(self) -> str:
        widths = {"activations": self.bits, "weights": self.weight_bits}
        wide = [f"{bits}-bit {kind}" for kind, bits in widths.items() if bits > 8]
        return f"{self.name} ({' and '.join(wide)})"


@dataclass(frozen=True)
class Accuracy:
    """A whole program against its float model, through host operators and state."""

    outputs: tuple[OutputAccuracy, ...]
    calls: int
    """How many calls it was measured on."""
    widened: list[Widening] = field(default_factory=list)

    @property
    def sqnr(self) -> float | None:
        """That of the worst float output, in decibels. None if no output is a float."""
        return min((out.sqnr for out in self.outputs if out.sqnr is not None), default=None)

    @property
    def agreement(self) -> float | None:
        """That of the worst integer output, or else of the top classes. None if neither applies."""
        outputs = [out for out in self.outputs if out.sqnr is None] or self.outputs
        return min((out.agreement for out in outputs if out.agreement is not None), default=None)

    @property
    def is_poor(self) -> bool:
        return self.sqnr is not None and self.sqnr < POOR_SQNR_DB

    def __str__(self) -> str:
        lines = []
        for output in self.outputs:
            figures = [] if output.sqnr is None else [f"SQNR {output.sqnr:.1f} dB"]
            if output.agreement is not None:
                what = "values" if output.sqnr is None else "top classes"
                figures.append(f"{output.agreement:.1%} of {what} equal")
            calls = f"{self.calls} call{'' if self.calls == 1 else 's'}"
            lines.append(f"{output.name} {', '.join(figures)}, against float on {calls}")
        if self.widened:
            lines.append(f"widened: {', '.join(map(str, self.widened))}")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Accuracy":
        outputs = tuple(OutputAccuracy(**output) for output in fields["outputs"])
        return cls(outputs, fields["calls"], [Widening(**layer) for layer in fields["widened"]])


@dataclass(frozen=True)
class LayerError:
    name: str
    """The module's path, or the PyTorch node's name if it is in no submodule."""
    op: str
    sqnr: float
    """Decibels against the float model, with all the error made up to here."""
    own_sqnr: float
    """Decibels against this layer in float on the same, quantized, inputs."""
    clipped: float
    """The share of its values that lie outside its range."""
    node: str = field(default="", compare=False)
    """The name of the PyTorch node that adds most of this error."""
    delegate: int = field(default=0, compare=False)


class ErrorReport(list[LayerError]):
    """Layers, with the one that adds most error first."""

    def worst(self) -> str:
        """The first few layers, in a line."""
        layers = self[:_WORST_LAYERS_SHOWN]
        return ", ".join(f"{layer.name} ({layer.own_sqnr:.1f} dB)" for layer in layers)

    def __str__(self) -> str:
        width = max((len(layer.name) for layer in self), default=5)
        rows = [
            f"{layer.name:{width}}  {layer.own_sqnr:6.1f}  {layer.sqnr:10.1f}  "
            f"{layer.clipped:7.2%}  {layer.op}"
            for layer in self
        ]
        return "\n".join([f"{'layer':{width}}  own dB  overall dB  clipped  operator", *rows])


class Measurable(Protocol):
    """What the compiler leaves with a program, so that its error can be measured when asked for."""

    def error_report(self) -> ErrorReport: ...
