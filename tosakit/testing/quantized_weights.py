"""Writes the compiler's integer weights and corrected biases back into a PyTorch graph."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import fx

from lowering.frontend.torch_private import quantized_decomposed
from partitioner import Claims
from quantizer import Quantized
from quantizer.forms.products import by_output
from tosa_ref import Node, Op

aten, quantized = torch.ops.aten, quantized_decomposed()


class Product(NamedTuple):
    """Where an operator has its weight and its bias, and the weight's axis of output channels."""

    weight: int
    bias: int | None
    output_axis: int


PRODUCTS: dict[Any, Product] = {
    **dict.fromkeys((aten.conv1d, aten.conv2d, aten.conv3d, aten.linear), Product(1, 2, 0)),
    **dict.fromkeys(
        (aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d), Product(1, 2, 1)
    ),
    **dict.fromkeys((aten.mm, aten.matmul), Product(1, None, 1)),
    aten.addmm: Product(2, 0, 1),
}


def stored(module: fx.GraphModule, name: str, tensor: torch.Tensor) -> fx.Node:
    """A node that reads a new buffer of the module."""
    while hasattr(module, name):
        name += "_"
    module.register_buffer(name, tensor)
    return module.graph.get_attr(name)


def set_integer_weights(
    module: fx.GraphModule, nodes: dict[str, fx.Node], claims: Claims, result: Quantized
) -> None:
    """A grouped convolution is several in the IR, which follow each other by output channel."""
    convolutions: dict[str, list[Node]] = defaultdict(list)
    for conv in result.weights:
        for origin in conv.origins:
            convolutions[origin.node].append(conv)
    for source in claims.values:
        product = PRODUCTS.get(getattr(source.target, "overloadpacket", None))
        if not product or source.name not in nodes or source.name not in convolutions:
            continue
        given: list[Any] = [*source.args, None, None]
        weight = claims.constants.get(given[product.weight])
        bias = None if product.bias is None else claims.constants.get(given[product.bias])
        if weight is not None and weight.dim() > 1:
            node = nodes[source.name]
            with module.graph.inserting_before(node):
                _replace(module, node, product, weight, bias, convolutions[source.name], result)


def _replace(
    module: fx.GraphModule,
    node: fx.Node,
    product: Product,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    convolutions: list[Node],
    result: Quantized,
) -> None:
    def joined(arrays: list[Any]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(arrays)).double()

    # The IR has weights as [output, tap, input channel], times any batch norm that was folded in.
    arranged = weight.movedim(product.output_axis, 0).movedim(1, -1)
    rows = arranged.reshape(len(arranged), -1, arranged.shape[-1]).double()
    folded = joined([by_output(conv, conv.inputs[1].array) for conv in convolutions])
    if folded.shape != rows.shape:
        return
    factors = ((folded * rows).sum((1, 2)) / rows.square().sum((1, 2))).nan_to_num(1.0)
    if not factors.all() or not torch.allclose(folded, rows * factors[:, None, None], 1e-2, 0):
        return  # More was folded in than a factor for each output, so the weights stay in float.

    layers = [(conv, *result.weights[conv]) for conv in convolutions]
    levels = joined([by_output(conv, integers.weight) for conv, integers, _ in layers])
    scales = joined([_weight_scales(conv, w.scale, x_scale) for conv, w, x_scale in layers])
    scales = scales / factors[:, None, None]

    def restored(values: torch.Tensor) -> torch.Tensor:
        values = values.reshape(arranged.shape).movedim(-1, 1)
        return values.movedim(0, product.output_axis).contiguous()

    if scales.shape[2] == 1 and levels.min() > -128:
        parts = {
            "levels": restored(levels * scales.sign()).to(torch.int8),
            "scales": scales.abs().flatten().float(),
            "zero_points": torch.zeros(len(scales), dtype=torch.int64),
        }
        arguments = [stored(module, f"{node.name}_{name}", part) for name, part in parts.items()]
        new = module.graph.call_function(
            quantized.dequantize_per_channel.default,
            (*arguments, product.output_axis, -127, 127, torch.int8),
            {"out_dtype": weight.dtype},
        )
    else:
        # The weights took in a scale for each input channel, which no dequantize node can hold.
        new = stored(module, f"{node.name}_weight", restored(levels * scales).to(weight.dtype))
    node.update_arg(product.weight, new)

    # A linear layer that was given no bias gets none, because its Core ATen form would change.
    takes_bias = bias.shape == factors.shape if bias is not None else weight.dim() > 2
    if (
        product.bias is not None
        and takes_bias
        and all(c.inputs[2].op == Op.CONST for c in convolutions)
    ):
        correction = joined([w.bias * w.scale - conv.inputs[2].array for conv, w, _ in layers])
        corrected = correction / factors + (0 if bias is None else bias)
        new = stored(module, f"{node.name}_bias", corrected.to(weight.dtype))
        node.args = (*node.args[: product.bias], new, *node.args[product.bias + 1 :])


def _weight_scales(conv: Node, accumulator_scales: Any, input_scale: Any) -> Any:
    """What one step of each integer weight stands for, as [output, 1, 1 or input channel]."""
    if conv.op == Op.DEPTHWISE_CONV2D:
        channels, copies = conv.inputs[1].shape[2:]
        input_scale = np.broadcast_to(input_scale, channels).repeat(copies)[:, None, None]
    return accumulator_scales[:, None, None] / input_scale
