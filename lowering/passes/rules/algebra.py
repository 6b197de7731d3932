"""Rules that keep every bit of the result. Each reduces the number of operators."""

import numpy as np

from lowering.bounds import Bounds, magnitude
from lowering.build import behind, cast, folded, rebuilt, split_constant
from lowering.composites import Composite
from lowering.passes.integers import LARGEST_EXACT_IN_FP32
from lowering.passes.rewrite import Pass, RuleSet
from tosa_ref import Array, DType, Node
from tosa_ref.ir.operators import ELEMENTWISE, MOVEMENT, REDUCTIONS, Op

rules = RuleSet()
_SEARCH_DEPTH = 6  # How many operators back to look for a proof that a float holds integers.


@rules.on(*ELEMENTWISE, *MOVEMENT, *REDUCTIONS, Op.CONCAT, Op.PAD, Op.GATHER)
def fold_constants(node: Node, _: Pass) -> Node | None:
    return folded(node)


@rules.on(Op.ADD, Op.MUL, Op.LOGICAL_AND, Op.LOGICAL_OR)
def drop_neutral_operand(node: Node, _: Pass) -> Node | None:
    if (pair := split_constant(node)) is None or node.attrs.get("shift"):
        return None
    x, constant = pair
    # Adding 0.0 turns -0.0 into 0.0, so the neutral float of a sum is -0.0.
    neutral = 1.0 if node.op in (Op.MUL, Op.LOGICAL_AND) else -0.0
    return x if x.type == node.type and _is_all(constant, neutral) else None


def _is_all(constant: Array, number: float) -> bool:
    """Whether each element is the number. Float zeros must have its sign too."""
    if not (constant == number).all():
        return False
    return constant.dtype.kind in "biu" or bool((np.signbit(constant) == np.signbit(number)).all())


@rules.on(Op.SUB)
def drop_zero_subtrahend(node: Node, _: Pass) -> Node | None:
    x, other = node.inputs
    return x if other.op == Op.CONST and x.type == node.type and _is_all(other.array, 0.0) else None


@rules.on(Op.SELECT)
def decide_selection(node: Node, _: Pass) -> Node | None:
    condition, a, b = node.inputs
    if condition.op == Op.LOGICAL_NOT:
        return rebuilt(node, (condition.inputs[0], b, a))
    if condition.op != Op.CONST or condition.array.any() != condition.array.all():
        return None
    chosen = a if condition.array.all() else b
    return chosen if chosen.shape == node.shape else None


@rules.on(Op.LOGICAL_NOT)
def cancel_negations(node: Node, _: Pass) -> Node | None:
    x = node.inputs[0]
    return x.inputs[0] if x.op == Op.LOGICAL_NOT else None


@rules.on(Op.CLAMP)
def merge_clamps(node: Node, graph: Pass) -> Node | None:
    x, low, high = node.inputs[0], node.attrs["min_val"], node.attrs["max_val"]
    least, greatest = x.dtype.limits if x.dtype.is_int else (-np.inf, np.inf)
    if low <= least and high >= greatest:
        return x
    if x.op != Op.CLAMP:
        return None
    inner = x.attrs["min_val"], x.attrs["max_val"]
    low, high = (min(max(end, low), high) for end in inner)
    if (low, high) == inner:
        return x
    return rebuilt(node, x.inputs, min_val=low, max_val=high) if graph.sole(x) else None


@rules.on(Composite.PIN)
def merge_pins(node: Node, _: Pass) -> Node | None:
    """Data movement changes no value, so rounding to the same scale again does nothing."""
    x = behind(node.inputs[0], MOVEMENT | {Op.MAX_POOL2D})
    return node.inputs[0] if x.op == Composite.PIN and x.attrs == node.attrs else None


_LOSSLESS_CASTS = {
    DType.BOOL: (DType.INT8, DType.INT16, DType.INT32, DType.INT64, DType.FP32),
    DType.INT8: (DType.INT16, DType.INT32),
    DType.INT16: (DType.INT32,),
    DType.INT32: (DType.INT64,),
    DType.FP16: (DType.FP32,),
    DType.BF16: (DType.FP32,),
}


@rules.on(Op.CAST)
def cancel_casts(node: Node, _: Pass) -> Node | None:
    middle = node.inputs[0]
    if middle.op != Op.CAST:
        return None
    x = middle.inputs[0]
    if x.dtype is not node.dtype:
        widened = x.dtype is DType.BOOL and middle.dtype in _LOSSLESS_CASTS[x.dtype]
        return cast(x, node.dtype) if widened else None
    if middle.dtype in _LOSSLESS_CASTS.get(x.dtype, ()):
        return x
    if x.dtype is DType.FP32 and middle.dtype is DType.INT32 and _has_integer_values(x):
        return x
    if x.dtype is DType.INT32 and middle.dtype is DType.FP32:
        return x if magnitude(Bounds()[x]) <= LARGEST_EXACT_IN_FP32 else None
    return None


_KEEP_INTEGER_VALUES = MOVEMENT | {
    Op.CONCAT,
    Op.SELECT,
    Op.GATHER,
    Op.MAXIMUM,
    Op.MINIMUM,
    Op.ABS,
    Op.REDUCE_SUM,
}


def _has_integer_values(node: Node, depth: int = _SEARCH_DEPTH) -> bool:
    """Whether a tensor provably holds integers, as the floats that stand in for int32 do."""
    if not node.dtype.is_float or (node.op == Op.CAST and not node.inputs[0].dtype.is_float):
        return True
    if node.op == Op.CONST:
        values = node.array
        whole = (values == np.rint(values)).all() and abs(values).max() < 1 << 31
        return bool(whole and not np.signbit(values[values == 0]).any())  # No integer is -0.0.
    return (
        depth > 0
        and node.op in _KEEP_INTEGER_VALUES
        and all(_has_integer_values(v, depth - 1) for v in node.inputs)
    )


def _multiplier_and_shift(node: Node) -> tuple[int, int] | None:
    """The multiplier and shift of a RESCALE that has one of each."""
    if node.op != Op.RESCALE or node.attrs["per_channel"]:
        return None
    return int(node.attrs["multiplier"][0]), int(node.attrs["shift"][0])


def has_scale_one(node: Node) -> bool:
    ratio = _multiplier_and_shift(node)
    return ratio is not None and ratio[0] == 1 << ratio[1]


@rules.on(Op.RESCALE)
def drop_exact_rescale(node: Node, _: Pass) -> Node | None:
    """A RESCALE that changes nothing, or one that only widens the operand of the next."""
    x = node.inputs[0]
    if (
        has_scale_one(node)
        and x.dtype is node.dtype
        and node.attrs["input_zp"] == node.attrs["output_zp"]
    ):
        return x
    widens = has_scale_one(x) and x.dtype is DType.INT32 and x.inputs[0].dtype is not DType.INT48
    return rebuilt(node, x.inputs, input_zp=x.attrs["input_zp"]) if widens else None
