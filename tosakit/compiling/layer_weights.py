"""Finds the integer weights that the quantizer gave each layer of the PyTorch graph."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import packet_of
from partitioner import Claims
from quantizer import Quantized
from quantizer.forms.products import by_output
from tosa_ref import Node, Op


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


def product_of(node: fx.Node) -> Product | None:
    return PRODUCTS.get(packet_of(node))


@dataclass(frozen=True)
class LayerWeights:
    """A layer of the captured graph. Its weights are laid out as [output, tap, input channel]."""

    source: fx.Node
    product: Product
    convolutions: list[Node]
    """A grouped convolution is several in the IR, which follow each other by output channel."""
    weight: Tensor
    """As PyTorch lays it out."""
    bias: Tensor | None
    rows: Tensor
    """The model's weights."""
    folded: Tensor
    """The IR's weights: the model's, times whatever was folded into them."""
    levels: Tensor
    scales: Tensor
    """What one step of each integer stands for in `folded`."""
    bias_correction: Tensor | None
    """What the quantizer added to the IR's bias, if the layer can take a bias for each output."""

    def restored(self, values: Tensor) -> Tensor:
        """Values for each weight, as PyTorch lays them out."""
        shape = _arranged(self.weight, self.product).shape
        return (
            values.reshape(shape).movedim(-1, 1).movedim(0, self.product.output_axis).contiguous()
        )

    def gains(self, axes: tuple[int, ...] = (1,)) -> Tensor:
        """The factors that were folded into the weights, if they are the same along some axes."""
        products = (self.folded * self.rows).sum(axes, keepdim=True)
        return (products / self.rows.square().sum(axes, keepdim=True)).nan_to_num(1.0)

    def differs_by(self, gains: Tensor) -> bool:
        return torch.allclose(self.folded, self.rows * gains, 1e-2, 1e-30)


def layer_weights(claims: Claims, result: Quantized) -> Iterator[LayerWeights]:
    """The layers with constant weights, but for those that lowering has rearranged."""
    convolutions: dict[str, list[Node]] = defaultdict(list)
    for conv in result.weights:
        for origin in conv.origins:
            convolutions[origin.node].append(conv)
    for source in claims.values:
        product, own = product_of(source), convolutions.get(source.name)
        if product and own and (layer := _layer(claims, result, source, product, own)):
            yield layer


def _layer(
    claims: Claims, result: Quantized, source: fx.Node, product: Product, convolutions: list[Node]
) -> LayerWeights | None:
    given: list[Any] = [*source.args, None, None]
    weight = claims.constants.get(given[product.weight])
    bias = None if product.bias is None else claims.constants.get(given[product.bias])
    if weight is None or weight.dim() < 2:
        return None
    arranged = _arranged(weight, product)
    rows = arranged.reshape(len(arranged), -1, arranged.shape[-1]).double()
    layers = [(conv, *result.weights[conv]) for conv in convolutions]
    groups = source.args[6] if len(source.args) > 6 and not product.output_axis else 1
    assert isinstance(groups, int)

    def joined(arrays: list[Any]) -> Tensor:
        values = torch.from_numpy(np.concatenate(arrays)).double()
        merged = values.shape[-1] // rows.shape[2] if values.dim() == 3 else 1
        if groups == 1 or merged <= 1 or len(values) != len(rows):
            return values
        # Narrow groups share a convolution, in which each output reads one block of channels.
        outputs = torch.arange(len(rows))
        own_block = outputs // (len(rows) // groups) % merged
        return torch.unflatten(values, 2, (merged, -1))[outputs, :, own_block]

    folded = joined([by_output(conv, conv.inputs[1].array) for conv in convolutions])
    if folded.shape != rows.shape:
        return None
    levels = joined([by_output(c, w.weight.astype(int) - w.zero_point) for c, w, _ in layers])
    scales = [_weight_scales(conv, w.scale, x_scale) for conv, w, x_scale in layers]
    width = max(part.shape[2] for part in scales)
    scales = [np.broadcast_to(part, (len(part), 1, width)) for part in scales]
    correction = None
    takes_bias = product.bias is not None and (bias is None or bias.shape == rows.shape[:1])
    if takes_bias and all(conv.inputs[2].op == Op.CONST for conv in convolutions):
        correction = joined([w.bias * w.scale - conv.inputs[2].array for conv, w, _ in layers])
    return LayerWeights(
        source,
        product,
        convolutions,
        weight,
        bias,
        rows,
        folded,
        levels,
        joined(scales),
        correction,
    )


def _arranged(weight: Tensor, product: Product) -> Tensor:
    return weight.movedim(product.output_axis, 0).movedim(1, -1)


def _weight_scales(conv: Node, accumulator_scales: Any, input_scale: Any) -> Any:
    """What one step of each integer weight stands for, as [output, 1, 1 or input channel]."""
    if conv.op == Op.DEPTHWISE_CONV2D:
        channels, copies = conv.inputs[1].shape[2:]
        input_scale = np.broadcast_to(input_scale, channels).repeat(copies)[:, None, None]
    return accumulator_scales[:, None, None] / input_scale
