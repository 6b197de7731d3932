"""Joins the delegates and the host's operators into a program."""

import operator
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import fx

from lowering.frontend.capture import Captured
from lowering.frontend.origins import module_classes
from lowering.frontend.signature import Signature, TensorSpec
from partitioner import host_module
from tosa_ref import Array
from tosakit.compiling.claiming import fallbacks
from tosakit.compiling.debugging import naming_variant
from tosakit.compiling.error_report import KeptRegions
from tosakit.compiling.stages import Finished, Part, Shape, Source
from tosakit.compiling.widened_layers import narrowed_layers, widened_layers
from tosakit.program import Program
from tosakit.runtime.accuracy import Accuracy
from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import Delegate, add_delegate_call
from tosakit.runtime.ports import Port


def program_of(finished: Finished, keeps_regions: bool = True) -> Program:
    """`keeps_regions` lets the program give an error report, but copies the weights."""
    validation = finished.source.validation
    weight_copies: dict[int, Array] = {}
    widened, narrowed = widened_layers(finished), narrowed_layers(finished)

    def linked(shape: Shape, variants: dict[str, Program]) -> Program:
        contents = contents_of(finished.source, shape)
        contents = replace(contents, variants={name: v.contents for name, v in variants.items()})
        kept = KeptRegions(shape, weight_copies) if shape.quantizes and keeps_regions else None
        program = Program(contents, kept, variants)
        program.accuracy = shape.accuracy and replace(
            shape.accuracy, widened=list(widened), narrowed=dict(narrowed)
        )
        if validation and finished.score is not None:
            program.accuracy = replace(
                program.accuracy or Accuracy((), 0),
                score=finished.score,
                float_score=validation.float_score,
            )
        return program

    example, *others = finished.shapes
    variants = {}
    for shape in others:
        with naming_variant(shape.variant):
            variants[str(shape.variant)] = linked(shape, {})
    return linked(example, variants)


def contents_of(source: Source, shape: Shape) -> Contents:
    signature, parts, delegates = shape.captured.signature, shape.parts, list(shape.delegates)
    if source.options.integer_io:
        if not shape.quantizes or shape.partition.fallbacks or len(delegates) != 1:
            raise ValueError("integer_io needs a quantized model that is wholly delegated, as one")
        signature, delegates[0] = _with_integer_io(shape.captured, parts[0], delegates[0])

    def call(
        graph: fx.Graph, attributes: dict[str, Any], index: int, operands: list[fx.Node]
    ) -> list[fx.Node]:
        # Variables come last among the operator's operands and results.
        variables, count = parts[index].variables, len(parts[index].outputs)
        by_name = {port.name: x for port, x in zip(parts[index].inputs, operands)}
        ports = (*delegates[index].inputs, *delegates[index].variables)
        operands = [by_name[port.name] for port in ports]
        node = add_delegate_call(graph, attributes, index, delegates[index], operands)
        order = _moved_last(variables.values(), count)
        return [graph.call_function(operator.getitem, (node, order.index(i))) for i in range(count)]

    return Contents(
        source.target,
        signature,
        host_module(shape.partition, call),
        delegates,
        fallbacks(shape.partition),
        [part.region.place for part in parts],
        list(shape.builds) or [None] * len(delegates),
        classes=module_classes(shape.captured.graph),
    )


def _moved_last(positions: Iterable[int], count: int) -> list[int]:
    moved = list(positions)
    return [*(index for index in range(count) if index not in moved), *moved]


def _with_integer_io(
    captured: Captured, part: Part, delegate: Delegate
) -> tuple[Signature, Delegate]:
    """Callers give and get the integers of the model's ports. State stays as it is."""
    specs, region = captured.signature.tensors, part.region
    results = captured.results[: captured.signature.out_spec.num_leaves]
    names = {spec.name for spec in specs}
    names.update(region.graph.output_names[: sum(node in region.outputs for node in results)])

    ports = (*delegate.inputs, *delegate.outputs)
    if any(port.name in names and port.host_dtype.is_complex for port in ports):
        raise ValueError("integer_io cannot give a complex tensor's integers: use view_as_real")

    def given(port: Port) -> Port:
        is_scaled_float = port.scale is not None and port.host_dtype.is_floating_point
        return port.for_integers() if port.name in names and is_scaled_float else port

    inputs, outputs = tuple(map(given, delegate.inputs)), tuple(map(given, delegate.outputs))
    dtypes = {port.name: given(port).host_dtype for port in part.inputs}
    leaves = tuple(
        replace(spec, dtype=dtypes.get(spec.name, spec.dtype))
        if isinstance(spec, TensorSpec)
        else spec
        for spec in captured.signature.inputs
    )
    return replace(captured.signature, inputs=leaves), replace(
        delegate, inputs=inputs, outputs=outputs
    )
