"""Picks the widenings that remove most error for their cost."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from lowering.composites import Composite
from lowering.passes.views import behind_views
from quantizer.pins import keeps_grid
from quantizer.planning.plan import Plan
from quantizer.planning.widening import Widen, Widened, name_of
from quantizer.quantizer import Quantized
from quantizer.search.noise import Noise, Rounding, estimate_noise, grid_at
from tosa_ref import Array, DType, Node, Op, supports
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, MOVEMENT

# The result of these has the width that they were given, whatever their readers ask for.
_OWN_WIDTH = (Composite.FUNCTION, Op.RESIZE, Op.INPUT)
# Roughly how many passes over its data an interpolated table takes, with a 16-bit TABLE or without.
_WIDE_TABLE_PASSES, _THREE_TABLE_PASSES = 1, 30
# The operands of a 32-bit sum are scaled in passes of their own, and so are the rows of a norm.
_PASSES_FOR_A_WIDE_SUM = 4
# An estimate is trusted to remove all but this share of the error before it is measured again.
_LEAST_SHARE_LEFT = 0.1
# Errors reinforce each other, so removing some gains more than their estimates add up to.
_OPTIMISM = 1.5
# One choice that gains this many decibels is taken whatever has been spent.
_DECISIVE_DB = 3


class Candidates:
    """The error that each set of choices would remove from some graphs, and its cost."""

    def __init__(self, fixed_ports: bool) -> None:
        self._fixed_ports = fixed_ports
        self._cured_by: dict[Widened, Noise] = defaultdict(Noise)
        """The empty set has the error that nothing removes."""
        self._costs: dict[Widen, float] = defaultdict(float)
        self.total_cost = 0.0

    def add(self, plan: Plan, quantized: Quantized, samples: Sequence[Sequence[Array]]) -> None:
        inputs = {node.name for node in plan.graph.inputs}
        for place, noise in estimate_noise(plan, quantized, samples).items():
            cure = frozenset(_cure(plan, quantized, place)) - plan.widened
            if self._fixed_ports and any(c.part == "output" or c.name in inputs for c in cure):
                cure = frozenset()
            self._cured_by[cure] += noise
        for node in plan.graph.nodes:
            if node.op != Op.CONST and node.op not in MOVEMENT and node.results is None:
                self.total_cost += _cost(plan, node, plan.bits(node))
                for choice, cost in _added_costs(plan, node):
                    self._costs[choice] += cost

    def choose(self, sqnr: float, least_rate: Callable[[float, float], float]) -> Widened:
        """The best choices, one after another, for as long as they pay.

        `sqnr` is what the graphs measure now. For an SQNR and the cost of the choices so far,
        `least_rate` gives the decibels that one must gain for a cost equal to the graphs' own.
        """
        cured_by, chosen = self._cured_by, frozenset[Widen]()
        at_first = _total(cured_by.values()).seen
        while at_first and any(cured_by):
            best, gain, cost = self._best(cured_by)
            left = _total(cured_by.values())
            seen = max(left.seen, at_first * _LEAST_SHARE_LEFT)
            before = seen + left.feared
            after = max(before - gain, at_first * _LEAST_SHARE_LEFT)
            decibels = 10 * math.log10(before / after)
            reached = sqnr + _OPTIMISM * 10 * math.log10(at_first / seen)
            spent = 0 if decibels >= _DECISIVE_DB else self.cost_of(chosen) + cost
            if decibels * self.total_cost / cost <= least_rate(reached, spent):
                break
            chosen, cured_by = chosen | best, _after(cured_by, best)
        return chosen

    def cost_of(self, choices: Widened) -> float:
        return sum(self._costs[choice] for choice in sorted(choices))

    def _best(self, cured_by: dict[Widened, Noise]) -> tuple[Widened, float, float]:
        """The cure with the most gain for its cost, counting the lesser cures that it includes."""
        by_first_choice: dict[Widen, list[Widened]] = defaultdict(list)
        for cure in filter(None, cured_by):
            by_first_choice[min(cure)].append(cure)

        def offer(cure: Widened) -> tuple[Widened, float, float]:
            included = (c for choice in sorted(cure) for c in by_first_choice[choice] if c <= cure)
            gain = _total(cured_by[c] for c in included)
            return cure, gain.seen + gain.feared, max(self.cost_of(cure), 1.0)

        return max(map(offer, filter(None, cured_by)), key=lambda best: best[1] / best[2])


def _total(noises: Iterable[Noise]) -> Noise:
    return sum(noises, Noise())


def _after(cured_by: dict[Widened, Noise], chosen: Widened) -> dict[Widened, Noise]:
    left: dict[Widened, Noise] = defaultdict(Noise)
    for cure, noise in cured_by.items():
        if not cure or not cure <= chosen:
            left[cure - chosen] += noise
    return left


def _cure(plan: Plan, quantized: Quantized, place: Rounding) -> list[Widen]:
    """All that must be widened for a rounding to go, or nothing if some of it may not be."""
    reader, x = place
    if reader is x:
        return [Widen("gate", name_of(x))] if plan.can_widen(x) else []
    if reader and x.op == Op.CONST:
        return [Widen("weights", name_of(reader))] if plan.can_widen_weights(reader) else []
    grid, makers = grid_at(plan, quantized, place), _narrow_makers(plan, quantized, x)
    if grid and grid.bits == 16 and plan.can_widen_sum(x):
        return [Widen("sum", name_of(x))]
    if grid is None or grid.bits > 8 or makers is None:
        return []
    if reader is None:
        if x in plan.state.values():
            return []
        layers, ports = makers, [Widen("output", name_of(behind_views(x)))]
    elif makers == [x] and plan.could_pass_channel_scales(x):
        layers, ports = makers, []  # A scale for each channel may be enough, and costs less.
    else:
        asks_for_8 = (asked := plan.operand_grids[reader, x]) and asked.bits == 8
        layers, ports = [*makers, *([reader] if asks_for_8 else [])], []
    if not all(name_of(layer) and plan.can_widen(layer) for layer in layers):
        return []
    return [*ports, *(Widen("activations", name_of(layer)) for layer in layers)]


def _narrow_makers(plan: Plan, quantized: Quantized, x: Node) -> list[Node] | None:
    """The operators before a tensor that hold it to 8 bits, or None if one of them always will."""
    makers, pending, seen = [], [x], set()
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
            makers.append(node)
        if keeps_grid(node) or node.op in JOINING or node.op == Op.RESIZE:
            pending += node.inputs
    return makers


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
        table = _WIDE_TABLE_PASSES if plan.policy.has_wide_table else _THREE_TABLE_PASSES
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
        yield Widen("sum", name), _PASSES_FOR_A_WIDE_SUM * costs.one_pass(node.size, 32)
