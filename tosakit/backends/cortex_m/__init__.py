"""Arm's Cortex-M processors, which run a delegate as generated C."""

from tosakit.backends.cortex_m.backend import CortexM

__all__ = ["CortexM"]
