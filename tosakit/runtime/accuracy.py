"""How far a quantized program is from its float model."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

POOR_SQNR_DB = 20
"""Below this, the error is more than a tenth of the signal."""
_EXACT_DB = 200.0
_LAYERS_SHOWN = 3
# Calls whose outputs are louder or quieter than this are another kind of data.
_LIKE_LEVELS_DB = 6
# So large a share of wrong decisions counts as much as a poor SQNR.
_POOR_MISSES = 0.05
# Error is spread if the worst layer causes less than the first share of it. A block is to blame
# if it causes the second.
_SHARE_OF_A_CULPRIT, _SHARE_OF_A_BLOCK = 0.3, 0.6


class AccuracyError(ValueError):
    """A quantized program would be too far from its float model."""

    def __init__(self, message: str, program: Any = None) -> None:
        super().__init__(message)
        self.program = program
        """The best `Program` that was found, to inspect."""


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
    rare_agreement: float | None = None
    """Of the places where either has the rare class that fares worst, the share where both do."""
    certain_misses: float = 0
    """The share of wrong decisions, overall or in a rare class, less what chance could explain."""
    signal: float = 0
    """The energy of the float model's output, over all the calls."""
    noise: float = 0
    """That of the program's error."""
    discount: float = 0
    """The decibels that were taken off `sqnr`, because other calls did worse than these."""

    def discounted(self, opposite: "OutputAccuracy") -> "OutputAccuracy":
        """The figures for new data: the greater noise of the two, against the lesser signal."""
        if self.sqnr is None or abs(decibels(self.signal, opposite.signal)) > _LIKE_LEVELS_DB:
            return self
        cautious = decibels(min(self.signal, opposite.signal), max(self.noise, opposite.noise))
        discount = decibels(self.signal, self.noise) - cautious
        return replace(self, sqnr=self.sqnr - discount, discount=discount)

    def at_most(self, fitted: "OutputAccuracy") -> "OutputAccuracy":
        """Fitting flatters a call, so new data is unlikely to do better than the fitted calls."""
        if self.sqnr is None or fitted.sqnr is None or fitted.sqnr >= self.sqnr:
            return self
        return replace(self, sqnr=fitted.sqnr, discount=self.discount + self.sqnr - fitted.sqnr)

    @property
    def decibels(self) -> float:
        """The SQNR, or what the wrong decisions amount to. Those grow in step with the error."""
        by_decisions = POOR_SQNR_DB + decibels(_POOR_MISSES**2, self.certain_misses**2)
        return by_decisions if self.sqnr is None else min(self.sqnr, by_decisions)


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
    held_back: bool = False
    """Whether those were calibration calls that nothing was fitted to."""
    derived: dict[str, float] = field(default_factory=dict)
    """The decibels on each kind of call that was derived from those, such as "louder"."""
    score: float | None = None
    """What `validate` gave the program."""
    float_score: float | None = None
    """What it gave the float model."""
    saturating: dict[str, float] = field(default_factory=dict)
    """From `evaluate`: the layers that saturate on the worst calls, with the share of values."""
    narrowed: dict[str, int] = field(default_factory=dict)
    """The layers whose weights got fewer than 8 bits to fit a budget, and how many."""

    @property
    def decibels(self) -> float:
        """That of the worst output, by its SQNR or its decisions."""
        return min((output.decibels for output in self.outputs), default=math.inf)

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
        sqnr = self.as_measured().sqnr
        return sqnr is not None and sqnr < POOR_SQNR_DB

    def as_measured(self) -> "Accuracy":
        """The figures on the calls themselves, with no discount for new data."""
        outputs = (
            out if out.sqnr is None else replace(out, sqnr=out.sqnr + out.discount, discount=0)
            for out in self.outputs
        )
        return replace(self, outputs=tuple(outputs))

    def __str__(self) -> str:
        lines = []
        for output in self.outputs:
            figures = [] if output.sqnr is None else [f"SQNR {output.sqnr:.1f} dB"]
            if output.sqnr is not None and output.discount:
                figures[0] += f" expected, {output.sqnr + output.discount:.1f} dB measured"
            if output.agreement is not None:
                what = "values" if output.sqnr is None else "top classes"
                figures.append(f"{output.agreement:.1%} of {what} equal")
            if output.rare_agreement is not None and output.certain_misses:
                figures.append(f"{output.rare_agreement:.1%} in its worst rare class")
            calls = (
                f"{self.calls} {'held-back ' * self.held_back}call{'' if self.calls == 1 else 's'}"
            )
            lines.append(f"{output.name} {', '.join(figures)}, against float on {calls}")
        if self.derived:
            figures = [f"{kind} {decibels:.1f} dB" for kind, decibels in self.derived.items()]
            lines.append(f"on derived calls: {', '.join(figures)}")
        if self.score is not None:
            lines.append(f"score {self.score:.4g}, against {self.float_score:.4g} in float")
        if self.saturating:
            shares = [f"{name} ({share:.0%})" for name, share in self.saturating.items()]
            lines.append(f"saturating: {_first_few(shares)}")
        if self.widened:
            lines.append(f"widened: {_first_few(list(map(str, self.widened)))}")
        if self.narrowed:
            layers = [f"{name} ({bits}-bit weights)" for name, bits in self.narrowed.items()]
            lines.append(f"narrowed: {_first_few(layers)}")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Accuracy":
        outputs = tuple(OutputAccuracy(**output) for output in fields["outputs"])
        widened = [Widening(**layer) for layer in fields["widened"]]
        return replace(cls(**fields), outputs=outputs, widened=widened)


