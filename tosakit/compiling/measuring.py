"""Measures a quantized program against its float model, and by the user's own score."""

from contextlib import suppress
from dataclasses import replace

from tosakit.compiling.debugging import for_each_shape
from tosakit.compiling.linking import contents_of, program_of
from tosakit.compiling.stages import Finished, Shape
from tosakit.runtime.accuracy import Accuracy
from tosakit.runtime.contents import Contents


class Measurer:
    """Compares a finished model with PyTorch's own run. It loads each shape's program only once."""

    def __init__(self, finished: Finished) -> None:
        self.finished = finished
        self._programs: dict[str | None, Contents] = {}

    def held_back(self) -> list[Accuracy | None]:
        """Each shape's accuracy on the held-back calls, as it is measured."""

        def measured(shape: Shape) -> Shape:
            calls = shape.trial_calls
            return replace(shape, accuracy=calls.accuracy(self._program(shape))) if calls else shape

        shapes = for_each_shape("measure", measured, self.finished.shapes)
        return [shape.accuracy for shape in shapes]

    def for_new_data(self, held_back: list[Accuracy | None]) -> list[Accuracy | None]:
        """The figures to state, given those that `held_back` measured."""
        return [
            shape.trial_calls.for_new_data(self._program(shape), own)
            if shape.trial_calls and own
            else None
            for shape, own in zip(self.finished.shapes, held_back)
        ]

    def derived(self, shape: Shape) -> dict[str, float]:
        """The decibels on each kind of derived call."""
        found: dict[str, float] = {}
        if calls := shape.trial_calls:
            for kind in calls.kinds:
                # A port may refuse such a call, which is no silent fault.
                with suppress(ValueError):
                    found[kind] = calls.accuracy(self._program(shape), kind).decibels
        return found

    def unload(self) -> None:
        self._programs.clear()

    def _program(self, shape: Shape) -> Contents:
        if shape.variant not in self._programs:
            self._programs[shape.variant] = contents_of(self.finished.source, shape)
        return self._programs[shape.variant]


def with_accuracies(finished: Finished, accuracies: list[Accuracy | None]) -> Finished:
    shapes = (replace(shape, accuracy=own) for shape, own in zip(finished.shapes, accuracies))
    return replace(finished, shapes=tuple(shapes))


def program_score(finished: Finished) -> float:
    """What `validate` gives a program. It calls that as it does the model, so with floats."""
    assert finished.source.validation is not None
    options = replace(finished.source.options, integer_io=False)
    prepared = replace(finished.prepared, source=replace(finished.source, options=options))
    program = program_of(replace(finished, prepared=prepared), keeps_regions=False)
    return finished.source.validation.score(program)
