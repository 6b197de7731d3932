"""Tells PyTorch of the operator `tosakit::delegate`, as soon as PyTorch is imported.

`torch.export.load` needs the operator, but the commands that only read files must not wait for
PyTorch. So this module imports nothing slow, and the operator's code is imported on first use.
"""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NAME = "tosakit::delegate"


@cache
def define_operator() -> None:
    import torch

    torch.library.define(_NAME, "(Tensor tosa, str ports, Tensor[] operands) -> Tensor[]")
    torch.library.impl(_NAME, "cpu", lambda *arguments: _implementation().run(*arguments))
    torch.library.register_fake(_NAME, lambda *arguments: _implementation().trace(*arguments))


@cache
def _implementation() -> Any:
    return import_module("tosakit.runtime.delegate")


def define_operator_with_torch() -> None:
    """Define the operator now if PyTorch is imported, and otherwise right after it is."""
    if sys.modules.get("torch"):
        define_operator()
    else:
        sys.meta_path.insert(0, _TorchFinder())


class _TorchFinder:
    """Finds PyTorch as the finders after it do, and gives it a `_DefiningLoader`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "torch":
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                if spec := finder.find_spec(name, path, target):
                    spec.loader = spec.loader and _DefiningLoader(spec)  # type: ignore[assignment]
                    return spec
        return None


class _DefiningLoader:
    """Stands in for PyTorch's own loader until the module runs, and then defines the operator."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        define_operator()
