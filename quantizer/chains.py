"""FUNCTION: a pointwise chain of one input, kept whole so that it becomes one TABLE."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from lowering.build import rebuilt, scalar_value
from lowering.composites import Composite, expands
from lowering.value import Value
from tosa_ref import Array, DType, Graph, Node, const, make, ordered, placeholder
from tosa_ref.ir.operators import Op

_TORCH_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{
        op: getattr(torch, op.lower())
        for op in [
            Op.ABS,
            Op.ADD,
            Op.CEIL,
            Op.COS,
            Op.ERF,
            Op.EXP,
            Op.FLOOR,
            Op.GREATER,
            Op.GREATER_EQUAL,
            Op.LOG,
            Op.LOGICAL_AND,
            Op.LOGICAL_NOT,
            Op.LOGICAL_OR,
            Op.LOGICAL_XOR,
            Op.MAXIMUM,
            Op.MINIMUM,
            Op.MUL,
            Op.POW,
            Op.RECIPROCAL,
            Op.RSQRT,
            Op.SIGMOID,
            Op.SIN,
            Op.SUB,
            Op.TANH,
        ]
    },
    Op.EQUAL: torch.eq,
    Op.NEGATE: torch.neg,
    Op.SELECT: torch.where,
}
_AFFINE = (Op.ADD, Op.SUB, Op.MUL, Op.NEGATE)
# These have integer forms of their own, which are exact where a table is not.
_EXACT_ALONE = (*_AFFINE, Op.CLAMP, Op.ABS, Op.MAXIMUM, Op.MINIMUM)


@dataclass(frozen=True, eq=False)
class Chain:
    """Pointwise steps, in order, that depend only on `source` and on scalar constants."""

    source: Node
    steps: tuple[Node, ...]

    def detached(self) -> "Chain":
        """A copy that keeps neither the graph before it nor any weight of the model alive."""
        new = {self.source: placeholder("x", *self.source.type)}
        for node in self.steps:
            if node.op == Op.CONST:
                new[node] = const(node.array.copy(), node.dtype)
            else:
                new[node] = replace(node, inputs=tuple(new[operand] for operand in node.inputs))
        source, *steps = new.values()
        return Chain(source, tuple(steps))

    def __call__(self, x: Array) -> Array:
        """The chain on any array, in float32 as the model computes it."""
        values = {self.source: torch.from_numpy(np.array(x, np.float32, copy=None))}
        for node in self.steps:
            operands = [values[operand] for operand in node.inputs]
            if node.op == Op.CONST:
                values[node] = torch.tensor(node.array.item())
            elif node.op == Op.CLAMP:
                values[node] = operands[0].clamp(node.attrs["min_val"], node.attrs["max_val"])
            elif node.op == Op.CAST:
                values[node] = operands[0].to(
                    torch.bool if node.dtype is DType.BOOL else torch.float32
                )
            else:
                values[node] = _TORCH_FUNCTIONS[node.op](*operands)
        return values[self.steps[-1]].numpy()


@expands(Composite.FUNCTION)
def _expand(x: Value, chain: Chain) -> Value:
    new = {chain.source: x.node}
    for node in chain.steps:
        new[node] = rebuilt(node, tuple(new[operand] for operand in node.inputs))
    return Value(new[chain.steps[-1]])


def _sources(graph: Graph) -> dict[Node, Node]:
    """For each step of a chain, the one float tensor that it depends on."""
    sources: dict[Node, Node] = {}
    for node in graph.nodes:
        pointwise = node.op in _TORCH_FUNCTIONS or node.op in (Op.CLAMP, Op.CAST)
        if pointwise and not any(v.dtype.is_int for v in (node, *node.inputs)):
            found = {sources.get(v, v) for v in node.inputs if scalar_value(v) is None}
            if len(found) == 1 and (source := found.pop()).dtype.is_float and source.op != Op.CONST:
                sources[node] = source
    return sources


def _needs_table(chain: Chain) -> bool:
    """Whether a chain is neither affine with clamps, nor one operator with an exact form."""
    operators = [node for node in chain.steps if node.op != Op.CONST]
    linear = all(
        node.op in _AFFINE and (node.op != Op.MUL or any(v.op == Op.CONST for v in node.inputs))
        for node in operators
        if node.op != Op.CLAMP
    )
    return not linear and (len(operators) > 1 or operators[0].op not in _EXACT_ALONE)


def collapse_chains(graph: Graph, precision: Callable[[Node], Any]) -> Graph:
    """Replace each chain by a FUNCTION. Steps of different precision stay apart."""
    sources = _sources(graph)
    # A chain ends at an output, and wherever something outside the chain reads it.
    ends = set(graph.outputs)
    ends.update(
        v for node in graph.nodes for v in node.inputs if sources.get(node) is not sources.get(v)
    )
    chains: dict[Node, Chain] = {}
    for node in reversed(graph.nodes):
        if node in ends and node in sources:
            chain = Chain(sources[node], tuple(ordered([node], {sources[node]})))
            if len({precision(step) for step in chain.steps if step.inputs}) > 1:
                operand = next(v for v in node.inputs if v.op != Op.CONST)
                if all(v is operand or v.op == Op.CONST for v in node.inputs):
                    chain = Chain(operand, tuple(ordered([node], {operand})))
                    ends.add(operand)
            if node.dtype.is_float and chain.source.dtype.is_float and _needs_table(chain):
                chains[node] = chain
            else:
                ends.update(node.inputs)

    replaced: dict[Node, Node] = {}

    def collapse(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node in chains:
            new = make(
                Composite.FUNCTION, replaced[chains[node].source], chain=chains[node].detached()
            )
            steps = [step for step in chains[node].steps if step.inputs]
            new.origins = tuple(dict.fromkeys(origin for step in steps for origin in step.origins))
        else:
            new = rebuilt(node, inputs)
        replaced[node] = new
        return new

    return graph.mapped(collapse)
