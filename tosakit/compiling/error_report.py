"""What a program keeps of its compilation, to measure each layer's error when it is asked to."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from tosa_ref import Array, Node, Op, ordered
from tosakit.compiling.layer_errors import ProbedRegion, layer_errors, saturation_by_layer
from tosakit.compiling.stages import Shape
from tosakit.runtime.accuracy import ErrorReport


class KeptRegions:
    """Each region's float and integer graphs, and the few batches to compare them on."""

    def __init__(self, shape: Shape, copies: dict[int, Array]) -> None:
        """`copies` has the model's tensors that were copied for other shapes, by address."""
        self._regions: dict[int, tuple[ProbedRegion, list[Sequence[Array]]]] = {}
        self._float_ports = [
            [
                replace(port, dtype=node.dtype.numpy, scale=None)
                for port, node in zip(part.inputs, quantized.source.inputs)
            ]
            for part, quantized in zip(shape.parts, shape.quantized)
        ]
        for index, (quantized, calibration) in enumerate(zip(shape.quantized, shape.calibrations)):
            if calibration.samples:
                region = ProbedRegion.of(quantized)
                nodes = ordered([*region.source.nodes, *region.integers.nodes])
                own = region.with_nodes(_with_own_weights(nodes, copies))
                self._regions[index] = own, calibration.some_samples()

    def error_report(self) -> ErrorReport:
        if not self._regions:
            raise ValueError("an error report needs calibration data: pass calibration=")
        layers = [
            replace(layer, delegate=index)
            for index, region in self._regions.items()
            for layer in layer_errors(*region)
        ]
        return ErrorReport(sorted(layers, key=lambda layer: (layer.ranking_sqnr, layer.own_sqnr)))

    def saturation(self, delegate: int, operands: Mapping[str, torch.Tensor]) -> dict[str, float]:
        if delegate not in self._regions:
            return {}
        ports = self._float_ports[delegate]
        arrays = [
            port.to_array(operands[port.name])
            if port.name in operands
            else np.zeros(port.shape, port.dtype)
            for port in ports
        ]
        return saturation_by_layer(self._regions[delegate][0], arrays)


def _with_own_weights(nodes: Sequence[Node], copies: dict[int, Array]) -> dict[Node, Node]:
    """Constants are views of the model's tensors, which the user may go on to train or free."""
    new: dict[Node, Node] = {}
    for node in nodes:
        attrs = node.attrs
        if node.op == Op.CONST:
            attrs = {name: _copied(array, copies) for name, array in attrs.items()}
        new[node] = replace(node, inputs=tuple(new[x] for x in node.inputs), attrs=attrs)
    return new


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
