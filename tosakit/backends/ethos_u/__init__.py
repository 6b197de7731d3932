"""Arm's Ethos-U NPUs, by way of Arm's Vela compiler."""

from tosakit.backends.ethos_u.backend import NAMES, EthosU
from tosakit.backends.ethos_u.build import Layer, NpuBuild, NpuPort
from tosakit.backends.ethos_u.vela import NpuWarning, VelaError

__all__ = ["NAMES", "EthosU", "Layer", "NpuBuild", "NpuPort", "NpuWarning", "VelaError"]
