"""Runs the flat model of each shape on the calibration data, some of which is held back."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import torch

from lowering.frontend.capture import Captured
from lowering.frontend.devices import data_on_cpu
from lowering.frontend.signature import Signature
from quantizer import CalibrationError
from quantizer.calibration.statistics import Use
from tosakit.data.kept_calls import Call, KeptCalls
from tosakit.data.resized_calls import can_resize, resized_calls
from tosakit.runtime.calls import RESET, dispatched_calls, with_progress

# How many calls of another shape stand in for a variant's own.
_RESIZED_CALLS = 16
# With fewer calls than this, all are needed to find the ranges.
MIN_CALLS_TO_HOLD_BACK = 8
_HELD_BACK_SHARE = 0.25


@dataclass(frozen=True)
class Observer:
    """The example or a variant, with the flat model that takes note of what it computes."""

    variant: str | None
    captured: Captured
    observe: Callable[[Sequence[torch.Tensor], Use], Sequence[Any]]

    def run(self, call: Call, use: Use) -> list[torch.Tensor]:
        """Observe a call that has its state, and give the next state."""
        return self.captured.signature.state_among(self.observe(call.tensors, use))


class _Incoming(NamedTuple):
    batch: int
    shape: int
    inputs: list[torch.Tensor]
    after_reset: bool


@torch.no_grad()
def run_batches(shapes: Sequence[Observer], data: Iterable[Any]) -> list[KeptCalls]:
    """Call the shape that fits each batch, handing one state on from each call to the next."""
    signatures = [shape.captured.signature for shape in shapes]
    kept = [KeptCalls(signature) for signature in signatures]
    sources = [KeptCalls(signature, independent=True) for signature in signatures]
    incoming = _incoming(signatures, data)
    first = list(islice(incoming, MIN_CALLS_TO_HOLD_BACK))
    if not first:
        raise CalibrationError("the calibration data is empty, or was already read")
    first_state = list(signatures[0].state.values())
    state, previous, run_length, counts = first_state, first[0].shape, 0, Counter[int]()
    for batch, index, inputs, after_reset in chain(first, incoming):
        counts[index] += 1
        held_back = len(first) == MIN_CALLS_TO_HOLD_BACK and _is_held_back(counts[index])
        call = Call(inputs, first_state if after_reset else state, held_back, batch, after_reset)
        kept[index].add(call, follows_on=previous == index and not after_reset)
        if len(shapes) > 1:
            sources[index].add(call)
        with _naming_batch(batch):
            state = shapes[index].run(call, Use.HELD_BACK if held_back else Use.FITTED)
        previous, run_length = index, 1 if after_reset else run_length + 1
    kept[previous].ending = state, run_length
    return [own or _run_resized(shape, sources) for shape, own in zip(shapes, kept)]


def _is_held_back(number: int) -> bool:
    """Multiples of an irrational number, modulo 1, spread evenly whatever period the data has."""
    return bool(number * 2**0.5 % 1 < _HELD_BACK_SHARE)


def _incoming(signatures: Sequence[Signature], data: Iterable[Any]) -> Iterator[_Incoming]:
    after_reset = False
    for number, batch in enumerate(with_progress(data, "Calibrating")):
        if batch is RESET:
            after_reset = True
            continue
        with _naming_batch(number, ValueError):
            calls = dispatched_calls(signatures, data_on_cpu(batch))
        for index, tensors in calls:
            # A loader may use the same memory for its next batch, which is read ahead.
            yield _Incoming(number, index, [x.detach().clone() for x in tensors], after_reset)
            after_reset = False


@contextmanager
def _naming_batch(number: int, kind: type[Exception] = CalibrationError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise CalibrationError(f"calibration batch {number} {error}") from None


def _run_resized(shape: Observer, sources: Sequence[KeptCalls]) -> KeptCalls:
    """Calibrate a shape that the data lacks. Each call starts from the state of its source."""
    signature = shape.captured.signature
    count, kept = len(signature.tensors), KeptCalls(signature, independent=True)
    # Without an example's values, nothing is taken for a position.
    example = shape.captured.examples or [
        torch.zeros(spec.shape, dtype=spec.dtype) for spec in signature.tensors
    ]
    usable = [s for s in sources if s and can_resize(s.signature.tensors, signature.tensors)]
    calls = max(usable, key=len).calls(_RESIZED_CALLS) if usable else []
    model, failure = shape.captured.module(), None
    resized = resized_calls([c.inputs for c in calls], example[:count], bool(signature.state))
    for inputs, source in zip(resized, calls):
        # The first call that works must be fitted to, or this shape's own tensors have no range.
        call = Call(inputs, source.state, source.held_back and bool(kept))
        try:
            # PyTorch's own run weeds out calls that make no sense, as past the end of a cache.
            model.forward(*call.tensors)
        except (IndexError, RuntimeError) as error:
            failure = error
            continue
        kept.add(call)
        shape.run(call, Use.HELD_BACK if call.held_back else Use.FITTED)
    if not kept:
        label = "the example" if shape.variant is None else f"variant {shape.variant!r}"
        raise CalibrationError(
            f"no calibration batch fits {label}, which takes {signature}, and none could "
            "be resized to fit it: add some of that shape"
        ) from failure
    return kept
