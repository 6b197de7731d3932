"""Writes the quantizer's scales into a PyTorch graph, as quantize and dequantize nodes."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lowering import Lowered, TensorSpec, Value, capture
from lowering.frontend.functionalize import functional
from lowering.frontend.tensors import to_numpy
from partitioner.calibration import run_batches
from partitioner.ports import dtype_named
from quantizer import Grid, Precision, Quantizer, rehearse
from quantizer.forms.builder import Builder
from quantizer.forms.fixed_point import Fixed
from tosa_ref import Graph, Node, Target
from tosa_ref.ir.operators import Op

aten, quantized = torch.ops.aten, torch.ops.quantized_decomposed

# The argument that is the weight, and its axis of output channels.
_WEIGHTS = {
    **dict.fromkeys((aten.conv1d, aten.conv2d, aten.conv3d, aten.linear), (1, 0)),
    **dict.fromkeys((aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d), (1, 1)),
    **dict.fromkeys((aten.mm, aten.matmul), (1, -1)),
    aten.addmm: (2, 1),
}


def pin_scales(
    program: ExportedProgram, target: Target, calibration: Iterable[Any]
) -> fx.GraphModule:
    """A module that rounds wherever the integer graph will.

    Batch norm needs no folding first: it scales each output channel, as a weight's scale does.
    """
    if target.npu or not target.has_integer:
        target = Target.parse("TOSA-1.0+INT" if target.version == "1.0" else "TOSA-0.80+BI")
    program, _ = functional(program)
    captured = capture(program)
    lowered = Lowered(captured, target, True, rehearse)
    values = {n: v.node for n, v in lowered.values.items() if isinstance(v, Value)}
    inputs = [n for n in values if n.op == "placeholder" or n in lowered.refusals]
    leaving = [
        n
        for n in values
        if any(user.op == "output" or user in lowered.refusals for user in n.users)
    ]
    graph = Graph(tuple(values[n] for n in inputs), tuple(values[n] for n in leaving))
    # Quantize nodes have one scale for an activation, so none may get one for each channel.
    per_tensor = dict.fromkeys(
        (node.name for node in captured.graph.nodes), Precision(per_channel=False)
    )
    quantizer = Quantizer(
        graph, replace(target, profiles=target.profiles - {"FP", "MI"}), per_tensor
    )
    flat = fx.GraphModule(captured.attributes, captured.graph)

    def observe(*tensors: torch.Tensor) -> Any:
        interpreter = fx.Interpreter(flat, garbage_collect_values=False)
        results = interpreter.run(*tensors)
        given = [(interpreter.env[n], values[n].dtype) for n in inputs]
        quantizer.statistics.run([to_numpy(t).astype(dtype.numpy) for t, dtype in given])
        return results

    run_batches(observe, captured.signature, calibration)
    builder = Builder(quantizer.plan(), {}, rehearsal=True)
    module = program.module(check_guards=False)
    assert isinstance(module, fx.GraphModule)
    nodes = {node.name: node for node in module.graph.nodes}
    # The module renames an argument called `input`.
    for spec, node in zip(captured.signature.inputs, module.graph.find_nodes(op="placeholder")):
        if isinstance(spec, TensorSpec):
            nodes[spec.name] = node
    for node, value in values.items():
        ir = quantizer.prepared.get(value)
        if ir in builder.values and ir is not None and node.name in nodes and value.dtype.is_float:
            _pin_readers(nodes[node.name], ir, builder, {n.name for n in lowered.refusals})
        _pin_weight(module, nodes.get(node.name), node, lowered)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _pin_readers(node: fx.Node, ir: Node, builder: Builder, host: set[str]) -> None:
    plan, value = builder.plan, builder.values[ir]
    assert isinstance(value, Fixed)
    if value.dtype.bits <= 16:
        if plan.is_interior(ir) and plan.graph.users[ir][0].op == Op.CLAMP:
            return
        wanted = dict.fromkeys(node.users, value.grid)
    else:
        asked = {o.node: plan.asked.get((v, ir)) for v in plan.graph.users[ir] for o in v.origins}
        leaves = {user for user in node.users if user.op == "output" or user.name in host}
        grids = {
            user: plan.ports.get(ir) if user in leaves else asked.get(user.name)
            for user in node.users
        }
        wanted = {user: grid for user, grid in grids.items() if grid}
    pinned: dict[tuple[float, int, int], fx.Node] = {}
    for user, grid in wanted.items():
        key = (float(grid.scale), int(grid.zero_point), grid.bits)
        if key not in pinned:
            pinned[key] = _rounded(node, grid)
        user.replace_input_with(node, pinned[key])


def _rounded(node: fx.Node, grid: Grid) -> fx.Node:
    graph, dtype = node.graph, dtype_named(grid.dtype.numpy.name)
    arguments = (float(grid.scale), int(grid.zero_point), *grid.dtype.limits, dtype)
    last = graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
    with graph.inserting_before(last.next):
        levels = graph.call_function(quantized.quantize_per_tensor.default, (node, *arguments))
        options = {"out_dtype": node.meta["val"].dtype}
        return graph.call_function(
            quantized.dequantize_per_tensor.default, (levels, *arguments), options
        )


def _pin_weight(
    module: fx.GraphModule, node: fx.Node | None, source: fx.Node, lowered: Lowered
) -> None:
    packet: Any = getattr(source.target, "overloadpacket", None)
    if node is None or packet not in _WEIGHTS or source in lowered.refusals:
        return
    position, axis = _WEIGHTS[packet]
    operand: Any = source.args[position]
    if (weight := lowered.constants.get(operand)) is None:
        return
    if axis == -1 and weight.dim() != 2:
        return
    axis %= weight.dim()
    scales = (weight.float().abs().movedim(axis, 0).flatten(1).amax(1) / 127).clamp(min=1e-30)
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    arguments = (axis, -127, 127, torch.int8)
    levels = quantized.quantize_per_channel(weight.float(), scales, zero_points, *arguments)
    with module.graph.inserting_before(node):
        stored = []
        for suffix, tensor in (("levels", levels), ("scales", scales), ("zeros", zero_points)):
            module.register_buffer(f"{operand}_{axis}_{suffix}", tensor)
            stored.append(module.graph.get_attr(f"{operand}_{axis}_{suffix}"))
        real = module.graph.call_function(
            quantized.dequantize_per_channel.default,
            (*stored, *arguments),
            {"out_dtype": weight.dtype},
        )
    node.update_arg(position, real)
