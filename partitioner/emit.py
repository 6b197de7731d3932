"""From a region's float IR to its delegate."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from lowering import input_limits, legalize, narrowed, optimize, tidy
from lowering.build import rebuilt, transpose
from lowering.npu_tuning import tune
from partitioner.delegate import Delegate
from partitioner.plan import Region
from partitioner.ports import Port
from quantizer import Grid, Quantized
from tosa_ref import (
    Graph,
    Node,
    Target,
    Variable,
    make,
    objection,
    verify,
    write,
)
from tosa_ref.ir.operators import Op


@dataclass(frozen=True)
class Prepared:
    """A region's simplified float graph, whose integers are all int32, and its ports."""

    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


def prepare(region: Region, target: Target, nhwc: bool) -> Prepared:
    graph = region.graph
    # Images are the model's own 4-D floats, not its state and not what the host hands over.
    images_in = [
        nhwc and node.op == "placeholder" and i not in region.state and _is_image(value)
        for i, (node, value) in enumerate(zip(region.inputs, graph.inputs))
    ]
    images_out = [
        nhwc and any(user.op == "output" for user in node.users) and _is_image(value)
        if i not in region.state.values()
        else False
        for i, (node, value) in enumerate(zip(region.outputs, graph.outputs))
    ]
    graph = optimize(_with_nhwc(graph, images_in, images_out) if nhwc else graph)
    limits = input_limits(graph, target)
    read = [bool(graph.users[node]) or node in graph.outputs for node in graph.inputs]
    ranges = [limits.get(node) if used else None for node, used in zip(graph.inputs, read)]
    graph = narrowed(_with_bounds(graph, limits))

    def port(name: str, node: Node, host: torch.fx.Node, image: bool) -> Port:
        return Port(name, node.shape, node.dtype.numpy, host.meta["val"].dtype, nhwc=image)

    inputs = tuple(
        replace(port(node.name, node, host, image), limits=span and (int(span[0]), int(span[1])))
        for node, host, image, span in zip(graph.inputs, region.inputs, images_in, ranges)
    )
    outputs = tuple(map(port, graph.output_names, graph.outputs, region.outputs, images_out))
    return Prepared(graph, inputs, outputs)


def _is_image(node: Node) -> bool:
    return node.rank == 4 and node.dtype.is_float


def _with_bounds(graph: Graph, limits: dict[Node, tuple[float, float]]) -> Graph:
    return graph.mapped(
        lambda node, inputs: (
            replace(node, attrs={"bounds": limits[node]})
            if node in limits
            else rebuilt(node, inputs)
        )
    )


def _with_nhwc(graph: Graph, images_in: list[bool], images_out: list[bool]) -> Graph:
    ports = {
        node: replace(node, shape=tuple(node.shape[axis] for axis in (0, 2, 3, 1)))
        for node, image in zip(graph.inputs, images_in)
        if image
    }
    inner = graph.mapped(
        lambda node, inputs: (
            transpose(ports[node], (0, 3, 1, 2)) if node in ports else rebuilt(node, inputs)
        )
    )
    return Graph(
        tuple(ports.get(node, node) for node in graph.inputs),
        tuple(transpose(v, (0, 2, 3, 1)) if i else v for v, i in zip(inner.outputs, images_out)),
        graph.output_names,
    )


def emit(
    prepared: Prepared,
    quantized: Quantized | None,
    target: Target,
    state: dict[int, tuple[int, torch.Tensor]],
) -> tuple[Delegate, dict[int, int]]:
    """The delegate, and the pairs of input and output positions that became its variables.

    `state` gives, for each input that may become a variable, its output and its first value.
    """
    graph, inputs, outputs = prepared.graph, prepared.inputs, prepared.outputs
    if quantized:
        graph = quantized.graph
        inputs = tuple(map(_on_grid, inputs, graph.inputs, quantized.inputs))
        outputs = tuple(map(_on_grid, outputs, graph.outputs, quantized.outputs))
    graph = tune(tidy(legalize(graph, target), target), target)

    variables: dict[int, Variable] = {}
    for index, (_, first) in state.items() if "variable" in target.extensions else ():
        port = inputs[index]
        variable = Variable(port.name, graph.inputs[index].type, np.array(port.to_array(first)))
        if not objection(make(Op.VARIABLE_READ, variable=variable), target):
            variables[index] = variable
    pairs = {index: state[index][0] for index in variables}
    if variables:
        graph = _with_variables(graph, variables, pairs)
    verify(graph, target)
    delegate = Delegate(
        write(graph, target.version),
        tuple(port for index, port in enumerate(inputs) if index not in pairs),
        tuple(port for index, port in enumerate(outputs) if index not in pairs.values()),
        tuple(inputs[index] for index in pairs),
    )
    return delegate, pairs


def _on_grid(port: Port, node: Node, grid: Grid | None) -> Port:
    if grid is None:
        return port
    return replace(port, dtype=node.dtype.numpy, scale=grid.scale, zero_point=grid.zero_point)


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
