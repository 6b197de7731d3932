"""Spans: runs of PyTorch operators that compute one tensor from one other, and from constants.

Some spans have an integer form only as a whole. What a span computes is found by running PyTorch's
own operators, so it does not matter how a model spells it.
"""

import heapq
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lowering.frontend.torch_private import is_random, mutates, packet_of

_MAX_OPERATORS = 48


@dataclass(frozen=True)
class Span:
    source: fx.Node
    nodes: tuple[fx.Node, ...]
    """In order. The last is the result."""
    constants: Mapping[fx.Node, Any]

    def run(self, x: torch.Tensor, skipped: Collection[Any] = ()) -> dict[fx.Node, Any]:
        """Each node's result, for one value of the source. `skipped` operators do nothing."""
        known: dict[fx.Node, Any] = {self.source: x}
        for node in self.nodes:
            args: Any
            args, kwargs = fx.map_arg(
                (node.args, node.kwargs), lambda v: known[v] if v in known else self.constants[v]
            )
            assert callable(node.target)
            with torch.no_grad():
                is_skipped = packet_of(node) in skipped
                known[node] = args[0] if is_skipped else node.target(*args, **kwargs)
        return known

    @property
    def is_closed(self) -> bool:
        """Whether nothing outside reads any of its tensors but the result."""
        inside = set(self.nodes)
        return all(inside.issuperset(node.users) for node in self.nodes[:-1])


def spans_ending_at(
    result: fx.Node, constants: Mapping[fx.Node, Any], positions: Mapping[fx.Node, int]
) -> Iterator[Span]:
    """Each span that has this result, from the shortest up."""
    inside: list[fx.Node] = []
    seen, frontier = {result}, [(-positions[result], result)]
    while frontier and len(inside) < _MAX_OPERATORS:
        _, node = heapq.heappop(frontier)
        if node.op != "call_function" or is_random(node.target) or mutates(node.target):
            return
        inside.append(node)
        for operand in node.all_input_nodes:
            if operand not in constants and operand not in seen:
                seen.add(operand)
                heapq.heappush(frontier, (-positions[operand], operand))
        if len(frontier) == 1 and isinstance(frontier[0][1].meta.get("val"), torch.Tensor):
            yield Span(frontier[0][1], tuple(reversed(inside)), constants)
