"""Follows the scales of weights that were quantized elsewhere through constant folding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils.weak import WeakTensorKeyDictionary

from lowering.frontend.torch_private import quantized_decomposed

aten, quantized = torch.ops.aten, quantized_decomposed()

_COPIES = frozenset(
    {aten.clone, aten.permute_copy, aten.t_copy, aten.transpose_copy, aten.view_copy}
    | {aten.slice_copy, aten.squeeze_copy, aten.unsqueeze_copy, aten.expand_copy}
)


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
        if not isinstance(result, torch.Tensor) or not result.is_floating_point():
            return
        packet = getattr(node.target, "overloadpacket", None)
        if packet is quantized.dequantize_per_tensor:
            self._scales[result] = torch.as_tensor(args[1]).float().reshape(()).expand(result.shape)
        elif packet is quantized.dequantize_per_channel:
            shape = [1] * result.dim()
            shape[args[3]] = -1
            self._scales[result] = args[1].float().reshape(shape).expand(result.shape)
        elif packet in _COPIES or getattr(node.target, "is_view", False):
            scales = self.of(args[0]) if isinstance(args[0], torch.Tensor) else None
            if scales is not None:
                self._scales[result] = run((scales, *args[1:])).float()
