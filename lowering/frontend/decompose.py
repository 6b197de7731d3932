"""Decomposing one operator that has no lowering into simpler ones, with PyTorch's own table."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from lowering.frontend.torch_private import (
    FakeTensorMode,
    OpOverload,
    all_decompositions,
    is_composite,
    mutates,
    pytree,
)
from lowering.registry import Unsupported


class TensorSlot(NamedTuple):
    """Stands for a tensor argument, of which only the shape and dtype matter."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def decomposed(operator: Any, leaves: list[Any], spec: pytree.TreeSpec) -> fx.GraphModule:
    """One level of decomposition, as a functional graph with an input for each `TensorSlot`."""
    # The types keep 1, 1.0 and True apart in the cache.
    result = _trace(operator, tuple(leaves), tuple(map(type, leaves)), spec)
    if isinstance(result, str):
        raise Unsupported(result)
    return result


@lru_cache(maxsize=1024)
def _trace(
    operator: Any, leaves: tuple[Any, ...], _: tuple[type, ...], spec: pytree.TreeSpec
) -> fx.GraphModule | str:
    """The decomposition, or the reason that there is none, so that failures are cached too."""
    missing = f"{operator} has no lowering"
    if not isinstance(operator, OpOverload):
        return missing
    composite = is_composite(operator)
    if not composite and operator not in all_decompositions():
        return missing

    def call(*tensors: torch.Tensor) -> Any:
        given = iter(tensors)
        args, kwargs = spec.unflatten(
            [next(given) if isinstance(v, TensorSlot) else v for v in leaves]
        )
        result = (operator.decompose if composite else all_decompositions()[operator])(
            *args, **kwargs
        )
        # A named tuple's constructor would be traced.
        return tuple(result) if isinstance(result, tuple) else result

    try:
        with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), torch.no_grad():
            tensors = [
                torch.empty(v.shape, dtype=v.dtype) for v in leaves if isinstance(v, TensorSlot)
            ]
            module: fx.GraphModule = make_fx(call)(*tensors)
            if any(mutates(node.target) for node in module.graph.nodes):
                module = make_fx(torch.func.functionalize(module))(*tensors)
    except Exception:  # PyTorch's decompositions refuse arguments with errors of every kind.
        return missing
    module.graph.eliminate_dead_code()
    if any(node.target is operator or mutates(node.target) for node in module.graph.nodes):
        return missing
    return module
