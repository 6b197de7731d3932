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
from tosa_ref.ir.text import all_graphs, describe
from tosa_ref.spec.verifier import byte_size, everything, first_objection
from tosakit.runtime.bundle import Bundle

_SHOWN_VALUES = 8


@dataclass(frozen=True)
class Inspected:
    """A file, with the target to check it against and its entry in a manifest, if any."""

    name: str
    size: int
    file: tosa_ref.File
    target: Target | None = None
    entry: dict[str, Any] | None = None

    @classmethod
    def of(
        cls,
        name: str,
        data: bytes | memoryview,
        target: Target | None = None,
        entry: dict[str, Any] | None = None,
    ) -> "Inspected":
        return cls(name, len(data), tosa_ref.read(data, level="none"), target, entry)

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
            "vela": entry.get("vela", {}).get("figures"),
            "fault": file.fault and file.fault._asdict(),
            "check": self.target
            and {"target": str(self.target), "objections": self._objections(self.target)},
        }

    def _objections(self, target: Target) -> list[str]:
        found = [f"{describe(node)}: {reason}" for node, reason in self.marks.items()]
        if not found and (whole := first_objection(self.file.graph, target)):
            found.append(whole[1])
        if self.file.version != target.version:
            found.insert(0, f"the file is TOSA {self.file.version}, not {target.version}")
        return found


def delegates_of(saved: Bundle, target: Target | None = None) -> list[Inspected]:
    """The files of the example's shape, and then those of each variant."""
    return [
        Inspected.of(entry["file"], saved.files[entry["file"]], target, entry)
        for member in (saved, *saved.variants.values())
        for entry in member.manifest["delegates"]
    ]


def layer_errors(saved: Bundle) -> list[dict[str, Any]]:
    """The rows of the error report. A figure that is not finite is a text, such as "inf"."""
    return [
        {key: value["float"] if isinstance(value, dict) else value for key, value in row.items()}
        for row in saved.manifest["errors"] or ()
    ]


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
