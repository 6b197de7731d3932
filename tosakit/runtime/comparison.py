"""Sums up how a program's outputs differ from the float model's, over any number of calls."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from lowering.masks import FINITE_MASK_THRESHOLD, MASK_GAP, MASK_THRESHOLD
from tosa_ref import Array
from tosakit.runtime.accuracy import Accuracy, OutputAccuracy, decibels
from tosakit.runtime.decisions import Decisions

# No sample counts for more than this many times the energy of the sample at the upper quartile.
_MAX_SAMPLE_WEIGHT = 4
# Slices of an output form a part of their own if all the others have this many times their energy,
_PART_GAP = 100
# provided that they are this share of their axis, and that each has been seen on this many values.
_MIN_PART_SHARE, _MIN_VALUES_PER_SLICE = 0.1, 8
# An output of a higher rank is an image or a volume, whose last axis does not hold classes.
_MAX_RANK_OF_LOGITS = 3
# Rows are judged without their offsets if that leaves a share of their energy between these two.
_EQUAL_ROWS, _MOSTLY_OFFSET = 1e-10, 0.25
# The values of one mask are at least this share of the lowest.
_SAME_MASK = 0.75


class Comparison:
    """Give it the outputs of each call, and then ask for the figures."""

    def __init__(self, names: Sequence[str]) -> None:
        self._outputs = [_OutputComparison(name) for name in names]
        self._calls = 0

    def add(self, expected: Sequence[Any], actual: Sequence[Any]) -> None:
        if len(expected) != len(actual):
            raise ValueError(
                f"the model gives {len(expected)} outputs, but the program gives {len(actual)}"
            )
        self._calls += 1
        for output, wanted, given in zip(self._outputs, expected, actual):
            if isinstance(wanted, torch.Tensor) and wanted.numel():
                output.add(wanted.detach(), given)

    @property
    def latest_error(self) -> float:
        return max((output.latest_error for output in self._outputs), default=0)

    def accuracy(self) -> Accuracy:
        outputs = tuple(output.accuracy() for output in self._outputs if output.was_seen)
        return Accuracy(outputs, self._calls)


class _OutputComparison:
    """Energies are arrays of two rows: the signal's sums of squares, and the noise's."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.was_seen = False
        self._values, self._decisions = 0, Decisions()
        self._without_offsets = np.zeros(2)
        """The energies that are left when each row's mean is taken from it."""
        self.latest_error = 0.0
        """The noise of the latest call, as a share of its signal."""
        self._holds_probabilities = True
        self._sample_energies: list[Array] = []
        self._slice_energies: dict[int, Array] = {}
        """For each axis, the energies at each index along it."""

    def add(self, expected: torch.Tensor, actual: torch.Tensor) -> None:
        if expected.shape != actual.shape:
            raise ValueError(
                f"the model's {self._name} has the shape {tuple(expected.shape)}, "
                f"but the program's has {tuple(actual.shape)}"
            )
        self.was_seen = True
        if expected.is_complex():
            self._add_energies(torch.view_as_real(expected), torch.view_as_real(actual))
        elif expected.is_floating_point():
            self._add_energies(expected, actual)
            if (axis := _class_axis(expected)) is not None:
                # Where the float model itself has a tie, any of its top classes is right.
                chosen = actual.argmax(axis, keepdim=True)
                top, best = expected.max(axis, keepdim=True)
                self._decisions.add(
                    chosen.where(expected.gather(axis, chosen) == top, best), chosen
                )
        else:
            self._decisions.add(expected, actual)

    def _add_energies(self, expected: torch.Tensor, actual: torch.Tensor) -> None:
        has_classes = _class_axis(expected) == -1
        expected, actual = torch.atleast_2d(expected.double(), actual.double())
        ordinary = ~_masks(expected, actual)
        signal = expected.where(ordinary, 0)
        noise = (expected - actual).where(ordinary, 0).nan_to_num(MASK_THRESHOLD)
        both = torch.stack([signal, noise.clamp(-MASK_THRESHOLD, MASK_THRESHOLD)])
        energies = both.square()
        if has_classes:
            offsets = both.sum(-1).square() / ordinary.sum(-1).clamp(min=1)
            self._without_offsets += (
                (energies.sum(-1) - offsets).clamp(min=0).flatten(1).sum(1).numpy()
            )
        self._holds_probabilities &= bool(signal.min() >= 0 and signal.max() <= 1)
        self._values += signal.numel()
        for axis in range(signal.dim()):
            along = energies.sum([1 + other for other in range(signal.dim()) if other != axis])
            self._slice_energies[axis] = along.numpy() + self._slice_energies.get(axis, 0)
            if axis == 0:
                self._sample_energies.append(along.numpy())
                self.latest_error = float(along[1].sum() / along[0].sum().clamp(min=1e-300))

    def accuracy(self) -> OutputAccuracy:
        decisions = self._decisions
        sqnr = (
            min(decibels(*energies.sum(1)) for energies in self._views()) if self._values else None
        )
        signal, noise = sum((each.sum(1) for each in self._sample_energies), np.zeros(2))
        return OutputAccuracy(
            self._name,
            sqnr,
            decisions.agreement,
            decisions.rare_agreement,
            decisions.certain_misses,
            float(signal),
            float(noise),
        )

    def _views(self) -> Iterator[Array]:
        """The energies of the whole output, and of whatever its largest values could hide."""
        samples = np.concatenate(self._sample_energies, 1)
        yield samples
        if self._holds_probabilities:
            return  # A probability near zero is rightly rounded to zero.
        if _EQUAL_ROWS < self._without_offsets[0] / max(samples[0].sum(), 1e-300) < _MOSTLY_OFFSET:
            yield self._without_offsets[:, None]  # A softmax or an argmax ignores the offset.
        yield _with_large_samples_scaled_down(samples)
        for slices in self._slice_energies.values():
            if self._values >= _MIN_VALUES_PER_SLICE * slices.shape[1]:
                yield from _smaller_parts(slices)


