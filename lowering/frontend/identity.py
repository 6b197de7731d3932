"""Gives a node the same name in each trace of a model, so that variants can be matched by name.

Export numbers nodes as they come. One operator more or less at some shape, such as a
`contiguous` that an axis of length one makes needless, shifts the names of all that follow.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import count

from torch import fx

from lowering.frontend.origins import origin


def align_names(
    graphs: Sequence[fx.Graph], earlier: Mapping[Hashable, str] = {}
) -> dict[Hashable, str]:
    """Rename operators in place. The first graph keeps its names, and no name has two meanings.

    It gives the names, so that a later call can go on from them as `earlier`.
    """
    names, taken = dict(earlier), set(earlier.values())
    operands = {n.name for graph in graphs for n in graph.nodes if n.op != "call_function"}
    for graph in graphs:
        occurrences: Counter[Hashable] = Counter()
        for node in (node for node in graph.nodes if node.op == "call_function"):
            place = origin(node)[1:], getattr(node.meta.get("val"), "ndim", None)
            occurrences[place] += 1
            identity = place, occurrences[place]
            if identity not in names:
                candidates = (f"{node.name}_v{n}" if n else node.name for n in count())
                names[identity] = next(
                    name for name in candidates if name not in taken and name not in operands
                )
                taken.add(names[identity])
            node.name = names[identity]
    return names
