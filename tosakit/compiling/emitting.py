"""The passes from a region's IR to its file, and to the device's own form of that."""

from dataclasses import replace

import numpy as np
import torch

import lowering
import tosa_ref
from lowering.build import rebuilt
from tosa_ref import Array, Graph, Op, Variable, make, objection
from tosakit.backends import Build, BuildError, Refusal
from tosakit.compiling.stages import Part, Shape
from tosakit.runtime.delegate import Delegate
from tosakit.runtime.ports import Port


class Veto(BuildError):
    """A build has refused a node, so the model must be partitioned again without it."""

    def __init__(self, variant: str | None, node: str, reason: str) -> None:
        super().__init__(reason)
        self.variant, self.node, self.reason = variant, node, reason


def legalize(shape: Shape) -> Shape:
    def legal(part: Part) -> Part:
        graph = lowering.legalize(part.graph, part.target, part.target.backend.substitute)
        return replace(part, graph=lowering.tidy(graph, part.target))

    return replace(shape, parts=tuple(map(legal, shape.parts)))


def tune(shape: Shape) -> Shape:
    parts = (replace(p, graph=p.target.backend.tune(p.graph, p.target)) for p in shape.parts)
    return replace(shape, parts=tuple(parts))


def declare_variables(shape: Shape) -> Shape:
    """State becomes TOSA variables where the target has them, in the state's type."""
    captured = shape.captured
    first_values = dict(zip(captured.state_inputs, captured.signature.state.values()))

    def declared(part: Part) -> Part:
        variables: dict[int, Variable] = {}
        for index in part.region.state if "variable" in part.target.extensions else ():
            port, first = part.inputs[index], first_values[part.region.inputs[index]]
            initial = np.array(port.to_array(first))
            variable = Variable(port.name, part.graph.inputs[index].type, initial)
            if not objection(make(Op.VARIABLE_READ, variable=variable), part.target):
                variables[index] = variable
        if not variables:
            return part
        updates = {index: part.region.state[index] for index in variables}
        graph = _with_variables(part.graph, variables, updates)
        return replace(part, graph=graph, variables=updates)

    return replace(shape, parts=tuple(map(declared, shape.parts)))


def write(shape: Shape) -> Shape:
    return replace(shape, delegates=tuple(map(_written, shape.parts)))


def _written(part: Part) -> Delegate:
    graph = part.graph
    if not part.target.backend.keeps_unread_inputs:
        graph = replace(graph, inputs=graph.read_inputs)
    tosa_ref.verify(graph, part.target)
    inputs, updates = {node.name for node in graph.inputs}, part.variables.values()
    return Delegate(
        tosa_ref.write(graph, part.target.version),
        tuple(port for port in part.inputs if port.name in inputs),
        tuple(port for index, port in enumerate(part.outputs) if index not in updates),
        tuple(_variable(part.inputs[i], part.outputs[j]) for i, j in part.variables.items()),
    )


def _variable(before: Port, after: Port) -> Port:
    return replace(before, saturates_at=after.saturates_at, state=after.state)


def build(shape: Shape) -> Shape:
    built = [_built(shape, index) for index in range(len(shape.parts))]
    return replace(shape, delegates=tuple(d for d, _ in built), builds=tuple(b for _, b in built))


def _built(shape: Shape, index: int) -> tuple[Delegate, Build | None]:
    part, delegate = shape.parts[index], shape.delegates[index]
    read = {port.name for port in delegate.inputs}
    pairs = ((part.inputs[i].name, part.outputs[j].name) for i, j in part.region.state.items())
    state = {source: update for source, update in pairs if source in read}
    try:
        return part.target.backend.build_and_check(delegate, _samples(shape, index), state)
    except Refusal as refusal:
        names = (at.node for at in refusal.culprits if at.node not in shape.trace.vetoes)
        if (culprit := next(names, None)) is None:
            raise BuildError(str(refusal)) from None
        raise Veto(shape.variant, culprit, str(refusal)) from None


def _samples(shape: Shape, index: int) -> list[dict[str, Array]]:
    """A file's inputs for the first calibration batch, or else for the example, if known."""
    part, read = shape.parts[index], shape.delegates[index].inputs
    examples = dict(zip(shape.captured.placeholders, shape.captured.examples or ()))
    if shape.kept_calls:
        floats = zip(shape.quantized[index].inputs, shape.calibrations[index].samples[0])
        arrays = [np.array(grid.quantize(array) if grid else array) for grid, array in floats]
    elif all(node in examples for node in part.region.inputs):
        given = zip(part.inputs, part.region.inputs)
        arrays = [port.to_array(_without_nan(examples[node])) for port, node in given]
    else:
        return []
    return [{port.name: array for port, array in zip(part.inputs, arrays) if port in read}]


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
