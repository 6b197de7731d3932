"""A compiled model."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

import tosa_ref
from partitioner import Partition, Port, call_delegate
from quantizer import ErrorReport
from tosa_ref import Array
from tosa_ref.ir.operators import Op
from tosakit.vela import NpuBuild

_POOR_SQNR = 20
_WORST_LAYERS_SHOWN = 3


class Program:
    """Call it as you would the model. It runs the TOSA bytes, and any fallbacks in PyTorch."""

    def __init__(
        self,
        partition: Partition,
        npu: Sequence[NpuBuild] = (),
        errors: ErrorReport | None = None,
    ) -> None:
        self.partition = partition
        self.target = partition.target
        self.delegates = partition.delegates
        self.fallbacks = partition.fallbacks
        self.npu = list(npu)
        """For an Ethos-U target, what Vela made of each delegate."""
        self.errors = errors
        """The error report, once it has been asked for."""
        self.state: dict[str, torch.Tensor] = {}
        """The buffers that the model writes, by name. They carry over between calls."""
        self.reset()

    def reset(self) -> None:
        """Put the state back to what it was when the model was compiled."""
        self.state = {name: first.clone() for name, first in self.partition.signature.state.items()}

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature = self.partition.signature
        tensors = signature.flatten(args, kwargs)
        # forward() is called directly, since a GraphModule prints a traceback when it fails.
        results = self.partition.module.forward(*tensors, *self.state.values())
        count = signature.out_spec.num_leaves
        self.state = {name: value.clone() for name, value in zip(self.state, results[count:])}
        for index, value in zip(signature.written_inputs, results[count + len(self.state) :]):
            tensors[index].copy_(value)
        return signature.out_spec.unflatten(results[:count])

    @torch.no_grad()
    def delegate_inputs(self, *args: Any, **kwargs: Any) -> list[dict[str, Array]]:
        """The arrays that each TOSA file gets in a call, to feed another runtime. State is kept."""
        tensors = self.partition.signature.flatten(args, kwargs)
        interpreter = fx.Interpreter(self.partition.module, garbage_collect_values=False)
        interpreter.run(*tensors, *self.state.values())
        calls = self.partition.module.graph.find_nodes(op="call_function", target=call_delegate)
        return [
            {p.name: p.to_array(interpreter.env[v]) for p, v in zip(delegate.inputs, node.args[2])}
            for delegate, node in zip(self.delegates, calls)
        ]

    def error_report(self) -> ErrorReport:
        """Each layer's error against float, worst first, on the kept calibration sample."""
        if self.errors is None:
            if self.partition.calibration is None:
                raise ValueError("an error report needs a program just compiled with calibration")
            self.errors = self.partition.calibration.error_report()
        return self.errors

    def export(self) -> ExportedProgram:
        """The flat host graph, with the files inside, for `torch.export.save`."""
        specs = [
            node.meta["val"] for node in self.partition.module.graph.find_nodes(op="placeholder")
        ]
        examples = tuple(torch.zeros(spec.shape, dtype=spec.dtype) for spec in specs)
        return torch.export.export(self.partition.module, examples)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the `.tosa` files and a manifest, for `tosakit.load`."""
        from tosakit.runtime import storage

        storage.save(self, Path(folder))

    def html(self) -> str:
        """A self-contained page that shows the program."""
        from tosakit.inspection import report

        return report.of_program(self)

    def _repr_html_(self) -> str:
        from tosakit.inspection import report

        return report.inline(self.html())

    def __str__(self) -> str:
        lines = [
            f"{self.target}: {_count(len(self.delegates), 'delegate')}, "
            f"{_count(len(self.fallbacks), 'operator')} on the host"
        ]
        for index, delegate in enumerate(self.delegates):
            nodes = tosa_ref.load(delegate.tosa).graph.nodes
            work = sum(bool(node.inputs) and node.op != Op.RESULT for node in nodes)
            lines.append(
                f"delegate {index}: {_count(work, 'operator')}, {len(delegate.tosa):,} bytes"
            )
            for kind in ("inputs", "outputs", "variables"):
                lines += [f"  {kind[:-1]} {_describe(port)}" for port in getattr(delegate, kind)]
            lines += [f"  Vela: {build}" for build in self.npu[index : index + 1]]
        lines += [f"host: {fallback}" for fallback in self.fallbacks]
        calibration = self.partition.calibration
        if calibration and not math.isnan(sqnr := calibration.output_sqnr):
            lines.append(f"output SQNR against float, on calibration data: {sqnr:.1f} dB")
            if sqnr < _POOR_SQNR:
                worst = self.error_report()[:_WORST_LAYERS_SHOWN]
                names = ", ".join(f"{layer.name} ({layer.own_sqnr:.1f} dB)" for layer in worst)
                lines.append(f"that is poor; the worst layers are {names}")
        return "\n".join(lines)

    __repr__ = __str__


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _describe(port: Port) -> str:
    text = f"{port.name}: {port.dtype}{list(port.shape)}{' NHWC' if port.nhwc else ''}"
    if port.scale is not None:
        return f"{text}, scale {port.scale:.4g}, zero point {port.zero_point}"
    return f"{text}, within {port.limits[0]}..{port.limits[1]}" if port.limits else text
