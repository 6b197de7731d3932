"""Measures where a quantized graph parts from the float one."""

from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch

from lowering.masks import MASK_THRESHOLD
from quantizer import Grid, Quantized
from quantizer.composites import KERNELS, as_tensor
from quantizer.search.effects import energy, judged_results, propagate
from quantizer.search.gradients import Trace
from tosa_ref import Array, DType, Executor, Graph, Node, Origin, evaluate, ordered
from tosa_ref.ir.operators import CONVOLUTIONS, MOVEMENT, Op
from tosa_ref.ir.text import layer_name, modules_of
from tosakit.runtime.accuracy import LayerError, decibels

_ARITHMETIC = ("aten.add.", "aten.sub.", "aten.mul.", "aten.div.")


def _energies(expected: Array, actual: Array) -> Array:
    """The signal and the noise, leaving out masks."""
    ordinary = np.abs(expected) < MASK_THRESHOLD
    signal = np.asarray(expected[ordinary], np.float64)
    return np.array([signal @ signal, np.square(signal - actual[ordinary]).sum()])


@dataclass(frozen=True)
class ProbedRegion:
    """A float graph, and an integer graph whose outputs are the float graph's layers."""

    source: Graph
    integers: Graph
    input_grids: Sequence[Grid | None]
    layers: Mapping[Node, Grid]
    """The nodes of `source` that the outputs stand for, in order, with their grids."""
    state: Collection[Node]
    """The outputs of `source` that only update state."""

    @classmethod
    def of(cls, quantized: Quantized) -> Self:
        layers = quantized.layers
        integers = Graph(quantized.graph.inputs, tuple(layer.node for layer in layers.values()))
        grids = {node: layer.grid for node, layer in layers.items()}
        return cls(
            quantized.source, integers, quantized.inputs, grids, set(quantized.plan.state.values())
        )

    def with_nodes(self, new: Mapping[Node, Node]) -> Self:
        source, integers = (
            g.mapped(lambda node, _: new[node]) for g in (self.source, self.integers)
        )
        layers = {new[node]: grid for node, grid in self.layers.items()}
        return replace(
            self,
            source=source,
            integers=integers,
            layers=layers,
            state={new[node] for node in self.state},
        )


def layer_errors(region: ProbedRegion, sample: Sequence[Sequence[Array]]) -> list[LayerError]:
    source, layers, random = region.source, region.layers, torch.Generator().manual_seed(0)
    integer = Executor(region.integers, KERNELS)
    totals: dict[Node, Array] = defaultdict(lambda: np.zeros(5))
    effects: dict[Node, float] = defaultdict(float)

    def note_effect(node: Node, error: Array, gradient: torch.Tensor) -> None:
        effects[node] += energy(gradient, as_tensor(error)) / len(sample)

    for batch in sample:
        with torch.inference_mode(False), torch.enable_grad():
            trace = Trace(source, batch)
        exact = {n: v.detach().numpy() for n, v in trace.values.items() if torch.is_tensor(v)}
        inputs = [grid.quantize(x) if grid else x for grid, x in zip(region.input_grids, batch)]
        levels = dict(zip(layers, integer.run(inputs)))
        # Each layer again in float, from what the integer graph really gave it.
        local: dict[Node, Array] = {}
        listeners = []
        for node in source.nodes:
            if node.op == Op.RESULT or not node.inputs or not node.dtype.is_float:
                local[node] = exact.get(node, np.empty(0))
            elif node.op in KERNELS:
                local[node] = KERNELS[node.op](*map(local.get, node.inputs), **node.attrs)
            else:
                local[node] = evaluate(node, *(local[operand] for operand in node.inputs))
            if node in layers:
                expected, alone = exact[node], np.asarray(local[node])
                actual = layers[node].dequantize(levels[node])
                clipped = saturated_share(expected, layers[node]) / len(sample)
                totals[node] += [*_energies(expected, actual), *_energies(alone, actual), clipped]
                local[node] = actual.astype(np.float32)
                error = np.where(np.abs(alone) < MASK_THRESHOLD, local[node] - alone, 0)
                listeners.append((trace.values[node], partial(note_effect, node, error)))
        with torch.inference_mode(False), torch.enable_grad():
            propagate(judged_results(trace, region.state), listeners, random)

    modules = modules_of(source)
    steps: dict[tuple[str, bool], list[LayerError]] = defaultdict(list)
    for node, (signal, noise, own_signal, own_noise, clipped) in totals.items():
        if origin := _main_origin(node, layers):
            is_input = node.op == Op.INPUT
            name = origin.node if is_input else layer_name(origin, modules)
            figures = decibels(signal, noise), decibels(own_signal, own_noise), clipped
            effect = decibels(1, effects[node])
            steps[name, is_input].append(
                LayerError(name, origin.op, *figures, origin.node, effect=effect)
            )
    return list(map(_together, steps.values()))


def saturation_by_layer(region: ProbedRegion, inputs: Sequence[Array]) -> dict[str, float]:
    """For each layer that saturates on a call, the share of its values that do."""
    shares: dict[str, float] = {}
    modules = modules_of(region.source)

    def note(node: Node, value: Array) -> None:
        share = (
            saturated_share(np.asarray(value), region.layers[node]) if node in region.layers else 0
        )
        if share and (origin := _main_origin(node, region.layers)):
            name = origin.node if node.op == Op.INPUT else layer_name(origin, modules)
            shares[name] = max(share, shares.get(name, 0))

    with np.errstate(all="ignore"):
        Executor(region.source, KERNELS).run(inputs, note)
    return shares


def saturated_share(values: Array, grid: Grid) -> float:
    low, high = (-np.inf, np.inf) if grid.dtype is DType.INT48 else grid.span
    outside = (values < low - grid.scale) | (values > high + grid.scale)
    return float(np.mean(outside & (np.abs(values) < MASK_THRESHOLD)))


def _together(steps: Sequence[LayerError]) -> LayerError:
    """One row for a module's steps. Their noise adds up, and the worst of them is named."""
    return replace(
        min(steps, key=lambda step: (step.ranking_sqnr, step.own_sqnr)),
        sqnr=steps[-1].sqnr,
        own_sqnr=decibels(1, sum(10 ** (-step.own_sqnr / 10) for step in steps)),
        effect=decibels(1, sum(10 ** (-step.ranking_sqnr / 10) for step in steps)),
        clipped=max(step.clipped for step in steps),
    )


def _main_origin(node: Node, layers: Container[Node]) -> Origin | None:
    """Where the chief operator of a layer came from: its product, or else its last."""
    if node.op == Op.INPUT:
        return Origin(node.name, "input")
    steps = [*ordered(node.inputs, layers), node]
    work = [
        step for step in steps if step.dtype.is_float and step.inputs and step.op not in MOVEMENT
    ]
    products = [step for step in work if step.op in CONVOLUTIONS or step.op == Op.MATMUL]
    chief = next((step for step in reversed(products or work) if step.origins), None)
    if chief is None or products:
        return chief.origins[0] if chief else None
    # A chain such as log(x + 1e-7) is one step, and its error is the function's.
    own = [origin for origin in chief.origins if origin.module == chief.origins[0].module]
    return min(own, key=lambda origin: origin.op.startswith(_ARITHMETIC))
