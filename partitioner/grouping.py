"""Groups claimed nodes into the fewest delegates that make no cycle."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import fx


@dataclass
class Stage:
    """Host nodes, and then the claimed nodes that can run once they have."""

    host: list[fx.Node] = field(default_factory=list)
    claimed: list[fx.Node] = field(default_factory=list)


def stages(graph: fx.Graph, claimed: Collection[fx.Node], host: Collection[fx.Node]) -> list[Stage]:
    """Each node runs as early as it can, which takes one delegate for each time that the worst
    path leaves a delegate for the host. No grouping can take fewer."""
    ready: dict[fx.Node, int] = {}
    found: dict[int, Stage] = defaultdict(Stage)
    last_effect = 0
    for node in graph.nodes:
        operands = [operand for operand in node.all_input_nodes if operand in ready]
        if node in claimed:
            ready[node] = max((ready[operand] for operand in operands), default=0)
            found[ready[node]].claimed.append(node)
        elif node in host:
            ready[node] = max((ready[v] + (v in claimed) for v in operands), default=0)
            if node.is_impure():
                # Random numbers must be drawn in the model's order.
                ready[node] = last_effect = max(ready[node], last_effect)
            found[ready[node]].host.append(node)
    return [found[index] for index in sorted(found)]
