"""Writes a .pte through ExecuTorch, which turns the host's operators into its own kernels."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import executorch.kernels.quantized  # noqa: F401  (registers the out variants of its operators)
import torch
from executorch import exir
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch import fx

from lowering.frontend.locks import one_trace
from tosakit.deploy import DeployError
from tosakit.deploy.methods import running_forms
from tosakit.deploy.pte.blobs import Blob
from tosakit.deploy.pte.kernels import CAST, FLIP_SIGN, Kernel, into_port, out_of_port
from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import Delegate, call_delegate, ports_of
from tosakit.runtime.ports import Port

_STATE_PREFIX = "state_"


def serialize(methods: Mapping[str, Contents], blobs: Mapping[str, Sequence[Blob]]) -> bytes:
    modules, first = running_forms(methods)
    state = list(first.values())
    config = exir.ExecutorchBackendConfig(
        extract_delegate_segments=False,
        passes=[InitializedMutableBufferPass([_STATE_PREFIX])],
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=bool(state)),
    )
    try:
        # ExecuTorch warns of mutable buffers, and of its own use of deprecated names.
        with one_trace(), warnings.catch_warnings(action="ignore"):
            exported = {}
            for name, method in methods.items():
                module = _Method(method, modules[name], blobs[name], state)
                inputs = (torch.zeros(s.shape, dtype=s.dtype) for s in method.signature.tensors)
                exported[name] = torch.export.export(module, tuple(inputs))
            program = _to_edge(exported).to_executorch(config)
    except DeployError:
        raise
    except Exception as error:
        left = sorted({fallback.op for method in methods.values() for fallback in method.fallbacks})
        cause = str(error).strip().partition("\n")[0]
        raise DeployError(
            f"ExecuTorch cannot export the host's operators ({', '.join(left)}): {cause}"
        ) from error
    _warn_of_missing_kernels(program.executorch_program)
    return bytes(program.buffer)


def _to_edge(exported: Any) -> Any:
    # The check would refuse operators outside Core ATen, even those that have a kernel.
    return exir.to_edge(exported, compile_config=exir.EdgeCompileConfig(_check_ir_validity=False))


def _warn_of_missing_kernels(program: Any) -> None:
    used = {f"{op.name}.{op.overload}" for plan in program.execution_plan for op in plan.operators}
    known = Runtime.get().operator_registry.operator_names
    if missing := sorted(
        name
        for name in used
        if name.rstrip(".") not in known and not name.startswith("quantized_decomposed::")
    ):
        message = f"ExecuTorch has no kernel for {', '.join(missing)}: the firmware must bring one"
        warnings.warn(message, stacklevel=5)


class _Method(torch.nn.Module):
    """The host graph with its state as buffers, and ExecuTorch's calls in place of ours."""

    def __init__(
        self,
        contents: Contents,
        module: fx.GraphModule,
        blobs: Sequence[Blob],
        state: Sequence[torch.Tensor],
    ) -> None:
        super().__init__()
        self.contents = contents
        # As a submodule it would bring all of its buffers into the file, the TOSA among them.
        self.host: Callable[[], fx.GraphModule] = lambda: module
        self.state_names = [f"{_STATE_PREFIX}{index}" for index in range(len(state))]
        for name, first in zip(self.state_names, state):
            self.register_buffer(name, first.clone())
        self.lowered = torch.nn.ModuleList(
            _lowered(self._as_built(index), blob) for index, blob in enumerate(blobs)
        )

    def _as_built(self, index: int) -> Delegate:
        delegate, read = self.contents.delegates[index], self.contents.inputs_read(index)
        return replace(delegate, inputs=tuple(p for p in delegate.inputs if p.name in read))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        state = [getattr(self, name) for name in self.state_names]
        results = _Interpreter(self).run(*inputs, *(buffer.clone() for buffer in state))
        start = self.contents.signature.out_spec.num_leaves
        for buffer, new in zip(state, results[start:]):
            buffer.copy_(new)
        given = (*results[:start], *results[start + len(state) :])
        return tuple(result.contiguous() for result in given if isinstance(result, torch.Tensor))


class _Interpreter(fx.Interpreter):
    def __init__(self, method: _Method) -> None:
        super().__init__(method.host())
        self.method, self.calls = method, 0

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not call_delegate:
            return super().call_function(target, args, kwargs)
        ports, index = ports_of(args[1]), self.calls
        self.calls += 1
        read = self.method.contents.inputs_read(index)
        operands = (
            # A back end copies bytes, whatever the strides are.
            _apply(into_port(port), tensor.contiguous())
            for port, tensor in zip(ports.inputs, args[2])
            if port.name in read
        )
        results = self.method.lowered[index](*operands)
        return [_apply(out_of_port(port), tensor) for port, tensor in zip(ports.outputs, results)]


def _apply(kernels: Sequence[Kernel], tensor: torch.Tensor) -> torch.Tensor:
    for kernel in kernels:
        if kernel.name != CAST:
            operator = attrgetter(kernel.name.replace("::", "."))(torch.ops)
            tensor = operator(tensor, *kernel.arguments)
        if kernel.name in (CAST, FLIP_SIGN):
            tensor = tensor.to(kernel.result.host_dtype)
    return tensor


def _zeros(ports: Sequence[Port]) -> tuple[torch.Tensor, ...]:
    return tuple(torch.zeros(port.shape, dtype=port.torch_dtype) for port in ports)


def _lowered(delegate: Delegate, blob: Blob) -> Any:
    """ExecuTorch wants the program that a blob came from, but reads only its outputs' types."""

    class Outputs(torch.nn.Module):
        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return _zeros(delegate.outputs)

    edge = _to_edge(torch.export.export(Outputs(), _zeros(delegate.inputs))).exported_program()
    return LoweredBackendModule(edge, blob.backend, bytes(blob.data), [])
