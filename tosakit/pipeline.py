"""Prepare, search, finish, and build or fit. Each way of compiling takes all or the first few."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from torch.export import ExportedProgram

import tosa_ref
from lowering import Unsupported
from lowering.frontend.locks import TRACING
from quantizer import Recipe, RoundedWeights
from quantizer.planning.widening import Widened
from quantizer.search import rounds
from quantizer.search.choosing import Candidates
from quantizer.search.fitting import Fitter
from quantizer.search.narrowing import narrowings
from tosakit.backends import Target
from tosakit.compiling import (
    budgets,
    calibrating,
    checks,
    claiming,
    emitting,
    linking,
    measuring,
    optimizing,
    quantizing,
    scoring,
)
from tosakit.compiling.debugging import for_each_shape, naming_failures, run_pass
from tosakit.compiling.options import Options
from tosakit.compiling.progress import showing
from tosakit.compiling.stages import Export, Finished, Prepared, Shape, Source
from tosakit.data.kept_calls import kept_batches
from tosakit.program import Program


def draft(source: Source) -> Finished:
    """The TOSA files, by the source's own recipe or else by the best that the search finds."""
    # Passes trace too, to functionalize and decompose, so other threads wait their turn.
    with TRACING:
        prepared = prepare(source)
        checks.check_calibration(prepared)
        has_goal = source.options.min_sqnr is not None or source.validation
        if has_goal and source.recipe is None and prepared.shapes[0].kept_calls:
            return search(prepared)
        return finish(prepared, prepared.recipe)


def settled(source: Source) -> Finished:
    """A draft whose recipe is final. Under a budget, only building it can show that."""
    return _built(draft(source)) if source.target.budget else draft(source)


def complete(finished: Finished) -> Program:
    """The program of a draft, built for its device, measured, and held to its accuracy."""
    with TRACING:
        finished = measure(_built(finished))
        program = program_of(finished)
    checks.check_accuracy(finished, program)
    return program


def prepare(source: Source) -> Prepared:
    """All that does not depend on the recipe: what runs where, float IR, and calibration."""
    with showing("Lowering"):
        shapes = _optimized(source)
    shapes = run_pass("calibrate", calibrating.calibrate, shapes, source.calibration)
    graphs = [calibration.quantizer.graph for shape in shapes for calibration in shape.calibrations]
    recipe = source.recipe or calibrating.first_recipe(shapes, source.target)
    return Prepared(source, shapes, recipe, RoundedWeights(graphs))


def search(prepared: Prepared, banned: Widened = frozenset()) -> Finished:
    """Finish the model by the recipe that scores best, without the `banned` widenings."""
    # Only the latest is kept, since its files may be as large as the model.
    measurer = lru_cache(maxsize=1)(lambda recipe: measuring.Measurer(finish(prepared, recipe)))
    scores: dict[Recipe, scoring.Score] = {}
    target, validation = prepared.source.target, prepared.source.validation

    def showing_progress(activity: str) -> AbstractContextManager[None]:
        best = max((min(score.held_back) for score in scores.values()), default=None)
        return showing(activity if best is None else f"{activity}, at {best:.1f} dB so far")

    def score(recipe: Recipe) -> scoring.Score:
        with showing_progress(f"Trying quantization {len(scores) + 1}"):
            return scores.setdefault(recipe, scoring.Score(partial(measurer, recipe)))

    def estimate(recipe: Recipe, shape: int, turn: int | None) -> Candidates:
        with showing_progress("Choosing layers to widen"):
            return scores[recipe].candidates(shape, turn).without(banned)

    def shortfall(recipe: Recipe) -> float:
        return validation.shortfall(scores[recipe].by_user) if validation else 0

    with showing("Quantizing"):
        goal = scoring.goal_of(measurer(prepared.recipe).finished, shortfall)
    best = rounds.search(prepared.recipe, score, estimate, goal, target.backend.policy(target))
    return best.score.attached()


def finish(prepared: Prepared, recipe: Recipe) -> Finished:
    """The TOSA files that a recipe gives. Neither argument changes."""
    shapes = _tuned(run_pass("quantize", quantizing.quantize, prepared, recipe))
    shapes = for_each_shape("variables", emitting.declare_variables, shapes)
    return Finished(prepared, recipe, for_each_shape("write", emitting.write, shapes))


def build(finished: Finished) -> Finished:
    """Give each file to its device's own compiler, which may raise a `Veto`."""
    with showing(f"Building for {finished.source.target}"):
        shapes = for_each_shape("build", emitting.build, finished.shapes)
    return replace(finished, shapes=shapes, is_built=True)


