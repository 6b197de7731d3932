"""Exports a program again, if it has dynamic dimensions or is not on the CPU."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from lowering.frontend.devices import CPU, is_elsewhere
from lowering.frontend.exporting import export
from lowering.frontend.functionalize import without_pytree_warnings
from lowering.frontend.signature import in_exported_order
from lowering.frontend.slots import input_slots, stored_values
from lowering.frontend.torch_private import pytree


def user_inputs(program: ExportedProgram) -> list[fx.Node]:
    """The placeholder of each leaf of the model's arguments."""
    return [node for node, slot in input_slots(program) if slot.kind is InputKind.USER_INPUT]


def is_dynamic(program: ExportedProgram) -> bool:
    return any(_is_symbolic(size) for node in user_inputs(program) for size in _sizes(node))


def _sizes(node: fx.Node) -> Sequence[Any]:
    """A tensor's dimensions. An integer argument may be dynamic too."""
    value = node.meta.get("val")
    return getattr(value, "shape", [value])


def _is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def is_on_another_device(program: ExportedProgram) -> bool:
    values = (node.meta.get("val") for node in program.graph.nodes)
    return any(is_elsewhere(value) for value in (*values, *stored_values(program).values()))


def _name_only_the_cpu(module: fx.GraphModule) -> None:
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule):  # A branch or a loop's body, which the program owns.
            setattr(module, name, child := fx.GraphModule(child, copy.deepcopy(child.graph)))
            _name_only_the_cpu(child)
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda value: CPU if is_elsewhere(value) else value
        )
        if node.target is torch.ops.aten.view.default:
            # The CPU's operators may give other strides, which allow no view.
            node.target = torch.ops.aten.reshape.default
    module.recompile()


def blank_example(program: ExportedProgram) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call of a static program, with tensors that have no values."""
    traced = (node.meta.get("val") for node in user_inputs(program))
    args, kwargs = program.call_spec.in_spec.unflatten(
        torch.empty(v.shape, dtype=v.dtype, device="meta") if isinstance(v, torch.Tensor) else v
        for v in traced
    )
    return args, kwargs


def at_shapes_of(
    program: ExportedProgram, args: Sequence[Any] | None, kwargs: Mapping[str, Any]
) -> ExportedProgram:
    """A static program on the CPU for an example, which must meet the constraints of the export."""
    if args is None:
        raise ValueError("the program has dynamic dimensions, and no example that could fix them")
    kwargs = in_exported_order(program.call_spec.in_spec, kwargs)
    _require_fit(program, pytree.tree_leaves((tuple(args), kwargs)))
    with without_pytree_warnings():
        module = program.module()
        if is_on_another_device(program):
            _name_only_the_cpu(module)
    try:
        return export(module, args, kwargs)
    except AssertionError as error:
        # The module starts by asserting each relation between sizes that the export relied on.
        guard = str(error).partition("\n")[0].removeprefix("Guard failed: ")
        raise ValueError(f"the example breaks a constraint of the export: {guard}") from error


def _require_fit(program: ExportedProgram, leaves: list[Any]) -> None:
    """Check each tensor on its own, to give a plainer message than PyTorch's guards do."""
    inputs = user_inputs(program)
    if len(leaves) != len(inputs):
        names = [node.name for node in inputs]
        raise ValueError(f"the program takes the inputs {names}, but was given {len(leaves)}")
    for node, given in zip(inputs, leaves):
        traced = node.meta.get("val")
        if not isinstance(traced, torch.Tensor):
            continue
        if not torch.is_tensor(given) or (given.dtype, given.dim()) != (traced.dtype, traced.dim()):
            raise TypeError(
                f"input {node.name!r} was exported as {traced.dtype} with {traced.dim()} "
                "dimensions, so its example must be such a tensor too"
            )
        for axis, (size, length) in enumerate(zip(traced.shape, given.shape)):
            if problem := _misfit(program, size, length):
                raise ValueError(
                    f"dimension {axis} of input {node.name!r} is {length}, "
                    f"but it was exported as {problem}"
                )


def _misfit(program: ExportedProgram, size: Any, length: int) -> str | None:
    if not _is_symbolic(size):
        return None if length == size else f"a static {size}"
    allowed = program.range_constraints.get(size.node.expr)
    # Export traces a dimension as at least 2, and PyTorch then lets it be 1 as well.
    if allowed is not None and length < allowed.lower > 2:
        return f"at least {allowed.lower}"
    return f"at most {allowed.upper}" if allowed is not None and length > allowed.upper else None
