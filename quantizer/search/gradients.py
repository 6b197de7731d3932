"""Runs float IR in PyTorch, to learn how an error in any operand moves the outputs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantizer.composites import IN_PYTORCH, KERNELS, as_tensor, with_gradient_of
from tosa_ref import Array, Executor, Graph, Node, Op, evaluate, placeholder
from tosa_ref.ir.nodes import results


class Trace:
    """One run of a graph. Each reader has its own alias of an operand, and so its own gradient."""

    def __init__(self, graph: Graph, inputs: Sequence[Array]) -> None:
        self.graph = graph
        self.values: dict[Node, Any] = {}
        self.operands: dict[tuple[Node, Node], Tensor] = {}
        """The computed float operands, by (reader, operand)."""
        given = dict(zip(graph.inputs, inputs))
        for node in graph.nodes:
            if node.op == Op.CONST:
                self.values[node] = as_tensor(node.array)
                continue
            value = as_tensor(given[node]) if node.op == Op.INPUT else self._computed(node)
            if node.results is None and node.dtype.is_float and not value.requires_grad:
                value = value.clone().requires_grad_()
            self.values[node] = value

    def _computed(self, node: Node) -> Any:
        if node.op == Op.RESULT:
            return as_tensor(self.values[node.inputs[0]][node.attrs["index"]])
        operands = [self._operand(node, x) for x in node.inputs]
        if node.op in IN_PYTORCH:
            return IN_PYTORCH[node.op](*operands, **node.attrs)
        if node.results is None and node.dtype.is_float and node.op in _OPERATORS:
            return _OPERATORS[node.op](node, *operands)
        return _without_gradient(node, *operands)

    def _operand(self, reader: Node, x: Node) -> Tensor:
        value: Tensor = self.values[x]
        if not value.requires_grad:
            return value
        return self.operands.setdefault((reader, x), value.view_as(value))


def _without_gradient(node: Node, *operands: Tensor) -> Any:
    arrays = [operand.detach().numpy() for operand in operands]
    if node.results is None:
        return as_tensor(evaluate(node, *arrays))
    # Only an executor can run control flow.
    inputs = tuple(placeholder(f"x{i}", *x.type) for i, x in enumerate(node.inputs))
    return Executor(Graph(inputs, results(replace(node, inputs=inputs))), KERNELS).run(arrays)


def _padded(x: Tensor, pad: Sequence[int], fill: float = 0) -> Tensor:
    """TOSA lists the padding from the first axis on, and PyTorch from the last axis back."""
    pairs = [amount for axis in reversed(range(0, len(pad), 2)) for amount in pad[axis : axis + 2]]
    return functional.pad(x, pairs, value=fill) if any(pad) else x


def convolved(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Any of the convolutions, with the node's geometry."""
    attrs = node.attrs
    if node.op == Op.TRANSPOSE_CONV2D:
        x, weight = x.movedim(-1, 1), weight.permute(3, 0, 1, 2)
        y = _padded(functional.conv_transpose2d(x, weight, None, attrs["stride"]), attrs["out_pad"])
    elif node.op == Op.CONV2D and weight.shape[1:3] == (1, 1) and x.shape[:3] == node.shape[:3]:
        y = functional.linear(x, weight[:, 0, 0]).movedim(-1, 1)
    else:
        groups = x.shape[-1] if node.op == Op.DEPTHWISE_CONV2D else 1
        if node.op == Op.DEPTHWISE_CONV2D:
            weight = weight.flatten(2).movedim(-1, 0)[..., None]
        convolve = functional.conv3d if node.op == Op.CONV3D else functional.conv2d
        # PyTorch pads both ends alike without a copy, which the backward pass would keep.
        even = list(map(min, attrs["pad"][::2], attrs["pad"][1::2]))
        rest = [amount - even[index // 2] for index, amount in enumerate(attrs["pad"])]
        x, weight = _padded(x.movedim(-1, 1), rest), weight.movedim(-1, 1)
        y = convolve(x, weight, None, attrs["stride"], even, attrs["dilation"], groups)
    return y.movedim(1, -1) if bias is None else y.movedim(1, -1) + bias


def _max_pool(node: Node, x: Tensor) -> Tensor:
    x = _padded(x.movedim(-1, 1), node.attrs["pad"], -torch.inf)
    return functional.max_pool2d(x, node.attrs["kernel"], node.attrs["stride"]).movedim(1, -1)


def _resize(node: Node, x: Tensor) -> Tensor:
    """PyTorch may sample at slightly other places, which changes little in a gradient's size."""
    mode = node.attrs["mode"].lower()
    stand_in = functional.interpolate(x.movedim(-1, 1), node.shape[1:3], mode=mode).movedim(1, -1)
    return with_gradient_of(stand_in, _without_gradient(node, x))


def _slice(node: Node, x: Tensor) -> Tensor:
    return x[tuple(slice(at, at + size) for at, size in zip(node.attrs["start"], node.shape))]


def _rows(indices: Tensor, width: int) -> Tensor:
    return indices.long()[..., None].expand(-1, -1, width)


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *operands: function(*operands)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda node, x: function(x, node.attrs["axis"], keepdim=True)


_OPERATORS: dict[str, Any] = {
    **{
        op: _plain(getattr(torch, op.lower()))
        for op in (Op.ABS, Op.ADD, Op.SUB, Op.MUL, Op.MAXIMUM, Op.MINIMUM, Op.MATMUL)
    },
    **dict.fromkeys((Op.CONV2D, Op.CONV3D, Op.DEPTHWISE_CONV2D, Op.TRANSPOSE_CONV2D), convolved),
    Op.MAX_POOL2D: _max_pool,
    Op.NEGATE: _plain(torch.neg),
    Op.SELECT: _plain(torch.where),
    Op.REDUCE_SUM: _reduction(torch.sum),
    Op.REDUCE_MAX: _reduction(torch.amax),
    Op.REDUCE_MIN: _reduction(torch.amin),
    Op.CLAMP: lambda node, x: x.clamp(node.attrs["min_val"], node.attrs["max_val"]),
    Op.CONCAT: lambda node, *parts: torch.cat(parts, node.attrs["axis"]),
    Op.PAD: lambda node, x: _padded(x, node.attrs["padding"], node.attrs["pad_const"]),
    Op.RESHAPE: lambda node, x: x.reshape(node.shape),
    Op.REVERSE: lambda node, x: x.flip(node.attrs["axis"]),
    Op.SLICE: _slice,
    Op.TILE: lambda node, x: x.repeat(node.attrs["multiples"]),
    Op.TRANSPOSE: lambda node, x: x.permute(node.attrs["perms"]),
    Op.GATHER: lambda node, table, indices: table.gather(1, _rows(indices, node.shape[2])),
    Op.SCATTER: lambda node, table, at, rows: table.scatter(1, _rows(at, node.shape[2]), rows),
    Op.RESIZE: _resize,
}
"""The float operators that pass a gradient on. Any other counts as a new source of values."""
