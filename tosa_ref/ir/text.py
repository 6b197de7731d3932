"""The text form of nodes and graphs."""

from collections.abc import Container
from typing import Any

import numpy as np

from tosa_ref.ir.nodes import Graph, Node, Origin, Variable
from tosa_ref.ir.operators import CONSTANTS, Op
from tosa_ref.ir.table import OPERATORS

_SHOWN_VALUES = 6
# A damaged file may hold a name of any length.
_SHOWN_CHARACTERS = 200


def printable(text: str) -> str:
    """Text from a file, with its control characters escaped."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def label(op: str, name: str, origins: tuple[Origin, ...]) -> str:
    """How an error names an operator: `CONV2D 'layer1.0.conv1' (resnet.py:92)`."""
    origin = origins[0] if origins else Origin("")
    words = [op]
    if title := origin.module or name or origin.node:
        words.append(repr(title[:_SHOWN_CHARACTERS]))
    if origin.module and name:
        words.append(f"giving {name[:_SHOWN_CHARACTERS]!r}")
    if origin.file:
        words.append(f"({printable(origin.file)}:{origin.line})")
    return " ".join(words)


def layer_name(origin: Origin, modules: Container[str]) -> str:
    """The module's path, or the PyTorch node's name for an operator outside any submodule.

    A call of `F.linear` beside a module named `linear` becomes "linear()".
    """
    return origin.module or origin.node + "()" * (origin.node in modules)


def layer_of(node: Node, modules: Container[str]) -> str:
    """The layer that an operator's costs count towards. With no origin, it is its own layer."""
    return layer_name(node.origins[0], modules) if node.origins else node.name


def modules_of(graph: Graph) -> set[str]:
    """The paths of the modules that a graph's operators came from."""
    nodes = (node for inner in all_graphs(graph) for node in inner.nodes)
    return {origin.module for node in nodes for origin in node.origins if origin.module}


def describe(node: Node) -> str:
    return label(node.op, node.name, node.origins)


def subgraphs(node: Node) -> list[Graph]:
    if node.results is None:
        return []
    return [value for value in node.attrs.values() if isinstance(value, Graph)]


def all_graphs(graph: Graph) -> list[Graph]:
    """A graph and every graph inside it, each once."""
    graphs, seen = [graph], {graph}
    for outer in graphs:
        for node in outer.nodes:
            for inner in subgraphs(node):
                if inner not in seen:
                    seen.add(inner)
                    graphs.append(inner)
    return graphs


def listing(graph: Graph) -> str:
    """One line for each operator, with its type, attributes other than defaults, and origins."""
    graphs = all_graphs(graph)
    titles = {inner: f"@graph{i}" if i else "@main" for i, inner in enumerate(graphs)}
    return "\n\n".join(_block(inner, titles) for inner in graphs)


def _block(graph: Graph, titles: dict[Graph, str]) -> str:
    names = {
        node: f"%{printable(node.name) if node.name and node.results is None else index}"
        for index, node in enumerate(graph.nodes)
    }

    def show(value: Any) -> str:
        match value:
            case Node():
                return names[value]
            case Graph():
                return titles[value]
            case Variable():
                return repr(value.name)
            case np.ndarray():
                first = ", ".join(map(str, value.flat[:_SHOWN_VALUES]))
                return f"[{first}{', ...' if value.size > _SHOWN_VALUES else ''}]"
            case tuple():
                return f"[{', '.join(map(str, value))}]"
        return printable(str(value))

    ports = ", ".join(f"{names[node]}: {node.type}" for node in graph.inputs)
    lines = [f"{titles[graph]}({ports}):"]
    outputs = set(graph.outputs)
    for node in graph.nodes:
        # A constant without users is a zero point or a shape, which its operator's line shows.
        folded = node.op in CONSTANTS and not graph.users[node] and node not in outputs
        if node.op == Op.INPUT or folded:
            continue
        defaults = OPERATORS[node.op].attrs if node.op in OPERATORS else {}
        arguments = [names[operand] for operand in node.inputs] + [
            f"{name}={show(value)}"
            for name, value in node.attrs.items()
            if not (isinstance(value, int | float | str) and value == defaults.get(name))
        ]
        type_ = node.type if node.results is None else f"({', '.join(map(str, node.results))})"
        origins = "; ".join(map(_origin, node.origins))
        line = f"  {names[node]}: {type_} = {node.op}({', '.join(arguments)})"
        lines.append(f"{line}  # {origins}" if origins else line)
    lines.append(f"  return {', '.join(names[node] for node in graph.outputs)}")
    return "\n".join(lines)


def _origin(origin: Origin) -> str:
    place = f"{origin.file}:{origin.line}" if origin.file else ""
    return printable(" ".join(filter(None, (origin.node, origin.op, origin.module, place))))
