"""A fluent tester for the whole pipeline, with the interface of ExecuTorch 0.5's ArmTester."""

from tosakit.testing.specs import (
    CompileSpec,
    get_tosa_compile_spec,
    get_u55_compile_spec,
    get_u85_compile_spec,
)
from tosakit.testing.tester import ArmTester, StageError

__all__ = [
    "ArmTester",
    "CompileSpec",
    "StageError",
    "get_tosa_compile_spec",
    "get_u55_compile_spec",
    "get_u85_compile_spec",
]
