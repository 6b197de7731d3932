"""ArmTester."""

import copy
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import fx
from torch.export import ExportedProgram

import tosa_ref
from lowering.frontend.exporting import export
from lowering.frontend.functionalize import functional, functionalized
from lowering.frontend.torch_private import pytree
from quantizer import CalibrationError
from tosa_ref import Node
from tosa_ref.ir.operators import BOOKKEEPING
from tosakit import pipeline
from tosakit.backends import Backend, Target
from tosakit.compiling.compilation import Compilation
from tosakit.runtime.program import Program
from tosakit.testing import compare, names, stages
from tosakit.testing.quantized_graph import quantized_graph, scales_in
from tosakit.testing.specs import CompileSpec
from tosakit.testing.stages import EdgeProgram, Stage

# Each stage, and those that it may directly follow.
_FOLLOWS = {
    "initial_model": (),
    "quantize": ("initial_model",),
    "export": ("initial_model", "quantize"),
    "to_edge": ("export",),
    "partition": ("to_edge",),
    "to_edge_transform_and_lower": ("export",),
    "to_executorch": ("partition", "to_edge_transform_and_lower"),
    "serialize": ("to_executorch",),
}
File = str | os.PathLike[str] | None


class StageError(RuntimeError):
    """A stage was run out of order, or asked for before it had run."""


