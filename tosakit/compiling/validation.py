"""The user's own score of a model, which `validate` and `max_drop` give."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram

from tosakit.runtime.accuracy import AccuracyWarning
from tosakit.runtime.borrowing import borrowed

Validate: TypeAlias = Callable[[Any], float]


@dataclass(frozen=True)
class Validation:
    validate: Validate
    max_drop: float | None
    float_score: float

    def score(self, program: object) -> float:
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
            return _score(self.validate, program)

    def shortfall(self, score: float) -> float:
        """It is zero or less for a score that will do."""
        if self.max_drop is None:
            return 0
        # A drop of exactly `max_drop` must not fail by the rounding of the subtraction.
        return self.float_score - score - self.max_drop * (1 + 1e-9)


def validation_of(
    model: torch.nn.Module | ExportedProgram,
    validate: Validate | None,
    max_drop: float | None,
    in_eval_mode: bool = False,
) -> Validation | None:
    """Check the two options, and score the float model, which is left as it was."""
    is_number = isinstance(max_drop, Real) and not isinstance(max_drop, bool)
    if max_drop is not None and not (is_number and 0 <= max_drop < math.inf):
        raise ValueError(f"max_drop takes a number that is not negative, not {max_drop!r}")
    if validate is None:
        if max_drop is not None:
            raise ValueError("max_drop needs validate=, the function that gives the score")
        return None
    if not callable(validate):
        raise TypeError(f"validate takes a function of a model, not {type(validate).__name__}")
    module = model.module() if isinstance(model, ExportedProgram) else model
    with borrowed(module):
        return Validation(
            validate, max_drop, _score(validate, module.eval() if in_eval_mode else module)
        )


@torch.no_grad()
def _score(validate: Validate, run: object) -> float:
    score: Any = validate(run)
    if not hasattr(score, "__float__") or not math.isfinite(float(score)):
        raise ValueError(f"validate must return a finite number, but returned {score!r}")
    return float(score)
