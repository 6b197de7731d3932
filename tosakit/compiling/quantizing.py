"""The passes from float IR to integer IR. They do nothing to a model that stays in float."""

import operator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

import quantizer
from partitioner import host_module
from quantizer import Grid, Quantizer
from tosa_ref import Node
from tosakit.compiling.batches import run_batches
from tosakit.compiling.compilation import Compilation
from tosakit.runtime.ports import Port

# How much of the calibration data each region keeps, to measure its error on.
_KEPT_BATCHES, _KEPT_BYTES = 4, 16 << 20


def calibrate(job: Compilation) -> None:
    """Stream the data through the whole model, so that each region sees its real inputs."""
    if not job.quantizes:
        return
    if job.variants:
        raise ValueError("variants cannot be quantized yet")
    policy, chosen = job.target.backend.policy(job.target), job.precision_by_name
    calibrators = []
    for part in job.parts:
        part.quantizer = Quantizer(part.graph, policy, chosen, part.region.state)
        part.graph = part.quantizer.graph
        calibrators.append(part.quantizer.calibrator())
        has_data = job.calibration is not None
        part.statistics = calibrators[-1].statistics if has_data else quantizer.Statistics()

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

    if job.calibration is not None:
        flat_model = host_module(job.partition, call).forward
        job.kept_calls = run_batches(flat_model, job.captured.signature, job.calibration)


def plan(job: Compilation) -> None:
    for part in job.parts if job.quantizes else ():
        part.plan = part.quantizer.plan(part.statistics)


def quantize(job: Compilation) -> None:
    for part in job.parts if job.quantizes else ():
        part.quantized = quantized = quantizer.build(part.plan)
        part.graph = graph = quantized.graph
        part.inputs = tuple(map(_on_grid, part.inputs, graph.inputs, quantized.inputs))
        part.outputs = tuple(map(_on_grid, part.outputs, graph.outputs, quantized.outputs))


def _on_grid(port: Port, node: Node, grid: Grid | None) -> Port:
    if grid is None:
        return port
    return replace(port, dtype=node.dtype.numpy, scale=grid.scale, zero_point=grid.zero_point)
