"""TOSA without PyTorch: an IR, a verifier, the file format and an interpreter."""

from tosa_ref.dtypes import Array, DType, Shape
from tosa_ref.errors import TosaError, UnpredictableError
from tosa_ref.executor import Executor, evaluate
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
from tosa_ref.limits import Limits
from tosa_ref.model import Model, Trace, load
from tosa_ref.ops import define, make
from tosa_ref.target import Target, TargetError
from tosa_ref.text import listing
from tosa_ref.verifier import objection, requirements, supports, verify
from tosa_ref.wire.reader import Fault, File, read
from tosa_ref.wire.writer import write

__all__ = [
    "Array",
    "DType",
    "Executor",
    "Fault",
    "File",
    "Graph",
    "Limits",
    "Model",
    "Node",
    "Origin",
    "Shape",
    "Target",
    "TargetError",
    "TensorType",
    "TosaError",
    "Trace",
    "UnpredictableError",
    "Variable",
    "const",
    "define",
    "evaluate",
    "listing",
    "load",
    "make",
    "objection",
    "ordered",
    "originating",
    "placeholder",
    "read",
    "requirements",
    "results",
    "supports",
    "verify",
    "write",
]
