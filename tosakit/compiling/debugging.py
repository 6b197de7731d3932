"""Dumps and checks the IR after each pass, and says where an unexpected failure happened."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from lowering import Unsupported
from tosa_ref import Graph, Op, TosaError, listing, make, verify
from tosa_ref.ir.nodes import origins_of
from tosa_ref.ir.operators import CONSTANTS
from tosa_ref.ir.text import all_graphs, describe, label
from tosakit.backends import BuildError
from tosakit.compiling.stages import Shape, Trace

DUMP_VARIABLE = "TOSAKIT_DUMP_IR"
PASSES = (
    *("capture", "claim", "simplify", "optimize", "calibrate"),
    *("quantize", "legalize", "tune", "variables", "write", "build", "measure"),
)
"""The passes whose IR is dumped, in order."""
Before = TypeVar("Before", Trace, Shape)
# These are how the passes refuse a model, its data or its options, so they keep their types.
_EXPECTED = (ValueError, TypeError, Unsupported, BuildError, OSError, MemoryError)


class CompilerError(RuntimeError):
    """A pass failed in a way that the model does not explain. The cause is chained."""


@contextmanager
def naming_failures(pass_name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        place = f"in pass {pass_name!r}"
        if origins := origins_of(error):
            place += f", at {label(origins[0].op, '', origins)}"
        if not isinstance(error, _EXPECTED):
            raise CompilerError(f"{type(error).__name__} {place}: {error}") from error
        if origins and len(error.args) == 1:
            error.args = (f"{error} ({place})",)
        else:
            error.add_note(place)
        raise


@contextmanager
def naming_variant(name: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if name is None:
            raise
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"variant {name!r}: {error.args[0]}",)
        else:
            error.add_note(f"in variant {name!r}")
        raise


def run_pass(
    name: str, function: Callable[..., Iterable[Shape]], *arguments: object
) -> tuple[Shape, ...]:
    """Run a pass that makes all shapes at once. If the environment asks, dump and check its IR."""
    with naming_failures(name):
        shapes = tuple(function(*arguments))
        if os.environ.get(DUMP_VARIABLE):
            _dump_and_check(name, shapes)
    return shapes


def for_each_shape(
    name: str, function: Callable[[Before], Shape], shapes: Iterable[Before]
) -> tuple[Shape, ...]:
    """Run a pass on the example, and then on each variant."""

    def named(shape: Before) -> Shape:
        with naming_variant(shape.variant):
            return function(shape)

    return run_pass(name, map, named, shapes)


def dump(pass_name: str, text: object) -> None:
    """Does nothing unless the environment names a folder for the dumps."""
    if folder := os.environ.get(DUMP_VARIABLE):
        Path(folder).mkdir(parents=True, exist_ok=True)
        path = Path(folder, f"{PASSES.index(pass_name) + 1:02}_{pass_name}.txt")
        path.write_text(f"{text}\n", encoding="utf-8")


def _dump_and_check(pass_name: str, shapes: Sequence[Shape]) -> None:
    texts = [
        f"# {'' if shape.variant is None else f'variant {shape.variant!r}, '}region {index}\n"
        + listing(part.graph)
        for shape in shapes
        for index, part in enumerate(shape.parts)
    ]
    dump(pass_name, "\n\n".join(texts) or shapes[0].captured.graph)
    for part in (part for shape in shapes for part in shape.parts):
        _check_types(part.graph)
        if PASSES.index(pass_name) >= PASSES.index("legalize"):
            verify(part.graph, part.target)


def _check_types(graph: Graph) -> None:
    """Build each node again, which checks its operands and attributes, and infers its type."""
    for inner in all_graphs(graph):
        for node in inner.nodes:
            if node.op != Op.INPUT and node.op not in CONSTANTS:
                inferred = make(node.op, *node.inputs, **node.attrs).type
                if inferred != node.type:
                    raise TosaError(f"{describe(node)} is {node.type}, but should be {inferred}")
