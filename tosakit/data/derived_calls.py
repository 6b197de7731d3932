"""Makes calls that the data did not have, but that a program will meet.

Each stays within the values that the model's inputs held, so none asks more of a port.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lowering.frontend.signature import Signature
from lowering.masks import FINITE_MASK_THRESHOLD
from quantizer.tuning import TUNING
from tosakit.data.kept_calls import Call, KeptCalls

FlatModel = Callable[..., Sequence[Any]]
Signals = Sequence["_Signal | None"]
"""An entry for each input."""
# The typical value of an input, and its spread, are taken from this many calls.
_CALLS_FOR_SPREAD = 32
# State is run on through this many calls at a time, to learn how it grows.
_CYCLE = 32
# A state grows if a cycle adds this share of what it would if it grew in a straight line.
_LEAST_GROWTH = 0.2
# The later calls come at so many times as many calls, one after another.
_LATER_BY = 1.5
# An opposite call is unlike the data if it must lose this share of its energy to stay in range.
_MOST_CLAMPED = 0.1
# A shorter row is a list of features, rather than a picture or a recording.
_LEAST_LENGTH = 16


def varied_calls(kept: KeptCalls, signals: Signals, count: int) -> dict[str, list[Call]]:
    """Louder, quieter and noisier versions of some calls. It is empty if no input is a signal."""
    random = torch.Generator().manual_seed(0)
    changes: dict[str, Callable[[_Signal, Tensor], Tensor]] = {
        "louder": lambda signal, x: signal.scaled(x, TUNING.loudness_factor),
        "quieter": lambda signal, x: signal.scaled(x, 1 / TUNING.loudness_factor),
        "noisier": lambda signal, x: signal.with_noise(x, random),
    }
    sources = kept.for_judging(count) if any(signals) else []
    return {
        name: [replace(_changed(call, signals, change), held_back=True) for call in sources]
        for name, change in changes.items()
        if sources
    }


def opposite_calls(kept: KeptCalls, signals: Signals, count: int) -> list[Call]:
    """The calls that judge, with each picture or recording mirrored about the typical one.

    A few crops of one photo are so alike that holding one back proves little. Its negative has the
    same spread, but nothing like it was fitted to.
    """
    signals = [signal if signal and signal.has_opposite else None for signal in signals]
    sources = kept.for_judging(count) if any(signals) else []
    return [_changed(call, signals, lambda signal, x: signal.scaled(x, -1)) for call in sources]


def signals_of(kept: KeptCalls) -> Signals:
    columns = zip(*(call.inputs for call in kept.calls(_CALLS_FOR_SPREAD)))
    return [_Signal.of(torch.stack(column)) for column in columns]


def _changed(call: Call, signals: Signals, change: Callable[["_Signal", Tensor], Tensor]) -> Call:
    inputs = [change(s, x.float()).to(x.dtype) if s else x for s, x in zip(signals, call.inputs)]
    return replace(call, inputs=inputs)


class _Signal:
    """An input that measures something, as a mask, a count or a position does not."""

    def __init__(self, values: Tensor) -> None:
        self._mean, self._deviation = values.mean(0), values.std(0, correction=0)
        self._low, self._high = values.aminmax()
        self.has_opposite = self._has_opposite(values)

    def _has_opposite(self, values: Tensor) -> bool:
        """Whether it is a picture or a recording, and its mirror image is much like one too.

        Those are smooth along their longest axis. The features of a table are not, and may obey
        rules that a mirror image would break.
        """
        shape = self._mean.shape
        if max(shape, default=1) < _LEAST_LENGTH:
            return False
        energies = torch.zeros(3)
        for x in values:
            deviations = x - self._mean
            steps = deviations.diff(dim=shape.index(max(shape)))
            clamped = self.scaled(x, -1) - (self._mean - deviations)
            energies += torch.stack([part.square().sum() for part in (deviations, steps, clamped)])
        whole, of_steps, of_clamping = energies
        return bool(of_steps < whole and of_clamping < _MOST_CLAMPED * whole)

    @classmethod
    def of(cls, values: Tensor) -> "_Signal | None":
        if not values.is_floating_point() or not values.numel():
            return None
        values = values.float()
        has_masks = not (values.isfinite().all() and values.min() > -FINITE_MASK_THRESHOLD)
        return None if has_masks or (values == values.round()).all() else cls(values)

    def scaled(self, x: Tensor, gain: float) -> Tensor:
        return (self._mean + gain * (x - self._mean)).clamp(self._low, self._high)

    def with_noise(self, x: Tensor, random: torch.Generator) -> Tensor:
        noise = TUNING.added_noise * self._deviation * torch.randn(x.shape, generator=random)
        return (x + noise).clamp(self._low, self._high)


def later_calls(kept: KeptCalls, model: FlatModel, count: int) -> list[Call]:
    """Calls from the states that much longer runs would reach, if some state is still growing.

    The same calls are made three times over. Each cycle then changes a state by some share of what
    the one before did, which is all of it for a sum or a count, and that is carried forward.
    """
    (last_state, run_length), signature = kept.ending, kept.signature
    if not last_state:
        return []
    cycle = kept.calls(min(count, run_length, _CYCLE))
    states = [list(last_state)]
    try:
        for _ in range(3):
            states.append(_state_after(cycle, signature, model, states[-1]))
            if not any(_grows(a, b, len(cycle) / run_length) for a, b in zip(*states[-2:])):
                return []
    except (IndexError, RuntimeError):  # A cache is full, so the model cannot run on.
        return []
    longest = TUNING.longer_run_factor * run_length / len(cycle)
    return [
        Call(call.inputs, [_ahead(a, b, c, cycles) for a, b, c in zip(*states[1:])], True)
        for cycles, call in zip(_rising_to(longest), cycle * _CYCLE)
    ]


def _state_after(
    calls: Sequence[Call], signature: Signature, model: FlatModel, state: list[Tensor]
) -> list[Tensor]:
    for call in calls:
        state = signature.state_among(model(*call.inputs, *state))
    return state


def _grows(before: Tensor, after: Tensor, share_of_run: float) -> bool:
    if after.is_complex() or after.dtype is torch.bool or not after.numel():
        return False
    old, new = (float(x.double().abs().max()) for x in (before, after))
    return math.isfinite(new) and new > old * (1 + _LEAST_GROWTH * share_of_run / 3)


def _ahead(first: Tensor, second: Tensor, third: Tensor, cycles: float) -> Tensor:
    """A state so many cycles after the third. No cycle adds more than the one before."""
    if not _grows(second, third, 0):
        return third
    earlier, step = (second.double() - first.double()), (third.double() - second.double())
    ratio = min(float(step.norm() / earlier.norm()), 1 - 1e-9)
    steps: float = ratio * (1 - ratio**cycles) / (1 - ratio)
    return (third + step * steps).to(third.dtype)


def _rising_to(longest: float) -> Iterator[float]:
    yield 0
    steps = math.ceil(math.log(longest, _LATER_BY))
    yield from (longest / _LATER_BY**step for step in range(steps, -1, -1))
