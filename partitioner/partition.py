"""Turns a captured model into delegates and the host graph that calls them."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

import quantizer
from lowering import Captured, Lowered, Signature, TensorSpec, capture, legalize
from partitioner.calibration import Calibration, calibrate
from partitioner.delegate import Delegate, call_delegate
from partitioner.emit import emit, prepare
from partitioner.plan import Fallback, Plan, Region, step_counters
from partitioner.ports import Port, dtype_named
from partitioner.selection import Selector, selected
from quantizer import Precision
from tosa_ref import Target


class DelegationError(ValueError):
    """Whole delegation was demanded, and some operators cannot be delegated."""

    def __init__(self, target: Target, fallbacks: Sequence[Fallback]) -> None:
        self.fallbacks = list(fallbacks)
        lines = "".join(f"\n  {fallback}" for fallback in fallbacks)
        super().__init__(f"{len(fallbacks)} operator(s) cannot run on {target}:{lines}")


@dataclass(frozen=True)
class Options:
    """The choices that `tosakit.compile` documents."""

    keep_on_host: Sequence[Selector] = ()
    whole: bool = False
    precision: Mapping[Selector, Precision | int | str] = field(default_factory=dict)
    integer_io: bool = False
    nhwc_io: bool = False


@dataclass(frozen=True)
class Partition:
    target: Target
    signature: Signature
    module: fx.GraphModule
    """The flat model that `signature` describes, with a call for each delegate."""
    delegates: list[Delegate]
    fallbacks: list[Fallback]
    calibration: Calibration | None = None


def partition(
    program: ExportedProgram | Captured,
    target: str | Target,
    calibration: Iterable[Any] | None = None,
    options: Options | None = None,
    model: torch.nn.Module | None = None,
) -> Partition:
    """Delegate what the target takes. Options can name modules as objects if `model` is given."""
    target, options = Target.parse(target), options or Options()
    captured = program if isinstance(program, Captured) else capture(program)
    quantized = _quantizes(captured, target, calibration is not None)
    precision = _precisions(captured, target, options, model, quantized)

    kept = {
        node: "kept on the host by request"
        for selector in options.keep_on_host
        for node in selected(captured.graph, selector, model)
    }
    kept |= dict.fromkeys(step_counters(captured), "batch norm's step counter")
    if not target.has_float:
        reason = f"float was asked for, and {target} has none"
        kept |= {node: reason for node, choice in precision.items() if choice.bits == "float"}
    finish = quantizer.rehearse if quantized else legalize
    plan = Plan(captured, Lowered(captured, target, quantized, finish, kept.get))
    if options.whole and plan.fallbacks:
        raise DelegationError(target, plan.fallbacks)

    prepared = [prepare(region, target, options.nhwc_io) for region in plan.regions]
    calibrated = None
    if quantized:
        choices = {node.name: choice for node, choice in precision.items()}
        calibrated = calibrate(plan, prepared, captured.signature, calibration, target, choices)

    buffers = dict(zip(captured.placeholders[::-1], [*captured.signature.state.values()][::-1]))
    delegates, variables = [], []
    for index, region in enumerate(plan.regions):
        state = {i: (out, buffers[region.inputs[i]]) for i, out in region.state.items()}
        integer = calibrated.quantized[index] if calibrated else None
        delegate, pairs = emit(prepared[index], integer, target, state)
        delegates.append(delegate)
        variables.append(pairs)

    signature = captured.signature
    if options.integer_io:
        if not quantized or plan.fallbacks or len(delegates) != 1:
            raise ValueError("integer_io needs a quantized model that is wholly delegated, as one")
        signature, delegates[0] = _with_integer_io(captured, plan.regions[0], delegates[0])

    def call(
        graph: fx.Graph, attributes: dict[str, Any], index: int, operands: list[fx.Node]
    ) -> list[fx.Node]:
        # Variables come last among the operator's operands and results.
        pairs, count = variables[index], len(plan.regions[index].outputs)
        operands = [operands[i] for i in _last(pairs, len(operands))]
        node = add_delegate_call(graph, attributes, index, delegates[index], operands)
        order = _last(pairs.values(), count)
        return [graph.call_function(operator.getitem, (node, order.index(i))) for i in range(count)]

    return Partition(
        target, signature, plan.host_module(call), delegates, plan.fallbacks, calibrated
    )


def add_delegate_call(
    graph: fx.Graph,
    attributes: dict[str, Any],
    index: int,
    delegate: Delegate,
    operands: list[fx.Node],
) -> fx.Node:
    attributes[f"tosa_{index}"] = delegate.buffer()
    arguments = (graph.get_attr(f"tosa_{index}"), json.dumps(delegate.ports_json()), operands)
    return graph.call_function(call_delegate, arguments)


def _last(positions: Iterable[int], count: int) -> list[int]:
    moved = list(positions)
    return [*(index for index in range(count) if index not in moved), *moved]


def _quantizes(captured: Captured, target: Target, has_data: bool) -> bool:
    """Whether to quantize. A target with both profiles does so only if there are scales to use."""
    pinned = any(
        getattr(node.target, "namespace", None) == "quantized_decomposed"
        for node in captured.graph.nodes
    )
    if not target.has_integer or has_data or pinned:
        return target.has_integer
    if target.has_float:
        return False
    traced = [node.meta.get("val") for node in captured.graph.nodes]
    if any(isinstance(value, torch.Tensor) and value.is_floating_point() for value in traced):
        raise quantizer.CalibrationError(
            f"{target} needs calibration data: pass calibration=, an iterable of input tuples "
            "like those the model will see (a DataLoader will do)"
        )
    return False


def _precisions(
    captured: Captured,
    target: Target,
    options: Options,
    model: torch.nn.Module | None,
    quantized: bool,
) -> dict[fx.Node, Precision]:
    if options.precision and not quantized:
        raise ValueError(
            f"precision applies to quantized models, and this one is float in {target}"
        )
    chosen = {}
    for selector, given in options.precision.items():
        choice = given if isinstance(given, Precision) else Precision(bits=given)  # type: ignore[arg-type]
        choice.require(target)
        chosen.update(dict.fromkeys(selected(captured.graph, selector, model), choice))
    return chosen


def _with_integer_io(
    captured: Captured, region: Region, delegate: Delegate
) -> tuple[Signature, Delegate]:
    """Callers give and get the integers of the model's ports. State stays as it is."""
    specs = [spec for spec in captured.signature.inputs if isinstance(spec, TensorSpec)]
    results = captured.results[: captured.signature.out_spec.num_leaves]
    names = {spec.name for spec in specs}
    names.update(region.graph.output_names[: sum(node in region.outputs for node in results)])

    def bare(port: Port) -> Port:
        if port.name not in names or port.scale is None:
            return port
        return replace(port, host_dtype=dtype_named(port.dtype.name))

    inputs, outputs = tuple(map(bare, delegate.inputs)), tuple(map(bare, delegate.outputs))
    dtypes = {port.name: port.host_dtype for port in inputs}
    leaves = tuple(
        replace(spec, dtype=dtypes.get(spec.name, spec.dtype))
        if isinstance(spec, TensorSpec)
        else spec
        for spec in captured.signature.inputs
    )
    return replace(captured.signature, inputs=leaves), replace(
        delegate, inputs=inputs, outputs=outputs
    )
