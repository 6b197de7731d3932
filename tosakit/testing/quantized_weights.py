"""Writes the compiler's integer weights and corrected biases back into a PyTorch graph."""

import torch
from torch import fx

from lowering.frontend.torch_private import quantized_decomposed
from partitioner import Claims
from quantizer import Quantized
from tosakit.compiling.fake_quantizing import set_bias
from tosakit.compiling.layer_weights import LayerWeights, layer_weights

quantized = quantized_decomposed()


def stored(module: fx.GraphModule, name: str, tensor: torch.Tensor) -> fx.Node:
    """A node that reads a new buffer of the module."""
    while hasattr(module, name):
        name += "_"
    module.register_buffer(name, tensor)
    return module.graph.get_attr(name)


def set_integer_weights(
    module: fx.GraphModule, nodes: dict[str, fx.Node], claims: Claims, result: Quantized
) -> None:
    for layer in layer_weights(claims, result):
        if node := nodes.get(layer.source.name):
            with module.graph.inserting_before(node):
                _replace(module, node, layer)


def _replace(module: fx.GraphModule, node: fx.Node, layer: LayerWeights) -> None:
    product, dtype, levels = layer.product, layer.weight.dtype, layer.levels
    factors = layer.gains((1, 2))
    if not factors.all() or not layer.differs_by(factors):
        return  # More was folded in than a factor for each output, so the weights stay in float.
    scales = layer.scales / factors

    if scales.shape[2] == 1 and levels.abs().max() <= 127:
        parts = {
            "levels": layer.restored(levels * scales.sign()).to(torch.int8),
            "scales": scales.abs().flatten().float(),
            "zero_points": torch.zeros(len(scales), dtype=torch.int64),
        }
        arguments = [stored(module, f"{node.name}_{name}", part) for name, part in parts.items()]
        new = module.graph.call_function(
            quantized.dequantize_per_channel.default,
            (*arguments, product.output_axis, -127, 127, torch.int8),
            {"out_dtype": dtype},
        )
    else:
        # The weights took in a scale for each input channel, which no dequantize node can hold.
        new = stored(module, f"{node.name}_weight", layer.restored(levels * scales).to(dtype))
    node.update_arg(product.weight, new)

    # A linear layer that was given no bias gets none, because its Core ATen form would change.
    takes_bias = layer.bias is not None or layer.weight.dim() > 2
    # A student's bias was corrected before it was compiled, so it is not the model's own either.
    if product.bias is not None and takes_bias:
        correction = layer.bias_correction
        terms = [layer.bias, None if correction is None else correction / factors.flatten()]
        if present := [term for term in terms if term is not None]:
            bias = sum(present[1:], present[0]).to(dtype)
            set_bias(node, product, stored(module, f"{node.name}_bias", bias))
