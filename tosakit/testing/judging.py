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
from tosakit.testing.rounding import MOST_HEADROOM, STEPS_8_BIT, Rounding

DEFAULT_TOLERANCE = 1e-3
# Room for the float32 rounding of a whole number of steps.
_STEP_SLACK = 1.001
# How many times the error of PyTorch's own rounding a result may have. The wide margin is for a
# result or an element that the quantized graph confirms, and for a wrong gain or offset.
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
        most = MOST_HEADROOM * self.rounding.step if self.rounding else math.inf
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
            return _too_many_flips(got - want, rounding, margin, confirmed) or _stray_flips(
                suspects, rounding
            )
        kept = ordinary(want)
        step = max(rounding.step, self.step)
        steps = tolerance.qtol * step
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
        if not kept.any():
            return "it has only masks and infinities, which the quantized graph must confirm"
        # Where rounding does great harm to a few elements, the limits above say little of the rest.
        sides = self._sides(tolerance, step)[kept]
        error = (error - _MARGIN * rounding.clipping[kept].abs()).clamp(min=0)
        limit = _WIDE_MARGIN * max(map(largest, trials)) + steps
        own_limits = _MARGIN * _furthest(rounding, kept, upwards=(got > want)[kept]) + steps
        is_large = kept & (want.abs().minimum(as_real(self.from_graph).abs()) > step + allowed)
        return (
            _strays(error, torch.where(sides == 0, limit, own_limits.clamp(max=limit)))
            or _unsaturated(got, want, kept, limit)
            or _one_sided(sides, trials)
            or _faded(got[is_large], want[is_large], [e[is_large] for e in rounding.errors])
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


def _stray_flips(suspects: torch.Tensor, rounding: Rounding) -> str | None:
    """Elements that rounding never changes may differ only if one trial alone changes some."""
    flips = torch.stack(rounding.errors) != 0
    trials_that_flip, is_safe = flips.sum(0), ~torch.stack(rounding.harsh_errors).any(0)
    explained = max(int((trial & is_safe & (trials_that_flip == 1)).sum()) for trial in flips)
    found = int((suspects & is_safe & (trials_that_flip == 0)).sum())
    if found > _WIDE_MARGIN * explained:
        return f"{found} elements differ that PyTorch's own rounding never changes"
    return None


def _furthest(rounding: Rounding, kept: torch.Tensor, upwards: torch.Tensor) -> torch.Tensor:
    """How far right rounding can take each element, in the direction in which it erred."""
    trials = MOST_HEADROOM * torch.stack(rounding.errors)
    runs = torch.cat([trials, torch.stack(rounding.harsh_errors)])[:, kept]
    return torch.where(upwards, _worst_of_peers(runs), _worst_of_peers(-runs))


def _worst_of_peers(runs: torch.Tensor) -> torch.Tensor:
    """For each element, the furthest that a run raises any element that is no more sensitive.

    An element's sensitivity is how far the runs move it. A few runs cannot show its own rare
    events, but they show those of its peers. A peer is ranked without its worst run, as the
    program's element is ranked without the program.
    """
    worst, next_worst = runs.abs().topk(2, dim=0).values
    sensitivities, order = next_worst.sort()
    last_peer = torch.searchsorted(sensitivities, worst, right=True) - 1
    return runs.amax(0).clamp(min=0)[order].cummax(0).values[last_peer]


def _strays(error: torch.Tensor, limits: torch.Tensor) -> str | None:
    if not (count := int((error > limits).sum())):
        return None
    worst = (error - limits).argmax()
    return (
        f"{count} elements are far beyond where PyTorch's own rounding takes them, "
        f"one by an error of {error[worst]:.3g} where its limit is {limits[worst]:.3g}"
    )


def _one_sided(sides: torch.Tensor, trials: list[torch.Tensor]) -> str | None:
    """Rounding errs both ways, unless the trials show otherwise, as when all elements are alike."""
    found = abs(float(sides.mean()))
    explained = max(abs(float(trial.sign().mean())) for trial in trials)
    if found > max(_MARGIN * explained, 0.5):
        return f"most of its elements are too {'high' if sides.sum() > 0 else 'low'}"
    return None


def _faded(got: torch.Tensor, want: torch.Tensor, trials: list[torch.Tensor]) -> str | None:
    """Near a pole, any one large element may come out small, but not all of them together."""
    remainders = [(want + trial).abs().minimum(want.abs()) for trial in trials]
    least = min(float(left.sum()) - largest(left) for left in remainders)
    if _WIDE_MARGIN * got.abs().sum() < least:
        return "its large elements are far smaller than PyTorch's own rounding leaves them"
    return None


def _unsaturated(
    got: torch.Tensor, want: torch.Tensor, kept: torch.Tensor, limit: float
) -> str | None:
    """Integers have no masks or infinities, but those must come out beyond the other values."""
    low, high = want[kept].aminmax()
    short = torch.where(want > 0, got < high - limit, got > low + limit) | got.isnan()
    count = int((short & ~kept & ~want.isnan()).sum())
    return f"{count} masks or infinities came out as ordinary values" if count else None
