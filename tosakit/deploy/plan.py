"""A wholly delegated program as buffers, and the steps that fill them.

Each tensor is kept in the form that its reader wants, so a step converts it only where the
program's own conversions would change its bytes.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import fx

from tosa_ref import Array
from tosakit.deploy.forms import anonymous, keeps_bytes, plain_form
from tosakit.deploy.methods import running_forms
from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import delegate_calls, ports_of
from tosakit.runtime.ports import Port


@dataclass(frozen=True, eq=False)
class Buffer:
    name: str
    form: Port
    initial: Array | None = None
    """The first value of state or of a constant. Only such a buffer outlives a call."""


@dataclass(frozen=True)
class Step:
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    delegate: int | None = None
    """The delegate that it runs. With none, it fills its one result from its one operand."""
    converts: bool = False
    """Whether that goes by way of the model's own type, rather than being a copy of the bytes."""


@dataclass
class Method:
    contents: Contents
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[tuple[str, Buffer]] = field(default_factory=list)
    """The model's output tensors, and then the new value of each input that it writes."""
    steps: list[Step] = field(default_factory=list)
    updates: dict[Buffer, Buffer] = field(default_factory=dict)
    """For each buffer of state that changes, the one that holds its next value."""

    def steps_with_updates(self, fallible: Container[int | None] = ()) -> list[Step]:
        """The steps for a runtime that keeps the state. They leave it ready for the next call.

        The `fallible` delegates may refuse their inputs, so no state changes before they have run.
        """
        steps, returned = self.steps, [buffer for _, buffer in self.outputs]
        copies, sources = [], list(self.updates.values())
        for state, new in self.updates.items():
            at = next((i for i, step in enumerate(steps) if new in step.results), None)
            shared = new in returned or sources.count(new) > 1
            later = [] if at is None else steps[at + 1 :]
            is_needed = any(state in step.operands or step.delegate in fallible for step in later)
            if at is None or shared or is_needed:
                copies.append(Step((new,), (state,)))
            else:
                # A delegate has read all of its inputs by the time that it writes an output.
                steps = [_renamed(step, new, state) for step in steps]
        return steps + copies


@dataclass(frozen=True)
class Plan:
    methods: dict[str, Method]
    lasting: list[Buffer]
    """The state and the constants, which all methods share."""


def make_plan(methods: Mapping[str, Contents], own_types: bool) -> Plan:
    """With `own_types`, callers have the model's tensors. Otherwise they have the ports' forms."""
    modules, first = running_forms(methods)
    lasting: dict[tuple[Any, Port], Buffer] = {}
    known = None
    # A method must keep state up to date in the forms that other methods read, too.
    while known != len(lasting):
        known = len(lasting)
        planned = {
            name: _Planner(method, modules[name], first, lasting, own_types).plan()
            for name, method in methods.items()
        }
    return Plan(planned, list(lasting.values()))


def _renamed(step: Step, old: Buffer, new: Buffer) -> Step:
    operands, results = (
        tuple(new if buffer is old else buffer for buffer in side)
        for side in (step.operands, step.results)
    )
    return replace(step, operands=operands, results=results)


class _Planner:
    def __init__(
        self,
        contents: Contents,
        module: fx.GraphModule,
        first_state: Mapping[str, torch.Tensor],
        lasting: dict[tuple[Any, Port], Buffer],
        own_types: bool,
    ) -> None:
        self.method, self.module, self.lasting = Method(contents), module, lasting
        self.first_state, self.own_types = first_state, own_types
        placeholders, specs = module.graph.find_nodes(op="placeholder"), contents.signature.tensors
        self.specs = dict(zip(placeholders, specs))
        self.state_names = dict(zip(placeholders[len(specs) :], first_state))
        self.held: dict[fx.Node, list[Buffer]] = {node: [] for node in self.specs}
        """The buffers that hold a node's value. The first is the one that others are made from."""

    def plan(self) -> Method:
        method, graph, signature = self.method, self.module.graph, self.method.contents.signature
        for node, spec in self.specs.items() if self.own_types else ():
            self.held[node].append(Buffer(spec.name, plain_form(spec.shape, spec.dtype)))
        for index, call in enumerate(delegate_calls(graph)):
            self._call(index, call)

        results: Any = graph.output_node().args[0]
        start, end = signature.out_spec.num_leaves, len(results) - len(signature.written_inputs)
        tensors = [node for node in results[:start] if isinstance(node, fx.Node)]
        names = [f"output_{index}" for index in range(len(tensors))]
        names += [f"new_{signature.tensors[index].name}" for index in signature.written_inputs]
        for name, node in zip(names, [*tensors, *results[end:]]):
            method.outputs.append((name, self._detached(self._as(node, self._output_form(node)))))

        new_state = dict(zip(self.first_state, results[start:end]))
        for (name, _), state in list(self.lasting.items()):
            if name in new_state and (new := self._as(new_state[name], state.form)) is not state:
                method.updates[state] = self._detached(new)
        given = (self.held[node][: 1 if self.own_types else None] for node in self.specs)
        method.inputs = [buffer for buffers in given for buffer in buffers]
        return method

    def _call(self, index: int, call: Any) -> None:
        ports, read = ports_of(call.args[1]), self.method.contents.inputs_read(index)
        pairs = list(zip(call.args[2], (*ports.inputs, *ports.variables)))
        given = {port.name: (node, port) for node, port in pairs[: len(ports.inputs)]}
        # Variables come last among the operands and among the results.
        wanted = [*(given[name] for name in read), *pairs[len(ports.inputs) :]]
        operands = tuple(self._as(node, port) for node, port in wanted)
        results = tuple(Buffer(port.name, port) for port in (*ports.outputs, *ports.variables))
        self.method.steps.append(Step(operands, results, index))
        self.held |= {user: [results[user.args[1]]] for user in call.users}

    def _output_form(self, node: fx.Node) -> Port:
        if node.op == "get_attr" or node in self.state_names:
            value = self._first_value(node)
            return plain_form(tuple(value.shape), value.dtype)
        if spec := self.specs.get(node):
            return plain_form(spec.shape, spec.dtype)
        port = self.held[node][0].form
        return plain_form(port.host_shape, port.host_dtype) if self.own_types else port

    def _first_value(self, node: fx.Node) -> torch.Tensor:
        name = self.state_names.get(node)
        return attrgetter(str(node.target))(self.module) if name is None else self.first_state[name]

    def _as(self, node: fx.Node, form: Port) -> Buffer:
        """The buffer that holds a node's value in a form, made if there is none yet."""
        if node not in self.held:
            owner = self.state_names.get(node, (id(self.method.contents), node.target))
            if (key := (owner, anonymous(form))) not in self.lasting:
                initial = np.array(form.to_array(self._first_value(node)), order="C")
                self.lasting[key] = Buffer(self.state_names.get(node, node.name), form, initial)
            return self.lasting[key]
        held = self.held[node]
        is_given = node in self.specs and not self.own_types
        if not is_given and keeps_bytes(held[0].form, form):
            return held[0]
        for buffer in held[0 if is_given else 1 :]:
            if anonymous(buffer.form) == anonymous(form):
                return buffer
        held.append(Buffer(self.specs[node].name if is_given else held[0].name, form))
        if not is_given:
            self.method.steps.append(Step((held[0],), (held[-1],), converts=True))
        return held[-1]

    def _detached(self, buffer: Buffer) -> Buffer:
        """A buffer with the same bytes, which updating the state will not change."""
        if buffer.initial is None:
            return buffer
        copy = Buffer(buffer.name, buffer.form)
        self.method.steps.append(Step((buffer,), (copy,)))
        return copy
