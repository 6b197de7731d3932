"""Arm's Ethos-U NPUs: their sizes, and what each takes beyond the rules of TOSA.

The limits are those of Vela 5.2, which itself splits kernels, batches and tensors that are too
large for the hardware.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tosa_ref.ir.dtypes import DType
from tosa_ref.ir.nodes import Graph, Node
from tosa_ref.ir.operators import CONVOLUTIONS, Op

_FAMILIES = {
    "u55": ((32, 64, 128, 256), "Ethos_U55_High_End_Embedded"),
    "u65": ((256, 512), "Ethos_U65_High_End"),
    "u85": ((128, 256, 512, 1024, 2048), "Ethos_U85_SYS_DRAM_Mid"),
}
NAMES = [f"ethos-{family}-{macs}" for family, (sizes, _) in _FAMILIES.items() for macs in sizes]


@dataclass(frozen=True)
class Npu:
    name: str
    system_config: str
    memory_mode: str

    @classmethod
    def named(cls, name: str, system_config: str | None, memory_mode: str | None) -> Npu:
        name = name.strip().lower()
        if name not in NAMES:
            raise ValueError(f"unknown target {name!r}: the NPUs are {', '.join(NAMES)}")
        _, default_system = _FAMILIES[name.split("-")[1]]
        return cls(name, system_config or default_system, memory_mode or "Shared_Sram")

    @property
    def family(self) -> str:
        return self.name.split("-")[1]

    def objection(self, node: Node) -> str | None:
        """Why this NPU cannot run an operator that TOSA allows, if it cannot."""
        reason = _any_npu(node) or (None if self.family == "u85" else _u55(node))
        return reason and f"Ethos-{self.family.upper()} has no {reason}"

    @property
    def unrolls(self) -> bool:
        """Whether one operator may take so many commands that `fits_one_stream` must be asked."""
        return self.family != "u85"


_LONGEST = 1 << 16
_LONGEST_INT32 = 1 << 14
_LONGEST_STREAM = 16 << 20
_MAX_STRIDE = 3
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
_U55_LACKS_TYPES = {
    **dict.fromkeys((Op.TABLE, Op.MATMUL, Op.ARGMAX, Op.TRANSPOSE_CONV2D), DType.INT16),
    **dict.fromkeys((Op.REDUCE_MAX, Op.REDUCE_MIN), DType.INT32),
}


def _any_npu(node: Node) -> str | None:
    if node.op in CONVOLUTIONS and node.inputs[1].size // node.shape[-1] > _LONGEST:
        return f"{node.op} with more than {_LONGEST} weights for an output"
    if node.op in (Op.CONV3D, Op.TRANSPOSE_CONV2D) and node.inputs[1].op != Op.CONST:
        return f"{node.op} with computed weights"
    if node.op == Op.MATMUL and max(node.inputs[1].shape[1:]) > _LONGEST:
        return f"MATMUL with a side above {_LONGEST}"
    return None


def _u55(node: Node) -> str | None:
    """Ethos-U55 and U65 have the same operators."""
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
    if max(attrs.get("stride", (1,))) > _MAX_STRIDE:
        plain = not any(attrs["pad"]) and max(attrs.get("dilation", (1,))) == 1
        return None if plain and op != Op.DEPTHWISE_CONV2D else f"such {op} of stride above 3"
    if op == Op.RESIZE and not _u55_resizes(node):
        return "RESIZE but the nearest pixel at 2, 4 or 8 times the size"
    if op == Op.ARGMAX and (
        attrs["axis"] != 1 or x.rank != 2 or x.shape[1] > 127 or node.size > _LONGEST
    ):
        return "ARGMAX but over rows of at most 127"
    if op == Op.REVERSE and (x.rank != 4 or x.shape[0] > 1 or attrs["axis"] not in (1, 2)):
        return "REVERSE but of the rows or columns of one image"
    if op == Op.TRANSPOSE and not _u55_transposes(x):
        return f"TRANSPOSE of {x.type}"
    if op == Op.REDUCE_SUM and attrs["axis"] != x.rank - 1:
        sides = (x.shape[: attrs["axis"]], x.shape[attrs["axis"] + 1 :])
        if max(x.shape[attrs["axis"]], *map(math.prod, sides)) > _LONGEST_INT32:
            return f"REDUCE_SUM across {x.type}"
    return None


def _u55_resizes(node: Node) -> bool:
    up, down, *across = node.attrs["scale"]
    doubles = [up, down] == across and up / down in (2, 4, 8) and node.shape[0] == 1
    offsets = node.attrs["offset"]
    centred = offsets[0] == offsets[1] and (down, offsets[0]) in ((1, 0), (2, 1 - up // 2))
    return bool(node.attrs["mode"] == "NEAREST" and doubles and centred)


def _u55_transposes(x: Node) -> bool:
    longest = _LONGEST_INT32 if x.dtype is DType.INT32 else _LONGEST
    return max(x.shape) <= longest and math.prod(sorted(x.shape)[2:]) <= longest


def fits_one_stream(graph: Graph) -> bool:
    return sum(map(_u55_command_bytes, graph.nodes)) <= _LONGEST_STREAM


def _u55_command_bytes(node: Node) -> int:
    """The most that Vela was seen to emit for the operators that it unrolls."""
    if node.op == Op.TRANSPOSE:
        sides = sorted(length for length in node.shape if length > 1)
        return 64 * math.prod(sides[2:])
    return 270 * node.shape[-1] if node.op == Op.MATMUL else 0
