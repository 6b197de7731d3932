"""Streams calibration data through the whole model, so that each region sees its own inputs."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import fx
from torch.utils import _pytree as pytree

from lowering import Signature, TensorSpec
from partitioner.emit import Prepared
from partitioner.plan import Plan
from quantizer import (
    CalibrationError,
    ErrorReport,
    Precision,
    Quantized,
    Quantizer,
    layer_errors,
    output_sqnr,
)
from tosa_ref import Array, Target

_KEPT_BATCHES = 4
_KEPT_BYTES = 16 << 20


@dataclass(frozen=True)
class Calibration:
    """For each region, its integer graph, and the few batches that are kept to measure it."""

    quantized: list[Quantized]
    samples: list[list[list[Array]]]

    @cached_property
    def output_sqnr(self) -> float:
        """That of the worst output of any delegate. NaN if there was no calibration data."""
        pairs = zip(self.quantized, self.samples)
        return min(
            (output_sqnr(graph, sample) for graph, sample in pairs if sample), default=math.nan
        )

    def error_report(self) -> ErrorReport:
        if not any(self.samples):
            raise ValueError("an error report needs calibration data: pass calibration=")
        layers = [
            layer for pair in zip(self.quantized, self.samples) for layer in layer_errors(*pair)
        ]
        return ErrorReport(sorted(layers, key=lambda layer: layer.own_sqnr))


def calibrate(
    plan: Plan,
    prepared: Sequence[Prepared],
    signature: Signature,
    data: Iterable[Any] | None,
    target: Target,
    precision: Mapping[str, Precision],
) -> Calibration:
    quantizers = [
        Quantizer(part.graph, target, precision, region.state)
        for part, region in zip(prepared, plan.regions)
    ]
    samples: list[list[list[Array]]] = [[] for _ in prepared]

    def observe_region(index: int, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        part, sample = prepared[index], samples[index]
        arrays = [port.to_array(tensor) for port, tensor in zip(part.inputs, tensors)]
        size = sum(array.nbytes for array in arrays)
        if not sample or (len(sample) < _KEPT_BATCHES and (len(sample) + 1) * size < _KEPT_BYTES):
            sample.append([array.copy() for array in arrays])
        results = quantizers[index].statistics.run(arrays)
        return [port.to_tensor(result) for port, result in zip(part.outputs, results)]

    def call(graph: fx.Graph, _: Any, index: int, operands: list[fx.Node]) -> list[fx.Node]:
        node = graph.call_function(observe_region, (index, operands))
        count = len(prepared[index].outputs)
        return [graph.call_function(operator.getitem, (node, i)) for i in range(count)]

    if data is not None:
        run_batches(plan.host_module(call).forward, signature, data)
    return Calibration([quantizer.finish() for quantizer in quantizers], samples)


@torch.no_grad()
def run_batches(flat_model: Any, signature: Signature, data: Iterable[Any]) -> None:
    """Call a flat model on each batch, handing its state on from one to the next."""
    if isinstance(data, torch.Tensor):
        data = [data]
    console = Console(stderr=True)
    if console.is_terminal:
        data = track(data, "Calibrating", console=console, transient=True)
    state, first, calls = list(signature.state.values()), signature.out_spec.num_leaves, 0
    for number, batch in enumerate(data):
        try:
            for tensors in _calls(signature, batch):
                state = flat_model(*tensors, *state)[first : first + len(state)]
                calls += 1
        except CalibrationError as error:
            raise CalibrationError(f"calibration batch {number} {error}") from None
    if not calls:
        raise CalibrationError("the calibration data is empty, or was already read")


def _calls(signature: Signature, batch: Any) -> Iterator[list[torch.Tensor]]:
    """The flat inputs of a batch. One of another size than the example is cut or filled to fit."""
    args, keywords = signature.in_spec.child(0), signature.in_spec.child(1).context
    if isinstance(batch, Mapping) and keywords and not args.num_children:
        call: tuple[Any, Any] = (), batch
    else:
        values = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        if (
            keywords
            and len(values) == 2
            and isinstance(values[1], Mapping)
            and set(values[1]) == set(keywords)
        ):
            call = values[0] if isinstance(values[0], tuple | list) else values[:1], values[1]
        else:
            # A DataLoader's labels come after the inputs.
            count = args.num_children
            call = values[:count], dict(zip(keywords, values[count:]))
    specs = [spec for spec in signature.inputs if isinstance(spec, TensorSpec)]
    tensors = [leaf for leaf in pytree.tree_leaves(call) if isinstance(leaf, torch.Tensor)]
    sizes = {
        (t.shape[:1], spec.shape[:1]) for t, spec in zip(tensors, specs) if t.shape != spec.shape
    }
    pieces = [call]
    if len(sizes) == 1 and len(tensors) == len(specs) and all(map(all, sizes)):
        (have,), (want,) = sizes.pop()
        if have and all(t.shape[1:] == spec.shape[1:] for t, spec in zip(tensors, specs)):
            cut = {id(t) for t, spec in zip(tensors, specs) if t.shape != spec.shape}
            pieces = [
                pytree.tree_map(lambda v, rows=rows: v[rows] if id(v) in cut else v, call)
                for rows in (torch.arange(at, at + want) % have for at in range(0, have, want))
            ]
    for piece in pieces:
        try:
            yield signature.flatten(*piece)
        except (TypeError, ValueError) as error:
            raise CalibrationError(f"does not fit the example inputs: {error}") from None
