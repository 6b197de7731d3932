"""Comparing two tensors, with failures that say how far apart they are."""

import math

import numpy as np
import torch

# A mask is at least this large, and so much larger than the rest of its tensor that one 8-bit
# step of it would swallow them all. The values of one mask lie within a small factor.
_SMALLEST_MASK, _MASK_GAP, _MASK_SPREAD = 1e3, 256, 4


def is_real_valued(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """In float64, with a last axis for the two parts of complex numbers."""
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def largest(values: torch.Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0


def root_mean_square(values: torch.Tensor) -> float:
    return math.sqrt(values.square().mean()) if values.numel() else 0.0


def ordinary(values: torch.Tensor) -> torch.Tensor:
    """Where the values are finite, and are no masks such as -1e9."""
    kept, magnitudes = values.isfinite(), values.abs()
    while (top := largest(values[kept])) >= _SMALLEST_MASK:
        rest = kept & (magnitudes < top / _MASK_SPREAD)
        below, masks = largest(values[rest]), values[kept & ~rest]
        # Beside nothing but zeros, large values are masks only if they are all the same.
        stands_out = below * _MASK_GAP < top if below else bool((masks == masks[0]).all())
        if not rest.any() or not stands_out:
            break
        kept = rest
    return kept


def sqnr(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """In decibels: the worse of that of all finite elements, and that without the masks."""
    actual, expected = as_real(actual), as_real(expected)
    ratios = []
    for kept in (expected.isfinite(), ordinary(expected)):
        noise = (expected - actual)[kept].nan_to_num(torch.inf).square().sum()
        ratio = 10 * torch.log10(expected[kept].square().sum() / noise)
        ratios.append(float(ratio) if noise else math.inf)
    return min(ratios)


def difference(
    actual: torch.Tensor, expected: torch.Tensor, atol: float, rtol: float
) -> str | None:
    """How far apart two tensors are, or None if they are close. Integers must be equal."""
    got, want = as_real(actual), as_real(expected)
    if is_real_valued(expected):
        wrong = ~torch.isclose(got, want, rtol, atol, equal_nan=True)
    else:
        wrong, atol, rtol = actual != expected, 0, 0
    if not wrong.any():
        return None
    errors = torch.where(wrong, (got - want).abs().nan_to_num(torch.inf), -1)
    worst = tuple(int(i) for i in np.unravel_index(int(errors.argmax()), errors.shape))
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements are beyond "
        f"atol={atol:.3g}, rtol={rtol:.3g}; worst at {list(worst)}, "
        f"{got[worst]:.6g} where {want[worst]:.6g} was expected; SQNR {sqnr(got, want):.1f} dB"
    )


def require_close(
    what: str, actual: torch.Tensor, expected: torch.Tensor, atol: float, rtol: float
) -> None:
    if found := difference(actual, expected, atol, rtol):
        raise AssertionError(f"{what}: {found}")
