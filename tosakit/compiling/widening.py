"""The pass that gives more bits to the layers that cause most error, until there is little."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from torch import fx

from quantizer import Widened
from quantizer.planning.widening import Widen, name_of
from quantizer.search.choosing import Candidates
from tosa_ref.ir.operators import MOVEMENT, PRODUCTS, Op
from tosakit.compiling.compilation import Compilation
from tosakit.runtime.accuracy import POOR_SQNR_DB, Accuracy, Widening

Passes: TypeAlias = Mapping[str, Callable[[Compilation], None]]

# All that is left of a compilation, but for the device's own build, which changes no result.
_TRIAL_PASSES = ("legalize", "tune", "variables", "write", "link", "measure")
_MAX_ROUNDS = 8
# A round that gains fewer decibels than this is undone, unless a later one builds on it.
_LEAST_GAIN_DB = 0.1
# Any change to the rounding can move the measured SQNR by this many decibels, up or down.
_CHANCE_DB = 2
# The calibration data flatters a program, so widening aims this many decibels above its goal.
_MARGIN_DB = 2
# Widening can take an 8-bit program to about 33 dB. A program with 16-bit activations aims above
# that, for up to this many rounds, so that it is not the less accurate of the two.
_AIM_WITH_16_BITS_DB, _ROUNDS_WITH_16_BITS = 35, 2
# What a widening must gain by default, in decibels for each doubling of the model's cost.
_RATE_THAT_PAYS = 5
# Below this, a program is too poor for any budget to matter.
_USABLE_SQNR_DB = 15
# Until it is usable, a widening need gain only this many decibels for each doubling of the cost.
_RATE_UNTIL_USABLE = 1
# A large model is measured on few calls. This near to the goal, it takes more of them to decide.
_DOUBT_DB, _CALLS_IN_DOUBT = 1.5, 16
# A model that generates tokens gets one more round below this many decibels. At 20 dB, a language
# model's perplexity is still some 5% above float's.
_TOKEN_SQNR_DB = 30
# That round takes any widening that gains this many decibels for each doubling of the cost.
_RATE_FOR_TOKENS = 2
_MIN_VOCABULARY = 4096


class _Trial(NamedTuple):
    widened: Widened
    accuracies: list[Accuracy | None]
    """That of the example, and then of each variant."""

    @property
    def sqnrs(self) -> list[float]:
        return [math.inf if not a or a.sqnr is None else a.sqnr for a in self.accuracies]

    @property
    def sqnr(self) -> float:
        return min(self.sqnrs)

    @property
    def calls(self) -> int:
        return min((accuracy.calls for accuracy in self.accuracies if accuracy), default=0)


def widen(job: Compilation, passes: Passes) -> None:
    """Estimate, widen, and measure the real program again, for as long as that helps."""
    min_sqnr = job.options.min_sqnr
    for member in job.family:
        member.accuracy = None
    if not job.quantizes or min_sqnr is None:
        return
    goal = float(POOR_SQNR_DB if isinstance(min_sqnr, str) else min_sqnr)
    trial = _tried(job, passes)
    if min_sqnr == "auto" and trial.sqnr < _TOKEN_SQNR_DB and _generates_tokens(job):
        has_4_bits = any(choice.weight_bits == 4 for choice in job.precision_by_name.values())
        trial = (
            _widened_beside_4_bits(job, passes)
            if has_4_bits
            else _widened_for_tokens(job, passes, trial)
        )
    has_16_bits = job.target.backend.policy(job.target).default_bits == 16
    if min_sqnr == "auto" and has_16_bits:
        trial = _widened_beyond_16_bits(job, passes, trial)
    # The search keeps what measures best on a few calls, so those calls overstate its result.
    is_in_doubt = abs(trial.sqnr - goal) < _DOUBT_DB or (has_16_bits and trial.widened)
    if is_in_doubt and trial.calls < _CALLS_IN_DOUBT:
        for member in job.family:
            member.least_calls = _CALLS_IN_DOUBT
        trial = _tried(job, passes)
    if trial.sqnr < goal + (_MARGIN_DB if min_sqnr == "auto" else 0):
        trial = _search(job, passes, trial, goal, _MAX_ROUNDS)
    layers = _by_layer(job)
    for member, accuracy in zip(job.family, trial.accuracies):
        member.accuracy, member.widened = accuracy, layers


def _search(job: Compilation, passes: Passes, trial: _Trial, goal: float, rounds: int) -> _Trial:
    """Leave the job with the best widening that was found, and give its trial."""
    best, aim, policy = trial, goal + _MARGIN_DB, job.target.backend.policy(job.target)
    budget: float | None = None

    def least_rate(sqnr: float, cost: float) -> float:
        if sqnr < aim and job.options.min_sqnr != "auto":
            return 0
        if sqnr < _USABLE_SQNR_DB:
            return _RATE_UNTIL_USABLE
        over_budget = budget is not None and cost > budget
        return policy.cheap_widening_rate if sqnr >= aim or over_budget else _RATE_THAT_PAYS

    for number in range(rounds):
        # One more round at the aim guards against saturation, which the measurement cannot show.
        is_last = trial.sqnr >= aim
        candidates = Candidates(fixed_ports=job.options.integer_io)
        for part in job.family[trial.sqnrs.index(trial.sqnr)].parts:
            candidates.add(part.plan, part.quantized, part.some_samples(number))
        budget = candidates.total_cost * policy.widening_budget if budget is None else budget
        if not (chosen := candidates.choose(trial.sqnr, least_rate)):
            break
        budget -= candidates.cost_of(chosen)
        _requantize(job, job.wide_parts | chosen, passes)
        trial = _tried(job, passes)
        is_near_best = trial.sqnr >= max(goal, best.sqnr - (_CHANCE_DB if is_last else 0))
        if trial.sqnr > best.sqnr + _LEAST_GAIN_DB or is_near_best:
            best = trial
        if is_last:
            break
    if best is not trial:
        _requantize(job, best.widened, passes)
    return best


def _widened_beyond_16_bits(job: Compilation, passes: Passes, trial: _Trial) -> _Trial:
    """Search one round at a time, so that no extra round follows once the aim is reached."""
    for _ in range(_ROUNDS_WITH_16_BITS):
        if trial.sqnr < _AIM_WITH_16_BITS_DB:
            trial = _search(job, passes, trial, _AIM_WITH_16_BITS_DB - _MARGIN_DB, rounds=1)
    return trial


def _generates_tokens(job: Compilation) -> bool:
    """Whether the model has a cache, and gives scores over a vocabulary."""
    captured = job.captured
    results = captured.results[: captured.signature.out_spec.num_leaves]
    shapes = (getattr(v.meta.get("val"), "shape", ()) for v in results if isinstance(v, fx.Node))
    has_logits = any(length >= _MIN_VOCABULARY for shape in shapes for length in shape[-1:])
    return has_logits and bool(captured.signature.state)


def _widened_for_tokens(job: Compilation, passes: Passes, before: _Trial) -> _Trial:
    """An extra round, since a single wrong token changes all the text after it."""
    candidates = Candidates(fixed_ports=job.options.integer_io)
    for member in job.family:
        # Calls that were resized from another shape's would only count the same data twice.
        for part in member.parts if member.kept_calls and not member.kept_calls.independent else ():
            candidates.add(part.plan, part.quantized, part.some_samples())
    chosen = candidates.choose(before.sqnr, lambda *_: _RATE_FOR_TOKENS)
    if not chosen:
        return before
    _requantize(job, before.widened | chosen, passes)
    if (trial := _tried(job, passes)).sqnr > before.sqnr:
        return trial
    _requantize(job, before.widened, passes)
    return before


def _widened_beside_4_bits(job: Compilation, passes: Passes) -> _Trial:
    """Give every product of a language model with 4-bit weights a wide input.

    That frees the channels' scales to suit the weights. No estimate foresees the gain, and the
    weights' own noise hides it from the SQNR, but the perplexity shows it.
    """
    products = (
        node
        for part in job.parts
        for node in part.plan.graph.nodes
        if node.op in PRODUCTS and part.plan.can_widen(node)
    )
    _requantize(job, frozenset(Widen("activations", name_of(node)) for node in products), passes)
    # Such a model is near the limit for refusing it, which a few tokens must not decide.
    for member in job.family:
        member.least_calls = _CALLS_IN_DOUBT
    return _tried(job, passes)


def _requantize(job: Compilation, widened: Widened, passes: Passes) -> None:
    job.wide_parts = widened
    passes["plan"](job)
    passes["quantize"](job)


def _tried(job: Compilation, passes: Passes) -> _Trial:
    """Finish a copy of the job as it stands, and measure that."""

    def accuracy(member: Compilation) -> Accuracy | None:
        if not member.kept_calls:
            return None
        trial = copy.copy(member)
        trial.variants = {}
        trial.parts = [copy.copy(part) for part in member.parts]
        for part in trial.parts:
            part.variables = {}
        for name in _TRIAL_PASSES:
            passes[name](trial)
        return trial.program.accuracy

    return _Trial(job.wide_parts, [accuracy(member) for member in job.family])


def _by_layer(job: Compilation) -> list[Widening]:
    """What was widened, by the names that the error report uses, in the model's order."""
    parts: dict[str, set[str]] = defaultdict(set)
    by_name: dict[str, set[str]] = defaultdict(set)
    for choice in job.wide_parts:
        by_name[choice.name].add(choice.part)
    for node in (node for part in job.parts for node in part.plan.graph.nodes):
        if name_of(node) in by_name and node.op not in MOVEMENT and node.op != Op.CONST:
            module = node.origins[0].module if node.op != Op.INPUT else ""
            parts[module or name_of(node)] |= by_name[name_of(node)]
    return [_widening(name, wide) for name, wide in parts.items()]


def _widening(name: str, parts: set[str]) -> Widening:
    bits = 32 if "sum" in parts else 16 if parts - {"weights"} else 8
    return Widening(name, bits, 16 if "weights" in parts else 8)
