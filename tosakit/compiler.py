"""`tosakit.compile` and `tosakit.prepare_qat`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from partitioner.selection import Selector
from quantizer import Precision
from tosakit import pipeline
from tosakit.backends import Backend, Target
from tosakit.compiling.arguments import checked_options, checked_target, source_of
from tosakit.compiling.judging import MinSqnr
from tosakit.compiling.options import PortScales
from tosakit.compiling.validation import Validate, validation_of
from tosakit.program import Program
from tosakit.training.copying import trainable_copy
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
    whole: bool | None = None,
    precision: Mapping[Selector, Precision | int | str] | None = None,
    integer_io: bool | None = None,
    nhwc_io: bool | None = None,
    port_scales: PortScales | None = None,
    min_sqnr: MinSqnr = "auto",
    validate: Validate | None = None,
    max_drop: float | None = None,
) -> Program:
    """Compile a model, in the mode that it is in, and leave it as it was.

    Args:
        model: A module, or an exported program. Its dynamic dimensions take the example's sizes.
            A module from `prepare_qat` keeps the options and the scales that it was given there,
            but for the options that are given here.
        example_inputs: Positional arguments, which fix every shape and dtype.
        target: Such as "TOSA-1.0+FP", "TOSA-1.0+INT+int16", "TOSA-0.80+BI" or "ethos-u55-128".
        example_kwargs: Keyword arguments.
        variants: Other shapes to compile for, by name. Each is a tuple of arguments, or a pair of
            arguments and keywords. All share the example's weights, scales and state.
        calibration: Input tuples, read once. An integer target needs them, unless the model holds
            its own scales. `tosakit.RESET` among them starts the model's state afresh.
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
        validate: Your own score, of anything that is called as the model is. Higher is better.
        max_drop: How far the program's score may fall below the model's. Layers are widened until
            it is met, or else `AccuracyError` is raised.
    """
    flags: dict[str, Any] = {"whole": whole, "integer_io": integer_io, "nhwc_io": nhwc_io}
    flags = {name: flag for name, flag in flags.items() if flag is not None}
    options = checked_options(
        keep_on_host, precision=precision, min_sqnr=min_sqnr, port_scales=port_scales, **flags
    )
    validation = validation_of(model, validate, max_drop, in_eval_mode=isinstance(model, Student))
    student = None
    if isinstance(model, Student):
        student, options = model.snapshot(options, flags)
        model = student.model
    source = source_of(
        model, example_inputs, target, example_kwargs, variants, calibration, options
    )
    source = student.trained_source(source) if student else source
    return pipeline.complete(pipeline.draft(replace(source, validation=validation)))


def prepare_qat(
    model: torch.nn.Module,
    example_inputs: Sequence[Any] | torch.Tensor | None = None,
    target: str | Target | Backend = "TOSA-1.0+INT",
    *,
    calibration: Iterable[Any],
    example_kwargs: Mapping[str, Any] | None = None,
    variants: Mapping[str, Any] | None = None,
    validate: Validate | None = None,
    max_drop: float | None = None,
    **options: Any,
) -> Student:
    """A trainable copy of a model, which rounds where its integer program will.

    It takes the arguments of `compile`, and is on the model's own device. After training,
    compile it for the same target.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, Student):
        raise TypeError(f"expected a float nn.Module, got {type(model).__name__}")
    if not checked_target(target).has_integer or calibration is None:
        raise ValueError("prepare_qat needs an integer target and calibration data")
    validation = validation_of(model, validate, max_drop)
    model, chosen = trainable_copy(model, checked_options(**options))
    source = source_of(model, example_inputs, target, example_kwargs, variants, calibration, chosen)
    source = replace(source, for_training=True, validation=validation)
    return Student(pipeline.settled(source)).train()
