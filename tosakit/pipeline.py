"""The passes, in order. Every way of compiling runs these, or the first few of them."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.export import ExportedProgram

import tosa_ref
from lowering import Unsupported
from lowering.frontend.exporting import TRACING
from tosakit.backends import Refusal, Target
from tosakit.compiling import (
    claiming,
    debugging,
    emitting,
    linking,
    measuring,
    optimizing,
    quantizing,
    widening,
)
from tosakit.compiling.compilation import Compilation, Options
from tosakit.compiling.kept_calls import kept_batches
from tosakit.runtime.program import Program

PASSES: dict[str, Callable[[Compilation], None]] = {
    "capture": claiming.capture,  # One flat, functional PyTorch graph.
    "claim": claiming.claim,  # Each node has float IR, or a reason to stay on the host.
    "group": claiming.group,  # The claimed nodes form regions, one for each delegate.
    "simplify": optimizing.simplify_for_quantizing,
    "optimize": optimizing.optimize,  # Layouts are chosen, and no int64 is left.
    "calibrate": quantizing.calibrate,  # Each float tensor has statistics.
    "plan": quantizing.plan,  # Each has a width, a scale and a zero point.
    "quantize": quantizing.quantize,  # The IR is in integers.
    "widen": lambda job: widening.widen(job, PASSES),  # It is accurate, if it can be.
    "legalize": emitting.legalize,  # The target takes every node.
    "tune": emitting.tune,  # The back end has applied its own rules.
    "variables": emitting.declare_variables,
    "write": emitting.write,  # Each region has its TOSA file.
    "build": emitting.build,  # The device's own compiler has taken each file.
    "link": linking.link,  # There is a program.
    "measure": measuring.measure,  # It knows how close it is to the float model.
}
# These passes see to a model's variants themselves. The others are run again for each variant.
_JOINT_PASSES = ("capture", "calibrate", "plan", "quantize", "widen", "link")


def run(job: Compilation, through: str = "measure") -> Compilation:
    """Run the passes that have not yet run, up to and including the named one."""
    names = list(PASSES)
    # Passes trace too, to functionalize and decompose, so other threads wait their turn.
    with TRACING:
        while job.passes_run <= names.index(through):
            try:
                _run_pass(job, names[job.passes_run])
            except Refusal:
                # The build has vetoed an operator, so what runs where is decided again.
                job.passes_run = names.index("claim")
                _recall_calibration(job)
    return job


def _run_pass(job: Compilation, name: str) -> None:
    with debugging.naming_failures(name):
        PASSES[name](job)
        for variant_name, variant in () if name in _JOINT_PASSES else job.variants.items():
            with debugging.naming_variant(variant_name):
                PASSES[name](variant)
        job.passes_run += 1
        debugging.dump_and_check(job, name, job.passes_run > list(PASSES).index("legalize"))


def _recall_calibration(job: Compilation) -> None:
    """Data that is not a list or a tuple is read only once, so its kept calls stand in for it."""
    kept = [member.kept_calls for member in job.family if member.kept_calls]
    if kept and not isinstance(job.calibration, list | tuple):
        job.calibration = kept_batches(kept)


def unbuilt_program(job: Compilation) -> Program:
    """The program as it stands before the device's own compiler runs."""
    run(job, through="write")
    with debugging.naming_failures("link"):
        linking.link(job)
    return job.program


def partition(
    program: ExportedProgram, target: str | tosa_ref.Target, calibration: Iterable[Any] | None
) -> Program:
    return unbuilt_program(Compilation(program, Target.parse(target), calibration))


def lower(program: ExportedProgram, target: str | tosa_ref.Target) -> tosa_ref.Graph:
    job = Compilation(program, Target.parse(target), None, Options(whole=True), may_quantize=False)
    try:
        parts = run(job, through="tune").parts
    except claiming.DelegationError as error:
        raise Unsupported(str(error)) from None
    if len(parts) != 1:
        raise Unsupported(f"the program makes {len(parts)} delegates, not one")
    return parts[0].graph
