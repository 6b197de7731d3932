"""Compile specs.

Layout and the order of inputs follow the model, and ports are always quantized, so ExecuTorch's
`permute_memory_to_nhwc`, `quantize_io` and `reorder_inputs` are taken and change nothing.
"""

import os
from dataclasses import dataclass
from typing import TypeAlias

from tosakit.backends import Target

Folder: TypeAlias = str | os.PathLike[str] | None


@dataclass(frozen=True)
class CompileSpec:
    target: Target
    custom_path: Folder = None
    """Where to leave the `.tosa` files, if anywhere."""


def get_tosa_compile_spec(
    tosa_version: str | Target, permute_memory_to_nhwc: bool = True, custom_path: Folder = None
) -> CompileSpec:
    return CompileSpec(Target.parse(tosa_version), custom_path)


def get_u55_compile_spec(
    permute_memory_to_nhwc: bool = True,
    quantize_io: bool = False,
    custom_path: Folder = None,
    reorder_inputs: object = None,
) -> CompileSpec:
    return CompileSpec(Target.parse("ethos-u55-128"), custom_path)


def get_u85_compile_spec(
    permute_memory_to_nhwc: bool = True,
    quantize_io: bool = False,
    custom_path: Folder = None,
    reorder_inputs: object = None,
) -> CompileSpec:
    return CompileSpec(Target.parse("ethos-u85-256"), custom_path)
