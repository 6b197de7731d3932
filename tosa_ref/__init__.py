"""TOSA without PyTorch: an IR, a verifier, the file format and an interpreter."""

from tosa_ref.errors import TosaError, UnpredictableError
from tosa_ref.interpreter.executor import Executor, evaluate
from tosa_ref.interpreter.model import Model, Trace, load
from tosa_ref.ir.dtypes import Array, DType, Shape
from tosa_ref.ir.nodes import (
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
from tosa_ref.ir.operators import Op
from tosa_ref.ir.table import define, make
from tosa_ref.ir.text import listing
from tosa_ref.limits import Limits
from tosa_ref.spec.target import Target, TargetError
from tosa_ref.spec.verifier import objection, requirements, supports, verify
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
    "Op",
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
