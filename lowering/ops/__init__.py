"""The lowerings, by family. Importing this registers them."""

from lowering.ops import (  # noqa: F401
    activations,
    arithmetic,
    batch_norm,
    control,
    convolution,
    division,
    elementary,
    filling,
    indexing,
    linear,
    logic,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resizing,
    shapes,
)
