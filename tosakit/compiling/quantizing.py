"""The passes from float IR to integer IR. They do nothing to a model that stays in float."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import fx

import quantizer
from partitioner import host_module
from quantizer import Grid, Quantizer
from quantizer.calibration.statistics import Calibrator
from quantizer.sharing import Layers
from tosa_ref import Node
from tosakit.compiling.batches import Shape, run_batches
from tosakit.compiling.compilation import Compilation, Part
from tosakit.compiling.pooling import sharing_statistics
from tosakit.runtime.ports import Port

# How much of the calibration data each region keeps, to measure its error on.
_KEPT_BATCHES, _KEPT_BYTES = 16, 40 << 20


def calibrate(job: Compilation) -> None:
    """Stream the data through the whole model, so that each region sees its real inputs."""
    if not job.quantizes:
        return
    calibrators = [[_calibrator(member, part) for part in member.parts] for member in job.family]
    if job.calibration is None:
        return
    labels = ["the example", *(f"variant {name!r}" for name in job.variants)]
    shapes = [
        Shape(label, member.captured, _observing_model(member, own))
        for label, member, own in zip(labels, job.family, calibrators)
    ]
    with sharing_statistics(job):
        for member, kept in zip(job.family, run_batches(shapes, job.calibration)):
            member.kept_calls = kept
        for member, own in zip(job.family, calibrators):
            for part, calibrator in zip(member.parts, own):
                _allow_example(member, part, calibrator)
                calibrator.finish()
    job.after_calibration(job)


def _calibrator(job: Compilation, part: Part) -> Calibrator:
    policy = job.target.backend.policy(job.target)
    part.quantizer = Quantizer(part.graph, policy, job.precision_by_name, part.region.state)
    part.graph = part.quantizer.graph
    calibrator = part.quantizer.calibrator()
    part.statistics = quantizer.Statistics() if job.calibration is None else calibrator.statistics
    return calibrator


def _observing_model(job: Compilation, calibrators: list[Calibrator]) -> Callable[..., Any]:
    """The flat model, with each region computed in float by its calibrator."""

    def observe_region(index: int, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        part = job.parts[index]
        arrays = [port.to_array(tensor) for port, tensor in zip(part.inputs, tensors)]
        kept, size = len(part.samples), sum(array.nbytes for array in arrays)
        if not kept or (kept < _KEPT_BATCHES and (kept + 1) * size < _KEPT_BYTES):
            part.samples.append([array.copy() for array in arrays])
        results = calibrators[index].run(arrays)
        return [port.to_tensor(result) for port, result in zip(part.outputs, results)]

    def call(graph: fx.Graph, _: Any, index: int, operands: list[fx.Node]) -> list[fx.Node]:
        node = graph.call_function(observe_region, (index, operands))
        count = len(job.parts[index].outputs)
        return [graph.call_function(operator.getitem, (node, i)) for i in range(count)]

    return host_module(job.partition, call).forward


def _allow_example(job: Compilation, part: Part, calibrator: Calibrator) -> None:
    """An integer port's limits follow from calibration, but let in the example and any byte."""
    examples = dict(zip(job.captured.placeholders, job.captured.examples or ()))
    for position, (port, source) in enumerate(zip(part.inputs, part.region.inputs)):
        if port.limits and port.host_dtype is torch.uint8:
            calibrator.allow(position, np.arange(256))
        elif port.limits and source in examples:
            calibrator.allow(position, port.to_array(examples[source]))


def plan(job: Compilation) -> None:
    for part in job.parts if job.quantizes else ():
        part.plan = part.quantizer.plan(part.statistics, widened=job.wide_parts)


def quantize(job: Compilation) -> None:
    """Build the example's graphs, and then each variant's to match those built before it."""
    if not job.quantizes:
        return
    layers = Layers()
    for part in (part for member in job.family for part in member.parts):
        if not any(part is own for own in job.parts):
            layers.lead(part.quantizer, part.rounded_weights)
            part.plan = part.quantizer.plan(part.statistics, widened=job.wide_parts)
        part.quantized = quantized = quantizer.build(part.plan, rounded=part.rounded_weights)
        if job.variants:
            layers.add(quantized, part.rounded_weights)
        part.graph = graph = quantized.graph
        part.inputs = tuple(map(_on_grid, part.inputs, graph.inputs, quantized.inputs))
        part.inputs = tuple(map(_limited, part.inputs, quantized.limits))
        masks = part.plan.ranges.mask_magnitudes
        part.inputs = tuple(
            replace(port, holds_masks=node in masks)
            for port, node in zip(part.inputs, quantized.source.inputs)
        )
        part.outputs = tuple(map(_on_grid, part.outputs, graph.outputs, quantized.outputs))


def _limited(port: Port, limits: tuple[float, float] | None) -> Port:
    return replace(port, limits=(int(limits[0]), int(limits[1]))) if limits else port


def _on_grid(port: Port, node: Node, grid: Grid | None) -> Port:
    if grid is None:
        return port
    return replace(port, dtype=node.dtype.numpy, scale=grid.scale, zero_point=grid.zero_point)
