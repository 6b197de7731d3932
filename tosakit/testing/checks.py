"""Counting the operators of a stage's graph, and of its TOSA files."""

import operator
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from torch import fx

from tosa_ref import DType, Node, Op
from tosakit.program import Program
from tosakit.runtime.delegate import call_delegate
from tosakit.testing import names
from tosakit.testing.stages import ExportStage, Stage, targets_in


def table(counts: Counter[str]) -> str:
    return "\n".join(f"{count:6}  {name}" for name, count in counts.most_common())


def operators_in(graph: fx.Graph) -> Counter[str]:
    return Counter(map(names.spelling, targets_in(graph)))


def require_count(stage: Stage, name: Any, count: int | None, when: str) -> None:
    """There are just so many such nodes or, if `count` is None, there is at least one."""
    try:
        matches = names.matcher(name)
    except ValueError as error:
        is_whole = stage.program and set(targets_in(stage.graph)) <= {
            call_delegate,
            operator.getitem,
        }
        if count != 0 or not is_whole:
            raise
        # No operator at all is left on the host, so the typo hides none.
        warnings.warn(str(error), stacklevel=4)
        return
    views: Iterable[list[Any]] = stage.views(names.is_edge(name))
    if count == 0 and isinstance(stage, ExportStage):
        # Functionalizing is slow, and changes only ATen's operators.
        is_rounding = "quantized_decomposed" in str(name)
        views = [targets_in(stage.exported.graph if is_rounding else stage.graph)]
    found = []
    for targets in views:
        found.append(sum(map(matches, targets)))
        if found[-1] and count in (None, found[-1]):
            return
    if count != 0 or any(found):
        wanted = {None: "at least one", 0: "no"}.get(count, count)
        raise AssertionError(
            f"expected {wanted} {name} {when}, found {next(filter(None, found), 0)}. "
            f"The graph holds:\n{table(operators_in(stage.graph))}"
        )


def tosa_nodes(program: Program) -> list[Node]:
    return [node for delegate in program.delegates for node in delegate.graph().nodes]


def _require_counts(found: Counter[str], wanted: Mapping[str, int]) -> None:
    for name, count in wanted.items():
        if name.split()[0] not in list(Op):
            raise ValueError(f"{name.split()[0]!r} is not a TOSA operator")
        if found[name] != count:
            raise AssertionError(
                f"expected {count} {name}, found {found[name]}. The files hold:\n{table(found)}"
            )


def require_tosa_counts(program: Program, counts: Mapping[str, int]) -> None:
    _require_counts(Counter(str(node.op) for node in tosa_nodes(program)), counts)


def require_dtype_counts(program: Program, counts: Mapping[str, Mapping[str, int]]) -> None:
    if unknown := {dtype for own in counts.values() for dtype in own} - set(DType.__members__):
        raise ValueError(f"{min(unknown)!r} is not a TOSA type, such as 'INT32' or 'FP32'")
    nodes = [node for node in tosa_nodes(program) if node.results is None]
    _require_counts(
        Counter(f"{node.op} {node.dtype.name}" for node in nodes),
        {f"{op} {dtype}": count for op, own in counts.items() for dtype, count in own.items()},
    )
