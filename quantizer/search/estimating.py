"""Finds the widenings that would remove each rounding of a quantized graph, and what they cost."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from lowering.composites import Composite
from lowering.passes.views import behind_views
from quantizer.pins import keeps_grid
from quantizer.planning.plan import Plan
from quantizer.planning.widening import Widen, Widened, name_of
from quantizer.quantizer import Quantized
from quantizer.search.choosing import Candidates
from quantizer.search.noise import Noise, Rounding, estimate_noise, grid_at
from quantizer.tuning import TUNING
from tosa_ref import Array, DType, Node, Op, supports
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, MOVEMENT

# The result of these has the width that they were given, whatever their readers ask for.
_OWN_WIDTH = (Composite.FUNCTION, Op.RESIZE, Op.INPUT)


def estimate_candidates(
    regions: Iterable[tuple[Quantized, Sequence[Sequence[Array]]]], fixed_ports: bool
) -> Candidates:
    """The candidates of some graphs, each of which comes with samples of its float inputs."""
    cured_by: dict[Widened, Noise] = defaultdict(Noise)
    costs: dict[Widen, float] = defaultdict(float)
    total_cost = 0.0
    for quantized, samples in regions:
        plan, inputs = quantized.plan, {node.name for node in quantized.source.inputs}
        for place, noise in estimate_noise(quantized, samples).items():
            cure = frozenset(_cure(quantized, place)) - plan.widened
            if fixed_ports and any(c.part == "output" or c.name in inputs for c in cure):
                cure = frozenset()
            cured_by[cure] += noise
        for node in plan.graph.nodes:
            if node.op != Op.CONST and node.op not in MOVEMENT and node.results is None:
                total_cost += _cost(plan, node, plan.bits(node))
                for choice, cost in _added_costs(plan, node):
                    costs[choice] += cost
    return Candidates(dict(cured_by), dict(costs), total_cost)


def _cure(quantized: Quantized, place: Rounding) -> list[Widen]:
    """All that must be widened for a rounding to go, or nothing if some of it may not be."""
    plan, (reader, x) = quantized.plan, place
    if reader is x:
        return [Widen("gate", name_of(x))] if plan.can_widen(x) else []
    if reader and x.op == Op.CONST:
        return [Widen("weights", name_of(reader))] if plan.can_widen_weights(reader) else []
    grid, producers = grid_at(quantized, place), _narrow_producers(quantized, x)
    if grid and grid.bits == 16 and plan.can_widen_sum(x):
        return [Widen("sum", name_of(x))]
    if grid is None or grid.bits > 8 or producers is None:
        return []
    if reader is None:
        if x in plan.state.values() or plan.precision[behind_views(x)].bits == 8:
            return []
        layers, ports = producers, [Widen("output", name_of(behind_views(x)))]
    elif producers == [x] and plan.could_pass_channel_scales(x):
        layers, ports = producers, []  # A scale for each channel may be enough, and costs less.
    else:
        asks_for_8 = (asked := plan.operand_grids[reader, x]) and asked.bits == 8
        layers, ports = [*producers, *([reader] if asks_for_8 else [])], []
    if not all(name_of(layer) and plan.can_widen(layer) for layer in layers):
        return []
    return [*ports, *(Widen("activations", name_of(layer)) for layer in layers)]


def _narrow_producers(quantized: Quantized, x: Node) -> list[Node] | None:
    """The operators before a tensor that hold it to 8 bits, or None if one of them always will."""
    plan, producers, pending, seen = quantized.plan, [], [x], set()
    while pending:
        node = pending.pop()
        value = quantized.tensors.get(node)
        if node in seen or value is None or value.dtype is not DType.INT8:
            continue
        seen.add(node)
        lacks_int16 = node.op == Op.MAX_POOL2D and not supports(plan.target, node.op, DType.INT16)
        if lacks_int16 or node in plan.state or node in plan.pins:
            return None
        if node.op in _OWN_WIDTH and node not in plan.interpolated and plan.bits(node) == 8:
            producers.append(node)
        if keeps_grid(node) or node.op in JOINING or node.op == Op.RESIZE:
            pending += node.inputs
    return producers


def _cost(plan: Plan, node: Node, bits: int) -> float:
    costs = plan.policy.costs
    if node.op in CONVOLUTIONS or node.op == Op.MATMUL:
        if bits == 8 or supports(plan.target, node.op, DType.INT16):
            return costs.product(node, bits)
        products = 3 if node.op == Op.MATMUL else 2
        passes = costs.one_pass(node.inputs[0].size, 16) + costs.one_pass(node.size, 16)
        return products * costs.product(node, 8) + passes
    return costs.one_pass(max(value.size for value in (node, *node.inputs[:1])), bits)


def _added_costs(plan: Plan, node: Node) -> Iterator[tuple[Widen, float]]:
    name, costs, bits = name_of(node), plan.policy.costs, plan.bits(node)
    one_pass, added = costs.one_pass(node.size, 16), _cost(plan, node, 16) - _cost(plan, node, 8)
    if node.op == Composite.FUNCTION:
        gate = plan.gate_for(node)
        table = 1 if plan.policy.has_wide_table else TUNING.passes_to_interpolate
        added = (
            costs.gate(node.size) if gate and not plan.policy.has_wide_table else one_pass * table
        )
        yield (
            Widen("gate", name),
            costs.gate(node.size) if plan.policy.has_wide_table else one_pass * table,
        )
    elif node.op == Op.INPUT:
        transposes = (user for user in plan.graph.users[node] if user.op == Op.TRANSPOSE)
        added += sum(map(costs.wider_transpose, transposes))
    elif node.op in CONVOLUTIONS:
        # Both terms are written and read again in 32 bits, and the weights are stored twice.
        summing = 3 * costs.one_pass(node.size, 32)
        yield Widen("weights", name), _cost(plan, node, bits) + summing + node.inputs[1].size
    yield Widen("activations", name), added
    yield Widen("output", name), one_pass / 2
    if plan.can_widen_sum(node):
        yield Widen("sum", name), TUNING.passes_for_a_wide_sum * costs.one_pass(node.size, 32)
