"""Whether a target takes a node or a graph, and the least target that does."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from tosa_ref.errors import TosaError
from tosa_ref.ir.dtypes import DType
from tosa_ref.ir.nodes import Graph, Node, TensorType
from tosa_ref.ir.operators import Op
from tosa_ref.ir.text import all_graphs, describe, subgraphs
from tosa_ref.spec.support import SUPPORT, signature
from tosa_ref.spec.target import EXTENSIONS, PROFILES, Target, TargetError


class Level(NamedTuple):
    rank: int
    kernel: int
    stride: int
    scale: int
    tensor_bytes: int
    nesting: int
    tensor_list: int


LEVELS = {
    "8k": Level(6, 8192, 8192, 256, 2**31 - 1, 6, 64),
    "none": Level(32, 2**31 - 1, 2**31 - 1, 2048, 2**63 - 1, 256, 256),
}
_NO_SCALARS = frozenset([Op.CONCAT, Op.PAD, Op.SLICE, Op.TILE, Op.TRANSPOSE])
_ROUNDING = {"DOUBLE_ROUND": "doubleround", "INEXACT_ROUND": "inexactround"}


def everything(version: str, level: str = "none") -> Target:
    """The target that takes every valid file of a version and level."""
    if version not in PROFILES:
        raise TargetError(
            f"unknown version {version!r}: expected {' or '.join(map(repr, PROFILES))}"
        )
    extensions = EXTENSIONS if version == "1.0" else ()
    return Target(version, frozenset(PROFILES[version]), frozenset(extensions), level)


def supports(target: Target, op: str, dtype: DType) -> bool:
    """Whether the target's profiles and extensions have this operator for data of this type."""
    offered = target.profiles | target.extensions
    rows = SUPPORT[target.version].get(op, {})
    return any(types[:1] in ((dtype,), ()) and needs <= offered for types, needs in rows.items())


def objection(node: Node, target: Target) -> str | None:
    """Why the target cannot take this one node, if it cannot."""
    if node.op in (Op.INPUT, Op.RESULT):
        if node.dtype is DType.INT64:
            return "TOSA has no int64"
        return _level_objection(node, target)
    rows = SUPPORT[target.version].get(node.op)
    if rows is None:
        return f"TOSA {target.version} has no {node.op}"
    types = signature(node)
    needs = rows.get(types)
    if needs is not None and target.version == "1.0":
        needs = needs | _required_extensions(node)
    if needs is None or not needs <= target.profiles | target.extensions:
        what = f"{node.op} of {', '.join(map(str, types))}" if types else node.op
        if needs is None:
            return f"TOSA {target.version} has no {what}"
        missing = sorted(needs - target.profiles - target.extensions)
        return f"{what} needs +{' and +'.join(missing)}, which {target} lacks"
    return _version_objection(node, target.version) or limit_objection(node, target)


def limit_objection(node: Node, target: Target) -> str | None:
    """Why the target's level or its device refuses a node, whatever its element types are."""
    return _level_objection(node, target) or target.device_objection(node)


def _required_extensions(node: Node) -> set[str]:
    """The extensions that the attributes call for."""
    needs = {"dynamic"} if node.dynamic else set()
    if extension := _ROUNDING.get(node.attrs.get("rounding_mode", "")):
        needs.add(extension)
    return needs


def _version_objection(node: Node, version: str) -> str | None:
    attrs, is_0_80 = node.attrs, version == "0.80"
    if (
        node.op in _NO_SCALARS
        and not node.inputs[0].shape
        and not (is_0_80 and node.op == Op.CONCAT)
    ):
        return f"{node.op} takes no tensor of rank 0"
    if node.op == Op.RESCALE:
        source, result = node.inputs[0].dtype, node.dtype
        from_unsigned, to_unsigned = attrs["input_unsigned"], attrs["output_unsigned"]
        if is_0_80:
            refused = (from_unsigned and (source, result) == (DType.INT16, DType.INT32)) or (
                to_unsigned and (source, result) == (DType.INT32, DType.INT16)
            )
        else:
            wide = max(source.bits, result.bits) > 16
            refused = (from_unsigned and to_unsigned) or (wide and (from_unsigned or to_unsigned))
        if refused:
            sides = f"{'u' * from_unsigned}{source} to {'u' * to_unsigned}{result}"
            return f"TOSA {version} has no RESCALE from {sides}"
    if is_0_80:
        if node.dynamic:
            return f"TOSA 0.80 needs a constant {node.dynamic[0]}"
        if attrs.get("rounding_mode") == "INEXACT_ROUND":
            return "TOSA 0.80 has no INEXACT_ROUND"
        if attrs.get("nan_mode") == "IGNORE" and node.inputs[0].dtype.is_float:
            return "TOSA 0.80 cannot ignore NaN"
    return None


