"""What a quantized program keeps of its compilation, so that it can measure its own error."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from tosa_ref import Array, Graph, Op
from tosakit.compiling.compilation import Part
from tosakit.compiling.layer_errors import layer_errors, output_sqnr
from tosakit.runtime.accuracy import ErrorReport


class KeptForMeasuring:
    """Each region's float and integer graphs, and the few batches to compare them on."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._regions = [(part.quantized, part.samples) for part in parts if part.samples]
        copies: dict[int, Array] = {}
        for quantized, _ in self._regions:
            _copy_weights(quantized.source, copies)

    @cached_property
    def output_sqnr(self) -> float:
        """That of the worst output of any delegate. NaN if there was no calibration data."""
        return min((output_sqnr(*region) for region in self._regions), default=math.nan)

    def error_report(self) -> ErrorReport:
        if not self._regions:
            raise ValueError("an error report needs calibration data: pass calibration=")
        layers = [layer for region in self._regions for layer in layer_errors(*region)]
        return ErrorReport(sorted(layers, key=lambda layer: layer.own_sqnr))


def _copy_weights(graph: Graph, copies: dict[int, Array]) -> None:
    """Constants are views of the model's tensors, which the user may go on to train or free."""
    for node in graph.nodes:
        if node.op == Op.CONST:
            node.attrs = {name: _copied(array, copies) for name, array in node.attrs.items()}


def _copied(array: Array, copies: dict[int, Array]) -> Array:
    """The same view, of a copy of the tensor's storage. Tied weights share one copy."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, torch.Tensor):
        return array
    storage = owner.untyped_storage()
    start = storage.data_ptr()
    if start not in copies:
        copies[start] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().copy()
    offset = array.ctypes.data - start
    return np.ndarray(array.shape, array.dtype, copies[start], offset, array.strides)
