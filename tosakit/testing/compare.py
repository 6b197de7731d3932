"""Comparing outputs, with failures that say how far apart they are."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

import tosa_ref
from lowering.frontend.torch_private import pytree
from tosa_ref.arm import check_profile, run_reference_model
from tosakit.runtime.program import Program

# Room for the float32 rounding of a whole number of steps.
_STEP_SLACK = 1.001


def paired(
    actual: Any, expected: Any, reference: str
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Each pair of tensors, with what to call it, once their structure, shape and dtype agree."""
    ours, theirs = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    if len(ours) != len(theirs):
        raise AssertionError(f"there are {len(ours)} outputs, but {reference} has {len(theirs)}")
    for index, (got, want) in enumerate(zip(ours, theirs)):
        what = f"output {index} differs from {reference}"
        got, want = (torch.as_tensor(0 if value is None else value) for value in (got, want))
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise AssertionError(
                f"{what}: {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
            )
        yield what, got, want


def sqnr(actual: torch.Tensor, expected: torch.Tensor) -> float:
    finite = expected.isfinite()
    signal, noise = expected[finite].double(), expected[finite].double() - actual[finite].double()
    return float(10 * torch.log10(signal.square().sum() / noise.square().sum()))


def require_close(
    what: str,
    actual: torch.Tensor,
    expected: torch.Tensor,
    atol: float,
    rtol: float,
    steps: float = 0,
) -> None:
    """`steps` is a further absolute tolerance, for quantized outputs."""
    if not expected.is_floating_point():
        atol = rtol = steps = 0
    tolerance = atol + steps * _STEP_SLACK
    got, want = actual.double(), expected.double()
    wrong = ~torch.isclose(got, want, rtol, tolerance, equal_nan=True)
    if wrong.any():
        errors = torch.where(wrong, (got - want).abs().nan_to_num(torch.inf), -1)
        worst = tuple(int(i) for i in np.unravel_index(int(errors.argmax()), errors.shape))
        raise AssertionError(
            f"{what}: {int(wrong.sum())} of {wrong.numel()} elements are beyond "
            f"atol={tolerance:.3g}, rtol={rtol:.3g}; worst at {list(worst)}, "
            f"{got[worst]:.6g} where {want[worst]:.6g} was expected; SQNR {sqnr(got, want):.1f} dB"
        )


def require_sqnr(
    what: str, actual: torch.Tensor, expected: torch.Tensor, least: float, step: float
) -> None:
    """A signal too small to reach the SQNR must be within one step instead."""
    if expected.is_floating_point() and not sqnr(actual, expected) >= least:
        require_close(f"{what}, by more than {least:g} dB allows", actual, expected, 0, 0, step)


def require_arm_agrees(program: Program, inputs: tuple[Any, ...], atol: float, rtol: float) -> None:
    """Each file passes Arm's profile check, and gives our results on Arm's reference model."""
    if program.target.version != "1.0":
        raise ValueError(
            f"Arm's reference model reads TOSA 1.0, and the target is {program.target}"
        )
    for delegate, arrays in zip(program.delegates, program.delegate_inputs(*inputs)):
        check_profile(delegate.tosa, program.target)
        theirs = run_reference_model(delegate.tosa, arrays)
        for name, ours in tosa_ref.load(delegate.tosa).run(arrays).items():
            dtype = ours.dtype if ours.dtype.kind in "biu" else np.dtype(np.float32)
            got, want = (torch.from_numpy(np.array(v, dtype)) for v in (ours, theirs[name]))
            require_close(f"{name} differs from Arm's reference model", got, want, atol, rtol)
