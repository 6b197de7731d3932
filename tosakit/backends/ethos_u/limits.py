"""What each Ethos-U lacks of TOSA's integer profile.

The limits are those of Vela 5.2, which itself splits kernels, batches and tensors that are too
large for the hardware.
"""

import math

from tosa_ref.ir.dtypes import DType
from tosa_ref.ir.nodes import Graph, Node
from tosa_ref.ir.operators import CONVOLUTIONS, Op

# The longest axis that the hardware addresses, and that for 32-bit elements.
_MAX_AXIS = 1 << 16
_MAX_INT32_AXIS = 1 << 14
# The most that Vela was seen to emit for each slice of a TRANSPOSE and each column of a MATMUL.
_BYTES_PER_TRANSPOSE_SLICE, _BYTES_PER_MATMUL_COLUMN = 64, 270
# The longest command stream that the hardware runs.
_MAX_STREAM_BYTES = 16 << 20
_MAX_ARGMAX_AXIS = 127
_MAX_PADDED_AVERAGE = 8
MAX_STRIDE, MAX_DILATION = 3, 2
# The hardware's tensors have this many axes.
NATIVE_RANK = 4
_U55_LACKS = frozenset(
    {
        Op.BITWISE_AND,
        Op.BITWISE_OR,
        Op.BITWISE_XOR,
        Op.BITWISE_NOT,
        Op.INTDIV,
        Op.LOGICAL_AND,
        Op.LOGICAL_OR,
        Op.LOGICAL_XOR,
        Op.LOGICAL_NOT,
        Op.LOGICAL_RIGHT_SHIFT,
        Op.SELECT,
        Op.EQUAL,
        Op.GREATER,
        Op.GREATER_EQUAL,
        Op.REDUCE_ALL,
        Op.REDUCE_ANY,
        Op.GATHER,
        Op.SCATTER,
        Op.CONV3D,
    }
)
_U55_LACKS_TYPES: dict[str, DType] = {
    **dict.fromkeys((Op.MATMUL, Op.ARGMAX, Op.TRANSPOSE_CONV2D), DType.INT16),
    **dict.fromkeys((Op.REDUCE_MAX, Op.REDUCE_MIN), DType.INT32),
}


def lacked_by_all(node: Node) -> str | None:
    """What no Ethos-U can do in this node, worded to follow "has no", or None."""
    if node.op in CONVOLUTIONS and node.inputs[1].size // node.shape[-1] > _MAX_AXIS:
        return f"{node.op} with more than {_MAX_AXIS} weights for an output"
    if node.op in (Op.CONV3D, Op.TRANSPOSE_CONV2D) and node.inputs[1].op != Op.CONST:
        return f"{node.op} with computed weights"
    # For a U85, Vela accepts this and then sometimes emits tiles of negative height.
    dilated = max(node.attrs.get("dilation", (1,))) > MAX_DILATION
    if dilated and max(node.attrs["stride"]) > MAX_STRIDE:
        return f"{node.op} with a dilation above {MAX_DILATION} and a stride above {MAX_STRIDE}"
    # For a U85, Vela accepts this and then counts the padding in the divisor.
    padded_average = node.op == Op.AVG_POOL2D and any(node.attrs["pad"])
    if padded_average and max(node.attrs["kernel"]) > _MAX_PADDED_AVERAGE:
        return f"padded {node.op} with a window above {_MAX_PADDED_AVERAGE}"
    if node.op == Op.MATMUL and max(node.inputs[1].shape[1:]) > _MAX_AXIS:
        return f"MATMUL with a side above {_MAX_AXIS}"
    return None


def lacked_by_u55(node: Node) -> str | None:
    """As `lacked_by_all`, for the U55 and the U65, which have the same operators."""
    op, attrs = node.op, node.attrs
    if op in _U55_LACKS:
        return op
    if any(value.dtype is DType.BOOL for value in (node, *node.inputs)):
        return "booleans"
    if not node.inputs:
        return None
    x = node.inputs[0]
    if _U55_LACKS_TYPES.get(op) is x.dtype:
        return f"{op} of {x.dtype}"
    if op in CONVOLUTIONS and node.inputs[1].op != Op.CONST:
        return f"{op} with computed weights"
    if op == Op.TRANSPOSE_CONV2D:
        return None if attrs["stride"] in ((1, 1), (2, 2)) else f"{op} of stride {attrs['stride']}"
    if max(attrs.get("stride", (1,))) > MAX_STRIDE:
        unpadded_and_undilated = not any(attrs["pad"]) and max(attrs.get("dilation", (1,))) == 1
        if unpadded_and_undilated and op != Op.DEPTHWISE_CONV2D:
            return None
        return f"{op} with a stride above {MAX_STRIDE} that is also padded, dilated or depthwise"
    if op == Op.RESIZE and not _u55_resizes(node):
        return "RESIZE other than nearest-neighbour by 2, 4 or 8"
    if op == Op.ARGMAX and (
        attrs["axis"] != 1 or x.rank != 2 or x.shape[1] > _MAX_ARGMAX_AXIS or node.size > _MAX_AXIS
    ):
        return f"ARGMAX over an axis longer than {_MAX_ARGMAX_AXIS}, or one that is not the last"
    if op == Op.REVERSE and (x.rank != 4 or x.shape[0] > 1 or attrs["axis"] not in (1, 2)):
        return "REVERSE other than of the rows or columns of one image"
    if op == Op.TRANSPOSE and not _u55_transposes(x):
        return f"TRANSPOSE of {x.type}"
    if op == Op.REDUCE_SUM and attrs["axis"] != x.rank - 1:
        sides = (x.shape[: attrs["axis"]], x.shape[attrs["axis"] + 1 :])
        if max(x.shape[attrs["axis"]], *map(math.prod, sides)) > _MAX_INT32_AXIS:
            return f"REDUCE_SUM across {x.type}"
    return None


def _u55_resizes(node: Node) -> bool:
    up, down, *across = node.attrs["scale"]
    supported_factor = [up, down] == across and up / down in (2, 4, 8) and node.shape[0] == 1
    offsets = node.attrs["offset"]
    centred = offsets[0] == offsets[1] and (down, offsets[0]) in ((1, 0), (2, 1 - up // 2))
    return bool(node.attrs["mode"] == "NEAREST" and supported_factor and centred)


def _u55_transposes(x: Node) -> bool:
    longest = _MAX_INT32_AXIS if x.dtype is DType.INT32 else _MAX_AXIS
    return max(x.shape) <= longest and math.prod(sorted(x.shape)[2:]) <= longest


def fits_one_u55_stream(graph: Graph) -> bool:
    return sum(map(_u55_command_bytes, graph.nodes)) <= _MAX_STREAM_BYTES


def _u55_command_bytes(node: Node) -> int:
    """An upper estimate of the commands for an operator that Vela unrolls."""
    if node.op == Op.TRANSPOSE:
        sides = sorted(length for length in node.shape if length > 1)
        return _BYTES_PER_TRANSPOSE_SLICE * math.prod(sides[2:])
    return _BYTES_PER_MATMUL_COLUMN * node.shape[-1] if node.op == Op.MATMUL else 0
