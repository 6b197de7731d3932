"""Graphs as boxes for the page to draw. A box `reads` the boxes that give its operands."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tosa_ref import Graph, Node
from tosa_ref.interpreter.cost import macs
from tosa_ref.ir.operators import CONSTANTS, INDEXING, MOVEMENT, POOLS, PRODUCTS, REDUCTIONS, Op
from tosa_ref.ir.text import all_graphs
from tosakit.inspection.program import InspectedProgram
from tosakit.inspection.report.folding import Item, fold
from tosakit.inspection.summary import Inspected, attributes, type_text
from tosakit.runtime.fallbacks import place_text

Place: TypeAlias = tuple[int, int]
"""The position of a drawing, and of an item in it."""

_FAMILIES = {
    "product": PRODUCTS,
    "reduce": {*POOLS, *REDUCTIONS, Op.ARGMAX},
    "move": {*MOVEMENT, *INDEXING, Op.CONCAT, Op.PAD, Op.CONST},
    "convert": {Op.RESCALE, Op.CAST},
    "port": {Op.INPUT},
}
_FAMILY = {op: family for family, ops in _FAMILIES.items() for op in ops}
_ROLES = {
    "cond_graph": "condition",
    "body_graph": "body",
    "then_graph": "then branch",
    "else_graph": "else branch",
}


@dataclass
class Drawing:
    title: str
    items: list[Item]
    """The boxes, with operands before their readers, and then the blocks that hold them."""
    file: int | None = None
    """The position of its TOSA file in the program."""
    boxes: dict[Node, int] = field(default_factory=dict)
    hosted: dict[int, int] = field(default_factory=dict)
    """In a program's drawing, the box of each node of the host's graph that has one."""


def file_drawings(
    inspected: Inspected, file: int, classes: Mapping[str, str], first: int
) -> Iterator[Drawing]:
    """One for the entry block, and one for each branch or loop body, numbered from `first`."""
    graphs = all_graphs(inspected.file.graph)
    numbers = {graph: number for number, graph in enumerate(graphs, first)}
    titles = {graphs[0]: " on ".join(filter(None, [inspected.name, inspected.device]))}
    for node in inspected.nodes:
        for role, inner in _inner_graphs(node):
            owner = node.origins[0].node if node.origins else node.name or node.op
            titles.setdefault(inner, f"{inspected.name}: {role} of {owner}")
    for graph in graphs:
        boxes, positions = _boxes(graph, inspected, numbers)
        yield Drawing(titles[graph], fold(boxes, classes), file, positions)


def _inner_graphs(node: Node) -> list[tuple[str, Graph]]:
    return [(_ROLES[name], graph) for name, graph in node.attrs.items() if name in _ROLES]


def _boxes(
    graph: Graph, inspected: Inspected, numbers: dict[Graph, int]
) -> tuple[list[Item], dict[Node, int]]:
    boxes: list[Item] = []
    position: dict[Node, int] = {}
    outputs = set(graph.outputs)
    for node in graph.nodes:
        if node.op == Op.RESULT:
            position[node] = position[node.inputs[0]]
        elif node.op not in CONSTANTS or node in outputs or node in inspected.marks:
            position[node] = len(boxes)
            origin = node.origins[0] if node.origins and node.op != Op.INPUT else None
            constants = (operand for operand in node.inputs if operand not in position)
            boxes.append(
                {
                    "op": node.op,
                    "label": (origin and _pytorch_operators(node)) or node.name,
                    "module": origin and origin.module,
                    "layer": inspected.layer_names.get(node),
                    "type": type_text(node),
                    "family": _FAMILY.get(node.op, "math"),
                    "macs": macs(node),
                    "reads": [position[v] for v in node.operands if v in position],
                    "facts": {"tensor": node.name, **attributes(node)},
                    "constants": [[str(v.type), attributes(v)["value"]] for v in constants],
                    "origins": [
                        [o.node, o.op, o.module, place_text(o.file, o.line)] for o in node.origins
                    ],
                    "opens": [[role, numbers[inner]] for role, inner in _inner_graphs(node)],
                    "fault": inspected.marks.get(node),
                }
            )
    names = graph.output_names or [str(index) for index in range(len(graph.outputs))]
    for name, node in zip(names, graph.outputs):
        boxes.append(_box("OUTPUT", name, str(node.type), [position[node]]))
    if (fault := inspected.file.fault) and not graph.outputs:
        stop = _box("FAULT", "reading stopped here", "", [len(boxes) - 1] if boxes else [])
        boxes.append({**stop, "fault": fault.message})
    return boxes, position


def _pytorch_operators(node: Node) -> str:
    """Such as "conv2d, batch_norm", for those that the node does the work of."""
    names = (origin.op.split(".")[:2][-1] for origin in node.origins)
    return ", ".join(dict.fromkeys(filter(None, names)))


def _box(op: str, label: str, type_: str, reads: list[int], family: str = "port") -> Item:
    return {"op": op, "label": label, "type": type_, "family": family, "reads": reads}


def program_drawing(program: InspectedProgram, delegate_drawings: list[int]) -> Drawing:
    """The delegates, and the host's operators between them. Those name their `fallback`."""
    saved, manifest = program.saved, program.saved.manifest
    # Calls of one operator from one line are listed in the order in which they run.
    fallbacks: dict[tuple[Any, ...], deque[int]] = defaultdict(deque)
    for index, row in enumerate(manifest["fallbacks"]):
        fallbacks[_host_name(row["op"]), row["module"], row["file"], row["line"]].append(index)
    tensors = (spec for spec in manifest["signature"]["inputs"] if "name" in spec)
    inputs = iter([*tensors, *manifest["state"]])
    boxes: list[Item] = []
    givers: list[list[int]] = []
    hosted = {}
    for position, entry in enumerate(saved.host_graph):
        operands = nodes_in([entry.get("args"), entry.get("kwargs")])
        reads = sorted({box for operand in operands for box in givers[operand]})
        if entry["kind"] == "constant" or entry.get("operator") == "operator.getitem":
            givers.append(reads)
            continue
        givers.append([len(boxes)])
        hosted[position] = len(boxes)
        if entry["kind"] == "input":
            spec = next(inputs)
            type_ = f"{spec['dtype']}{list(spec['shape'])}" if "dtype" in spec else "state"
            boxes.append(_box(Op.INPUT, spec["name"], type_, reads))
        elif entry["kind"] == "output":
            boxes.append(_box("OUTPUT", "results", "", reads))
        elif entry["kind"] == "delegate":
            index = entry["index"]
            file = manifest["delegates"][index]["file"]
            device = program.devices[saved.delegate_devices[index]]
            role = (device["role"] or "delegate").upper()
            family = "processor" if device["role"] == "processor" else "product"
            box = _box(role, file, device["name"] if device["role"] else "", reads, family)
            boxes.append(box | {"delegate": index, "opens": [[file, delegate_drawings[index]]]})
        else:
            op = _host_name(entry["operator"])
            module, file, line = entry.get("source", ("", "", 0))
            box = _box(op, module or place_text(file, line), "host", reads, "host")
            box["origins"] = [["", op, module, place_text(file, line)]]
            box["facts"] = {"reason": "it only joins other steps"}
            if waiting := fallbacks[op, module, file, line]:
                box["fallback"] = waiting.popleft()
                box["facts"]["reason"] = manifest["fallbacks"][box["fallback"]]["reason"]
            boxes.append(box)
    return Drawing("Delegates and host", boxes, hosted=hosted)


def _host_name(operator: str) -> str:
    """An operator's name, which the list of fallbacks and the host graph spell differently."""
    name = operator.removeprefix("higher_order.").removeprefix("operator.")
    return "aten.reshape.default" if name == "aten.view.default" else name


def nodes_in(stored: Any) -> Iterator[int]:
    if isinstance(stored, dict) and isinstance(stored.get("node"), int):
        yield stored["node"]
    elif isinstance(stored, dict | list):
        for item in stored.values() if isinstance(stored, dict) else stored:
            yield from nodes_in(item)
