"""Dumps and checks the IR after each pass, and says where an unexpected failure happened."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lowering import Unsupported
from tosa_ref import Graph, Op, TosaError, listing, make, verify
from tosa_ref.ir.nodes import origins_of
from tosa_ref.ir.operators import CONSTANTS
from tosa_ref.ir.text import all_graphs, describe, label
from tosakit.backends import BuildError
from tosakit.compiling.compilation import Compilation

DUMP_VARIABLE = "TOSAKIT_DUMP_IR"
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
def naming_variant(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"variant {name!r}: {error.args[0]}",)
        else:
            error.add_note(f"in variant {name!r}")
        raise


def dump_and_check(job: Compilation, pass_name: str, is_legal: bool) -> None:
    """Does nothing unless the environment names a folder for the dumps."""
    if not (folder := os.environ.get(DUMP_VARIABLE)):
        return
    texts = [f"# region {index}\n{listing(part.graph)}" for index, part in enumerate(job.parts)]
    texts += [
        f"# variant {name!r}, region {index}\n{listing(part.graph)}"
        for name, variant in job.variants.items()
        for index, part in enumerate(variant.parts)
    ]
    Path(folder).mkdir(parents=True, exist_ok=True)
    text = "\n\n".join(texts) or str(job.captured.graph)
    Path(folder, f"{job.passes_run:02}_{pass_name}.txt").write_text(f"{text}\n", encoding="utf-8")
    for part in (part for member in job.family for part in member.parts):
        _check_types(part.graph)
        if is_legal:
            verify(part.graph, job.target)


def _check_types(graph: Graph) -> None:
    """Build each node again, which checks its operands and attributes, and infers its type."""
    for inner in all_graphs(graph):
        for node in inner.nodes:
            if node.op != Op.INPUT and node.op not in CONSTANTS:
                inferred = make(node.op, *node.inputs, **node.attrs).type
                if inferred != node.type:
                    raise TosaError(f"{describe(node)} is {node.type}, but should be {inferred}")
