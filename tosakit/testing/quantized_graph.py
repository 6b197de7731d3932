"""A PyTorch graph that rounds where the compiled program does, and has its integer weights.

It is the tester's second opinion on a quantized program, computed by PyTorch's own kernels.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import fx

from lowering.frontend.torch_private import pytree, quantized_decomposed
from quantizer import Grid
from quantizer.pins import keeps_grid
from tosa_ref import Node, Op
from tosa_ref.ir.operators import CONVOLUTIONS, JOINING, MOVEMENT
from tosakit.compiling.compilation import Compilation, Part
from tosakit.runtime.ports import dtype_named
from tosakit.testing.quantized_weights import PRODUCTS, set_integer_weights, stored

quantized = quantized_decomposed()


def quantized_graph(job: Compilation) -> fx.GraphModule:
    """The job's model with quantize and dequantize nodes. The job has run through `quantize`."""
    module = job.exported.module(check_guards=False)
    assert isinstance(module, fx.GraphModule)
    nodes = {node.name: node for node in module.graph.nodes}
    # The module renames an argument called `input`.
    for spec, node in zip(job.captured.signature.inputs, module.graph.find_nodes(op="placeholder")):
        nodes[getattr(spec, "name", node.name)] = node
    claimed = {node.name for node in job.claims.values if node not in job.claims.refusals}

    constants = {nodes[node.name] for node in job.claims.constants if node.name in nodes}

    roundings: dict[tuple[fx.Node, fx.Node], tuple[list[Grid], int]] = {}
    for part in job.parts:
        for user, operand, grids, axis in _rounded_operands(part, nodes, constants):
            roundings.setdefault((user, operand), (grids, axis))
        for result, grid in zip(part.region.outputs, part.quantized.outputs):
            users = nodes[result.name].users if grid and result.name in nodes else ()
            for user in (user for user in users if user.name not in claimed):
                roundings[user, nodes[result.name]] = [grid] if grid else [], -1
    shared: dict[tuple[fx.Node, bytes, int, int], fx.Node] = {}
    for (user, operand), (grids, axis) in roundings.items():
        value = operand
        for grid in grids:
            key = value, np.asarray(grid.scale).tobytes(), grid.zero_point, grid.bits
            if key not in shared:
                shared[key] = _rounded(module, value, grid, axis)
            value = shared[key]
        user.replace_input_with(operand, value)
    for part in job.parts:
        set_integer_weights(module, nodes, job.claims, part.quantized)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def scales_in(module: fx.GraphModule) -> list[Any]:
    """What a user may edit in a quantized graph: its nodes' arguments and its tensors."""
    nodes = [
        (node.op, node.target, str(node.args), str(node.kwargs)) for node in module.graph.nodes
    ]
    return [*nodes, *(value.double().sum().nan_to_num() for value in module.state_dict().values())]


def result_steps(module: fx.GraphModule) -> dict[str, float]:
    """The scale of each output and written tensor that a dequantize node gives, by its name."""
    graph = module.graph
    outputs = pytree.tree_leaves(graph.output_node().args[0])
    results = {f"output {index}": node for index, node in enumerate(outputs)}
    inputs = [n for n in graph.find_nodes(op="placeholder") if torch.is_tensor(n.meta.get("val"))]
    for write in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        written, value = write.args[:2]
        is_input = written in inputs
        results[f"input {inputs.index(written)}" if is_input else f"state {written.target!r}"] = (
            value
        )
    return {
        name: float(node.args[1])
        for name, node in results.items()
        if getattr(node, "target", None) is quantized.dequantize_per_tensor.default
    }


