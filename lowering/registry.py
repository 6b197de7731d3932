"""The registry of lowerings: one function for each PyTorch operator."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from tosa_ref import DType, Target

if TYPE_CHECKING:
    from torch import fx

    from lowering.bounds import Bounds

Function = TypeVar("Function", bound=Callable[..., Any])


class Unsupported(Exception):
    """An operator cannot be lowered correctly. The message is the reason that users see."""


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    promote: bool


@dataclass(frozen=True)
class Call:
    """What a lowering may ask about the PyTorch node that it is lowering."""

    node: "fx.Node"
    target: Target
    dtype: DType | None
    """The type of the first result."""
    shape: tuple[int, ...]
    """The shape of the first result."""
    wanted: frozenset[int]
    """The positions of the results that the model reads. The others may be returned as None."""
    bounds: "Bounds"
    """The range of each node, whatever the inputs hold."""
    arguments: tuple[Any, ...] = ()
    """The positional arguments, before `promote` converts them to their common type."""


LOWERINGS: dict[Any, Lowering] = {}
COMPLEX_LOWERINGS: dict[Any, Lowering] = {}
current_call: ContextVar[Call] = ContextVar("current_call")


def call() -> Call:
    """The node being lowered."""
    return current_call.get()


def lowers(*operators: Any, promote: bool = False) -> Callable[[Function], Function]:
    """Register a function as the lowering of some overloads, or of all those of an operator.

    It takes the operator's arguments, with a `Value` for each tensor, and returns values or raises
    `Unsupported`. Results are cast to PyTorch's result types. With `promote`, tensor operands
    arrive in their common type, as PyTorch's elementwise operators see them.
    """
    return _registering(LOWERINGS, operators, promote)


def lowers_complex(*operators: Any) -> Callable[[Function], Function]:
    """As `lowers`, for the calls that take or give complex tensors. Each is a `Complex`."""
    return _registering(COMPLEX_LOWERINGS, operators, promote=False)


def _registering(
    table: dict[Any, Lowering], operators: tuple[Any, ...], promote: bool
) -> Callable[[Function], Function]:
    # Imported here, because back ends use this module without PyTorch.
    from lowering.frontend.torch_operators import present

    def register(function: Function) -> Function:
        for operator in present(operators):
            table[operator] = Lowering(function, promote)
        return function

    return register


def find(operator: Any, is_complex: bool = False) -> Lowering | None:
    table = COMPLEX_LOWERINGS if is_complex else LOWERINGS
    return table.get(operator) or table.get(getattr(operator, "overloadpacket", None))
