"""One call of a host graph, from checked tensors to the model's outputs."""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from tosakit.runtime import delegate
from tosakit.runtime.contents import Contents
from tosakit.runtime.integer_state import with_integer_state
from tosakit.runtime.memory import require_separate_writes, with_own_memory
from tosakit.runtime.state import State

_Forward = Callable[[list[torch.Tensor]], list[Any]]
_is_on_cpu = operator.attrgetter("is_cpu")


class Runner:
    """It runs on the CPU. The outputs go to the device of the first input that is elsewhere."""

    def __init__(self, contents: Contents, integer_state: Collection[str]) -> None:
        self.module = with_integer_state(contents, integer_state)
        """The host graph as it runs."""
        self._signature = contents.signature
        self._changes_nothing = not (self._signature.state or self._signature.written_inputs)
        attributes = (node.target for node in self.module.graph.find_nodes(op="get_attr"))
        values = (operator.attrgetter(name)(self.module) for name in attributes)
        self._constants = [value for value in values if isinstance(value, torch.Tensor)]
        self._shortcut = _lone_delegate(self.module)

    def run(self, given: list[torch.Tensor], buffers: State) -> Any:
        signature = self._signature
        if self._changes_nothing and all(map(_is_on_cpu, given)):
            return signature.unflatten(self._forward(given))
        elsewhere = [tensor.device for tensor in given if not tensor.is_cpu]
        count = signature.out_spec.num_leaves
        inputs = [tensor.cpu() for tensor in given] if elsewhere else given
        with buffers.lock(), torch.set_grad_enabled(False):
            state = buffers.operands()
            require_separate_writes(signature, given, state)
            results = self._forward([*inputs, *state.values()])
            outputs = results[:count]
            if elsewhere:
                outputs = [y.to(elsewhere[0]) if torch.is_tensor(y) else y for y in outputs]
            for index, value in zip(signature.written_inputs, results[count + len(state) :]):
                given[index].copy_(value)
            # The state changes last, so that a call that fails leaves it as it was.
            buffers.update(results[count : count + len(state)])
        return signature.unflatten(outputs)

    def _forward(self, operands: list[torch.Tensor]) -> list[Any]:
        """The graph's results, which share no memory with anything else."""
        if self._shortcut and not _is_traced(operands):
            return self._shortcut(operands)
        with torch.set_grad_enabled(False):  # This is quicker to enter than no_grad().
            # forward() is called directly, since a GraphModule prints a traceback when it fails.
            return with_own_memory(self.module.forward(*operands), [*operands, *self._constants])


def _is_traced(operands: Sequence[torch.Tensor]) -> bool:
    """Whether PyTorch may be recording operators, and so has to see the delegate's."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        or torch.overrides.has_torch_function(operands)
        or not {torch.Tensor}.issuperset(map(type, operands))
    )


def _lone_delegate(module: fx.GraphModule) -> _Forward | None:
    """For a graph that only calls one delegate, that call without PyTorch's dispatcher."""
    graph = module.graph
    calls, inputs = delegate.delegate_calls(graph), graph.find_nodes(op="placeholder")
    if len(calls) != 1:
        return None
    source, ports, operands = calls[0].args
    results: Any = graph.output_node().args[0]
    others = set(graph.nodes) - {*inputs, source, *calls, *calls[0].users, graph.output_node()}
    distinct = {y.args[1] for y in calls[0].users if y in results}
    if others or len(distinct) != len(results):
        return None
    taken, given = [inputs.index(x) for x in operands], [y.args[1] for y in results]
    tosa, described = operator.attrgetter(source.target)(module), delegate.ports_of(ports)
    every_result = list(range(len(described.outputs) + len(described.variables)))
    in_order = taken == list(range(len(inputs))) and given == every_result

    def forward(tensors: list[torch.Tensor]) -> list[Any]:
        if in_order:
            return delegate.run_with_ports(tosa, described, tensors)
        computed = delegate.run_with_ports(tosa, described, [tensors[index] for index in taken])
        return [computed[index] for index in given]

    return forward
