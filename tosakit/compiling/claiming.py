"""The passes that decide what runs where."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import fx

import lowering.frontend.capture as frontend
from lowering import legalize
from lowering.frontend.capture import Captured, with_state
from lowering.frontend.identity import align_names
from lowering.frontend.origins import origin
from lowering.frontend.weight_scales import holds_scale
from lowering.passes.expansions import expand_early
from partitioner import Claims, Partition
from partitioner.regions import step_counters
from partitioner.selection import selected
from quantizer import CalibrationError, Precision, Quantizer, simplify_for_integers
from tosa_ref import Graph
from tosakit.backends import Target
from tosakit.compiling.compilation import Compilation, Part
from tosakit.compiling.debugging import naming_variant
from tosakit.runtime.fallbacks import Fallback, Source


class DelegationError(ValueError):
    """Whole delegation was demanded, and some operators cannot be delegated."""

    def __init__(self, target: Target, fallbacks: Sequence[Fallback]) -> None:
        self.fallbacks = list(fallbacks)
        lines = "".join(f"\n  {fallback}" for fallback in fallbacks)
        super().__init__(f"{len(fallbacks)} operator(s) cannot run on {target}:{lines}")


def capture(job: Compilation) -> None:
    job.captured = frontend.capture(job.exported, job.example_args, job.example_kwargs)
    for name, variant in job.variants.items():
        with naming_variant(name):
            capture(variant)
    # A buffer that one variant writes is state in all, even in those that only read it.
    state = {
        name: first
        for member in job.family
        for name, first in member.captured.signature.state.items()
    }
    for member in job.family if job.variants else ():
        member.captured = with_state(member.captured, state)
        member.traces = [other.captured.graph for other in job.family]
        member.weight_copies = job.weight_copies
    align_names(job.traces)


def claim(job: Compilation) -> None:
    captured, target = job.captured, job.target
    if job.may_quantize and _quantizes(captured, target, job.calibration is not None):
        job.precision = _chosen_precision(job)
    elif job.options.precision:
        raise ValueError(
            f"precision applies to quantized models, and this one is float in {target}"
        )
    vetoes = {
        node: "kept on the host by request"
        for selector in job.options.keep_on_host
        for node in selected(captured.graph, selector, job.model, job.traces)
    }
    vetoes |= {node: why for node in captured.graph.nodes if (why := job.vetoes.get(node.name))}
    vetoes |= dict.fromkeys(step_counters(captured), "batch norm's step counter")
    for node, choice in (job.precision or {}).items():
        if choice.bits == "float" and not target.has_float:
            vetoes[node] = f"float was asked for, and {target} has none"
    job.claims = Claims(captured, target, partial(rehearse, target), job.precision, vetoes)


def group(job: Compilation) -> None:
    job.partition = Partition(job.claims, job.target.backend.fits)
    if job.options.whole and job.partition.fallbacks:
        raise DelegationError(job.target, fallbacks(job))
    job.parts = [Part(region, region.graph) for region in job.partition.regions]


def fallbacks(job: Compilation) -> list[Fallback]:
    origins = [(origin(node), reason) for node, reason in job.partition.fallbacks.items()]
    return [Fallback(at.op, why, Source(at.module, at.file, at.line)) for at, why in origins]


def rehearse(target: Target, piece: Graph, precision: Precision | None) -> None:
    """Raise `Unsupported` if a later pass would refuse this float IR."""
    substitute = target.backend.substitute
    if precision is None:
        legalize(expand_early(piece), target, substitute)
        return
    piece = simplify_for_integers(piece, lambda _: precision.bits == "float")
    if target.has_float:
        legalize(piece, target, substitute)
    chosen = {origin.node: precision for node in piece.nodes for origin in node.origins}
    integers = Quantizer(piece, target.backend.policy(target), chosen).rehearse()
    legalize(integers, target, substitute)


def _quantizes(captured: Captured, target: Target, has_data: bool) -> bool:
    """Whether to quantize. A target with both profiles does so only if there are scales to use."""
    pinned = any(map(holds_scale, captured.graph.nodes))
    if not target.has_integer or has_data or pinned:
        return target.has_integer
    if target.has_float:
        return False
    traced = [node.meta.get("val") for node in captured.graph.nodes]
    tensors = [value for value in traced if isinstance(value, torch.Tensor)]
    if any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
        raise CalibrationError(
            f"{target} needs calibration data: pass calibration=, an iterable of input tuples "
            "like those the model will see (a DataLoader will do)"
        )
    return False


def _chosen_precision(job: Compilation) -> dict[fx.Node, Precision]:
    chosen = {}
    for selector, given in job.options.precision.items():
        choice = given if isinstance(given, Precision) else Precision(bits=given)  # type: ignore[arg-type]
        choice.require(job.target)
        chosen.update(
            dict.fromkeys(selected(job.captured.graph, selector, job.model, job.traces), choice)
        )
    return chosen
