"""Pools."""

from collections.abc import Sequence

import torch

from lowering.ops.convolution import per_axis, trimmed
from lowering.registry import Unsupported, lowers
from lowering.value import Value

aten = torch.ops.aten


@lowers(aten.max_pool2d.default)
def max_pool2d(
    x: Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Value:
    if ceil_mode or max(dilation) > 1 or x.rank != 4:
        raise Unsupported("this pool has no lowering")
    kernel, strides = per_axis(kernel_size, 2), per_axis(stride or kernel_size, 2)
    x, pad = trimmed(x.move(1, -1), [(p, p) for p in per_axis(padding, 2)], kernel, strides)
    return x.apply("MAX_POOL2D", kernel=kernel, stride=strides, pad=pad).move(-1, 1)


@lowers(aten.adaptive_avg_pool2d.default)
def adaptive_avg_pool2d(x: Value, output_size: Sequence[int]) -> Value:
    if list(output_size) != [1, 1]:
        raise Unsupported("this pool has no lowering")
    return x.mean(-2, -1)
