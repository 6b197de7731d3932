"""The passes from a region's IR to its file, and to the device's own form of that."""

import numpy as np

import lowering
import tosa_ref
from lowering.build import rebuilt
from tosa_ref import Graph, Op, Variable, make, objection
from tosakit.compiling.compilation import Compilation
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
        tosa_ref.verify(part.graph, job.target)
        updates = part.variables.values()
        part.delegate = Delegate(
            tosa_ref.write(part.graph, job.target.version),
            tuple(port for index, port in enumerate(part.inputs) if index not in part.variables),
            tuple(port for index, port in enumerate(part.outputs) if index not in updates),
            tuple(part.inputs[index] for index in part.variables),
        )


def build(job: Compilation) -> None:
    for part in job.parts:
        part.build = job.target.backend.build(part.delegate)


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
