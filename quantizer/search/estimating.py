"""Finds the widenings that would remove each rounding of a quantized graph."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from lowering.composites import Composite
from lowering.passes.views import behind_views
from quantizer.pins import keeps_grid
from quantizer.planning.plan import Plan
from quantizer.planning.widening import Widen, Widened, name_of
from quantizer.quantizer import Quantized
from quantizer.search.choosing import Candidates
from quantizer.search.noise import Noise, Rounding, estimate_noise, grid_at
from quantizer.search.pricing import Prices
from tosa_ref import Array, DType, Node, Op, supports
from tosa_ref.ir.operators import JOINING

# The result of these has the width that they were given, whatever their readers ask for.
_OWN_WIDTH = (Composite.FUNCTION, Op.RESIZE, Op.INPUT)


def estimate_candidates(
    regions: Iterable[tuple[Quantized, Sequence[Sequence[Array]]]], fixed_ports: bool
) -> Candidates:
    """The candidates of some graphs, each of which comes with samples of its float inputs."""
    cured_by: dict[Widened, Noise] = defaultdict(Noise)
    prices = Prices()
    for quantized, samples in regions:
        plan, inputs = quantized.plan, {node.name for node in quantized.source.inputs}
        for place, noise in estimate_noise(quantized, samples).items():
            cure = frozenset(_cure(quantized, place)) - plan.widened
            if fixed_ports and any(c.part == "output" or c.name in inputs for c in cure):
                cure = frozenset()
            cured_by[cure] += noise
        prices.add(quantized)
    return Candidates(dict(cured_by), prices.by_choice(), prices.total, dict(prices.conversions))


def widenings_behind(plan: Plan, tensor: Node) -> Widened:
    """The plan's widenings that may give a tensor more than 8 bits."""
    name = name_of(tensor)
    found = {Widen(part, name) for part in ("weights", "gate", "output", "sum")}
    if tensor.op in _OWN_WIDTH:
        found.add(Widen("activations", name))
    pending, seen = list(plan.graph.users[tensor]), set()
    while pending:
        if (reader := pending.pop()) not in seen:
            seen.add(reader)
            found.add(Widen("activations", name_of(reader)))
            if keeps_grid(reader) or reader.op in JOINING:
                pending += plan.graph.users[reader]
    return plan.widened & found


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
    if grid and grid.bits == 16 and _would_get_channel_scales(plan, x):
        return [Widen("gate", name_of(x))]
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


def _would_get_channel_scales(plan: Plan, x: Node) -> bool:
    """Whether a 16-bit table has one scale for all channels, where its gate would have many."""
    is_table = x in plan.interpolated and x not in plan.by_channel and plan.can_widen(x)
    return is_table and plan.feeds_depthwise_alone(x) and plan.gate_for(x) is not None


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
