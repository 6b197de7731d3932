"""Limits on what a file may ask of the machine that runs it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Each limit is checked before the memory or time is spent.

    tensor_bytes: the size of any one tensor that an operator computes.
    live_bytes: the size of all computed tensors that are needed at the same moment.
    nesting: how deep COND_IF and WHILE_LOOP may nest.
    iterations: the total number of loop iterations and branches in one run.
    work: the steps that one run may take, where a step is about one element's arithmetic. A model
        is also allowed steps in proportion to the size of its file times that of its inputs.
    """

    tensor_bytes: int = 1 << 30
    live_bytes: int = 2 << 30
    nesting: int = 32
    iterations: int = 100_000
    work: int = 1 << 29


DEFAULT_LIMITS = Limits()
