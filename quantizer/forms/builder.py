"""Builds the integer graph, one float operator at a time."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from lowering.bounds import magnitude
from lowering.build import rebuilt
from lowering.composites import Composite
from lowering.masks import MASK_THRESHOLD
from lowering.registry import Unsupported
from quantizer.forms.fixed_point import (
    RESCALE_LIMIT,
    Fixed,
    as_int32,
    from_float,
    int32_at_scale,
    multiplied,
    multiplied_onto,
    on_channel_grid_by_product,
    on_grid,
    to_float,
)
from quantizer.grids import Grid, Scale
from quantizer.planning.plan import Plan
from quantizer.weights.reuse import RoundedWeights
from quantizer.weights.rounding import IntegerWeights
from quantizer.weights.tables import Int8Rows
from tosa_ref import DType, Graph, Node, const, make, objection, originating
from tosa_ref.ir.operators import CONVOLUTIONS, MOVEMENT, Op

Form: TypeAlias = Callable[["Builder", Node], "Fixed | Node"]
SomeForm = TypeVar("SomeForm", bound=Form)
FORMS: dict[str, Form] = {}
# The names of the forms that the plan chooses by an operator's place, whatever the operator.
FLOATING, LINEAR_FEED = "floating", "linear feed"
# An int32 tensor is scaled for its worst case. Once that is this many times its calibrated range,
# typical values have under 16 bits left, so it is requantized to the calibrated range.
_MAX_WORST_CASE_RATIO = 2.0**11
# Operands of a sum keep a scale that they already have, if the sum then uses at least this much
# of int32. Otherwise they get one at which it reaches the second figure, so more sums can follow.
_MIN_SUM_INTEGER, _NEW_SUM_INTEGER = 2**20, 2**27


def form(*ops: str) -> Callable[[SomeForm], SomeForm]:
    """Register the integer form of some float operators."""

    def register(function: SomeForm) -> SomeForm:
        FORMS.update(dict.fromkeys(ops, function))
        return function

    return register


def touches_float(node: Node) -> bool:
    inner = [v for v in node.attrs.values() if isinstance(v, Graph)]
    values = (node, *node.inputs)
    return any(value.dtype.is_float for value in values) or any(
        touches_float(step) for graph in inner for step in graph.nodes
    )


class Builder:
    """Converts a plan's graph in order. Each form gets its operands through these methods.

    In a `rehearsal`, weights are made up, since only the operators and their types matter.
    """

    def __init__(self, plan: Plan, rehearsal: bool, rounded: RoundedWeights | None = None) -> None:
        self.rounded_weights = rounded or RoundedWeights()
        self.plan, self.target, self.ranges = plan, plan.target, plan.ranges
        self.policy, self.rehearsal = plan.policy, rehearsal
        self.float_nodes = set(plan.float_nodes)
        """The operators that stay in float: the plan's, and movement that follows them."""
        self.values: dict[Node, Fixed | Node] = {}
        """Each node's new form: `Fixed` if it was quantized, and otherwise a node."""
        self.weights: dict[Node, tuple[IntegerWeights, Scale]] = {}
        """Each convolution's integer weights, and the scale of the input that they are for."""
        self.input_grids: dict[Node, Grid] = {}
        """The grid on which each convolution reads its input."""
        self.cache: dict[Hashable, Any] = {}
        for node in plan.graph.nodes:
            with originating(node.origins):
                self.values[node] = self._convert(node)

    def _convert(self, node: Node) -> Fixed | Node:
        grid = self.plan.grids.get(node)
        if node.op == Op.INPUT and grid:
            return Fixed.on(Node(Op.INPUT, (), {}, grid.dtype, node.shape, name=node.name), grid)
        if not node.inputs:
            return node
        still_float = node.op in MOVEMENT and node.inputs[0] in self.float_nodes and not grid
        if still_float and node not in self.plan.output_grids:
            self.float_nodes.add(node)
        if node in self.float_nodes or not touches_float(node):
            return rebuilt(node, tuple(map(self.unquantized, node.inputs)))
        if node.op not in FORMS:
            raise Unsupported(f"{node.op} has no integer form")
        wide = self.plan.wide
        name = (
            FLOATING if node in wide.floating else LINEAR_FEED if node in wide.linear else node.op
        )
        value = FORMS[name](self, node)
        if not isinstance(value, Fixed):
            return value
        if value.node.inputs and node.op != Composite.PIN:
            # A clamp or a constant factor may fold into an earlier operator, which then names it.
            value.node.origins = tuple(dict.fromkeys((*value.node.origins, *node.origins)))
        if grid is None and self.policy.result_bits < 32 and not self.plan.keeps_32_bits(node):
            grid = self.narrow_result_grid(node, value.max_real)
        return self._no_wider_than(value, grid) if grid else value

    def narrow_result_grid(self, node: Node, max_real: float) -> Grid:
        """The grid that the plan chose for a result, or else one of 16 bits that holds it."""
        return self.plan.grids.get(node) or Grid.spanning(-max_real, max_real, 16)

    def unquantized(self, node: Node) -> Node:
        """A node in its own type, for an operator that is not quantized."""
        value = self.values[node]
        return to_float(value) if isinstance(value, Fixed) else value

    def on_exact_grid(self, node: Node, grid: Grid) -> Fixed:
        """A float tensor on the given grid."""
        if node.op == Op.CONST:
            levels = grid.quantize(np.broadcast_to(self.constant_values(node), node.shape))
            return Fixed.on(const(levels, grid.dtype), grid)
        value = self.values[node]
        return self.rounded(value, grid) if isinstance(value, Fixed) else from_float(value, grid)

    def constant_values(self, node: Node) -> Any:
        """A constant's real values, with finite numbers in place of its masks."""
        return self.ranges.values(node, self.ranges.mask_magnitudes.get(node, MASK_THRESHOLD))

    def int8_rows(self, table: Node) -> Int8Rows:
        if (key := (Int8Rows, table)) not in self.cache:
            self.cache[key] = Int8Rows.of(self.constant_values(table))
        rows: Int8Rows = self.cache[key]
        return rows

    def no_wider_than(self, node: Node, grid: Grid) -> Fixed:
        """A float tensor on the given grid, unless it already has as few bits and one scale."""
        value = self.values[node]
        return (
            self._no_wider_than(value, grid)
            if isinstance(value, Fixed)
            else self.on_exact_grid(node, grid)
        )

    def operand(self, node: Node, position: int = 0) -> Fixed:
        """An operand on the grid that the plan chose for it, or else at full precision."""
        x = node.inputs[position]
        if position == 0 and (shared := self.plan.shared_input_grid(node)):
            return self.on_exact_grid(x, shared)
        grid = self.plan.operand_grids[node, x]
        return self.full_precision(x) if grid is None else self.no_wider_than(x, grid)

    def full_precision(self, node: Node) -> Fixed:
        """A float tensor as its form left it: in up to 48 bits, and perhaps scaled by channel."""
        value = self.values[node]
        if not isinstance(value, Fixed):
            return self.on_own_grid(node, 16)
        expected = self.ranges.expected_range(node, 16)
        if expected and value.max_real > _MAX_WORST_CASE_RATIO * (magnitude(expected) or 1):
            return self.on_own_grid(node, 16)
        return value

    def on_own_grid(self, node: Node, bits: int) -> Fixed:
        """A float tensor on its pinned or calibrated grid, or else one that cannot saturate."""
        grid, value = self.plan.own_grid(node, bits), self.values[node]
        if grid is None:
            if not isinstance(value, Fixed):
                raise Unsupported("a float that stays in float needs calibration to be quantized")
            grid = Grid.spanning(-value.max_real, value.max_real, bits)
        return self.on_exact_grid(node, grid)

    def narrowed(self, reader: Node, x: Node, bits: int) -> Fixed:
        """As `on_own_grid`, for an operand of an operator that takes only 8 or 16 bits."""
        if x in self.plan.pins:
            return self.on_exact_grid(x, self.plan.narrow_operand_grid(reader, x, bits))
        return self.on_own_grid(x, bits)

    def reducible(self, reader: Node, value: Fixed) -> Fixed:
        """The first operand's value, narrowed if it is too wide for the device to reduce."""
        x = reader.inputs[0]
        if value.dtype is not DType.INT32:
            return value
        refused = objection(make(Op.REDUCE_MAX, value.node, axis=0), self.target)
        return self.narrowed(reader, x, 16) if refused else value

    def factor_of_constant(self, x: Fixed) -> Fixed:
        """An operand for `times_constant`, which would take an int8 one through int32."""
        by_int16 = self.policy.fuses_rescales and x.dtype is DType.INT8
        return on_grid(x, Grid(DType.INT16, x.scale)) if by_int16 else x

    def scaled_rows(
        self,
        node: Node,
        x: Fixed,
        factors: Fixed,
        max_real: float,
        max_integer: float = RESCALE_LIMIT,
    ) -> Fixed:
        """As `multiplied`, for an operator's result that has one factor for each row."""
        grid = self.plan.grids[node]
        fuses = self.policy.fuses_rescales and x.node.size > factors.node.size
        # A device that chains operators gains nothing, and may lose a pass, if 16 bits are read.
        most_bits = 8 if self.policy.chains_operators else 16
        is_narrow = grid and grid.bits <= most_bits and not grid.per_channel
        fused = (
            multiplied_onto(x, factors, max_real, grid) if grid and is_narrow and fuses else None
        )
        return fused or multiplied(x, factors, max_real, max_integer)

    def aligned(self, operands: Sequence[Node | Fixed], mask_magnitude: float = 0) -> list[Fixed]:
        """The operands as int32 on one scale, at which their sum cannot overflow.

        Masks in constants become `mask_magnitude`, or else exceed all that the other operands hold.
        """
        values = [
            v if isinstance(v, Fixed) or v.op == Op.CONST else self.full_precision(v)
            for v in operands
        ]
        tensors = [v for v in values if isinstance(v, Fixed)]
        mask_magnitude = mask_magnitude or 2 * sum(x.max_real for x in tensors) + 1
        arrays = {v: self.ranges.values(v, mask_magnitude) for v in values if isinstance(v, Node)}
        max_real = sum(x.max_real for x in tensors) + sum(
            float(np.abs(a).max()) for a in arrays.values()
        )
        max_real = max(max_real, 1e-30)

        def suits_all(scale: float) -> bool:
            rescaled = [
                x.max_real for x in tensors if not x.is_per_tensor_int32 or x.scale != scale
            ]
            return (
                _MIN_SUM_INTEGER < max_real / scale < 0.99 * 2**31
                and max(rescaled, default=0) / scale <= RESCALE_LIMIT
            )

        scale = min(
            (x.scale for x in tensors if x.is_per_tensor_int32 and suits_all(x.scale)), default=None
        )
        if scale is None:
            # The largest operand is rescaled by a power of two, which is exact.
            unit = float(np.max(max(tensors, key=lambda x: x.max_real).scale)) if tensors else 1.0
            scale = unit * 2.0 ** np.ceil(np.log2(max_real / unit / _NEW_SUM_INTEGER))
        grid = Grid(DType.INT32, float(scale))

        def align(value: Fixed | Node) -> Fixed:
            if isinstance(value, Fixed):
                return int32_at_scale(value, grid.scale)
            levels = grid.quantize(arrays[value])
            node = const(np.broadcast_to(levels, value.shape), DType.INT32)
            return Fixed(node, grid.scale, 0, float(np.abs(levels).max()))

        return [align(value) for value in values]

    def movable_operand(self, node: Node) -> Fixed:
        """The first operand, for an operator that only moves or picks values.

        Such operators take no int48, and keep scales by channel only where the plan says so.
        """
        x = self.operand(node)
        planned = self.plan.grids[node]
        if x.dtype is DType.INT48 or (np.ndim(x.scale) and not x.grid.matches(planned)):
            return as_int32(x)
        return x

    def _no_wider_than(self, x: Fixed, grid: Grid) -> Fixed:
        """On the grid, or on its own if that has no more bits: rounding twice only adds error."""
        return x if x.dtype.bits <= grid.bits and not np.ndim(x.scale) else self.rounded(x, grid)

    def rounded(self, x: Fixed, grid: Grid) -> Fixed:
        """As `on_grid`, in a way that the device has."""
        needs_product = self.policy.chains_operators and x.node.op not in CONVOLUTIONS
        if needs_product and grid.per_channel and not np.ndim(x.scale):
            return on_channel_grid_by_product(x, grid)
        return on_grid(x, grid)
