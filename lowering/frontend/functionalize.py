"""Gets rid of in-place operators, as cheaply as is safe."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lowering.frontend.aliases import is_idle_dropout, storage_of, with_explicit_aliases
from lowering.frontend.locks import one_trace
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import (
    HigherOrderOperator,
    mutates,
    overload_name,
    packet_of,
)

# These write their running statistics, though their schemas do not say so.
_HIDDEN_WRITERS = (
    aten.batch_norm,
    aten.native_batch_norm,
    aten._batch_norm_impl_index,
    aten.instance_norm,
)


def functional(program: ExportedProgram) -> tuple[ExportedProgram, dict[fx.Node, Any]]:
    """A program whose in-place operators need only be renamed, and the new operator for each."""
    renames = _renames(program.graph)
    return (functionalized(program), {}) if renames is None else (program, renames)


def without_pytree_warnings() -> warnings.catch_warnings:
    """PyTorch warns about its own pytrees when it copies a graph; users can do nothing about it."""
    return warnings.catch_warnings(action="ignore", category=FutureWarning)


def functionalized(program: ExportedProgram) -> ExportedProgram:
    """The program without in-place operators, by PyTorch's own slower, general method."""
    with one_trace(), without_pytree_warnings():
        program = with_explicit_aliases(program, _written(program.graph))
        result: ExportedProgram = program.run_decompositions({})
    return result


def _written(graph: fx.Graph) -> list[fx.Node]:
    """The nodes whose memory some operator writes."""
    written = [node for node in graph.nodes if mutates(node.target)]
    written += [v for node in written if _writes_untraced(node) for v in node.all_input_nodes[:1]]
    for node in filter(_updates_statistics, graph.nodes):
        written += node.args[3:5]
    return written


def _writes_untraced(node: fx.Node) -> bool:
    """Whether an in-place operator ran on a real tensor, which its traced result does not share."""
    return all(storage_of(node) != storage_of(operand) for operand in node.all_input_nodes)


def _updates_statistics(node: fx.Node) -> bool:
    return packet_of(node) in _HIDDEN_WRITERS and node.args[3] is not None and bool(node.args[5])


def _renames(graph: fx.Graph) -> dict[fx.Node, Any] | None:
    """An out-of-place operator for each in-place one, or None if renaming is not enough.

    Renaming is far cheaper than functionalizing, and right if nothing else sees the memory.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    sharing: dict[int | None, list[fx.Node]] = defaultdict(list)
    renames: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if isinstance(node.target, HigherOrderOperator) or _updates_statistics(node):
            return None
        if is_idle_dropout(node):
            sharing[storage_of(node)] = sharing[storage_of(node.all_input_nodes[0])]
            renames[node] = aten.dropout.default
        elif mutates(node.target):
            if _writes_untraced(node):
                return None
            source, *aliases = sharing[storage_of(node)] or [node]
            seen_later = (
                position[user] > position[node] for v in (source, *aliases) for user in v.users
            )
            is_unshared = source.op == "call_function" and all(
                alias in renames for alias in aliases
            )
            if not is_unshared or any(seen_later) or (out_of_place := _out_of_place(node)) is None:
                return None
            renames[node] = out_of_place
        sharing[storage_of(node)].append(node)
    return renames


def _out_of_place(node: fx.Node) -> Any:
    """The out-of-place form of a pointwise float operator, if its result has the same type."""
    target: Any = node.target
    name = target.overloadpacket.__name__
    out_of_place = getattr(getattr(torch.ops.aten, name[:-1], None), overload_name(target), None)
    if target.namespace != "aten" or not name.endswith("_") or out_of_place is None:
        return None
    dtype = node.meta["val"].dtype
    alike = all(getattr(v.meta["val"], "dtype", None) == dtype for v in node.all_input_nodes)
    is_pointwise = torch.Tag.pointwise in out_of_place.tags
    return out_of_place if alike and dtype.is_floating_point and is_pointwise else None
