"""Claiming: each PyTorch node is lowered to IR, folded to a constant, or refused with a reason."""

import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import fx

import lowering.ops  # noqa: F401  (registers the lowerings)
from lowering.bounds import Bounds
from lowering.build import rebuilt
from lowering.frontend.aliases import storage_of
from lowering.frontend.capture import Captured
from lowering.frontend.importer import Importer, is_static
from lowering.frontend.narrowing import Narrowing
from lowering.frontend.origins import origin
from lowering.frontend.tensors import NARROW_INTEGERS, ir_shape, ir_type, is_integer
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import packet_of, pytree
from lowering.passes.booleans import lacks_booleans, with_byte_ports
from lowering.passes.integers import excess, narrowed
from lowering.registry import Unsupported
from lowering.value import Value
from partitioner.dynamic_rounding import is_dynamic_rounding, rounds
from partitioner.spans import Span, spans_ending_at
from partitioner.staircases import casts_float_to_integer, is_function_of_an_integer, staircase
from quantizer import Precision
from quantizer.pins import pin_behind
from tosa_ref import Graph, Node, Target, TosaError, make, objection, ordered, originating
from tosa_ref.ir.operators import Op

SomeTarget = TypeVar("SomeTarget", bound=Target)
_SMALL_CONSTANT = 64  # The values of a larger float constant do not decide what a target takes.
_STEPS_TO_DEQUANTIZE = 12  # A rounded tensor is back at its own scale within this many operators.
STRIDE_READERS = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)


