"""Views, copies and other changes of shape."""

from collections.abc import Sequence
from typing import Any

import torch

from lowering.registry import Unsupported, call, lowers
from lowering.value import Value

aten = torch.ops.aten


@lowers(
    aten.view.default,
    aten.reshape.default,
    aten._unsafe_view.default,
    aten.flatten.using_ints,
    aten.unflatten.int,
    aten.squeeze,
    aten.unsqueeze.default,
    aten.clone.default,
    aten.contiguous.default,
    aten.alias.default,
    aten.detach.default,
)
def reshape(x: Value, *_: Any, **__: Any) -> Value:
    return x.reshape(*call().shape)


@lowers(aten.permute.default)
def permute(x: Value, dims: Sequence[int]) -> Value:
    return x.permute(*dims)


@lowers(aten.dropout.default)
def dropout(x: Value, p: float, train: bool) -> Value:
    if train and p:
        raise Unsupported("TOSA has no random numbers")
    return x
