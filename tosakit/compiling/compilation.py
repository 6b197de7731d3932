"""What the passes read and write."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import fx
from torch.export import ExportedProgram

from lowering.frontend.capture import Captured
from partitioner import Claims, Partition, Region
from partitioner.selection import Selector
from quantizer import Plan, Precision, Quantized, Quantizer, RoundedWeights, Statistics, Widened
from tosa_ref import Array, Graph
from tosakit.backends import Build, Target
from tosakit.compiling.judging import MinSqnr
from tosakit.compiling.kept_calls import KeptCalls
from tosakit.runtime.accuracy import Accuracy, Widening
from tosakit.runtime.delegate import Delegate
from tosakit.runtime.ports import Port
from tosakit.runtime.program import Program

PortScales: TypeAlias = Mapping[str, tuple[float, int] | tuple[float, int, int]]
_SAMPLES_AT_A_TIME = 4


@dataclass(frozen=True)
class Options:
    """The choices that `tosakit.compile` documents."""

    keep_on_host: Sequence[Selector] = ()
    whole: bool = False
    precision: Mapping[Selector, Precision | int | str] = field(default_factory=dict)
    integer_io: bool = False
    nhwc_io: bool = False
    min_sqnr: MinSqnr = "auto"
    port_scales: PortScales = field(default_factory=dict)


@dataclass
class Part:
    """One region on its way to a delegate. Fields are listed in the order that passes fill them."""

    region: Region
    graph: Graph
    """The IR as the last pass left it."""
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    quantizer: Quantizer = field(init=False)
    statistics: Statistics = field(init=False)
    samples: list[list[Array]] = field(default_factory=list)
    """The float inputs of a few calibration batches."""
    plan: Plan = field(init=False)
    quantized: Quantized = field(init=False)
    rounded_weights: RoundedWeights = field(default_factory=dict)
    variables: dict[int, int] = field(default_factory=dict)
    """The positions of the inputs that became variables, and of the outputs that update them."""
    files: WeakKeyDictionary[Quantized, bytes] = field(default_factory=WeakKeyDictionary)
    """The file that an integer graph became in a trial, so that it need not be written twice."""
    delegate: Delegate = field(init=False)
    build: Build | None = None

    def some_samples(self, turn: int = 0) -> list[list[Array]]:
        """A few of the samples, and other ones on each turn until all have had theirs."""
        count = len(self.samples)
        first, wanted = turn * _SAMPLES_AT_A_TIME, min(_SAMPLES_AT_A_TIME, count)
        return [self.samples[(first + offset) % count] for offset in range(wanted)]


@dataclass
class Compilation:
    """One model on its way to a program. The fields after `passes_run` are filled by passes."""

    exported: ExportedProgram
    target: Target
    calibration: Iterable[Any] | None = None
    options: Options = field(default_factory=Options)
    model: torch.nn.Module | None = None
    """If given, options can name its modules as objects."""
    example_args: Sequence[Any] | None = None
    example_kwargs: Mapping[str, Any] | None = None
    may_quantize: bool = True
    variants: dict[str, "Compilation"] = field(default_factory=dict)
    """The same model at other shapes. They go through each pass along with this one."""
    for_training: bool = False
    """Whether the weights will be trained with rounding, or have been."""
    after_calibration: Callable[["Compilation"], None] = lambda _: None
    """Lets a trained model put back the statistics and scales that it was trained with."""
    reference: Callable[..., Sequence[Any]] | None = None
    """The flat model that accuracy is measured against, if it is not the one that was captured."""

    passes_run: int = 0
    vetoes: dict[str, str] = field(default_factory=dict)
    """The nodes that an earlier build refused, by name, with the reasons."""
    captured: Captured = field(init=False)
    traces: list[fx.Graph] = field(default_factory=list)
    """If the model has variants, its captured graph at every shape."""
    precision: dict[fx.Node, Precision] | None = None
    """The user's choice for each node that has one, or None if the model stays in float."""
    claims: Claims = field(init=False)
    partition: Partition = field(init=False)
    parts: list[Part] = field(default_factory=list)
    kept_calls: KeptCalls | None = None
    """Calls from the calibration data, if there was any."""
    wide_parts: Widened = frozenset()
    """The choices of the `widen` pass, which every plan of this model follows."""
    least_calls: int = 0
    """Accuracy is measured on this many calls, if there are that many, however slow they are."""
    accuracy: Accuracy | None = None
    """What the `widen` pass measured of the program that it settled on."""
    widened: list[Widening] = field(default_factory=list)
    """The layers that were given more bits than their default, to reach `min_sqnr`."""
    weight_copies: dict[int, Array] = field(default_factory=dict)
    """The model's tensors that the program keeps for its error report. Variants share them."""
    program: Program = field(init=False)

    @property
    def family(self) -> list["Compilation"]:
        """This compilation, and then those of its variants."""
        return [self, *self.variants.values()]

    @property
    def quantizes(self) -> bool:
        return self.precision is not None

    @property
    def precision_by_name(self) -> dict[str, Precision]:
        return {node.name: choice for node, choice in (self.precision or {}).items()}
