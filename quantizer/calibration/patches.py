"""What a convolution's windows held in calibration: their mean, and how their elements co-vary."""

import math
from collections.abc import Hashable

import numpy as np
import torch

from quantizer.tuning import TUNING
from tosa_ref import Array, Graph, Node
from tosa_ref.ir.operators import Op


def window_key(conv: Node, graph: Graph) -> Hashable | None:
    """A key shared by convolutions that read the same windows of the same tensor.

    It is None unless the weights are constant and untied, so that they can be fitted to the data.
    """
    if conv.op not in (Op.CONV2D, Op.CONV3D, Op.DEPTHWISE_CONV2D) or conv.inputs[0].op == Op.CONST:
        return None
    x, weight, bias = conv.inputs
    if weight.op != Op.CONST or bias.op != Op.CONST or len(graph.users[weight]) > 1:
        return None
    return x, conv.op, _kernel(conv), *(conv.attrs[k] for k in ("pad", "stride", "dilation"))


def _kernel(conv: Node) -> tuple[int, ...]:
    shape = conv.inputs[1].shape
    return shape[:2] if conv.op == Op.DEPTHWISE_CONV2D else shape[1:-1]


class PatchStatistics:
    """A window is cut into blocks of a few channels, with every tap of each.

    Covariance is kept within blocks only, which keeps it small and quick to factor. Neighbouring
    taps, which are the most alike, are always in one block.
    """

    def __init__(self, conv: Node) -> None:
        kernel, channels = _kernel(conv), conv.inputs[0].shape[-1]
        self.taps = math.prod(kernel)
        max_width = (
            1
            if conv.op == Op.DEPTHWISE_CONV2D
            else max(1, TUNING.covariance_block_size // self.taps)
        )
        self.width = max(n for n in range(1, max_width + 1) if channels % n == 0)
        """Channels in a block."""
        self.rows = 0
        """The number of windows that were counted."""
        # A depthwise layer has small blocks and many of them, so it samples fewer windows.
        reduction = 4 if conv.op == Op.DEPTHWISE_CONV2D else 1
        self._per_batch = TUNING.windows_per_batch // reduction
        self._offsets = np.indices(kernel).reshape(len(kernel), -1)
        blocks, size = channels // self.width, self.taps * self.width
        self._total = np.zeros((blocks, size))
        # A window too large for a block keeps its mean alone.
        self._products = (
            torch.zeros(blocks, size, size) if size <= 2 * TUNING.covariance_block_size else None
        )
        self._centre: Array | None = None

    def add(self, conv: Node, x: Array, random: np.random.Generator) -> None:
        """Take in some windows of an input. `conv` may be the same layer at another shape."""
        windows = self._windows(conv, x, random)
        if not np.isfinite(windows).all():
            return
        if self._centre is None:
            # Centring near the mean avoids cancellation in float32.
            self._centre = windows.mean(1, keepdims=True)
        centred = torch.from_numpy(windows - self._centre)
        self.rows += windows.shape[1]
        self._total += centred.sum(1).numpy()
        if self._products is not None:
            self._products.baddbmm_(centred.mT, centred)

    def _windows(self, conv: Node, x: Array, random: np.random.Generator) -> Array:
        """Some windows, as [block, window, tap and channel]."""
        attrs, output_shape = conv.attrs, conv.shape[:-1]
        count = math.prod(output_shape)
        chosen = random.choice(count, min(count, self._per_batch), replace=False)
        batch, *places = np.unravel_index(chosen, output_shape)
        index, inside = batch[:, None], np.True_
        for axis, place in enumerate(places):
            at = place[:, None] * attrs["stride"][axis] - attrs["pad"][2 * axis]
            at, length = at + self._offsets[axis] * attrs["dilation"][axis], x.shape[axis + 1]
            index, inside = index * length + at, inside & (at >= 0) & (at < length)
        windows = x.reshape(-1, x.shape[-1]).take(index, axis=0, mode="clip")
        windows[~inside] = 0
        blocks = windows.reshape(len(chosen), self.taps, -1, self.width).transpose(2, 0, 1, 3)
        return blocks.reshape(len(blocks), len(chosen), -1)

    @property
    def mean(self) -> Array:
        assert self._centre is not None
        return np.asarray(self._centre[:, 0] + self._total / self.rows, np.float32)

    @property
    def covariance(self) -> Array | None:
        if self._products is None:
            return None
        offset = (self._total / self.rows).astype(np.float32)
        return np.asarray(self._products.numpy() / self.rows - offset[:, :, None] * offset[:, None])
