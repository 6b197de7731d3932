"""A layer is one C function, which is given a pointer to each thing that it reads or writes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tosa_ref import Array, DType
from tosakit.codegen.arena import Overlap, Use
from tosakit.codegen.constants import Constants
from tosakit.codegen.syntax import C_TYPES, indented
from tosakit.codegen.tensors import Buffer, Tensor

OVERREAD_BYTES = 32
"""How far a loop may read past the end of a tensor. What it finds there changes no result."""


class Functions:
    """The functions of one graph. Those that would be equal are defined once."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._names: dict[tuple[str, ...], str] = {}
        self._taken = set[str]()
        self.definitions: list[str] = []

    def define(
        self, name: str, comment: str, parameters: str, body: Sequence[str], returns: str = "void"
    ) -> str:
        key = (parameters, *body)
        if key not in self._names:
            name = f"{self._prefix}_{name}"
            while name in self._taken:
                name = f"{name}_{len(self._names)}"
            self._taken.add(name)
            self._names[key] = name
            head = f"static TK_NOINLINE {returns} {name}({parameters}) {{"
            self.definitions.append(indented([f"/* {comment} */", head, *body, "}"]))
        return self._names[key]


class Argument(NamedTuple):
    pointer_type: str
    target: Buffer | str
    """A buffer, or the name of a constant."""
    offset: int
    """In bytes for a buffer, and in elements for a constant."""

    def text(self, offsets: dict[Buffer, int]) -> str:
        if isinstance(self.target, str):
            return f"{self.target} + {self.offset}" if self.offset else self.target
        return f"({self.pointer_type})(void *)(arena + {offsets[self.target] + self.offset})"


class Layer:
    """Collects a function's parameters. Each method gives the name of a pointer."""

    def __init__(self, functions: Functions, constants: Constants) -> None:
        self.functions, self.constants = functions, constants
        self.parameters: dict[Argument, str] = {}
        self.can_fail = False
        self._result: Buffer | None = None
        self._overlaps: dict[Buffer, Overlap | None] = {}

    def reads(
        self, x: Tensor, name: str = "x", overlap: Overlap | None = None, overreads: bool = False
    ) -> str:
        type_ = f"const {C_TYPES[x.dtype]} *"
        if not isinstance(x.storage, Buffer):
            array = np.pad(x.storage, (0, OVERREAD_BYTES // x.itemsize)) if overreads else x.storage
            return self._parameter(Argument(type_, self.constants.add(array, name), x.offset), name)
        if overlap and x.offset:
            overlap = Overlap(overlap.lead)
        known = self._overlaps.get(x.storage, overlap)
        self._overlaps[x.storage] = known.both(overlap) if known and overlap else None
        return self._parameter(Argument(type_, x.storage, x.offset * x.itemsize), name)

    def keeps(self, x: Tensor) -> None:
        """Forbid the result to overlap an operand."""
        if isinstance(x.storage, Buffer):
            self._overlaps[x.storage] = None

    def table(self, array: Array, dtype: DType, name: str) -> str:
        return self.reads(Tensor.of(array, dtype), name)

    def writes(self, y: Tensor, name: str = "y") -> str:
        assert isinstance(y.storage, Buffer)
        self._result = y.storage if y.is_dense and not y.offset else None
        argument = Argument(f"{C_TYPES[y.dtype]} *", y.storage, y.offset * y.itemsize)
        return self._parameter(argument, name)

    def scratch(self, dtype: DType, count: int, name: str) -> str:
        return self.temporary(Tensor.new(dtype, (count,)), name)

    def temporary(self, x: Tensor, name: str) -> str:
        assert isinstance(x.storage, Buffer)
        return self._parameter(Argument(f"{C_TYPES[x.dtype]} *", x.storage, 0), name)

    def _parameter(self, argument: Argument, name: str) -> str:
        taken = name in self.parameters.values()
        return self.parameters.setdefault(
            argument, f"{name}{len(self.parameters)}" if taken else name
        )

    @property
    def use(self) -> Use:
        buffers = [x.target for x in self.parameters if isinstance(x.target, Buffer)]
        overlaps = {buffer: overlap for buffer, overlap in self._overlaps.items() if overlap}
        # The result comes last, so that the plan meets its operands first.
        return Use(sorted(buffers, key=lambda x: x is self._result), self._result, overlaps)
