"""Reports calibration data that cannot have shown what the model computes."""

import warnings

import numpy as np
import torch

from quantizer import CalibrationError
from tosa_ref import Node
from tosa_ref.ir.operators import CONVOLUTIONS, Op
from tosakit.compiling.compilation import Compilation
from tosakit.compiling.measuring import float_model
from tosakit.runtime.accuracy import AccuracyWarning


def check_calibration(job: Compilation) -> None:
    """Raise if the data is of no use."""
    if not job.kept_calls:
        return
    specs, zeros = job.captured.signature.tensors, _inputs_of_zeros(job)
    if zeros and len(zeros) == len(specs):
        raise CalibrationError(
            f"the calibration data for {', '.join(map(repr, zeros))} is all zeros, which shows no "
            "range: calibrate on real samples, or pass min_sqnr=None if accuracy does not matter"
        )
    sources = [node for part in job.parts for node in part.statistics.nan_sources]
    # NaN in a weight is not the data's fault, and is reported when the weight is quantized.
    if sources and not _has_nan_weights(sources[0]) and _gives_nan(job):
        raise CalibrationError(
            f"the model makes NaN from the calibration data, first in {_place(sources[0])}, and "
            "integers have no NaN: calibrate on inputs for which the model is defined"
        )


def warn_of_unseen_inputs(job: Compilation) -> None:
    """It is called by `compile`, whose caller is warned. A mask of zeros is no cause for doubt."""
    masks = {port.name for part in job.parts for port in part.inputs if port.holds_masks}
    for name in _inputs_of_zeros(job):
        if name not in masks:
            warnings.warn(
                f"the calibration data for {name!r} is all zeros, so other values of it may "
                "saturate: calibrate on typical ones",
                AccuracyWarning,
                stacklevel=3,
            )


def _inputs_of_zeros(job: Compilation) -> list[str]:
    """The model's float inputs that a delegate reads, and that never held anything but zero."""
    names = {spec.name for spec in job.captured.signature.tensors}
    zeros = []
    for part in job.parts:
        graph = part.quantizer.graph
        for node in graph.inputs:
            summary = part.statistics.summaries.get(node)
            if summary and node.name in names and node.dtype.is_float and graph.users[node]:
                zeros += [node.name] if not (summary.low or summary.high or summary.masked) else []
    return list(dict.fromkeys(zeros))


@torch.no_grad()
def _gives_nan(job: Compilation) -> bool:
    """Ask PyTorch, since a model may well make NaN and then leave it out, as `where` does."""
    assert job.kept_calls
    run = float_model(job)
    with torch.random.fork_rng(devices=[]):
        outputs = (output for tensors in job.kept_calls.calls() for output in run(tensors))
        return any(torch.is_tensor(output) and bool(output.isnan().any()) for output in outputs)


def _has_nan_weights(node: Node) -> bool:
    constants = (operand.array for operand in node.inputs if operand.op == Op.CONST)
    return node.op in CONVOLUTIONS and not all(np.isfinite(array).all() for array in constants)


def _place(node: Node) -> str:
    return next((f"{at.op} {at.module or at.node!r}" for at in node.origins), node.op)
