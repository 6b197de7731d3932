"""PyTorch's operators by name, for tables that must load on every release of PyTorch.

`aten.add.Tensor` here is `torch.ops.aten.add.Tensor`. But where a release lacks an operator or an
overload, the name gives a `Missing`, which no node has as its target, instead of an error.
"""

from dataclasses import dataclass
from typing import Any

import torch

from lowering.frontend.torch_private import OpOverloadPacket


@dataclass(frozen=True)
class Missing:
    """An operator or overload that this release of PyTorch lacks."""

    __name__: str

    def __getattr__(self, overload: str) -> "Missing":
        return Missing(f"{self.__name__}.{overload}")


class Packet:
    """An operator with all its overloads. It equals PyTorch's own, so compare it with `==`."""

    def __init__(self, packet: Any) -> None:
        self.packet = packet

    def __getattr__(self, overload: str) -> Any:
        found = getattr(self.packet, overload, Missing(f"{self.packet.__name__}.{overload}"))
        setattr(self, overload, found)
        return found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.packet(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.packet

    def __hash__(self) -> int:
        return hash(self.packet)


class Namespace:
    """One of the namespaces in `torch.ops`."""

    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._namespace, name, Missing(name))
        found = Packet(found) if isinstance(found, OpOverloadPacket) else found
        setattr(self, name, found)
        return found


def present(operators: tuple[Any, ...]) -> list[Any]:
    """PyTorch's own objects for those of the operators that this release has."""
    return [
        operator.packet if isinstance(operator, Packet) else operator
        for operator in operators
        if not isinstance(operator, Missing)
    ]


aten = Namespace(torch.ops.aten)
prims = Namespace(torch.ops.prims)
higher_order = Namespace(torch.ops.higher_order)
