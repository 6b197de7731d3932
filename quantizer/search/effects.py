"""Measures how much an error in any tensor moves a graph's results.

To first order, an error `e` moves the results by `J e`. For a random vector `v` of signs, the mean
square of `v . J e` is the energy of that, and one backward pass gives `v J` for every tensor.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from lowering.masks import MASK_THRESHOLD
from quantizer.search.gradients import Trace
from quantizer.tuning import TUNING
from tosa_ref import Node, Op, ordered


class Judged(NamedTuple):
    value: Tensor
    class_axis: int | None
    """The axis along which only differences may matter, as among logits."""


def judged_results(trace: Trace, state: Container[Node] = ()) -> dict[Node, Judged]:
    """The float outputs, and for the others the floats that they are decided from."""
    outputs = [node for node in trace.graph.outputs if node.op != Op.CONST]
    outputs = [node for node in outputs if node not in state] or outputs
    judged = {
        node: Judged(
            trace.values[node].view(node.shape),
            -1 if 0 < node.rank <= TUNING.max_rank_of_scores else None,
        )
        for node in outputs
        if node.dtype.is_float
    }
    floats = {node for node in trace.graph.nodes if node.results is None and node.dtype.is_float}
    deciding = set(ordered(outputs, floats))
    for (reader, _), operand in trace.operands.items():
        if reader in deciding:
            judged[reader] = Judged(operand, reader.attrs.get("axis"))
    return judged


def propagate(
    results: Mapping[Node, Judged],
    listeners: Iterable[tuple[Tensor, Callable[[Tensor], None]]],
    random: torch.Generator,
) -> None:
    """Give each listener its tensor's gradient as it passes, so that no gradient need be kept."""
    with ExitStack() as hooks:
        for tensor, listener in listeners:
            hooks.enter_context(tensor.register_hook(listener))
        signs = [_projection(result, random) for result in results.values()]
        torch.autograd.backward([result.value for result in results.values()], signs)


def energy(gradient: Tensor, error: Tensor) -> float:
    """The square of what an error adds to the projection.

    Summing each channel's square gives a steadier figure, but misses channels that err together.
    """
    channels = error.shape[-1] if error.dim() else 1
    moves = (gradient * error).nan_to_num_(0, 0, 0).reshape(-1, channels).sum(0).double()
    return float(max(moves.square().sum(), moves.sum().square()))


def _projection(result: Judged, random: torch.Generator) -> Tensor:
    """Random signs, divided by the result's size so that every result counts the same."""
    ordinary = result.value.detach().abs() < MASK_THRESHOLD
    signal = result.value.detach().where(ordinary, 0)
    signs = (torch.randint(2, signal.shape, generator=random) * 2.0 - 1) * ordinary
    if result.class_axis is not None:
        differences = signal - signal.mean(result.class_axis, keepdim=True)
        if 0 < differences.norm() < signal.norm() / 2:  # Most of it is a common offset.
            signal, signs = differences, signs - signs.mean(result.class_axis, keepdim=True)
    return signs / (float(signal.norm()) or 1.0)
