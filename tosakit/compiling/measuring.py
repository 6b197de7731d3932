"""Measures a quantized program against its float model: as a whole now, by layer when asked."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from tosa_ref import Array, Graph, Op
from tosa_ref.ir.operators import CONSTANTS, CONVOLUTIONS
from tosakit.compiling.compilation import Compilation, Part
from tosakit.compiling.kept_calls import KeptCalls
from tosakit.compiling.layer_errors import layer_errors
from tosakit.runtime.accuracy import Accuracy, AccuracyWarning, ErrorReport
from tosakit.runtime.evaluation import Runner, compare, flat_runner

# Work is counted in multiply-accumulates. The budget is about a second of one core's time.
_WORK_BUDGET, _WORK_PER_ELEMENT, _WORK_PER_OPERATOR = 16e9, 100, 2e6
_MIN_CALLS, _MAX_CALLS = 4, 256


def measure(job: Compilation) -> None:
    """Compare the program with PyTorch's own run of the model, on some of the kept calls."""
    if job.kept_calls is None:
        return
    accuracy = job.accuracy or _accuracy(job, job.kept_calls)
    job.program.accuracy = replace(accuracy, widened=list(job.widened))


def _accuracy(job: Compilation, kept_calls: KeptCalls) -> Accuracy:
    work = sum(_work(part.quantized.source) for part in job.parts)
    count = min(max(int(_WORK_BUDGET / max(work, 1)), _MIN_CALLS, job.least_calls), _MAX_CALLS)
    quietly = warnings.catch_warnings(action="ignore", category=AccuracyWarning)
    with quietly, torch.random.fork_rng(devices=[]):
        return compare(job.program.contents, float_model(job), kept_calls.calls(count))


def float_model(job: Compilation) -> Runner:
    """The model as it was exported, run by PyTorch from its first state."""
    return flat_runner(job.reference or job.captured.module().forward, job.captured.signature)


def _work(graph: Graph) -> float:
    """Roughly what one run of a graph costs."""
    total = 0.0
    for node in graph.nodes:
        if node.op in CONSTANTS or node.results is not None:
            continue
        terms = 0
        if node.op == Op.MATMUL:
            terms = node.inputs[0].shape[-1]
        elif node.op in CONVOLUTIONS:
            terms = math.prod(node.inputs[1].shape) // node.shape[-1]
        total += _WORK_PER_OPERATOR + math.prod(node.shape) * (_WORK_PER_ELEMENT + terms)
    return total


class KeptForMeasuring:
    """Each region's float and integer graphs, and the few batches to compare them on."""

    def __init__(self, parts: Sequence[Part], copies: dict[int, Array]) -> None:
        self._regions = {
            i: (p.quantized, p.some_samples()) for i, p in enumerate(parts) if p.samples
        }
        for quantized, _ in self._regions.values():
            _copy_weights(quantized.source, copies)

    def error_report(self) -> ErrorReport:
        if not self._regions:
            raise ValueError("an error report needs calibration data: pass calibration=")
        layers = [
            replace(layer, delegate=index)
            for index, region in self._regions.items()
            for layer in layer_errors(*region)
        ]
        return ErrorReport(sorted(layers, key=lambda layer: layer.own_sqnr))


def _copy_weights(graph: Graph, copies: dict[int, Array]) -> None:
    """Constants are views of the model's tensors, which the user may go on to train or free."""
    for node in graph.nodes:
        if node.op == Op.CONST:
            node.attrs = {name: _copied(array, copies) for name, array in node.attrs.items()}


def _copied(array: Array, copies: dict[int, Array]) -> Array:
    """The same view, of a copy of the tensor's storage. Tied weights share one copy."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, torch.Tensor):
        return array
    storage = owner.untyped_storage()
    start = storage.data_ptr()
    if start not in copies:
        copies[start] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().copy()
    offset = array.ctypes.data - start
    return np.ndarray(array.shape, array.dtype, copies[start], offset, array.strides)
