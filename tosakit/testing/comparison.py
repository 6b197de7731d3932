"""Runs a stage beside those that judge it, one call after another."""

from collections.abc import Sequence
from typing import Any

import torch

from tosakit.compiling.stages import Shape
from tosakit.testing import culprit, devices
from tosakit.testing.calls import Effects, observe, paired, state_of, tensors_in
from tosakit.testing.compare import (
    as_real,
    is_real_valued,
    largest,
    ordinary,
    require_close,
    root_mean_square,
)
from tosakit.testing.judging import QuantizedResult, Tolerance
from tosakit.testing.quantize_stage import Quantization
from tosakit.testing.quantized_graph import result_steps
from tosakit.testing.stages import Stage, copied


class Comparison:
    """Each model keeps its own state from one `run` to the next.

    With `only_the_graph`, a quantized result must be close to the quantized graph's.
    """

    def __init__(
        self,
        tested: Stage,
        eager: Stage,
        inputs: Sequence[Any],
        tolerance: Tolerance,
        quantization: Quantization | None,
        only_the_graph: bool,
    ) -> None:
        self.tolerance, self.may_have_culprit = tolerance, False
        self._inputs, self._quantization = inputs, quantization
        self._only_the_graph, self._is_for_device = only_the_graph, tested.is_for_device
        self._program, self._tested, self._eager = tested.program, tested.fresh(), eager.fresh()
        self._first_state = state_of(eager.artifact)
        self._state_before: dict[str, torch.Tensor] = {}
        if quantization:
            self._graph = copied(quantization.graph)
            self._roundings = iter(quantization.rounding.calls(tensors_in(inputs)))

    def flat_inputs(self, shape: Shape) -> tuple[torch.Tensor, ...]:
        """The inputs of the last call, and the state in which the eager module began it."""
        state = shape.captured.signature.state
        before = (self._state_before.get(name, first) for name, first in state.items())
        return (*tensors_in(self._inputs), *before)

    def run(self, reference_model: bool = False, compare_outputs: bool = True) -> None:
        program, quantization = self._program, self._quantization
        self.may_have_culprit = False
        if program:
            if reference_model:
                devices.require_arm_agrees(program, self._inputs, *self.tolerance.for_floats)
            devices.require_builds_agree(program, self._inputs)
            if self._is_for_device:
                devices.require_qemu_agrees(program, self._inputs)
        actual = observe(self._tested, self._inputs, list(self._first_state))
        if not compare_outputs:
            return
        self._state_before = {name: x.clone() for name, x in state_of(self._eager).items()}
        eager = self._eager_effects(actual)
        if program and quantization:
            culprit.require_right_lowerings(
                quantization.shape, self.flat_inputs(quantization.shape)
            )
        self.may_have_culprit = bool(program) and not (quantization and quantization.edited)
        if quantization:
            self._compare_quantized(quantization, actual, eager)
            return
        for name, got, want in paired(actual, eager, "the eager module"):
            what = f"{name} differs from the eager module"
            require_close(what, got, want, *self.tolerance.for_floats)

    def _eager_effects(self, actual: Effects) -> Effects:
        """A program holds only the state that it writes, so the rest must not have changed."""
        effects = observe(self._eager, self._inputs, list(self._first_state))
        buffers = dict(self._eager.named_buffers(remove_duplicate=False))  # type: ignore[attr-defined]
        held = [buffers[name] for name in buffers if f"state {name!r}" in actual]
        for name, first in self._first_state.items():
            if (key := f"state {name!r}") not in actual:
                now, buffer = effects.pop(key, first), buffers.get(name)
                # A buffer with two names is held under one of them.
                if buffer is not None and not any(buffer is other for other in held):
                    require_close(f"the eager module writes {key}, which is lost", first, now, 0, 0)
        return effects

    def _compare_quantized(
        self, quantization: Quantization, actual: Effects, eager: Effects
    ) -> None:
        from_graph = observe(self._graph, self._inputs, list(self._first_state))
        steps, roundings = result_steps(quantization.graph), next(self._roundings)
        for name, got, want in paired(actual, eager, "the eager module"):
            if name not in roundings:
                # The captured graph does not write this input or buffer, so nothing may.
                require_close(f"{name} differs from the eager module", got, want, 0, 0)
                continue
            rounding = None if quantization.edited else roundings[name]
            result = QuantizedResult(
                name, got, want, from_graph[name], steps.get(name, 0), rounding
            )
            result.require_right(self.tolerance, self._only_the_graph)


def require_similar(
    tested: Stage,
    eager: Stage,
    inputs: Sequence[Any],
    quantization: Quantization | None,
    most_error: float | None,
    least_cosine: float | None,
) -> None:
    """Each float output has at most a relative error, and at least a cosine similarity."""
    actual, expected = (observe(stage.fresh(), inputs, ()) for stage in (tested, eager))
    for name, ours, theirs in paired(actual, expected, "the eager module"):
        kept = ordinary(as_real(theirs))
        got, want = as_real(ours)[kept], as_real(theirs)[kept]
        step = quantization.rounding.steps.get(name, 0) if quantization else 0
        # Zeros have no relative error, and a result within one step is as close as can be.
        if not is_real_valued(theirs) or not want.any() or largest(got - want) <= step:
            continue
        error = root_mean_square(got - want) / root_mean_square(want)
        cosine = float(got @ want / (got.norm() * want.norm()))
        if most_error is not None and not error <= most_error:
            raise AssertionError(
                f"{name} differs from the eager module by a relative error of {error:.3g}, "
                f"and the threshold is {most_error:g}"
            )
        if least_cosine is not None and not cosine >= least_cosine:
            raise AssertionError(
                f"{name} has a cosine similarity of {cosine:.3g} with the eager module's, "
                f"and the threshold is {least_cosine:g}"
            )