class ArmTester:
    """Takes a copy of a module through the pipeline. Each method returns the tester."""

    def __init__(
        self,
        model: torch.nn.Module,
        example_inputs: Sequence[Any],
        compile_spec: CompileSpec | Target | Backend | str = "TOSA-1.0+FP",
        *,
        training: bool = False,
    ) -> None:
        if not isinstance(compile_spec, CompileSpec):
            compile_spec = CompileSpec(Target.parse(compile_spec))
        self.compile_spec, self.example_inputs = compile_spec, _as_tuple(example_inputs)
        self._calibration: list[Any] | None = None
        self._job: Compilation | None = None
        """The compilation that the stages take further, once one of them has begun it."""
        self._planned_scales: list[Any] = []
        self._stages = {"initial_model": stages.of_module(copy.deepcopy(model).train(training))}

    @property
    def _current(self) -> str:
        return next(reversed(self._stages))

    def _previous(self, stage: str) -> Stage:
        """The stage before this one, which must be the last that ran."""
        if self._current in _FOLLOWS[stage]:
            return self._stages[self._current]
        if stage in self._stages or not self._stages.keys().isdisjoint(_FOLLOWS[stage]):
            raise StageError(f"{stage}() cannot run after {self._current}()")
        missing = " or ".join(f"{name}()" for name in _FOLLOWS[stage])
        raise StageError(f"{stage}() needs {missing} to run first")

    def _stage(self, name: str | None) -> Stage:
        """A stage by its method's name or ExecuTorch's ("to_edge" or "ToEdge"), or the last."""
        spelled = {stage.replace("_", ""): stage for stage in _FOLLOWS}
        stage = spelled.get((name or self._current).replace("_", "").lower())
        if stage is None:
            raise ValueError(f"there is no stage {name!r}: the stages are {', '.join(_FOLLOWS)}")
        if stage not in self._stages:
            raise StageError(f"{stage}() has not run")
        return self._stages[stage]

    def _program(self, stage: str | None = None) -> Program:
        if (program := self._stage(stage).program) is None:
            raise StageError(
                "there is no TOSA yet: run partition() or to_edge_transform_and_lower()"
            )
        return program

    def quantize(self, calibration: Iterable[Any] | None = None) -> Self:
        """Quantize as `compile` does, on the calibration data or else the example inputs."""
        exported, _ = functional(export(self._previous("quantize").artifact, self.example_inputs))
        self._calibration = [self.example_inputs] if calibration is None else list(calibration)
        target = self.compile_spec.target
        # A float target gets the quantized graph itself, and computes its rounding in float.
        integer = "TOSA-1.0+INT" if target.version == "1.0" else "TOSA-0.80+BI"
        job = Compilation(
            exported, Target.parse(target if target.has_integer else integer), self._calibration
        )
        module = quantized_graph(pipeline.run(job, through="quantize"))
        self._job, self._planned_scales = job if target.has_integer else None, scales_in(module)
        self._stages["quantize"] = stages.of_module(module)
        return self

    def export(self) -> Self:
        module = self._previous("export").artifact
        if self._job and scales_in(module) != self._planned_scales:
            self._job = None  # The user has edited the graph, so it is compiled as it now stands.
        exported = functionalized(export(module, self.example_inputs))
        self._stages["export"] = stages.of_export(exported, exported)
        return self

    def to_edge(self, config: object = None) -> Self:
        """Decompose to Core ATen. ExecuTorch's `config` has nothing to configure here."""
        exported = stages.to_core_aten(self._previous("to_edge").artifact)
        self._stages["to_edge"] = stages.of_export(EdgeProgram(exported), exported)
        return self

    def partition(self) -> Self:
        return self._lower("partition", self._previous("partition").artifact.exported_program())

    def to_edge_transform_and_lower(self, edge_compile_config: object = None) -> Self:
        stage = "to_edge_transform_and_lower"
        return self._lower(stage, self._previous(stage).artifact)

    def _lower(self, stage: str, exported: ExportedProgram) -> Self:
        spec = self.compile_spec
        try:
            self._job = self._job or Compilation(exported, spec.target, self._calibration)
            program = pipeline.unbuilt_program(self._job)
        except CalibrationError as error:
            if self._calibration is not None:
                raise
            raise StageError(
                f"{stage}() for {spec.target} needs quantize() to run first"
            ) from error
        if spec.custom_path is not None:
            Path(spec.custom_path).mkdir(parents=True, exist_ok=True)
            for index, delegate in enumerate(program.delegates):
                Path(spec.custom_path, f"delegate_{index}.tosa").write_bytes(delegate.tosa)
        self._stages[stage] = stages.of_program(EdgeProgram(program=program), program)
        return self

    def to_executorch(self) -> Self:
        """Make the `Program`. A device's own compiler, such as Vela, takes each delegate."""
        self._previous("to_executorch")
        assert self._job is not None
        program = pipeline.run(self._job).program
        self._stages["to_executorch"] = stages.of_program(program, program)
        return self

    def serialize(self, timeout: float | None = None) -> Self:
        """Save the program and load it back. The artifact is its folder, as the bytes of a zip."""
        self._stages["serialize"] = stages.serialized(self._previous("serialize").artifact)
        return self

    def get_artifact(self, stage: str | None = None) -> Any:
        return self._stage(stage).artifact

    def get_graph(self, stage: str | None = None) -> fx.Graph:
        if self._stage(stage) is self._stages["initial_model"]:
            raise StageError("there is no graph yet: run export() first")
        return self._stage(stage).graph

    def _targets(self) -> list[Any]:
        return [node.target for node in self.get_graph().nodes if node.op == "call_function"]

    def _expect(self, name: Any, wanted: str, least: int, most: float) -> None:
        targets = self._targets()
        found = sum(map(names.matcher(name), targets))
        if not least <= found <= most:
            raise AssertionError(
                f"expected {wanted} {name} after {self._current}(), found {found}. "
                f"The graph holds:\n{_table(Counter(map(names.spelling, targets)))}"
            )

    def check(self, operators: Iterable[Any]) -> Self:
        for name in [operators] if isinstance(operators, str) else operators:
            self._expect(name, "at least one", 1, float("inf"))
        return self

    def check_not(self, operators: Iterable[Any]) -> Self:
        for name in [operators] if isinstance(operators, str) else operators:
            self._expect(name, "no", 0, 0)
        return self

    def check_count(self, counts: Mapping[Any, int]) -> Self:
        for name, count in counts.items():
            self._expect(name, str(count), count, count)
        return self

    check_node_count = check_count

    def _tosa(self) -> list[Node]:
        graphs = [delegate.graph() for delegate in self._program().delegates]
        return [node for graph in graphs for node in graph.nodes if node.op not in BOOKKEEPING]

    def check_tosa_sequence(self, operators: Sequence[str]) -> Self:
        """The files hold just these operators, in this order, constants aside."""
        if (found := [node.op for node in self._tosa()]) != list(operators):
            raise AssertionError(f"expected the TOSA operators {list(operators)}, found {found}")
        return self

    def check_tosa_origins(self, operator: str, origins: Iterable[str], index: int = 0) -> Self:
        """An operator came from just these PyTorch nodes: each a node, module or operator name."""
        nodes = [node for node in self._tosa() if node.op == operator]
        if not -len(nodes) <= index < len(nodes):
            raise AssertionError(
                f"there is no {operator} at index {index}: the files hold {len(nodes)}"
            )
        wanted = {name.removeprefix("torch.ops.") for name in origins}
        found = [{o.node, o.module, o.op, o.op.rpartition(".")[0]} for o in nodes[index].origins]
        if not wanted <= set[str]().union(*found) or any(wanted.isdisjoint(own) for own in found):
            shown = [f"{o.node} ({o.op} in {o.module!r})" for o in nodes[index].origins]
            raise AssertionError(
                f"expected {operator} to come from {sorted(wanted)}, found {shown}"
            )
        return self

    def run_method_and_compare_outputs(
        self,
        inputs: Sequence[Any] | None = None,
        stage: str | None = None,
        num_runs: int = 1,
        atol: float = 1e-3,
        rtol: float = 1e-3,
        qtol: float = 1,
        *,
        min_sqnr: float = 20,
        reference_model: bool = False,
        target_board: object = None,
    ) -> Self:
        """Run the TOSA bytes, or the artifact of an earlier `stage`, and compare.

        Float is compared with the eager module. Quantized is compared with the quantized graph,
        within `qtol` output steps, and with the eager module, by `min_sqnr` in decibels.
        `reference_model` also checks each file with Arm's tools. State carries over between runs.
        """
        if num_runs < 1:
            raise ValueError(f"num_runs must be at least 1, not {num_runs}")
        given = self.example_inputs if inputs is None else _as_tuple(inputs)
        if stage is None or reference_model:
            self._program(stage)
        tested = self._stage(stage).fresh()
        eager = self._stages["initial_model"].fresh()
        pinned = self._stages["quantize"].fresh() if "quantize" in self._stages else None

        @torch.no_grad()
        def run(model: Any) -> Any:
            outputs = model(*pytree.tree_map_only(torch.Tensor, torch.clone, given))
            return pytree.tree_map_only(torch.Tensor, torch.clone, outputs)

        for _ in range(num_runs):
            if reference_model:
                compare.require_arm_agrees(self._program(stage), given, atol, rtol)
            actual = run(tested)
            pairs = list(compare.paired(actual, run(eager), "the eager module"))
            if pinned is None:
                for pair in pairs:
                    compare.require_close(*pair, atol, rtol)
                continue
            steps = _output_steps(self._stages["quantize"].graph)
            for pair, step in zip(
                compare.paired(actual, run(pinned), "the quantized graph"), steps
            ):
                compare.require_close(*pair, atol, rtol, qtol * step)
            for pair, step in zip(pairs, steps):
                compare.require_sqnr(*pair, min_sqnr, step)
        return self

    def dump_artifact(self, path: File = None, stage: str | None = None) -> Self:
        """Print a stage's graph and TOSA, or append them to a file."""
        done = self._stage(stage)
        parts = [str(self.get_graph(stage))]
        if done.program:
            files = (delegate.graph() for delegate in done.program.delegates)
            parts += [str(done.program), *map(tosa_ref.listing, files)]
        return self._dump("\n\n".join(parts), path)

    def dump_operator_distribution(
        self, path_to_dump: File = None, print_table: bool = True
    ) -> Self:
        """The graph's operators, and after partitioning those in the files too."""
        counts = Counter(map(names.spelling, self._targets()))
        if self._stage(None).program:
            counts += Counter(node.op for node in self._tosa())
        return self._dump_counts("operators", counts, path_to_dump, print_table)

    def dump_dtype_distribution(self, path_to_dump: File = None, print_table: bool = True) -> Self:
        """The types of the graph's tensors, and after partitioning of TOSA's results too."""
        program = self._stage(None).program
        graph = program.export().graph if program else self.get_graph()
        traced = pytree.tree_leaves([node.meta.get("val") for node in graph.nodes])
        counts = Counter(str(value.dtype) for value in traced if isinstance(value, torch.Tensor))
        if self._stage(None).program:
            counts += Counter(node.dtype.name for node in self._tosa() if node.results is None)
        return self._dump_counts("dtypes", counts, path_to_dump, print_table)

    def _dump_counts(self, what: str, counts: Counter[str], path: File, as_table: bool) -> Self:
        body = _table(counts) if as_table else str(dict(counts.most_common()))
        return self._dump(f"{what} after {self._current}():\n{body}", path)

    def _dump(self, text: str, path: File) -> Self:
        if path is None:
            print(text)
        else:
            with open(path, "a", encoding="utf-8") as file:
                print(text, file=file)
        return self


def _as_tuple(inputs: Any) -> tuple[Any, ...]:
    return (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)


def _table(counts: Counter[str]) -> str:
    return "\n".join(f"{count:6}  {name}" for name, count in counts.most_common())


def _output_steps(graph: fx.Graph) -> list[float]:
    """Each output's step. One that the host computes has that of the last rounding before it."""
    dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor.default
    steps: dict[Any, float] = {}
    for node in graph.nodes:
        inherited = max((steps[operand] for operand in node.all_input_nodes), default=0.0)
        steps[node] = float(node.args[1]) if node.target is dequantize else inherited
    results = pytree.tree_leaves(graph.output_node().args[0])
    return [steps[result] if isinstance(result, fx.Node) else 0.0 for result in results]
