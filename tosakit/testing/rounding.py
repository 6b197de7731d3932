"""What plain rounding does to a model, as PyTorch computes it. Integer tolerances come from here.

The compiler says only which operators it delegated. No scale, weight or IR of its own is read.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lowering.frontend.capture import Captured
from quantizer import Precision
from tosakit.compiling.batches import run_batches
from tosakit.compiling.compilation import Compilation
from tosakit.testing.calls import effect_names
from tosakit.testing.compare import as_real, is_real_valued, largest, ordinary
from tosakit.testing.quantized_weights import PRODUCTS

# Each trial stretches every range by one of these factors, so that each rounds differently.
_STRETCHES = (1.0, 1.031, 1.067, 1.103, 1.139, 1.171, 1.211, 1.249)
# The steps in a range. A 16-bit TABLE interpolates, so 16-bit results are held to 12 bits.
_STEPS_8_BIT, _STEPS_16_BIT = 255, 4095
# A mask must lie this far below the other values for its exponential to vanish.
_ROOM_FOR_MASK = 16.0


@torch.no_grad()
def run_in_pytorch(
    captured: Captured,
    inputs: Sequence[torch.Tensor],
    operand: Callable[[fx.Node, fx.Node, Any], Any] = lambda _user, _node, value: value,
    result: Callable[[fx.Node, Any], Any] = lambda _node, value: value,
) -> dict[fx.Node, Any]:
    """Every node's value. The hooks may replace an operator's operands and its result."""
    values: dict[fx.Node, Any] = dict(zip(captured.placeholders, inputs))
    for node in captured.graph.nodes:
        if node.op == "get_attr":
            values[node] = captured.attributes[node.target]
        elif node.op == "call_function":
            read = {
                source: operand(node, source, values[source]) for source in node.all_input_nodes
            }
            args, kwargs = fx.map_arg((node.args, node.kwargs), read.__getitem__)
            values[node] = result(node, node.target(*args, **kwargs))
    return values


@dataclass(frozen=True)
class Range:
    """The least and greatest value of a tensor, with zero and without masks."""

    low: float = 0.0
    high: float = 0.0
    masked: bool = False

    def including(self, tensor: torch.Tensor) -> "Range":
        values = as_real(tensor)
        kept = values[ordinary(values)]
        low, high = map(float, kept.aminmax()) if kept.numel() else (0.0, 0.0)
        masked = self.masked or kept.numel() < int((~values.isnan()).sum())
        return Range(min(self.low, low), max(self.high, high), masked)

    @property
    def ends(self) -> tuple[float, float]:
        if not self.masked:
            return self.low, self.high
        reach = max(-self.low, self.high) + _ROOM_FOR_MASK
        return -reach, reach

    def step(self, steps: int) -> float:
        return (self.ends[1] - self.ends[0]) / steps

    def rounded(self, tensor: torch.Tensor, steps: int, stretch: float) -> torch.Tensor:
        low, high = (end * stretch for end in self.ends)
        values, step = as_real(tensor), self.step(steps) * stretch
        result = values.nan_to_num().clamp(low, high)
        result = (result / step).round() * step if step else result
        if self.masked:
            result = torch.where(values.abs() > 2 * high, values, result)
        return (torch.view_as_complex(result) if tensor.is_complex() else result).to(tensor.dtype)


@dataclass(frozen=True)
class Rounding:
    """What rounding does to one result of one call."""

    step: float
    """The range that the result has in PyTorch on the calibration data, over the steps in it."""
    errors: list[torch.Tensor]
    """How far each trial moved it."""


class RoundingModel:
    """Runs a model in PyTorch with the tensors of its delegated operators rounded."""

    def __init__(self, job: Compilation, calibration: Iterable[Any]) -> None:
        self._captured, claims = job.captured, job.claims
        self._constants = set(claims.constants)
        self._precision = {
            node: choice
            for node in claims.values
            if node.op == "call_function" and node not in claims.refusals
            if (choice := (job.precision or {}).get(node, Precision())).bits != "float"
        }
        self._ranges: dict[fx.Node, Range] = {}
        self.batches: list[tuple[torch.Tensor, ...]] = []
        """The flat inputs of each calibration call, with the state that it began in."""
        run_batches(self._calibrate, self._captured.signature, calibration)
        names = effect_names(self._captured.signature)
        self.steps = dict(zip(names, map(self._step, self._captured.results)))
        """The step of each result, by its name."""

    def _calibrate(self, *inputs: torch.Tensor) -> list[Any]:
        self.batches.append(inputs)
        values = run_in_pytorch(self._captured, inputs)
        for node, value in values.items():
            if _is_float(value) and not (node.op == "get_attr" and node in self._ranges):
                self._ranges[node] = self._ranges.get(node, Range()).including(value)
        return self._results(values)

    def _results(self, values: dict[fx.Node, Any]) -> list[Any]:
        return list(fx.map_arg(self._captured.results, values.__getitem__))

    def calls(self, inputs: Sequence[torch.Tensor]) -> Iterable[dict[str, Rounding]]:
        """What rounding does to each call in a row. Each trial carries its own state along."""
        signature = self._captured.signature
        first = signature.out_spec.num_leaves
        states = {stretch: list(signature.state.values()) for stretch in (None, *_STRETCHES)}
        while True:
            trials = []
            for stretch, state in states.items():
                results = self._trial([*inputs, *state], stretch)
                states[stretch] = results[first : first + len(state)]
                trials.append([as_real(torch.as_tensor(0 if v is None else v)) for v in results])
            yield {
                name: Rounding(step, [value - exact for value in rounded])
                for (name, step), (exact, *rounded) in zip(self.steps.items(), zip(*trials))
            }

    def _step(self, node: Any) -> float:
        known = isinstance(node, fx.Node) and node in self._ranges
        return self._ranges[node].step(self._steps(node)) if known else 0.0

    def _steps(self, node: fx.Node) -> int:
        return _STEPS_16_BIT if self._precision.get(node, Precision()).bits == 16 else _STEPS_8_BIT

    def _trial(self, inputs: Sequence[torch.Tensor], stretch: float | None) -> list[Any]:
        if stretch is None:
            return self._results(run_in_pytorch(self._captured, inputs))

        def operand(user: fx.Node, node: fx.Node, value: Any) -> Any:
            if user not in self._precision or node in self._precision or not _is_float(value):
                return value
            if node in self._constants and not _is_pointwise(user):
                return _rounded_weight(user, value, self._precision[user], stretch)
            return self._ranges[node].rounded(value, self._steps(user), stretch)

        def result(node: fx.Node, value: Any) -> Any:
            if node not in self._precision or not _is_float(value):
                return value
            return self._ranges[node].rounded(value, self._steps(node), stretch)

        return self._results(run_in_pytorch(self._captured, inputs, operand, result))


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_real_valued(value)


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _rounded_weight(
    user: fx.Node, weight: torch.Tensor, precision: Precision, stretch: float
) -> torch.Tensor:
    """Weights are rounded symmetrically. Biases and other vectors have more bits, and are not."""
    if weight.dim() < 2 or weight.is_complex() or not weight.numel():
        return weight
    values = weight.double()
    kept = ordinary(values)
    top: Any = largest(values[kept])
    product = PRODUCTS.get(getattr(user.target, "overloadpacket", None))
    if product and precision.per_channel:
        others = [axis for axis in range(weight.dim()) if axis != product.output_axis]
        top = torch.where(kept, values, 0).abs().amax(others, keepdim=True)
    step = top * stretch / (2 ** (precision.weight_bits - 1) - 1)
    return torch.where(kept, ((values / step).round() * step).nan_to_num(), values).to(weight.dtype)
