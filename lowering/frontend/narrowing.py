"""Which int64 tensors of unknown size may be narrowed: indices, ids and masks, not arithmetic."""

import operator
from collections import defaultdict
from enum import Flag, auto

import torch
from torch import fx

from lowering.bounds import Interval, hull
from lowering.frontend.capture import Captured
from lowering.frontend.tensors import is_integer
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import OpOverload, packet_of, schema_of

# While operators are claimed, an integer input is assumed to stay within this. At run time, each
# call is checked against the widest range over which its delegate is provably exact.
_ASSUMED_MAGNITUDE = 1 << 20
_ASSUMED_MASK_MAGNITUDE = 1 << 4  # Leaves room to sum them in fp32.
_INDEX_ARGUMENTS = frozenset({"index", "indices", "target", "offsets", "sorter"})
_COPYING_OPERATORS = frozenset(
    {aten.cat, aten.stack, aten.clone, aten.repeat, aten.flip, aten.roll, aten.pad}
    | {aten.constant_pad_nd, aten._to_copy, aten._unsafe_view}
)


class Use(Flag):
    """What an integer tensor ends up being used for."""

    NONE = 0
    INDEX = auto()
    OUTPUT = auto()
    FLOAT = auto()
    OTHER = auto()


def _dtype(node: fx.Node) -> torch.dtype | None:
    return getattr(node.meta.get("val"), "dtype", None)


def _holds_integers(node: fx.Node) -> bool:
    dtype = _dtype(node)
    return dtype is not None and is_integer(dtype)


def _index_operands(node: fx.Node) -> set[fx.Node]:
    found: set[fx.Node] = set()
    if isinstance(node.target, OpOverload):
        for position, argument in enumerate(schema_of(node.target).arguments):
            if argument.name in _INDEX_ARGUMENTS:
                given = node.args[position : position + 1] or node.kwargs.get(argument.name)
                fx.map_arg(given, found.add)
        if node.target.overloadpacket == aten.one_hot:
            found.update(node.all_input_nodes)
    return found


class Narrowing:
    """Decides, in graph order, which nodes that depend on an int64 input may compute in int32."""

    def __init__(self, captured: Captured, quantizes: bool) -> None:
        self._quantizes = quantizes
        self._examples = dict(zip(captured.placeholders, captured.examples or ()))
        self._state = set(captured.state_inputs)
        self._sources: dict[fx.Node, frozenset[fx.Node]] = {}
        self._uses: dict[fx.Node, Use] = defaultdict(lambda: Use.NONE)
        for result in captured.results[: captured.signature.out_spec.num_leaves]:
            if isinstance(result, fx.Node):
                self._uses[result] |= Use.OUTPUT
        for node in reversed(captured.graph.nodes):
            integers = [v for v in node.all_input_nodes if _holds_integers(v)]
            if integers and node.op == "call_function":
                indices = _index_operands(node)
                passed_on = self._uses[node] if _holds_integers(node) else Use.OTHER
                if (dtype := _dtype(node)) and dtype.is_floating_point:
                    passed_on = Use.FLOAT
                for operand in integers:
                    self._uses[operand] |= Use.INDEX if operand in indices else passed_on

    def assumed_bounds(self, node: fx.Node) -> Interval:
        """The range assumed for an integer that enters a delegate.

        An int64 one is also recorded, so that `objection` can follow what is computed from it.
        """
        dtype = node.meta["val"].dtype
        info = torch.iinfo(dtype)
        if info.bits < 32:
            return info.min, info.max
        if dtype is torch.int64:
            self._sources[node] = frozenset({node})
        example = self._examples.get(node)
        if example is None:
            trusted = (
                dtype is torch.int32 or Use.INDEX in self._uses[node] or node.op == "placeholder"
            )
            return (-_ASSUMED_MAGNITUDE, _ASSUMED_MAGNITUDE) if trusted else (info.min, info.max)
        seen = (int(example.min()), int(example.max())) if example.numel() else (0, 0)
        is_mask = hull(seen, (0, 1)) == (0, 1) and node not in self._state
        assumed = _ASSUMED_MASK_MAGNITUDE if is_mask else _ASSUMED_MAGNITUDE
        return hull((-assumed, assumed), seen)

    def objection(self, node: fx.Node) -> str | None:
        """Why a node must keep its 64 bits, if it must."""
        indices = _index_operands(node)
        sources = frozenset[fx.Node]().union(
            *(self._sources.get(v, ()) for v in node.all_input_nodes if v not in indices)
        )
        if not sources or _dtype(node) is not torch.int64:
            return None
        uses = self._uses[node]
        moves = getattr(node.target, "is_view", False) or node.target is operator.getitem
        if Use.OUTPUT in uses or not (
            moves
            or packet_of(node) in _COPYING_OPERATORS
            or Use.INDEX in uses
            # On the host, a position would reach the delegate as a float, rounded to 8 bits.
            or (self._quantizes and Use.FLOAT in uses)
            or all(map(self._is_small, sources))
        ):
            return "its int64 values are not an index, id or mask, and may need 64 bits"
        self._sources[node] = sources
        return None

    def _is_small(self, source: fx.Node) -> bool:
        """Whether an input is an index elsewhere, a counter that the model keeps, or a mask."""
        if Use.INDEX in self._uses[source] or source in self._state:
            return True
        example = self._examples.get(source)
        return example is not None and bool(((example == 0) | (example == 1)).all())
