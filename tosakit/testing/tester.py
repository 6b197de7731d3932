"""ArmTester."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import fx
from torch.export import ExportedProgram

import tosa_ref
from lowering.frontend.devices import data_on_cpu, move_to_cpu
from lowering.frontend.exporting import export
from lowering.frontend.torch_private import pytree
from quantizer import CalibrationError
from tosa_ref import Node
from tosa_ref.ir.operators import BOOKKEEPING
from tosakit import pipeline
from tosakit.backends import Backend, Target
from tosakit.compiling.claiming import capture
from tosakit.compiling.judging import MinSqnr, check_min_sqnr
from tosakit.compiling.options import Options
from tosakit.compiling.stages import Export, Finished, Source
from tosakit.program import Program
from tosakit.testing import checks, culprit, devices, stage_objects, stages
from tosakit.testing.comparison import Comparison, require_similar
from tosakit.testing.judging import Tolerance
from tosakit.testing.quantize_stage import Quantization, quantize
from tosakit.testing.quantized_graph import fingerprint
from tosakit.testing.specs import CompileSpec, get_tosa_compile_spec
from tosakit.testing.stage_objects import Quantize, StageType, refuse, require_stage
from tosakit.testing.stages import EdgeProgram, ProgramStage, Stage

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
# The NPU on each of Arm's boards.
_BOARDS = {"corstone-300": ("ethos-u55", "ethos-u65"), "corstone-320": ("ethos-u85",)}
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
        dynamic_shapes: object = None,
        transform_passes: Sequence[Any] | None = None,
        use_portable_ops: bool = False,
        timeout: float | None = None,
    ) -> None:
        """`use_portable_ops` and `timeout` are for Arm's board simulator, and change no result."""
        stage_objects.refuse_dynamic_shapes(dynamic_shapes)
        narrowing = stage_objects.InsertInt32CastsAfterInt64PlaceholdersPass
        others = [step for step in transform_passes or () if not isinstance(step, narrowing)]
        refuse("transform_passes", others, "edit the graph that a stage gives instead")
        if isinstance(compile_spec, str):
            compile_spec = get_tosa_compile_spec(compile_spec)
        elif not isinstance(compile_spec, CompileSpec):
            compile_spec = CompileSpec(Target.parse(compile_spec))
        self.compile_spec, self.example_inputs = compile_spec, _as_tuple(example_inputs)
        self._quantization: Quantization | None = None
        self._finished: Finished | None = None
        """The TOSA files that later stages take further, once a stage has made them."""
        self._fingerprint: list[Any] = []
        """That of the quantized graph, before the user could edit it."""
        move_to_cpu(model := stages.copied(model))
        self.stages: dict[str, Stage] = {"initial_model": stages.ModuleStage(model.train(training))}

    @property
    def cur(self) -> StageType:
        """The last stage that ran."""
        return StageType(next(reversed(self.stages)))

    def _previous(self, stage: str) -> Any:
        """The stage before this one, which must be the last that ran."""
        if self.cur in _FOLLOWS[stage]:
            return self.stages[self.cur]
        if stage in self.stages or not self.stages.keys().isdisjoint(_FOLLOWS[stage]):
            raise StageError(f"{stage}() cannot run after {self.cur}()")
        missing = " or ".join(f"{name}()" for name in _FOLLOWS[stage])
        raise StageError(f"{stage}() needs {missing} to run first")

    def _stage(self, name: str | None) -> Stage:
        """A stage by its method's name or ExecuTorch's ("to_edge" or "ToEdge"), or the last."""
        spelled = {stage.replace("_", ""): stage for stage in _FOLLOWS}
        stage = spelled.get((name or self.cur).replace("_", "").lower())
        if stage is None:
            raise ValueError(f"there is no stage {name!r}: the stages are {', '.join(_FOLLOWS)}")
        if stage not in self.stages:
            raise StageError(f"{stage}() has not run")
        return self.stages[stage]

    def _program(self, stage: str | None = None) -> Program:
        if (program := self._stage(stage).program) is None:
            raise StageError(
                "there is no TOSA yet: run partition() or to_edge_transform_and_lower()"
            )
        return program

    def quantize(
        self,
        calibration: Iterable[Any] | Quantize | None = None,
        *,
        quantize_stage: Quantize | None = None,
        min_sqnr: MinSqnr = "auto",
    ) -> Self:
        """Quantize as `compile` does, on the calibration data or else the example inputs."""
        require_stage(quantize_stage, Quantize)
        check_min_sqnr(min_sqnr)
        settings = (
            calibration if isinstance(calibration, Quantize) else quantize_stage or Quantize()
        )
        if calibration is None or isinstance(calibration, Quantize):
            calibration = settings.calibration_samples
        model, target = self._previous("quantize").artifact, self.compile_spec.target
        batches = None if calibration is None else list(calibration)
        done = quantize(model, self.example_inputs, target, settings, batches, min_sqnr)
        self._quantization, self._finished = done, done.finished if target.has_integer else None
        self._fingerprint = fingerprint(done.graph)
        self.stages["quantize"] = stages.ModuleStage(done.graph)
        return self

    def is_quantized(self) -> bool:
        return self._quantization is not None

    def export(self, export_stage: stage_objects.Export | None = None) -> Self:
        require_stage(export_stage, stage_objects.Export)
        module = self._previous("export").artifact
        original = None
        if self._quantization and fingerprint(module) != self._fingerprint:
            # The user has edited the graph, so it is compiled as it now stands.
            self._finished, self._quantization.edited = None, True
        elif self._quantization:
            original = self._quantization.float_graph
        self.stages["export"] = stages.ExportStage(export(module, self.example_inputs), original)
        return self

    def to_edge(self, to_edge_stage: object = None, config: object = None) -> Self:
        """Decompose to Core ATen. ExecuTorch's `config` has nothing to configure here."""
        exported = stages.to_core_aten(self._previous("to_edge").exported)
        self.stages["to_edge"] = stages.EdgeStage(exported)
        return self

    def partition(self, partition_stage: stage_objects.Partition | None = None) -> Self:
        require_stage(partition_stage, stage_objects.Partition)
        return self._lower("partition", self._previous("partition").exported)

    def to_edge_transform_and_lower(
        self,
        to_edge_and_lower_stage: object = None,
        partitioners: object = None,
        edge_compile_config: object = None,
    ) -> Self:
        stage_objects.refuse_partitioners(partitioners)
        stage = "to_edge_transform_and_lower"
        return self._lower(stage, self._previous(stage).exported)

    def _lower(self, stage: str, exported: ExportedProgram) -> Self:
        spec = self.compile_spec
        if self._quantization and cast(stages.ExportStage, self.stages["export"]).was_edited:
            self._finished, self._quantization.edited = None, True
        try:
            self._finished = self._finished or self._draft(exported)
            program = pipeline.program_of(self._finished)
        except CalibrationError as error:
            if self._quantization:
                raise
            raise StageError(
                f"{stage}() for {spec.target} needs quantize() to run first"
            ) from error
        if spec.custom_path is not None:
            Path(spec.custom_path).mkdir(parents=True, exist_ok=True)
            for index, delegate in enumerate(program.delegates):
                Path(spec.custom_path, f"delegate_{index}.tosa").write_bytes(delegate.tosa)
        self.stages[stage] = ProgramStage(EdgeProgram(program=program), program)
        return self

    def _draft(self, exported: ExportedProgram) -> Finished:
        """Compile a graph as it stands, with any scales that it holds."""
        batches = self._quantization.batches if self._quantization else None
        traces, target = capture([Export(exported)]), self.compile_spec.target
        # The data was checked by quantize(), and the user's edits may lower the accuracy.
        return pipeline.draft(Source(traces, target, Options(), batches, only_warns=True))

    def to_executorch(self, to_executorch_stage: stage_objects.ToExecutorch | None = None) -> Self:
        """Make the `Program`. A device's own compiler, such as Vela, takes each delegate."""
        require_stage(to_executorch_stage, stage_objects.ToExecutorch)
        self._previous("to_executorch")
        assert self._finished is not None
        self.compile_spec.target.review(self.stages["initial_model"].artifact)
        program = pipeline.complete(self._finished)
        self.stages["to_executorch"] = ProgramStage(program, program)
        return self

    def serialize(self, serialize_stage: object = None, timeout: float | None = None) -> Self:
        """Save the program and load it back. The artifact is its folder, as the bytes of a zip."""
        self.stages["serialize"] = stages.serialized(self._previous("serialize").artifact)
        return self

    def get_artifact(self, stage: str | None = None) -> Any:
        return self._stage(stage).artifact

    def _traced(self, stage: str | None = None) -> Stage:
        if self._stage(stage) is self.stages["initial_model"]:
            raise StageError("there is no graph yet: run export() first")
        return self._stage(stage)

    def get_graph(self, stage: str | None = None) -> fx.Graph:
        return self._traced(stage).graph

    def _expect(self, name: Any, count: int | None) -> None:
        checks.require_count(self._traced(), name, count, f"after {self.cur}()")

    def check(self, operators: Iterable[Any]) -> Self:
        for name in [operators] if isinstance(operators, str) else operators:
            self._expect(name, None)
        return self

    def check_not(self, operators: Iterable[Any]) -> Self:
        for name in [operators] if isinstance(operators, str) else operators:
            self._expect(name, 0)
        return self

    def check_count(self, counts: Mapping[Any, int]) -> Self:
        for name, count in counts.items():
            self._expect(name, count)
        return self

    check_node_count = check_count

    def _tosa(self) -> list[Node]:
        return [node for node in checks.tosa_nodes(self._program()) if node.op not in BOOKKEEPING]

    def check_tosa_sequence(self, operators: Sequence[str]) -> Self:
        """The files hold just these operators, in this order, constants aside."""
        if (found := [node.op for node in self._tosa()]) != list(operators):
            raise AssertionError(f"expected the TOSA operators {list(operators)}, found {found}")
        return self

    def check_tosa_count(self, counts: Mapping[str, int]) -> Self:
        """The files hold just so many of each of these TOSA operators."""
        checks.require_tosa_counts(self._program(), counts)
        return self

    def check_dtype_count(self, counts: Mapping[str, Mapping[str, int]]) -> Self:
        """The files hold just so many operators of each result type, as {"ADD": {"INT32": 1}}."""
        checks.require_dtype_counts(self._program(), counts)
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
        atol: float | None = None,
        rtol: float | None = None,
        qtol: float = 1,
        *,
        min_sqnr: float | None = 20,
        reference_model: bool = False,
        target_board: str | None = None,
        reference_stage_type: str | None = None,
        compare_outputs: bool = True,
    ) -> Self:
        """Run the TOSA bytes, or the artifact of an earlier `stage`, and compare all that it does.

        Floats are compared with the eager module, by `atol` and `rtol`, which default to 1e-3.
        A quantized program is held to `qtol` steps and `min_sqnr` dB, as docs/testing.md says.
        `reference_model` also checks each file with Arm's tools. State carries over between runs.
        """
        if num_runs < 1:
            raise ValueError(f"num_runs must be at least 1, not {num_runs}")
        target = str(self.compile_spec.target)
        if target_board is not None and not target.startswith(_BOARDS.get(target_board, ())):
            raise ValueError(f"the board {target_board!r} does not run {target}")
        if isinstance(inputs, str):  # Later releases of ExecuTorch take the stage first.
            inputs, stage = stage, inputs
        if stage is None or reference_model:
            self._program(stage)
        reference = self._stage(reference_stage_type) if reference_stage_type else None
        if reference not in (None, self.stages["initial_model"], self.stages.get("quantize")):
            raise ValueError("the reference stage must be the initial model or the quantized one")
        tolerance = Tolerance(atol, rtol, qtol, min_sqnr)
        comparison = self._comparison(inputs, stage, tolerance, reference)
        try:
            for _ in range(num_runs):
                comparison.run(reference_model, compare_outputs)
        except AssertionError as mismatch:
            if comparison.may_have_culprit and (node := self._culprit(comparison)):
                raise AssertionError(
                    f"{mismatch}\nThe first operator to depart is {culprit.described(node)}"
                ) from None
            raise
        return self

    def _inputs(self, inputs: Sequence[Any] | None) -> tuple[Any, ...]:
        return self.example_inputs if inputs is None else _as_tuple(inputs)

    def _comparison(
        self,
        inputs: Sequence[Any] | None,
        stage: str | None,
        tolerance: Tolerance,
        reference: Stage | None = None,
    ) -> Comparison:
        tested, eager = self._stage(stage), self.stages["initial_model"]
        quantization = None if reference is eager else self._quantization
        return Comparison(
            tested, eager, self._inputs(inputs), tolerance, quantization, reference is not None
        )

    def _culprit(self, failed: Comparison) -> fx.Node | None:
        """Test beginnings of the model in the same way, to find where it goes wrong."""
        quantization = self._quantization
        shape = quantization.shape if quantization else cast(Finished, self._finished).shapes[0]
        inputs = failed.flat_inputs(shape)

        def fails(beginning: fx.GraphModule) -> bool:
            tester = ArmTester(beginning, inputs, self.compile_spec.target)
            if quantization:
                tester.quantize(quantization.for_flat_model(), min_sqnr=None)
            tester.export().to_edge_transform_and_lower()
            try:
                tester._comparison(None, None, failed.tolerance).run()
            except AssertionError:
                return True
            return False

        # A search that breaks down must not take the place of the mismatch that it was to explain.
        with suppress(Exception):
            return culprit.first_to_fail(shape.captured, fails)
        return None

    def check_similarity(
        self,
        frobenius_threshold: float | None,
        cosine_threshold: float | None,
        inputs: Sequence[Any] | None = None,
    ) -> Self:
        """The last stage has at most a relative error, and at least a cosine, against eager."""
        tested, eager = self._stage(None), self.stages["initial_model"]
        thresholds = frobenius_threshold, cosine_threshold
        require_similar(tested, eager, self._inputs(inputs), self._quantization, *thresholds)
        return self

    def run_on_vulkan(
        self,
        inputs: Sequence[Any] | None = None,
        atol: float | None = None,
        rtol: float | None = None,
    ) -> Self:
        """Each file gives the same results on Vulkan. Where there is none, the test is skipped."""
        program = self._program()
        program.reset()
        tolerance = Tolerance(atol, rtol, 0, None).for_floats
        devices.require_vulkan_agrees(program, self._inputs(inputs), *tolerance)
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
        counts = checks.operators_in(self.get_graph())
        if self._stage(None).program:
            counts += Counter(node.op for node in self._tosa())
        return self._dump_counts("operators", counts, path_to_dump, print_table)

    def dump_dtype_distribution(self, path_to_dump: File = None, print_table: bool = True) -> Self:
        """The types of the graph's tensors, and after partitioning of TOSA's results too."""
        program = self._stage(None).program
        graph = program.export().graph if program else self.get_graph()
        traced = pytree.tree_leaves([node.meta.get("val") for node in graph.nodes])
        counts = Counter(str(value.dtype) for value in traced if isinstance(value, torch.Tensor))
        if program:
            counts += Counter(node.dtype.name for node in self._tosa() if node.results is None)
        return self._dump_counts("dtypes", counts, path_to_dump, print_table)

    def _dump_counts(self, what: str, counts: Counter[str], path: File, as_table: bool) -> Self:
        body = checks.table(counts) if as_table else str(dict(counts.most_common()))
        return self._dump(f"{what} after {self.cur}():\n{body}", path)

    def _dump(self, text: str, path: File) -> Self:
        if path is None:
            print(text)
        else:
            with open(path, "a", encoding="utf-8") as file:
                print(text, file=file)
        return self


def _as_tuple(inputs: Any) -> tuple[Any, ...]:
    return tuple(data_on_cpu((inputs,) if isinstance(inputs, torch.Tensor) else inputs))
