"""Graphs as boxes for the page to draw. A box `reads` the boxes that give its operands."""

from collections.abc import Iterator
from typing import Any

from tosa_ref import Graph, Node
from tosa_ref.interpreter.cost import macs
from tosa_ref.ir.operators import CONSTANTS, INDEXING, MOVEMENT, POOLS, PRODUCTS, REDUCTIONS, Op
from tosa_ref.ir.text import all_graphs
from tosakit.inspection.report.layout import Box, laid_out
from tosakit.inspection.summary import Inspected, attributes, type_text
from tosakit.runtime.bundle import Bundle

_FAMILIES = {
    "product": PRODUCTS,
    "reduce": {*POOLS, *REDUCTIONS, Op.ARGMAX},
    "move": {*MOVEMENT, *INDEXING, Op.CONCAT, Op.PAD, Op.CONST},
    "convert": {Op.RESCALE, Op.CAST},
    "port": {Op.INPUT},
}
_FAMILY = {op: family for family, ops in _FAMILIES.items() for op in ops}


def file_drawings(inspected: Inspected, index: int) -> Iterator[dict[str, Any]]:
    """One for the entry block, and one for each branch or loop body."""
    graphs = all_graphs(inspected.file.graph)
    titles = {
        g: f"{inspected.name} @graph{i}" if i else inspected.name for i, g in enumerate(graphs)
    }
    for graph, title in titles.items():
        yield {"title": title, "file": index, **laid_out(_boxes(graph, inspected, titles))}


def _boxes(graph: Graph, inspected: Inspected, titles: dict[Graph, str]) -> list[Box]:
    boxes: list[Box] = []
    position: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op == Op.RESULT:
            position[node] = position[node.inputs[0]]
        elif node.op not in CONSTANTS or node in graph.outputs or node in inspected.marks:
            position[node] = len(boxes)
            facts = {"tensor": node.name, "result": type_text(node)}
            if count := macs(node):
                facts["MACs"] = f"{count:,}"
            boxes.append(
                {
                    "op": node.op,
                    "label": next((o.module for o in node.origins if o.module), node.name),
                    "type": type_text(node),
                    "family": _FAMILY.get(node.op, "math"),
                    "reads": [position[v] for v in node.operands if v in position],
                    "facts": facts | attributes(node),
                    "constants": [
                        [str(v.type), attributes(v)["value"]]
                        for v in node.inputs
                        if v not in position
                    ],
                    "origins": [origin._asdict() for origin in node.origins],
                    "opens": [titles[v] for v in node.attrs.values() if isinstance(v, Graph)],
                    "fault": inspected.marks.get(node),
                }
            )
    names = graph.output_names or [str(index) for index in range(len(graph.outputs))]
    for name, node in zip(names, graph.outputs):
        boxes.append(_port("OUTPUT", name, str(node.type), [position[node]]))
    if (fault := inspected.file.fault) and not graph.outputs:
        stop = _port("FAULT", "reading stopped here", "", [len(boxes) - 1] if boxes else [])
        boxes.append({**stop, "fault": fault.message})
    return boxes


def _port(op: str, name: str, type_: str, reads: list[int]) -> Box:
    return {"op": op, "label": name, "type": type_, "family": "port", "reads": reads}


def program_drawing(saved: Bundle) -> dict[str, Any]:
    """The delegates, and the host's operators between them."""
    manifest = saved.manifest
    reasons = {(f["op"], f["module"], f["line"]): f["reason"] for f in manifest["fallbacks"]}
    tensors = (spec for spec in manifest["signature"]["inputs"] if "name" in spec)
    inputs = iter([*tensors, *manifest["state"]])
    boxes: list[Box] = []
    givers: list[list[int]] = []
    for entry in saved.host_graph:
        operands = _nodes_in([entry.get("args"), entry.get("kwargs")])
        reads = sorted({box for operand in operands for box in givers[operand]})
        if entry["kind"] == "constant" or entry.get("operator") == "operator.getitem":
            givers.append(reads)
            continue
        givers.append([len(boxes)])
        if entry["kind"] == "input":
            spec = next(inputs)
            type_ = f"{spec['dtype']}{list(spec['shape'])}" if "dtype" in spec else "state"
            boxes.append(_port(Op.INPUT, spec["name"], type_, reads))
        elif entry["kind"] == "output":
            boxes.append(_port("OUTPUT", "results", "", reads))
        elif entry["kind"] == "delegate":
            file = manifest["delegates"][entry["index"]]["file"]
            box = _port("DELEGATE", file, manifest["target"], reads)
            boxes.append({**box, "family": "product", "opens": [file]})
        else:
            op = entry["operator"].removeprefix("higher_order.")
            module, file, line = entry.get("source", ("", "", 0))
            reason = reasons.get((op, module, line), "it only joins other steps")
            origin = {"op": op, "module": module, "file": file, "line": line}
            details = {"family": "host", "facts": {"reason": reason}, "origins": [origin]}
            boxes.append({**_port(op, module, "host", reads), **details})
    return {"title": "Delegates and host", "file": None, **laid_out(boxes)}


def _nodes_in(stored: Any) -> Iterator[int]:
    if isinstance(stored, dict) and isinstance(stored.get("node"), int):
        yield stored["node"]
    elif isinstance(stored, dict | list):
        for item in stored.values() if isinstance(stored, dict) else stored:
            yield from _nodes_in(item)
