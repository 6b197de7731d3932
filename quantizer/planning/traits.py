"""What follows for each tensor from the operators before it, whoever reads it."""

import math
from collections.abc import Mapping

from lowering.bounds import magnitude
from lowering.composites import Composite
from lowering.passes.views import behind_views
from quantizer.calibration.ranges import Ranges
from quantizer.forms.tables import bend, table_sqnr, trimmed
from quantizer.grids import Grid
from quantizer.pins import keeps_grid, pin_behind
from quantizer.policy import Policy
from quantizer.precision import CalibrationError, Precision
from tosa_ref import Graph, Node
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, Op

_UNLIKE = 8


class Traits:
    def __init__(
        self, graph: Graph, policy: Policy, ranges: Ranges, precision: Mapping[Node, Precision]
    ) -> None:
        self.graph, self.policy, self.ranges, self.precision = graph, policy, ranges, precision
        self.target = policy.target
        pins: dict[Node, Node] = {}
        self.pins: dict[Node, Grid] = {}
        """The grids that the model itself holds."""
        self.interpolated: set[Node] = set()
        """The functions that an int8 table would not do justice."""
        self.bends: dict[Node, tuple[Grid, Grid]] = {}
        """Those of them whose input spans far more than the part where they are not ReLU."""
        self.by_channel: set[Node] = set()
        """The tensors that can have a scale for each channel at no cost."""
        for node in graph.nodes:
            if not node.dtype.is_float:
                continue
            if pin := pin_behind(node, pins):
                pins[node], self.pins[node] = pin, Grid.of_pin(pin)
            if node.op == Composite.FUNCTION and self._wants_interpolation(node):
                self.interpolated.add(node)
                span = (
                    None if policy.narrow_between_operators else ranges.expected(node.inputs[0], 16)
                )
                if span and (grids := bend(node.attrs["chain"], span)):
                    self.bends[node] = grids
            if self._takes_channel_scales(node) and node not in ranges.depths:
                self.by_channel.add(node)

    def own(self, node: Node, bits: int, clip: bool = True) -> Grid | None:
        """The grid that suits a tensor, or None if nothing is known of it."""
        return self.pins.get(node) or self.ranges.grid(node, bits, clip)

    def required(self, node: Node, bits: int, clip: bool = True) -> Grid:
        if (grid := self.own(node, bits, clip)) is None:
            name = node.name or next((origin.node for origin in node.origins), node.op)
            raise CalibrationError(
                f"the model holds no scale for {name!r}: quantize it too, or pass calibration="
            )
        return grid

    def bits(self, node: Node) -> int:
        """The width of an operator's activations: the user's choice, or else the target's."""
        choice = self.precision[node]
        if node.op in self.policy.only_8_bits or choice.weight_bits == 4:
            return 8
        if isinstance(choice.bits, int):
            return choice.bits
        return 16 if "int16" in self.target.extensions and self.policy.prefers_16_bits else 8

    def joins_unlike_scales(self, node: Node) -> bool:
        if node.op not in JOINING:
            return False
        sizes = [magnitude(self.ranges.seen(v) or (0, 0)) for v in node.inputs if v.dtype.is_float]
        return max(sizes) > _UNLIKE * min(filter(None, sizes), default=math.inf)

    def _takes_channel_scales(self, node: Node) -> bool:
        if keeps_grid(node):
            return node.inputs[0] in self.by_channel and _keeps_channels(node)
        if not self.policy.channel_scales_anywhere:
            return node.op in CONVOLUTIONS
        if node.op == Composite.FUNCTION or node.op in JOINING:
            return node in self.interpolated or self.joins_unlike_scales(node)
        return node.op not in (Op.INPUT, Op.CONST, Composite.PIN, Op.RESIZE)

    def _wants_interpolation(self, node: Node) -> bool:
        x, summary = node.inputs[0], self.ranges.summary(node.inputs[0])
        counts = summary and summary.whole and summary.high - summary.low < 256
        if counts or node in self.ranges.depths:
            return False  # Counts and masks must be looked up exactly.
        if x in self.pins:
            return self.pins[x].bits > 8
        if self.bits(node) == 16 or self.precision[node].bits == 8:
            return self.bits(node) == 16
        if summary is None or behind_views(x).op == Op.INPUT:
            return False
        chain, result = node.attrs["chain"], self.required(node, 8)
        source = Grid.spanning(*trimmed(chain, self.required(x, 8, False).span, result), 8)
        return table_sqnr(chain, summary.sample, source, result) < self.policy.table_sqnr_bar


def _keeps_channels(node: Node) -> bool:
    """Whether an operator can pass on a scale for each channel."""
    if node.op == Op.CLAMP:
        return bool(node.attrs["min_val"] == 0 < node.attrs["max_val"])
    moves = node.op in (Op.RESHAPE, Op.SLICE, Op.MAX_POOL2D, Op.PAD) and not node.attrs.get(
        "pad_const"
    )
    return moves and node.rank > 0 and node.shape[-1:] == node.inputs[0].shape[-1:]


def ceiling(node: Node) -> float:
    """The lowest top of the clamps that a scale for each channel would pass through."""
    top = math.inf
    while _keeps_channels(node):
        top, node = min(top, node.attrs.get("max_val", top)), node.inputs[0]
    return top
