"""`tosakit.compile` and `tosakit.prepare_qat`."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

import tosa_ref
from lowering.frontend.devices import on_cpu
from lowering.frontend.dynamic import is_dynamic
from lowering.frontend.exporting import export_each
from lowering.frontend.torch_private import OpOverload
from partitioner.selection import Selector
from quantizer import Precision
from tosakit import pipeline
from tosakit.backends import Backend, Target
from tosakit.compiling.calibration_checks import check_calibration, warn_of_unseen_inputs
from tosakit.compiling.compilation import Compilation, Options, PortScales
from tosakit.compiling.debugging import naming_variant
from tosakit.compiling.judging import MinSqnr, check_min_sqnr, judge
from tosakit.compiling.variants import variant_calls
from tosakit.runtime.program import Program
from tosakit.training.student import Student


def compile(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: Sequence[Any] | torch.Tensor | None = None,
    target: str | Target | Backend = "TOSA-1.0+FP",
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    variants: Mapping[str, Any] | None = None,
    calibration: Iterable[Any] | None = None,
    keep_on_host: Sequence[Selector] = (),
    whole: bool = False,
    precision: Mapping[Selector, Precision | int | str] | None = None,
    integer_io: bool = False,
    nhwc_io: bool = False,
    port_scales: PortScales | None = None,
    min_sqnr: MinSqnr = "auto",
) -> Program:
    """Compile a model, in the mode that it is in, and leave it as it was.

    Args:
        model: A module, or an exported program. Its dynamic dimensions take the example's sizes.
            A module from `prepare_qat` keeps the options and the scales that it was given there.
        example_inputs: Positional arguments, which fix every shape and dtype.
        target: Such as "TOSA-1.0+FP", "TOSA-1.0+INT+int16", "TOSA-0.80+BI" or "ethos-u55-128".
        example_kwargs: Keyword arguments.
        variants: Other shapes to compile for, by name. Each is a tuple of arguments, or a pair of
            arguments and keywords. All share the example's weights, scales and state.
        calibration: Input tuples, read once. An integer target needs them, unless the model holds
            its own scales.
        keep_on_host: Submodules, module classes, module paths or operators to leave in PyTorch.
        whole: Raise `DelegationError`, with every reason, rather than leave anything in PyTorch.
        precision: 8, 16, "float" or a `Precision`, for each submodule, class, path or operator.
        integer_io: The program takes and gives its ports' integers rather than floats.
        nhwc_io: The file's 4-D float inputs and outputs are channels-last.
        port_scales: A fixed (scale, zero_point) for an input by its name, or for "output_0" and so
            on. Such a port is int8, or int16 if a third item is 16.
        min_sqnr: The decibels that a quantized program must reach, or `AccuracyError` is raised.
            "auto" aims at 20, warns below that and raises below 10. None widens no layer and
            refuses nothing.
    """
    student = model if isinstance(model, Student) else None
    options = _options(keep_on_host, whole, precision, integer_io, nhwc_io, min_sqnr, port_scales)
    source = student.model if student else model
    # A student is run while it is compiled. Any other model is only exported.
    with on_cpu(student):
        job = _job(source, example_inputs, target, example_kwargs, variants, calibration, options)
        if student:
            student.hand_over(job)
        pipeline.run(job, through="calibrate")
        if min_sqnr is not None:
            check_calibration(job)
        program = pipeline.run(job).program
    if job.quantizes and min_sqnr is not None:
        warn_of_unseen_inputs(job)
        judge(program, min_sqnr)
        for name, variant in program.variants.items():
            judge(variant, min_sqnr, f"variant {name!r}: ")
    return program


def prepare_qat(
    model: torch.nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor | None = None,
    target: str | Target | Backend = "TOSA-1.0+INT",
    *,
    calibration: Iterable[Any],
    example_kwargs: Mapping[str, Any] | None = None,
    variants: Mapping[str, Any] | None = None,
    **options: Any,
) -> Student:
    """A trainable copy of a model, which rounds where its integer program will.

    It takes the arguments of `compile`, and is on the CPU wherever the model is. After training,
    compile it for the same target.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, Student):
        raise TypeError(f"expected a float nn.Module, got {type(model).__name__}")
    if not _target(target).has_integer or calibration is None:
        raise ValueError("prepare_qat needs an integer target and calibration data")
    # Options may name submodules, so they are copied along with the model.
    with on_cpu(model):
        model, chosen = copy.deepcopy((model, _options(**options)))
    job = _job(model.eval(), example_inputs, target, example_kwargs, variants, calibration, chosen)
    for member in job.family:
        member.for_training = True
    pipeline.run(job, through="calibrate")
    if chosen.min_sqnr is not None:
        check_calibration(job)
    return Student(pipeline.run(job, through="widen")).train()


