"""Decides the grid that each tensor is kept on, from the outputs back.

Each operator requests a grid for each operand, or None for full precision. An operator that only
moves or clamps values passes on the request that it got, so the one RESCALE lands right after the
arithmetic.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from lowering.bounds import hull, magnitude
from lowering.build import behind, own_scales, scalar_value
from lowering.composites import Composite
from lowering.passes.views import behind_views
from quantizer.calibration.ranges import Ranges
from quantizer.forms.tables import without_flat_ends
from quantizer.grids import Grid, SharedGrids, state_bits
from quantizer.pins import keeps_grid
from quantizer.planning.analysis import ForwardAnalysis, clamp_ceiling
from quantizer.planning.balancing import Balance
from quantizer.planning.outputs import wide_output_grid, with_room_for_features
from quantizer.planning.widening import Widen, Widened, name_of
from quantizer.policy import Policy
from quantizer.precision import Precision
from quantizer.weights.tables import tied_tables
from tosa_ref import DType, Graph, Node, supports
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, MOVEMENT, VIEWS, Op

_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Composite.NORM, Composite.MEAN, Op.REDUCE_SUM, Op.SELECT)
# A gated function's int16 input may span this many times its result's range, by the result's bits.
_GATE_INPUT_STRETCH = {8: 32, 16: 2}
# The port of a sum of squares has this many steps over its calibrated range, and room for far more.
_ENERGY_STEPS = 2**23
# Raw readings lie far from zero and vary little, so their grid has only this much room above them.
_READING_HEADROOM = 1.25


class Plan(ForwardAnalysis):
    """The grid of every tensor and operand. Building reads a plan, and never changes it."""

    def __init__(
        self,
        graph: Graph,
        policy: Policy,
        ranges: Ranges,
        precision: Mapping[Node, Precision],
        float_nodes: set[Node],
        state: dict[Node, Node],
        shared: SharedGrids,
        widened: Widened,
    ) -> None:
        super().__init__(graph, policy, ranges, precision, float_nodes, state, widened)
        self.shared = shared
        tied = tied_tables(graph) if policy.layers_read_tables else {}
        self.tied_tables = {n: table for n, table in tied.items() if precision[n].weight_bits == 8}
        """The embedding's table whose integers a layer takes as its weights, by layer."""
        self.grids: dict[Node, Grid | None] = {}
        """The grid that each float tensor is kept on, or None for full precision."""
        self.operand_grids: dict[tuple[Node, Node], Grid | None] = {}
        """The grid that an operator requests for an operand, by (operator, operand)."""
        self.output_grids: dict[Node, Grid | None] = {}
        """The grid of each float output."""
        self.subgraphs: dict[Graph, Plan] = {}
        """The plan of each branch and loop, which the quantizer adds."""
        self._conv_grids: dict[tuple[Node, int, bool, bool], Grid] = {}

        bits = state_bits(self.target)
        for source, update in state.items():
            before, after = (ranges.expected_range(node, bits) for node in (source, update))
            if before and after:
                grid = Grid.spanning(*hull(before, after), bits)
                if all(ranges.holds_integers(node) for node in (source, update)):
                    grid = grid.exact_for_integers()
                self.grids[source] = self.output_grids[update] = grid
        self.grids |= {node: grid for node, grid in shared.state.items() if node.op == Op.INPUT}
        self.output_grids |= {
            node: grid for node, grid in shared.state.items() if node in graph.outputs
        }
        exact = self.samples
        self.grids |= {node: exact[node] for node in graph.inputs if node in exact}
        self.output_grids |= {node: exact[node] for node in graph.outputs if node in exact}
        requests: dict[Node, list[Grid | None]] = defaultdict(list)
        for node in graph.outputs:
            if node.dtype.is_float and node not in float_nodes:
                requests[node].append(self.output_grids.setdefault(node, self._output_grid(node)))
        for node in reversed(graph.nodes):
            self._decide(node, requests)

    def is_interior(self, node: Node) -> bool:
        """Whether a tensor is only a step on the way to its one reader's result."""
        users, grid = self.graph.users[node], self.grids.get(node)
        if self.wide.floating.issuperset((node, *users)) and node not in self.output_grids:
            return True
        if len(users) != 1 or node in self.output_grids or node.op == Op.INPUT:
            return False
        on_readers_grid = keeps_grid(users[0]) or users[0].op in (Composite.PIN, Composite.FUNCTION)
        return (
            (on_readers_grid and grid is not None)
            or node.op == Composite.SOFTMAX
            or node in self.ranges.mask_magnitudes
        )

    def attention_softmax(self, matmul: Node) -> Node | None:
        """The softmax that gives a product its left operand, if it can be normalized afterwards."""
        x = matmul.inputs[0]
        x = x.inputs[0] if x.op == Op.RESHAPE and len(self.graph.users[x]) == 1 else x
        is_softmax = (
            x.op == Composite.SOFTMAX and not x.attrs["log"] and x.attrs["axis"] == x.rank - 1
        )
        same_rows = is_softmax and x.shape[-1] == matmul.inputs[0].shape[-1]
        return x if same_rows and self.float_nodes.isdisjoint((x, matmul)) else None

    def shared_input_grid(self, conv: Node) -> Grid | None:
        """The grid that a convolution reads in the model's other shapes, if it can here too."""
        grid = self.shared.layer_inputs.get(conv)
        reachable = self.policy.channel_scales_anywhere or conv.inputs[0] in self.by_channel
        return grid if grid and (reachable or not grid.per_channel) else None

    def table_output_grid(self, node: Node) -> Grid | None:
        """The grid of a FUNCTION's table. An int8 table gives its readers' grid directly."""
        planned = self.grids.get(node)
        if node in self.interpolated:
            if planned and planned.bits == 8 and self.policy.chains_operators:
                # A table that ends where its readers saturate has its entries closer together.
                return planned.in_16_bits()
            return self.own_grid(node, 16)
        if planned and planned.bits == 8 and not planned.per_channel:
            return planned
        return self.own_grid(node, 8)

    def _decide(self, node: Node, requests: dict[Node, list[Grid | None]]) -> None:
        """Choose a tensor's grid from its readers' requests, then make its own requests."""
        users, only_moves = self.graph.users[node], node.op in MOVEMENT or node.op == Op.INPUT
        if (
            only_moves
            and users
            and self.float_nodes.issuperset(users)
            and node not in self.output_grids
        ):
            self.float_nodes.add(node)
        if node.dtype.is_float and node.op != Op.CONST and node not in self.float_nodes:
            choose = self._input_grid if node.op == Op.INPUT else self._choose_grid
            self.grids[node] = self.grids.get(node) or choose(node, requests[node])
        for operand in node.inputs:
            if operand.dtype.is_float and (node, operand) not in self.operand_grids:
                grid = None if node in self.float_nodes else self._request(node, operand)
                self.operand_grids[node, operand] = grid
                requests[operand].append(grid)

    def _output_grid(self, node: Node) -> Grid | None:
        source = behind_views(node)
        is_chosen = self.pins or self.precision[source].bits == 8
        if node in self.wide.energies and node in self.wide.floating:
            return Grid(
                DType.INT32, (magnitude(self.ranges.observed(node) or (0, 0)) or 1) / _ENERGY_STEPS
            )
        if not is_chosen and (grid := wide_output_grid(node, self.graph, self.ranges, self.policy)):
            return grid
        wide = self.joins_unequal_ranges(source) or Widen("output", name_of(source)) in self.widened
        # The user may have chosen 16 bits for a view of the source, rather than for the source.
        wide = wide or self.precision[node].bits == 16
        return self.own_grid(node, 16 if wide else self.default_bits(source), False)

    def _input_grid(self, node: Node, requests: list[Grid | None]) -> Grid:
        """A port is wider than the target's default only where that was chosen for it."""
        if node in self.wide.readings and (grid := self._reading_grid(node)):
            return grid
        readers, common = list(self._readers(node)), _common_grid(requests)
        is_wide = self.is_widened(node) or any(map(self._interpolates_unasked, readers))
        bits = 16 if is_wide else max(map(self.default_bits, readers))
        summary = self.ranges.summary(node)
        if node in self.ranges.mask_magnitudes and summary:
            # Only a mask of nothing but zeros and masked places fits in 8 bits beside its stand-in.
            bits = bits if summary.masked and summary.low == summary.high else 16
        pinned = any(reader.op in (Composite.PIN, Composite.QUANTIZE) for reader in readers)
        if common and not common.per_channel and (pinned or common.bits <= bits):
            return common
        pin = next(filter(None, requests), None) if pinned else None
        if self.ranges.observed(node) is None and (pin or not requests):
            return pin or Grid.spanning(0, 0, 8)
        return self.required_grid(node, bits, clip=node not in self.output_grids)

    def _reading_grid(self, node: Node) -> Grid | None:
        summary = self.ranges.summary(node)
        if summary is None or summary.all_integers or node in self.samples:
            return None
        return Grid.spanning(summary.low * _READING_HEADROOM, summary.high * _READING_HEADROOM, 16)

    def _interpolates_unasked(self, node: Node) -> bool:
        """Whether a function needs a 16-bit operand though nothing chose one for it."""
        return node in self.interpolated and self.bits(node) == 8

    def _readers(self, node: Node) -> Iterator[Node]:
        """An input, its views, and the operators that read any of them."""
        pending = [node]
        while pending:
            yield (node := pending.pop())
            if node.op in VIEWS or node.op == Op.INPUT:
                pending += self.graph.users[node]

    def _choose_grid(self, node: Node, requests: list[Grid | None]) -> Grid | None:
        """The grid that all readers request, if the operator can work on it, or else another."""
        if node.op == Composite.PIN:
            return self.pins[node]
        if self.keeps_32_bits(node):
            return None
        common = _common_grid(requests)
        if common and self.joins_unequal_ranges(node) and (common.bits == 8 or common.per_channel):
            common, requests = None, [None]
        has_int16 = supports(self.target, node.op, DType.INT16) and node.op != Op.CONCAT
        moves = node.op in MOVEMENT or node.op == Op.CONCAT
        is_wide_output = moves and common and common.bits == 32 and not self.pins
        if common and (
            common.bits == 8
            or is_wide_output
            or has_int16
            or not (keeps_grid(node) or node.op in JOINING)
        ):
            return common
        lacks_int32_form = node.op in (Op.MAX_POOL2D, Op.RESIZE) or node.attrs.get("pad_const")
        if not lacks_int32_form and self.policy.result_bits == 32:
            return None
        if lacks_int32_form and not has_int16:
            return self.required_grid(node, 8)
        # The device fuses an operator with the one RESCALE that reads it.
        bits = max((grid.bits if grid else 16 for grid in requests), default=8)
        return self.own_grid(node, min(bits, 16), clip=node not in self.output_grids)

    def _request(self, node: Node, x: Node) -> Grid | None:
        """The grid that an operator needs its operand `x` on, or None for full precision."""
        result_grid, first = self.grids.get(node), x is node.inputs[0]
        if node.op in (Composite.PIN, Composite.QUANTIZE):
            return Grid.of_pin(node)
        if node.op == Op.CONCAT and result_grid and result_grid.bits == 32 and not self.pins:
            # The parts of a 32-bit output are widened only where they are joined.
            return result_grid if behind(x, MOVEMENT).op == Op.CONCAT else None
        if node in self.wide.floating or node in self.wide.wide_operands:
            return None
        if keeps_grid(node) or node.op in JOINING:
            return result_grid
        if first and (grid := self.shared_input_grid(node)):
            # Scales by channel cannot pass back through a transpose, so they are applied after it.
            return None if grid.per_channel and x not in self.by_channel else grid
        if node.op in CONVOLUTIONS and first and node in self.wide.linear:
            grid = self._reading_grid(x) if node in self.wide.readings else None
            return grid or self.narrow_operand_grid(node, x, self.bits(node))
        if node.op in CONVOLUTIONS and first:
            return self._conv_input_grid(node)
        if node.op in CONVOLUTIONS:
            computed_weight = x is node.inputs[1] and x.op != Op.CONST
            return self.narrow_operand_grid(node, x, 8) if computed_weight else None
        if node.op == Op.MATMUL and first and self.attention_softmax(node):
            return None
        if node.op in (Op.MATMUL, Op.RESIZE):
            return self.narrow_operand_grid(node, x, self.bits(node))
        if node in self.ranges.stand_ins.replaced:
            return None  # Its table must reach as far as the masks, so it makes its own grid.
        if node in self.gates:
            return self._gated_input_grid(node)
        if node.op == Composite.FUNCTION:
            return None if node in self.relu_corrections else self._table_input_grid(node)
        # A positive scalar factor only changes the scale, so the request passes through it.
        factor = max(scalar_value(v) or 0 for v in node.inputs) if node.op == Op.MUL else 0
        if result_grid and 0 < factor < math.inf and x not in self.ranges.mask_magnitudes:
            return Grid(result_grid.dtype, result_grid.scale / factor, result_grid.zero_point)
        if self.policy.result_bits == 32 or x.op == Op.CONST or self.keeps_32_bits(x):
            return None
        if node.op in (Op.MAXIMUM, Op.MINIMUM) and result_grid and not self.pins:
            # Saturating the operands to the result's range changes nothing. A narrower range of
            # their own would cut off the very values that are picked.
            return result_grid
        # Arithmetic with an 8-bit result takes 8-bit operands. It takes 16 bits from other
        # arithmetic, and in a model with pinned scales, which expects no other rounding.
        from_arithmetic = x.op in _ARITHMETIC and len(self.graph.users[x]) == 1
        needs_16_bits = (
            from_arithmetic
            or self.is_widened(node)
            or self.pins
            or x in self.ranges.mask_magnitudes
            or node.op in (Composite.NORM, Composite.SOFTMAX)
        )
        if node.op == Composite.PRELU and result_grid and result_grid.bits == 8 and not self.pins:
            # Its table has few steps for each slope, so it spends none beyond the 8-bit range.
            return self.required_grid(x, 8, clip=False).in_16_bits()
        # A mean averages its operand's rounding away, so it gives 16 bits from 8.
        suits_8_bits = self.policy.pools(node) or (result_grid and result_grid.bits == 8)
        return self.own_grid(x, 8 if suits_8_bits and not needs_16_bits else 16)

    def _gated_input_grid(self, node: Node) -> Grid | None:
        """In each channel, the range starts at the input below which the activation is zero."""
        if not self.policy.gates_in_16_bits:
            return None
        result, gate = self.grids[node], self.gates[node]
        if result and result.per_channel:
            # Scales in proportion to the result's pass through the product.
            tops = np.maximum(-result.span[0], result.span[1]) / gate.top
            return Grid(DType.INT16, tops * max(1, gate.reach / tops.min()) / 32767)
        low, high = self.ranges.expected_range(node.inputs[0], 16) or (0, 0)
        return Grid.spanning(max(low, -gate.reach), high, 16)

    def _table_input_grid(self, node: Node) -> Grid:
        x = node.inputs[0]
        # Small integers stay int8, so that each falls exactly on an entry of a 16-bit table.
        bits = 16 if node in self.interpolated and not self.holds_small_integers(x) else 8
        source = self.narrow_operand_grid(node, x, bits, clip=False)
        summary = self.ranges.summary(x)
        result = self.table_output_grid(node)
        if x in self.pins or result is None or (summary and summary.all_integers):
            return source
        span = self.ranges.expected_range(x, bits) or source.span
        return Grid.spanning(*without_flat_ends(node.attrs["chain"], span, result), bits)

    def _conv_input_grid(self, conv: Node) -> Grid:
        x, choice, bits = conv.inputs[0], self.precision[conv], self.bits(conv)
        summary, users = self.ranges.summaries.get(x), self.graph.users
        if (
            x in self.pins
            or summary is None
            or summary.all_integers
            or conv.inputs[1].op != Op.CONST
        ):
            return self.narrow_operand_grid(conv, x, bits)
        must_have_bits = bits == 16 and (choice.bits == 16 or self.is_widened(conv))
        if (key := (x, bits, must_have_bits, choice.per_channel)) in self._conv_grids:
            return self._conv_grids[key]
        convs = [v for v in users[x] if v.op in CONVOLUTIONS and v.inputs[1].op == Op.CONST]
        convs = [v for v in convs if v.inputs[0] is x]
        # Other readers share these 8 bits unless they have requested more.
        others = [self.operand_grids.get((user, x)) for user in users[x] if user not in convs]
        if (
            self.policy.rescales_once
            and others
            and all(grid is None or grid.bits == 8 for grid in others)
        ):
            return self.required_grid(x, bits)
        widths = (16 if self.has_wide_weights(v) else self.precision[v].weight_bits for v in convs)
        balance = Balance(summary, convs, min(widths))
        if bits == 16 and not must_have_bits and not balance.needs_16_bits():
            bits = 8
        # A tied weight is stored once, so it cannot take in the scales of each of its inputs.
        can_absorb_scales = all(len(users[user.inputs[1]]) == 1 for user in convs)
        can_absorb_scales = can_absorb_scales and self.tied_tables.keys().isdisjoint(convs)
        # Nor can weights that bring their own scales.
        can_absorb_scales = can_absorb_scales and all(
            own_scales(user.inputs[1]) is None for user in convs
        )
        by_channel = x in self.by_channel and choice.per_channel and can_absorb_scales
        least_top = 0.0
        if x in self.gates and self.policy.gates_in_16_bits:
            least_top = self.gates[x].reach * self.gates[x].top / _GATE_INPUT_STRETCH[bits]
        grid = balance.grid(bits, by_channel, clamp_ceiling(x), least_top)
        if len(users[x]) == 1 and math.isinf(clamp_ceiling(x)):
            grid = with_room_for_features(grid, conv, self.graph, self.policy)
        return self._conv_grids.setdefault(key, grid)


def _common_grid(requests: list[Grid | None]) -> Grid | None:
    """The grid that every request is for, if there is one."""
    return (
        requests[0]
        if requests and requests[0] and all(map(requests[0].matches, requests))
        else None
    )
