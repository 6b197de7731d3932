"""The pass that runs the float IR on the calibration data, and the recipe that follows from it."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx

from partitioner import host_module
from quantizer import Quantizer, Recipe, Statistics
from quantizer.calibration.pooling import Pool, state_grids
from quantizer.calibration.statistics import Calibrator
from quantizer.weights.reuse import with_weights_of
from tosa_ref import Array, Graph, Target
from tosakit.compiling.batches import Observer, run_batches
from tosakit.compiling.stages import Calibration, Part, Shape

# How much of the calibration data each region keeps, to measure its error on.
_KEPT_BATCHES, _KEPT_BYTES = 16, 40 << 20


class _Recorder:
    """Computes one region in float, and takes note of what it holds."""

    def __init__(self, part: Part, quantizer: Quantizer) -> None:
        self.part, self.quantizer = replace(part, graph=quantizer.graph), quantizer
        self.calibrator = quantizer.calibrator()
        self.samples: list[list[Array]] = []

    def run(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        arrays = [port.to_array(tensor) for port, tensor in zip(self.part.inputs, tensors)]
        kept, size = len(self.samples), sum(array.nbytes for array in arrays)
        if not kept or (kept < _KEPT_BATCHES and (kept + 1) * size < _KEPT_BYTES):
            self.samples.append([array.copy() for array in arrays])
        results = self.calibrator.run(arrays)
        return [port.to_tensor(result) for port, result in zip(self.part.outputs, results)]

    def calibration(self) -> Calibration:
        statistics = self.calibrator.statistics if self.samples else Statistics()
        return Calibration(self.quantizer, statistics, self.samples)


def calibrate(shapes: Sequence[Shape], data: Iterable[Any] | None) -> Sequence[Shape]:
    """Stream the data through the whole model, so that each region sees its real inputs."""
    if not shapes[0].quantizes:
        return shapes
    recorders: list[list[_Recorder]] = []
    for shape in shapes:
        earlier = [recorder.part.graph for own in recorders for recorder in own]
        recorders.append([_Recorder(p, _quantizer(shape, p, earlier)) for p in shape.parts])
    if data is not None:
        shapes = _run_data(shapes, recorders, data)
    return [
        replace(
            shape,
            parts=tuple(recorder.part for recorder in own),
            calibrations=tuple(recorder.calibration() for recorder in own),
        )
        for shape, own in zip(shapes, recorders)
    ]


def first_recipe(shapes: Sequence[Shape], target: Target) -> Recipe:
    """The user's widths, and one grid for each state that several shapes hand to each other."""
    widths = {name: choice for shape in shapes for name, choice in shape.widths.items()}
    holders = [
        (region.quantizer.graph, region.statistics, region.quantizer.buffers)
        for shape in (shapes if len(shapes) > 1 else ())
        for region in shape.calibrations
    ]
    return Recipe(widths, state=state_grids(holders, target))


def _quantizer(shape: Shape, part: Part, earlier: Sequence[Graph]) -> Quantizer:
    captured, region, state = shape.captured, part.region, shape.captured.signature.state
    names = dict(zip(captured.state_updates, state)) | dict(zip(captured.state_inputs, state))
    buffers = [names.get(host) for host in (*region.inputs, *region.outputs)]
    graph = with_weights_of(earlier, part.graph) if earlier else part.graph
    policy = part.target.backend.policy(part.target)
    return Quantizer(graph, policy, shape.widths, region.state, buffers)


def _run_data(
    shapes: Sequence[Shape], recorders: Sequence[Sequence[_Recorder]], data: Iterable[Any]
) -> list[Shape]:
    """The shapes with their kept calls. A call of any shape counts for all of them."""
    pool = Pool()
    for recorder in (recorder for own in recorders if len(shapes) > 1 for recorder in own):
        graph, region = recorder.part.graph, recorder.part.region
        ports = zip((*graph.inputs, *graph.outputs), (*region.inputs, *region.outputs))
        pool.join(graph, recorder.calibrator.statistics, {node: at.name for node, at in ports})
    observers = [
        Observer(shape.variant, shape.captured, _observing_model(shape, own))
        for shape, own in zip(shapes, recorders)
    ]
    kept = run_batches(observers, data)
    for shape, own in zip(shapes, recorders):
        for recorder in own:
            _allow_example(shape, recorder.part, recorder.calibrator)
            recorder.calibrator.finish()
    pool.spread()
    return [replace(shape, kept_calls=calls) for shape, calls in zip(shapes, kept)]


def _observing_model(shape: Shape, recorders: Sequence[_Recorder]) -> Callable[..., Any]:
    """The flat model, with each region computed by its recorder."""

    def observe_region(index: int, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return recorders[index].run(tensors)

    def call(graph: fx.Graph, _: Any, index: int, operands: list[fx.Node]) -> list[fx.Node]:
        node = graph.call_function(observe_region, (index, operands))
        count = len(shape.parts[index].outputs)
        return [graph.call_function(operator.getitem, (node, i)) for i in range(count)]

    return host_module(shape.partition, call).forward


def _allow_example(shape: Shape, part: Part, calibrator: Calibrator) -> None:
    """An integer port's limits follow from calibration, but let in the example and any byte."""
    examples = dict(zip(shape.captured.placeholders, shape.captured.examples or ()))
    for position, (port, source) in enumerate(zip(part.inputs, part.region.inputs)):
        if port.limits and port.host_dtype is torch.uint8:
            calibrator.allow(position, np.arange(256))
        elif port.limits and source in examples:
            calibrator.allow(position, port.to_array(examples[source]))
