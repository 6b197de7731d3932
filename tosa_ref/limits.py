"""Limits on what a file may ask of the machine that runs it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Each is checked before the memory or time is spent.

    tensor_bytes: the size of any one tensor that an operator computes.
    live_bytes: the size of all computed tensors that are needed at the same moment.
    nesting: how deep COND_IF and WHILE_LOOP may nest.
    iterations: the loop iterations and branches of one run, all together.
    """

    tensor_bytes: int = 1 << 30
    live_bytes: int = 2 << 30
    nesting: int = 32
    iterations: int = 100_000


DEFAULT_LIMITS = Limits()
