"""Measures a quantized program against its float model, and by the user's own score."""

from contextlib import suppress
from dataclasses import replace

from tosakit.compiling.linking import contents_of, program_of
from tosakit.compiling.stages import Finished, Shape, Source


def measure(source: Source, shape: Shape) -> Shape:
    """Compare the program with PyTorch's own run of the model, on the held-back calls."""
    if shape.accuracy or shape.trial_calls is None:
        return shape
    return replace(shape, accuracy=shape.trial_calls.accuracy(contents_of(source, shape)))


def derived_decibels(source: Source, shape: Shape) -> dict[str, float]:
    """How the program does on each kind of derived call."""
    found: dict[str, float] = {}
    if shape.trial_calls and shape.trial_calls.kinds:
        contents = contents_of(source, shape)
        for kind in shape.trial_calls.kinds:
            # A port may refuse such a call, which is no silent fault.
            with suppress(ValueError):
                found[kind] = shape.trial_calls.accuracy(contents, kind).decibels
    return found


def program_score(finished: Finished) -> float:
    """What `validate` gives a program. It calls that as it does the model, so with floats."""
    assert finished.source.validation is not None
    options = replace(finished.source.options, integer_io=False)
    prepared = replace(finished.prepared, source=replace(finished.source, options=options))
    program = program_of(replace(finished, prepared=prepared), keeps_regions=False)
    return finished.source.validation.score(program)
