"""Which floats are safe to divide by, given that TOSA divides by taking a reciprocal."""

import numpy as np

from lowering.build import behind, unbroadcast
from tosa_ref import DType, Node
from tosa_ref.ir.operators import MOVEMENT, Op

_SMALLEST_NORMAL = {DType.FP32: 2.0**-126, DType.BF16: 2.0**-126, DType.FP16: 2.0**-14}
# A sum with a constant this large is zero or at least half of its last bit, which is normal.
_SMALLEST_SHIFT = 2.0**-100


def is_safe_divisor(node: Node) -> bool:
    """Whether a float is never subnormal, where its reciprocal may overflow. Zero is safe.

    A constant must also have a reciprocal that is not subnormal.
    """
    node, smallest = behind(node, MOVEMENT), _SMALLEST_NORMAL[node.dtype]
    if node.op == Op.CONST:
        sizes = abs(unbroadcast(node.array).astype(np.float32))
        extreme = (sizes < smallest) | (sizes > 1 / smallest)
        return not (extreme & (sizes > 0) & np.isfinite(sizes)).any()
    if node.dtype is not DType.FP32:
        return False
    constants = [v.array for v in node.inputs if v.op == Op.CONST]
    match node.op:
        case Op.RSQRT | Op.COS | Op.FLOOR | Op.CEIL:
            return True
        case Op.RECIPROCAL:  # This is how a square root is lowered.
            return node.inputs[0].op == Op.RSQRT
        case Op.CLAMP:
            return bool(node.attrs["min_val"] >= smallest or node.attrs["max_val"] <= -smallest)
        case Op.MAXIMUM:
            return any((constant >= smallest).all() for constant in constants)
        case Op.ADD | Op.SUB:
            return any((abs(constant) >= _SMALLEST_SHIFT).all() for constant in constants)
    # Integers and fp16 values are far from fp32's subnormals, and so are their sums.
    source = behind(node, MOVEMENT | {Op.REDUCE_SUM})
    return source.op == Op.CAST and source.inputs[0].dtype is not DType.BF16
