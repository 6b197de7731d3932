"""The pass that runs the float IR on the calibration data, and the recipe that follows from it."""

import heapq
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
from quantizer.calibration.statistics import Calibrator, Use
from quantizer.weights.reuse import with_weights_of
from tosa_ref import Array, Graph, Target
from tosakit.compiling.stages import Calibration, Part, Shape
from tosakit.data.batches import MIN_CALLS_TO_HOLD_BACK, Observer, run_batches
from tosakit.data.derived_calls import later_calls, opposite_calls, signals_of, varied_calls
from tosakit.data.kept_calls import Call, KeptCalls, spread_priority
from tosakit.data.labelled_calls import TrialCalls, affordable_calls

# How much of the calibration data each region keeps, to estimate its errors on.
_KEPT_SAMPLES, _KEPT_BYTES = 16, 40 << 20
# Of each kind, there is one varied call for this many that are held back.
_CALLS_PER_VARIED_CALL = 4


class _Samples:
    """A region's inputs on a few calls, spread over all that it is shown."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, list[Array]]] = []
        self._seen = 0

    def add(self, arrays: Sequence[Array]) -> None:
        # The flat model writes to no tensor, so a sample can share memory with its kept call.
        heapq.heappush(self._heap, (spread_priority(self._seen), list(arrays)))
        self._seen += 1
        fitting = _KEPT_BYTES // max(sum(array.nbytes for array in arrays), 1)
        if len(self._heap) > max(min(_KEPT_SAMPLES, fitting), 1):
            heapq.heappop(self._heap)

    def take(self) -> list[list[Array]]:
        """The samples so far. Any few in a row are spread too."""
        heap, self._heap, self._seen = self._heap, [], 0
        return [arrays for _, arrays in sorted(heap, key=lambda entry: -entry[0])]


class _Recorder:
    """Computes one region in float, and takes note of what it holds."""

    def __init__(self, part: Part, quantizer: Quantizer) -> None:
        self.part, self.quantizer = replace(part, graph=quantizer.graph), quantizer
        self.calibrator = quantizer.calibrator()
        self.samples, self.derived = _Samples(), _Samples()
        self.derived_samples: dict[str, list[list[Array]]] = {}

    def run(self, tensors: list[torch.Tensor], use: Use) -> list[torch.Tensor]:
        arrays = [port.to_array(tensor) for port, tensor in zip(self.part.inputs, tensors)]
        if use is not Use.HELD_BACK:
            (self.samples if use is Use.FITTED else self.derived).add(arrays)
        results = self.calibrator.run(arrays, use)
        return [port.to_tensor(result) for port, result in zip(self.part.outputs, results)]

    def calibration(self) -> Calibration:
        samples = self.samples.take()
        statistics = self.calibrator.statistics if samples else Statistics()
        return Calibration(self.quantizer, statistics, samples, self.derived_samples)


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
    calibrated = list(map(_with_trial_calls, shapes, observers, recorders, kept))
    pool.spread()
    return calibrated


@torch.no_grad()
def _with_trial_calls(
    shape: Shape, observer: Observer, recorders: Sequence[_Recorder], kept: KeptCalls
) -> Shape:
    """Choose the calls that will judge programs, and make room for those that are derived."""
    graphs = [recorder.part.graph for recorder in recorders]
    count, is_quick = affordable_calls(graphs, kept.signature)
    model = shape.trace.reference or shape.captured.module().forward
    derived: dict[str, list[Call]] = {}
    opposite: list[Call] = []
    # A loop might never end on an input that the data did not have.
    has_subgraphs = any(isinstance(v, fx.GraphModule) for v in shape.captured.attributes.values())
    if kept.seen >= MIN_CALLS_TO_HOLD_BACK and not has_subgraphs:
        signals = signals_of(kept)
        derived = varied_calls(kept, signals, count // _CALLS_PER_VARIED_CALL)
        derived["later"] = later_calls(kept, model, count)
        opposite = opposite_calls(kept, signals, count)
    for kind, calls in list(derived.items()):
        state = list(kept.signature.state.values())
        try:
            for call in calls:
                use = Use.LATER if kind == "later" else Use.VARIED
                state = observer.run(replace(call, state=call.state or state), use)
        except (ValueError, IndexError, RuntimeError):  # The model is not defined on such inputs.
            calls.clear()
        for recorder in recorders:
            recorder.derived_samples[kind] = recorder.derived.take()
    held_back, fitted = kept.for_judging(count), kept.fitted_beside(count)
    trial_calls = TrialCalls(model, kept.signature, held_back, derived, opposite, fitted)
    return replace(shape, kept_calls=kept, trial_calls=trial_calls, is_quick=is_quick)


def _observing_model(shape: Shape, recorders: Sequence[_Recorder]) -> Callable[..., Any]:
    """The flat model, with each region computed by its recorder."""
    current = Use.FITTED

    def observe(tensors: Sequence[torch.Tensor], use: Use) -> Any:
        nonlocal current
        current = use
        return module.forward(*tensors)

    def observe_region(index: int, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return recorders[index].run(tensors, current)

    def call(graph: fx.Graph, _: Any, index: int, operands: list[fx.Node]) -> list[fx.Node]:
        node = graph.call_function(observe_region, (index, operands))
        count = len(shape.parts[index].outputs)
        return [graph.call_function(operator.getitem, (node, i)) for i in range(count)]

    module = host_module(shape.partition, call)
    return observe


def _allow_example(shape: Shape, part: Part, calibrator: Calibrator) -> None:
    """An integer port's limits follow from calibration, but let in the example and any byte."""
    examples = dict(zip(shape.captured.placeholders, shape.captured.examples or ()))
    for position, (port, source) in enumerate(zip(part.inputs, part.region.inputs)):
        if port.limits and port.host_dtype is torch.uint8:
            calibrator.allow(position, np.arange(256))
        elif port.limits and source in examples:
            calibrator.allow(position, port.to_array(examples[source]))
