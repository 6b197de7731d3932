"""Finds the nodes that a user means by a module, a module class, a path or an operator."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from lowering.frontend.origins import module_stack
from lowering.frontend.torch_private import packet_of

Selector: TypeAlias = Any


def selected(
    graph: fx.Graph,
    selector: Selector,
    model: torch.nn.Module | None,
    others: Sequence[fx.Graph] = (),
) -> list[fx.Node]:
    """Raises `ValueError` if nothing matches, so that a misspelt name is not silently ignored.

    `others` are the model's traces at other shapes, which may run other modules.
    """
    modules = list(model.named_modules(remove_duplicate=False)) if model is not None else []
    if isinstance(selector, torch.nn.Module):
        paths = {path for path, module in modules if module is selector}
    elif isinstance(selector, type):
        paths = {path for path, module in modules if isinstance(module, selector)}
    else:
        paths = {selector} if isinstance(selector, str) else set()
    kind = f"{selector.__module__}.{selector.__qualname__}" if isinstance(selector, type) else None
    name = str(selector).removeprefix("torch.ops.")

    def matches(node: fx.Node) -> bool:
        packet = packet_of(node)
        return name in (str(node.target), str(packet)) or any(
            own_kind == kind
            or any(path in (own, "") or own.startswith(f"{path}.") for path in paths)
            for own, own_kind in module_stack(node)
        )

    nodes = [node for node in graph.nodes if node.op == "call_function" and matches(node)]
    elsewhere = any(matches(node) for other in others for node in other.nodes)
    if not nodes and not elsewhere and isinstance(selector, str):
        nodes = _named(graph, selector)
        elsewhere = any(_named(other, selector) for other in others)
    if not nodes and not elsewhere:
        shown = type(selector).__name__ if isinstance(selector, torch.nn.Module) else repr(selector)
        raise ValueError(
            f"{shown} matches no module or operator of the model: give a submodule, its class, "
            "its path (such as 'layer1.0'), an operator (such as 'aten.sigmoid') "
            "or a name from the error report"
        )
    return nodes


def _named(graph: fx.Graph, name: str) -> list[fx.Node]:
    """The operator that the error report calls so, or the readers of the input of that name."""
    for node in graph.nodes:
        if node.name == name.removesuffix("()"):
            found = node.users if node.op == "placeholder" else [node]
            return [each for each in found if each.op == "call_function"]
    return []
