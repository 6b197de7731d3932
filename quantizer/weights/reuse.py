"""Lets the graphs of one model use the same weights, which are large and slow to round."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from lowering.build import rebuilt
from quantizer.identities import repeated_convolutions
from quantizer.weights.rounding import IntegerWeights
from tosa_ref import Graph, Node, Op


class RoundedWeights:
    """Remembers each convolution's latest integer weights, for any recipe that would give the same.

    Where several of the `graphs` have the same layer, they get the integers of the first.
    """

    def __init__(self, graphs: Sequence[Graph] = ()) -> None:
        self._latest: dict[Node, tuple[Hashable, IntegerWeights]] = {}
        self._first = {
            conv: first
            for conv, first in repeated_convolutions(graphs if len(graphs) > 1 else ())
            if all(map(_equal_constants, conv.inputs[1:], first.inputs[1:]))
        }

    def get(
        self, conv: Node, conditions: Hashable, rounded: Callable[[], IntegerWeights]
    ) -> IntegerWeights:
        """The known weights for these `conditions`, such as the input's scale, or else new ones."""
        for known in (self._latest.get(self._first.get(conv, conv)), self._latest.get(conv)):
            if known and known[0] == conditions:
                return known[1]
        self._latest[conv] = conditions, rounded()
        return self._latest[conv][1]


def with_weights_of(earlier: Iterable[Graph], graph: Graph) -> Graph:
    """The graph with the earlier ones' arrays in place of its own copies of the same weights."""
    pairs = (
        (c.inputs[1], first.inputs[1]) for c, first in repeated_convolutions([*earlier, graph])
    )
    shared = {
        own: replace(own, attrs=first.attrs)
        for own, first in pairs
        if own in graph.users and _equal_constants(own, first)
    }
    return graph.mapped(lambda node, inputs: shared.get(node) or rebuilt(node, inputs))


def _equal_constants(a: Node, b: Node) -> bool:
    return (
        a.op == b.op == Op.CONST
        and a.attrs.keys() == b.attrs.keys()
        and all(v is b.attrs[k] or np.array_equal(v, b.attrs[k]) for k, v in a.attrs.items())
    )
