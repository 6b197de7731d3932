"""What differs between two TOSA files. Needs no torch."""

import difflib
import zlib
from typing import Any

import numpy as np

from tosa_ref import Array, Node
from tosa_ref.ir.operators import CONSTANTS
from tosakit.inspection.summary import Inspected, attributes, compiler_keys, is_operator, type_text

_NOT_FIGURES = (
    "file",
    "operators",
    "profiles",
    "extensions",
    "check",
    "layers",
    "verified",
    "warnings",
    "partial",
)


def difference(old: Inspected, new: Inspected) -> dict[str, Any]:
    """The figures and operator counts that differ, as pairs, and a diff of the operators."""
    before, after = old.summary, new.summary
    ignored = {*_NOT_FIGURES, *compiler_keys()}
    counts = {
        op: [before["operators"].get(op, 0), after["operators"].get(op, 0)]
        for op in sorted({*before["operators"], *after["operators"]})
    }
    (old_lines, old_wiring), (new_lines, new_wiring) = _form(old), _form(new)
    return {
        "files": [old.name, new.name],
        "figures": {
            key: [before[key], after[key]]
            for key in before
            if key not in ignored and before[key] != after[key]
        },
        "operators": {op: pair for op, pair in counts.items() if pair[0] != pair[1]},
        "lines": list(difflib.unified_diff(old_lines, new_lines, lineterm="", n=1))[2:],
        "rewired": old_lines == new_lines and old_wiring != new_wiring,
    }


def _form(inspected: Inspected) -> tuple[list[str], list[list[int]]]:
    """A line for each operator, and what each reads.

    The lines hold no tensor names, because one new operator would renumber all that follow.
    """
    computed = [node for node in inspected.nodes if node.op not in CONSTANTS]
    position = {node: index for index, node in enumerate(computed)}
    outputs = inspected.file.graph.outputs
    lines = [_line(node) for node in computed if is_operator(node)]
    lines.append(f"return {', '.join(map(_operand, outputs))}")
    reads = [*(node.operands for node in computed), outputs]
    return lines, [[position.get(v, -1) for v in operands] for operands in reads]


def _line(node: Node) -> str:
    shown = attributes(node)
    for name, value in node.attrs.items():
        if isinstance(value, np.ndarray):
            shown[name] = _digest(value)
    arguments = [*map(_operand, node.inputs), *(f"{k}={v}" for k, v in shown.items())]
    return f"{type_text(node)} = {node.op}({', '.join(arguments)})"


def _operand(node: Node) -> str:
    return f"{node.type}{_digest(node.array)}" if node.op in CONSTANTS else str(node.type)


def _digest(array: Array) -> str:
    return f"#{zlib.crc32(array.tobytes()):08x}"
