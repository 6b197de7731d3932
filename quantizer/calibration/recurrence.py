"""Finds the tensors that play the same part in each step of an unrolled loop.

With one range for all of them, the steps get equal scales, biases and tables, which are then stored
once. Otherwise those would take several times the room of the weights.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from quantizer.tuning import TUNING
from tosa_ref import Graph, Node, Op
from tosa_ref.ir.operators import CONVOLUTIONS

# What a use of a layer stores for each output channel: a bias, a multiplier and a shift.
_BYTES_PER_CHANNEL = 10


class _Part(NamedTuple):
    """A tensor's part is the path to it from the nearest repeated layer."""

    distance: int
    path: int


def same_in_each_step(graph: Graph) -> list[list[Node]]:
    """Groups of two or more tensors."""
    repeated = _repeated_layers(graph)
    paths: dict[Hashable, int] = {}
    parts: dict[Node, _Part] = {}
    siblings = Counter[Hashable]()

    def part(distance: int, *path: Hashable) -> _Part:
        return _Part(distance, paths.setdefault(path, len(paths)))

    for node in graph.nodes:
        readers = [x for x in graph.users[node] if x in repeated and x.inputs[0] is node]
        operands = [(parts[x], at, x) for at, x in enumerate(node.inputs) if x in parts]
        if node in repeated:
            parts[node] = part(0, "result", node.inputs[1], node.shape)
        elif readers and node.op != Op.CONST:
            # It counts as far from the layers that made it, so that later paths prefer others.
            parts[node] = part(len(graph.nodes), "input", readers[0].inputs[1], node.shape)
        elif operands:
            nearest, at, source = min(operands, key=lambda each: (each[0].distance, each[1]))
            weights = node.inputs[1] if node.op in CONVOLUTIONS else None
            step = node.op, at, node.shape, node.attrs.get("start"), weights
            siblings[source, step] += 1
            parts[node] = part(nearest.distance + 1, nearest.path, step, siblings[source, step])
    groups = defaultdict(list)
    for node, (_, path) in parts.items():
        groups[path].append(node)
    return [group for group in groups.values() if len(group) > 1]


def _repeated_layers(graph: Graph) -> set[Node]:
    """The convolutions whose weights have so many uses that their scales matter."""
    uses = defaultdict(list)
    for node in graph.nodes:
        if node.op in CONVOLUTIONS and node.inputs[1].op == Op.CONST:
            uses[node.inputs[1]].append(node)
    return {
        node
        for weights, own in uses.items()
        if len(own) >= TUNING.least_steps_for_one_range
        and len(own) * own[0].shape[-1] * _BYTES_PER_CHANNEL
        >= TUNING.least_share_for_one_range * weights.size
        for node in own
    }
