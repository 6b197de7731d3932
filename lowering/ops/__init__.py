"""The lowerings, by family. Importing this registers them."""

from lowering.ops import (  # noqa: F401
    activations,
    arithmetic,
    control,
    convolution,
    indexing,
    linear,
    normalization,
    pooling,
    quantization,
    reductions,
    shapes,
)
