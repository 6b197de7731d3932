"""The pass that simplifies each region's float IR, and gives it ports."""

from dataclasses import replace

from torch import fx

import lowering
from lowering.build import rebuilt, transpose
from lowering.passes.integers import input_limits, narrowed
from quantizer import precision_of, simplify_for_integers
from quantizer.weights.clusters import with_cluster_scales
from tosa_ref import Graph, Node
from tosakit.compiling.compilation import Compilation, Part
from tosakit.compiling.input_folding import fold_normalization
from tosakit.compiling.port_grids import pin_ports
from tosakit.runtime.ports import Port


def simplify_for_quantizing(job: Compilation) -> None:
    chosen = job.precision_by_name
    for part in job.parts if job.quantizes else ():
        part.graph = simplify_for_integers(
            part.graph, lambda node: precision_of(node, chosen).bits == "float"
        )
        if not job.for_training:
            part.graph = with_cluster_scales(part.graph, lambda node: precision_of(node, chosen))
    pin_ports(job)


def optimize(job: Compilation) -> None:
    for part in job.parts:
        images_in, images_out = _images(part) if job.options.nhwc_io else ((), ())
        graph = lowering.optimize(_with_nhwc(part.graph, images_in, images_out))
        graph = fold_normalization(graph) if job.quantizes else graph
        limits = input_limits(graph, job.target)
        read = {node for node in graph.inputs if graph.users[node] or node in graph.outputs}
        ranges = [limits.get(node) if node in read else None for node in graph.inputs]
        part.graph = graph = narrowed(_with_bounds(graph, limits))
        part.inputs = tuple(
            _port(node.name, node, host, index in images_in, ranges[index])
            for index, (node, host) in enumerate(zip(graph.inputs, part.region.inputs))
        )
        part.outputs = tuple(
            _port(graph.output_names[index], node, host, index in images_out)
            for index, (node, host) in enumerate(zip(graph.outputs, part.region.outputs))
        )


def _port(
    name: str, node: Node, host: fx.Node, nhwc: bool, limits: tuple[float, float] | None = None
) -> Port:
    whole = limits and (int(limits[0]), int(limits[1]))
    return Port(name, node.shape, node.dtype.numpy, host.meta["val"].dtype, limits=whole, nhwc=nhwc)


def _images(part: Part) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The positions of the model's own 4-D floats: not its state, nor what the host hands over."""
    region, graph = part.region, part.graph
    inputs = tuple(
        index
        for index, (host, node) in enumerate(zip(region.inputs, graph.inputs))
        if _is_image(node, host) and host.op == "placeholder" and index not in region.state
        if host.meta["val"].is_floating_point()
    )
    outputs = tuple(
        index
        for index, (host, node) in enumerate(zip(region.outputs, graph.outputs))
        if _is_image(node, host) and index not in region.state.values()
        if any(user.op == "output" for user in host.users)
    )
    return inputs, outputs


def _is_image(node: Node, host: fx.Node) -> bool:
    return node.rank == 4 and node.dtype.is_float and not host.meta["val"].is_complex()


def _with_bounds(graph: Graph, limits: dict[Node, tuple[float, float]]) -> Graph:
    return graph.mapped(
        lambda node, inputs: (
            replace(node, attrs={"bounds": limits[node]})
            if node in limits
            else rebuilt(node, inputs)
        )
    )


def _with_nhwc(graph: Graph, images_in: tuple[int, ...], images_out: tuple[int, ...]) -> Graph:
    if not images_in and not images_out:
        return graph
    ports = {
        node: replace(node, shape=tuple(node.shape[axis] for axis in (0, 2, 3, 1)))
        for node in (graph.inputs[index] for index in images_in)
    }
    inner = graph.mapped(
        lambda node, inputs: (
            transpose(ports[node], (0, 3, 1, 2)) if node in ports else rebuilt(node, inputs)
        )
    )
    outputs = tuple(
        transpose(node, (0, 2, 3, 1)) if index in images_out else node
        for index, node in enumerate(inner.outputs)
    )
    return Graph(tuple(ports.get(node, node) for node in graph.inputs), outputs, graph.output_names)
