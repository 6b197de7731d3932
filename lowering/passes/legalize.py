"""Legalization: replace each operator that a target lacks by an equal form that it has."""

from collections.abc import Callable

from lowering.build import cast, mapped_subgraphs, rebuilt, scalar_value
from lowering.composites import EXPANSIONS
from lowering.passes.booleans import lacks_booleans, without_booleans
from lowering.passes.expansions import expand
from lowering.passes.integers import is_computed_in_float
from lowering.registry import Unsupported
from lowering.value import Value, elementwise, select
from tosa_ref import DType, Graph, Node, Target, objection, ordered, originating, supports
from tosa_ref.ir.operators import INDEXING, Op


def legalize(
    graph: Graph, target: Target, substitute: Callable[[Node], Node | None] = lambda _: None
) -> Graph:
    """An equal graph that the target takes. Raises `Unsupported` if there is none.

    `substitute` gives a back end's own replacement for a node that it refuses, or None.
    """
    legal: dict[Node, Node] = {}
    if any(node.dtype is DType.BOOL for node in graph.nodes) and lacks_booleans(target):
        graph = without_booleans(graph)

    def make_legal(node: Node, inputs: tuple[Node, ...]) -> Node:
        graphs = mapped_subgraphs(node, lambda inner: legalize(inner, target, substitute))
        new = rebuilt(node, inputs, **graphs)
        # Constants and inputs are judged with the operators that read them.
        if new.op not in (Op.CONST, Op.INPUT) and (reason := objection(new, target)):
            with originating(node.origins):
                form = next(filter(None, (form(new, target) for form in _REPLACEMENTS)), None)
                form = form or substitute(new)
            if form is None:
                raise Unsupported(reason)
            for part in ordered([form], legal):
                legal[part] = make_legal(part, tuple(legal[operand] for operand in part.inputs))
            return legal[form]
        legal[new] = new
        return new

    return graph.mapped(make_legal)


def _composite(node: Node, _: Target) -> Node | None:
    return expand(node) if node.op in EXPANSIONS else None


def _indirect_cast(node: Node, target: Target) -> Node | None:
    """A cast that TOSA lacks, by way of fp32."""
    if node.op != Op.CAST:
        return None
    x, to = Value(node.inputs[0]), node.dtype
    if x.dtype is DType.BOOL and target.has_float:
        return select(x, 1, 0, to if to.is_float else DType.FP32).cast(to).node
    if to is DType.BOOL and target.has_float:
        return (~x.cast(DType.FP32).eq(0)).node
    narrow_float = x.dtype.is_float or to in (DType.FP8E4M3, DType.FP8E5M2)
    if narrow_float and DType.FP32 not in (x.dtype, to):
        return x.cast(DType.FP32).cast(to).node
    return None


def _in_another_type(node: Node, target: Target) -> Node | None:
    """An operator that the target lacks for its type, between casts to one that it has."""
    if is_computed_in_float(node, target):
        compute_type = DType.FP32
    elif node.op in INDEXING and node.dtype is DType.BOOL:
        compute_type = DType.INT8 if supports(target, node.op, DType.INT8) else DType.FP32
    else:
        return None
    # A condition or an index keeps its type.
    index = 0 if node.op == Op.SELECT else 1 if node.op in INDEXING else None
    inputs = tuple(x if i == index else cast(x, compute_type) for i, x in enumerate(node.inputs))
    attrs = {"out_type": compute_type} if "out_type" in node.attrs else {}
    return cast(rebuilt(node, inputs, **attrs), node.dtype)


def _low_bits_by_shifts(node: Node, target: Target) -> Node | None:
    """An AND with a mask of the lowest bits, which is how a narrow integer wraps around."""
    if node.op != Op.BITWISE_AND or node.dtype is not DType.INT32:
        return None
    x, mask = Value(node.inputs[0]), int(scalar_value(node.inputs[1]) or 0)
    if mask <= 0 or mask & (mask + 1):
        return None
    bits = mask.bit_length()
    if supports(target, Op.ARITHMETIC_RIGHT_SHIFT, DType.INT32):
        high_bits = elementwise(Op.ARITHMETIC_RIGHT_SHIFT, x, bits)
        return (x - elementwise(Op.LOGICAL_LEFT_SHIFT, high_bits, bits)).node
    at_the_top = elementwise(Op.LOGICAL_LEFT_SHIFT, x, 32 - bits)
    return elementwise(Op.LOGICAL_RIGHT_SHIFT, at_the_top, 32 - bits).node


def _arithmetic_by_logical_shift(node: Node, target: Target) -> Node | None:
    """A negative number has its bits inverted before the shift, and again after it."""
    if node.op != Op.ARITHMETIC_RIGHT_SHIFT or target.has_integer or node.attrs["round"]:
        return None
    x, count = map(Value, node.inputs)
    is_negative = elementwise(Op.LOGICAL_RIGHT_SHIFT, x, x.dtype.bits - 1)
    sign = 1 - is_negative * 2
    shifted = elementwise(Op.LOGICAL_RIGHT_SHIFT, (x + is_negative) * sign, count)
    return (shifted * sign - is_negative).node


_REPLACEMENTS: tuple[Callable[[Node, Target], Node | None], ...] = (
    _composite,
    _indirect_cast,
    _in_another_type,
    _low_bits_by_shifts,
    _arithmetic_by_logical_shift,
)
