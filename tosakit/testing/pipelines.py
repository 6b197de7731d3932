"""ExecuTorch's pipeline classes: a tester, and a list of its steps that a test may edit."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeAlias, TypeVar

import torch

from quantizer import Precision
from tosakit.backends import Target
from tosakit.backends.cortex_m import CortexM
from tosakit.testing import specs
from tosakit.testing.quantization import (
    QuantizationConfig,
    TOSAQuantizer,
    get_symmetric_a16w8_quantization_config,
)
from tosakit.testing.specs import CompileSpec, Folder
from tosakit.testing.stage_objects import Quantize, StageType, refuse
from tosakit.testing.tester import ArmTester

Inputs = TypeVar("Inputs")
Names: TypeAlias = str | Sequence[str] | None

_DELEGATE = "torch.ops.higher_order.executorch_call_delegate"
_QUANTIZING = [
    "torch.ops.quantized_decomposed.quantize_per_tensor.default",
    "torch.ops.quantized_decomposed.dequantize_per_tensor.default",
]


@dataclass
class PipelineStage:
    id: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _listed(names: Names) -> list[str]:
    return [name for name in ([names] if isinstance(names, str) else names or ()) if name != ""]


def _tosa_target(version: str, profile: str, extensions: Sequence[str] | None) -> Target:
    text = "+".join([f"TOSA-{version}", profile, *(extensions or ())])
    return specs.TosaSpecification.create_from_string(text)


class BasePipeline(Generic[Inputs]):
    """Checks that `aten_ops` are exported, and that one delegate takes all of `exir_ops`."""

    def __init__(
        self,
        module: torch.nn.Module,
        test_data: Any,
        aten_ops: Names,
        compile_spec: CompileSpec,
        exir_ops: Names = None,
        use_to_edge_transform_and_lower: bool = True,
        dynamic_shapes: object = None,
        transform_passes: Sequence[Any] | None = None,
    ) -> None:
        self.tester = tester = ArmTester(
            module,
            test_data,
            compile_spec,
            dynamic_shapes=dynamic_shapes,
            transform_passes=transform_passes,
        )
        self.test_data = test_data
        self.aten_ops, self.exir_ops = _listed(aten_ops), _listed(exir_ops)
        self._stages: list[PipelineStage] = []
        self.add_stage(tester.export).add_stage(tester.check, self.aten_ops, suffix="aten")
        if use_to_edge_transform_and_lower:
            self.add_stage(tester.to_edge_transform_and_lower)
        else:
            self.add_stage(tester.to_edge).add_stage(tester.check, self.exir_ops, suffix="exir")
            self.add_stage(tester.partition)
        self._lowering = self._stages[-1].id
        self.add_stage(tester.check_not, self.exir_ops, suffix="exir")
        self.add_stage(tester.check_count, {_DELEGATE: 1}, suffix="exir")
        self.add_stage(tester.to_executorch)

    def add_stage(
        self,
        func: Callable[..., Any],
        *args: Any,
        pos: int = -1,
        suffix: str | None = None,
        **kwargs: Any,
    ) -> Self:
        """Add a call of `func`. Its id is the function's name, then a suffix or else a number."""
        name, count = func.__name__, len(self._stages)
        if not -count - 1 <= pos <= count:
            raise ValueError(f"pos must be from {-count - 1} to {count}, not {pos}")
        if name in list(StageType):
            suffix = None
        elif suffix is None:
            suffix = str(sum(stage.id.split(".")[0] == name for stage in self._stages))
        stage_id = name if suffix in (None, "0") else f"{name}.{suffix}"
        if self.has_stage(stage_id):
            raise ValueError(f"the pipeline already has the stage {stage_id!r}")
        self._stages.insert(pos % (count + 1), PipelineStage(stage_id, func, args, kwargs))
        return self

    def add_stage_after(
        self, stage_id: str, func: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Self:
        return self.add_stage(func, *args, pos=self.find_pos(stage_id) + 1, **kwargs)

    def has_stage(self, stage_id: str) -> bool:
        return any(stage.id == stage_id for stage in self._stages)

    def find_pos(self, stage_id: str) -> int:
        ids = [stage.id for stage in self._stages]
        if stage_id not in ids:
            raise ValueError(f"there is no stage {stage_id!r}: the stages are {', '.join(ids)}")
        return ids.index(stage_id)

    def pop_stage(self, identifier: int | str) -> PipelineStage:
        at = self.find_pos(identifier) if isinstance(identifier, str) else identifier
        return self._stages.pop(at)

    def change_args(self, stage_id: str, *args: Any, **kwargs: Any) -> Self:
        """Replace all the arguments of a stage."""
        stage = self._stages[self.find_pos(stage_id)]
        stage.args, stage.kwargs = args, kwargs
        return self

    @property
    def quantizer(self) -> TOSAQuantizer:
        stage: Quantize = self._stages[self.find_pos("quantize")].args[0]
        return stage.quantizer

    def dump_artifact(self, stage_id: str, suffix: str | None = None) -> Self:
        return self.add_stage_after(stage_id, self.tester.dump_artifact, suffix=suffix)

    def dump_operator_distribution(
        self, stage_id: str, suffix: str | None = None, include_dtypes: bool = False
    ) -> Self:
        if include_dtypes:
            self.add_stage_after(stage_id, self.tester.dump_dtype_distribution, suffix=suffix)
        return self.add_stage_after(stage_id, self.tester.dump_operator_distribution, suffix=suffix)

    def count_tosa_ops(self, expected_ops: Mapping[str, int]) -> Self:
        return self.add_stage_after(self._lowering, self.tester.check_tosa_count, expected_ops)

    def run_and_compare_to_initial_model(
        self,
        frobenius_threshold: float | None = 0.01,
        cosine_threshold: float | None = 0.99,
        compared_stage: str = "export",
    ) -> Self:
        """Hold a stage to a relative error and a cosine similarity, against the eager module."""

        def run_method_and_compare_outputs() -> None:
            self.tester.check_similarity(frobenius_threshold, cosine_threshold, self.test_data)

        return self.add_stage_after(
            compared_stage, run_method_and_compare_outputs, suffix="original_model"
        )

    def run(self) -> None:
        __tracebackhide__ = True
        for stage in self._stages:
            try:
                stage.func(*stage.args, **stage.kwargs)
            except Exception as error:
                error.add_note(f"in the pipeline's stage {stage.id!r}")
                raise


class _ComparingPipeline(BasePipeline[Inputs]):
    """A pipeline that compares results. Its subclasses pass their other `options` on to here."""

    def __init__(
        self,
        module: torch.nn.Module,
        test_data: Inputs,
        aten_ops: Names,
        exir_ops: Names,
        target: Target,
        *,
        symmetric_io_quantization: bool = False,
        per_channel_quantization: bool = True,
        use_to_edge_transform_and_lower: bool = True,
        custom_path: Folder = None,
        tosa_debug_mode: object = None,
        atol: float | None = None,
        rtol: float | None = None,
        qtol: float = 1,
        dynamic_shapes: object = None,
        transform_passes: Sequence[Any] | None = None,
        fold_quantize: bool = True,
    ) -> None:
        spec = CompileSpec(target, custom_path)
        lowering = use_to_edge_transform_and_lower, dynamic_shapes, transform_passes
        super().__init__(module, test_data, aten_ops, spec, exir_ops, *lowering)
        self._per_channel = per_channel_quantization
        self._atol, self._rtol, self._qtol = atol, rtol, qtol

    def _quantize(self, wide: bool = False, epsilon: float | None = None) -> None:
        """With the default settings, the widths are those that `compile` chooses."""
        config, tester = QuantizationConfig(Precision(per_channel=self._per_channel)), self.tester
        if wide:
            config = get_symmetric_a16w8_quantization_config(self._per_channel, epsilon=epsilon)
        self.add_stage(tester.quantize, Quantize(TOSAQuantizer(), config), pos=0)
        if any(torch.is_tensor(x) and x.is_floating_point() for x in tester.example_inputs):
            self.add_stage_after("quantize", tester.check, _QUANTIZING, suffix="quant_nodes")
            self.add_stage_after(
                self._lowering, tester.check_not, _QUANTIZING, suffix="quant_nodes"
            )

    def _stay_float(self) -> None:
        self.add_stage_after("export", self.tester.check_not, _QUANTIZING, suffix="quant_nodes")

    def _compare(self, **options: Any) -> None:
        options |= {"atol": self._atol, "rtol": self._rtol, "qtol": self._qtol}
        self.add_stage(self.tester.run_method_and_compare_outputs, inputs=self.test_data, **options)


class TosaPipelineFP(_ComparingPipeline[Inputs]):
    """Lowers a module to float TOSA, and compares the file's results with the module's."""

    def __init__(
        self,
        module: torch.nn.Module,
        test_data: Inputs,
        aten_op: Names,
        exir_op: Names = None,
        *,
        run_on_tosa_ref_model: bool = True,
        qtol: float = 0,
        compare_tosa_ref_model_outputs: bool = True,
        tosa_version: str = "1.0",
        tosa_extensions: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        target = _tosa_target(tosa_version, "FP", tosa_extensions)
        super().__init__(module, test_data, aten_op, exir_op, target, qtol=qtol, **options)
        self._stay_float()
        if run_on_tosa_ref_model:
            self._compare(compare_outputs=compare_tosa_ref_model_outputs)


class TosaPipelineINT(_ComparingPipeline[Inputs]):
    """Quantizes a module, with 16-bit activations if the extensions include "int16"."""

    def __init__(
        self,
        module: torch.nn.Module,
        test_data: Inputs,
        aten_op: Names,
        exir_op: Names = None,
        *,
        run_on_tosa_ref_model: bool = True,
        compare_tosa_ref_model_outputs: bool = True,
        frobenius_threshold: float | None = 0.15,
        cosine_threshold: float | None = 0.9,
        tosa_version: str = "1.0",
        tosa_extensions: Sequence[str] | None = None,
        epsilon: float | None = None,
        **options: Any,
    ) -> None:
        target = _tosa_target(tosa_version, "INT", tosa_extensions)
        super().__init__(module, test_data, aten_op, exir_op, target, **options)
        self._quantize("int16" in target.extensions, epsilon)
        if run_on_tosa_ref_model:
            self._compare(
                min_sqnr=-20 * math.log10(frobenius_threshold) if frobenius_threshold else None,
                compare_outputs=compare_tosa_ref_model_outputs,
            )
        self.run_and_compare_to_initial_model(frobenius_threshold, cosine_threshold)


class _EthosUPipelineINT(_ComparingPipeline[Inputs]):
    """Quantizes a module, compiles it with Vela, and runs the commands on tosakit's simulator."""

    npu: ClassVar[str]

    def __init__(
        self,
        module: torch.nn.Module,
        test_data: Inputs,
        aten_ops: Names,
        exir_ops: Names = None,
        *,
        run_on_fvp: bool = True,
        a16w8_quantization: bool = False,
        epsilon: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(module, test_data, aten_ops, exir_ops, Target.parse(self.npu), **options)
        self._quantize(a16w8_quantization, epsilon)
        if run_on_fvp:
            self.add_stage(self.tester.serialize)
            self._compare(min_sqnr=None)


class EthosU55PipelineINT(_EthosUPipelineINT[Inputs]):
    npu = "ethos-u55-128"


class EthosU65PipelineINT(_EthosUPipelineINT[Inputs]):
    npu = "ethos-u65-256"


class EthosU85PipelineINT(_EthosUPipelineINT[Inputs]):
    npu = "ethos-u85-128"


class CortexMPipelineINT(_ComparingPipeline[Inputs]):
    """Quantizes a module, and runs its C on QEMU. `target` may be an NPU with its processor."""

    def __init__(
        self,
        module: torch.nn.Module,
        test_data: Inputs,
        aten_ops: Names,
        exir_ops: Names = None,
        *,
        target: str | Target = "cortex-m55",
        a16w8_quantization: bool = False,
        epsilon: float | None = None,
        n_expected_delegates: int = 1,
        **options: Any,
    ) -> None:
        target = Target.parse(target)
        if not any(isinstance(own.backend, CortexM) for own in target.region_targets):
            raise ValueError(f"the target {target} has no Cortex-M")
        super().__init__(module, test_data, aten_ops, exir_ops, target, **options)
        self.change_args("check_count.exir", {_DELEGATE: n_expected_delegates})
        self._quantize(a16w8_quantization, epsilon)
        self._compare()


class VgfPipeline(_ComparingPipeline[Inputs]):
    """Checks the TOSA, and then runs it on Vulkan. Without Vulkan, that last step skips."""

    def __init__(
        self,
        module: torch.nn.Module,
        test_data: Inputs,
        aten_op: Names,
        exir_op: Names = None,
        *,
        run_on_vulkan_runtime: bool = True,
        vgf_compiler_flags: str | None = "",
        quantize: bool = True,
        tosa_version: str = "TOSA-1.0+FP+INT+int4+int16",
        tosa_extensions: Sequence[str] | None = None,
        tosa_spec: str | Target | None = None,
        preserve_io_quantization: bool = False,
        n_expected_delegates: int = 1,
        **options: Any,
    ) -> None:
        if tosa_extensions is None:
            tosa_extensions = ["bf16"] if "FP" in tosa_version else []
        spec = specs.get_vgf_compile_spec(
            tosa_spec or "+".join([tosa_version, *tosa_extensions]),
            vgf_compiler_flags,
            preserve_io_quantization=preserve_io_quantization,
        )
        super().__init__(module, test_data, aten_op, exir_op, spec.target, **options)
        self.change_args("check_count.exir", {_DELEGATE: n_expected_delegates})
        if quantize:
            self._quantize()
        else:
            self._stay_float()
        self._runs_on_vulkan = run_on_vulkan_runtime
        if run_on_vulkan_runtime:
            self.add_stage(self.tester.serialize)
            self._compare(min_sqnr=None)

    def run(self) -> None:
        """Vulkan comes after every stage, so that a skip never hides one that would fail."""
        super().run()
        if self._runs_on_vulkan and self.has_stage("run_method_and_compare_outputs"):
            self.tester.run_on_vulkan(self.test_data, self._atol, self._rtol)


class QuantizationPipeline(BasePipeline[Inputs]):
    """Quantizes a module for its quantizer's target, and exports it. Nothing is lowered or run."""

    def __init__(
        self,
        module: torch.nn.Module,
        test_data: Inputs,
        quantizer: TOSAQuantizer,
        *,
        qspecs: object = None,
        input_qspecs: object = None,
        output_qspecs: object = None,
        custom_path: Folder = None,
        fold_quantize: bool = True,
    ) -> None:
        refuse("qspecs", qspecs or input_qspecs or output_qspecs, "nodes carry no annotations")
        given = quantizer.compile_spec or "TOSA-1.0+INT"
        target = given.target if isinstance(given, CompileSpec) else given
        spec = specs.get_tosa_compile_spec(target, custom_path=custom_path)
        super().__init__(module, test_data, None, spec)
        del self._stages[self.find_pos("export") + 1 :]
        self.add_stage(self.tester.quantize, Quantize(quantizer), pos=0)


class OpNotSupportedPipeline(BasePipeline[Inputs]):
    """Checks that just so many of some operators stay on the host, and counts the delegates."""

    def __init__(
        self,
        module: torch.nn.Module,
        test_data: Inputs,
        non_delegated_ops: Mapping[str, int],
        n_expected_delegates: int = 0,
        *,
        custom_path: Folder = None,
        quantize: bool = False,
        u55_subset: bool = False,
        tosa_version: str = "1.0",
        tosa_extensions: Sequence[str] | None = None,
    ) -> None:
        extensions = [*(tosa_extensions or ()), *(["u55"] if u55_subset else [])]
        target = _tosa_target(tosa_version, "INT" if quantize else "FP", extensions)
        super().__init__(module, test_data, None, CompileSpec(target, custom_path))
        if target.has_integer:
            self.add_stage(self.tester.quantize, Quantize(), pos=0)
        self.change_args("check_count.exir", {**non_delegated_ops, _DELEGATE: n_expected_delegates})
        self.pop_stage("to_executorch")
