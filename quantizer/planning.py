"""Decides the grid that each tensor is kept on, from the outputs back.

A reader asks for a grid, or for None: as wide as it comes. An operator that only moves or clamps
values asks for the grid that it was asked for, so the one RESCALE lands right after the arithmetic.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from lowering.bounds import hull, magnitude
from lowering.build import CONVOLUTIONS, MOVEMENT, VIEWS, scalar_value
from lowering.views import behind_views
from quantizer.balancing import Balance
from quantizer.grids import Grid
from quantizer.precision import CalibrationError, Precision
from quantizer.ranges import Ranges
from quantizer.tables import has_wide_table, table_sqnr, trimmed
from tosa_ref import DType, Graph, Node, Target, supports

PASSING = MOVEMENT | {"PAD", "CLAMP", "MAX_POOL2D", "REDUCE_MAX", "REDUCE_MIN", "GATHER", "RESIZE"}
"""Operators whose result can stay on the grid of their operand."""
JOINING = ("CONCAT", "SCATTER")
_ARITHMETIC = ("ADD", "SUB", "MUL", "NORM", "MEAN", "REDUCE_SUM", "SELECT")
_UNLIKE = 8


class Plan:
    def __init__(
        self,
        graph: Graph,
        target: Target,
        ranges: Ranges,
        precision: Callable[[Node], Precision],
        floats: set[Node],
        state: dict[Node, Node],
    ) -> None:
        self.graph, self.target, self.ranges, self.precision = graph, target, ranges, precision
        self.floats = floats
        """The operators that stay in float."""
        self.default_bits = 16 if "int16" in target.extensions and not target.npu else 8
        self.grids: dict[Node, Grid | None] = {}
        self.asked: dict[tuple[Node, Node], Grid | None] = {}
        """What a reader wants of an operand."""
        self.ports: dict[Node, Grid | None] = {}
        """The grid of each float output."""
        self.pins: dict[Node, Grid] = {}
        self.interpolated: set[Node] = set()
        """The functions that an int8 table would not do justice."""
        self._state = state
        self._by_channel: set[Node] = set()
        self._conv_grids: dict[tuple[Node, Precision], Grid] = {}
        for node in graph.nodes:
            if node.dtype.is_float:
                self._look_ahead(node)
        self._decide()

    def own(self, node: Node, bits: int, clip: bool = True) -> Grid | None:
        """The grid that suits a tensor, or None if nothing is known of it."""
        return self.pins.get(node) or self.ranges.grid(node, bits, clip)

    def is_interior(self, node: Node) -> bool:
        """Whether a tensor is only a step on the way to its one reader's result."""
        users, grid = self.graph.users[node], self.grids.get(node)
        if len(users) != 1 or node in self.ports or node.op == "INPUT":
            return False
        lent = users[0].op in PASSING or users[0].op in ("PIN", "FUNCTION")
        return (lent and grid is not None) or node.op == "SOFTMAX" or node in self.ranges.depths

    def _required(self, node: Node, bits: int, clip: bool = True) -> Grid:
        if (grid := self.own(node, bits, clip)) is None:
            name = node.name or next((origin.node for origin in node.origins), node.op)
            raise CalibrationError(
                f"the model holds no scale for {name!r}: quantize it too, or pass calibration="
            )
        return grid

    def _look_ahead(self, node: Node) -> None:
        """Note what follows from a tensor's operands."""
        x = node.inputs[0] if node.inputs else node
        if node.op == "PIN":
            self.pins[node] = Grid.of_pin(node)
        elif node.op in PASSING or node.op == "CONCAT":
            # Zero is on every grid.
            sources = [v for v in node.inputs if v.op != "CONST" or v.array.any()]
            pin, *others = [self.pins.get(v) for v in sources if v.dtype.is_float] or [None]
            if pin and all(map(pin.matches, others)) and not node.attrs.get("pad_const"):
                self.pins[node] = pin
        elif node.op == "FUNCTION" and self._wants_interpolation(node):
            self.interpolated.add(node)

        if node.op in PASSING:
            by_channel = x in self._by_channel and _keeps_channels(node)
        elif node.op == "FUNCTION":
            by_channel = node in self.interpolated
        elif node.op in JOINING:
            by_channel = self._joins_unlike_scales(node)
        else:
            by_channel = node.op not in ("INPUT", "CONST", "PIN")
        # An NPU has a multiplier for each channel only at the end of a convolution.
        if self.target.npu and node.op not in PASSING and node.op not in CONVOLUTIONS:
            by_channel = False
        if by_channel and node not in self.ranges.depths:
            self._by_channel.add(node)

    def _wants_interpolation(self, node: Node) -> bool:
        x, bits = node.inputs[0], self.precision(node).bits or self.default_bits
        summary = self.ranges.summary(x)
        # Counts and masks must be looked up exactly.
        if node in self.ranges.depths or (
            summary and summary.whole and summary.high - summary.low < 256
        ):
            return False
        if x in self.pins:
            return self.pins[x].bits > 8
        if bits == 16 or self.precision(node).bits == 8:
            return bits == 16
        if summary is None or behind_views(x).op == "INPUT":
            return False
        chain, result = node.attrs["chain"], self._required(node, 8)
        source = Grid.spanning(*trimmed(chain, self._required(x, 8, False).span, result), 8)
        # Interpolation is one operator with a 16-bit TABLE, many without, and slow on an NPU.
        enough = 22 if self.target.npu else 42 if has_wide_table(self.target) else 32
        return table_sqnr(chain, summary.sample, source, result) < enough

    def _joins_unlike_scales(self, node: Node) -> bool:
        sizes = [magnitude(self.ranges.seen(v) or (0, 0)) for v in node.inputs if v.dtype.is_float]
        return max(sizes) > _UNLIKE * min(filter(None, sizes), default=math.inf)

    def _decide(self) -> None:
        wanted: dict[Node, list[Grid | None]] = defaultdict(list)
        for source, update in self._state.items():
            ends = [self.ranges.expected(node, self._state_bits) for node in (source, update)]
            if all(ends):
                grid = Grid.spanning(*hull(*filter(None, ends)), self._state_bits)
                self.grids[source] = self.ports[update] = grid
        for node in self.graph.outputs:
            if node.dtype.is_float and node not in self.floats:
                wanted[node].append(self.ports.setdefault(node, self._port(node)))
        for node in reversed(self.graph.nodes):
            users = self.graph.users[node]
            idle = node.op in MOVEMENT or node.op == "INPUT"
            if idle and users and self.floats.issuperset(users) and node not in self.ports:
                self.floats.add(node)
            if node.dtype.is_float and node.op != "CONST" and node not in self.floats:
                self.grids[node] = self.grids.get(node) or self._resolve(node, wanted[node])
            for operand in node.inputs:
                if operand.dtype.is_float and (node, operand) not in self.asked:
                    grid = None if node in self.floats else self._ask(node, operand)
                    self.asked[node, operand] = grid
                    wanted[operand].append(grid)

    @property
    def _state_bits(self) -> int:
        """Errors in state add up over calls, so it has 16 bits unless it must be a variable."""
        return 8 if "variable" in self.target.extensions else 16

    def _port(self, node: Node) -> Grid | None:
        source = behind_views(node)
        wide = self.precision(source).bits == 16 or (
            source.op == "CONCAT" and self._joins_unlike_scales(source)
        )
        return self.own(
            node, 16 if wide else self.precision(source).bits or self.default_bits, False
        )

    def _resolve(self, node: Node, wanted: list[Grid | None]) -> Grid | None:
        agreed = wanted[0] if wanted and wanted[0] and all(map(wanted[0].matches, wanted)) else None
        if node.op == "INPUT":
            # Wider than the default only where the model or the user says so.
            bits = max(
                self.precision(user).bits or self.default_bits for user in self._readers(node)
            )
            pinned = any(user.op in ("PIN", "QUANTIZE") for user in self._readers(node))
            if agreed and not agreed.per_channel and (pinned or agreed.bits <= bits):
                return agreed
            pin = next((grid for grid in wanted if grid), None) if pinned else None
            if self.ranges.seen(node) is None and (pin or not wanted):
                return pin or Grid.spanning(0, 0, 8)
            return self._required(node, bits, clip=node not in self.graph.outputs)
        if node.op == "PIN":
            return self.pins[node]
        unlike = node.op == "CONCAT" and self._joins_unlike_scales(node)
        if agreed and unlike and (agreed.bits == 8 or agreed.per_channel):
            agreed, wanted = None, [None]
        has_int16 = supports(self.target, node.op, DType.INT16) and node.op != "CONCAT"
        if agreed and (agreed.bits == 8 or has_int16 or node.op not in (*PASSING, *JOINING)):
            return agreed
        narrow_only = node.op in ("MAX_POOL2D", "RESIZE") or node.attrs.get("pad_const")
        if not narrow_only and not self.target.npu:
            return None
        if narrow_only and not has_int16:
            return self._required(node, 8)
        # An NPU fuses an operator with the one RESCALE that reads it, and moves int32 slowly.
        bits = max((grid.bits if grid else 16 for grid in wanted), default=8)
        return self.own(node, bits, clip=node not in self.graph.outputs)

    def _readers(self, node: Node) -> Iterable[Node]:
        pending = [node]
        while pending:
            node = pending.pop()
            yield node
            if node.op in VIEWS or node.op == "INPUT":
                pending += self.graph.users[node]

    def _ask(self, node: Node, x: Node) -> Grid | None:
        own = self.grids.get(node)
        if node.op in ("PIN", "QUANTIZE"):
            return Grid.of_pin(node)
        if node.op in PASSING or node.op in JOINING:
            return own
        if node.op in CONVOLUTIONS:
            if x is node.inputs[0]:
                return self._conv_input(node)
            return self._required(x, 8) if x is node.inputs[1] and x.op != "CONST" else None
        if node.op == "MATMUL":
            return (
                None
                if x is node.inputs[0] and self.attention(node)
                else self._required(x, self.product_bits(node))
            )
        if node.op == "FUNCTION":
            return self._table_input(node)
        if node.op == "AVG_POOL2D":
            return self._required(x, self.product_bits(node))
        factor = max(scalar_value(v) or 0 for v in node.inputs) if node.op == "MUL" else 0
        if own and factor > 0 and x not in self.ranges.depths and math.isfinite(factor):
            return Grid(own.dtype, own.scale / factor, own.zero_point)
        if not self.target.npu or x.op == "CONST":
            return None
        inner = x.op in _ARITHMETIC and len(self.graph.users[x]) == 1
        narrow = own and own.bits == 8 and node.op not in ("NORM", "SOFTMAX") and not inner
        # A model that holds its own scales expects no rounding that it has not asked for.
        narrow = narrow and not self.pins
        return self.own(x, 8 if narrow and x not in self.ranges.depths else 16)

    def attention(self, matmul: Node) -> Node | None:
        """The softmax that gives a product its left operand, if that can be normalized afterwards."""
        x = matmul.inputs[0]
        x = x.inputs[0] if x.op == "RESHAPE" and len(self.graph.users[x]) == 1 else x
        fits = x.op == "SOFTMAX" and not x.attrs["log"] and x.attrs["axis"] == x.rank - 1
        same_rows = fits and x.shape[-1] == matmul.inputs[0].shape[-1]
        return x if same_rows and x not in self.floats and matmul not in self.floats else None

    def product_bits(self, node: Node) -> int:
        pins = [self.pins.get(v) for v in node.inputs]
        npu = self.target.npu
        lacks_16 = npu and npu.family != "u85" and node.op in ("MATMUL", "TRANSPOSE_CONV2D")
        if (
            lacks_16
            or self.precision(node).weight_bits == 4
            or all(p and p.bits == 8 for p in pins)
        ):
            return 8
        return int(self.precision(node).bits or self.default_bits)

    def _table_input(self, node: Node) -> Grid | None:
        x, bits = node.inputs[0], 16 if node in self.interpolated else 8
        source, summary = self._required(x, bits, clip=False), self.ranges.summary(x)
        result = self.table_result(node)
        if x in self.pins or result is None or (summary and summary.whole):
            return source
        span = self.ranges.expected(x, bits) or source.span
        return Grid.spanning(*trimmed(node.attrs["chain"], span, result), bits)

    def table_result(self, node: Node) -> Grid | None:
        planned = self.grids.get(node)
        if node in self.interpolated:
            return self.own(node, 16)
        if planned and planned.bits == 8 and not planned.per_channel:
            return planned
        return self.own(node, 8)

    def _conv_input(self, conv: Node) -> Grid:
        x, choice = conv.inputs[0], self.precision(conv)
        bits = self.product_bits(conv)
        summary = self.ranges.summaries.get(x)
        if x in self.pins or summary is None or summary.whole or conv.inputs[1].op != "CONST":
            return self._required(x, bits)
        if (x, choice) not in self._conv_grids:
            convs = [
                user
                for user in self.graph.users[x]
                if user.op in CONVOLUTIONS and user.inputs[0] is x and user.inputs[1].op == "CONST"
            ]
            balance = Balance(summary, convs, choice.weight_bits)
            if bits == 16 and choice.bits is None and not balance.needs_16_bits():
                bits = 8
            # A tied weight is stored once, so it cannot take in the scales of each of its inputs.
            by_channel = x in self._by_channel and choice.per_channel
            by_channel &= all(len(self.graph.users[user.inputs[1]]) == 1 for user in convs)
            # On an NPU, other readers share these 8 bits unless they have asked for more.
            others = [
                self.asked.get((user, x)) for user in self.graph.users[x] if user not in convs
            ]
            if (
                self.target.npu
                and others
                and all(grid is None or grid.bits == 8 for grid in others)
            ):
                self._conv_grids[x, choice] = self._required(x, bits)
            else:
                self._conv_grids[x, choice] = balance.grid(bits, by_channel, _ceiling(x))
        return self._conv_grids[x, choice]


def _keeps_channels(node: Node) -> bool:
    """Whether an operator can pass on a scale for each channel."""
    x = node.inputs[0]
    if node.op == "CLAMP":
        return bool(node.attrs["min_val"] == 0 < node.attrs["max_val"]) and x.op != "CLAMP"
    same = node.rank > 0 and x.rank > 0 and node.shape[-1] == x.shape[-1]
    return (
        same
        and node.op in ("RESHAPE", "SLICE", "MAX_POOL2D", "PAD")
        and not node.attrs.get("pad_const")
    )


def _ceiling(node: Node) -> float:
    while node.op in PASSING and _keeps_channels(node):
        if node.op == "CLAMP":
            return float(node.attrs["max_val"])
        node = node.inputs[0]
    return np.inf
