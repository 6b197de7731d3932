"""Random inputs for a TOSA file, on which a device's results can be compared with the file's."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tosa_ref import Array

PortDescription: TypeAlias = Mapping[str, Any]
"""A port as a manifest has it."""

# TOSA leaves overflow, bad indices and division by zero undefined. So an input that is not
# quantized is drawn from the first of these ranges on which the file's result is defined.
ORDINARY_RANGES = ((-99, 99), (0, 15), (1, 3), (0, 1), (0, 0))


def ordinary_inputs(ports: Sequence[PortDescription]) -> Iterator[Mapping[str, Array]]:
    """Random inputs for each of `ORDINARY_RANGES` in turn. A quantized port uses its own range."""
    generator = np.random.default_rng(0)
    for bounds in ORDINARY_RANGES:
        yield {p["name"]: random_input(p, generator, None if p["scale"] else bounds) for p in ports}


def random_input(
    port: PortDescription, generator: np.random.Generator, bounds: tuple[int, int] | None = None
) -> Array:
    dtype = np.dtype(port["dtype"])
    widest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    allowed = np.clip(port["limits"] or widest, *widest)
    low, high = np.clip(bounds or widest, *allowed)
    return np.asarray(generator.integers(low, high, port["shape"], endpoint=True), dtype)
