"""The conditions without which the specification leaves a result undefined."""

from tosa_ref.errors import UnpredictableError
from tosa_ref.ir.dtypes import Array
from tosa_ref.ir.nodes import Node


class NodeError(UnpredictableError):
    """An undefined result from one of several operators that run together."""

    def __init__(self, message: str, node: Node | None) -> None:
        super().__init__(message)
        self.node = node


def require_range(values: Array, low: int, high: int, what: str) -> None:
    least, greatest = extremes(values)
    if least < low or greatest > high:
        culprit = least if least < low else greatest
        raise UnpredictableError(f"{what} {culprit} is outside the range {low} to {high}")


def extremes(values: Array) -> tuple[int, int]:
    if values.size <= 1:
        return (int(values.item()),) * 2 if values.size else (0, 0)
    return int(values.min()), int(values.max())
