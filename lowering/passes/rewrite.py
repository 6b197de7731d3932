"""The rewrite driver. It shares equal nodes, drops dead ones, and applies rules until none fits.

A rule returns an equivalent node or None. So that rewriting ends, each rule must reduce some cost,
such as the number of operators. Each module of rules says which.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np

from lowering.build import rebuilt
from tosa_ref import Array, Graph, Node, Origin, Target, objection, ordered, originating
from tosa_ref.ir.operators import MOVEMENT, Op

Rule: TypeAlias = Callable[[Node, "Pass"], Node | None]
_SMALL_CONSTANT = 1024  # Larger constants count as equal only if they share their memory.


class RuleSet:
    """Rules, by the operator at the root of their pattern."""

    def __init__(self, *parents: "RuleSet") -> None:
        self.rules: dict[str, list[Rule]] = defaultdict(list)
        for parent in parents:
            for op, rules in parent.rules.items():
                self.rules[op] += rules

    def on(self, *ops: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            for op in ops:
                self.rules[op].append(rule)
            return rule

        return register


def rewrite(graph: Graph, rules: RuleSet, target: Target | None = None) -> Graph:
    """Apply rules to a fixed point. With a target, a rewrite must keep the graph legal for it."""
    graph = Pass(graph, RuleSet(), None).result
    while (done := Pass(graph, rules, target)).changed:
        graph = done.result
    return graph


class Pass:
    """One walk from the inputs to the outputs."""

    def __init__(self, graph: Graph, rules: RuleSet, target: Target | None) -> None:
        self.changed = False
        self._rules, self._target = rules.rules, target
        self._by_key: dict[Hashable, Node] = {}
        self._finished: set[Node] = set()
        self._readers: dict[Node, list[str]] = defaultdict(list)
        self._memory_readers: Counter[int] = Counter()
        for node in graph.nodes:
            if node.op == Op.CONST:
                self._memory_readers[_address(node.array)] += len(graph.users[node])
        outputs = set(graph.outputs)

        def visit(old: Node, inputs: tuple[Node, ...]) -> Node:
            readers = [user.op for user in graph.users[old]] + ["OUTPUT"] * (old in outputs)
            new = self._rewrite_node(rebuilt(old, inputs))
            self._readers[new] += readers
            return new

        self.result = graph.mapped(visit)

    def readers(self, node: Node) -> list[str]:
        """The operators that read a node."""
        return self._readers[node]

    def sole(self, node: Node) -> bool:
        """Whether a node has one reader, so that rewriting the reader makes it dead."""
        return len(self._readers[node]) <= 1

    def is_tied(self, constant: Node) -> bool:
        """Whether several operators read a constant's memory, which the file holds only once."""
        return self._memory_readers[_address(constant.array)] > 1

    def _rewrite_node(self, node: Node) -> Node:
        """The node after every rule that fits it, or an equal node that was met earlier."""
        key = _sharing_key(node)
        if (duplicate := self._by_key.get(key)) is not None:
            if node.op != Op.CONST and duplicate is not node:
                self.changed = True
                duplicate.origins = _union([duplicate, node])
            return duplicate
        for rule in self._rules.get(node.op, ()):
            with originating(()):
                replacement = rule(node, self)
            if replacement is None:
                continue
            parts = ordered([replacement], self._finished)
            if self._target and any(objection(p, self._target) for p in parts if p.inputs):
                continue
            self.changed = True
            _inherit_origins(node, parts, replacement)
            new: dict[Node, Node] = {}
            for part in parts:
                inputs = tuple(new.get(operand, operand) for operand in part.inputs)
                new[part] = self._rewrite_node(rebuilt(part, inputs))
                if part is not replacement:
                    self._readers[new[part]] += [p.op for p in parts if part in p.inputs]
            return new.get(replacement, replacement)
        self._by_key[key] = node
        self._finished.add(node)
        return node


def _sharing_key(node: Node) -> Hashable:
    """Nodes with equal keys compute the same value."""
    if node.op in (Op.INPUT, Op.VARIABLE_READ, Op.VARIABLE_WRITE):
        return node
    return node.op, node.dtype, node.inputs, *map(_hashable, node.attrs.values())


def _hashable(value: Any) -> Hashable:
    if not isinstance(value, np.ndarray):
        # 0.0 and -0.0 are equal, but not the same.
        return repr(value) if isinstance(value, float) else value
    if value.size <= _SMALL_CONSTANT:
        return value.shape, value.tobytes()
    return value.shape, value.strides, _address(value)


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _union(nodes: Iterable[Node]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


def _inherit_origins(old: Node, parts: list[Node], replacement: Node) -> None:
    """Give a replacement's new nodes the source locations of the nodes that they replace.

    Data movement inherits from data movement, and arithmetic from arithmetic.
    """
    if not any(part.inputs for part in parts):
        return
    kept = {replacement, *(operand for part in parts for operand in part.inputs)}
    replaced, frontier = {old: None}, [old]
    # A pattern is a tree over the operands that its replacement keeps, and constants.
    while frontier and not kept.intersection(v for node in frontier for v in node.inputs):
        operands = dict.fromkeys(v for node in frontier for v in node.inputs)
        frontier = [v for v in operands if v.inputs and v not in kept and v not in replaced]
        replaced |= dict.fromkeys(frontier)
    for moves in (True, False):
        origins = _union(node for node in reversed(replaced) if (node.op in MOVEMENT) == moves)
        for part in parts:
            if part.inputs and (part.op in MOVEMENT) == moves:
                part.origins = tuple(dict.fromkeys((*part.origins, *origins))) or old.origins
