"""Equal forms for operators that an Ethos-U lacks."""

from tosa_ref import Node, Target


def equivalent(node: Node, target: Target) -> Node | None:
    return None
