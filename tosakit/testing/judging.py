"""Whether one result of a quantized program is right. docs/testing.md states these rules."""

import math
from dataclasses import dataclass

import torch

from tosakit.testing.compare import (
    as_real,
    difference,
    is_real_valued,
    largest,
    ordinary,
    require_close,
    root_mean_square,
    sqnr,
)
from tosakit.testing.rounding import STEPS_8_BIT, Rounding

DEFAULT_TOLERANCE = 1e-3
# Room for the float32 rounding of a whole number of steps.
_STEP_SLACK = 1.001
# The compiler leaves room beyond the calibrated range, which makes a step at most this much longer.
_MOST_HEADROOM = 2.0
# How many times the error of PyTorch's own rounding a result may have. The wide margin is for a
# result that the quantized graph confirms, and for single elements, at which an operator may
# magnify the rounding inside it.
_MARGIN, _WIDE_MARGIN = 1.5, 4.0


@dataclass(frozen=True)
class Tolerance:
    """What the user allows. An `atol` or `rtol` of None was not given."""

    atol: float | None
    rtol: float | None
    qtol: float
    min_sqnr: float | None

    @property
    def for_floats(self) -> tuple[float, float]:
        return (
            DEFAULT_TOLERANCE if self.atol is None else self.atol,
            DEFAULT_TOLERANCE if self.rtol is None else self.rtol,
        )


@dataclass(frozen=True)
class QuantizedResult:
    """One result of one call, from the program and from those that judge it."""

    name: str
    actual: torch.Tensor
    eager: torch.Tensor
    from_graph: torch.Tensor
    graph_step: float
    """The scale of the quantized graph's last dequantize node, or 0 if the host computes it."""
    rounding: Rounding | None
    """None if the user has edited the quantized graph, which then says what is right."""

    @property
    def step(self) -> float:
        """The program's own step counts only as far as PyTorch's range bears it out."""
        most = _MOST_HEADROOM * self.rounding.step if self.rounding else math.inf
        return min(self.graph_step, most) * _STEP_SLACK

    def require_right(self, tolerance: Tolerance, only_the_graph: bool = False) -> None:
        atol, rtol = tolerance.for_floats
        apart = difference(self.actual, self.from_graph, atol + tolerance.qtol * self.step, rtol)
        if self.rounding is None or only_the_graph:
            if apart:
                raise AssertionError(f"{self.name} differs from the quantized graph: {apart}")
        elif excess := self._beyond_rounding(self.rounding, tolerance, confirmed=not apart):
            graph = f". It also differs from the quantized graph: {apart}" if apart else ""
            raise AssertionError(
                f"{self.name} differs from the eager module by more than rounding explains: "
                f"{excess}{graph}"
            )
        self._require_sqnr(tolerance)

    def _beyond_rounding(
        self, rounding: Rounding, tolerance: Tolerance, confirmed: bool
    ) -> str | None:
        margin = _WIDE_MARGIN if confirmed else _MARGIN
        got, want = as_real(self.actual), as_real(self.eager)
        if not is_real_valued(self.eager):
            # Rounding can flip every value at a tie, but the quantized graph then flips them too.
            suspects = (self.actual != self.eager) & (self.actual != self.from_graph)
            if self.eager.dtype is torch.bool and suspects.double().mean() > 0.5:
                return "most of its elements differ"
            flips = [trial.sign() for trial in rounding.errors]
            return _too_many_flips(got - want, rounding, margin, confirmed) or _strays(
                suspects.double(), flips, rounding.reach.sign(), 0
            )
        kept = ordinary(want)
        steps = tolerance.qtol * max(rounding.step, self.step)
        if confirmed and not rounding.span and not want.any():
            return None  # Zeros have no range, so no trial can say what rounding does to them.
        if confirmed:
            # The program may have 8 bits where 16 were asked for, as where a device has no more.
            steps = max(steps, self.step, rounding.span / STEPS_8_BIT)
        # The relative part is for the precision of the result's own float type.
        rtol = max(tolerance.rtol or 0, torch.finfo(self.eager.dtype).eps)
        allowed = (tolerance.atol or 0) + rtol * want.abs()
        error = ((got - want).abs() - allowed).clamp(min=0)[kept].nan_to_num(math.inf)
        trials = [trial[kept] for trial in rounding.errors]
        found, explained = root_mean_square(error), max(map(root_mean_square, trials))
        if found > (limit := margin * explained + steps / 2):
            return _excess("RMS", found, explained, limit)
        if confirmed:
            return None
        found = _systematic(error * (got - want)[kept].sign(), want[kept])
        explained = max(_systematic(trial, want[kept]) for trial in trials)
        if found > (limit := _WIDE_MARGIN * explained + steps / 2):
            return _excess("systematic", found, explained, limit)
        error = (error - _MARGIN * rounding.clipping[kept].abs()).clamp(min=0)
        found, explained = largest(error), max(map(largest, trials))
        if found > (limit := _WIDE_MARGIN * explained + steps):
            return _excess("largest", found, explained, limit)
        if not kept.any():
            return "it has only masks and infinities, which the quantized graph must confirm"
        # The limits above are loose wherever rounding does great harm, if only to a few elements.
        sides = self._sides(tolerance, max(rounding.step, self.step))[kept]
        slack = steps + _WIDE_MARGIN * _typical(trials)
        return (
            _unsaturated(got, want, kept, limit)
            or _strays(error * sides.abs(), trials, rounding.reach[kept], slack)
            or _one_sided(sides, trials)
        )

    def _sides(self, tolerance: Tolerance, step: float) -> torch.Tensor:
        """0 for an element that either judge bears out. Otherwise, its side of the graph's."""
        atol, rtol = tolerance.for_floats
        atol += max(tolerance.qtol, 1) * step
        got, graph, eager = map(as_real, (self.actual, self.from_graph, self.eager))
        is_close = got.isclose(graph, rtol, atol) | got.isclose(eager, rtol, atol)
        return torch.where(is_close, 0, (got - graph).sign())

    def _require_sqnr(self, tolerance: Tolerance) -> None:
        """A signal too small to reach the SQNR must be within one step instead."""
        least = tolerance.min_sqnr
        if least is None or not is_real_valued(self.eager):
            return
        got, want = as_real(self.actual), as_real(self.eager)
        # Nothing has an SQNR against zeros, and PyTorch's rounding has already bounded the error.
        if sqnr(got, want) >= least or (self.rounding and not want.any()):
            return
        step = max(self.step, self.rounding.step if self.rounding else 0)
        finite = want.isfinite()
        require_close(
            f"{self.name} differs from the eager module, by more than {least:g} dB allows",
            torch.where(finite, got, 0),
            torch.where(finite, want, 0),
            step + (tolerance.atol or 0),
            0,
        )


