"""Follows the scales of weights that were quantized elsewhere through constant folding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakTensorKeyDictionary

from lowering.frontend.torch_operators import Namespace, aten
from lowering.frontend.torch_private import packet_of, quantized_decomposed

quantized = Namespace(quantized_decomposed())

_COPIES = frozenset(
    {aten.clone, aten.permute_copy, aten.t_copy, aten.transpose_copy, aten.view_copy}
    | {aten.slice_copy, aten.squeeze_copy, aten.unsqueeze_copy, aten.expand_copy}
)

# Each takes a tensor, its scales and its zero points, and then an axis if it is by channel.
FAKE_PER_TENSOR = (
    aten.fake_quantize_per_tensor_affine,
    aten.fake_quantize_per_tensor_affine_cachemask,
    aten._fake_quantize_learnable_per_tensor_affine,
)
FAKE_PER_CHANNEL = (
    aten.fake_quantize_per_channel_affine,
    aten.fake_quantize_per_channel_affine_cachemask,
    aten._fake_quantize_learnable_per_channel_affine,
    quantized.fake_quant_per_channel,
)
FAKE_IF_ENABLED = aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams


def holds_scale(node: fx.Node) -> bool:
    """Whether a node rounds to, or reads from, a scale of the model's own."""
    packet = packet_of(node)
    is_fake = packet in (*FAKE_PER_TENSOR, *FAKE_PER_CHANNEL, FAKE_IF_ENABLED)
    return is_fake or getattr(node.target, "namespace", None) == "quantized_decomposed"


class WeightScales:
    """For each constant that was dequantized, a tensor of its shape with each element's scale."""

    def __init__(self) -> None:
        self._scales = WeakTensorKeyDictionary()

    def of(self, constant: torch.Tensor) -> torch.Tensor | None:
        scales: torch.Tensor | None = self._scales.get(constant)
        return scales

    def note(
        self, node: fx.Node, args: Sequence[Any], result: Any, run: Callable[[Any], Any]
    ) -> None:
        """Record the scales of a folded node. `run` calls its operator on other arguments."""
        packet = packet_of(node)
        if isinstance(result, tuple) and holds_scale(node):
            result = result[0]
        if not isinstance(result, torch.Tensor) or not result.is_floating_point():
            return
        if packet in (quantized.dequantize_per_tensor, *FAKE_PER_TENSOR) or (
            packet is FAKE_IF_ENABLED and args[3].item()
        ):
            self._scales[result] = torch.as_tensor(args[1]).float().reshape(()).expand(result.shape)
        elif packet in (quantized.dequantize_per_channel, *FAKE_PER_CHANNEL):
            shape = [1] * result.dim()
            shape[args[3]] = -1
            self._scales[result] = args[1].float().reshape(shape).expand(result.shape)
        elif packet == quantized.dequantize_per_channel_group:
            blocks = (1, result.shape[1] // (args[1].numel() // len(result)))
            self._scales[result] = _by_block(args[1], blocks, result.shape)
        elif str(packet) == "torchao.dequantize_affine":
            self._scales[result] = _by_block(args[2], args[1], result.shape)
        elif packet in _COPIES or getattr(node.target, "is_view", False):
            scales = self.of(args[0]) if isinstance(args[0], torch.Tensor) else None
            if scales is not None:
                self._scales[result] = run((scales, *args[1:])).float()


def _by_block(scales: torch.Tensor, block: Sequence[int], shape: torch.Size) -> torch.Tensor:
    """Each element's scale, from one for each block of the given shape."""
    counts = [length // size for length, size in zip(shape, block)]
    scales = scales.float().reshape([length for count in counts for length in (count, 1)])
    return scales.expand([length for pair in zip(counts, block) for length in pair]).reshape(shape)
