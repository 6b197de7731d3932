"""Operators that change no value, and that keep Vela from fusing their neighbours."""

from lowering.build import scalar
from tosa_ref import DType, Node, Op, make

_WIDER = {DType.BOOL: DType.INT8, DType.INT8: DType.INT16, DType.INT16: DType.INT32}


def idle(x: Node) -> Node:
    """The cheapest barrier. Vela often runs a CLAMP as part of the operation before it."""
    if x.dtype is DType.BOOL:
        return copied(x)
    low, high = x.dtype.limits
    if x.dtype is DType.INT32:
        return make(Op.MAXIMUM, x, scalar(low, x.dtype, x.rank))
    return make(Op.CLAMP, x, min_val=low, max_val=high)


def copied(x: Node) -> Node:
    """A barrier of two passes through memory, so that its neighbours share nothing."""
    if x.dtype is DType.INT32:
        return make(Op.MINIMUM, idle(x), scalar(x.dtype.limits[1], x.dtype, x.rank))
    return make(Op.CAST, make(Op.CAST, x, out_type=_WIDER[x.dtype]), out_type=x.dtype)
