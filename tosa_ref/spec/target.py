"""Targets: which TOSA a consumer takes."""

from __future__ import annotations

import re
from dataclasses import dataclass

from tosa_ref.errors import TosaError
from tosa_ref.ir.nodes import Node

PROFILES = {"1.0": ("INT", "FP"), "0.80": ("BI", "MI")}
EXTENSIONS = {
    "int16": ("INT",),
    "int4": ("INT",),
    "doubleround": ("INT",),
    "inexactround": ("INT",),
    "bf16": ("FP",),
    "fp8e4m3": ("FP",),
    "fp8e5m2": ("FP",),
    "fft": ("FP",),
    "variable": ("INT", "FP"),
    "controlflow": ("INT", "FP"),
    "dynamic": ("INT", "FP"),
}
_EXAMPLES = "'TOSA-1.0+FP', 'TOSA-1.0+INT+int16' or 'TOSA-0.80+BI'"


class TargetError(TosaError, ValueError):
    """A target string names nothing that exists."""


@dataclass(frozen=True)
class Target:
    """A TOSA version with profiles, extensions and a level."""

    version: str
    profiles: frozenset[str]
    extensions: frozenset[str] = frozenset()
    level: str = "8k"

    @classmethod
    def parse(cls, text: str | Target) -> Target:
        if isinstance(text, Target):
            return text
        match = re.fullmatch(r"TOSA-(1\.0|0\.80)(?:\.\d)?((?:\+\w+)*)", str(text).strip().upper())
        if not match:
            raise TargetError(f"unknown target {text!r}: expected one such as {_EXAMPLES}")
        version, words = match[1], set(match[2].split("+")[1:])
        profiles = words & set(PROFILES[version])
        extensions = {word.lower() for word in words - profiles} - {"8k", "nolevel"}
        known = EXTENSIONS if version == "1.0" else {}
        if unknown := sorted(extensions - set(known)):
            raise TargetError(
                f"unknown profile or extension {unknown[0]!r} in target {text!r}: "
                f"TOSA {version} has {', '.join([*PROFILES[version], *known])}"
            )
        if not profiles:
            choices = " or +".join(PROFILES[version])
            raise TargetError(f"target {text!r} names no profile: add +{choices}")
        for name in sorted(extensions):
            if profiles.isdisjoint(known[name]):
                raise TargetError(f"+{name} in target {text!r} needs +{known[name][0]}")
        level = "none" if "NOLEVEL" in words else "8k"
        return cls(version, frozenset(profiles), frozenset(extensions), level)

    def device_objection(self, node: Node) -> str | None:
        """Why a device refuses a node that TOSA allows. Targets for devices override this."""
        return None

    @property
    def has_float(self) -> bool:
        return not self.profiles.isdisjoint(("FP", "MI"))

    @property
    def has_integer(self) -> bool:
        """Whether it names the integer profile. MI holds all of BI without naming it."""
        return not self.profiles.isdisjoint(("INT", "BI"))

    def __str__(self) -> str:
        profiles = [name for name in PROFILES[self.version] if name in self.profiles]
        level = ["nolevel"] if self.level == "none" else []
        return "+".join([f"TOSA-{self.version}", *profiles, *sorted(self.extensions), *level])
