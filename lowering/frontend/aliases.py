"""Spells out the ways of sharing memory that PyTorch's functionalization gets wrong or refuses."""

import copy
from collections import defaultdict
from collections.abc import Collection
from itertools import combinations
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lowering.frontend.arrays import share_memory
from lowering.frontend.slots import input_slots, stored_values
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import packet_of, storage_id, with_graph

DROPOUTS = (aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
_DROPOUTS_IN_PLACE = tuple(getattr(aten, f"{dropout.__name__}_") for dropout in DROPOUTS)


def storage_of(node: fx.Node) -> int | None:
    """What identifies the memory that a node's result had when it was traced."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return storage_id(value)
    return None


def is_idle_dropout(node: fx.Node) -> bool:
    """Whether a node is a dropout that drops nothing, and so returns its operand itself."""
    packet = packet_of(node)
    return packet in DROPOUTS + _DROPOUTS_IN_PLACE and not (node.args[1] and node.args[2])


def with_explicit_aliases(
    program: ExportedProgram, writers: Collection[fx.Node]
) -> ExportedProgram:
    """An equal program that is safe to functionalize. `writers` hold the memory that is written."""
    written = {storage_of(node) for node in writers}
    stored = stored_values(program)
    names: dict[int | None, dict[str, Any]] = defaultdict(dict)
    for node, slot in input_slots(program):
        if slot.target in stored and storage_of(node) in written:
            names[storage_of(node)][node.name] = slot.target
    shared = [group for group in names.values() if len(group) > 1]
    views = {
        node.name: node.meta["val"]
        for node in program.graph.nodes
        if is_idle_dropout(node)
        or (node.target is aten.unfold.default and storage_of(node) in written)
    }
    if not writers or not (shared or views):
        return program

    module = copy.deepcopy(program.graph_module)
    # Copying renames an argument called `input`, which the program's signature still names.
    for node, original in zip(module.graph.nodes, program.graph.nodes):
        node.name = original.name
    nodes = {node.name: node for node in module.graph.nodes}
    # The first node in each storage, since `as_strided` cannot be written through another view.
    bases = {storage_of(node): node.name for node in reversed(program.graph.nodes)}
    for name, traced in views.items():
        node = nodes[name]
        if is_idle_dropout(node):
            # Eager dropout hands back its operand itself, where the traced one makes a copy.
            node.target, node.args = aten.alias.default, node.args[:1]
        else:
            # A functionalized write through `unfold` zeroes the elements between its windows.
            layout = (traced.shape, traced.stride(), traced.storage_offset())
            node.target, node.args = (
                aten.as_strided.default,
                (nodes[bases[storage_id(traced)]], *layout),
            )
    for group in shared:
        buffers = [(nodes[name], key, stored[key]) for name, key in group.items()]
        _read_under_one_name(buffers, program.graph_signature.buffers)
    module.recompile()
    copies = {key: _copied(stored[key]) for group in shared for key in group.values()}
    for name in (name for group in shared for name in group):
        nodes[name].meta["val"] = nodes[name].meta["val"].detach()
    return with_graph(program, module, copies)


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    # A buffer that was written while tracing may have been left with a gradient function.
    return copy.deepcopy(tensor if tensor.is_leaf else tensor.detach())


def _read_under_one_name(
    buffers: list[tuple[fx.Node, str, torch.Tensor]], registered: Collection[str]
) -> None:
    """Each buffer becomes a value of its own, so a write could not show under a second name."""
    for (node, name, tensor), (other_node, other_name, other) in combinations(buffers, 2):
        # Export makes a constant of a buffer that the model reaches through a plain object.
        if name in registered and other_name not in registered and tensor is other:
            other_node.replace_all_uses_with(node)
        if not (node.users and other_node.users and share_memory(tensor, other)):
            continue
        if not tensor.is_set_to(other) or tensor.dtype != other.dtype:
            raise ValueError(
                f"{name!r} shares memory with {other_name!r}, and the model writes to it: "
                "take the view inside forward(), or give each a tensor of its own"
            )
        other_node.replace_all_uses_with(node)
