"""Claiming: each PyTorch node is lowered to IR, folded to a constant, or refused with a reason."""

import operator
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import fx

import lowering.ops  # noqa: F401  (registers the lowerings)
from lowering.build import rebuilt
from lowering.frontend.aliases import storage_of
from lowering.frontend.capture import Captured
from lowering.frontend.importer import Importer, is_static
from lowering.frontend.narrowing import Narrowing
from lowering.frontend.origins import origin
from lowering.frontend.tensors import NARROW_INTEGERS, ir_shape, ir_type, is_integer
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import packet_of, pytree
from lowering.passes.integers import excess, narrowed
from lowering.registry import Unsupported
from lowering.value import Value
from quantizer import Precision
from quantizer.pins import pin_behind
from tosa_ref import Graph, Node, Target, TosaError, make, objection, ordered, originating
from tosa_ref.ir.operators import Op

SomeTarget = TypeVar("SomeTarget", bound=Target)
_SMALL_CONSTANT = 64  # The values of a larger float constant do not decide what a target takes.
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
        self._rehearsals = [partial(rehearse, target) for target in targets]
        self._precision, self._passed_on = precision, passed_on
        self._pins: dict[Node, Node] = {}
        self._importer = Importer(targets[0])
        self._importers = [self._importer.for_target(target) for target in targets]
        self._narrowing = Narrowing(captured, quantizes=precision is not None)
        self._accepted: set[Node] = set()
        self._verdicts: dict[Hashable, str | None] = {}
        strided = _read_by_strides(captured.graph)
        for node in captured.graph.nodes:
            if node.op == "get_attr":
                self.constants[node] = captured.attributes[node.target]
            elif node.op == "call_function":
                self._claim(node, vetoes.get(node) or strided.get(node))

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
        piece, target = narrowed(piece), self._importers[place].target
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

    def graph(
        self, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node], output_names: Sequence[str]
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
        return self._cut(names, results, tuple(output_names))

    def _cut(self, names: dict[Node, str], roots: list[Node], outputs: tuple[str, ...]) -> Graph:
        new: dict[Node, Node] = {}
        for node, name in names.items():
            attrs = {"bounds": self._importer.bounds[node]} if node.dtype.is_int else {}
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
