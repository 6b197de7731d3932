"""Running each delegate on something other than tosakit's interpreter, which must agree with it."""

import unittest
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tosa_ref import Array
from tosa_ref.arm import check_profile, run_reference_model
from tosakit.backends.cortex_m import CortexM
from tosakit.backends.cortex_m.qemu.harness import Case, Harness
from tosakit.deploy import vulkan
from tosakit.deploy.c.processor import tolerances
from tosakit.program import Program
from tosakit.runtime.delegate import Delegate
from tosakit.testing.compare import largest, require_close


def _feeds(program: Program, inputs: Sequence[Any]) -> Iterator[tuple[Delegate, dict[str, Array]]]:
    return zip(program.delegates, program.delegate_inputs(*inputs))


def _tensors(ours: Array, theirs: Array) -> list[torch.Tensor]:
    dtype = ours.dtype if ours.dtype.kind in "biu" else np.dtype(np.float32)
    return [torch.from_numpy(np.array(array, dtype)) for array in (ours, theirs)]


def _require_same(
    delegate: Delegate,
    arrays: dict[str, Array],
    theirs: Mapping[str, Array],
    runner: str,
    atol: float = 0,
    rtol: float = 0,
) -> None:
    for name, ours in delegate.load().run(arrays).items():
        got, want = _tensors(ours, theirs[name])
        require_close(f"{name} differs from {runner}", got, want, atol, rtol)


def require_arm_agrees(program: Program, inputs: Sequence[Any], atol: float, rtol: float) -> None:
    """Each file passes Arm's profile check, and gives our results on Arm's reference model."""
    if program.target.version != "1.0":
        raise ValueError(
            f"Arm's reference model reads TOSA 1.0, and the target is {program.target}"
        )
    for (delegate, arrays), target in zip(_feeds(program, inputs), program.delegate_targets):
        check_profile(delegate.tosa, target)
        theirs = run_reference_model(delegate.tosa, arrays)
        _require_same(delegate, arrays, theirs, "Arm's reference model", atol, rtol)


def require_builds_agree(program: Program, inputs: Sequence[Any]) -> None:
    """What a device's own compiler built gives the TOSA's bits, if the back end can run it."""
    runners = [program.contents.build_of(i).runner() for i in range(len(program.delegates))]
    for run, (delegate, arrays) in zip(runners, _feeds(program, inputs) if any(runners) else ()):
        if run:
            _require_same(delegate, arrays, run(arrays), "the device's commands")


def require_qemu_agrees(program: Program, inputs: Sequence[Any]) -> None:
    """The C of each delegate for a Cortex-M gives the TOSA's results on that processor."""
    for index, target in enumerate(program.delegate_targets):
        if isinstance(target.backend, CortexM):
            arrays = program.delegate_inputs(*inputs)[index]
            _require_c_agrees(program.delegates[index], arrays, target.backend.processor)


def _require_c_agrees(delegate: Delegate, arrays: dict[str, Array], processor: str) -> None:
    graph = delegate.graph()
    harness = Harness([Case(graph, [arrays[node.name] for node in graph.inputs])])
    # A warning that another release of GCC adds must not fail the user's test.
    (outputs,) = harness.results(harness.on_qemu(processor, warnings=()).reports)
    if outputs is None:
        raise AssertionError(f"the C for {processor} refuses the inputs")
    expected, (for_floats, for_integers) = delegate.load().run(arrays), tolerances(graph)
    for name, output in zip(graph.output_names, outputs):
        want, got = _tensors(expected[name], output)
        share = for_floats if want.is_floating_point() else for_integers
        atol = share * largest(want.double()[want.isfinite()])
        require_close(
            f"{name} differs in the C for {processor}", got.double(), want.double(), atol, 0
        )


def require_vulkan_agrees(
    program: Program, inputs: Sequence[Any], atol: float, rtol: float
) -> None:
    """Each delegate gives our results on Vulkan. Without Vulkan, the test is skipped."""
    if reason := vulkan.unavailable_reason():
        raise unittest.SkipTest(f"the TOSA checks passed, but Vulkan cannot run: {reason}")
    for (delegate, arrays), theirs in zip(_feeds(program, inputs), vulkan.run(program, *inputs)):
        _require_same(delegate, arrays, theirs, "Vulkan", atol, rtol)