def _rounded_operands(
    part: Part, nodes: dict[str, fx.Node], constants: set[fx.Node]
) -> Iterator[tuple[fx.Node, fx.Node, list[Grid], int]]:
    """The edges of the PyTorch graph at which the program rounds, with the grids and channel axis.

    Rounding inside one PyTorch operator has no edge, and is left out.
    """

    def sources(node: Node) -> set[fx.Node]:
        names = [node.name] if node.op == Op.INPUT else [origin.node for origin in node.origins]
        return {nodes[name] for name in names if name in nodes}

    work = [node for node in part.quantized.source.nodes if node.inputs and node.op not in MOVEMENT]
    working = {source for node in work for source in sources(node)}
    for reader in work:
        inside = sources(reader)
        edges = [(u, v) for u in inside for v in u.all_input_nodes if v not in inside]
        for x in reader.inputs:
            producer = x
            while producer.op in MOVEMENT:
                producer = producer.inputs[0]
            makers, grids = sources(producer), _grids(part, reader, x)
            if not grids or makers & inside:
                continue
            for user, operand in sorted(edges):
                maker = operand
                while maker not in makers | working | constants and maker.all_input_nodes:
                    maker = maker.all_input_nodes[0]
                axis = _channel_axis(inside)
                lengths = {np.size(grid.scale) for grid in grids} - {1}
                if maker in makers and lengths <= {operand.meta["val"].shape[axis:][:1].numel()}:
                    yield user, operand, grids, axis


def _grids(part: Part, reader: Node, x: Node) -> list[Grid]:
    """The narrow grids that a tensor has been rounded to, in order, when an operator reads it."""
    value, asked = part.quantized.tensors.get(x), part.plan.operand_grids.get((reader, x))
    if value is None or (keeps_grid(reader) and part.plan.is_interior(x)):
        return []
    grids = [value.grid] if value.dtype.bits <= 16 else []
    narrow_enough = asked and value.dtype.bits <= asked.bits and not value.grid.per_channel
    if asked and not asked.matches(value.grid) and (reader.op in JOINING or not narrow_enough):
        grids.append(asked)
    return [grid for grid in grids if reader.op in CONVOLUTIONS or not grid.per_channel]


def _channel_axis(layer: set[fx.Node]) -> int:
    """Where the input of a convolution or a linear layer has its channels, counted from the end."""
    for node in layer:
        if product := PRODUCTS.get(getattr(node.target, "overloadpacket", None)):
            weight: Any = node.args[product.weight]
            return min(1 - int(weight.meta["val"].dim()), -1)
    return -1


def _inserting_after(node: fx.Node) -> Any:
    last = node.graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
    return node.graph.inserting_before(last.next)


def _after(node: fx.Node, target: Any, traced: torch.Tensor) -> fx.Node:
    with _inserting_after(node):
        new = node.graph.call_function(target, (node,))
    new.meta["val"] = traced
    return new


def _rounded(module: fx.GraphModule, node: fx.Node, grid: Grid, axis: int) -> fx.Node:
    graph, traced = module.graph, node.meta["val"]
    if traced.is_complex():
        # The real and imaginary parts share a grid, and PyTorch quantizes only real numbers.
        parts = _after(node, torch.ops.aten.view_as_real.default, torch.view_as_real(traced))
        parts = parts if grid.per_channel else _rounded(module, parts, grid, axis)
        return _after(parts, torch.ops.aten.view_as_complex.default, traced)
    limits = (*grid.dtype.limits, dtype_named(grid.dtype.numpy.name))
    with _inserting_after(node):
        if grid.per_channel:
            scales = stored(module, f"{node.name}_scales", torch.tensor(grid.scale).float())
            zero_points = torch.full((len(grid.scale),), grid.zero_point)
            arguments: tuple[Any, ...] = (
                scales,
                stored(module, f"{node.name}_zero_points", zero_points),
            )
            arguments += (axis % traced.dim(), *limits)
            pair = quantized.quantize_per_channel, quantized.dequantize_per_channel
        else:
            arguments = (float(grid.scale), int(grid.zero_point), *limits)
            pair = quantized.quantize_per_tensor, quantized.dequantize_per_tensor
        levels = graph.call_function(pair[0].default, (node, *arguments))
        real = graph.call_function(
            pair[1].default, (levels, *arguments), {"out_dtype": traced.dtype}
        )
    real.meta["val"] = traced
    return real
