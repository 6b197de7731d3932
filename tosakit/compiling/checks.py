"""Checks that the calibration data showed what the model computes, and that the result is good."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from quantizer import CalibrationError
from tosa_ref import Node
from tosa_ref.ir.operators import CONVOLUTIONS, Op
from tosakit.compiling.judging import judge, refusal
from tosakit.compiling.stages import Finished, Prepared, Shape, Source
from tosakit.program import Program
from tosakit.runtime.accuracy import AccuracyError, AccuracyWarning
from tosakit.runtime.evaluation import flat_runner
from tosakit.warning import warn


def check_calibration(prepared: Prepared) -> None:
    """Raise if the data is of no use."""
    source, example = prepared.source, prepared.shapes[0]
    if source.options.min_sqnr is not None and example.kept_calls:
        with _as_warning_if_asked(source):
            _require_useful_data(example)


def check_accuracy(finished: Finished, program: Program) -> None:
    """Hold a program to the user's own score, and each of its shapes to `min_sqnr`."""
    source, example = finished.source, finished.shapes[0]
    min_sqnr, validation = source.options.min_sqnr, source.validation
    if validation and validation.max_drop is not None and finished.score is not None:
        if validation.shortfall(finished.score) > 0:
            failure = (
                f"the program scores {finished.score:.4g} and the float model "
                f"{validation.float_score:.4g}, a drop of more than {validation.max_drop:g}"
            )
            raise refusal(program, failure, "max_drop=None")
        # The user's own score says more than our default limits do.
        min_sqnr = None if min_sqnr == "auto" else min_sqnr
    if min_sqnr is None or not example.quantizes:
        return
    _warn_of_unseen_inputs(example)
    for name, shape in [(None, program), *program.variants.items()]:
        with _as_warning_if_asked(source):
            try:
                judge(shape, min_sqnr, "" if name is None else f"variant {name!r}: ")
            except AccuracyError as error:
                error.program = program
                raise


@contextmanager
def _as_warning_if_asked(source: Source) -> Iterator[None]:
    try:
        yield
    except (AccuracyError, CalibrationError) as error:
        if not source.only_warns:
            raise
        warn(str(error), AccuracyWarning)


def _require_useful_data(shape: Shape) -> None:
    specs, zeros = shape.captured.signature.tensors, _inputs_of_zeros(shape)
    if zeros and len(zeros) == len(specs):
        raise CalibrationError(
            f"the calibration data for {', '.join(map(repr, zeros))} is all zeros, which shows no "
            "range: calibrate on real samples, or pass min_sqnr=None if accuracy does not matter"
        )
    sources = [node for region in shape.calibrations for node in region.statistics.nan_sources]
    # NaN in a weight is not the data's fault, and is reported when the weight is quantized.
    if sources and not _has_nan_weights(sources[0]) and _gives_nan(shape):
        raise CalibrationError(
            f"the model makes NaN from the calibration data, first in {_place(sources[0])}, and "
            "integers have no NaN: calibrate on inputs for which the model is defined"
        )


def _warn_of_unseen_inputs(shape: Shape) -> None:
    """A mask of zeros is no cause for doubt."""
    masks = {port.name for part in shape.parts for port in part.inputs if port.holds_masks}
    for name in _inputs_of_zeros(shape):
        if name not in masks:
            warn(
                f"the calibration data for {name!r} is all zeros, so other values of it may "
                "saturate: calibrate on typical ones",
                AccuracyWarning,
            )


def _inputs_of_zeros(shape: Shape) -> list[str]:
    """The model's float inputs that a delegate reads, and that never held anything but zero."""
    names = {spec.name for spec in shape.captured.signature.tensors}
    zeros = []
    for region in shape.calibrations:
        graph = region.quantizer.graph
        for node in graph.inputs:
            summary = region.statistics.summaries.get(node)
            if summary and node.name in names and node.dtype.is_float and graph.users[node]:
                zeros += [node.name] if not (summary.low or summary.high or summary.masked) else []
    return list(dict.fromkeys(zeros))


@torch.no_grad()
def _gives_nan(shape: Shape) -> bool:
    """Ask PyTorch, since a model may well make NaN and then leave it out, as `where` does."""
    assert shape.kept_calls and shape.trial_calls
    run = flat_runner(shape.trial_calls.model, shape.captured.signature)
    with torch.random.fork_rng(devices=[]):
        outputs = (output for call in shape.kept_calls.calls() for output in run(call.tensors))
        return any(torch.is_tensor(output) and bool(output.isnan().any()) for output in outputs)


def _has_nan_weights(node: Node) -> bool:
    constants = (operand.array for operand in node.inputs if operand.op == Op.CONST)
    return node.op in CONVOLUTIONS and not all(np.isfinite(array).all() for array in constants)


def _place(node: Node) -> str:
    return next((f"{at.op} {at.module or at.node!r}" for at in node.origins), node.op)
