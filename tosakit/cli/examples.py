"""Calls of an exported model, from the shapes and the files that a command line gives."""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.export import ExportedProgram

from lowering.frontend.dynamic import user_inputs
from lowering.frontend.torch_private import pytree
from tosakit.cli.arrays import ARRAY_SUFFIXES, first_that_fits, read_inputs, samples, to_tensor
from tosakit.compiling.variants import Call
from tosakit.data.resized_calls import resized

_SHAPES = re.compile(r"([1-9]\d*(x[1-9]\d*)*)?(,([1-9]\d*(x[1-9]\d*)*)?)*")
_MAX_EXAMPLE_ELEMENTS = 1 << 31


class Examples:
    """Starts from the example that was saved with the program."""

    def __init__(self, exported: ExportedProgram) -> None:
        self._structure, inputs = exported.call_spec.in_spec, user_inputs(exported)
        leaves = pytree.tree_leaves(exported.example_inputs or ())
        if len(leaves) != len(inputs):
            leaves = [_stand_in(node.meta.get("val")) for node in inputs]
        self._leaves = {node.name: leaf for node, leaf in zip(inputs, leaves)}
        self.saved = {name: leaf for name, leaf in self._leaves.items() if torch.is_tensor(leaf)}

    def call(self, tensors: dict[str, torch.Tensor]) -> Call:
        args, kwargs = self._structure.unflatten((self._leaves | tensors).values())
        return args, kwargs

    def described(self, text: str) -> dict[str, torch.Tensor]:
        """The inputs that a text such as "1x32,32" or "example.npz" stands for."""
        if text.endswith(ARRAY_SUFFIXES):
            return self._tensors(list(read_inputs([text], list(self.saved))[0].values()))
        if not _SHAPES.fullmatch(text) or text.count(",") + 1 != len(self.saved):
            raise ValueError(
                f"{text!r} is neither an .npz or .npy file, nor a shape for each of "
                f"{', '.join(self.saved)}, as in {_shapes_text(self.saved.values())}"
            )
        shapes = [tuple(map(int, filter(None, shape.split("x")))) for shape in text.split(",")]
        tensors = {}
        for (name, saved), shape in zip(self.saved.items(), shapes):
            if len(shape) != saved.dim():
                raise ValueError(f"input {name!r} has {saved.dim()} dimensions, unlike in {text!r}")
            if math.prod(shape) > _MAX_EXAMPLE_ELEMENTS:
                raise ValueError(f"input {name!r} would have over 2**31 elements in {text!r}")
            # The saved values are kept, since they show which integers are masks.
            tensors[name] = resized([saved], shape)
        return tensors

    def batches(self, files: Sequence[str], shapes: Sequence[Sequence[Any]]) -> list[Any]:
        """The files' samples as calls. `shapes` has the inputs of the example and of each variant,
        and each file is split for the first of them that it fits."""
        choices = [[tuple(tensor.shape) for tensor in tensors] for tensors in shapes]
        calls = (
            self.call(self._tensors(sample))
            for arrays in read_inputs(files, list(self.saved))
            for sample in first_that_fits(partial(samples, arrays), choices)
        )
        return [(args, kwargs) if kwargs else args for args, kwargs in calls]

    def _tensors(self, arrays: Sequence[Any]) -> dict[str, torch.Tensor]:
        return {
            name: to_tensor(name, array, saved.dtype)
            for (name, saved), array in zip(self.saved.items(), arrays)
        }


def _stand_in(traced: Any) -> Any:
    """For a program that was saved without its example. A dynamic dimension gets a small size."""
    if not isinstance(traced, torch.Tensor):
        return traced
    shape = [length if isinstance(length, int) else 2 for length in traced.shape]
    return torch.zeros(shape, dtype=traced.dtype)


def _shapes_text(tensors: Any) -> str:
    return ",".join("x".join(map(str, tensor.shape)) for tensor in tensors)
