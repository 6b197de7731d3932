"""What a quantized graph costs on its device, and what each widening would add to that."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from lowering.composites import Composite
from quantizer.planning.plan import Plan
from quantizer.planning.widening import Widen, Widened, name_of
from quantizer.quantizer import Quantized
from quantizer.tuning import TUNING
from tosa_ref import DType, Node, Op, supports
from tosa_ref.ir.operators import CONVOLUTIONS, MOVEMENT


class Prices:
    """Adds up the costs of some graphs, in the unit of the policy's `Costs`."""

    def __init__(self) -> None:
        self.total = 0.0
        self.conversions: dict[Widened, float] = defaultdict(float)
        """What is paid between two neighbours if only one of them is widened."""
        self._added: dict[Widen, float] = defaultdict(float)
        self._memory_shares: dict[Widen, float] = defaultdict(float)
        self._weight_counts = Counter[Widen]()

    def add(self, quantized: Quantized) -> None:
        plan = quantized.plan
        for node in plan.graph.nodes:
            if node.op != Op.CONST and node.op not in MOVEMENT and node.results is None:
                self.total += _cost(plan, node, plan.bits(node))
                self.total += plan.policy.costs.further_passes(node)
                for choice, cost in _added_costs(plan, node):
                    self._added[choice] += cost
                self._add_conversions(quantized, node)
            if node.op in CONVOLUTIONS:
                self._weight_counts[Widen("weights", name_of(node))] += node.inputs[1].size
        for port, share in _memory_shares(plan):
            self._memory_shares[_wide(port)] += share

    def by_choice(self) -> dict[Widen, float]:
        """What each widening adds to the cost. That is negative if it saves a conversion.

        Growth in size costs as much as growth in time: 10% more weights, or 10% more memory at the
        peak, adds 10% of the total cost.
        """
        all_weights = self._weight_counts.total()
        shares = {key: count / all_weights for key, count in self._weight_counts.items()}
        shares |= self._memory_shares
        return {key: cost + shares.get(key, 0) * self.total for key, cost in self._added.items()}

    def _add_conversions(self, quantized: Quantized, reader: Node) -> None:
        plan, tensors = quantized.plan, quantized.tensors
        asked = {x: plan.operand_grids.get((reader, x)) for x in reader.inputs if x in tensors}
        # An elementwise operator works at the width of its widest operand.
        has_wide_operand = reader.op in (Op.ADD, Op.SUB, Op.MUL) and any(
            tensors[x].dtype is DType.INT16 or (grid and grid.bits == 16)
            for x, grid in asked.items()
        )
        if has_wide_operand and not plan.is_widened(reader) and plan.policy.costs.conversion(1):
            self._added[_wide(reader)] -= _cost(plan, reader, 16) - _cost(plan, reader, 8)
        for x, grid in asked.items():
            if grid is None or plan.policy.pools(reader):
                continue
            is_wide, reads_wide = tensors[x].dtype.bits > 8, has_wide_operand or grid.bits > 8
            if x.op != Composite.FUNCTION or x in plan.gates or plan.policy.chains_operators:
                if reads_wide and not is_wide and grid.bits == 8:
                    self._added[_wide(reader)] -= plan.policy.costs.conversion(x.size)
            elif is_wide != reads_wide:
                self._added[_wide(reader if is_wide else x)] -= _table_conversion(plan, x)
            elif not is_wide and (cost := _table_conversion(plan, x)):
                self.conversions[frozenset({_wide(x), _wide(reader)})] += cost


def _wide(node: Node) -> Widen:
    return Widen("activations", name_of(node))


def _table_conversion(plan: Plan, table: Node) -> float:
    """What it costs to bring a table's result to a reader of the other width."""
    return 0 if plan.policy.chains_operators else plan.policy.costs.conversion(table.size)


def _memory_shares(plan: Plan) -> Iterator[tuple[Node, float]]:
    """Each input, with the share by which the peak of memory would grow if it had 16 bits.

    Only inputs count, because they lie in memory whole, whereas other tensors can be computed a
    strip at a time.
    """
    operators = (node for node in plan.graph.nodes if node.inputs and node.results is None)
    peak = max((node.size for node in operators if node.op not in MOVEMENT), default=0)
    for port in plan.graph.inputs:
        yield port, port.size / max(peak + port.size, plan.policy.costs.negligible_bytes)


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
        # A table's own pass is the conversion that follows it, on a device that counts those.
        added = one_pass * table - _table_conversion(plan, node)
        added = costs.gate(node.size) if gate and not plan.policy.has_wide_table else added
        yield (
            Widen("gate", name),
            costs.gate(node.size) if plan.policy.has_wide_table else one_pass * table,
        )
    elif node.op == Op.INPUT:
        transposes = (user for user in plan.graph.users[node] if user.op == Op.TRANSPOSE)
        added += sum(map(costs.wider_transpose, transposes))
    elif node.op in CONVOLUTIONS:
        # Both terms are written and read again in 32 bits, and twice as many weights are read.
        summing = 3 * costs.one_pass(node.size, 32)
        yield Widen("weights", name), _cost(plan, node, bits) + summing + node.inputs[1].size
    yield Widen("activations", name), added
    yield Widen("output", name), one_pass / 2
    if plan.can_widen_sum(node):
        yield Widen("sum", name), TUNING.passes_for_a_wide_sum * costs.one_pass(node.size, 32)
