"""Counts how often a program decides as its float model does, overall and in each rare class."""

import math
from collections import Counter

import torch

# A class is rare if it is chosen less than this share as often as the commonest.
_RARE_SHARE = 0.25
# With more classes than this, each is seen too seldom to be judged by itself.
_MAX_CLASSES = 256


class Decisions:
    def __init__(self) -> None:
        self._made = self._missed = 0
        self._wanted: Counter[int] = Counter()
        self._involved: Counter[int] = Counter()
        """How often either side chose each class."""
        self._mistaken: Counter[int] = Counter()

    def add(self, expected: torch.Tensor, actual: torch.Tensor) -> None:
        wrong = expected != actual
        self._made, self._missed = self._made + wrong.numel(), self._missed + int(wrong.sum())
        if len(self._wanted) <= _MAX_CLASSES:
            wanted, given_instead = _counts(expected), _counts(actual[wrong])
            self._wanted += wanted
            self._involved += wanted + given_instead
            self._mistaken += _counts(expected[wrong]) + given_instead

    @property
    def agreement(self) -> float | None:
        return (self._made - self._missed) / self._made if self._made else None

    @property
    def rare_agreement(self) -> float | None:
        worst = self._worst_rare_class()
        return None if worst is None else 1 - worst[0] / worst[1]

    @property
    def certain_misses(self) -> float:
        return max(
            _certain_share(self._missed, self._made),
            _certain_share(*self._worst_rare_class() or (0, 0)),
        )

    def _worst_rare_class(self) -> tuple[int, int] | None:
        """Its mistakes, and the places where either side chose it."""
        commonest = max(self._wanted.values(), default=0)
        rare = (
            (self._mistaken[label], count)
            for label, count in (
                self._involved.items() if len(self._wanted) <= _MAX_CLASSES else ()
            )
            if self._wanted[label] < _RARE_SHARE * commonest
        )
        return max(rare, key=lambda pair: (_certain_share(*pair), pair[0] / pair[1]), default=None)


def _counts(labels: torch.Tensor) -> Counter[int]:
    values, counts = labels.long().unique(return_counts=True)
    return Counter(dict(zip(values.tolist(), counts.tolist())))


def _certain_share(misses: int, count: int) -> float:
    """A count varies by about its square root, and a near tie or two can go either way."""
    return max(misses - math.sqrt(misses) - 2, 0) / max(count, 1)
