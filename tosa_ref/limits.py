"""Limits on what a file may ask of the machine that runs it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Each is checked before the memory or time is spent.

    tensor_bytes: the size of any one tensor that an operator computes.
    live_bytes: the size of all computed tensors that are needed at the same moment.
    nesting: how deep COND_IF and WHILE_LOOP may nest.
    iterations: the loop iterations and branches of one run, all together.
    work: the steps of one run, each about one element's arithmetic, beyond those that the sizes
        of the file and its inputs account for.
    """

    tensor_bytes: int = 1 << 30
    live_bytes: int = 2 << 30
    nesting: int = 32
    iterations: int = 100_000
    work: int = 1 << 29


DEFAULT_LIMITS = Limits()
