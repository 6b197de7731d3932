"""Groups claimed nodes into the fewest delegates that make no cycle."""

from collections import defaultdict
from collections.abc import Mapping

from torch import fx

HOST = -1


def groups(graph: fx.Graph, places: Mapping[fx.Node, int]) -> list[tuple[int, list[fx.Node]]]:
    """The nodes that run together, with their place, in the order in which they run.

    A place is HOST or the index of a target. The places take turns in rounds, the host first and
    the first target last, and each node runs in the earliest round that it can. With one target,
    that takes a delegate for each time that the worst path leaves for the host. None takes
    fewer.
    """

    def turn(node: fx.Node) -> tuple[bool, int]:
        return places[node] != HOST, -places[node]

    rounds: dict[fx.Node, int] = {}
    found: dict[tuple[int, tuple[bool, int]], list[fx.Node]] = defaultdict(list)
    last_effect = 0
    for node in (node for node in graph.nodes if node in places):
        operands = (operand for operand in node.all_input_nodes if operand in rounds)
        rounds[node] = max((rounds[v] + (turn(v) > turn(node)) for v in operands), default=0)
        if places[node] == HOST and node.is_impure():
            # Random numbers must be drawn in the model's order.
            rounds[node] = last_effect = max(rounds[node], last_effect)
        found[rounds[node], turn(node)].append(node)
    return [(places[nodes[0]], nodes) for _, nodes in sorted(found.items())]
