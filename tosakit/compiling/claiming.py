"""The passes that decide what runs where."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import fx

import lowering.frontend.capture as frontend
from lowering import legalize
from lowering.frontend.capture import Captured, with_state
from lowering.frontend.identity import align_names
from lowering.frontend.locks import TRACING
from lowering.frontend.origins import origin
from lowering.frontend.weight_scales import holds_scale
from lowering.passes.expansions import expand_early
from partitioner import Claims, Partition
from partitioner.regions import step_counters
from partitioner.selection import Selector, selected
from quantizer import CalibrationError, Precision, Quantizer, simplify_for_integers
from tosa_ref import Graph
from tosakit.backends import Target
from tosakit.compiling import processor_claims
from tosakit.compiling.debugging import dump, naming_failures, naming_variant
from tosakit.compiling.stages import Export, Part, Shape, Source, Trace
from tosakit.runtime.fallbacks import Fallback
from tosakit.runtime.fallbacks import Source as SourceLine


class DelegationError(ValueError):
    """Whole delegation was demanded, and some operators cannot be delegated."""

    def __init__(self, target: Target, fallbacks: Sequence[Fallback]) -> None:
        self.fallbacks = list(fallbacks)
        lines = "".join(f"\n  {fallback}" for fallback in fallbacks)
        super().__init__(
            f"{len(fallbacks)} operator(s) cannot run on {target}:{lines}{target.processor_advice}"
        )


def capture(exports: Sequence[Export]) -> tuple[Trace, ...]:
    """Flatten the example and each variant. They get the same state, and the same names."""
    with TRACING, naming_failures("capture"):
        flat = []
        for export in exports:
            with naming_variant(export.variant):
                flat.append(frontend.capture(export.program, export.args, export.kwargs))
        if len(flat) > 1:
            # A buffer that one variant writes is state in all, even in those that only read it.
            state = {name: first for one in flat for name, first in one.signature.state.items()}
            flat = [with_state(captured, state) for captured in flat]
            align_names([captured.graph for captured in flat])
        dump("capture", flat[0].graph)
    return tuple(Trace(export.variant, captured) for export, captured in zip(exports, flat))


def claim(source: Source, trace: Trace) -> Shape:
    """Give each node float IR or a reason to stay on the host, and group the former in regions."""
    captured, target, options = trace.captured, source.target, source.options
    precision: Mapping[fx.Node, Precision] | None = None
    if source.may_quantize and _quantizes(captured, target, source.calibration is not None):
        precision = chosen_precision(source, trace)
    elif options.precision:
        raise ValueError(
            f"precision applies to quantized models, and this one is float in {target}"
        )
    vetoes = {
        node: "kept on the host by request"
        for selector in options.keep_on_host
        for node in _selected(source, trace, selector)
    }
    vetoes |= dict.fromkeys(step_counters(captured), "batch norm's step counter")
    targets = target.region_targets
    for node, choice in (precision or {}).items():
        if choice.bits == "float" and not any(own.has_float for own in targets):
            vetoes[node] = f"float was asked for, and {target} has none"
    unbuilt = {node: why for node in captured.graph.nodes if (why := trace.vetoes.get(node.name))}
    if targets[-1].backend.is_processor:
        claims = partial(Claims, captured, targets, rehearse, vetoes=vetoes)
        partition, precision = processor_claims.with_processor(
            claims, targets, precision, unbuilt.keys()
        )
    else:
        alone = Claims(captured, targets, rehearse, precision, vetoes | unbuilt)
        partition = Partition(alone, [own.backend.fits for own in targets])
    if options.whole and partition.fallbacks:
        raise DelegationError(target, fallbacks(partition))
    parts = tuple(Part(region, targets[region.place], region.graph) for region in partition.regions)
    return Shape(trace, precision, partition, parts)


def fallbacks(partition: Partition) -> list[Fallback]:
    origins = [(origin(node), reason) for node, reason in partition.fallbacks.items()]
    return [Fallback(at.op, why, SourceLine(at.module, at.file, at.line)) for at, why in origins]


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
    """Whether to quantize. A target that is at home in float does so only if it has scales."""
    pinned = any(map(holds_scale, captured.graph.nodes))
    if not target.has_integer or has_data or pinned:
        return target.has_integer
    if not target.quantizes_by_default:
        return False
    traced = [node.meta.get("val") for node in captured.graph.nodes]
    tensors = [value for value in traced if isinstance(value, torch.Tensor)]
    if any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors):
        in_float = ". For C that stays in float, compile for 'TOSA-1.0+FP'"
        raise CalibrationError(
            f"{target} needs calibration data: pass calibration=, an iterable of input tuples "
            f"like those the model will see (a DataLoader will do){in_float * target.has_float}"
        )
    return False


def chosen_precision(source: Source, trace: Trace) -> dict[fx.Node, Precision]:
    chosen = {}
    for selector, given in source.options.precision.items():
        choice = given if isinstance(given, Precision) else Precision(bits=given)  # type: ignore[arg-type]
        choice.require(source.target)
        chosen.update(dict.fromkeys(_selected(source, trace, selector), choice))
    return chosen


def _selected(source: Source, trace: Trace, selector: Selector) -> list[fx.Node]:
    graphs = [other.captured.graph for other in source.traces] if len(source.traces) > 1 else []
    return selected(trace.captured.graph, selector, source.model, graphs)
