"""The work of each stage of the tester, and what it leaves."""

import copy
import io
import tempfile
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

import tosakit
from lowering.frontend.exporting import TRACING
from lowering.frontend.functionalize import without_pytree_warnings
from tosakit.runtime.program import Program


@dataclass(frozen=True)
class Stage:
    artifact: Any
    graph: fx.Graph
    fresh: Callable[[], Callable[..., Any]]
    """Gives something to call like the module, in its first state."""
    program: Program | None = None


@dataclass(frozen=True)
class EdgeProgram:
    """What `to_edge` and `partition` leave. After `partition` it has a `program`."""

    exported: ExportedProgram | None = None
    program: Program | None = None

    def exported_program(self) -> ExportedProgram:
        if self.program is not None:
            return self.program.export()
        assert self.exported is not None
        return self.exported


def _copied(module: torch.nn.Module) -> torch.nn.Module:
    with without_pytree_warnings():
        return copy.deepcopy(module)


def of_module(module: torch.nn.Module) -> Stage:
    graph = module.graph if isinstance(module, fx.GraphModule) else fx.Graph()
    return Stage(module, graph, lambda: _copied(module))


def of_export(artifact: Any, exported: ExportedProgram) -> Stage:
    return Stage(artifact, exported.graph, lambda: _copied(exported.module(check_guards=False)))


def of_program(artifact: Any, program: Program) -> Stage:
    def fresh() -> Program:
        program.reset()
        return program

    return Stage(artifact, program.module.graph, fresh, program)


@cache
def _core_table() -> dict[Any, Any]:
    table: dict[Any, Any] = torch.export.default_decompositions().materialize()
    # Attention stays whole: its decomposition tests for infinities, which integers do not have.
    del table[torch.ops.aten.scaled_dot_product_attention.default]
    return table


def to_core_aten(exported: ExportedProgram) -> ExportedProgram:
    with TRACING, without_pytree_warnings():
        core: ExportedProgram = exported.run_decompositions(dict(_core_table()))
    return core


def serialized(program: Program) -> Stage:
    """The saved program as the bytes of a zip file, and the program loaded back from it."""
    archive = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive, "w") as files:
        program.save(folder)
        for path in sorted(Path(folder).iterdir()):
            files.writestr(zipfile.ZipInfo(path.name), path.read_bytes())
        loaded = tosakit.load(folder)
    return of_program(archive.getvalue(), loaded)
