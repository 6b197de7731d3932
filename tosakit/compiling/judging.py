"""Refuses a program that is too far from its float model, or warns of it."""

import math
from contextlib import suppress
from numbers import Real
from typing import Literal, TypeAlias

from tosakit.backends import Target
from tosakit.program import Program
from tosakit.runtime.accuracy import POOR_SQNR_DB, Accuracy, AccuracyError, AccuracyWarning
from tosakit.warning import warn

MinSqnr: TypeAlias = float | Literal["auto"] | None

# Below this many decibels, the error is about a third of the signal.
_NOISE_SQNR_DB = 10
# The same two limits for integer outputs, as the share that equal the float model's.
_POOR_AGREEMENT, _NOISE_AGREEMENT = 0.9, 0.5


def check_min_sqnr(min_sqnr: object) -> None:
    is_number = isinstance(min_sqnr, Real) and not isinstance(min_sqnr, bool)
    if not (math.isfinite(min_sqnr) if is_number else min_sqnr in ("auto", None)):  # type: ignore[arg-type]
        raise ValueError(f'min_sqnr takes decibels, "auto" or None, not {min_sqnr!r}')


def judged(accuracy: Accuracy, min_sqnr: MinSqnr) -> Accuracy:
    """The user's number is for the stated figures. Our own limits refuse only what was measured."""
    return accuracy.as_measured() if min_sqnr in ("auto", None) else accuracy


def judge(program: Program, min_sqnr: MinSqnr, prefix: str = "") -> None:
    """Hold a quantized program to `min_sqnr`."""
    accuracy = program.accuracy
    if min_sqnr is None or (accuracy is None and min_sqnr == "auto"):
        return
    if accuracy is None:
        raise ValueError("min_sqnr needs data to measure on: pass calibration=")
    accuracy = judged(accuracy, min_sqnr)
    if min_sqnr != "auto":
        failure, doubt = _low_sqnr(accuracy, min_sqnr), None
    else:
        # Indices that come with their scores, as from a top-k, differ at every near tie.
        least_agreement = _NOISE_AGREEMENT if accuracy.sqnr is None else 0
        failure = _low_sqnr(accuracy, _NOISE_SQNR_DB) or _low_agreement(accuracy, least_agreement)
        doubt = _low_sqnr(accuracy, POOR_SQNR_DB) or _low_agreement(accuracy, _POOR_AGREEMENT)
    if failure:
        raise refusal(program, f"{prefix}{failure}", "min_sqnr=None")
    if doubt:
        warn(f"{prefix}{doubt}. See program.error_report() for the worst layers", AccuracyWarning)


def refusal(program: Program, failure: str, way_out: str) -> AccuracyError:
    """The error for a program, with its worst layers and what its target lets a user do."""
    advice = ""
    with suppress(ValueError):  # A program without calibration data has no error report.
        advice = (
            f" The worst layers are {program.error_report().worst()}. {_advice(program.target)}."
        )
    return AccuracyError(
        f"{failure}.{advice} To get the program as it is, pass {way_out}, or take the error's "
        "`program`",
        program,
    )


def _advice(target: Target) -> str:
    has_16_bits = target.version != "1.0" or "int16" in target.extensions
    in_float = any(own.has_float for own in target.region_targets)
    limits = " and ".join(target.budget)
    return (
        (f"More room in {limits} may be all that it needs. " if limits else "")
        + "Check that the calibration data is typical and has no wild samples. Then "
        f"{'' if has_16_bits else 'add +int16 to the target, and '}"
        "give the worst layers more bits with precision={name: 16}, or keep them in float with "
        f'precision={{name: "float"}}{"" if in_float else ", which moves them to the host"}'
    )


def _low_sqnr(accuracy: Accuracy, least: float) -> str | None:
    if accuracy.sqnr is None or accuracy.sqnr >= least:
        return None
    name = next(output.name for output in accuracy.outputs if output.sqnr == accuracy.sqnr)
    return (
        f"the program's {name} has an SQNR of {accuracy.sqnr:.1f} dB against the float model, "
        f"which is below {least:g} dB"
    )


def _low_agreement(accuracy: Accuracy, least: float) -> str | None:
    for output in accuracy.outputs:
        if output.sqnr is None and output.agreement is not None and output.agreement < least:
            return (
                f"the program's {output.name} equals the float model's in only "
                f"{output.agreement:.0%} of its values"
            )
        if output.sqnr is None and output.certain_misses > 1 - least:
            return (
                f"the program's {output.name} has the float model's rarest class in only "
                f"{output.rare_agreement:.0%} of the places where either has it"
            )
    return None
