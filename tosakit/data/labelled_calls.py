"""Calls with the float model's results, so that judging many programs runs that model only once."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from lowering.frontend.signature import Signature
from quantizer.policy import Costs
from tosa_ref import Graph
from tosa_ref.ir.operators import CONSTANTS, PRODUCTS
from tosakit.data.derived_calls import FlatModel
from tosakit.data.kept_calls import Call
from tosakit.runtime.accuracy import Accuracy, AccuracyWarning, OutputAccuracy
from tosakit.runtime.contents import Contents
from tosakit.runtime.evaluation import Judge

_MAX_LABEL_BYTES = 64 << 20
# Work is counted in multiply-accumulates. The budget is about a second of one core's time.
_WORK_BUDGET, _WORK_PER_ELEMENT, _WORK_PER_OPERATOR = 16e9, 100, 2e6
_MIN_CALLS, _MAX_CALLS = 4, 256
# Calls that carry state must all be run, though only one in this many is held back.
_CALLS_PER_HELD_BACK_CALL = 4
_OPPOSITE, _FITTED = "opposite", "fitted"


def affordable_calls(graphs: Iterable[Graph], signature: Signature) -> tuple[int, bool]:
    """How many calls to run for one measurement, and whether that is more than the fewest."""
    count = int(_WORK_BUDGET / max(sum(map(_work, graphs)), 1))
    least = _MIN_CALLS * (_CALLS_PER_HELD_BACK_CALL if signature.state else 1)
    return min(max(count, least), _MAX_CALLS), count > least


def _work(graph: Graph) -> float:
    """Roughly what one run of a graph costs."""
    total = 0.0
    for node in graph.nodes:
        if node.op in CONSTANTS or node.results is not None:
            continue
        terms = Costs.terms(node) if node.op in PRODUCTS else 0
        total += _WORK_PER_OPERATOR + node.size * (_WORK_PER_ELEMENT + terms)
    return total


@dataclass(frozen=True)
class _Labelled:
    call: Call
    results: Sequence[Any] | None
    """The outputs and the written inputs, or None for a call that only moves the state on."""


class TrialCalls:
    """The calls that judge the programs of one shape. Each is labelled when it is first needed."""

    def __init__(
        self,
        model: FlatModel,
        signature: Signature,
        held_back: Sequence[Call],
        derived: Mapping[str, Sequence[Call]],
        opposite: Sequence[Call],
        fitted: Sequence[Call],
    ) -> None:
        self.model, self._signature = model, signature
        self.kinds = [kind for kind, calls in derived.items() if calls]
        """The kinds of derived call that there are, such as "louder"."""
        self._calls: dict[str | None, Sequence[Call]] = {None: held_back}
        self._calls.update({**derived, _OPPOSITE: opposite, _FITTED: fitted}.items())
        self._labelled: dict[str | None, list[_Labelled]] = {}

    def accuracy(self, program: Contents, kind: str | None = None) -> Accuracy:
        """On the held-back calls, or on one kind of derived call."""
        if kind not in self._labelled:
            self._labelled[kind] = _labelled(self._calls[kind], self.model, self._signature)
        with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
            return _accuracy_on(self._labelled[kind], program)

    def for_new_data(self, program: Contents, measured: Accuracy) -> Accuracy:
        """The accuracy on the held-back calls, less what other calls show it to overstate."""
        outputs = measured.outputs
        if self._calls[_OPPOSITE]:
            # The model may not be defined on such inputs.
            with suppress(ValueError, IndexError, RuntimeError):
                opposite = self.accuracy(program, _OPPOSITE).outputs
                outputs = tuple(map(OutputAccuracy.discounted, outputs, opposite))
        if self._calls[_FITTED]:
            fitted = self.accuracy(program, _FITTED).outputs
            outputs = tuple(map(OutputAccuracy.at_most, outputs, fitted))
        return replace(measured, outputs=outputs)


@torch.no_grad()
def _labelled(calls: Sequence[Call], model: FlatModel, signature: Signature) -> list[_Labelled]:
    """The calls whose results fit in a budget. If any are held back, only those count."""
    found, size, state = [], 0, list(signature.state.values())
    all_count = not any(call.held_back for call in calls)
    with _same_random_numbers():
        for call in calls:
            state = list(call.state or state)
            results = model(*(x.clone() for x in call.inputs), *state)
            state, kept = signature.state_among(results), signature.without_state(results)
            counts = all_count or call.held_back
            found.append(_Labelled(call, kept if counts else None))
            size += counts * sum(y.nbytes for y in kept if torch.is_tensor(y))
            if size > _MAX_LABEL_BYTES:
                break
    return found


def _accuracy_on(calls: Sequence[_Labelled], program: Contents) -> Accuracy:
    judge = Judge(program, list(program.signature.state.values()))
    with _same_random_numbers():
        for each in calls:
            judge.add(each.call.tensors, each.results)
    held_back = any(each.call.held_back for each in calls)
    return replace(judge.comparison.accuracy(), held_back=held_back)


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """Random operators on the host must draw in the program what they drew in the model."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