def fit(finished: Finished) -> Finished:
    """Build the most accurate program that was found within the target's budget."""
    prepared, source, wanted = finished.prepared, finished.source, finished.recipe
    usage = budgets.built_to_fit(finished, build)
    if usage.fits:
        return usage.built
    if not finished.shapes[0].calibrations or not finished.shapes[0].kept_calls:
        raise budgets.refusal(usage, build)

    def usage_of(recipe: Recipe) -> budgets.Usage:
        return budgets.built_to_fit(finish(prepared, recipe), build)

    plain = finish(prepared, replace(wanted, widened=frozenset(), weight_bits={}))
    with showing("Choosing what to give up"):
        candidates = scoring.candidates_of(plain, 0)
        steps = narrowings(plain.shapes[0].quantized, candidates)
    if not usage.is_worth_saving(sum(step.saved_bytes for step in steps)):
        steps = []
    fitter = Fitter(usage_of, candidates, steps, wanted.weight_bits)
    found: list[Finished] = []

    def fitted(recipe: Recipe, usage: budgets.Usage) -> budgets.Usage:
        usage = fitter.fit(recipe, usage)
        if usage.fits:
            measurer = measuring.Measurer(usage.built)
            found.append(scoring.Score(lambda: measurer).attached())
        return usage

    usage = fitted(wanted, usage)
    if not found or scoring.falls_short(found[0]):
        # Widenings take flash too, which a small model may need more for its weights.
        if usage.built.recipe.widened:
            unwidened = replace(wanted, widened=frozenset())
            usage = fitted(unwidened, usage_of(unwidened))
        if not found:
            raise budgets.refusal(usage, build)
        # Other widenings may make up for those that were given up.
        if source.recipe is None and scoring.is_required(source):
            start = max(found, key=scoring.rank).recipe
            other = search(replace(prepared, recipe=start), wanted.widened - start.widened)
            if other.recipe is not start:
                fitted(other.recipe, usage_of(other.recipe))
    return max(found, key=scoring.rank)


def measure(finished: Finished) -> Finished:
    """Compare the program with the float model, where the search has not already done so."""
    if not any(shape.accuracy for shape in finished.shapes):
        measurer = measuring.Measurer(finished)
        finished = measuring.with_accuracies(finished, measurer.for_new_data(measurer.held_back()))
    if finished.source.validation and finished.score is None:
        finished = replace(finished, score=measuring.program_score(finished))
    return finished


def program_of(finished: Finished) -> Program:
    with naming_failures("link"):
        return linking.program_of(finished)


def _built(finished: Finished) -> Finished:
    with TRACING:
        while not finished.is_built:
            try:
                finished = fit(finished) if finished.source.target.budget else build(finished)
            except emitting.Veto as veto:
                finished = draft(_without_vetoed_node(finished, veto))
    return finished


def _optimized(source: Source) -> tuple[Shape, ...]:
    shapes = for_each_shape("claim", partial(claiming.claim, source), source.traces)
    shapes = for_each_shape("simplify", partial(optimizing.simplify, source), shapes)
    return for_each_shape("optimize", partial(optimizing.optimize, source.options), shapes)


def _tuned(shapes: Sequence[Shape]) -> tuple[Shape, ...]:
    shapes = for_each_shape("legalize", emitting.legalize, shapes)
    return for_each_shape("tune", emitting.tune, shapes)


def _without_vetoed_node(finished: Finished, veto: emitting.Veto) -> Source:
    source = finished.source
    traces = tuple(
        replace(trace, vetoes={**trace.vetoes, veto.node: veto.reason})
        if trace.variant == veto.variant
        else trace
        for trace in source.traces
    )
    # Data that is not a list or a tuple is read only once, so its kept calls stand in for it.
    kept = [shape.kept_calls for shape in finished.shapes if shape.kept_calls]
    if kept and not isinstance(source.calibration, list | tuple):
        source = replace(source, calibration=kept_batches(kept))
    return replace(source, traces=traces)


def partition(
    program: ExportedProgram, target: str | tosa_ref.Target, calibration: Iterable[Any] | None
) -> Program:
    traces = claiming.capture([Export(program)])
    source = Source(traces, Target.parse(target), calibration=calibration, only_warns=True)
    return program_of(draft(source))


def lower(program: ExportedProgram, target: str | tosa_ref.Target) -> tosa_ref.Graph:
    traces = claiming.capture([Export(program)])
    source = Source(traces, Target.parse(target), Options(whole=True), may_quantize=False)
    try:
        with TRACING:
            (shape,) = _tuned(_optimized(source))
    except claiming.DelegationError as error:
        raise Unsupported(str(error)) from None
    if len(shape.parts) != 1:
        raise Unsupported(f"the program makes {len(shape.parts)} delegates, not one")
    return shape.parts[0].graph
