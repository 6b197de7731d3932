"""Chooses the operators that share one loop, so that the values between them are never stored."""

from collections.abc import Container
from dataclasses import dataclass, field

from tosa_ref import Graph, Node, Op
from tosa_ref.ir.operators import ELEMENTWISE, MOVEMENT, PRODUCTS, REDUCTIONS
from tosakit.codegen.tensors import Tensor, dense_strides, nested

RESHAPES = frozenset({Op.RESHAPE, Op.IDENTITY})
FOLDS = frozenset({*REDUCTIONS, Op.ARGMAX})
_FUSIBLE = frozenset({*ELEMENTWISE, *RESHAPES, Op.RESCALE})
# A loop keeps on the stack what does not fit in registers, and a microcontroller has little.
_MOST_MEMBERS = 64


@dataclass(eq=False)
class Group:
    """Elementwise operators, with products before them or a reduction after them, or neither."""

    members: list[Node]
    """In the order of execution. Only the last one's result is stored."""
    periods: set[int] = field(default_factory=set)
    """The counts of elements at which an operand may need a loop to end."""
    product: Node | None = None
    """One of its products. Any others have the same windows, as a layer in several parts does."""

    def admits(self, periods: set[int], product: Node | None) -> bool:
        periods = periods | self.periods
        if product and self.members[-1].op in FOLDS:
            return False
        if product and self.product and _windows(product) != _windows(self.product):
            return False
        if product := product or self.product:
            # A product gives whole pixels, so nothing may end a loop within one.
            if any(1 < period < product.shape[-1] for period in periods):
                return False
            periods.add(product.shape[-1])
        return nested(periods) and len(self.members) < _MOST_MEMBERS


def groups(graph: Graph, constants: Container[Node]) -> dict[Node, Group]:
    """The group of each node that is in one."""
    outputs = set(graph.outputs)
    narrowest = {
        _narrowest_after(node, graph, constants): node
        for node in graph.nodes
        if node.op in PRODUCTS
    }
    found: dict[Node, Group] = {}
    for node in reversed(graph.nodes):
        if node in constants or not (
            node.op in _FUSIBLE or node.op in PRODUCTS or node.op in FOLDS
        ):
            continue
        product, periods = node if node.op in PRODUCTS else narrowest.get(node), _periods(node)
        readers = {found.get(user) if _takes_in(user, node) else None for user in graph.users[node]}
        group = readers.pop() if len(readers) == 1 else None
        if (
            group
            and node not in outputs
            and node.op not in FOLDS
            and group.admits(periods, product)
        ):
            group.members.insert(0, node)
        else:
            group = Group([node])
        group.periods |= periods
        if product and group.admits(set(), product):
            group.product = product
        found[node] = group
    return found


def _windows(product: Node) -> tuple[object, ...]:
    attrs = {
        name: value for name, value in product.attrs.items() if name not in ("weight_zp", "b_zp")
    }
    return product.op, product.inputs[0], product.inputs[1].shape, attrs


def _takes_in(user: Node, node: Node) -> bool:
    return user.op in FOLDS or (user.op in _FUSIBLE and user.size == node.size)


def _narrowest_after(product: Node, graph: Graph, constants: Container[Node]) -> Node:
    """Where to store a product's result, if it cannot join the loop that reads it."""
    best = node = product
    while len(graph.users[node]) == 1 and node not in graph.outputs:
        (user,) = graph.users[node]
        if user.op not in _FUSIBLE or any(
            x is not node and x not in constants for x in user.inputs
        ):
            break
        if user.size != node.size:
            break
        node = user
        best = node if node.dtype.bits <= best.dtype.bits else best
    return best


def _periods(node: Node) -> set[int]:
    if node.op in PRODUCTS:
        return set()
    periods = {node.shape[-1]} if node.attrs.get("per_channel") else set()
    for x in node.inputs:
        shape = node.shape if node.op in ELEMENTWISE else x.shape
        if node.op in FOLDS or _may_be_strided(x):
            periods.update(dense_strides(shape))
        else:
            periods |= Tensor.new(x.dtype, x.shape).broadcast(shape).periods
    return periods


def _may_be_strided(node: Node) -> bool:
    while node.op in RESHAPES:
        node = node.inputs[0]
    return node.op in MOVEMENT or node.op == Op.RESULT