def _first_few(layers: list[str]) -> str:
    others = len(layers) - _LAYERS_SHOWN
    return ", ".join(layers[:_LAYERS_SHOWN]) + (f" and {others} more" if others > 0 else "")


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
    effect: float | None = None
    """The SQNR of its delegate's outputs if this layer alone erred. Formats 1 and 2 lack it."""

    @property
    def ranking_sqnr(self) -> float:
        return self.own_sqnr if self.effect is None else self.effect


class ErrorReport(list[LayerError]):
    """Layers, with the one that harms the outputs most first."""

    def worst(self) -> str:
        """The first few layers, in a line."""
        layers = self[:_LAYERS_SHOWN]
        text = ", ".join(f"{layer.name} ({layer.ranking_sqnr:.1f} dB)" for layer in layers)
        return f"{text}, but {spread}" if (spread := self.spread()) else text

    def spread(self) -> str | None:
        """If no one layer is to blame, a phrase that names the smallest block which is."""
        noises = [10 ** (-layer.ranking_sqnr / 10) for layer in self]
        if not noises or max(noises) >= _SHARE_OF_A_CULPRIT * sum(noises):
            return None
        shares: dict[str, float] = defaultdict(float)
        for layer, noise in zip(self, noises):
            path = layer.name.split(".")
            for depth in range(1, len(path)):
                shares[".".join(path[:depth])] += noise / sum(noises)
        blocks = (name for name, share in shares.items() if share >= _SHARE_OF_A_BLOCK)
        if (block := max(blocks, key=len, default=None)) is None:
            return "the error is spread over the whole model"
        return f"{shares[block]:.0%} of the error is spread over the block {block}"

    def __str__(self) -> str:
        width = max((len(layer.name) for layer in self), default=5)
        rows = [
            f"{layer.name:{width}}  {layer.ranking_sqnr:9.1f}  {layer.own_sqnr:6.1f}  "
            f"{layer.sqnr:10.1f}  "
            f"{layer.clipped:7.2%}  {layer.op}"
            for layer in self
        ]
        heading = f"{'layer':{width}}  effect dB  own dB  overall dB  clipped  operator"
        return "\n".join([heading, *rows, *filter(None, [self.spread()])])


class Measurable(Protocol):
    """What the compiler leaves with a program, so that its error can be measured when asked for."""

    def error_report(self) -> ErrorReport: ...

    def saturation(self, delegate: int, operands: Mapping[str, Any]) -> dict[str, float]:
        """The share of each layer's values that saturate, given operands by port name."""
