"""Freezes the observers of a model from PyTorch's own QAT, so that its scales are constants."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from lowering.frontend.slots import stored_values
from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import with_graph

_FUSED = aten.fused_moving_avg_obs_fake_quant.default
# torch.ao and torchao each have their own copy of these classes, so they are known by name.
_BRANCHING_CLASSES = ("FakeQuantize", "_LearnableFakeQuantize", "LearnableFakeQuantize")
_COPIES = (aten.lift_fresh_copy.default, aten.detach_.default, aten.detach.default)


@contextmanager
def frozen_fake_quantizers(model: nn.Module) -> Iterator[None]:
    """PyTorch's modules branch on flags in tensors, which export cannot trace."""
    with ExitStack() as undo:
        for name, module in model.named_modules():
            owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
            if owner.__name__ in _BRANCHING_CLASSES and owner.__module__.startswith("torch"):
                vars(module)["forward"] = _frozen_forward(name, module)
                undo.callback(vars(module).pop, "forward")
        yield


def _frozen_forward(name: str, module: Any) -> Any:
    if not module.fake_quant_enabled[0]:
        return lambda x: x
    observer = module.activation_post_process
    if module.scale is None or (_is_empty(observer) and bool((module.scale == 1).all())):
        raise _unobserved(name)
    learns = isinstance(module.scale, nn.Parameter)
    low, high = (getattr(module if learns else observer, end) for end in ("quant_min", "quant_max"))
    scales = module.scale.detach().float().clamp(min=torch.finfo().eps if learns else 0)
    zero_points = module.zero_point.detach().round().clamp(low, high).int()
    if learns and observer.qscheme in (torch.per_tensor_symmetric, torch.per_channel_symmetric):
        zero_points = torch.zeros_like(zero_points)
    if scales.numel() == 1:
        grid = scales.item(), zero_points.item(), low, high
        return lambda x: aten.fake_quantize_per_tensor_affine(x, *grid)
    grids = scales, zero_points, observer.ch_axis, low, high
    return lambda x: aten.fake_quantize_per_channel_affine(x, *grids)


def _is_empty(observer: nn.Module) -> bool:
    return not _is_range(getattr(observer, "min_val", torch.zeros(1)))


def _is_range(least: torch.Tensor) -> bool:
    return bool(least.numel() and least.isfinite().all())


def _unobserved(name: str) -> ValueError:
    return ValueError(
        f"the fake quantizer {name!r} has no scale yet: "
        "run the model on some data with its observers on, and then compile it"
    )


def with_frozen_observers(program: ExportedProgram) -> ExportedProgram:
    """The program with plain rounding in place of each operator that also observes its input."""
    if not program.graph.find_nodes(op="call_function", target=_FUSED):
        return program
    module = fx.GraphModule(program.graph_module, copy.deepcopy(program.graph))
    # Copying renames an argument called `input`, which the signature goes on naming.
    for node, original in zip(module.graph.nodes, program.graph.find_nodes(op="placeholder")):
        node.name = original.name
    stored = stored_values(program)
    slots = zip(module.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs)
    names = {node: str(slot.target) for node, slot in slots if slot.target in stored}
    changed: dict[str, torch.Tensor] = {}
    for node in module.graph.find_nodes(op="call_function", target=_FUSED):
        held = [names.get(_behind_copies(operand)) for operand in node.args[2:7]]
        if None not in held:
            _freeze(node, {name: stored[name].detach().clone() for name in held if name}, changed)
    return with_graph(program, module, changed)


def _behind_copies(node: fx.Node) -> fx.Node:
    return _behind_copies(node.all_input_nodes[0]) if node.target in _COPIES else node


def _freeze(node: Any, held: dict[str, torch.Tensor], changed: dict[str, torch.Tensor]) -> None:
    """`held` has copies of the flag, the observed range, the scale and the zero point."""
    enabled, least, _, scale, zero_point = held.values()
    x, (_, low, high, axis, *flags) = node.args[0], node.args[7:]
    if not enabled.item():
        node.target, node.args = aten.clone.default, (x,)
        return
    if not _is_range(least):
        raise _unobserved(list(held)[3].removesuffix(".scale"))
    # The operator works out its scale from the observed range in each call, so it is asked to.
    _FUSED(
        torch.zeros(x.meta["val"].shape), torch.zeros_like(enabled), *held.values(), *node.args[7:]
    )
    if flags and flags[0]:
        changed |= dict(list(held.items())[3:])
        node.target = aten.fake_quantize_per_channel_affine.default
        node.args = (x, *node.args[5:7], axis, low, high)
    else:
        node.target = aten.fake_quantize_per_tensor_affine.default
        node.args = (x, scale.item(), zero_point.item(), low, high)
