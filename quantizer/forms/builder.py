"""Builds the integer graph, one float operator at a time."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from lowering.bounds import magnitude
from lowering.build import rebuilt
from lowering.composites import Composite
from lowering.registry import Unsupported
from quantizer.forms.fixed_point import ROOM, Fixed, from_float, on_grid, plain, to_float, widened
from quantizer.grids import Grid, Scale
from quantizer.planning.plan import Plan
from quantizer.weights.scales import IntegerWeights
from tosa_ref import DType, Node, const, originating
from tosa_ref.ir.operators import MOVEMENT, Op

Form: TypeAlias = Callable[["Builder", Node], "Fixed | Node"]
SomeForm = TypeVar("SomeForm", bound=Form)
FORMS: dict[str, Form] = {}
# A wide tensor keeps room for its worst case only while that leaves its usual values 16 bits.
_MOST_ROOM = 2.0**11


def form(*ops: str) -> Callable[[SomeForm], SomeForm]:
    """Register the integer form of some float operators."""

    def register(function: SomeForm) -> SomeForm:
        FORMS.update(dict.fromkeys(ops, function))
        return function

    return register


def touches_float(node: Node) -> bool:
    return any(value.dtype.is_float for value in (node, *node.inputs))


class Builder:
    def __init__(self, plan: Plan, rehearsal: bool) -> None:
        self.plan, self.target, self.ranges = plan, plan.target, plan.ranges
        self.policy, self.rehearsal = plan.policy, rehearsal
        self.floats = set(plan.floats)
        """The operators that stay in float: the plan's, and movement that follows them."""
        self.values: dict[Node, Fixed | Node] = {}
        """What stands for each node. Booleans, integers and what stays in float are nodes."""
        self.weights: dict[Node, tuple[IntegerWeights, Scale]] = {}
        """Each convolution's integer weights, and the scale of the input that they are for."""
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
        still_float = node.op in MOVEMENT and node.inputs[0] in self.floats and not grid
        if still_float and node not in self.plan.ports:
            self.floats.add(node)
        if node in self.floats or not touches_float(node):
            return rebuilt(node, tuple(map(self.real, node.inputs)))
        if node.op not in FORMS:
            raise Unsupported(f"{node.op} has no integer form")
        value = FORMS[node.op](self, node)
        if not isinstance(value, Fixed):
            return value
        if value.node.inputs and node.op != Composite.PIN:
            # A clamp or a factor may need no operator of its own, but still has a part in one.
            value.node.origins = tuple(dict.fromkeys((*value.node.origins, *node.origins)))
        if grid is None and self.policy.narrow_between_operators:
            grid = Grid.spanning(-value.worst, value.worst, 16)
        return _at_most(value, grid) if grid else value

    def real(self, node: Node) -> Node:
        """A node in its own type, for an operator that is not quantized."""
        value = self.values[node]
        return to_float(value) if isinstance(value, Fixed) else value

    def exactly(self, node: Node, grid: Grid) -> Fixed:
        """A float tensor on the given grid."""
        if node.op == Op.CONST:
            levels = grid.quantize(np.broadcast_to(self.constant(node), node.shape))
            return Fixed.on(const(levels, grid.dtype), grid)
        value = self.values[node]
        return on_grid(value, grid) if isinstance(value, Fixed) else from_float(value, grid)

    def constant(self, node: Node) -> Any:
        return self.ranges.values(node, self.ranges.depths.get(node, 1e30))

    def within(self, node: Node, grid: Grid) -> Fixed:
        """A float tensor on the given grid, unless it is as narrow already."""
        value = self.values[node]
        return _at_most(value, grid) if isinstance(value, Fixed) else self.exactly(node, grid)

    def operand(self, node: Node, position: int = 0) -> Fixed:
        """An operand, as the plan asked for it."""
        x = node.inputs[position]
        grid = self.plan.asked[node, x]
        return self.wide(x) if grid is None else self.within(x, grid)

    def wide(self, node: Node) -> Fixed:
        """A float tensor as finely as it is held, in up to 48 bits and perhaps by channel."""
        value = self.values[node]
        if not isinstance(value, Fixed):
            return self.narrow(node, 16)
        expected = self.ranges.expected(node, 16)
        if expected and value.worst > _MOST_ROOM * (magnitude(expected) or 1):
            return self.narrow(node, 16)
        return value

    def narrow(self, node: Node, bits: int) -> Fixed:
        """A float tensor on its own grid. With nothing known of it, that holds its worst case."""
        grid, value = self.plan.own(node, bits), self.values[node]
        if grid is None:
            if not isinstance(value, Fixed):
                raise Unsupported("a float that stays in float needs calibration to be quantized")
            grid = Grid.spanning(-value.worst, value.worst, bits)
        return self.exactly(node, grid)

    def aligned(self, operands: Sequence[Node | Fixed], depth: float = 0) -> list[Fixed]:
        """The operands as int32 on one scale, with room for their sum.

        Masks in constants are put at `depth`, or else beyond all that the others can reach.
        """
        values = [v if isinstance(v, Fixed) or v.op == Op.CONST else self.wide(v) for v in operands]
        tensors = [v for v in values if isinstance(v, Fixed)]
        depth = depth or 2 * sum(x.worst for x in tensors) + 1
        arrays = {v: self.ranges.values(v, depth) for v in values if isinstance(v, Node)}
        worst = sum(x.worst for x in tensors) + sum(float(np.abs(a).max()) for a in arrays.values())
        worst = max(worst, 1e-30)

        def suits_all(scale: float) -> bool:
            rescaled = [x.worst for x in tensors if not x.is_plain or x.scale != scale]
            return 2**20 < worst / scale < 0.99 * 2**31 and max(rescaled, default=0) / scale <= ROOM

        scale = min((x.scale for x in tensors if x.is_plain and suits_all(x.scale)), default=None)
        if scale is None:
            # A power of two from the largest operand's scale, and room for more sums to follow.
            unit = float(np.max(max(tensors, key=lambda x: x.worst).scale)) if tensors else 1.0
            scale = unit * 2.0 ** np.ceil(np.log2(worst / unit / 2**27))
        grid = Grid(DType.INT32, float(scale))

        def align(value: Fixed | Node) -> Fixed:
            if isinstance(value, Fixed):
                return widened(value, grid.scale)
            levels = grid.quantize(arrays[value])
            node = const(np.broadcast_to(levels, value.shape), DType.INT32)
            return Fixed(node, grid.scale, 0, float(np.abs(levels).max()))

        return [align(value) for value in values]

    def movable(self, node: Node) -> Fixed:
        """The first operand, in a type that movement takes and with channels that it can keep."""
        x = self.operand(node)
        planned = self.plan.grids[node]
        if x.dtype is DType.INT48 or (np.ndim(x.scale) and not x.grid.matches(planned)):
            return plain(x)
        return x


def _at_most(x: Fixed, grid: Grid) -> Fixed:
    """On the grid, or on its own if that has no more bits: rounding twice only adds error."""
    return x if x.dtype.bits <= grid.bits and not np.ndim(x.scale) else on_grid(x, grid)
