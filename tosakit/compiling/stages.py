"""What a model is at each stage of the pipeline. All of it is frozen: a pass returns new values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.export import ExportedProgram

from lowering.frontend.capture import Captured
from partitioner import Claims, Partition, Region
from quantizer import Precision, Quantized, Quantizer, Recipe, RoundedWeights, Statistics
from tosa_ref import Array, Graph
from tosakit.backends import Build, Target
from tosakit.compiling.options import Options
from tosakit.compiling.validation import Validation
from tosakit.data.kept_calls import KeptCalls
from tosakit.data.labelled_calls import TrialCalls
from tosakit.runtime.accuracy import Accuracy
from tosakit.runtime.delegate import Delegate
from tosakit.runtime.ports import Port

SAMPLES_AT_A_TIME = 3


class Export(NamedTuple):
    """The model as `torch.export` gave it, and the call to compile if that is not its own."""

    program: ExportedProgram
    args: Sequence[Any] | None = None
    kwargs: Mapping[str, Any] | None = None
    variant: str | None = None
    """The variant's name, or None for the example."""


@dataclass(frozen=True)
class Trace:
    """The model at one shape, as a flat and functional PyTorch graph."""

    variant: str | None
    captured: Captured
    vetoes: Mapping[str, str] = field(default_factory=dict)
    """The nodes that an earlier build refused, by name, with the reasons."""
    reference: Callable[..., Sequence[Any]] | None = None
    """The model that accuracy is measured against, if it is not the one that was captured."""


@dataclass(frozen=True)
class Source:
    """All that a program is compiled from."""

    traces: tuple[Trace, ...]
    """The example, and then each variant."""
    target: Target
    options: Options = field(default_factory=Options)
    calibration: Iterable[Any] | None = None
    model: torch.nn.Module | None = None
    """If given, options can name its modules as objects."""
    may_quantize: bool = True
    for_training: bool = False
    """Whether the weights will be trained with rounding, or have been."""
    recipe: Recipe | None = None
    """The recipe that the weights were trained with. Without one, the search finds it."""
    validation: Validation | None = None
    only_warns: bool = False
    """Whether useless data or poor accuracy gives a warning, in place of an error."""


@dataclass(frozen=True)
class Part:
    """One region on its way to a delegate."""

    region: Region
    target: Target
    """That of the region's own back end."""
    graph: Graph
    """The IR as the last pass left it."""
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    variables: Mapping[int, int] = field(default_factory=dict)
    """The positions of the inputs that became variables, and of the outputs that update them."""


@dataclass(frozen=True)
class Calibration:
    """What the calibration data showed of one region."""

    quantizer: Quantizer
    statistics: Statistics
    samples: Sequence[Sequence[Array]]
    """The float inputs of a few calls that were fitted to."""
    derived_samples: Mapping[str, Sequence[Sequence[Array]]]
    """The same for each kind of derived call."""

    def some_samples(
        self, turn: int = 0, kind: str | None = None, most: int = SAMPLES_AT_A_TIME
    ) -> list[Sequence[Array]]:
        """A few of the samples, and other ones on each turn until all have had theirs."""
        samples = self.samples if kind is None else self.derived_samples[kind]
        count = len(samples)
        first, wanted = turn * most, min(most, count)
        return [samples[(first + offset) % count] for offset in range(wanted)]


@dataclass(frozen=True)
class Shape:
    """The example or a variant. Each tuple has an entry for each region, once a pass fills it."""

    trace: Trace
    precision: Mapping[fx.Node, Precision] | None
    """The user's choice for each node that has one, or None if the model stays in float."""
    partition: Partition
    parts: tuple[Part, ...]
    kept_calls: KeptCalls | None = None
    """Calls from the calibration data, if there was any."""
    trial_calls: TrialCalls | None = None
    is_quick: bool = False
    """Whether its calls take so little time that more than the fewest can be afforded."""
    calibrations: tuple[Calibration, ...] = ()
    quantized: tuple[Quantized, ...] = ()
    delegates: tuple[Delegate, ...] = ()
    builds: tuple[Build | None, ...] = ()
    accuracy: Accuracy | None = None

    @property
    def variant(self) -> str | None:
        return self.trace.variant

    @property
    def captured(self) -> Captured:
        return self.trace.captured

    @property
    def claims(self) -> Claims:
        return self.partition.claims

    @property
    def quantizes(self) -> bool:
        return self.precision is not None

    @property
    def widths(self) -> dict[str, Precision]:
        """`precision`, by each node's name."""
        return {node.name: choice for node, choice in (self.precision or {}).items()}


@dataclass(frozen=True)
class Prepared:
    """A model that is partitioned, optimized and calibrated. It serves any number of recipes."""

    source: Source
    shapes: tuple[Shape, ...]
    recipe: Recipe
    """The one to start from."""
    rounded_weights: RoundedWeights
    """A cache, which saves time and changes no result."""


@dataclass(frozen=True)
class Finished:
    """A prepared model with a TOSA file for each region, made by one recipe."""

    prepared: Prepared
    recipe: Recipe
    shapes: tuple[Shape, ...]
    score: float | None = None
    """What `validate` gives it, once that is known."""
    is_built: bool = False

    @property
    def source(self) -> Source:
        return self.prepared.source
