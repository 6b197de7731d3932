"""How far a quantized program is from its float model."""

from dataclasses import dataclass
from typing import Protocol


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


class ErrorReport(list[LayerError]):
    """Layers, with the one that adds most error first."""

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

    @property
    def output_sqnr(self) -> float: ...

    def error_report(self) -> ErrorReport: ...