def _target(target: str | Target | Backend) -> Target:
    if not isinstance(target, str | tosa_ref.Target | Backend):
        raise TypeError(f"target takes a name such as 'TOSA-1.0+INT', not {type(target).__name__}")
    return Target.parse(target)


def _options(
    keep_on_host: Sequence[Selector] = (),
    whole: bool = False,
    precision: Mapping[Selector, Precision | int | str] | None = None,
    integer_io: bool = False,
    nhwc_io: bool = False,
    min_sqnr: MinSqnr = "auto",
    port_scales: PortScales | None = None,
) -> Options:
    check_min_sqnr(min_sqnr)
    for name, flag in {"whole": whole, "integer_io": integer_io, "nhwc_io": nhwc_io}.items():
        _require(name, flag, int | np.bool_, "True or False")
    _require("precision", precision, Mapping, "a dict such as {'head': 16}, or {'': 16} for all")
    _require("port_scales", port_scales, Mapping, "a dict such as {'x': (scale, zero_point)}")
    keep_on_host = () if keep_on_host is None else keep_on_host
    kept = keep_on_host if isinstance(keep_on_host, list | tuple | set) else [keep_on_host]
    return Options(
        list(kept), whole, precision or {}, integer_io, nhwc_io, min_sqnr, port_scales or {}
    )


def _job(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: Sequence[Any] | torch.Tensor | None,
    target: str | Target | Backend,
    example_kwargs: Mapping[str, Any] | None,
    variants: Mapping[str, Any] | None,
    calibration: Iterable[Any] | None,
    options: Options,
) -> Compilation:
    """Check the arguments, and export the model at each of its shapes."""
    target = _target(target)
    target.backend.require_tools()
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs
    if args is None and example_kwargs is not None:
        args = ()
    if isinstance(args, Mapping):
        raise TypeError("example_inputs is a tuple of arguments; give keywords as example_kwargs")
    _require("example_inputs", args, tuple | list, "a tensor or a tuple of arguments")
    _require("example_kwargs", example_kwargs, Mapping, "a dict of keyword arguments")
    # A Dataset is iterable through `__getitem__` alone.
    is_iterable = isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    if calibration is not None and (isinstance(calibration, str) or not is_iterable):
        kind = type(calibration).__name__
        raise TypeError(f"calibration takes an iterable of input tuples, not {kind}")
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise TypeError(f"expected an nn.Module or an ExportedProgram, got {type(model).__name__}")
    module = model if isinstance(model, torch.nn.Module) else None
    if module is not None and args is None:
        raise TypeError("example_inputs are needed to compile a module")
    if module is not None and not _is_exported_graph(module):
        target.backend.review(module)

    calls = variant_calls({} if variants is None else variants, args, example_kwargs)
    if calls and isinstance(model, ExportedProgram) and not is_dynamic(model):
        raise ValueError(
            "the program was exported with static shapes, so it can have no variants: "
            "export it with dynamic_shapes, or compile the module itself"
        )
    names, every_call = list(calls), [(args, example_kwargs), *calls.values()]
    if isinstance(model, ExportedProgram):
        programs = [model] * len(every_call)
    else:
        programs = export_each(
            model,
            [(args or (), example_kwargs or {}), *calls.values()],
            lambda index: naming_variant(names[index - 1]) if index else nullcontext(),
        )
    job, *others = (
        Compilation(exported, target, calibration, options, module, *call)
        for exported, call in zip(programs, every_call)
    )
    job.variants.update(zip(names, others))
    return job


def _is_exported_graph(module: torch.nn.Module) -> bool:
    """Such a module's mode is fixed in its operators, whatever its `training` says."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    return any(isinstance(node.target, OpOverload) for node in nodes)


def _require(name: str, value: object, kind: Any, wanted: str) -> None:
    """None stands for an option's default."""
    if value is not None and not isinstance(value, kind):
        shown = repr(value) if isinstance(value, str | int | float) else type(value).__name__
        raise TypeError(f"{name} takes {wanted}, not {shown}")
