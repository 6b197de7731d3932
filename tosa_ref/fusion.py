"""Groups of operators that run as one, giving the same bits and the same errors."""

from collections.abc import Callable, Container
from typing import NamedTuple

from tosa_ref.ir import Graph, Node
from tosa_ref.kernels import Kernel


class Task(NamedTuple):
    """`kernel(*values of operands)` is the value of `node`."""

    node: Node
    operands: tuple[Node, ...]
    kernel: Kernel


def fused(
    graph: Graph, bind: Callable[[Node], Kernel], opaque: Container[str]
) -> dict[Node, Task | None]:
    """The task that replaces each node's own, or None for a node that another's task covers."""
    return {}