def _systematic(error: torch.Tensor, signal: torch.Tensor) -> float:
    """The RMS of the part of an error that is a wrong gain or offset."""
    if not error.numel():
        return 0.0
    centred = signal - signal.mean()
    gain = float(error @ centred / centred.square().sum()) if centred.any() else 0.0
    return root_mean_square(error.mean() + gain * centred)


def _excess(kind: str, found: float, explained: float, limit: float) -> str:
    return (
        f"its {kind} error is {found:.3g}, where PyTorch's own rounding gives {explained:.3g} "
        f"and the limit is {limit:.3g}"
    )


def _too_many_flips(
    error: torch.Tensor, rounding: Rounding, margin: float, confirmed: bool
) -> str | None:
    """Rounding changes some comparisons and indices. A count varies by about its square root."""
    explained = max(int(trial.count_nonzero()) for trial in rounding.errors)
    limit = margin * (explained + confirmed) + math.sqrt(explained)
    if (found := int(error.count_nonzero())) > limit:
        return f"{found} elements differ, where PyTorch's own rounding changes {explained}"
    return None


def _typical(trials: list[torch.Tensor]) -> float:
    """The median, over the elements that rounding moves, of the furthest that it moves each."""
    furthest = torch.stack(trials).abs().amax(0)
    return float(furthest[furthest > 0].median()) if furthest.any() else 0.0


def _strays(
    error: torch.Tensor, trials: list[torch.Tensor], reach: torch.Tensor, slack: float
) -> str | None:
    """A stray is an element that is much further off than rounding ever takes that element.

    A few trials cannot show every rare event, so the program may have strays if the trials do,
    each measured against the others.
    """
    furthest, next_furthest = torch.stack(trials).abs().topk(2, dim=0).values

    def count(errors: torch.Tensor, others: torch.Tensor) -> int:
        return int((errors.abs() > _WIDE_MARGIN * others.maximum(reach) + slack).sum())

    found = count(error, furthest)
    explained = max(count(trial, next_furthest) for trial in trials)
    if found > _WIDE_MARGIN * explained:
        return (
            f"{found} elements are far beyond where PyTorch's own rounding takes them, "
            f"and its trials have at most {explained} such elements"
        )
    return None


def _one_sided(sides: torch.Tensor, trials: list[torch.Tensor]) -> str | None:
    """Rounding errs both ways, unless the trials show otherwise, as when all elements are alike."""
    found = abs(float(sides.mean()))
    explained = max(abs(float(trial.sign().mean())) for trial in trials)
    if found > max(_MARGIN * explained, 0.5):
        return f"most of its elements are too {'high' if sides.sum() > 0 else 'low'}"
    return None


def _unsaturated(
    got: torch.Tensor, want: torch.Tensor, kept: torch.Tensor, limit: float
) -> str | None:
    """Integers have no masks or infinities, but those must come out beyond the other values."""
    low, high = want[kept].aminmax()
    short = torch.where(want > 0, got < high - limit, got > low + limit) | got.isnan()
    count = int((short & ~kept & ~want.isnan()).sum())
    return f"{count} masks or infinities came out as ordinary values" if count else None
