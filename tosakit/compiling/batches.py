"""Runs the flat model of each shape on the calibration data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowering.frontend.capture import Captured
from lowering.frontend.devices import data_on_cpu
from quantizer import CalibrationError
from tosakit.compiling.derived_calls import can_derive, derived_calls
from tosakit.compiling.kept_calls import KeptCalls
from tosakit.runtime.calls import dispatched_calls, with_progress

# How many calls of another shape stand in for a variant's own.
_DERIVED_CALLS = 16


@dataclass(frozen=True)
class Observer:
    """The example or a variant, with the flat model that takes note of what it computes."""

    variant: str | None
    captured: Captured
    observe: Callable[..., Sequence[Any]]

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Observe a call's inputs and state, and give the next state."""
        signature = self.captured.signature
        results = self.observe(*tensors)[signature.out_spec.num_leaves :]
        return list(results[: len(signature.state)])


@torch.no_grad()
def run_batches(shapes: Sequence[Observer], data: Iterable[Any]) -> list[KeptCalls]:
    """Call the shape that fits each batch, handing one state on from each call to the next."""
    signatures = [shape.captured.signature for shape in shapes]
    kept = [KeptCalls(signature) for signature in signatures]
    sources = [KeptCalls(signature, independent=True) for signature in signatures]
    state, previous = list(signatures[0].state.values()), None
    for number, batch in enumerate(with_progress(data, "Calibrating")):
        try:
            calls = dispatched_calls(signatures, data_on_cpu(batch))
        except ValueError as error:
            raise CalibrationError(f"calibration batch {number} {error}") from None
        try:
            for index, tensors in calls:
                kept[index].add(tensors, () if previous in (None, index) else state, number)
                if len(shapes) > 1:
                    sources[index].add(tensors, state)
                state, previous = shapes[index].run([*tensors, *state]), index
        except CalibrationError as error:
            raise CalibrationError(f"calibration batch {number} {error}") from None
    if not any(kept):
        raise CalibrationError("the calibration data is empty, or was already read")
    return [own or _run_derived(shape, sources) for shape, own in zip(shapes, kept)]


def _run_derived(shape: Observer, sources: Sequence[KeptCalls]) -> KeptCalls:
    """Calibrate a shape that the data lacks. Each call starts from the state of its source."""
    signature = shape.captured.signature
    count, kept = len(signature.tensors), KeptCalls(signature, independent=True)
    # Without an example's values, nothing is taken for a position.
    example = shape.captured.examples or [
        torch.zeros(spec.shape, dtype=spec.dtype) for spec in signature.tensors
    ]
    usable = [s for s in sources if s and can_derive(s.signature.tensors, signature.tensors)]
    calls = max(usable, key=len).calls(_DERIVED_CALLS) if usable else []
    model, failure = shape.captured.module(), None
    derived = derived_calls(
        [call[:count] for call in calls], example[:count], bool(signature.state)
    )
    for tensors, source in zip(derived, calls):
        try:
            # PyTorch's own run weeds out calls that make no sense, as past the end of a cache.
            model.forward(*tensors, *source[count:])
        except (IndexError, RuntimeError) as error:
            failure = error
            continue
        kept.add(tensors, source[count:])
        shape.run([*tensors, *source[count:]])
    if not kept:
        label = "the example" if shape.variant is None else f"variant {shape.variant!r}"
        raise CalibrationError(
            f"no calibration batch fits {label}, which takes {signature}, and none could "
            "be resized to fit it: add some of that shape"
        ) from failure
    return kept
