"""The widths in which each layer really runs, read from its TOSA operators."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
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
        """Products do nearly all of the work, so where there are any, only their activations count."""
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
    found: dict[str, list[Widths]] = defaultdict(list)
    weight_bits = cache(_weight_bits)
    for inner in all_graphs(graph):
        outputs = set(inner.outputs)
        for node in filter(layer_names.__contains__, inner.nodes):
            layer = layer_names[node]
            if factors := _factors(node):
                for operand in factors:
                    is_weight = operand.op in CONSTANTS and operand.dtype.is_int
                    own = Widths(weights=weight_bits(operand)) if is_weight else _of(operand)
                    found[layer].append(own._replace(of_products=True))
            elif node.results is None:
                readers = {layer_names.get(user) for user in inner.users[node]}
                if node in outputs or readers - {layer}:
                    found[layer].append(_of(node))
    return {name: widths for name, own in found.items() if str(widths := Widths.joined(own))}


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
