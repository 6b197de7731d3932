"""Reads, replaces and restores what a model holds, in submodules, containers and plain objects."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import fx, nn

Path: TypeAlias = tuple[Any, ...]
"""The attribute names, keys and positions that lead from the model to a value."""

# How many objects and containers deep to look. transformers' encoder-decoder cache needs four.
MAX_DEPTH = 6
_REGISTRIES = ("_parameters", "_buffers", "_modules")
MODULE_INTERNALS = frozenset(vars(nn.Module()))
SYMBOLIC_NUMBER = torch.SymInt | torch.SymFloat | torch.SymBool
"""While tracing, a number that was read from a tensor, as by `item()`."""


class Attribute(str):
    """A step of a path that is an attribute's name, rather than a dict's key."""


def spelled(path: Path) -> str:
    """A path as Python writes it, such as `blocks.0.cache['key']`."""
    steps = (f".{step}" if isinstance(step, Attribute) else f"[{step!r}]" for step in path)
    return "".join(steps).removeprefix(".")


def attribute_of(path: Path) -> Path:
    """The path without the keys and positions at its end."""
    return path if isinstance(path[-1], Attribute) else attribute_of(path[:-1])


def leaves(model: nn.Module) -> dict[Path, Any]:
    """Every value that is not itself a container. One that is empty has no entry."""
    found: dict[Path, Any] = {}
    _walk(model, found.setdefault)
    return found


def replace_leaves(model: nn.Module, replacement: Callable[[Path, Any], Any]) -> None:
    _walk(model, replacement)


def replace_attributes(model: nn.Module, values: dict[Path, Any]) -> None:
    """Replace whole attributes, even those that are containers."""
    _walk(model, lambda path, old: values.get(path, old), is_leaf=values.__contains__)


def comparable(leaf: Any) -> Any:
    """A leaf's present value if it is plain data, and otherwise its identity."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.shape, hash(leaf.tobytes())
    if isinstance(leaf, set):
        return frozenset(map(comparable, leaf))
    if isinstance(leaf, int | float | complex | str | torch.device | range | slice):
        return repr(leaf)
    return id(leaf)


@contextmanager
def restoring(model: nn.Module, *, tensor_values: bool = False) -> Iterator[None]:
    """Afterwards, each attribute and container holds the objects that it held before.

    With `tensor_values`, which costs a copy of the model, its tensors and generators are put back.
    """
    seen: set[int] = set()

    def save(holder: Any) -> None:
        undo.callback(_restore, holder, dict(holder) if isinstance(holder, dict) else list(holder))

    def save_leaf(_: Path, leaf: Any) -> Any:
        if id(leaf) in seen:
            return leaf
        seen.add(id(leaf))
        if isinstance(leaf, set | np.ndarray):
            undo.callback(_restore, leaf, copy(leaf))
        elif tensor_values and isinstance(leaf, torch.Generator):
            undo.callback(leaf.set_state, leaf.get_state())
        elif tensor_values and _has_plain_values(leaf):
            undo.callback(_restore_tensor, leaf, leaf.data, leaf.data.to("cpu", copy=True))
        return leaf

    with ExitStack() as undo:
        _walk(model, save_leaf, save)
        yield


def _has_plain_values(leaf: Any) -> bool:
    """Subclasses of Tensor include those that have no values, such as a traced graph's."""
    is_plain = type(leaf) in (torch.Tensor, nn.Parameter)
    return is_plain and leaf.layout is torch.strided and not leaf.is_meta


def _restore_tensor(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
    now = memory.cpu()
    if not torch.equal(now, values):
        both_nan = (now != now) & (values != values)
        if not ((now == values) | both_nan).all():
            # Autograd does not see a write through `data`, so a pending backward pass still works.
            memory.copy_(values)
    tensor.data = memory


def _restore(holder: Any, contents: Any) -> None:
    if isinstance(holder, np.ndarray):
        if comparable(holder) != comparable(contents):
            holder[...] = contents
    elif isinstance(holder, dict):
        for key in holder.keys() - contents.keys():
            del holder[key]
        for key, value in contents.items():
            if key not in holder or holder[key] is not value:
                holder[key] = value
    elif list(map(id, holder)) != list(map(id, contents)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(contents)


def _walk(
    model: nn.Module,
    replacement: Callable[[Path, Any], Any],
    on_holder: Callable[[Any], None] = lambda _: None,
    is_leaf: Callable[[Path], bool] = lambda _: False,
) -> None:
    """Mutable containers are changed in place, and visited once. Tuples are built again."""
    seen: set[int] = set()

    def visit(value: Any, path: Path, depth: int) -> Any:
        depth = MAX_DEPTH if isinstance(value, nn.Module) else depth - 1
        if depth < 0 or is_leaf(path):
            return replacement(path, value)
        if isinstance(value, tuple):
            items = [visit(item, (*path, index), depth) for index, item in enumerate(value)]
            if all(new is old for new, old in zip(items, value)):
                return value
            return getattr(value, "_make", type(value))(items)
        if not (holders := _holders(value)):
            return replacement(path, value)
        if id(value) not in seen:
            seen.add(id(value))
            for holder in holders:
                on_holder(holder)
                for key, item in _items(value, holder):
                    step = key if holder is value else Attribute(key)
                    if (new := visit(item, (*path, step), depth)) is not item:
                        holder[key] = new
        return value

    visit(model, (), MAX_DEPTH)


def _holders(value: Any) -> list[Any]:
    """The dicts and sequences in which a value keeps others."""
    if isinstance(value, dict | list | deque):
        return [value]
    if isinstance(value, nn.Module):
        registries = (vars(value).get(name) for name in _REGISTRIES)
        return [*(each for each in registries if isinstance(each, dict)), vars(value)]
    # Python's own objects, such as loggers and queues, are shared with the rest of the process.
    is_foreign = str(type(value).__module__).partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, torch.Tensor | fx.Graph | SYMBOLIC_NUMBER) or (
        is_foreign and not isinstance(value, SimpleNamespace)
    ):
        return []
    attributes = getattr(value, "__dict__", None)
    return [attributes] if isinstance(attributes, dict) else []


def _items(owner: Any, holder: Any) -> list[tuple[Any, Any]]:
    if not isinstance(holder, dict):
        return list(enumerate(holder))
    if isinstance(owner, nn.Module) and holder is vars(owner):
        return [item for item in holder.items() if item[0] not in MODULE_INTERNALS]
    return list(holder.items())
