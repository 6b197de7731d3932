"""Measures a quantized program against its float model."""

import math
import warnings
from dataclasses import replace

import torch

from tosa_ref import Graph, Op
from tosa_ref.ir.operators import CONSTANTS, CONVOLUTIONS
from tosakit.compiling.linking import contents_of
from tosakit.compiling.stages import Shape, Source, Trace
from tosakit.runtime.accuracy import AccuracyWarning
from tosakit.runtime.evaluation import Runner, compare, flat_runner

# Work is counted in multiply-accumulates. The budget is about a second of one core's time.
_WORK_BUDGET, _WORK_PER_ELEMENT, _WORK_PER_OPERATOR = 16e9, 100, 2e6
_MIN_CALLS, _MAX_CALLS = 4, 256


def measure(source: Source, shape: Shape, least_calls: int) -> Shape:
    """Compare the program with PyTorch's own run of the model, on some of the kept calls."""
    if shape.accuracy or shape.kept_calls is None:
        return shape
    work = sum(_work(quantized.source) for quantized in shape.quantized)
    count = min(max(int(_WORK_BUDGET / max(work, 1)), _MIN_CALLS, least_calls), _MAX_CALLS)
    contents, calls = contents_of(source, shape), shape.kept_calls.calls(count)
    quietly = warnings.catch_warnings(action="ignore", category=AccuracyWarning)
    with quietly, torch.random.fork_rng(devices=[]):
        return replace(shape, accuracy=compare(contents, float_model(shape.trace), calls))


def float_model(trace: Trace) -> Runner:
    """The model as it was exported, run by PyTorch from its first state."""
    return flat_runner(trace.reference or trace.captured.module().forward, trace.captured.signature)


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
