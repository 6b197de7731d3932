"""The IR: immutable nodes with TOSA 1.0 semantics, and graphs of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tosa_ref.ir.dtypes import Array, DType, Shape
from tosa_ref.ir.operators import Op


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Origin(NamedTuple):
    """A PyTorch node that an operator came from."""

    node: str
    op: str = ""
    module: str = ""
    file: str = ""
    line: int = 0


@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor that keeps its value between runs."""

    name: str
    type: TensorType
    initial: Array | None


_origins: ContextVar[tuple[Origin, ...]] = ContextVar("origins", default=())


def _blame(error: Exception, origins: tuple[Origin, ...]) -> None:
    if origins:
        vars(error).setdefault("origins", origins)


def origins_of(error: Exception) -> tuple[Origin, ...]:
    """The origins of the node that was being built or transformed when an error was raised."""
    origins: tuple[Origin, ...] = vars(error).get("origins", ())
    return origins


@contextmanager
def originating(origins: tuple[Origin, ...]) -> Iterator[None]:
    """Give these origins to every node that is built inside."""
    token = _origins.set(origins)
    try:
        yield
    except Exception as error:
        _blame(error, origins)
        raise
    finally:
        _origins.reset(token)


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """An operator and its result. What it computes is `Final`, so that graphs can share it.

    `name` and `origins` are only labels, and a pass may still add to them.

    Operands that TOSA wants constant (zero points, shifts, shapes, tables) are in `attrs`.
    Under EXT-DYNAMIC such an attribute may be a node, which `dynamic` then names.

    An operator with a list of results has them in `results`, and no type of its own; RESULT nodes
    pick them out. INPUT and RESULT are the only operators that TOSA does not have.
    """

    op: Final[str]
    inputs: Final[tuple[Node, ...]]
    attrs: Final[Mapping[str, Any]]
    dtype: Final[DType]
    shape: Final[Shape]
    results: Final[tuple[TensorType, ...] | None] = None
    dynamic: Final[tuple[str, ...]] = ()
    name: str = ""
    origins: tuple[Origin, ...] = field(default_factory=_origins.get)

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operands(self) -> tuple[Node, ...]:
        """The nodes that this one reads: its inputs, and any attributes that are nodes."""
        if not self.dynamic:
            return self.inputs
        return (*self.inputs, *(self.attrs[name] for name in self.dynamic))

    @property
    def array(self) -> Array:
        """The value of a CONST."""
        value: Array = self.attrs["value"]
        return value

    def __repr__(self) -> str:
        return f"<{self.op} {self.name + ' ' if self.name else ''}{self.type}>"


def placeholder(name: str, dtype: DType, shape: Sequence[int]) -> Node:
    """A graph input."""
    return Node(Op.INPUT, (), {}, dtype, tuple(shape), name=name)


def const(value: ArrayLike, dtype: DType) -> Node:
    """A constant. An array that already has the right type is not copied."""
    array = np.asarray(value, dtype=dtype.numpy)
    return Node(Op.CONST, (), {"value": array}, dtype, array.shape)


def results(node: Node) -> tuple[Node, ...]:
    """The results of an operator that has a list of them."""
    return tuple(
        Node(Op.RESULT, (node,), {"index": index}, *type_)
        for index, type_ in enumerate(node.results or ())
    )


def ordered(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and their ancestors in topological order. The search stops at `known` nodes."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, operands_done = stack.pop()
        if operands_done:
            done[node] = None
        elif node not in done and node not in known:
            stack.append((node, True))
            stack.extend((operand, False) for operand in reversed(node.operands))
    return list(done)


@dataclass(frozen=True, eq=False)
class Graph:
    """A block of operators.

    `effects` run even though no output needs them: variable writes, or, in a graph that was read
    from a file, every operator in the file's order. `unsigned` names the inputs and outputs that a
    TOSA 0.80 file declares as UINT8 or UINT16.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    output_names: tuple[str, ...] = ()
    effects: tuple[Node, ...] = ()
    unsigned: frozenset[str] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        """Pickling and copying recurse into operands, except those that they have already met."""
        return {"nodes": self.nodes, **{f.name: getattr(self, f.name) for f in fields(self)}}

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, in the order of execution."""
        return ordered((*self.inputs, *self.effects, *self.outputs))

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """The nodes that read each node. One that reads it twice is listed twice."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in node.operands:
                users[operand].append(node)
        return users

    @property
    def read_inputs(self) -> tuple[Node, ...]:
        """The inputs that an operator reads, or that are outputs too."""
        return tuple(node for node in self.inputs if self.users[node] or node in self.outputs)

    def mapped(self, transform: Callable[[Node, tuple[Node, ...]], Node]) -> Graph:
        """A graph in which each node is `transform(node, its transformed inputs)`."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            try:
                new[node] = transform(node, tuple(new[operand] for operand in node.inputs))
            except Exception as error:
                _blame(error, node.origins)
                raise
        return Graph(
            tuple(new[node] for node in self.inputs),
            tuple(new[node] for node in self.outputs),
            self.output_names,
            tuple(new[node] for node in self.effects),
            self.unsigned,
        )
