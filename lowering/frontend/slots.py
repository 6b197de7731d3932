"""What each placeholder of an exported program stands for."""

from typing import Any

from torch import fx
from torch.export import ExportedProgram


def input_slots(program: ExportedProgram) -> list[tuple[fx.Node, Any]]:
    """Each placeholder, with its entry in the program's signature."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return list(zip(placeholders, program.graph_signature.input_specs))


def stored_values(program: ExportedProgram) -> dict[Any, Any]:
    """The parameters, buffers and constants, by the `target` of their slots."""
    return {**program.state_dict, **program.constants}