class Claims:
    """Lowers each node for the first of the targets that can take it.

    `rehearse` takes float IR through the later passes, and raises if one of them refuses it. It is
    tried on each node's own IR, with the node's `precision` and its operands' pinned scales, so a
    node that is claimed cannot fail later. `precision` is None unless the model will be quantized.
    `vetoes` gives the nodes to leave on the host, with the reasons. The nodes in `passed_on` are
    offered to the last target alone.
    """

    def __init__(
        self,
        captured: Captured,
        targets: Sequence[SomeTarget],
        rehearse: Callable[[SomeTarget, Graph, Precision | None], object],
        precision: Mapping[fx.Node, Precision] | None = None,
        vetoes: Mapping[fx.Node, str] = {},
        passed_on: Collection[fx.Node] = (),
    ) -> None:
        self.captured = captured
        self.values: dict[fx.Node, Any] = {}
        self.constants: dict[fx.Node, Any] = {}
        self.refusals: dict[fx.Node, str] = {}
        self.places: dict[fx.Node, int] = {}
        """For each claimed operator, the index of its target."""
        self.spans: list[Span] = []
        """The operators that were lowered together, and so must be in one delegate."""
        self._positions = {node: index for index, node in enumerate(captured.graph.nodes)}
        self._steps_after_rounding: dict[fx.Node, int] = {}
        self._vetoes = {**_read_by_strides(captured.graph), **vetoes}
        self._rehearsals = [partial(rehearse, target) for target in targets]
        self._precision, self._passed_on = precision, passed_on
        self._pins: dict[Node, Node] = {}
        self._importer = Importer(targets[0])
        self._importers = [self._importer.for_target(target) for target in targets]
        self._narrowing = Narrowing(captured, quantizes=precision is not None)
        self._accepted: set[Node] = set()
        self._verdicts: dict[Hashable, str | None] = {}
        for node in captured.graph.nodes:
            if node.op == "get_attr":
                self.constants[node] = captured.attributes[node.target]
            elif node.op == "call_function":
                self._claim(node, self._vetoes.get(node))
                self._drop_dynamic_rounding(node)

    def _claim(self, node: fx.Node, veto: str | None) -> None:
        places: Sequence[int] = range(len(self._importers))
        places = places[-1:] if node in self._passed_on else places
        if node.target is operator.getitem:
            source = node.all_input_nodes[0]
            veto, places = self.refusals.get(source), [self.places.get(source, 0)]
        reasons = [veto] if veto else []
        for place in () if veto else places:
            try:
                return self._lower(node, place)
            except Unsupported as refusal:
                reasons.append(str(refusal))
        self.refusals[node] = "; ".join(dict.fromkeys(reasons))

    def _lower(self, node: fx.Node, place: int) -> None:
        with originating((origin(node),)):
            span, result = self._staircase(node, place)
            if span is None:
                result = self._importers[place].convert(node, self.operand)
            values = [leaf.node for leaf in pytree.tree_leaves(result) if isinstance(leaf, Value)]
            if not values:
                self.constants[node] = result
                return
            if node.target is not operator.getitem:
                self._require(values, node, place)
        if reason := self._narrowing.objection(node):
            raise Unsupported(reason)
        self.values[node], self.places[node] = result, place
        self.spans += [span] if span else []

    def _spans(self, node: fx.Node) -> Iterator[Span]:
        """The spans that end at a node, and that the user has left to the quantizer."""
        for span in spans_ending_at(node, self.constants, self._positions):
            if self._precision is None or any(
                v in self._vetoes or self._precision.get(v, Precision()).bits == "float"
                for v in span.nodes
            ):
                return
            yield span

    def _staircase(self, node: fx.Node, place: int) -> tuple[Span | None, Value | None]:
        """The span and exact form of an integer that is a function of another, through floats."""
        spans = self._spans(node) if casts_float_to_integer(node) else ()
        span = next(filter(is_function_of_an_integer, spans), None)
        if span is None or any(self.places.get(v) != place for v in span.nodes[:-1]):
            return None, None
        n = self.operand(span.source)
        if (result := staircase(span, n, Bounds(trust_inputs=False)[n.node])) is None:
            return None, None
        return span, result.cast(ir_type(node.meta["val"].dtype))

    def _drop_dynamic_rounding(self, node: fx.Node) -> None:
        """If a node ends a span of dynamic quantization, it stands for that span's source."""
        known = self._steps_after_rounding
        earlier = [known[v] + 1 for v in node.all_input_nodes if v in known]
        steps = 0 if rounds(node) else min(earlier, default=_STEPS_TO_DEQUANTIZE)
        if steps == _STEPS_TO_DEQUANTIZE or node in self.constants:
            return
        known[node], traced = steps, node.meta.get("val")
        is_float = isinstance(traced, torch.Tensor) and traced.is_floating_point()
        if not is_float or not is_static(traced):
            return
        span = next(filter(is_dynamic_rounding, self._spans(node)), None)
        if span and self.is_port(span.source, place := self.places.get(span.source, 0)):
            self.values[node] = self.operand(span.source)
            self.places |= dict.fromkeys(span.nodes, place)
            self.spans.append(span)
            for inner in span.nodes:
                self.refusals.pop(inner, None)

    def operand(self, node: fx.Node) -> Any:
        """A node's constant or value. What the host computes enters as an input."""
        if node in self.constants:
            return self.constants[node]
        if node not in self.values:
            traced = node.meta.get("val")
            if not isinstance(traced, torch.Tensor) or not is_static(traced):
                raise Unsupported("its shape or an argument depends on the data")
            if traced.numel() == 0:
                return torch.empty(traced.shape, dtype=traced.dtype)
            dtype = ir_type(traced.dtype)
            attrs = {}
            if is_integer(traced.dtype):
                attrs["bounds"] = self._narrowing.assumed_bounds(node)
            if traced.dtype in NARROW_INTEGERS:
                attrs["type_limits"] = attrs["bounds"]
            value = Node(Op.INPUT, (), attrs, dtype, ir_shape(traced), name=node.name)
            self.values[node] = Value(value)
        return self.values[node]

    def is_port(self, node: fx.Node, place: int) -> bool:
        """Whether a node's result can enter or leave a delegate."""
        try:
            value = self._importer.value(self.operand(node))
            if not isinstance(value, Value) or value.size == 0:
                return False
            self._require([value.node], node, place)
        except Unsupported:
            return False
        return True

    def _require(self, roots: list[Node], source: fx.Node, place: int) -> None:
        """Raise `Unsupported` unless the target can take the new IR behind these nodes."""
        new = [node for node in ordered(roots, self._accepted) if node.op != Op.INPUT]
        inside = set(new)
        edge = [v for node in new for v in node.inputs if v not in inside]
        edge = list(dict.fromkeys([*edge, *(root for root in roots if root not in inside)]))
        if reason := excess([*edge, *new], self._importer.bounds, self._importers[place].target):
            raise Unsupported(reason)
        piece = self._cut({node: f"input{i}" for i, node in enumerate(edge)}, roots, ())
        precision = None if self._precision is None else self._precision.get(source, Precision())
        if precision and self._pins:
            piece = _with_pinned_inputs(piece, [self._pins.get(node) for node in edge])
        key = _structure(piece), precision, place
        if key not in self._verdicts:
            self._verdicts[key] = self._verdict(piece, precision, place)
        if reason := self._verdicts[key]:
            raise Unsupported(reason)
        for node in new:
            if node.op != Op.CONST:
                self._accepted.add(node)
            if pin := pin_behind(node, self._pins):
                self._pins[node] = pin

    def _verdict(self, piece: Graph, precision: Precision | None, place: int) -> str | None:
        piece, target = self._with_ports(narrowed(piece), place), self._importers[place].target
        if precision and precision.bits == "float" and not target.has_float:
            return f"float was asked for, and {target} has none"
        for port in (*piece.inputs, *piece.outputs):
            gets_quantized = precision is not None and port.dtype.is_float
            if not gets_quantized and (reason := objection(make(Op.IDENTITY, port), target)):
                return reason.replace(Op.IDENTITY, "a port")
        try:
            self._rehearsals[place](piece, precision)
        except (Unsupported, TosaError) as refusal:
            return str(refusal)
        return None

    def _with_ports(self, graph: Graph, place: int) -> Graph:
        return with_byte_ports(graph) if lacks_booleans(self._importers[place].target) else graph

    def graph(
        self,
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        output_names: Sequence[str],
        place: int,
    ) -> Graph:
        """The IR that computes some nodes from others."""
        ports = [self.operand(node).node for node in inputs]
        results = [self._importer.value(self.operand(node)).node for node in outputs]
        # Where two inputs are one value, the second is still a port, which nothing reads.
        distinct = [
            port if ports.index(port) == i else Node(Op.INPUT, (), {}, *port.type)
            for i, port in enumerate(ports)
        ]
        names = {port: node.name for port, node in zip(distinct, inputs)}
        own = set(self.captured.placeholders) - set(self.captured.state_inputs)
        inner = {port for port, node in zip(distinct, inputs) if node not in own}
        return self._with_ports(self._cut(names, results, tuple(output_names), inner), place)

    def _cut(
        self,
        names: dict[Node, str],
        roots: list[Node],
        outputs: tuple[str, ...],
        inner: Collection[Node] = (),
    ) -> Graph:
        """`inner` lists the inputs that hold state or the host's results, not the caller's data."""
        new: dict[Node, Node] = {}
        for node, name in names.items():
            attrs: dict[str, Any] = {}
            if node.dtype.is_int:
                attrs = {"bounds": self._importer.bounds[node], "is_inner": node in inner}
            new[node] = Node(Op.INPUT, (), attrs, *node.type, name=name, origins=())
        for node in ordered(roots, names):
            inputs = tuple(new[operand] for operand in node.inputs)
            new[node] = Node(
                node.op, inputs, node.attrs, *node.type, node.results, origins=node.origins
            )
        return Graph(tuple(new[n] for n in names), tuple(new[root] for root in roots), outputs)


