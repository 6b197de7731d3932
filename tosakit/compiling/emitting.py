"""The passes from a region's IR to its file, and to the device's own form of that."""

from dataclasses import replace

import numpy as np
import torch

import lowering
import tosa_ref
from lowering.build import rebuilt
from tosa_ref import Array, Graph, Op, Variable, make, objection
from tosakit.backends import BuildError, Refusal
from tosakit.compiling.compilation import Compilation, Part
from tosakit.runtime.delegate import Delegate


def legalize(job: Compilation) -> None:
    for part in job.parts:
        legal = lowering.legalize(part.graph, job.target, job.target.backend.substitute)
        part.graph = lowering.tidy(legal, job.target)


def tune(job: Compilation) -> None:
    for part in job.parts:
        part.graph = job.target.backend.tune(part.graph, job.target)


def declare_variables(job: Compilation) -> None:
    """State becomes TOSA variables where the target has them, in the state's type."""
    captured = job.captured
    first_values = dict(
        zip(captured.placeholders[::-1], [*captured.signature.state.values()][::-1])
    )
    for part in job.parts if "variable" in job.target.extensions else ():
        variables: dict[int, Variable] = {}
        for index, update in part.region.state.items():
            port, first = part.inputs[index], first_values[part.region.inputs[index]]
            initial = np.array(port.to_array(first))
            variable = Variable(port.name, part.graph.inputs[index].type, initial)
            if not objection(make(Op.VARIABLE_READ, variable=variable), job.target):
                variables[index], part.variables[index] = variable, update
        if variables:
            part.graph = _with_variables(part.graph, variables, part.variables)


def write(job: Compilation) -> None:
    for part in job.parts:
        graph = part.graph
        if not job.target.backend.keeps_unread_inputs:
            graph = replace(graph, inputs=graph.read_inputs)
        if job.quantizes and part.quantized not in part.files:
            part.files[part.quantized] = _verified_file(graph, job)
        inputs, updates = {node.name for node in graph.inputs}, part.variables.values()
        part.delegate = Delegate(
            part.files[part.quantized] if job.quantizes else _verified_file(graph, job),
            tuple(port for port in part.inputs if port.name in inputs),
            tuple(port for index, port in enumerate(part.outputs) if index not in updates),
            tuple(part.inputs[index] for index in part.variables),
        )


def _verified_file(graph: Graph, job: Compilation) -> bytes:
    tosa_ref.verify(graph, job.target)
    return tosa_ref.write(graph, job.target.version)


def build(job: Compilation) -> None:
    """Raises `Refusal`, after adding its culprit to the vetoes, if the back end does."""
    for part in job.parts:
        read = {port.name for port in part.delegate.inputs}
        pairs = ((part.inputs[i].name, part.outputs[j].name) for i, j in part.region.state.items())
        state = {source: update for source, update in pairs if source in read}
        try:
            part.delegate, part.build = job.target.backend.build_and_check(
                part.delegate, _samples(job, part), state
            )
        except Refusal as refusal:
            names = (origin.node for origin in refusal.culprits if origin.node not in job.vetoes)
            if (culprit := next(names, None)) is None:
                raise BuildError(str(refusal)) from None
            job.vetoes[culprit] = str(refusal)
            raise


def _samples(job: Compilation, part: Part) -> list[dict[str, Array]]:
    """A file's inputs for the first calibration batch, or else for the example, if known."""
    examples = dict(zip(job.captured.placeholders, job.captured.examples or ()))
    if part.samples:
        floats = zip(part.quantized.inputs, part.samples[0])
        arrays = [np.array(grid.quantize(array) if grid else array) for grid, array in floats]
    elif all(node in examples for node in part.region.inputs):
        given = zip(part.inputs, part.region.inputs)
        arrays = [port.to_array(_without_nan(examples[node])) for port, node in given]
    else:
        return []
    return [{p.name: array for p, array in zip(part.inputs, arrays) if p in part.delegate.inputs}]


def _without_nan(tensor: torch.Tensor) -> torch.Tensor:
    # PyTorch has no `nan_to_num` for 8-bit floats.
    return tensor.float().nan_to_num().to(tensor.dtype) if tensor.is_floating_point() else tensor


def _with_variables(graph: Graph, variables: dict[int, Variable], pairs: dict[int, int]) -> Graph:
    reads = {graph.inputs[i]: make(Op.VARIABLE_READ, variable=v) for i, v in variables.items()}
    inner = graph.mapped(lambda node, inputs: reads.get(node) or rebuilt(node, inputs))
    writes = [
        make(Op.VARIABLE_WRITE, inner.outputs[pairs[i]], variable=v) for i, v in variables.items()
    ]
    kept = [index for index in range(len(graph.outputs)) if index not in pairs.values()]
    return Graph(
        tuple(node for node in graph.inputs if node not in reads),
        tuple(inner.outputs[index] for index in kept),
        tuple(graph.output_names[index] for index in kept),
        # Every read comes before any write.
        (*reads.values(), *writes),
    )
