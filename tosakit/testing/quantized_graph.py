"""A PyTorch graph that rounds where the compiled program does, and has its integer weights.

It is the tester's second opinion on a quantized program, computed by PyTorch's own kernels.
"""

from functools import partial
from hashlib import sha256
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lowering.frontend.arrays import to_numpy
from lowering.frontend.torch_private import pytree, quantized_decomposed
from quantizer import Grid
from tosakit.compiling.fake_quantizing import inserting_after, round_activations
from tosakit.compiling.stages import Shape
from tosakit.runtime.ports import dtype_named
from tosakit.testing.quantized_weights import set_integer_weights, stored

quantized = quantized_decomposed()


def quantized_graph(exported: ExportedProgram, shape: Shape) -> fx.GraphModule:
    """The model that `shape` was made from, with quantize and dequantize nodes."""
    module = exported.module(check_guards=False)
    assert isinstance(module, fx.GraphModule)
    nodes = {node.name: node for node in module.graph.nodes}
    # The module renames an argument called `input`.
    for spec, node in zip(
        shape.captured.signature.inputs, module.graph.find_nodes(op="placeholder")
    ):
        nodes[getattr(spec, "name", node.name)] = node
    round_activations(shape, nodes, partial(_rounded, module))
    for region in shape.quantized:
        set_integer_weights(module, nodes, shape.claims, region)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def fingerprint(module: fx.GraphModule) -> list[Any]:
    """It changes if a user edits a quantized graph's nodes or tensors."""
    nodes = [
        (node.op, node.target, str(node.args), str(node.kwargs)) for node in module.graph.nodes
    ]
    tensors = (value.cpu().contiguous().view(-1) for value in module.state_dict().values())
    return [*nodes, *(sha256(to_numpy(tensor).tobytes()).digest() for tensor in tensors)]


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


def _after(node: fx.Node, target: Any, traced: torch.Tensor) -> fx.Node:
    with inserting_after(node):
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
    with inserting_after(node):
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
