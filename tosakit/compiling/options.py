"""The choices that `tosakit.compile` documents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from partitioner.selection import Selector
from quantizer import Precision
from tosakit.compiling.judging import MinSqnr

PortScales: TypeAlias = Mapping[str, tuple[float, int] | tuple[float, int, int]]


@dataclass(frozen=True)
class Options:
    keep_on_host: Sequence[Selector] = ()
    whole: bool = False
    precision: Mapping[Selector, Precision | int | str] = field(default_factory=dict)
    integer_io: bool = False
    nhwc_io: bool = False
    min_sqnr: MinSqnr = "auto"
    port_scales: PortScales = field(default_factory=dict)
