"""The work of each stage of the tester, and what it leaves."""

import copy
import io
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

import tosakit
from lowering.frontend.functionalize import functionalized, without_pytree_warnings
from lowering.frontend.locks import one_trace
from tosakit.program import Program
from tosakit.testing.executorch_forms import as_executorch_has_them
from tosakit.testing.quantized_graph import fingerprint


def targets_in(graph: fx.Graph) -> list[Any]:
    return [node.target for node in graph.nodes if node.op == "call_function"]


class Stage:
    """What a stage leaves. Tracing is slow, so an artifact is made when it is first asked for."""

    program: Program | None = None
    is_for_device = False
    """Whether the program is finished, so that its device's code can run."""

    @property
    def artifact(self) -> Any:
        raise NotImplementedError

    @property
    def graph(self) -> fx.Graph:
        raise NotImplementedError

    def fresh(self) -> Callable[..., Any]:
        """Something to call like the module, in its first state."""
        raise NotImplementedError

    def views(self, edge: bool) -> Iterator[list[Any]]:
        """The operators, in each form in which a name may find one. `edge` is its spelling."""
        yield targets_in(self.graph)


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


def copied(module: torch.nn.Module) -> torch.nn.Module:
    # A tensor that a hook computes, such as weight_norm's weight, cannot be deep-copied.
    computed = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in vars(part).values()
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    with without_pytree_warnings():
        return copy.deepcopy(module, computed)


@dataclass
class ModuleStage(Stage):
    module: torch.nn.Module

    @property
    def artifact(self) -> torch.nn.Module:
        return self.module

    @property
    def graph(self) -> fx.Graph:
        return self.module.graph if isinstance(self.module, fx.GraphModule) else fx.Graph()

    def fresh(self) -> torch.nn.Module:
        return copied(self.module)


@dataclass
class _TracedStage(Stage):
    traced: ExportedProgram

    @property
    def exported(self) -> ExportedProgram:
        """What later stages take."""
        return self.traced

    @property
    def graph(self) -> fx.Graph:
        graph: fx.Graph = self.traced.graph
        return graph

    def fresh(self) -> torch.nn.Module:
        return copied(self.exported.module(check_guards=False))


@dataclass
class ExportStage(_TracedStage):
    """Its `traced` is as `compile` would take it, which is before it is functionalized."""

    before_quantizing: fx.Graph | None = None
    """The module's own graph, if this is of the quantized one."""
    handed_out: bool = False
    first_fingerprint: list[Any] | None = None
    """That of a quantized graph when it was handed out, to tell if the user has edited it since."""

    @cached_property
    def _functional(self) -> ExportedProgram:
        return functionalized(self.traced)

    @property
    def artifact(self) -> ExportedProgram:
        if self.before_quantizing and not self.handed_out:
            self.first_fingerprint = self._fingerprint()
        self.handed_out = True
        return self._functional

    @property
    def was_edited(self) -> bool:
        return self.first_fingerprint is not None and self.first_fingerprint != self._fingerprint()

    def _fingerprint(self) -> list[Any]:
        return fingerprint(self._functional.module(check_guards=False))

    @property
    def exported(self) -> ExportedProgram:
        """A user who has had the artifact may have edited it."""
        return self._functional if self.handed_out else self.traced

    @property
    def graph(self) -> fx.Graph:
        graph: fx.Graph = self._functional.graph
        return graph

    def views(self, edge: bool) -> Iterator[list[Any]]:
        # ExecuTorch 0.5 names the functionalized operators, and later releases the traced ones.
        yield targets_in(self.exported.graph)
        yield targets_in(self.graph)
        if self.before_quantizing and not self.handed_out:
            yield targets_in(self.before_quantizing)
            yield as_executorch_has_them(targets_in(self.graph))


class EdgeStage(_TracedStage):
    @property
    def artifact(self) -> EdgeProgram:
        return EdgeProgram(self.traced)


class ProgramStage(Stage):
    program: Program

    def __init__(self, artifact: Any, program: Program) -> None:
        self._artifact, self.program = artifact, program
        self.is_for_device = not isinstance(artifact, EdgeProgram)

    @property
    def artifact(self) -> Any:
        return self._artifact

    @property
    def graph(self) -> fx.Graph:
        return self.program.module.graph

    @cached_property
    def _core_graph(self) -> fx.Graph:
        graph: fx.Graph = to_core_aten(self.program.export()).graph
        return graph

    def fresh(self) -> Program:
        self.program.reset()
        return self.program

    def views(self, edge: bool) -> Iterator[list[Any]]:
        yield targets_in(self.graph)
        if edge and self.program.fallbacks:
            # The host keeps an operator whole, as `linear`, where the Edge dialect has `addmm`.
            yield targets_in(self._core_graph)
            yield as_executorch_has_them(targets_in(self._core_graph))


@cache
def _core_table() -> dict[Any, Any]:
    table: dict[Any, Any] = torch.export.default_decompositions().materialize()
    # Attention stays whole: its decomposition tests for infinities, which integers do not have.
    del table[torch.ops.aten.scaled_dot_product_attention.default]
    return table


def to_core_aten(exported: ExportedProgram) -> ExportedProgram:
    with one_trace(), without_pytree_warnings():
        core: ExportedProgram = exported.run_decompositions(dict(_core_table()))
    return core


def serialized(program: Program) -> Stage:
    """The saved program as the bytes of a zip file, and the program loaded back from it."""
    archive = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(archive, "w") as files:
        program.save(folder, errors=False)
        for path in sorted(Path(folder).iterdir()):
            files.writestr(zipfile.ZipInfo(path.name), path.read_bytes())
        loaded = tosakit.load(folder)
    return ProgramStage(archive.getvalue(), loaded)
