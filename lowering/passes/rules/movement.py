"""Rules for data movement.

Each reduces the number of elements transposed or the number of operators, or else moves a view
(a reshape or a transpose) closer to the outputs.
"""

import math

from lowering.build import build, is_broadcast, rebuilt, reshape, unbroadcast
from lowering.composites import Composite
from lowering.passes.rewrite import Pass, RuleSet
from lowering.passes.views import Step, applied, price, regrouped, shortest
from tosa_ref import Node, const, make
from tosa_ref.ir.operators import BROADCASTING, ELEMENTWISE, VIEWS, Op

rules = RuleSet()
sinking = RuleSet()
"""The rules that move a view past the operator that reads it."""
_LONGEST_CHAIN = 8  # Looking no further back keeps the time linear in the size of the graph.


@rules.on(*VIEWS)
def shorten_views(node: Node, graph: Pass) -> Node | None:
    """A chain of reshapes and transposes takes its shortest form."""
    steps, source, removable = [Step.of(node)], node.inputs[0], 1
    best, best_saving = None, [0, 0]
    while True:
        short = shortest(source.shape, steps)
        # Views that others read stay, so the new chain must cost less than the removable ones.
        saving = [a - b for a, b in zip(price(steps[-removable:]), price(short))]
        if saving > [0, 0] and saving >= best_saving:
            best, best_saving = (source, short), saving
        if source.op not in VIEWS or len(steps) > _LONGEST_CHAIN:
            break
        removable += removable == len(steps) and graph.sole(source)
        steps.insert(0, Step.of(source))
        source = source.inputs[0]
    if best is not None:
        return applied(*best)
    x = node.inputs[0]
    return reshape(x.inputs[0], node.shape) if node.op == x.op == Op.RESHAPE else None


@sinking.on(*ELEMENTWISE, Composite.PIN)
def sink_view(node: Node, graph: Pass) -> Node | None:
    """Arithmetic with constants goes before a view, next to the operator that it may fold into."""
    views = {operand for operand in node.inputs if operand.op != Op.CONST}
    if len(views) != 1:
        return None
    (view,) = views
    if view.op not in VIEWS or not graph.sole(view) or view.shape != node.shape:
        return None
    if not node.dtype.is_float or not view.dtype.is_float:
        return None
    source, step = view.inputs[0], Step.of(view)
    inputs = []
    for operand in node.inputs:
        if operand is view:
            inputs.append(source)
        elif view.op == Op.TRANSPOSE:
            inputs.append(applied(operand, [step.undo(source.shape)]))
        elif (shape := regrouped(operand.shape, view.shape, source.shape)) is not None:
            inputs.append(reshape(operand, shape))
        else:
            return None
    return applied(rebuilt(node, tuple(inputs)), [step])


@rules.on(*BROADCASTING)
def broadcast_rather_than_tile(node: Node, _: Pass) -> Node | None:
    inputs = tuple(v.inputs[0] if is_broadcast(v) else v for v in node.inputs)
    if inputs == node.inputs:
        return None
    return _tiled(build(node.op, *inputs, **node.attrs), node.shape)


@rules.on(*BROADCASTING)
def shrink_repeated_constant(node: Node, _: Pass) -> Node | None:
    """A constant that was broadcast is stored once."""
    inputs = tuple(_unrepeated(v) for v in node.inputs)
    if inputs == node.inputs:
        return None
    new = rebuilt(node, inputs)
    return new if new.shape == node.shape else None


def _unrepeated(node: Node) -> Node:
    if node.op != Op.CONST or all(s or n == 1 for n, s in zip(node.shape, node.array.strides)):
        return node
    return const(unbroadcast(node.array), node.dtype)


@rules.on(Op.CAST, Op.LOGICAL_NOT)
def tile_last(node: Node, _: Pass) -> Node | None:
    tile = node.inputs[0]
    if not is_broadcast(tile):
        return None
    return _tiled(build(node.op, tile.inputs[0], **node.attrs), node.shape)


@rules.on(*VIEWS)
def view_before_tiling(node: Node, _: Pass) -> Node | None:
    tile = node.inputs[0]
    if not is_broadcast(tile):
        return None
    x = tile.inputs[0]
    if node.op == Op.TRANSPOSE:
        return _tiled(applied(x, [Step.of(node)]), node.shape)
    shape = regrouped(x.shape, tile.shape, node.shape)
    return None if shape is None else _tiled(reshape(x, shape), node.shape)


@sinking.on(Op.MATMUL)
def multiply_before_repeating(node: Node, _: Pass) -> Node | None:
    """Products that share a right operand become one, as for the heads of grouped attention."""
    left, right = node.inputs
    if right.op != Op.RESHAPE or not is_broadcast(tile := right.inputs[0]):
        return None
    x, matrix = tile.inputs[0], right.shape[1:]
    repeated = [axis for axis, length in enumerate(x.shape) if length != tile.shape[axis]]
    # Only the one axis right before the matrices may repeat, so that each group lies together.
    if len(repeated) != 1 or math.prod(x.shape[repeated[0] :]) != math.prod(matrix):
        return None
    groups = x.size // math.prod(matrix)
    rows = reshape(left, (groups, left.size // groups // matrix[0], matrix[0]))
    return reshape(build(Op.MATMUL, rows, reshape(x, (groups, *matrix)), **node.attrs), node.shape)


def _tiled(x: Node, shape: tuple[int, ...]) -> Node:
    if x.shape == shape:
        return x
    return make(Op.TILE, x, multiples=[want // have for have, want in zip(x.shape, shape)])


@rules.on(Op.SLICE)
def slice_at_the_source(node: Node, _: Pass) -> Node | None:
    """A slice of a slice, of one operand of a concatenation, or of what was padded."""
    x, start = node.inputs[0], node.attrs["start"]
    if x.shape == node.shape:
        return x
    offsets: list[tuple[Node, list[int]]] = []
    if x.op == Op.SLICE:
        offsets = [(x.inputs[0], [-offset for offset in x.attrs["start"]])]
    elif x.op == Op.PAD:
        offsets = [(x.inputs[0], list(x.attrs["padding"][::2]))]
    elif x.op == Op.CONCAT:
        axis, at = x.attrs["axis"], 0
        for part in x.inputs:
            offsets.append((part, [at if i == axis else 0 for i in range(x.rank)]))
            at += part.shape[axis]
    for source, offset in offsets:
        inside = [a - b for a, b in zip(start, offset)]
        if all(0 <= at <= full - n for at, n, full in zip(inside, node.shape, source.shape)):
            return build(Op.SLICE, source, start=inside, size=node.shape)
    return None


@rules.on(Op.PAD)
def merge_pads(node: Node, graph: Pass) -> Node | None:
    x = node.inputs[0]
    if x.op != Op.PAD or not graph.sole(x):
        return None
    inner, outer = x.attrs["pad_const"], node.attrs["pad_const"]
    if inner != outer or math.copysign(1, inner) != math.copysign(1, outer):
        return None
    padding = [a + b for a, b in zip(x.attrs["padding"], node.attrs["padding"])]
    return rebuilt(node, x.inputs, padding=padding)


@rules.on(Op.TILE, Op.REVERSE, Op.CONCAT, Op.IDENTITY)
def drop_movement_that_moves_nothing(node: Node, _: Pass) -> Node | None:
    x = node.inputs[0]
    if node.op == Op.REVERSE:
        return x if x.shape[node.attrs["axis"]] == 1 else None
    return x if x.size == node.size else None
