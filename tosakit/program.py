"""A compiled model, with the methods that run, save, inspect and deploy it."""

import os
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lowering.frontend.exporting import export
from lowering.frontend.signature import matching
from tosa_ref import Array
from tosa_ref.forking import delays_forks
from tosa_ref.ir.operators import BOOKKEEPING
from tosakit.deploy import c, pte, tflite, vgf
from tosakit.deploy.c.footprint import Footprint, footprint
from tosakit.inspection import report
from tosakit.inspection.memory import device_timelines
from tosakit.inspection.program import InspectedProgram
from tosakit.runtime import bundle, evaluation, storage
from tosakit.runtime.accuracy import Accuracy, ErrorReport, Measurable
from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import delegate_calls, ports_of
from tosakit.runtime.integer_state import integer_ports
from tosakit.runtime.ports import Port
from tosakit.runtime.running import Runner
from tosakit.runtime.state import State


class Program:
    """Call it as you would the model. It runs the TOSA bytes, and any fallbacks in PyTorch."""

    def __init__(
        self,
        contents: Contents,
        measurable: Measurable | None = None,
        variants: Mapping[str, "Program"] = {},
    ) -> None:
        """`variants` are programs that were already made for `contents.variants`."""
        self.contents, self._measurable = contents, measurable
        self.target, self.signature = contents.target, contents.signature
        self.delegates, self.fallbacks = contents.delegates, contents.fallbacks
        self.delegate_targets = contents.delegate_targets
        """For each delegate, the target of the one device that runs it."""
        self.builds: list[Any] = contents.builds
        """For each delegate, what its device's own compiler made of it, or None."""
        self.npu: list[Any] = [build for build in self.builds if build is not None]
        """The builds alone, in the delegates' order."""
        self.accuracy: Accuracy | None = None
        """How close a quantized program is to its float model, on calibration data."""
        self.errors: ErrorReport | None = None
        """The error report, once it has been asked for."""
        self.variants = {
            name: variants.get(name) or Program(variant)
            for name, variant in contents.variants.items()
        }
        """The same model at other shapes, by name. Each is a program that shares this state."""
        self._state = State(self.signature.state, integer_ports(contents))
        for variant in self.variants.values():
            variant._state = self._state

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own runner."""
        return {name: value for name, value in vars(self).items() if name != "_runner"}

    @property
    def module(self) -> fx.GraphModule:
        """The flat host graph, with a call for each delegate."""
        return self.contents.module

    @property
    def state(self) -> dict[str, torch.Tensor]:
        """The buffers that the model writes, by name. They carry over between calls."""
        return self._state.values

    @state.setter
    def state(self, values: Mapping[str, torch.Tensor]) -> None:
        self._state.assign(values)

    def reset(self) -> None:
        """Put the state back to what it was when the model was compiled."""
        self.state = self.signature.state

    def variant_for(self, *args: Any, **kwargs: Any) -> "Program":
        """The program that takes a call: this one, or else the first such variant."""
        return self._dispatch(args, kwargs)[0]

    def _dispatch(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple["Program", list[torch.Tensor]]:
        if not self.variants:
            return self, self.signature.flatten(args, kwargs)
        signatures = {name: variant.signature for name, variant in self.variants.items()}
        name, inputs = matching(self.signature, signatures, args, kwargs)
        return (self if name is None else self.variants[name]), inputs

    @delays_forks
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, inputs = self._dispatch(args, kwargs)
        return program._runner.run(inputs, program._state)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.contents, self._state.ports)

    @delays_forks
    @torch.no_grad()
    def delegate_inputs(self, *args: Any, **kwargs: Any) -> list[dict[str, Array]]:
        """The arrays that each TOSA file gets in a call, to feed another runtime. State is kept."""
        program, inputs = self._dispatch(args, kwargs)
        module = program._runner.module
        interpreter = fx.Interpreter(module, garbage_collect_values=False)
        interpreter.run(*(tensor.cpu() for tensor in inputs), *self._state.operands().values())
        return [
            {
                port.name: port.to_array(interpreter.env[operand]).copy()
                for port, operand in zip(ports_of(node.args[1]).inputs, node.args[2])
            }
            for node in delegate_calls(module.graph)
        ]

    def evaluate(
        self, model: torch.nn.Module | ExportedProgram, batches: Iterable[Any]
    ) -> Accuracy:
        """As `accuracy`, on other data. It changes neither the program nor the model."""
        measurables = [shape._measurable for shape in (self, *self.variants.values())]
        return evaluation.evaluate(self.contents, model, batches, measurables)

    def error_report(self) -> ErrorReport:
        """Each layer's error against float, worst first, on the kept calibration sample."""
        if self.errors is None:
            if self._measurable is None:
                raise ValueError("an error report needs a program just compiled with calibration")
            self.errors = self._measurable.error_report()
        return self.errors

    def export(self) -> ExportedProgram:
        """The flat host graph, with the files inside, for `torch.export.save`."""
        specs = self.signature.tensors
        inputs = [torch.zeros(spec.shape, dtype=spec.dtype, device="cpu") for spec in specs]
        return export(self.module, (*inputs, *self.signature.state.values()))

    def save(self, folder: str | os.PathLike[str], *, errors: bool = True) -> None:
        """Write the `.tosa` files and a manifest, for `tosakit.load`.

        `errors` first makes the error report, which a loaded program has no data to make.
        """
        if errors:
            self._measure_errors()
        bundle.write(self._packed(), Path(folder))

    @cached_property
    def footprint(self) -> Footprint:
        """The memory that it takes as C. Raises `DeployError` if `to_c` would."""
        return footprint(self.contents)

    def to_c(self, folder: str | os.PathLike[str], name: str | None = None) -> None:
        """Write C and its build files, for firmware. `name` defaults to the folder's."""
        c.write(self.contents, folder, name)

    def to_tflite(self, path: str | os.PathLike[str], variant: str | None = None) -> None:
        """Write a file for TensorFlow Lite Micro's Ethos-U operator."""
        tflite.write(self.contents, path, variant)

    def to_pte(self, path: str | os.PathLike[str]) -> None:
        """Write a file for ExecuTorch's Ethos-U or VGF back end, with a method for each variant."""
        pte.write(self.contents, path)

    def to_vgf(self, path: str | os.PathLike[str], variant: str | None = None) -> None:
        """Write a file for Vulkan's ML extensions."""
        vgf.write(self.contents, path, variant)

    @cached_property
    def _timelines(self) -> list[bytes]:
        """They are saved, since working them out needs PyTorch and `tosakit inspect` has none."""
        return [timeline.to_json() for timeline in device_timelines(self.contents)]

    def _measure_errors(self) -> None:
        for program in (self, *self.variants.values()):
            with suppress(ValueError):  # Without calibration data, there is no error report.
                program.error_report()

    def _packed(self) -> bundle.Bundle:
        variant_errors = {name: variant.errors for name, variant in self.variants.items()}
        state = self._state.checked(self.state)
        integers = self._state.finer_than_shown()
        packed = storage.pack(self.contents, state, self.errors, variant_errors, integers)
        for shape, timeline in zip((packed, *packed.variants.values()), self._timelines):
            packed.files[shape.prefix + bundle.TIMELINE] = timeline
        entries = [packed.manifest, *packed.manifest.get("variants", {}).values()]
        for program, entry in zip((self, *self.variants.values()), entries):
            if program.accuracy:
                entry["accuracy"] = program.accuracy.to_json()
        return packed

    def html(self) -> str:
        """A self-contained page that shows the program."""
        self._measure_errors()
        title = f"{self.contents.classes.get('', 'Program')} for {self.target}"
        return report.page(title, InspectedProgram(self._packed()))

    def _repr_html_(self) -> str:
        return report.inline(self.html())

    def __str__(self) -> str:
        lines = [
            f"{self.target}: {_count(len(self.delegates), 'delegate')}, "
            f"{_count(len(self.fallbacks), 'operator')} on the host"
        ]
        for index, delegate in enumerate(self.delegates):
            work = sum(node.op not in BOOKKEEPING for node in delegate.graph().nodes)
            device = f" on {self.delegate_targets[index]}" if self.target.companion else ""
            lines.append(
                f"delegate {index}{device}: "
                f"{_count(work, 'operator')}, {len(delegate.tosa):,} bytes"
            )
            for kind in ("inputs", "outputs", "variables"):
                lines += [f"  {kind[:-1]} {_describe(port)}" for port in getattr(delegate, kind)]
            if (build := self.builds[index]) is not None:
                lines.append(f"  {build}")
        lines += [f"host: {fallback}" for fallback in self.fallbacks]
        if self.accuracy:
            lines.append(str(self.accuracy))
            if self.accuracy.is_poor and (self.errors or self._measurable):
                lines.append(f"that is poor; the worst layers are {self.error_report().worst()}")
        for name, variant in self.variants.items():
            lines += [f"variant {name!r}:", textwrap.indent(str(variant), "  ")]
        return "\n".join(lines)

    __repr__ = __str__


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _describe(port: Port) -> str:
    text = f"{port.name}: {port.dtype}{list(port.shape)}{' NHWC' if port.nhwc else ''}"
    if port.scale is not None:
        return f"{text}, scale {port.scale:.4g}, zero point {port.zero_point}"
    return f"{text}, within {port.limits[0]}..{port.limits[1]}" if port.limits else text


def load(folder: str | os.PathLike[str]) -> Program:
    """Load what `Program.save` wrote. It needs none of the model's code, and unpickles nothing."""
    saved = bundle.read(Path(folder))
    with bundle.reading(Path(folder)):
        contents, state, integers = storage.unpack(saved)
        program = Program(contents)
        program._state.assign(state, integers)
        for shape, part in zip(
            (program, *program.variants.values()), (saved, *saved.variants.values())
        ):
            shape.errors = storage.unpack_errors(part)
            if accuracy := part.manifest.get("accuracy"):
                shape.accuracy = Accuracy.from_json(accuracy)
    return program
