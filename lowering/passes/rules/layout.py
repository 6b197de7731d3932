"""Chooses the layout of each region of operators that work in any layout.

Convolutions and pools are lowered between transposes, and linear layers between reshapes. Each of
these views at a region's edge suggests a layout for the whole region. The one that leaves the least
data movement at the edges is taken, if it leaves less than there is now.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lowering.build import rebuilt
from lowering.composites import Composite
from lowering.passes.views import Step, applied, price, regrouped, regrouped_axis, shortest
from tosa_ref import Graph, Node, Shape, originating
from tosa_ref.ir.operators import ELEMENTWISE, REDUCTIONS, VIEWS, Op

_WITH_AXES = REDUCTIONS | {Composite.SOFTMAX, Composite.NORM, Composite.MEAN}
_RESHAPEABLE = ELEMENTWISE | _WITH_AXES | {Composite.PIN}
_TRANSPOSABLE = _RESHAPEABLE | {Op.CONCAT, Op.REVERSE, Op.PAD, Op.SLICE, Op.TILE}
_MOST_LAYOUTS_TRIED = 4


def cost(graph: Graph) -> tuple[int, int]:
    """The number of elements that are transposed, and then the number of views."""
    views = [node for node in graph.nodes if node.op in VIEWS]
    return sum(node.size for node in views if node.op == Op.TRANSPOSE), len(views)


@dataclass(frozen=True)
class _Layout:
    """A view to apply to every tensor of a region, and the shape that they all broadcast to."""

    step: Step
    whole: Shape

    def step_for(self, shape: Shape) -> Step | None:
        if self.step.op == Op.TRANSPOSE:
            return self.step
        new = regrouped(shape, self.whole, self.step.argument)
        return None if new is None else Step(Op.RESHAPE, new)

    def _axis(self, axis: int) -> int | None:
        if self.step.op == Op.TRANSPOSE:
            return self.step.argument.index(axis)
        return regrouped_axis(axis, self.whole, self.step.argument)

    def attrs(self, node: Node) -> dict[str, Any] | None:
        """The attributes that change with the layout, or None if one cannot."""
        changed: dict[str, Any] = {}
        for name, value in node.attrs.items():
            if name in ("axis", "axes"):
                moved = [self._axis(axis) for axis in (value if name == "axes" else [value])]
                axes = sorted(axis for axis in moved if axis is not None)
                if len(axes) < len(moved):
                    return None
                changed[name] = tuple(axes) if name == "axes" else axes[0]
            elif name in ("start", "size", "multiples"):
                changed[name] = self.step.shape(value)
            elif name == "padding":
                changed[name] = [value[2 * i + end] for i in self.step.argument for end in (0, 1)]
        return changed


@dataclass(frozen=True)
class _Edge:
    """Where a region meets the rest: a tensor, and the views that only the region needs there."""

    tensor: Node
    views: tuple[Node, ...]
    entering: bool

    def steps(self, layout: _Layout | None) -> list[Step] | None:
        """The views that this edge needs under a layout, or None if the layout cannot apply."""
        steps = [Step.of(view) for view in self.views]
        if layout is None:
            return steps
        if (step := layout.step_for(self.tensor.shape)) is None:
            return None
        shape = self.tensor.shape
        if not self.entering:
            return shortest(step.shape(shape), [step.undo(shape), *steps])
        if self.views:
            return shortest(self.views[0].inputs[0].shape, [*steps, step])
        # A view that others read stays, but undoing it costs nothing.
        return [] if _undoes(step, self.tensor) else shortest(shape, [step])


def _undoes(step: Step, x: Node) -> bool:
    return x.op in VIEWS and not shortest(x.inputs[0].shape, [Step.of(x), step])


def relayout(graph: Graph) -> Graph | None:
    """The graph with better layouts, or None if no region has one."""
    outputs = set(graph.outputs)
    for kind, members in ((Op.TRANSPOSE, _TRANSPOSABLE), (Op.RESHAPE, _RESHAPEABLE)):
        chosen: dict[Node, _Layout] = {}
        taken: set[Node] = set()
        for region in _regions(graph, members):
            edges = list(_edges(graph, outputs, region))
            views = {view for edge in edges for view in edge.views}
            # Two regions cannot both absorb the view between them.
            if taken.isdisjoint(views) and (layout := _best_layout(kind, region, edges)):
                taken |= views
                chosen.update(dict.fromkeys(region, layout))
        if chosen:
            return _with_layouts(graph, chosen)
    return None


def _regions(graph: Graph, ops: frozenset[str]) -> Iterator[dict[Node, None]]:
    """The connected groups of nodes that have one of these operators."""
    # Integers stay out: a float target moves them only as far as they are exact in fp32.
    unvisited = {
        node: None
        for node in graph.nodes
        if node.op in ops and not any(v.dtype.is_int for v in (node, *node.inputs))
    }
    while unvisited:
        stack, region = [unvisited.popitem()[0]], dict[Node, None]()
        while stack:
            node = stack.pop()
            region[node] = None
            for neighbour in (*node.inputs, *graph.users[node]):
                if neighbour in unvisited:
                    del unvisited[neighbour]
                    stack.append(neighbour)
        yield region


def _edges(graph: Graph, outputs: set[Node], region: dict[Node, None]) -> Iterator[_Edge]:
    def has_one_reader(node: Node) -> bool:
        return len(graph.users[node]) == 1 and node not in outputs

    for tensor in dict.fromkeys(v for node in region for v in node.inputs if v not in region):
        views: list[Node] = []
        if tensor not in outputs and all(user in region for user in graph.users[tensor]):
            node = tensor
            while node.op in VIEWS and (node is tensor or has_one_reader(node)):
                views.insert(0, node)
                node = node.inputs[0]
        yield _Edge(tensor, tuple(views), entering=True)
    for tensor in region:
        outside = [user for user in graph.users[tensor] if user not in region]
        if tensor in outputs or any(user.op not in VIEWS for user in outside):
            yield _Edge(tensor, (), entering=False)
        for user in outside:
            views = [user]
            while has_one_reader(views[-1]) and graph.users[views[-1]][0].op in VIEWS:
                views.append(graph.users[views[-1]][0])
            if user.op in VIEWS:
                yield _Edge(tensor, tuple(views), entering=False)


def _best_layout(kind: str, region: dict[Node, None], edges: list[_Edge]) -> _Layout | None:
    def total(layout: _Layout | None) -> tuple[float, int]:
        moved = count = 0
        for edge in edges:
            if (steps := edge.steps(layout)) is None:
                return float("inf"), 0
            if edge.tensor.op != Op.CONST:
                transposes, length = price(steps)
                moved, count = moved + transposes * edge.tensor.size, count + length
        return moved, count

    candidates: Counter[_Layout] = Counter()
    for edge in edges:
        view = edge.tensor if edge.entering else next(iter(edge.views), None)
        if view is not None and view.op == kind:
            step = Step.of(view).undo(view.inputs[0].shape) if edge.entering else Step.of(view)
            candidates[_Layout(step, edge.tensor.shape if kind == Op.RESHAPE else ())] += 1
    best, least = None, total(None)
    for layout, _ in candidates.most_common(_MOST_LAYOUTS_TRIED):
        if total(layout) < least and all(
            layout.step_for(node.shape) and layout.attrs(node) is not None for node in region
        ):
            best, least = layout, total(layout)
    return best


def _with_layouts(graph: Graph, chosen: dict[Node, _Layout]) -> Graph:
    """Wrap each operator in its layout's step and the inverse; inside a region these cancel."""

    def wrap(node: Node, inputs: tuple[Node, ...]) -> Node:
        if (layout := chosen.get(node)) is None:
            return rebuilt(node, inputs)
        steps = [layout.step_for(value.shape) for value in (node, *inputs)]
        own, *others = filter(None, steps)
        with originating(node.origins):
            moved = tuple(
                x.inputs[0] if _undoes(step, x) else applied(x, [step])
                for x, step in zip(inputs, others)
            )
            return applied(rebuilt(node, moved, **layout.attrs(node) or {}), [own.undo(node.shape)])

    return graph.mapped(wrap)
