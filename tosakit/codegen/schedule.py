"""The calls that `run` makes, in order, with the buffers that each one needs."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tosa_ref import Node
from tosakit.codegen import arena
from tosakit.codegen.arena import Use
from tosakit.codegen.constants import Constants
from tosakit.codegen.layers import Functions, Layer
from tosakit.codegen.syntax import identifier
from tosakit.codegen.tensors import Buffer, Tensor

Offsets = dict[Buffer, int]


class Step(NamedTuple):
    use: Use
    text: Callable[[Offsets], str]
    nodes: Sequence[Node] = ()
    """The operators that it computes, if it is a call."""
    constant_bytes: int = 0
    """The size of the constants that no earlier step reads."""


class Schedule:
    def __init__(self, prefix: str, constants: Constants) -> None:
        self.functions, self._constants = Functions(prefix), constants
        self.steps: list[Step] = []

    def call(self, nodes: Sequence[Node], write: Callable[[Layer], list[str]]) -> None:
        """Add the layer whose body `write` gives. It is named after the first of its nodes."""
        layer, before = Layer(self.functions, self._constants), self._constants.size_bytes
        body = write(layer)
        arguments = list(layer.parameters)
        function = self.functions.define(
            f"layer_{_name(nodes[0])}",
            ", ".join(node.op for node in nodes)
            + f" to {nodes[-1].type}" * (not nodes[-1].results),
            ", ".join(x.pointer_type + name for x, name in layer.parameters.items()),
            [*body, "return 0;"] if layer.can_fail else body,
            "int" if layer.can_fail else "void",
        )

        def text(offsets: Offsets) -> str:
            call = f"{function}({', '.join(x.text(offsets) for x in arguments)})"
            statement = f"if ({call}) return 1;" if layer.can_fail else f"{call};"
            return f"/* {_name(nodes[0])} */ {statement}"

        self.steps.append(Step(layer.use, text, nodes, self._constants.size_bytes - before))

    def line(self, text: str, alive: Iterable[Tensor] = ()) -> None:
        """Add a line of C, or none, at which some tensors must still be in the arena."""
        buffers = [x.storage for x in alive if isinstance(x.storage, Buffer)]
        self.steps.append(Step(Use(buffers), lambda offsets: text))

    def test(self, template: str, condition: Tensor) -> None:
        """Add a line that has the value of a bool in place of `%s`."""
        if isinstance(buffer := condition.storage, Buffer):
            self.steps.append(
                Step(Use([buffer]), lambda at: template % f"arena[{at[buffer] + condition.offset}]")
            )
        else:
            self.line(template % int(buffer[condition.offset]))

    def plan(self) -> Offsets:
        return arena.plan([step.use for step in self.steps])

    def lines(self, offsets: Offsets) -> list[str]:
        return [text for step in self.steps if (text := step.text(offsets))]


def _name(node: Node) -> str:
    """The module and the operator in PyTorch, or failing those, the names in TOSA."""
    labels = (node.origins[0].module, node.origins[0].node) if node.origins else (node.name,)
    return identifier(" ".join(labels)) or node.op.lower()