def _class_axis(output: torch.Tensor) -> int | None:
    """The axis along which an output may hold the scores of classes."""
    if 1 <= output.dim() <= _MAX_RANK_OF_LOGITS:
        return -1 if output.shape[-1] > 1 else None
    is_map = output.dim() > 1 and output.shape[1] > 1 and bool(output.float().min() >= 0)
    return 1 if is_map and bool(((output.float().sum(1) - 1).abs() < 0.01).all()) else None


def _masks(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """Where the model gives a mask, for which any value below all the others will do."""
    infinite = ~(expected.abs() < MASK_THRESHOLD)
    lowest = float(expected.where(~infinite, 0).min())
    if lowest > -FINITE_MASK_THRESHOLD:
        return infinite
    masks = infinite | (expected < _SAME_MASK * lowest)
    if masks.all() or expected[~masks].abs().max() * MASK_GAP > -lowest:
        return infinite
    return infinite | (masks & (actual < actual[~masks].min()))


def _with_large_samples_scaled_down(samples: Array) -> Array:
    signal = samples[0]
    if not signal.any():
        return samples
    most = _MAX_SAMPLE_WEIGHT * np.quantile(signal[signal > 0], 0.75, method="lower")
    return np.asarray(samples * (most / np.maximum(signal, most)))


def _smaller_parts(slices: Array) -> Iterator[Array]:
    """Each group of slices that is far smaller than all the rest, as scores are beside boxes."""
    fewest = math.ceil(_MIN_PART_SHARE * slices.shape[1])
    slices = slices[:, slices[0] > 0]
    slices = slices[:, slices[0].argsort()]
    for count in np.flatnonzero(slices[0, 1:] > _PART_GAP * slices[0, :-1]) + 1:
        if count >= fewest:
            yield slices[:, :count]
