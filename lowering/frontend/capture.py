"""From a module or an ExportedProgram to one flat, functional graph, with its signature."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from lowering.frontend.dynamic import (
    at_shapes_of,
    blank_example,
    is_dynamic,
    is_on_another_device,
    user_inputs,
)
from lowering.frontend.functionalize import functional, without_pytree_warnings
from lowering.frontend.observers import with_frozen_observers
from lowering.frontend.signature import Signature, TensorSpec
from lowering.frontend.slots import input_slots, stored_values
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import pytree


@dataclass(frozen=True)
class Captured:
    graph: fx.Graph
    attributes: dict[str, Any]
    """The tensor or subgraph of each get_attr node, by its target."""
    signature: Signature
    examples: list[torch.Tensor] | None
    """An example for each placeholder, if the model came with any."""
    buffers: dict[str, fx.Node] = field(default_factory=dict)
    """The node of each tensor that the model holds, by the model's name for it."""

    @property
    def placeholders(self) -> list[fx.Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def results(self) -> list[Any]:
        return list(self.graph.output_node().args[0])  # type: ignore[arg-type]

    @property
    def state_inputs(self) -> list[fx.Node]:
        """The placeholder of each buffer that the model writes."""
        placeholders = self.placeholders
        return placeholders[len(placeholders) - len(self.signature.state) :]

    @property
    def state_updates(self) -> list[Any]:
        """The new value of each buffer that the model writes."""
        return self.results[self.signature.out_spec.num_leaves :][: len(self.signature.state)]

    def module(self) -> fx.GraphModule:
        """The flat model, for PyTorch itself to run."""
        return fx.GraphModule(self.attributes, copy.deepcopy(self.graph))


def capture(
    program: ExportedProgram,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Captured:
    """Flatten a program, which is left as it was."""
    if args is None and program.example_inputs:
        args, kwargs = program.example_inputs
    _require_distinct_inputs(program)
    if is_dynamic(program):
        program = at_shapes_of(program, args, kwargs or {})
    elif is_on_another_device(program):
        program = at_shapes_of(program, *blank_example(program))
    with without_pytree_warnings():
        program = with_frozen_observers(program)
    program, renames = functional(program)

    results = program.graph.output_node().args[0]
    assert isinstance(results, Sequence)
    outputs, written_input_values, written_buffer_values = [], {}, {}
    for result, spec in zip(results, program.graph_signature.output_specs):
        if spec.kind is OutputKind.USER_INPUT_MUTATION:
            written_input_values[spec.target] = result
        elif spec.kind.name.endswith("MUTATION"):
            written_buffer_values[spec.target] = result
        elif spec.kind is not OutputKind.TOKEN:
            outputs.append(result)

    graph = fx.Graph()
    new: dict[fx.Node, Any] = {}
    attributes: dict[str, Any] = {}
    stored = stored_values(program)
    inputs: list[Any] = []
    state: dict[str, torch.Tensor] = {}
    written_inputs: list[int] = []
    updates, input_updates = [], []

    def add(node: fx.Node, value: Any = None) -> None:
        if value is not None:
            attributes[node.name] = value
        kind = "placeholder" if value is None else "get_attr"
        new[node] = graph.create_node(kind, node.name, name=node.name)
        # fx would rename an argument called `input`, and ports take their names from here.
        new[node].name, new[node].meta = node.name, dict(node.meta)

    slots = input_slots(program)
    for node, slot in slots:
        if slot.kind is not InputKind.USER_INPUT:
            continue
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            if node.name in written_input_values:
                written_inputs.append(len(graph.nodes))
                input_updates.append(written_input_values[node.name])
            inputs.append(TensorSpec(node.name, tuple(value.shape), value.dtype))
            add(node)
        else:
            # Export fixed this argument, so its value takes the place of its node.
            new[node] = slot.arg.value
            inputs.append(new[node])
    for node, slot in slots:
        if slot.target in written_buffer_values:
            state[str(slot.target)] = stored[slot.target].detach().clone()
            updates.append(written_buffer_values[slot.target])
            add(node)
    for node, slot in slots:
        if node not in new:
            if not isinstance(stored.get(slot.target), torch.Tensor):
                raise ValueError(f"the model uses {node.name!r}, which is not a tensor")
            add(node, stored[slot.target].detach())

    for node in program.graph.nodes:
        if node.op == "get_attr":
            add(node, getattr(program.graph_module, node.target))
        elif node.op == "call_function" and node.target is not aten._assert_tensor_metadata.default:
            new[node] = graph.node_copy(node, new.__getitem__)
            new[node].target = renames.get(node, node.target)
    graph.output(fx.map_arg((*outputs, *updates, *input_updates), new.__getitem__))
    _remove_dead_code(graph)

    out_spec = program.call_spec.out_spec
    if out_spec.num_leaves != len(outputs):
        # A joint forward and backward graph gives its gradients after the loss.
        out_spec = pytree.tree_structure(tuple(range(len(outputs))))
    in_spec = program.call_spec.in_spec
    signature = Signature(in_spec, out_spec, tuple(inputs), state, tuple(written_inputs))
    examples = None
    if args is not None:
        tensors = signature.flatten(args, kwargs or {})
        if not any(tensor.is_meta for tensor in tensors):
            examples = [*(tensor.cpu() for tensor in tensors), *state.values()]
    buffers = {slot.target: new[node] for node, slot in slots if slot.target in stored}
    return Captured(graph, attributes, signature, examples, buffers)


def with_state(captured: Captured, state: Mapping[str, torch.Tensor]) -> Captured:
    """The graph, changed in place to take and give this state, some of which it only reads."""
    graph, signature = captured.graph, captured.signature
    first, count = signature.out_spec.num_leaves, len(signature.state)
    updates = dict(zip(signature.state, captured.state_updates))
    body = next(node for node in graph.nodes if node.op != "placeholder")
    start = graph.create_node("placeholder", "start_of_body")
    body.prepend(start)
    buffers = dict(captured.buffers)
    for name, value in state.items():
        old = buffers.get(name)
        if name not in updates:
            # Export lists every buffer, but it may leave out a plain tensor that is never read.
            port_name = old.name if old else re.sub(r"\W", "_", f"c_{name}")
            buffers[name] = updates[name] = new = graph.placeholder(port_name)
            new.name, new.meta = port_name, dict(old.meta) if old else {"val": value}
            if old and old.users:
                old.replace_all_uses_with(new)
        start.prepend(buffers[name])
    graph.erase_node(start)
    results = captured.results
    results[first : first + count] = [updates[name] for name in state]
    graph.output_node().args = (tuple(results),)
    _remove_dead_code(graph)
    inputs = captured.examples and captured.examples[: len(signature.tensors)]
    examples = None if inputs is None else [*inputs, *state.values()]
    signature = replace(signature, state=state)
    return replace(captured, signature=signature, examples=examples, buffers=buffers)


def _require_distinct_inputs(program: ExportedProgram) -> None:
    """Given one tensor for two inputs, export reads only one of them and says nothing."""
    examples = pytree.tree_leaves(program.example_inputs or ())
    for (a, a_example), (b, b_example) in combinations(zip(user_inputs(program), examples), 2):
        if a_example is b_example and torch.is_tensor(a_example) and bool(a.users) != bool(b.users):
            raise ValueError(
                f"the program was exported with one tensor for both {a.name!r} and {b.name!r}, so "
                "it reads only one of them: export it again with a clone for each input"
            )


def _remove_dead_code(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op in ("call_function", "get_attr") and not node.users and not node.is_impure():
            graph.erase_node(node)
