"""The rewrite rules, and the two orders in which they run."""

from lowering.build import in_subgraphs
from lowering.passes.expansions import expand_early
from lowering.passes.rewrite import RuleSet, rewrite
from lowering.passes.rules import algebra, folding, layout, movement, picking
from tosa_ref import Graph, Target

_EXACT = RuleSet(algebra.rules, movement.rules)
_ALL = RuleSet(_EXACT, movement.sinking, picking.rules, folding.rules)


def optimize(graph: Graph) -> Graph:
    """Simplify float IR, before quantization and legalization."""
    graph = rewrite(in_subgraphs(expand_early(graph), optimize), _ALL)
    while (moved := layout.relayout(graph)) is not None:
        moved = rewrite(moved, _ALL)
        if layout.cost(moved) >= layout.cost(graph):
            break
        graph = moved
    return graph


def tidy(graph: Graph, target: Target) -> Graph:
    """Simplify a graph that is legal for the target, and keep it so."""
    return rewrite(in_subgraphs(graph, lambda inner: tidy(inner, target)), _EXACT, target)
