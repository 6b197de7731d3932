"""What the quantizer's search needs to know of a model: its goal, scores and estimates."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from torch import fx

from lowering.frontend.capture import Captured
from quantizer.planning.widening import Widen, name_of
from quantizer.search.choosing import Candidates
from quantizer.search.estimating import estimate_candidates
from quantizer.search.rounds import Goal
from tosa_ref.ir.operators import MOVEMENT, PRODUCTS, Op
from tosakit.compiling.stages import Finished
from tosakit.runtime.accuracy import POOR_SQNR_DB, Accuracy, Widening

_MIN_VOCABULARY = 4096


@dataclass(frozen=True)
class Accuracies:
    """The score of a recipe."""

    by_shape: Sequence[Accuracy | None]

    @property
    def sqnrs(self) -> list[float]:
        return [math.inf if not a or a.sqnr is None else a.sqnr for a in self.by_shape]

    @property
    def calls(self) -> int:
        return min((accuracy.calls for accuracy in self.by_shape if accuracy), default=0)


def goal_of(finished: Finished) -> Goal:
    min_sqnr, example = finished.source.options.min_sqnr, finished.shapes[0]
    if isinstance(min_sqnr, str) or min_sqnr is None:
        # Calls that were resized from another shape's would only count the same data twice.
        with_own_data = [
            index
            for index, shape in enumerate(finished.shapes)
            if shape.kept_calls and not shape.kept_calls.independent
        ]
        product_inputs = frozenset(
            Widen("activations", name_of(node))
            for quantized in example.quantized
            for node in quantized.source.nodes
            if node.op in PRODUCTS and quantized.plan.can_widen(node)
        )
        token_shapes = with_own_data if _generates_tokens(example.captured) else []
        return Goal(POOR_SQNR_DB, False, token_shapes, product_inputs)
    return Goal(float(min_sqnr), is_required=True)


def _generates_tokens(captured: Captured) -> bool:
    """Whether the model has a cache, and gives scores over a vocabulary."""
    results = captured.results[: captured.signature.out_spec.num_leaves]
    shapes = (getattr(v.meta.get("val"), "shape", ()) for v in results if isinstance(v, fx.Node))
    has_logits = any(length >= _MIN_VOCABULARY for shape in shapes for length in shape[-1:])
    return has_logits and bool(captured.signature.state)


def candidates_of(finished: Finished, positions: Sequence[int], turn: int) -> Candidates:
    regions = (
        (quantized, calibration.some_samples(turn))
        for shape in (finished.shapes[position] for position in positions)
        for quantized, calibration in zip(shape.quantized, shape.calibrations)
    )
    return estimate_candidates(regions, fixed_ports=finished.source.options.integer_io)


def widened_layers(finished: Finished) -> list[Widening]:
    """What the recipe widens, by the names that the error report uses, in the model's order."""
    parts: dict[str, set[str]] = defaultdict(set)
    by_name: dict[str, set[str]] = defaultdict(set)
    for choice in finished.recipe.widened:
        by_name[choice.name].add(choice.part)
    for node in (node for region in finished.shapes[0].quantized for node in region.source.nodes):
        if name_of(node) in by_name and node.op not in MOVEMENT and node.op != Op.CONST:
            module = node.origins[0].module if node.op != Op.INPUT else ""
            parts[module or name_of(node)] |= by_name[name_of(node)]
    return [_widening(name, wide) for name, wide in parts.items()]


def _widening(name: str, parts: set[str]) -> Widening:
    bits = 32 if "sum" in parts else 16 if parts - {"weights"} else 8
    return Widening(name, bits, 16 if "weights" in parts else 8)
