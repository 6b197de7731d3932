"""Operator names, as ATen and ExecuTorch spell them."""

import operator
import re
from collections.abc import Callable
from typing import Any

import torch

from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    operator_names,
)
from tosakit.runtime.delegate import call_delegate

_PREFIX = re.compile(
    r"(torch\.ops\.|executorch[._]exir[._]dialects[._]edge[._]_ops[._])?(.*)", re.S
)
_SYNONYMS = {
    "higher_order.executorch_call_delegate": call_delegate,
    "executorch_call_delegate": call_delegate,
    "dim_order_ops__to_dim_order_copy_default": aten._to_copy.default,
    "dim_order_ops._to_dim_order_copy.default": aten._to_copy.default,
    "getitem": operator.getitem,
    "operator.getitem": operator.getitem,
}


def spelling(target: Any) -> str:
    if target is call_delegate:
        return "torch.ops.higher_order.executorch_call_delegate"
    if isinstance(target, HigherOrderOperator):
        return f"torch.ops.higher_order.{target.__name__}"
    return f"torch.ops.{target}" if isinstance(target, OpOverload) else target.__name__


def is_edge(name: Any) -> bool:
    """Whether a name is in the spelling of ExecuTorch's Edge dialect."""
    return "edge" in str(name).partition("_ops")[0]


def matcher(name: Any) -> Callable[[Any], bool]:
    """A test of a node's target. The name is of an overload, an operator or a namespace."""
    match = _PREFIX.fullmatch(str(name))
    assert match
    prefix, rest = match[1] or "", match[2]
    if rest in _SYNONYMS:
        return lambda target: target is _SYNONYMS[rest]
    known = {op.partition("::")[0] for op in operator_names()} | {"higher_order"}
    for namespace in known:
        if rest.rstrip("._") == namespace:
            return lambda target: spelling(target).startswith(f"torch.ops.{namespace}.")
        head, tail = rest[: len(namespace) + 1], rest[len(namespace) + 1 :]
        inside = head in (f"{namespace}.", f"{namespace}_")
        if inside and (found := _overloads(namespace, tail, "edge" in prefix)):
            return found.__contains__
    if not prefix and "." in rest and (found := _overloads("aten", rest, False)):
        return found.__contains__
    raise ValueError(
        f"{name!r} is neither an operator nor a namespace: expected a name such as "
        "'torch.ops.aten.add.Tensor' or 'executorch_exir_dialects_edge__ops_aten_add_Tensor'"
    )


def _overloads(namespace: str, text: str, edge: bool) -> list[Any]:
    """The overloads that 'name', 'name.overload' or 'name_overload' stands for."""
    cuts = [(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter in "._"]
    for name, overload in [(text, ""), *reversed(cuts)]:
        found = _lookup(namespace, name, overload)
        if found and edge and name.endswith("_copy"):
            # The edge dialect has a copy for each view.
            views = _lookup(namespace, name.removesuffix("_copy"), overload)
            found += [view for view in views if view.is_view]
        if found:
            return found
    return []


def _lookup(namespace: str, name: str, overload: str) -> list[Any]:
    packet = getattr(getattr(torch.ops, namespace), name, None) if name.isidentifier() else None
    if isinstance(packet, HigherOrderOperator):
        return [] if overload else [packet]
    if not isinstance(packet, OpOverloadPacket):
        return []
    return [getattr(packet, own) for own in packet.overloads() if overload in ("", own)]
