"""Every private PyTorch name that tosakit uses, so that a new release has one file to break.

The runtime imports this file, so anything that `import torch` has not loaded is imported late.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensorMode
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

__all__ = [
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "all_decompositions",
    "has_kernel",
    "is_composite",
    "mutates",
    "operator_names",
    "overload_name",
    "packet_of",
    "pytree",
    "quantized_decomposed",
    "registered_decompositions",
    "schema_of",
    "storage_id",
    "with_graph",
]


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def overload_name(op: Any) -> str:
    """The last part of an overload's name, such as "Tensor" for `aten.add.Tensor`."""
    return str(op._overloadname)


def mutates(target: object) -> bool:
    """Whether a node's target is an operator that writes into one of its arguments."""
    return isinstance(target, OpOverload) and target._schema.is_mutable


def is_random(target: object) -> bool:
    """Whether a node's target is an operator that draws random numbers."""
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself computes the operator by calling others, as `op.decompose` does."""
    return op._can_decompose()


def has_kernel(op: OpOverload) -> bool:
    """Whether the dispatcher runs the operator. Those that only TorchScript knows have none."""
    return torch._C._dispatch_has_kernel(op.name())


def operator_names() -> list[str]:
    """Every overload that the dispatcher knows, spelled as "aten::add.Tensor"."""
    return torch._C._dispatch_get_all_op_names()


def registered_decompositions() -> dict[Any, Callable[..., Any]]:
    """The decompositions that PyTorch has written in Python, by overload."""
    from torch._decomp import decomposition_table

    return decomposition_table


@cache
def all_decompositions() -> dict[Any, Callable[..., Any]]:
    """The registered decompositions, with those into Core ATen taking precedence."""
    from torch._decomp import _core_aten_decompositions_post_autograd

    return {**registered_decompositions(), **_core_aten_decompositions_post_autograd()}


def quantized_decomposed() -> Any:
    """The namespace of the quantize and dequantize operators, which this call registers."""
    import_module("torch.ao.quantization.fx._decomposed")
    return torch.ops.quantized_decomposed


def storage_id(tensor: torch.Tensor) -> int:
    """A number that views of one storage share. Unlike an address, fake tensors have it too."""
    return int(tensor.untyped_storage()._cdata)


def with_graph(
    program: ExportedProgram, module: fx.GraphModule, tensors: dict[str, torch.Tensor]
) -> ExportedProgram:
    """A copy of the program with another graph of the same signature, and some other tensors."""
    state_dict, constants = (
        {name: tensors.get(name, value) for name, value in stored.items()}
        for stored in (program.state_dict, program.constants)
    )
    signature = program.graph_signature
    return program._update(module, signature, state_dict=state_dict, constants=constants)


def packet_of(node: fx.Node) -> Any:
    """The node's operator without its overload: `aten.add` for `aten.add.Tensor`, or else None."""
    return getattr(node.target, "overloadpacket", None)


def current_saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The functions with which autograd now packs and unpacks what it saves, if there are any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)
