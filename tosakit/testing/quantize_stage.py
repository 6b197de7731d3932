"""The work of the tester's quantize stage, and what it leaves for the later ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lowering.frontend.exporting import export
from lowering.frontend.functionalize import functional
from tosakit import pipeline
from tosakit.backends import Target
from tosakit.compiling.claiming import capture
from tosakit.compiling.judging import MinSqnr
from tosakit.compiling.options import Options
from tosakit.compiling.stages import Export, Finished, Shape, Source
from tosakit.testing.quantization import TOSAQuantizer
from tosakit.testing.quantized_graph import quantized_graph
from tosakit.testing.rounding import RoundingModel
from tosakit.testing.smallest_scales import SmallestScales
from tosakit.testing.stage_objects import Quantize
from tosakit.training.copying import trainable_copy
from tosakit.training.student import Student


@dataclass
class Quantization:
    """What the quantize stage did."""

    quantizer: TOSAQuantizer
    finished: Finished
    shape: Shape
    """That of the float model, even if `finished` was made from the quantized graph."""
    batches: list[Any]
    float_graph: fx.Graph
    graph: fx.GraphModule
    smallest_scales: SmallestScales
    edited: bool = False

    @cached_property
    def rounding(self) -> RoundingModel:
        return RoundingModel(self.shape, self.batches, self.smallest_scales)

    def for_flat_model(self) -> Quantize:
        """The same data, and the setting of the whole model, for a graph that has no modules."""
        return Quantize(
            None, self.quantizer.global_config, calibration_samples=self.rounding.batches
        )


def quantize(
    model: torch.nn.Module,
    example: Sequence[Any],
    target: Target,
    settings: Quantize,
    calibration: list[Any] | None,
    min_sqnr: MinSqnr,
) -> Quantization:
    quantizer, batches = settings.quantizer, [example] if calibration is None else calibration
    # A float target gets the quantized graph itself, and computes its rounding in float.
    integer = "TOSA-1.0+INT" if target.version == "1.0" else "TOSA-0.80+BI"
    target = Target.parse(target if target.has_integer else integer)
    options = Options(precision=quantizer.precision(), min_sqnr=min_sqnr)

    def traced(module: torch.nn.Module) -> tuple[fx.Graph, ExportedProgram, Source]:
        exported, _ = functional(whole := export(module, tuple(example)))
        traces = capture([Export(exported)])
        # Calibrated on its example alone, a program need serve no other input.
        source = Source(traces, target, options, batches, module, only_warns=calibration is None)
        return whole.graph, exported, source

    if settings.is_qat or quantizer.is_qat:
        *_, untrained = traced(trainable_copy(model, options)[0])
        student = Student(pipeline.settled(replace(untrained, for_training=True))).eval()
        float_graph, exported, source = traced(student.model)
        source = student.trained_source(source)
    else:
        float_graph, exported, source = traced(model)
    finished = pipeline.settled(source)
    (shape,) = finished.shapes
    graph = quantized_graph(exported, shape)
    smallest = quantizer.smallest_scales(shape.captured.graph, model)
    if smallest.raise_scales_in(graph):
        # The graph now has other scales than the draft, so it is compiled as one that brings them.
        *_, with_scales = traced(graph)
        finished = pipeline.settled(replace(with_scales, model=model))
    return Quantization(quantizer, finished, shape, batches, float_graph, graph, smallest)
