"""Estimates of the work that an operator takes, for summaries and for `Limits.work`."""

import math

from tosa_ref.ir.dtypes import NARROW_FLOATS
from tosa_ref.ir.nodes import Node
from tosa_ref.ir.operators import MATRIX_PRODUCTS, POOLS, Op

# A step is a few nanoseconds. Calling a kernel at all takes about this many.
_STEPS_PER_CALL = 256
MACS_PER_STEP = 32
# How many passes over their data the slower kernels make. The others make one.
_PASSES: dict[str, int] = dict.fromkeys(
    (Op.CAST, Op.CLZ, Op.INTDIV, Op.MUL, Op.REDUCE_SUM, Op.RESIZE), 4
)
_PASSES |= dict.fromkeys((Op.AVG_POOL2D, Op.FFT2D, Op.RFFT2D), 16)
# Narrow floats are converted to float32 and back.
_NARROW_FLOAT_PASSES = 3
# The right factor of a product is copied, and padded by up to this much.
_PADDING_COLUMNS, _PADDING_DEPTH = 16, 8
# Planning takes as long as this many calls. An operator with dynamic attributes is planned in every
# run, and a transposed convolution for each position of its kernel.
_CALLS_PER_PLAN = 128


def macs(node: Node) -> int:
    """The multiply-accumulates of a convolution or a matrix product."""
    match node.op:
        case Op.CONV2D | Op.CONV3D | Op.FULLY_CONNECTED:
            return node.size * math.prod(node.inputs[1].shape[1:])
        case Op.DEPTHWISE_CONV2D:
            return node.size * math.prod(node.inputs[1].shape[:2])
        case Op.TRANSPOSE_CONV2D:
            return math.prod(node.inputs[0].shape[:3]) * node.inputs[1].size
        case Op.MATMUL:
            return node.size * node.inputs[0].shape[-1]
    return 0


def steps(node: Node) -> int:
    """The steps that `Limits.work` counts: passes over the largest tensor, and any products."""
    tensors = [v for v in (node, *node.inputs) if v.results is None]
    passes = _PASSES.get(node.op, 1)
    if any(v.dtype in NARROW_FLOATS for v in tensors):
        passes += _NARROW_FLOAT_PASSES
    if node.op in POOLS:
        passes += sum(k // s for k, s in zip(node.attrs["kernel"], node.attrs["stride"]))
    total = _STEPS_PER_CALL + passes * max((v.size for v in tensors), default=0)
    if node.op == Op.TRANSPOSE_CONV2D:
        total += _CALLS_PER_PLAN * _STEPS_PER_CALL * math.prod(node.inputs[1].shape[1:3])
    if node.dynamic:
        total += _CALLS_PER_PLAN * _STEPS_PER_CALL
    if node.op == Op.DEPTHWISE_CONV2D:
        # The input is copied once for each result that a channel has.
        total += node.inputs[0].size * (node.inputs[1].shape[3] - 1)
    if count := macs(node):
        # Products are fast only where many channels share each window.
        macs_per_step = 1 if node.op == Op.DEPTHWISE_CONV2D else min(node.shape[-1], MACS_PER_STEP)
        total += count // macs_per_step
    if node.op in MATRIX_PRODUCTS:
        matrices = node.shape[0] if node.op == Op.MATMUL else 1
        depths = node.inputs[1].size // max(1, node.shape[-1])
        total += _PADDING_COLUMNS * (depths + _PADDING_DEPTH * matrices)
    return total
