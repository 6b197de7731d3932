"""Finds the state that a model keeps by assigning to its attributes, which export would drop.

A tensor that is written in place, or replaced by one of its shape and dtype, is traced as a buffer.
Any other attribute through which one call affects the next is refused.
"""

import operator
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.nn.modules.module import register_module_buffer_registration_hook

from lowering.frontend import attributes
from lowering.frontend.attributes import SYMBOLIC_NUMBER, Path, attribute_of, comparable, spelled
from lowering.frontend.replay import Call, Replay, memory_of
from lowering.frontend.slots import input_slots
from lowering.frontend.torch_private import OpOverload, mutates, pytree, schema_of

# PyTorch's recurrent layers list their weights again whenever those are replaced, as by export.
_RECURRENT_CACHES = frozenset(("_flat_weights", "_flat_weight_refs"))
_MAX_NAMES = 8


@contextmanager
def noting_assignments(model: nn.Module, changed: dict[Path, Any]) -> Iterator[None]:
    """Adds to `changed` each leaf that a traced call replaces, adds or removes, with its value."""
    # Each leaf is kept alive, so that no other object takes its identity.
    before: dict[Path, tuple[Any, Any]] = {}

    def start(*_: Any) -> None:
        before.update({p: (v, comparable(v)) for p, v in attributes.leaves(model).items()})
        # Export's own hook for an assignment to a buffer fails in a submodule, and overwrites the
        # old value while it may still be needed. So it is switched off for the call.
        for key in hooks.keys() - users_hooks:
            del hooks[key]

    def finish(*_: Any) -> None:
        after = attributes.leaves(model)
        kept = {p for p in before.keys() & after.keys() if before[p][1] == comparable(after[p])}
        for path in {*before, *after} - kept:
            if _RECURRENT_CACHES.isdisjoint(path):
                changed[path] = after.get(path)

    with register_module_buffer_registration_hook(lambda *_: None) as handle:
        hooks: Any = handle.hooks_dict_ref()
    users_hooks = set(hooks)
    with model.register_forward_pre_hook(start, prepend=True), model.register_forward_hook(finish):
        yield


def written_constants(model: nn.Module, program: ExportedProgram) -> set[Path]:
    """The model's tensors that export took for constants, though they may be written in place."""
    written = _written_inputs(program.graph_module)
    constants = [program.constants.get(s.target) for n, s in input_slots(program) if n in written]
    memories = {memory_of(tensor) for tensor in constants if isinstance(tensor, torch.Tensor)}
    held = attributes.leaves(model) if memories else {}
    return {p for p, leaf in held.items() if torch.is_tensor(leaf) and memory_of(leaf) in memories}


def _written_inputs(module: fx.GraphModule) -> set[fx.Node]:
    """A subgraph that writes one of its operands is taken to write them all."""
    written: list[Any] = []
    for node in module.graph.nodes:
        if mutates(node.target):
            written += pytree.tree_leaves((node.args[:1], node.kwargs.get("out")))
        elif node.op == "get_attr" and isinstance(
            child := getattr(module, node.target, None), fx.GraphModule
        ):
            users = node.users if _written_inputs(child) else ()
            written += [operand for user in users for operand in user.all_input_nodes]
    bases = (_base(node) for node in written if isinstance(node, fx.Node))
    return {node for node in bases if node.op == "placeholder"}


def _base(node: fx.Node) -> fx.Node:
    """The node of which this one may be a view."""
    while node.all_input_nodes and (
        node.target is operator.getitem
        or (
            isinstance(node.target, OpOverload)
            and any(result.alias_info for result in schema_of(node.target).returns)
        )
    ):
        node = node.all_input_nodes[0]
    return node


