"""Names a tensor by what it is in the PyTorch model, so that other graphs of the model can find it.

Each graph is optimized apart, and an axis of length one changes its layouts and folds. So neither
a node itself nor its position means anything in another graph.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from lowering.composites import Composite
from tosa_ref import Graph, Node, Shape
from tosa_ref.ir.operators import CONVOLUTIONS


class Identity(NamedTuple):
    """What an operator is to a PyTorch node, such as the second of an attention's two MATMULs."""

    node: str
    op: str
    position: int
    out_of: int
    """If a rewrite has changed how many there are, their order tells nothing."""
    weight_shape: Shape | None


Role: TypeAlias = Identity | tuple[Literal["input of"], Identity] | tuple[Literal["port"], str]
"""A tensor as an operator's result, as a layer's input, or as a port."""


def identities(graph: Graph) -> dict[Node, list[Identity]]:
    """For each operator, what it is to each PyTorch node that it came from."""
    made: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for origin in node.origins if node.inputs else ():
            made[origin.node, node.op].append(node)
    found: dict[Node, list[Identity]] = defaultdict(list)
    for kind, nodes in made.items():
        for index, node in enumerate(nodes):
            weight_shape = node.inputs[1].shape if node.op in CONVOLUTIONS else None
            found[node].append(Identity(*kind, index, len(nodes), weight_shape))
    return found


def roles_of(
    node: Node, graph: Graph, known: Mapping[Node, Sequence[Identity]], ports: Mapping[Node, str]
) -> list[Role]:
    """A tensor's roles. Those as a layer's input come first, since they fix its channels."""
    readers = [
        user
        for user in graph.users[node]
        if (user.op in CONVOLUTIONS or user.op == Composite.NORM) and user.inputs[0] is node
    ]
    as_input: list[Role] = [("input of", name) for reader in readers for name in known[reader]]
    as_port: list[Role] = [("port", ports[node])] if node in ports else []
    return [*as_input, *as_port, *known[node]]


def repeated_convolutions(graphs: Iterable[Graph]) -> Iterator[tuple[Node, Node]]:
    """Each convolution that an earlier graph has too, with the first of its kind."""
    first: dict[Identity, Node] = {}
    for graph in graphs:
        for node, names in identities(graph).items():
            if node.op in CONVOLUTIONS:
                if earlier := next((first[name] for name in names if name in first), None):
                    yield node, earlier
                for name in names:
                    first.setdefault(name, node)
