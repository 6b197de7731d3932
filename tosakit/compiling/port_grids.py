"""Ports whose scale is known before calibration: frames, samples, and those that the user fixes.

An 8-bit frame or a fixed scale becomes a PIN beside the port, so the quantizer treats it as a scale
that the model brought. Int16 samples become a marked float input, which it may round further.
"""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import fx

from lowering.build import rebuilt
from lowering.composites import Composite
from partitioner import Region
from quantizer.planning.samples import SAMPLES
from tosa_ref import DType, Graph, Node, Op, const, make, ordered
from tosa_ref.ir.operators import ELEMENTWISE, INDEXING, MOVEMENT
from tosakit.compiling.options import PortScales
from tosakit.compiling.stages import Shape


class _Grid(NamedTuple):
    scale: float
    zero_point: int
    low: int
    high: int


_FRAME_GRIDS = {torch.uint8: _Grid(1.0, 0, 0, 255), torch.int8: _Grid(1.0, 0, -128, 127)}


def fixed_grids(shape: Shape, port_scales: PortScales) -> dict[fx.Node, _Grid]:
    captured, regions = shape.captured, [part.region for part in shape.parts]
    signature = captured.signature
    nodes = {node.name: node for node in captured.placeholders[: len(signature.tensors)]}
    results = captured.results[: signature.out_spec.num_leaves]
    nodes = {f"output_{index}": node for index, node in enumerate(results)} | nodes
    ports = {node for region in regions for node in (*region.inputs, *region.outputs)}
    known = {
        name: node
        for name, node in nodes.items()
        if isinstance(node, fx.Node) and node in ports and node.meta["val"].is_floating_point()
    }
    if unknown := [name for name in port_scales if name not in known]:
        raise ValueError(
            f"port_scales names {unknown[0]!r}, but the model's float inputs and outputs that are "
            f"ports of a delegate are {list(known)}"
        )
    return {known[n]: _checked(n, given) for n, given in port_scales.items()}


def _checked(name: str, given: object) -> _Grid:
    match given:
        case (Real() as scale, Integral() as zero_point, *rest) if rest in ([], [8], [16]):
            bits = rest[0] if rest else 8
        case _:
            raise ValueError(
                f"port {name!r} takes (scale, zero_point) or (scale, zero_point, 16), not {given!r}"
            )
    low, high = (DType.INT8 if bits == 8 else DType.INT16).limits
    if not 0 < float(scale) < math.inf:
        raise ValueError(f"the scale of port {name!r} must be above zero, not {scale}")
    if not low <= int(zero_point) <= high or (bits == 16 and zero_point):
        raise ValueError(
            f"port {name!r} cannot have the zero point {zero_point}: TOSA takes -128 to 127 for "
            "int8 (subtract 128 from a uint8's), and only 0 for int16"
        )
    return _Grid(float(scale), int(zero_point), low, high)


def with_pinned_ports(graph: Graph, region: Region, fixed: Mapping[fx.Node, _Grid]) -> Graph:
    graph, grids = _with_samples_as_floats(graph, region), {}
    for node, host in zip(graph.inputs, region.inputs):
        if host in fixed:
            grids[node] = fixed[host]
        elif host.meta["val"].dtype in _FRAME_GRIDS and _is_only_read_as_float(node, graph):
            grids[node] = _FRAME_GRIDS[host.meta["val"].dtype]
    if not grids and fixed.keys().isdisjoint(region.outputs):
        return graph
    ports = {node: Node(Op.INPUT, (), {}, DType.FP32, node.shape, name=node.name) for node in grids}

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node in grids:
            return _pinned(ports[node], grids[node])
        if node.op == Op.CAST and inputs[0].dtype is node.dtype:
            return inputs[0]
        return rebuilt(node, inputs)

    outputs = tuple(
        _pinned(node, fixed[host]) if host in fixed else node
        for node, host in zip(graph.mapped(visit).outputs, region.outputs)
    )
    return Graph(tuple(ports.get(node, node) for node in graph.inputs), outputs, graph.output_names)


def _with_samples_as_floats(graph: Graph, region: Region) -> Graph:
    if not (samples := _samples(graph, region)):
        return graph

    def visit(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node in samples and node.op == Op.INPUT:
            attrs = {SAMPLES: True, "bounds": DType.INT16.limits}
            return Node(Op.INPUT, (), attrs, DType.FP32, node.shape, name=node.name)
        if node in samples:
            data = {x: const(x.array, DType.FP32) for x in _data(node) if x.op == Op.CONST}
            inputs = tuple(data.get(old, new) for old, new in zip(node.inputs, inputs))
        is_cast = node.op == Op.CAST and node.inputs[0] in samples
        return inputs[0] if is_cast else rebuilt(node, inputs)

    return graph.mapped(visit)


def _samples(graph: Graph, region: Region) -> set[Node]:
    """The int16 tensors that are only moved, joined and kept before they are cast to float."""
    hosts = dict(zip((*graph.inputs, *graph.outputs), (*region.inputs, *region.outputs)))
    ends = {node for node, host in hosts.items() if host.meta["val"].dtype == torch.int16}
    pairs = [{graph.inputs[old], graph.outputs[new]} for old, new in region.state.items()]
    ports = {node for node in graph.inputs if node in ends and graph.users[node]}
    while ports:
        samples = set(ports)
        for node in graph.nodes:
            operands = [x for x in _data(node) if x.op != Op.CONST]
            moves = node.op in (*MOVEMENT, *INDEXING, Op.CONCAT, Op.PAD)
            if moves and operands and samples.issuperset(operands):
                samples.add(node)
        unfit = [node for node in samples if node in hosts and node not in ends]
        unfit += [node for pair in pairs if not pair <= samples for node in pair & samples]
        unfit += [
            node
            for node in samples
            for reader in graph.users[node]
            if not (reader in samples and node in _data(reader))
            and not _is_float_signal(reader, graph)
        ]
        if not unfit:
            return samples
        ports -= set(ordered(unfit, ()))
    return set()


def _data(node: Node) -> tuple[Node, ...]:
    """The operands other than indices."""
    return node.inputs[::2] if node.op in INDEXING else node.inputs


def _is_float_signal(cast: Node, graph: Graph) -> bool:
    """Whether a node casts to float, but not to make angles, which integers give exactly."""
    if cast.op != Op.CAST or not cast.dtype.is_float:
        return False
    reached = {cast}
    for node in graph.nodes:
        if (node.op in ELEMENTWISE or node.op in MOVEMENT) and not reached.isdisjoint(node.inputs):
            reached.add(node)
    return not any(node.op in (Op.SIN, Op.COS) for node in reached)


def _pinned(x: Node, grid: _Grid) -> Node:
    return make(Composite.PIN, x, **grid._asdict())


def _is_only_read_as_float(port: Node, graph: Graph) -> bool:
    """Whether integers are at most moved about before they are cast to float."""
    pending = [port]
    for node in pending:
        if node in graph.outputs:
            return False
        for reader in graph.users[node]:
            if reader.op in MOVEMENT:
                pending.append(reader)
            elif reader.op != Op.CAST or not reader.dtype.is_float:
                return False
    return bool(graph.users[port])