def _with_pinned_inputs(piece: Graph, pins: list[Node | None]) -> Graph:
    """The piece with each input on the grid that it has in the whole model, if it has one."""
    pin_of = dict(zip(piece.inputs, pins))

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        pin = pin_of.get(node)
        return rebuilt(pin, (node,)) if pin else rebuilt(node, inputs)

    return Graph(piece.inputs, piece.mapped(visit).outputs)


def _structure(piece: Graph) -> Hashable:
    """What decides whether a target takes a piece of IR: all but the values of large constants."""
    index = {node: i for i, node in enumerate(piece.nodes)}

    def attributes(node: Node) -> Hashable:
        if node.op == Op.CONST:
            return (
                node.array.tobytes() if node.size <= _SMALL_CONSTANT or node.dtype.is_int else None
            )
        return tuple(v.tobytes() if isinstance(v, np.ndarray) else v for v in node.attrs.values())

    return tuple(index[output] for output in piece.outputs), tuple(
        (node.op, node.type, attributes(node), tuple(index[v] for v in node.inputs))
        for node in piece.nodes
    )


def _read_by_strides(graph: fx.Graph) -> dict[fx.Node, str]:
    """The views that as_strided looks through. They must stay views, so they stay on the host."""
    storages = {
        storage_of(node.args[0]) for node in graph.nodes if packet_of(node) in STRIDE_READERS
    }
    if not storages:
        return {}
    return {
        node: "as_strided reads the memory behind this view"
        for node in graph.nodes
        if storage_of(node) in storages
        and packet_of(node) not in STRIDE_READERS
        and any(storage_of(operand) == storage_of(node) for operand in node.all_input_nodes)
    }
