"""Brings models and data to the CPU, where everything is traced and calibrated.

PyTorch picks operators and strides by device, so only a trace on the CPU gives the same program.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lowering.frontend.attributes import Path, leaves, replace_leaves, restoring, spelled
from lowering.frontend.torch_private import pytree, storage_id

CPU = torch.device("cpu")
_Tree = TypeVar("_Tree")


def is_elsewhere(value: Any) -> bool:
    """Whether a value is a device other than the CPU, or a tensor on one."""
    device = value.device if isinstance(value, torch.Tensor) else value
    return isinstance(device, torch.device) and device.type != "cpu"


def example_on_cpu(example: _Tree) -> _Tree:
    """Copies of an example's tensors. A meta tensor has no values, so zeros stand in for it."""

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return torch.zeros_like(tensor, device=CPU)
        return tensor.detach().to(CPU, copy=True)

    result: _Tree = pytree.tree_map_only(torch.Tensor, copied, example)
    return result


def data_on_cpu(batch: Any) -> Any:
    """A batch with its tensors on the CPU. It may be any mapping, such as a tokenizer's result."""

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):
            return data_on_cpu(dict(leaf))
        if not (isinstance(leaf, torch.Tensor) and is_elsewhere(leaf)):
            return leaf
        if leaf.is_meta:
            raise ValueError("is on the meta device, so it has no values")
        return leaf.cpu()

    return pytree.tree_map(moved, batch)


class CpuCopies:
    """Replaces a model's tensors with copies on the CPU, which are tied as the originals are."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}

    def __call__(self, path: Path, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return CPU if is_elsewhere(leaf) else leaf
        if leaf.is_meta:
            raise ValueError(
                f"the model's {spelled(path)!r} is on the meta device, so it has no values: "
                "load the weights first"
            )
        if id(leaf) not in self._copies:
            copy = self._copy(leaf.detach())
            is_parameter = isinstance(leaf, nn.Parameter)
            # The original is kept alive, so that no other tensor takes its id.
            self._copies[id(leaf)] = (
                leaf,
                nn.Parameter(copy, leaf.requires_grad) if is_parameter else copy,
            )
        return self._copies[id(leaf)][1]

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        is_encoded = tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
        if not (is_plain and (tensor.is_cpu or tensor.is_cuda)) or is_encoded:
            return tensor.to(CPU, copy=True)
        # Views of one storage stay views of one storage.
        if (key := storage_id(tensor)) not in self._storages:
            whole = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            self._storages[key] = whole.to(CPU, copy=True).untyped_storage()
        return torch.empty(0, dtype=tensor.dtype, device=CPU).set_(
            self._storages[key], tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def move_to_cpu(model: nn.Module) -> None:
    """Unlike `model.cpu()`, this moves plain attributes too, and changes no tensor in place."""
    copies = CpuCopies()
    replace_leaves(model, lambda path, leaf: copies(path, leaf) if is_elsewhere(leaf) else leaf)


@contextmanager
def on_cpu(model: object) -> Iterator[None]:
    """For the time being, a module holds CPU copies of its tensors."""
    if isinstance(model, nn.Module) and any(map(is_elsewhere, leaves(model).values())):
        with restoring(model):
            move_to_cpu(model)
            yield
    else:
        yield


class CpuOnly(TorchFunctionMode):
    """Gives the CPU to code that names another device, as in `torch.zeros(3, device="cuda")`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if kwargs and kwargs.get("device") is not None:
            kwargs = kwargs | {"device": _cpu_for(kwargs["device"])}
        if func is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | int):
            args = (args[0], _cpu_for(args[1]), *args[2:])
        args = [_cpu_for(value) if isinstance(value, torch.device) else value for value in args]
        return func(*args, **kwargs or {})


def _cpu_for(device: Any) -> Any:
    """PyTorch's tracing itself works on the meta device, so that one is left alone."""
    return device if str(device) == "meta" else CPU