def state_among(model: nn.Module, calls: Sequence[Call], assigned: dict[Path, Any]) -> list[Path]:
    """The tensors to trace as state, given what the calls assign. Raises if that is not enough."""
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    measured = {attribute_of(p) for p, v in assigned.items() if isinstance(v, SYMBOLIC_NUMBER)}
    with attributes.restoring(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        try:
            replay = Replay(model, calls, measured)
        except Exception as error:
            raise ValueError(
                f"the model assigns to {_listed(assigned)}, and whether that is state cannot be "
                f"told, because the model fails on its example: {error}"
            ) from error
        candidates = _replaced_tensors(replay, assigned)
        certain = [
            path
            for path in candidates
            if spelled(path) in buffers or memory_of(replay.first[path]) in replay.written
        ]
        # A tensor that is only written, such as a statistic for a log, need not become a port.
        for state in (certain, candidates) if candidates != certain else (certain,):
            if not (remembered := replay.remembered(state)):
                return state
    raise ValueError(
        f"the model keeps state in {_listed(remembered)}, which a program cannot carry from one "
        "call to the next. State must be a tensor that exists before the first call, and keeps its "
        "shape and dtype: create it in __init__ with register_buffer(), as zeros in place of None "
        "or an empty list, and as a 0-d tensor in place of a number or a flag. If the model only "
        "sets itself up in its first call, call it once before compiling"
    )


def _replaced_tensors(replay: Replay, assigned: Collection[Path]) -> list[Path]:
    """The tensors that are replaced by one of the same kind, and whose old value may be used."""
    tensors = {path: leaf for path, leaf in replay.first.items() if type(leaf) is torch.Tensor}
    # If one tensor fills several places, an assignment may have put it where it already was.
    replaced = {id(tensors[path]) for path in assigned if path in tensors}
    states = [replay.first, *replay.after]
    holders = [
        Counter(memory_of(leaf) for leaf in leaves.values() if torch.is_tensor(leaf))
        for leaves in states
    ]

    def qualifies(path: Path, tensor: torch.Tensor) -> bool:
        values: list[Any] = [leaves.get(path) for leaves in states]
        if not all(torch.is_tensor(v) and _kind(v) == _kind(tensor) for v in values):
            return False
        shared = [count[memory_of(value)] > 1 for count, value in zip(holders, values)]
        if memory_of(tensor) in replay.written:
            # Each piece of state has its own memory, so a write could not show in another.
            return not any(shared)
        is_passed_on = any(count[memory_of(tensor)] for count in holders[1:])
        return is_passed_on or memory_of(tensor) in replay.read

    return [path for path, t in tensors.items() if id(t) in replaced and qualifies(path, t)]


def _kind(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _listed(paths: Collection[Path]) -> str:
    names = sorted({repr(spelled(path)) for path in paths})
    rest = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(names[:_MAX_NAMES]) + rest


@contextmanager
def assignments_as_writes(model: nn.Module, state: Sequence[Path]) -> Iterator[None]:
    """Each tensor of the state gets a buffer. A call starts from a copy of that buffer, and ends
    by writing to it whatever is then in the tensor's place. Use it inside `attributes.restoring`.
    """
    if not state:
        yield
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    first, homes = attributes.leaves(model), {}
    attributes.replace_leaves(model, lambda path, leaf: None if path in state else leaf)
    for path in state:
        depth = max(n for n in range(len(path)) if spelled(path[:n]) in modules)
        module = modules[spelled(path[:depth])]
        name = re.sub(r"\W", "_", "_".join(map(str, path[depth:])))
        if len(path) == depth + 1:
            delattr(module, name)
        while hasattr(module, name):
            name += "_"
        module.register_buffer(name, first[path].detach().clone())
        homes[path] = module, name
    traced: dict[Path, torch.Tensor] = {}

    def lend(*_: Any) -> None:
        traced.update({path: getattr(*home) for path, home in homes.items()})
        lent = {path: buffer.clone() for path, buffer in traced.items()}
        attributes.replace_leaves(model, lent.get)

    def write(*_: Any) -> None:
        left = attributes.leaves(model)
        for path, buffer in traced.items():
            buffer.copy_(left[path].detach())
        attributes.replace_leaves(model, traced.get)

    with model.register_forward_pre_hook(lend, prepend=True), model.register_forward_hook(write):
        yield
