"""The first half of planning: what each tensor's producers decide, whatever reads it."""

import math
from collections.abc import Mapping

from lowering.bounds import magnitude
from lowering.build import own_scales
from lowering.composites import Composite
from lowering.passes.views import behind_views
from lowering.registry import Unsupported
from quantizer.calibration.ranges import Ranges
from quantizer.forms.tables import relu_correction_grids, table_sqnr, without_flat_ends
from quantizer.grids import Grid
from quantizer.patterns.gates import Gate, gate_of
from quantizer.pins import keeps_grid, pin_behind
from quantizer.planning.samples import sample_grids
from quantizer.planning.wide_range import WideRange
from quantizer.planning.widening import Widen, Widened, name_of
from quantizer.policy import Policy
from quantizer.precision import CalibrationError, Precision
from quantizer.tuning import TUNING
from tosa_ref import DType, Graph, Node, supports
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, Op

# These have integer forms for 16-bit operands on every target.
_ALWAYS_TAKE_16_BITS = (Composite.FUNCTION, Composite.SOFTMAX, Op.MUL, Op.ARGMAX, Composite.ORDER)
_PORT_TABLE_DB = 15


class ForwardAnalysis:
    """Visits the graph from inputs to outputs. `Plan` then chooses grids in the other direction."""

    def __init__(
        self,
        graph: Graph,
        policy: Policy,
        ranges: Ranges,
        precision: Mapping[Node, Precision],
        float_nodes: set[Node],
        state: dict[Node, Node],
        widened: Widened,
    ) -> None:
        self.graph, self.policy, self.ranges, self.precision = graph, policy, ranges, precision
        self.target, self.widened = policy.target, widened
        self.float_nodes = float_nodes
        """The operators that stay in float."""
        self.state = state
        self.samples = sample_grids(graph, state)
        """The exact grids of the tensors that hold int16 samples."""
        pins: dict[Node, Node] = {}
        self.pins: dict[Node, Grid] = {}
        """The grids that the model itself holds."""
        self.interpolated: set[Node] = set()
        """Functions whose int8 table is too inaccurate, so they interpolate from a 16-bit input."""
        self.gates: dict[Node, Gate] = {}
        """Those of them that are computed as x times a gate."""
        self.relu_corrections: dict[Node, tuple[Grid, Grid]] = {}
        """Those of them that are computed as ReLU plus a table, with that table's two grids."""
        self.by_channel: set[Node] = set()
        """The tensors that can have a scale for each channel at no cost."""
        for node in graph.nodes:
            if node.dtype.is_float and (pin := pin_behind(node, pins)):
                pins[node], self.pins[node] = pin, Grid.of_pin(pin)
        self.wide = WideRange(graph, ranges, {n for n in graph.nodes if self._is_settled(n, pins)})
        for node in graph.nodes:
            if not node.dtype.is_float or node in self.wide.floating:
                continue
            if node.op == Composite.FUNCTION and self._wants_interpolation(node):
                self.interpolated.add(node)
                if not self.holds_small_integers(node.inputs[0]):
                    self._choose_wide_form(node)
            if self._takes_channel_scales(node) and node not in ranges.mask_magnitudes:
                self.by_channel.add(node)

    def _is_settled(self, node: Node, pins: Mapping[Node, Node]) -> bool:
        """Whether the user, the model's own scales, a mask or a lookup decides a node's form."""
        if node in self.ranges.stand_ins.replaced:
            return True
        choice = self.precision[node]
        if choice.bits == 8 or choice.weight_bits < 8 or node in self.float_nodes:
            return True
        # A pin without an origin is only a port's fixed scale.
        is_pinned = any(x in pins and pins[x].origins for x in (node, *node.inputs))
        return is_pinned or node in self.ranges.mask_magnitudes or node in self.ranges.lookups

    def _choose_wide_form(self, node: Node) -> None:
        """Find a form that is cheaper or more accurate than interpolating the function itself."""
        chain, can_add_relu = node.attrs["chain"], self.policy.cheap_32_bit_sums
        span = self.ranges.expected_range(node.inputs[0], 16) if can_add_relu else None
        wants_gate = not self.policy.has_wide_table or Widen("gate", name_of(node)) in self.widened
        if wants_gate and (gate := self.gate_for(node)):
            self.gates[node] = gate
        elif span and (grids := relu_correction_grids(chain, span)):
            self.relu_corrections[node] = grids

    def gate_for(self, node: Node) -> Gate | None:
        """The gate by which a function can be computed, if a table of it is too inaccurate."""
        x = node.inputs[0]
        if self.policy.prefers_wide_table or x in self.pins or not self.ranges.observed(x):
            return None
        return gate_of(node.attrs["chain"])

    def could_pass_channel_scales(self, node: Node) -> bool:
        """Whether widening a function would give a depthwise layer a scale for each channel."""
        if node.op != Composite.FUNCTION or not self.feeds_depthwise_alone(node):
            return False
        return self.policy.channel_scales_anywhere or self.policy.chains_operators

    def feeds_depthwise_alone(self, node: Node) -> bool:
        """Whether a function lies between two layers that could scale each channel."""
        x, users, outputs = node.inputs[0], self.graph.users, self.graph.outputs
        alone = len(users[x]) == 1 and x not in outputs and node not in outputs
        return (
            alone
            and x.op in CONVOLUTIONS
            and x in self.by_channel
            and ([user.op for user in users[node]] == [Op.DEPTHWISE_CONV2D])
        )

    def gate_bits(self, node: Node) -> int:
        """The width of the table of a function's gate."""
        chosen = Widen("gate", name_of(node)) in self.widened or self.precision[node].bits == 16
        return 16 if chosen or self.policy.has_wide_table else 8

    def own_grid(self, node: Node, bits: int, clip: bool = True) -> Grid | None:
        """A tensor's pinned grid, or else its calibrated one, or None if it has neither."""
        exact = self.samples.get(node) if bits == 16 else None
        return self.pins.get(node) or exact or self.ranges.grid(node, bits, clip)

    def required_grid(self, node: Node, bits: int, clip: bool = True) -> Grid:
        """As `own_grid`, for a tensor that cannot be quantized without one."""
        if (grid := self.own_grid(node, bits, clip)) is None:
            raise CalibrationError(
                f"the model holds no scale for {_name(node)!r}: "
                "quantize it too, or pass calibration="
            )
        return grid

    def narrow_operand_grid(self, reader: Node, x: Node, bits: int, clip: bool = True) -> Grid:
        """As `required_grid`, for an operand of an operator that takes only 8 or 16 bits.

        A rehearsal refuses a pin that is too wide, so that the reader stays on the host. But
        optimizing can put a pin right before a reader that was claimed, as by dropping `x * 1`.
        That reader gets the calibrated grid which it would have had without the optimization.
        """
        pin = self.pins.get(x)
        if pin is None or (problem := self._too_wide(reader, pin)) is None:
            return self.required_grid(x, bits, clip)
        if self.ranges.is_rehearsal:
            raise Unsupported(problem)
        if (grid := self.ranges.grid(x, bits, clip)) is None:
            raise CalibrationError(f"{problem}: pass calibration= to rescale {_name(x)!r}")
        return grid

    def _too_wide(self, reader: Node, pin: Grid) -> str | None:
        """Why an operator cannot read a pinned grid, if it cannot."""
        if pin.bits > 16:
            return "the model's scale for its input has 32 bits, and it takes at most 16"
        if pin.bits == 8 or reader.op in _ALWAYS_TAKE_16_BITS:
            return None
        if reader.op in self.policy.only_8_bits:
            return f"the device has no {reader.op} of int16 activations"
        if self.needs_int4(reader) and reader.op in CONVOLUTIONS:
            return "TOSA has 4-bit weights only with 8-bit activations"
        if not supports(self.target, reader.op, pin.dtype):
            return f"{reader.op} of int16 activations needs +int16"
        return None

    def needs_int4(self, node: Node) -> bool:
        """Whether a layer's narrow weights save room only as int4, which takes 8-bit inputs."""
        return self.precision[node].fits_int4 and not self.policy.compresses_weights

    def can_widen(self, node: Node) -> bool:
        """Whether an operator's activations may get 16 bits without the user asking for it."""
        choice = self.precision[node]
        # Beside 4-bit weights, 16 bits are two bytes whose products are summed in 32.
        is_slow = self.needs_int4(node) and not self.policy.cheap_32_bit_sums
        if choice.bits or is_slow or node.op in self.policy.only_8_bits:
            return False
        if node.op in CONVOLUTIONS and node.inputs[1].op == Op.CONST:
            return True
        needs_int16 = node.op in CONVOLUTIONS or node.op == Op.RESIZE
        return not needs_int16 or supports(self.target, node.op, DType.INT16)

    def can_widen_weights(self, node: Node) -> bool:
        if node.op not in CONVOLUTIONS or self.precision[node] != Precision():
            return False
        weight = node.inputs[1]
        return weight.op == Op.CONST and own_scales(weight) is None

    def can_narrow_weights(self, node: Node) -> bool:
        """A layer on the way to a value of wide range needs all of its bits."""
        wide = self.wide
        groups = wide.floating, wide.feeds, wide.wide_weights, wide.spectrum_readers
        is_free = node not in self.float_nodes and not any(node in group for group in groups)
        return self.can_widen_weights(node) and is_free and node.inputs[0] not in self.pins

    def can_widen_sum(self, node: Node) -> bool:
        """Whether a sum that would be narrowed may keep 32 bits, as all its readers take them."""
        is_narrowed = node.op in (Op.ADD, Op.SUB) and self.policy.result_bits < 32
        if not is_narrowed or self.pins or self.precision[node].bits or node in self.graph.outputs:
            return False
        return all(user.op in (Op.ADD, Op.SUB, Composite.NORM) for user in self.graph.users[node])

    def keeps_32_bits(self, node: Node) -> bool:
        if node in self.wide.unrounded:
            return True
        return Widen("sum", name_of(node)) in self.widened and self.can_widen_sum(node)

    def is_widened(self, node: Node) -> bool:
        if node in self.wide.floating or node in self.wide.feeds:
            return node.op != Op.TRANSPOSE_CONV2D or self.can_widen(node)
        is_chosen = Widen("activations", name_of(node)) in self.widened
        return (is_chosen or node in self.wide.spectrum_readers) and self.can_widen(node)

    def has_wide_weights(self, node: Node) -> bool:
        if node in self.wide.wide_weights:
            return own_scales(node.inputs[1]) is None
        return Widen("weights", name_of(node)) in self.widened and self.can_widen_weights(node)

    def bits(self, node: Node) -> int:
        """The width of an operator's activations."""
        return 16 if self.is_widened(node) else self.default_bits(node)

    def default_bits(self, node: Node) -> int:
        """The width without widening: the user's choice, or else the target's."""
        choice = self.precision[node]
        # A matrix product that lacks 16 bits is made of products of bytes, if the user asks.
        by_bytes = node.op == Op.MATMUL and choice.bits == 16
        if node.op in self.policy.only_8_bits and not by_bytes:
            return 8
        if isinstance(choice.bits, int):
            return choice.bits
        if self.needs_int4(node):
            return 8
        return 16 if self._reads_pooled_mean(node) else self.policy.default_bits

    def _reads_pooled_mean(self, node: Node) -> bool:
        """A layer on one vector only waits for its weights, so 16 bits cost it nothing."""
        is_layer = node.op in CONVOLUTIONS and node.inputs[1].op == Op.CONST
        return is_layer and self.policy.pools(behind_views(node.inputs[0]))

    def joins_unequal_ranges(self, node: Node) -> bool:
        """Whether a node joins tensors whose ranges are too different to share a scale."""
        if node.op not in JOINING:
            return False
        magnitudes = [
            magnitude(self.ranges.observed(v) or (0, 0)) for v in node.inputs if v.dtype.is_float
        ]
        return max(magnitudes) > TUNING.max_joined_range_ratio * min(
            filter(None, magnitudes), default=math.inf
        )

    def _takes_channel_scales(self, node: Node) -> bool:
        if keeps_grid(node):
            return node.inputs[0] in self.by_channel and _keeps_channels(node)
        if not self.policy.channel_scales_anywhere:
            if node in self.gates:
                return self.feeds_depthwise_alone(node)
            if node.op in CONVOLUTIONS:
                return not self.has_wide_weights(node)
            return self.policy.chains_operators and (
                node in self.interpolated or node.op in (Op.ADD, Op.SUB, Op.MUL)
            )
        if node.op == Composite.FUNCTION or node.op in JOINING:
            return node in self.interpolated or self.joins_unequal_ranges(node)
        return node.op not in (Op.INPUT, Op.CONST, Composite.PIN, Op.RESIZE)

    def holds_small_integers(self, node: Node) -> bool:
        """Whether a tensor is made of counts that int8 holds exactly."""
        summary = self.ranges.summary(node)
        return bool(summary and summary.all_integers and summary.high - summary.low < 256)

    def _wants_interpolation(self, node: Node) -> bool:
        x, summary = node.inputs[0], self.ranges.summary(node.inputs[0])
        if node in self.ranges.mask_magnitudes:
            return False  # A mask must be looked up exactly.
        if self.holds_small_integers(x):
            return self.precision[node].bits == 16 and self.policy.has_wide_table_for(x)
        if x in self.pins:
            return self.pins[x].bits > 8
        if self.ranges.integers.is_periodic(x):
            return True
        if self.bits(node) == 16 or self.precision[node].bits == 8:
            return self.bits(node) == 16
        if summary is None:
            return False
        if self.policy.chains_operators and x.op in CONVOLUTIONS and self.graph.users[x] == [node]:
            return True
        chain, result = node.attrs["chain"], self.required_grid(node, 8)
        source = Grid.spanning(
            *without_flat_ends(chain, self.required_grid(x, 8, False).span, result), 8
        )
        # A wider port costs the caller too, so it is only for a table that would be of no use.
        bar = _PORT_TABLE_DB if behind_views(x).op == Op.INPUT else self.policy.table_sqnr_bar
        return table_sqnr(chain, summary.sample, source, result) < bar


def _name(node: Node) -> str:
    return node.name or next((origin.node for origin in node.origins), node.op)


def _keeps_channels(node: Node) -> bool:
    """Whether an operator can pass on a scale for each channel."""
    if node.op == Op.CLAMP:
        return bool(node.attrs["min_val"] == 0 < node.attrs["max_val"])
    moves = node.op in (Op.RESHAPE, Op.SLICE, Op.MAX_POOL2D, Op.PAD) and not node.attrs.get(
        "pad_const"
    )
    return moves and node.rank > 0 and node.shape[-1:] == node.inputs[0].shape[-1:]


def clamp_ceiling(node: Node) -> float:
    """The lowest upper limit of the clamps that a tensor's channel scales would pass through."""
    top = math.inf
    while _keeps_channels(node):
        top, node = min(top, node.attrs.get("max_val", top)), node.inputs[0]
    return top
