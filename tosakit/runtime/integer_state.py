"""Lets quantized state stay in its integers between calls.

A saved host graph takes and gives state in the model's own types. Converting a language model's
cache there and back for every token is slow, and loses bits if the model's type is bfloat16.
"""

import json
import operator
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import fx

from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import Delegate, delegate_calls
from tosakit.runtime.ports import Port


def integer_ports(program: Contents) -> dict[str, Port]:
    """The port of each state that only delegates touch, all on one grid, in every variant."""
    by_shape = [_ports_of_state(shape) for shape in (program, *program.variants.values())]
    found = {}
    for name in program.signature.state:
        ports = [port for shape in by_shape for port in shape[name]]
        grids = {port and replace(port, name="") for port in ports}
        if len(grids) == 1 and (port := ports[0]) and port.scale is not None and not port.nhwc:
            found[name] = port
    return found


def with_integer_state(program: Contents, names: Collection[str]) -> fx.GraphModule:
    """The host graph, taking and giving the integers of the named state."""
    if not names:
        return program.module
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    graph.output(graph.graph_copy(program.module.graph, copies))
    ports = _ports_of_state(program)
    integers = {id(port) for name in names for port in ports[name]}
    for call, delegate in _calls(program).items():
        changed = (
            tuple(port.for_integers() if id(port) in integers else port for port in kind)
            for kind in (delegate.inputs, delegate.outputs, delegate.variables)
        )
        copies[call].update_arg(1, json.dumps(Delegate(b"", *changed).ports_json()))
    return fx.GraphModule(program.module, graph)


def _calls(program: Contents) -> dict[fx.Node, Delegate]:
    return dict(zip(delegate_calls(program.module.graph), program.delegates))


def _ports_of_state(program: Contents) -> Mapping[str, list[Port | None]]:
    """The ports that each state passes through, with None wherever the host needs its value."""
    graph, signature, calls = program.module.graph, program.signature, _calls(program)
    before = graph.find_nodes(op="placeholder")[len(signature.tensors) :]
    output = graph.output_node()
    results: Any = output.args[0]
    found = {}
    for name, old, new in zip(signature.state, before, results[signature.out_spec.num_leaves :]):
        ports: list[Port | None] = []
        if results.count(new) > 1 or (old is not new and old in results):
            ports.append(None)
        if new is not old:
            source = new.args[0] if getattr(new, "target", None) is operator.getitem else None
            delegate = calls.get(source) if source else None
            ports.append(
                (*delegate.outputs, *delegate.variables)[new.args[1]] if delegate else None
            )
        for node in {old, new} if isinstance(new, fx.Node) else {old}:
            for user in node.users:
                if user in calls:
                    operands: Any = user.args[2]
                    taken = zip((*calls[user].inputs, *calls[user].variables), operands)
                    ports += [port for port, operand in taken if operand is node]
                elif user is not output:
                    ports.append(None)
        found[name] = ports
    return found
