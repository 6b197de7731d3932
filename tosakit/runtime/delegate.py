"""The delegate operator: it takes a TOSA file as a tensor of bytes, and runs it."""

import json
import threading
import warnings
import weakref
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import fx

import tosa_ref
from tosa_ref.forking import delays_forks
from tosa_ref.wire.source import Source
from tosakit.runtime.ports import Port
from tosakit.runtime.registration import define_operator

_KINDS = ("inputs", "outputs", "variables")
# A model may be as large as it is in PyTorch. Loop counters are proven exact for this many rounds.
_LIMITS = tosa_ref.Limits(
    tensor_bytes=1 << 62, live_bytes=1 << 62, iterations=1_000_000, work=1 << 62
)


@dataclass(frozen=True)
class Delegate:
    """A TOSA file and its ports.

    The operator takes a tensor for each input and then each variable, and gives one for each
    output and then each variable, so it keeps no state of its own.
    """

    tosa: bytes
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    variables: tuple[Port, ...] = ()

    def __repr__(self) -> str:
        return f"Delegate({len(self.tosa):,} bytes, inputs={self.inputs}, outputs={self.outputs})"

    def graph(self) -> tosa_ref.Graph:
        """The file, read back."""
        return tosa_ref.read(self.tosa, level="none").graph

    def load(self) -> tosa_ref.Model:
        """The file in the interpreter, with the limits that a program runs it under."""
        return _load(self.tosa)

    def ports_json(self) -> dict[str, list[dict[str, object]]]:
        return {kind: [port.to_json() for port in getattr(self, kind)] for kind in _KINDS}

    @classmethod
    def from_json(cls, tosa: bytes, ports: dict[str, list[dict[str, object]]]) -> "Delegate":
        return cls(tosa, *(tuple(map(Port.from_json, ports[kind])) for kind in _KINDS))

    def buffer(self) -> torch.Tensor:
        """The file as a tensor, uncopied. Nothing writes to it."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return torch.frombuffer(self.tosa, dtype=torch.uint8)


def _load(tosa: Source) -> tosa_ref.Model:
    return tosa_ref.load(tosa, limits=_LIMITS, level="none")


@lru_cache(maxsize=256)
def ports_of(text: str) -> Delegate:
    return Delegate.from_json(b"", json.loads(text))


# The loaded files, by the `id` of the tensors that hold them, for as long as those live.
_models: dict[int, tosa_ref.Model] = {}
# A loaded file holds its variables while it runs, so only one such call can run at a time.
_variables_lock = threading.Lock()


@delays_forks
def run(tosa: torch.Tensor, ports: str, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """The operator itself."""
    return run_with_ports(tosa, ports_of(ports), operands)


def run_with_ports(
    tosa: torch.Tensor, ports: Delegate, operands: list[torch.Tensor]
) -> list[torch.Tensor]:
    """The operator, for a caller that has read the ports and already delays forks."""
    if (model := _models.get(id(tosa))) is None:
        model = _models[id(tosa)] = _load(tosa.numpy())
        weakref.finalize(tosa, _models.pop, id(tosa), None)
    model.threads = torch.get_num_threads()
    inputs = {}
    for index, port in enumerate(ports.inputs):
        inputs[port.name] = port.to_array(operands[index])
    if not ports.variables:
        return _as_tensors(ports.outputs, model.run(inputs))
    with _variables_lock:
        for port, tensor in zip(ports.variables, operands[len(ports.inputs) :]):
            model.variables[port.name] = port.to_array(tensor).copy()
        arrays = model.run(inputs)
        state = {port.name: model.variables[port.name].copy() for port in ports.variables}
    return _as_tensors(ports.outputs, arrays) + _as_tensors(ports.variables, state)


def _as_tensors(ports: tuple[Port, ...], arrays: dict[str, tosa_ref.Array]) -> list[torch.Tensor]:
    tensors = []
    for port in ports:
        array = arrays[port.name]
        port.warn_if_saturated(array)
        tensors.append(port.to_tensor(array))
    return tensors


def trace(tosa: torch.Tensor, ports: str, operands: list[torch.Tensor]) -> list[torch.Tensor]:
    """The operator as `torch.export` traces it: only the shapes and types of its results."""
    results = (*ports_of(ports).outputs, *ports_of(ports).variables)
    return [tosa.new_empty(port.host_shape, dtype=port.host_dtype) for port in results]


define_operator()
call_delegate = torch.ops.tosakit.delegate.default


def delegate_calls(graph: fx.Graph) -> list[Any]:
    """A host graph's calls of the operator, in the order of the program's delegates."""
    return graph.find_nodes(op="call_function", target=call_delegate)


def add_delegate_call(
    graph: fx.Graph,
    attributes: dict[str, Any],
    index: int,
    delegate: Delegate,
    operands: list[fx.Node],
) -> fx.Node:
    attributes[f"tosa_{index}"] = delegate.buffer()
    arguments = (graph.get_attr(f"tosa_{index}"), json.dumps(delegate.ports_json()), operands)
    return graph.call_function(call_delegate, arguments)
