"""Which PyTorch operators a target takes, found by lowering a call of each."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lowering import LOWERINGS
from lowering.frontend.torch_private import (
    OpOverload,
    OpOverloadPacket,
    has_kernel,
    mutates,
    operator_names,
    overload_name,
    registered_decompositions,
    schema_of,
)
from lowering.registry import find
from partitioner import Claims
from tosakit.backends import Target
from tosakit.compiling.claiming import rehearse
from tosakit.inspection.probes import probe
from tosakit.inspection.verdicts import Support

_MAIN_TARGETS = ("TOSA-1.0+FP", "TOSA-1.0+INT", "ethos-u55-128", "ethos-u85-256")
_INTRODUCTION = """\
# Operators

This page is generated: `tosakit ops --markdown > docs/operators.md`.

An operator is *lowered* if it has a function in `lowering/ops`, and *decomposed* if PyTorch first
rewrites it into others. Listed are all lowered operators, PyTorch's core ATen operators, and the
public operators of its decomposition table. Many more, such as aliases and in-place forms, reach
these by themselves.

Each verdict comes from lowering one small call, guessed from the operator's schema: in float32 if
the operator takes that, with constant weights, and reading only the first result. Other shapes,
dtypes and arguments may fare otherwise, and `print(program)` has the last word. *Untried* means
only that no valid call could be guessed, and *partly* that the overloads differ. Whatever is not
delegated runs in PyTorch. For the reasons, and for other targets, run `tosakit ops --target T`.
"""


def tried(target: Target, containing: str = "") -> list[Support]:
    """A row for each operator whose name contains the text."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        return [
            _row(name, overloads, target)
            for name, overloads in sorted(_operators().items())
            if containing.lower() in name.lower()
        ]


def manual_page() -> str:
    columns = [tried(Target.parse(name)) for name in _MAIN_TARGETS]
    totals = [Counter(row.verdict for row in column) for column in columns]
    summary = [
        [word, *(str(total[word]) for total in totals)]
        for word in ("yes", "partly", "no", "untried")
    ]
    rows = [
        [f"`{row[0].operator}`", row[0].route, *(cell.verdict for cell in row)]
        for row in zip(*columns)
    ]
    tables = _table(["Delegated"], summary), _table(["Operator", "Route"], rows)
    return "\n".join([_INTRODUCTION, *tables]).rstrip()


def _table(header: list[str], rows: list[list[str]]) -> str:
    header = [*header, *_MAIN_TARGETS]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _operators() -> dict[str, list[OpOverload]]:
    """The overloads worth trying of each operator: all that are lowered or core, else one."""
    found: dict[str, list[OpOverload]] = defaultdict(list)
    for entry in (*LOWERINGS, *_core_operators()):
        if isinstance(entry, OpOverloadPacket):
            found[str(entry)] += [getattr(entry, name) for name in entry.overloads()]
        elif isinstance(entry, OpOverload):
            found[str(entry.overloadpacket)].append(entry)
        else:
            found[f"higher_order.{entry.__name__}"] = []
    for op in sorted(
        (op for op in registered_decompositions() if isinstance(op, OpOverload)), key=str
    ):
        name = str(op.overloadpacket)
        public = name.startswith("aten.") and "._" not in name and "backward" not in name
        if public and _is_functional(op) and (name not in found or overload_name(op) == "default"):
            found[name].append(op)
    usable = {
        name: sorted(set(filter(_is_functional, ops)), key=str) for name, ops in found.items()
    }
    return {
        name: ops
        for name, ops in usable.items()
        if (ops or not found[name]) and not name.startswith("prims.")
    }


def _core_operators() -> Iterator[OpOverload]:
    for name in operator_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if torch.Tag.core in op.tags:
                yield op


def _is_functional(op: OpOverload) -> bool:
    """Whether it is of the kind that a captured graph holds: from tensors to new tensors."""
    gives_tensors = any("Tensor" in str(result.type) for result in schema_of(op).returns)
    return gives_tensors and not mutates(op) and has_kernel(op)


def _row(name: str, overloads: list[OpOverload], target: Target) -> Support:
    route = "lowered" if not overloads or any(map(find, overloads)) else "decomposed"
    claim = partial(Claims, target=target, rehearse=partial(rehearse, target))
    precision: dict[Any, Any] | None = None if target.has_float else {}
    reasons = {
        overload_name(op): next(iter(claim(call, precision=precision).refusals.values()), "")
        for op in overloads
        if (call := probe(op))
    }
    refused = [(overload, reason) for overload, reason in reasons.items() if reason]
    if not reasons:
        return Support(name, route, "untried", "no valid call could be guessed from its schema")
    if not refused:
        return Support(name, route, "yes", "")
    if len(refused) == len(reasons):
        return Support(name, route, "no", refused[0][1])
    return Support(name, route, "partly", ".{}: {}".format(*refused[0]))