def byte_size(tensor: Node | TensorType) -> int:
    return math.prod(tensor.shape) * ((tensor.dtype.bits + 7) // 8)


def _level_objection(node: Node, target: Target) -> str | None:
    level, attrs = LEVELS[target.level], node.attrs
    for tensor in (node, *node.inputs):
        if tensor.dtype is DType.SHAPE:
            continue
        if 0 in tensor.shape:
            return f"TOSA has no empty tensors, such as {tensor.type}"
        if len(tensor.shape) > level.rank:
            return f"rank {tensor.rank} is above {level.rank}, the limit of level {target.level}"
        if byte_size(tensor) > level.tensor_bytes:
            return f"{tensor.type} is larger than level {target.level} allows"
    measures: list[tuple[str, float, int]] = []
    if "stride" in attrs:
        if "kernel" in attrs:
            kernel = attrs["kernel"]
        else:
            weight = node.inputs[1].shape
            taps = weight[:2] if node.op == Op.DEPTHWISE_CONV2D else weight[1:-1]
            kernel = [k * d for k, d in zip(taps, attrs.get("dilation", (1, 1)))]
        measures += [
            ("kernel size", max(kernel), level.kernel),
            ("padding", max(attrs.get("pad") or attrs["out_pad"]), level.kernel),
            ("stride", max(attrs["stride"]), level.stride),
        ]
    elif node.op in (Op.FFT2D, Op.RFFT2D):
        measures.append(("FFT size", max(node.inputs[0].shape[1:]), level.kernel))
    elif node.op == Op.RESIZE and "scale" not in node.dynamic:
        up_y, down_y, up_x, down_x = attrs["scale"]
        measures.append(("scale", max(up_y // down_y, up_x // down_x), level.scale))
    elif target.version == "1.0" and (node.op == Op.CONCAT or node.results):
        count = max(len(node.inputs) - (node.op == Op.COND_IF), len(node.results or ()))
        measures.append(("tensor count", count, level.tensor_list))
    for name, value, limit in measures:
        if value > limit:
            return f"{name} {value} is above {limit}, the limit of level {target.level}"
    return None


def nesting(graph: Graph, limit: int) -> int:
    """How deep control flow goes, counted no further than `limit + 1`."""
    depth, layer = 0, {graph}
    while depth <= limit:
        layer = {inner for outer in layer for node in outer.nodes for inner in subgraphs(node)}
        if not layer:
            break
        depth += 1
    return depth


def first_objection(graph: Graph, target: Target) -> tuple[Node | None, str] | None:
    """The first node that the target refuses, and the message that names it."""
    for inner in all_graphs(graph):
        for node in inner.nodes:
            if reason := objection(node, target):
                return node, f"{describe(node)}: {reason}"
    limit = LEVELS[target.level].nesting
    if nesting(graph, limit) > limit:
        return None, f"control flow nests deeper than {limit}, the limit of level {target.level}"
    return None


def verify(graph: Graph, target: Target | str) -> None:
    """Raise TosaError unless the target takes the whole graph."""
    if found := first_objection(graph, Target.parse(target)):
        raise TosaError(found[1])


def requirements(graph: Graph, version: str = "1.0") -> Target:
    """The least profiles, extensions and level that take the graph."""
    verify(graph, everything(version))
    needs: set[str] = set()
    for inner in all_graphs(graph):
        for node in inner.nodes:
            if node.op not in (Op.INPUT, Op.RESULT):
                needs |= SUPPORT[version][node.op][signature(node)] | _required_extensions(node)
    extensions = needs & EXTENSIONS.keys() if version == "1.0" else set()
    needs |= {EXTENSIONS[name][0] for name in extensions if len(EXTENSIONS[name]) == 1}
    profiles = needs & set(PROFILES[version]) or {PROFILES[version][0]}
    target = Target(version, frozenset(profiles), frozenset(extensions))
    return replace(target, level="none") if first_objection(graph, target) else target
