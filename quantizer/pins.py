"""Pins: the scales of activations that a model brings with it."""

from collections.abc import Mapping

from lowering.composites import Composite
from quantizer.grids import Grid
from tosa_ref import Node
from tosa_ref.ir.operators import MOVEMENT, Op

_GRID_PRESERVING = MOVEMENT | {
    Op.PAD,
    Op.CLAMP,
    Op.MAX_POOL2D,
    Op.REDUCE_MAX,
    Op.REDUCE_MIN,
    Op.GATHER,
}


def keeps_grid(node: Node) -> bool:
    """Whether an operator only picks or clamps values, so that it may come after the rounding."""
    return node.op in _GRID_PRESERVING or (node.op == Op.RESIZE and node.attrs["mode"] == "NEAREST")


def pin_behind(node: Node, known: Mapping[Node, Node]) -> Node | None:
    """The PIN whose grid a tensor is on, given the PINs of the tensors before it."""
    if node.op == Composite.PIN:
        return node
    if not known or not (keeps_grid(node) or node.op == Op.CONCAT) or node.attrs.get("pad_const"):
        return None
    # Zero is on every grid, so a constant of zeros does not constrain it.
    sources = [v for v in node.inputs if v.dtype.is_float and (v.op != Op.CONST or v.array.any())]
    pins = [known[source] for source in sources if source in known]
    if not pins or len(pins) < len(sources):
        return None
    first, *others = map(Grid.of_pin, pins)
    return pins[0] if all(map(first.matches, others)) else None
