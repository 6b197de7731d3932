"""Compile PyTorch models to TOSA, in float or int8, and run the result in Python."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowering import Unsupported, Value, lowers
    from partitioner import Delegate, DelegationError, Fallback, Port
    from quantizer import CalibrationError, Precision
    from tosa_ref import Target
    from tosakit.compiler import compile
    from tosakit.runtime.program import Program
    from tosakit.runtime.storage import load

# Imported on first use, so that inspecting a file does not wait for torch.
_HOMES = {
    "tosakit.compiler": ("compile",),
    "tosakit.runtime.program": ("Program",),
    "tosakit.runtime.storage": ("load",),
    "partitioner": ("Delegate", "DelegationError", "Fallback", "Port"),
    "quantizer": ("CalibrationError", "Precision"),
    "lowering": ("Unsupported", "Value", "lowers"),
    "tosa_ref": ("Target",),
}
__all__ = [
    "CalibrationError",
    "Delegate",
    "DelegationError",
    "Fallback",
    "Port",
    "Precision",
    "Program",
    "Target",
    "Unsupported",
    "Value",
    "compile",
    "load",
    "lowers",
]


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"module 'tosakit' has no attribute {name!r}")
