"""The passes that simplify each region's float IR, and give it ports."""

from dataclasses import replace
from functools import partial

from torch import fx

import lowering
from lowering.build import rebuilt, transpose
from lowering.passes.integers import input_limits, narrowed
from quantizer import precision_of, simplify_for_integers
from quantizer.weights.clusters import with_cluster_scales
from tosa_ref import Graph, Node
from tosakit.compiling.input_folding import fold_into_first_layers
from tosakit.compiling.options import Options
from tosakit.compiling.port_grids import fixed_grids, with_pinned_ports
from tosakit.compiling.stages import Part, Shape, Source
from tosakit.runtime.ports import Port


def simplify(source: Source, shape: Shape) -> Shape:
    """Give a model that will be quantized the forms and the fixed scales that integers need."""
    if not shape.quantizes:
        if source.options.port_scales:
            raise ValueError(
                f"port_scales is for quantized models, and this is float in {source.target}"
            )
        return shape
    precision = partial(precision_of, chosen=shape.widths)
    fixed = fixed_grids(shape, source.options.port_scales)

    def simplified(part: Part) -> Part:
        graph = simplify_for_integers(part.graph, lambda node: precision(node).bits == "float")
        graph = graph if source.for_training else with_cluster_scales(graph, precision)
        return replace(part, graph=with_pinned_ports(graph, part.region, fixed))

    return replace(shape, parts=tuple(map(simplified, shape.parts)))


def optimize(options: Options, shape: Shape) -> Shape:
    parts = (_optimized(part, options.nhwc_io, shape.quantizes) for part in shape.parts)
    return replace(shape, parts=tuple(parts))


def _optimized(part: Part, nhwc_io: bool, quantizes: bool) -> Part:
    images_in, images_out = _images(part) if nhwc_io else ((), ())
    graph = lowering.optimize(_with_nhwc(part.graph, images_in, images_out))
    graph = fold_into_first_layers(graph) if quantizes else graph
    limits, read = input_limits(graph, part.target), set(graph.read_inputs)
    ranges = [limits.get(node) if node in read else None for node in graph.inputs]
    graph = narrowed(_with_bounds(graph, limits))
    inputs = tuple(
        _port(node.name, node, host, index in images_in, ranges[index])
        for index, (node, host) in enumerate(zip(graph.inputs, part.region.inputs))
    )
    outputs = tuple(
        _port(graph.output_names[index], node, host, index in images_out)
        for index, (node, host) in enumerate(zip(graph.outputs, part.region.outputs))
    )
    return replace(part, graph=graph, inputs=inputs, outputs=outputs)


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
            replace(node, attrs={**node.attrs, "bounds": limits[node]})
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
