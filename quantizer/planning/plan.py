"""Decides the grid that each tensor is kept on, from the outputs back.

A reader asks for a grid, or for None: as wide as it comes. An operator that only moves or clamps
values asks for the grid that it was asked for, so the one RESCALE lands right after the arithmetic.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from lowering.bounds import hull
from lowering.build import own_scales, scalar_value
from lowering.composites import Composite
from lowering.passes.views import behind_views
from quantizer.calibration.ranges import Ranges
from quantizer.forms.tables import trimmed
from quantizer.grids import Grid
from quantizer.pins import keeps_grid
from quantizer.planning.balancing import Balance
from quantizer.planning.traits import Traits, ceiling
from quantizer.policy import Policy
from quantizer.precision import Precision
from tosa_ref import DType, Graph, Node, supports
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, MOVEMENT, VIEWS, Op

_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Composite.NORM, Composite.MEAN, Op.REDUCE_SUM, Op.SELECT)


class Plan(Traits):
    def __init__(
        self,
        graph: Graph,
        policy: Policy,
        ranges: Ranges,
        precision: Mapping[Node, Precision],
        floats: set[Node],
        state: dict[Node, Node],
    ) -> None:
        super().__init__(graph, policy, ranges, precision)
        self.state = state
        self.floats = floats
        """The operators that stay in float."""
        self.grids: dict[Node, Grid | None] = {}
        self.asked: dict[tuple[Node, Node], Grid | None] = {}
        """What a reader wants of an operand."""
        self.ports: dict[Node, Grid | None] = {}
        """The grid of each float output."""
        self._conv_grids: dict[tuple[Node, Precision], Grid] = {}

        # Errors in state add up over calls, so it has 16 bits unless it must be a variable.
        state_bits = 8 if "variable" in self.target.extensions else 16
        for source, update in state.items():
            before, after = (ranges.expected(node, state_bits) for node in (source, update))
            if before and after:
                grid = Grid.spanning(*hull(before, after), state_bits)
                self.grids[source] = self.ports[update] = grid
        wanted: dict[Node, list[Grid | None]] = defaultdict(list)
        for node in graph.outputs:
            if node.dtype.is_float and node not in floats:
                wanted[node].append(self.ports.setdefault(node, self._output(node)))
        for node in reversed(graph.nodes):
            self._decide(node, wanted)

    def is_interior(self, node: Node) -> bool:
        """Whether a tensor is only a step on the way to its one reader's result."""
        users, grid = self.graph.users[node], self.grids.get(node)
        if len(users) != 1 or node in self.ports or node.op == Op.INPUT:
            return False
        lent = keeps_grid(users[0]) or users[0].op in (Composite.PIN, Composite.FUNCTION)
        return (
            (lent and grid is not None)
            or node.op == Composite.SOFTMAX
            or node in self.ranges.depths
        )

    def attention(self, matmul: Node) -> Node | None:
        """The softmax that gives a product its left operand, if it can be normalized afterwards."""
        x = matmul.inputs[0]
        x = x.inputs[0] if x.op == Op.RESHAPE and len(self.graph.users[x]) == 1 else x
        fits = x.op == Composite.SOFTMAX and not x.attrs["log"] and x.attrs["axis"] == x.rank - 1
        same_rows = fits and x.shape[-1] == matmul.inputs[0].shape[-1]
        return x if same_rows and self.floats.isdisjoint((x, matmul)) else None

    def table_result(self, node: Node) -> Grid | None:
        planned = self.grids.get(node)
        if node in self.interpolated:
            return self.own(node, 16)
        if planned and planned.bits == 8 and not planned.per_channel:
            return planned
        return self.own(node, 8)

    def _decide(self, node: Node, wanted: dict[Node, list[Grid | None]]) -> None:
        users, idle = self.graph.users[node], node.op in MOVEMENT or node.op == Op.INPUT
        if idle and users and self.floats.issuperset(users) and node not in self.ports:
            self.floats.add(node)
        if node.dtype.is_float and node.op != Op.CONST and node not in self.floats:
            resolve = self._input if node.op == Op.INPUT else self._resolve
            self.grids[node] = self.grids.get(node) or resolve(node, wanted[node])
        for operand in node.inputs:
            if operand.dtype.is_float and (node, operand) not in self.asked:
                grid = None if node in self.floats else self._ask(node, operand)
                self.asked[node, operand] = grid
                wanted[operand].append(grid)

    def _output(self, node: Node) -> Grid | None:
        source = behind_views(node)
        return self.own(node, 16 if self.joins_unlike_scales(source) else self.bits(source), False)

    def _input(self, node: Node, wanted: list[Grid | None]) -> Grid:
        """A port is wider than the target's default only where the model or the user says so."""
        readers, agreed = list(self._readers(node)), _agreed(wanted)
        bits = max(map(self.bits, readers))
        pinned = any(reader.op in (Composite.PIN, Composite.QUANTIZE) for reader in readers)
        if agreed and not agreed.per_channel and (pinned or agreed.bits <= bits):
            return agreed
        pin = next(filter(None, wanted), None) if pinned else None
        if self.ranges.seen(node) is None and (pin or not wanted):
            return pin or Grid.spanning(0, 0, 8)
        return self.required(node, bits, clip=node not in self.ports)

    def _readers(self, node: Node) -> Iterator[Node]:
        pending = [node]
        while pending:
            yield (node := pending.pop())
            if node.op in VIEWS or node.op == Op.INPUT:
                pending += self.graph.users[node]

    def _resolve(self, node: Node, wanted: list[Grid | None]) -> Grid | None:
        if node.op == Composite.PIN:
            return self.pins[node]
        agreed = _agreed(wanted)
        if agreed and self.joins_unlike_scales(node) and (agreed.bits == 8 or agreed.per_channel):
            agreed, wanted = None, [None]
        has_int16 = supports(self.target, node.op, DType.INT16) and node.op != Op.CONCAT
        if agreed and (
            agreed.bits == 8 or has_int16 or not (keeps_grid(node) or node.op in JOINING)
        ):
            return agreed
        narrow_only = node.op in (Op.MAX_POOL2D, Op.RESIZE) or node.attrs.get("pad_const")
        if not narrow_only and not self.policy.narrow_between_operators:
            return None
        if narrow_only and not has_int16:
            return self.required(node, 8)
        # The device fuses an operator with the one RESCALE that reads it.
        bits = max((grid.bits if grid else 16 for grid in wanted), default=8)
        return self.own(node, bits, clip=node not in self.ports)

    def _ask(self, node: Node, x: Node) -> Grid | None:
        own, first = self.grids.get(node), x is node.inputs[0]
        if node.op in (Composite.PIN, Composite.QUANTIZE):
            return Grid.of_pin(node)
        if keeps_grid(node) or node.op in JOINING:
            return own
        if node.op in CONVOLUTIONS and first:
            return self._conv_input(node)
        if node.op in CONVOLUTIONS:
            return self.required(x, 8) if x is node.inputs[1] and x.op != Op.CONST else None
        if node.op == Op.MATMUL and first and self.attention(node):
            return None
        if node.op in (Op.MATMUL, Op.AVG_POOL2D, Op.RESIZE):
            return self.required(x, self.bits(node))
        if node.op == Composite.FUNCTION:
            return None if node in self.bends else self._table_input(node)
        factor = max(scalar_value(v) or 0 for v in node.inputs) if node.op == Op.MUL else 0
        if own and 0 < factor < math.inf and x not in self.ranges.depths:
            return Grid(own.dtype, own.scale / factor, own.zero_point)
        if not self.policy.narrow_between_operators or x.op == Op.CONST:
            return None
        # Arithmetic with an 8-bit result takes 8 bits, but not from other arithmetic,
        # nor in a model that holds its own scales and so expects no other rounding.
        inner = x.op in _ARITHMETIC and len(self.graph.users[x]) == 1
        wide = (
            inner
            or self.pins
            or x in self.ranges.depths
            or node.op in (Composite.NORM, Composite.SOFTMAX)
        )
        return self.own(x, 8 if own and own.bits == 8 and not wide else 16)

    def _table_input(self, node: Node) -> Grid:
        x, bits = node.inputs[0], 16 if node in self.interpolated else 8
        source, summary = self.required(x, bits, clip=False), self.ranges.summary(x)
        result = self.table_result(node)
        if x in self.pins or result is None or (summary and summary.whole):
            return source
        span = self.ranges.expected(x, bits) or source.span
        return Grid.spanning(*trimmed(node.attrs["chain"], span, result), bits)

    def _conv_input(self, conv: Node) -> Grid:
        x, choice, bits = conv.inputs[0], self.precision[conv], self.bits(conv)
        summary, users = self.ranges.summaries.get(x), self.graph.users
        if x in self.pins or summary is None or summary.whole or conv.inputs[1].op != Op.CONST:
            return self.required(x, bits)
        if (x, choice) in self._conv_grids:
            return self._conv_grids[x, choice]
        convs = [v for v in users[x] if v.op in CONVOLUTIONS and v.inputs[1].op == Op.CONST]
        convs = [v for v in convs if v.inputs[0] is x]
        # Other readers share these 8 bits unless they have asked for more.
        others = [self.asked.get((user, x)) for user in users[x] if user not in convs]
        if (
            self.policy.narrow_between_operators
            and others
            and all(grid is None or grid.bits == 8 for grid in others)
        ):
            return self.required(x, bits)
        balance = Balance(summary, convs, choice.weight_bits)
        if bits == 16 and choice.bits is None and not balance.needs_16_bits():
            bits = 8
        # A tied weight is stored once, so it cannot take in the scales of each of its inputs.
        untied = all(len(users[user.inputs[1]]) == 1 for user in convs)
        # Nor can weights that bring their own scales.
        untied = untied and all(own_scales(user.inputs[1]) is None for user in convs)
        by_channel = x in self.by_channel and choice.per_channel and untied
        return self._conv_grids.setdefault((x, choice), balance.grid(bits, by_channel, ceiling(x)))


def _agreed(wanted: list[Grid | None]) -> Grid | None:
    return wanted[0] if wanted and wanted[0] and all(map(wanted[0].matches, wanted)) else None
