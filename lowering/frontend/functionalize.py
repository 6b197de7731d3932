"""Gets rid of in-place operators, as cheaply as is safe."""

import copy
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lowering.frontend.exporting import TRACING
from lowering.frontend.torch_private import (
    HigherOrderOperator,
    mutates,
    overload_name,
    storage_id,
    with_graph,
)

aten = torch.ops.aten

# These write their running statistics, though their schemas do not say so.
_HIDDEN_WRITERS = (
    aten.batch_norm,
    aten.native_batch_norm,
    aten._batch_norm_impl_index,
    aten.instance_norm,
)
_DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_DROPOUTS_IN_PLACE = tuple(getattr(aten, f"{dropout.__name__}_") for dropout in _DROPOUTS)


def functional(program: ExportedProgram) -> tuple[ExportedProgram, dict[fx.Node, Any]]:
    """A program whose in-place operators need only be renamed, and the new operator for each."""
    renames = _renames(program.graph)
    return (functionalized(program), {}) if renames is None else (program, renames)


def without_pytree_warnings() -> warnings.catch_warnings:
    """PyTorch warns about its own pytrees when it copies a graph; users can do nothing about it."""
    return warnings.catch_warnings(action="ignore", category=FutureWarning)


def functionalized(program: ExportedProgram) -> ExportedProgram:
    with TRACING, without_pytree_warnings():
        nodes = program.graph.nodes
        if any(map(_is_idle_dropout, nodes)) and any(mutates(node.target) for node in nodes):
            # Eager dropout hands back its operand itself, where the traced one makes a copy.
            module = copy.deepcopy(program.graph_module)
            for node in filter(_is_idle_dropout, module.graph.nodes):
                node.target, node.args = aten.alias.default, node.args[:1]
            module.recompile()
            program = with_graph(program, module)
        result: ExportedProgram = program.run_decompositions({})
    return result


def storage_of(node: fx.Node) -> int | None:
    """What identifies the memory that a node's result had when it was traced."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return storage_id(value)
    return None


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_idle_dropout(node: fx.Node) -> bool:
    return _packet(node) in _DROPOUTS + _DROPOUTS_IN_PLACE and not (node.args[1] and node.args[2])


def _renames(graph: fx.Graph) -> dict[fx.Node, Any] | None:
    """An out-of-place operator for each in-place one, or None if renaming is not enough.

    Renaming is far cheaper than functionalizing, and right if nothing else sees the memory.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    sharing: dict[int | None, list[fx.Node]] = defaultdict(list)
    renames: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if isinstance(node.target, HigherOrderOperator):
            return None
        if _packet(node) in _HIDDEN_WRITERS and node.args[3] is not None and node.args[5]:
            return None
        if _is_idle_dropout(node):
            sharing[storage_of(node)] = sharing[storage_of(node.all_input_nodes[0])]
            renames[node] = aten.dropout.default
        elif mutates(node.target):
            source, *aliases = sharing[storage_of(node)] or [node]
            seen_later = (
                position[user] > position[node] for v in (source, *aliases) for user in v.users
            )
            private = source.op == "call_function" and all(alias in renames for alias in aliases)
            if not private or any(seen_later) or (plain := _out_of_place(node)) is None:
                return None
            renames[node] = plain
        sharing[storage_of(node)].append(node)
    return renames


def _out_of_place(node: fx.Node) -> Any:
    """The twin of a pointwise float operator, whose result has the same type."""
    target: Any = node.target
    name = target.overloadpacket.__name__
    plain = getattr(getattr(aten, name[:-1], None), overload_name(target), None)
    if target.namespace != "aten" or not name.endswith("_") or plain is None:
        return None
    dtype = node.meta["val"].dtype
    alike = all(getattr(v.meta["val"], "dtype", None) == dtype for v in node.all_input_nodes)
    return (
        plain if alike and dtype.is_floating_point and torch.Tag.pointwise in plain.tags else None
    )
