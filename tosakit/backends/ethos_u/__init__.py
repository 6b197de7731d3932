"""Arm's Ethos-U NPUs, by way of Arm's Vela compiler."""

from tosakit.backends.ethos_u.backend import NAMES, EthosU
from tosakit.backends.ethos_u.vela import NpuBuild, VelaError

__all__ = ["NAMES", "EthosU", "NpuBuild", "VelaError"]
