"""The widths in which each layer really runs, read from its TOSA operators."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

from tosa_ref import Graph, Node, Op
from tosa_ref.ir.operators import CONSTANTS, MOVEMENT, PRODUCTS
from tosa_ref.ir.text import all_graphs

# Constants that are narrower, or all equal, are not weights. They add values up or pick some out.
_LEAST_WEIGHT_BITS = 3


class Widths(NamedTuple):
    """The bits of integer activations and weights, and the float types."""

    activations: frozenset[int] = frozenset()
    weights: frozenset[int] = frozenset()
    floats: frozenset[str] = frozenset()
    of_products: bool = False
    """Whether they are what convolutions and matrix products read. If not, they are of results."""

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """Products do nearly all of the work, so their activations stand for the others."""
        every = list(parts)
        counted = [part for part in every if part.of_products and part.activations] or every
        return cls(
            frozenset(bits for part in counted for bits in part.activations),
            frozenset(bits for part in every for bits in part.weights),
            frozenset(name for part in every for name in part.floats),
            any(part.of_products for part in every),
        )

    @property
    def is_8_bit(self) -> bool:
        return not self.floats and self.activations | self.weights <= {8}

    def __str__(self) -> str:
        """Such as "a16 w8", or "a8-16 w4-8" for several layers."""
        integers = (
            letter + "-".join(map(str, sorted({min(bits), max(bits)})))
            for letter, bits in (("a", self.activations), ("w", self.weights))
            if bits
        )
        return " ".join([*integers, *sorted(self.floats)])


def layer_widths(graph: Graph, layer_names: Mapping[Node, str]) -> dict[str, Widths]:
    """By layer, in the order in which the layers start."""
    factors: dict[str, set[Node]] = {}
    results: dict[str, list[Node]] = defaultdict(list)
    for inner in all_graphs(graph):
        outputs = set(inner.outputs)
        for node in filter(layer_names.__contains__, inner.nodes):
            layer = layer_names[node]
            factors.setdefault(layer, set()).update(_factors(node))
            readers = {layer_names.get(user) for user in inner.users[node]}
            if node.results is None and (node in outputs or readers - {layer}):
                results[layer].append(node)
    found = {
        layer: Widths.joined([*_of_factors(own), *map(_of, results[layer])])
        for layer, own in factors.items()
    }
    return {layer: widths for layer, widths in found.items() if str(widths)}


def _of_factors(factors: set[Node]) -> Iterator[Widths]:
    """A target that cannot multiply a wide tensor multiplies its high and its low part."""
    high_parts = {low: high for low in factors if (high := _subtracted(low)) in factors}
    for factor in factors - set(high_parts.values()):
        if factor.op in CONSTANTS and factor.dtype.is_int:
            yield Widths(weights=_weight_bits(factor), of_products=True)
        elif high := high_parts.get(factor):
            yield Widths(frozenset({high.dtype.bits + factor.dtype.bits}), of_products=True)
        else:
            yield _of(factor)._replace(of_products=True)


def _subtracted(tensor: Node) -> Node | None:
    """If an integer tensor is what remains of a value, the part that was taken from that."""
    if tensor.op == Op.RESCALE and (difference := _source(tensor.inputs[0])).op == Op.SUB:
        taken = _source(difference.inputs[1])
        return _source(taken.inputs[0]) if taken.op == Op.RESCALE else None
    return None


def _factors(node: Node) -> list[Node]:
    """What a product multiplies, or the table of an embedding, which stands for such a product."""
    if node.op in PRODUCTS:
        return list(map(_source, node.inputs[:2]))
    is_embedding = node.op == Op.GATHER and node.shape[-1] > 1
    return [table] if is_embedding and (table := _source(node.inputs[0])).op in CONSTANTS else []


def _source(node: Node) -> Node:
    while node.op in MOVEMENT:
        node = node.inputs[0]
    return node


def _of(tensor: Node) -> Widths:
    if tensor.dtype.is_float:
        return Widths(floats=frozenset({str(tensor.dtype)}))
    return Widths(frozenset({tensor.dtype.bits} if tensor.dtype.is_int else ()))


def _weight_bits(constant: Node) -> frozenset[int]:
    """Weights of 5 bits are stored as int8, so the values tell the width and the type does not."""
    low, high = (int(constant.array.min()), int(constant.array.max())) if constant.size else (0, 0)
    bits = max(high, -1 - low).bit_length() + 1
    return frozenset({bits} if bits >= _LEAST_WEIGHT_BITS and low < high else ())
