"""The choices that give parts of a model more bits than their default."""

from typing import Literal, NamedTuple, TypeAlias

from tosa_ref import Node, Op


class Widen(NamedTuple):
    """One choice. It names a PyTorch node, so it also holds for another trace of the same model."""

    part: Literal["activations", "weights", "gate", "output", "sum"]
    """What gets 16 bits: what the layer reads, its weights, its gate's table, or its port.

    A sum gets 32 bits, on a device where it would otherwise be narrowed.
    """
    name: str


Widened: TypeAlias = frozenset[Widen]


def name_of(node: Node) -> str:
    """The name of the PyTorch node that an operator or an input stands for, if there is one."""
    return node.name if node.op == Op.INPUT else next((o.node for o in node.origins), "")
