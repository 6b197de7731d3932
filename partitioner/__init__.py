"""What runs where: the nodes that a target takes, the regions that they form, and the host."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch.export import ExportedProgram

from partitioner.claiming import Claims
from partitioner.host import host_module
from partitioner.regions import Partition, Region
from tosa_ref import Target

if TYPE_CHECKING:
    from tosakit.program import Program

__all__ = ["Claims", "Partition", "Region", "host_module", "partition"]


def partition(
    program: ExportedProgram, target: str | Target, calibration: Iterable[Any] | None = None
) -> "Program":
    """Delegate what the target takes. It is `tosakit.compile`, short of a device's own build."""
    from tosakit import pipeline

    return pipeline.partition(program, target, calibration)
