"""Compile specs.

Layout and the order of inputs follow the model, and ports are always quantized, so ExecuTorch's
`permute_memory_to_nhwc`, `quantize_io` and `reorder_inputs` are taken and change no result.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from tosa_ref.spec.verifier import LEVELS
from tosakit.backends import Target
from tosakit.testing.stage_objects import refuse

Folder: TypeAlias = str | os.PathLike[str] | None


@dataclass(frozen=True)
class CompileSpec:
    target: Target
    custom_path: Folder = None
    """Where to leave the `.tosa` files, if anywhere."""


MAX_RANK = LEVELS["8k"].rank
"""The most axes that a tensor has at TOSA's level 8K."""


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return torch.empty(tuple(shape), device="meta").stride()


class TosaSpecification:
    @staticmethod
    def create_from_string(text: str) -> Target:
        """A target in ExecuTorch's spelling, which has `+cf`, and `+u55` for what a U55 runs."""
        version, *words = text.split("+")
        if "u55" in words:
            return Target.parse("ethos-u55-128")
        return Target.parse(
            "+".join([version, *("controlflow" if w == "cf" else w for w in words)])
        )


def get_tosa_compile_spec(
    tosa_version: str | Target,
    permute_memory_to_nhwc: bool = True,
    custom_path: Folder = None,
    *,
    tosa_debug_mode: object = None,
) -> CompileSpec:
    """A TOSA 1.0 file always says where each operator came from, whatever `tosa_debug_mode` is."""
    if isinstance(tosa_version, str):
        tosa_version = TosaSpecification.create_from_string(tosa_version)
    return CompileSpec(Target.parse(tosa_version), custom_path)


def get_vgf_compile_spec(
    tosa_spec: str | Target,
    compiler_flags: str | None = "",
    custom_path: Folder = None,
    tosa_debug_mode: object = None,
    preserve_io_quantization: bool = False,
) -> CompileSpec:
    refuse("compiler_flags", compiler_flags, "no flags are passed to a converter")
    refuse("preserve_io_quantization", preserve_io_quantization, "the host converts at each port")
    return get_tosa_compile_spec(tosa_spec, custom_path=custom_path)


@dataclass(frozen=True)
class _NpuSpecs:
    """Makes the specs of one family. The positional arguments are those of ExecuTorch 0.5."""

    family: str
    default_macs: int

    def __call__(
        self,
        permute_memory_to_nhwc: bool = True,
        quantize_io: bool = False,
        custom_path: Folder = None,
        reorder_inputs: object = None,
        *,
        macs: int | None = None,
        extra_flags: str | None = None,
        tosa_debug_mode: object = None,
        **options: Any,
    ) -> CompileSpec:
        """`options` are those of `Target.ethos_u`, such as `system_config` and `memory_mode`."""
        if not isinstance(permute_memory_to_nhwc, bool):
            raise TypeError(f"give the size as a keyword: macs={permute_memory_to_nhwc!r}")
        refuse("extra_flags", extra_flags, "give the options of Target.ethos_u instead")
        name = f"ethos-{self.family}-{macs or self.default_macs}"
        return CompileSpec(Target.ethos_u(name, **options), custom_path)


get_u55_compile_spec = _NpuSpecs("u55", 128)
get_u65_compile_spec = _NpuSpecs("u65", 256)
get_u85_compile_spec = _NpuSpecs("u85", 256)
