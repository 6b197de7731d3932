"""The figures of a TOSA file, valid or not. Needs no torch."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

import tosa_ref
from tosa_ref import Graph, Node, Target, Variable, objection, requirements
from tosa_ref.interpreter.cost import macs
from tosa_ref.ir.operators import BOOKKEEPING, CONSTANTS, Op
from tosa_ref.ir.table import OPERATORS
from tosa_ref.ir.text import all_graphs, describe, layer_of, modules_of
from tosa_ref.spec.verifier import byte_size, everything, first_objection
from tosakit import backends
from tosakit.backends.backend import Estimates, known_backends
from tosakit.inspection.widths import Widths, layer_widths

_SHOWN_VALUES = 8


@dataclass(frozen=True)
class Inspected:
    """A file, with the target to check it against and its entry in a manifest, if any."""

    name: str
    size: int
    file: tosa_ref.File
    target: Target | None = None
    entry: dict[str, Any] | None = None
    compiler: str = ""
    """The name of the device's own compiler, which made the `estimates`."""
    estimates: Estimates | None = None
    device: str | None = None
    """The name of the device that runs it, if its program has several."""
    is_laid_out: bool = False
    """Whether its program knows the memory that it takes on its device."""

    @classmethod
    def of(
        cls, name: str, data: bytes | memoryview, target: Target | None = None, *rest: Any
    ) -> "Inspected":
        """`rest` are the fields after `target`. Of several devices, the best suited is checked."""
        file = tosa_ref.read(data, level="none")
        if not (isinstance(target, backends.Target) and target.companion):
            return cls(name, len(data), file, target, *rest)
        choices = (cls(name, len(data), file, own, *rest) for own in target.region_targets)
        return min(choices, key=lambda choice: len(choice.objections))

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for graph in all_graphs(self.file.graph) for node in graph.nodes]

    @cached_property
    def marks(self) -> dict[Node, str]:
        """Why each operator is refused, by the target or else by TOSA itself."""
        if not self.target and not self.file.fault:
            return {}
        target = self.target or everything(self.file.version)
        return {node: reason for node in self.nodes if (reason := objection(node, target))}

    @cached_property
    def layer_names(self) -> dict[Node, str]:
        """The layer that each operator's cost counts towards."""
        modules = modules_of(self.file.graph)
        return {node: layer_of(node, modules) for node in self.nodes if is_operator(node)}

    @cached_property
    def widths(self) -> dict[str, Widths]:
        return layer_widths(self.file.graph, self.layer_names)

    def layers(self) -> list[dict[str, Any]]:
        """The layers that cost anything, the costliest first. Without an NPU, cycles are None."""
        counts: Counter[str] = Counter()
        for node, name in self.layer_names.items():
            counts[name] += macs(node)
        cycles = self.estimates.layer_cycles if self.estimates else {}
        costs = Counter(cycles) or counts
        return [
            {"name": name, "cycles": cycles.get(name), "macs": counts[name]}
            for name, cost in costs.most_common()
            if cost
        ]

    @cached_property
    def summary(self) -> dict[str, Any]:
        file, graph, entry = self.file, self.file.graph, self.entry or {}
        scales = {
            port["name"]: {key: port[key] for key in ("scale", "zero_point")}
            for port in (*entry.get("inputs", ()), *entry.get("outputs", ()))
            if port["scale"] is not None
        }

        def port(name: str, node: Node) -> dict[str, Any]:
            dtype = f"{'u' * (name in graph.unsigned)}{node.dtype}"
            return {"name": name, "dtype": dtype, "shape": list(node.shape), **scales.get(name, {})}

        needs = None if file.fault else requirements(graph, file.version)
        counts = Counter(node.op for node in self.nodes if is_operator(node))
        return {
            "file": self.name,
            **({"device": self.device} if self.device else {}),
            "bytes": self.size,
            "version": file.declared_version,
            "needs": needs and str(needs),
            "profiles": needs and sorted(needs.profiles),
            "extensions": needs and sorted(needs.extensions),
            "inputs": [port(node.name, node) for node in graph.inputs],
            "outputs": list(map(port, graph.output_names, graph.outputs)),
            "operators": dict(counts.most_common()),
            "weight_bytes": sum(map(weight_bytes, self.nodes)),
            "macs": sum(map(macs, self.nodes)),
            "peak_live_bytes": peak_live_bytes(graph),
            **dict.fromkeys(compiler_keys()),
            **({self.compiler.lower(): self.estimates.figures} if self.estimates else {}),
            "verified": self.estimates and self.estimates.verified,
            "warnings": list(self.estimates.warnings) if self.estimates else [],
            "layers": self.layers(),
            "partial": bool(file.fault and not graph.outputs),
            "fault": file.fault and file.fault._asdict(),
            "check": self.target
            and {"target": str(self.target), "objections": [text for text, _ in self.objections]},
        }

    @cached_property
    def objections(self) -> list[tuple[str, Node | None]]:
        """All that the target has against the file, each with the operator to blame, if any."""
        if not (target := self.target):
            return []
        found: list[tuple[str, Node | None]]
        found = [(f"{describe(node)}: {reason}", node) for node, reason in self.marks.items()]
        if not found and (whole := first_objection(self.file.graph, target)):
            found.append((whole[1], None))
        if self.file.version != target.version:
            found.insert(0, (f"the file is TOSA {self.file.version}, not {target.version}", None))
        return found


def compiler_keys() -> list[str]:
    """The keys of a summary that can hold a device compiler's figures."""
    return [backend.compiler.lower() for backend in known_backends() if backend.compiler]


def is_operator(node: Node) -> bool:
    return node.op not in BOOKKEEPING


def weight_bytes(node: Node) -> int:
    if node.op != Op.CONST:
        return 0
    return (node.size + 1) // 2 if node.dtype.bits == 4 else byte_size(node)


def peak_live_bytes(graph: Graph) -> int:
    """The most that the entry block's tensors hold at once, in file order, constants aside."""
    last_use = {v: node for node in graph.nodes for v in (node, *node.operands)}
    outputs = set(graph.outputs)
    sizes = {n: byte_size(n) for n in graph.nodes if n.op not in CONSTANTS and n.results is None}
    live = peak = 0
    for node in graph.nodes:
        live += sizes.get(node, 0)
        peak = max(peak, live)
        done = {v for v in (node, *node.operands) if last_use[v] is node} - outputs
        live -= sum(sizes.get(v, 0) for v in done)
    return peak


def type_text(node: Node) -> str:
    return str(node.type) if node.results is None else f"({', '.join(map(str, node.results))})"


def attributes(node: Node) -> dict[str, str]:
    """The attributes that differ from their defaults, as short texts."""
    defaults = OPERATORS[node.op].attrs if node.op in OPERATORS else {}
    return {
        name: _value_text(value)
        for name, value in node.attrs.items()
        if not (isinstance(value, int | float | str) and value == defaults.get(name))
        if not isinstance(value, Graph)
    }


def _value_text(value: Any) -> str:
    match value:
        case np.ndarray():
            more = [f"... {value.size:,} values"] * (value.size > _SHOWN_VALUES)
            return f"[{', '.join([*map(str, value.flat[:_SHOWN_VALUES]), *more])}]"
        case tuple():
            return f"[{', '.join(map(str, value))}]"
        case Node() | Variable():
            return value.name
    return str(value)
