"""Compile PyTorch models to TOSA, in float or int8, and run the result in Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tosakit.runtime.registration import define_operator_with_torch

if TYPE_CHECKING:
    from lowering import RuleSet, Unsupported, Value, lowers
    from quantizer import CalibrationError, Precision
    from tosakit.backends import Backend, Target
    from tosakit.compiler import compile, prepare_qat
    from tosakit.compiling.claiming import DelegationError
    from tosakit.compiling.debugging import CompilerError
    from tosakit.deploy import DeployError
    from tosakit.program import Program, load
    from tosakit.runtime.accuracy import Accuracy, AccuracyError, AccuracyWarning
    from tosakit.runtime.calls import RESET
    from tosakit.runtime.delegate import Delegate
    from tosakit.runtime.fallbacks import Fallback
    from tosakit.runtime.ports import Port

define_operator_with_torch()

# Imported on first use, so that inspecting a file waits for no torch, and loading for no compiler.
_HOMES = {
    "lowering": ("RuleSet", "Unsupported", "Value", "lowers"),
    "quantizer": ("CalibrationError", "Precision"),
    "tosakit.backends": ("Backend", "Target"),
    "tosakit.compiler": ("compile", "prepare_qat"),
    "tosakit.compiling.claiming": ("DelegationError",),
    "tosakit.compiling.debugging": ("CompilerError",),
    "tosakit.deploy": ("DeployError",),
    "tosakit.runtime.accuracy": ("Accuracy", "AccuracyError", "AccuracyWarning"),
    "tosakit.runtime.calls": ("RESET",),
    "tosakit.runtime.delegate": ("Delegate",),
    "tosakit.runtime.fallbacks": ("Fallback",),
    "tosakit.runtime.ports": ("Port",),
    "tosakit.program": ("Program", "load"),
}
__all__ = [
    "RESET",
    "Accuracy",
    "AccuracyError",
    "AccuracyWarning",
    "Backend",
    "CalibrationError",
    "CompilerError",
    "Delegate",
    "DelegationError",
    "DeployError",
    "Fallback",
    "Port",
    "Precision",
    "Program",
    "RuleSet",
    "Target",
    "Unsupported",
    "Value",
    "compile",
    "load",
    "lowers",
    "prepare_qat",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"module 'tosakit' has no attribute {name!r}")
