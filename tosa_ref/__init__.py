"""TOSA without PyTorch: an IR, a verifier, the file format and an interpreter."""

from tosa_ref.dtypes import Array, DType, Shape
from tosa_ref.errors import TosaError, UnpredictableError
from tosa_ref.ir import (
    Graph,
    Node,
    Origin,
    TensorType,
    Variable,
    const,
    ordered,
    originating,
    placeholder,
    results,
)
from tosa_ref.ops import define, make
from tosa_ref.target import Target, TargetError
from tosa_ref.text import listing
from tosa_ref.verifier import objection, requirements, supports, verify

__all__ = [
    "Array",
    "DType",
    "Graph",
    "Node",
    "Origin",
    "Shape",
    "Target",
    "TargetError",
    "TensorType",
    "TosaError",
    "UnpredictableError",
    "Variable",
    "const",
    "define",
    "listing",
    "make",
    "objection",
    "ordered",
    "originating",
    "placeholder",
    "requirements",
    "results",
    "supports",
    "verify",
]
