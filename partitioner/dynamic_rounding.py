"""Finds dynamic quantization: a tensor that is rounded to a scale which is computed from itself.

That only adds a little noise, and an integer device cannot compute the scale. So a quantized
program leaves it out, and rounds the tensor to a calibrated scale like any other.
"""

import torch
from torch import fx

from lowering.frontend.torch_private import pytree
from partitioner.spans import Span

# Seven bits or more leave each value within this share of the largest.
_MAX_ERROR = 1 / 60
# A fixed scale would saturate the larger of these, or round the smaller away.
_PROBE_SIZES = (0.5, 1000.0)


def rounds(node: fx.Node) -> bool:
    """Whether an operator may round to integers. Each library names its own after quantizing."""
    name = str(node.target)
    return "round" in name or "quantize" in name.partition(".")[2]


def is_dynamic_rounding(span: Span) -> bool:
    x, y = span.source.meta["val"], span.nodes[-1].meta["val"]
    if (x.shape, x.dtype) != (y.shape, y.dtype) or not any(map(rounds, span.nodes)):
        return False
    traced = pytree.tree_leaves([node.meta.get("val") for node in span.nodes])
    has_scale = any(isinstance(v, torch.Tensor) and v.numel() < x.numel() for v in traced)
    if not has_scale or not span.is_closed:
        return False
    generator = torch.Generator().manual_seed(0)
    for size in _PROBE_SIZES:
        probe = (size * torch.randn(x.shape, generator=generator)).to(x.dtype)
        error = span.run(probe)[span.nodes[-1]] - probe
        if not error.abs().max() <= _MAX_ERROR * probe.abs().max():
            return False
    return True
