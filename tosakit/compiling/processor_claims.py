"""Claiming for a target with a processor, which takes what an NPU and integers cannot."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from torch import fx

from partitioner import Claims, Partition, Region
from partitioner.grouping import HOST, groups
from quantizer import Costs, Precision
from tosa_ref import Node, Op
from tosa_ref.ir.operators import BOOKKEEPING, PRODUCTS
from tosakit.backends import Target

# Both are in the time that a processor takes for one element of a fused elementwise operator.
_COST_OF_STARTING_THE_NPU = 2000  # The driver resets it, and cleans the cache.
_COST_OF_A_PORT_ELEMENT = 4  # It is copied twice, and may change its scale.


def with_processor(
    claim: Callable[..., Claims],
    targets: Sequence[Target],
    precision: Mapping[fx.Node, Precision] | None,
    unbuilt: Collection[fx.Node],
) -> tuple[Partition, Mapping[fx.Node, Precision] | None]:
    """The partition, and `precision` with the operators that have to stay in float.

    The last target is the processor. `unbuilt` has the nodes that the NPU's compiler refused.
    """
    passed_on = set(unbuilt)
    claims, precision = with_floats_where_needed(partial(claim, passed_on=passed_on), precision)
    while True:
        partition = Partition(claims, [own.backend.fits for own in targets])
        if not (small := _not_worth_a_delegate(partition, len(targets) - 1) - passed_on):
            return partition, precision
        passed_on |= small
        claims = claim(precision=precision, passed_on=passed_on)


def with_floats_where_needed(
    claim: Callable[..., Claims], precision: Mapping[fx.Node, Precision] | None
) -> tuple[Claims, Mapping[fx.Node, Precision] | None]:
    """An operator that is refused as integers stays in float, if that gets it claimed."""
    claims = claim(precision=precision)
    if precision is None or not claims.refusals:
        return claims, precision
    floats = dict.fromkeys(claims.refusals, Precision(bits="float"))
    refused = claim(precision={**precision, **floats}).refusals
    if rescued := {node: choice for node, choice in floats.items() if node not in refused}:
        precision = {**precision, **rescued}
        claims = claim(precision=precision)
    return claims, precision


def _not_worth_a_delegate(partition: Partition, processor: int) -> set[fx.Node]:
    """The NPU's operators that cost less on the processor than handing them over would.

    A program that needs no processor is left as it is.
    """
    claims = partition.claims
    if processor not in claims.places.values():
        return set()
    worthwhile = {
        origin.node
        for region in partition.regions
        if region.place != processor and _is_worthwhile(region)
        for node in region.graph.nodes
        if node.op not in BOOKKEEPING
        for origin in node.origins
    }
    places = claims.places | dict.fromkeys(claims.refusals, HOST)
    return {
        node
        for place, nodes in groups(claims.captured.graph, places)
        if place not in (HOST, processor) and worthwhile.isdisjoint(node.name for node in nodes)
        for node in nodes
    }


def _is_worthwhile(region: Region) -> bool:
    """Layers with weights always are: they are what the user chose an NPU for."""
    graph = region.graph
    work = [node for node in graph.nodes if node.op not in (*BOOKKEEPING, Op.RESHAPE)]
    ports = sum(node.size for node in (*graph.inputs, *graph.outputs))
    handing_over = _COST_OF_STARTING_THE_NPU + ports * _COST_OF_A_PORT_ELEMENT
    return any(map(_has_weights, work)) or sum(map(_cost, work)) > handing_over


def _has_weights(node: Node) -> bool:
    return node.op in PRODUCTS and node.inputs[1].op == Op.CONST


def _cost(node: Node) -> int:
    if node.op in PRODUCTS:
        return node.size * Costs.terms(node)
    return max(value.size for value in (node, *node.inputs))
