"""What plain rounding does to a model, as PyTorch computes it. Integer tolerances come from here.

The compiler says only which operators it delegated. No scale, weight or IR of its own is read.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import fx

from lowering.frontend.capture import Captured
from quantizer import Precision
from quantizer.calibration.statistics import Use
from tosakit.compiling.layer_weights import product_of
from tosakit.compiling.stages import Shape
from tosakit.data.batches import Observer, run_batches
from tosakit.testing.calls import effect_names
from tosakit.testing.compare import as_real, is_real_valued, largest, ordinary
from tosakit.testing.smallest_scales import SmallestScales

# Each trial stretches every range by one of these factors, so that each rounds differently.
_STRETCHES = (1.0, 1.031, 1.067, 1.103, 1.139, 1.171, 1.211, 1.249)
# The compiler leaves room beyond the calibrated range, which makes a step at most this much longer.
MOST_HEADROOM = 2.0
# Each trial has a harsh twin, which moves whole tensors up or down as far as the compiler's
# rounding can, and looks each function of one tensor up in a table that interpolates.
_LEAN = MOST_HEADROOM / 2
# The tensors take these bits in turn. One goes down if the trial's number has an odd count of its
# bits, so any two of seven tensors go all four ways, and the first three all eight.
_LEAN_BITS = (1, 2, 4, 3, 5, 6, 7)
# The fewest segments in a table, on each side of zero.
_TABLE_SEGMENTS = 128
# The steps in a range. A 16-bit TABLE interpolates, so 16-bit results are held to 12 bits.
STEPS_8_BIT, _STEPS_16_BIT = 255, 4095
# With this many values to go by, a quantizer may saturate the last thousandth at each end.
_FEWEST_VALUES_TO_CLIP, _OUTLIER_SHARE = 1 << 14, 1e-3
# A mask must lie this far below the other values for its exponential to vanish.
_ROOM_FOR_MASK = 16.0


def _call(node: fx.Node, operands: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


@torch.no_grad()
def run_in_pytorch(
    captured: Captured,
    inputs: Sequence[torch.Tensor],
    operand: Callable[[fx.Node, fx.Node, Any], Any] = lambda _user, _node, value: value,
    result: Callable[[fx.Node, Any], Any] = lambda _node, value: value,
    call: Callable[[fx.Node, Mapping[fx.Node, Any]], Any] = _call,
) -> dict[fx.Node, Any]:
    """Every node's value. The hooks may replace an operator's operands, its result and itself."""
    values: dict[fx.Node, Any] = dict(zip(captured.placeholders, inputs))
    for node in captured.graph.nodes:
        if node.op == "get_attr":
            values[node] = captured.attributes[node.target]
        elif node.op == "call_function":
            read = {
                source: operand(node, source, values[source]) for source in node.all_input_nodes
            }
            values[node] = result(node, call(node, read))
    return values


@dataclass(frozen=True)
class Range:
    """The least and greatest value of a tensor, with zero and without masks."""

    low: float = 0.0
    high: float = 0.0
    masked: bool = False
    smallest_step: float = 0.0

    def including(self, tensor: torch.Tensor) -> "Range":
        values = as_real(tensor)
        kept = values[ordinary(values)]
        low, high = map(float, kept.aminmax()) if kept.numel() else (0.0, 0.0)
        masked = self.masked or kept.numel() < int((~values.isnan()).sum())
        return Range(min(self.low, low), max(self.high, high), masked, self.smallest_step)

    @property
    def ends(self) -> tuple[float, float]:
        if not self.masked:
            return self.low, self.high
        reach = max(-self.low, self.high) + _ROOM_FOR_MASK
        return -reach, reach

    def step(self, steps: int) -> float:
        return max((self.ends[1] - self.ends[0]) / steps, self.smallest_step)

    def rounded(
        self, tensor: torch.Tensor, steps: int, stretch: float, lean: float
    ) -> torch.Tensor:
        """With a `lean`, each value moves by that many steps rather than to the nearest."""
        low, high = (end * stretch for end in self.ends)
        values, step = as_real(tensor), self.step(steps) * stretch
        result = values.nan_to_num().clamp(low, high)
        if step:
            levels = result / step
            result = (levels + lean * (levels != 0) if lean else levels.round()) * step
        if self.masked:
            result = torch.where(values.abs() > 2 * high, values, result)
        return (torch.view_as_complex(result) if tensor.is_complex() else result).to(tensor.dtype)


@dataclass(frozen=True)
class Rounding:
    """What rounding does to one result of one call."""

    span: float
    """The length of the range that the result has in PyTorch, on the calibration data."""
    step: float
    """That length over the number of steps in it."""
    errors: list[torch.Tensor]
    """How far each trial moved each element."""
    clipping: torch.Tensor
    """How far each element moves when the outliers of large tensors saturate."""
    harsh_errors: list[torch.Tensor]
    """How far each trial's harsh twin moved each element, which finds a nearby jump or pole."""


class RoundingModel:
    """Runs a model in PyTorch with the tensors of its delegated operators rounded."""

    def __init__(self, shape: Shape, calibration: Iterable[Any], smallest: SmallestScales) -> None:
        self._smallest = smallest
        self._captured, claims = shape.captured, shape.claims
        self._constants = set(claims.constants)
        self._precision = {
            node: choice
            for node in claims.values
            if node.op == "call_function" and node not in claims.refusals
            if (choice := (shape.precision or {}).get(node, Precision())).bits != "float"
        }
        self._ranges: dict[fx.Node, Range] = {}
        self.batches: list[tuple[torch.Tensor, ...]] = []
        """The flat inputs of each calibration call, with the state that it began in."""
        run_batches([Observer(None, self._captured, self._calibrate)], calibration)
        names = effect_names(self._captured.signature)
        self.steps = dict(zip(names, map(self._step, self._captured.results)))
        """The step of each result, by its name."""

    def _calibrate(self, inputs: Sequence[torch.Tensor], _: Use) -> list[Any]:
        self.batches.append(tuple(inputs))
        values = run_in_pytorch(self._captured, inputs)
        for node, value in values.items():
            if _is_float(value) and not (node.op == "get_attr" and node in self._ranges):
                seen = self._ranges.get(node) or Range(smallest_step=self._smallest.of_tensor(node))
                self._ranges[node] = seen.including(value)
        return self._results(values)

    def _results(self, values: dict[fx.Node, Any]) -> list[Any]:
        return list(fx.map_arg(self._captured.results, values.__getitem__))

    def calls(self, inputs: Sequence[torch.Tensor]) -> Iterator[dict[str, Rounding]]:
        """What rounding does to each call in a row. Each trial carries its own state along."""
        signature = self._captured.signature
        first, spans = signature.out_spec.num_leaves, list(map(self._span, self._captured.results))
        trials: list[Callable[[list[torch.Tensor]], dict[fx.Node, Any]]] = [
            self._exact,
            self._clipped,
        ]
        count = len(_STRETCHES)
        trials += [partial(self._harsh, number) for number in range(count)]
        trials += [partial(self._rounded, stretch, {}, _call) for stretch in _STRETCHES]
        states = [list(signature.state.values()) for _ in trials]
        while True:
            runs = [self._results(trial([*inputs, *state])) for trial, state in zip(trials, states)]
            states = [results[first : first + len(signature.state)] for results in runs]
            roundings = {}
            for (name, step), span, values in zip(self.steps.items(), spans, zip(*runs)):
                exact, *others = (as_real(torch.as_tensor(0 if v is None else v)) for v in values)
                clipping, *moves = ((v - exact).nan_to_num(0, 0, 0) for v in others)
                roundings[name] = Rounding(span, step, moves[count:], clipping, moves[:count])
            yield roundings

    def _span(self, node: Any) -> float:
        seen = self._ranges.get(node, Range())
        # Only a delegate needs room for masks.
        return seen.step(1) if node in self._precision else seen.high - seen.low

    def _step(self, node: Any) -> float:
        return max(
            self._span(node) / self._steps(node), self._ranges.get(node, Range()).smallest_step
        )

    def _steps(self, node: fx.Node) -> int:
        return _STEPS_16_BIT if self._precision.get(node, Precision()).bits == 16 else STEPS_8_BIT

    def _exact(self, inputs: Sequence[torch.Tensor]) -> dict[fx.Node, Any]:
        return run_in_pytorch(self._captured, inputs)

    def _clipped(self, inputs: Sequence[torch.Tensor]) -> dict[fx.Node, Any]:
        def operand(user: fx.Node, node: fx.Node, value: Any) -> Any:
            if user not in self._precision or node in self._constants or not _is_float(value):
                return value
            if value.is_complex() or value.numel() * len(self.batches) < _FEWEST_VALUES_TO_CLIP:
                return value
            values = value.flatten()
            rank = min(math.ceil(len(values) * _OUTLIER_SHARE) + 1, len(values))
            low, high = (values.topk(rank, largest=end).values[-1] for end in (False, True))
            return value.clamp(low, high)

        return run_in_pytorch(self._captured, inputs, operand)

    def _harsh(self, number: int, inputs: Sequence[torch.Tensor]) -> dict[fx.Node, Any]:
        leans = {
            node: _LEAN * (-1) ** (number & bits).bit_count()
            for node, bits in zip(self._ranges, cycle(_LEAN_BITS))
        }
        return self._rounded(1, leans, partial(self._looked_up, _STRETCHES[number]), inputs)

    def _looked_up(self, stretch: float, node: fx.Node, operands: Mapping[fx.Node, Any]) -> Any:
        """A table spreads a jump or a pole over the whole segment that holds it."""
        exact = _call(node, operands)
        if node not in self._precision or not _is_function_of_one_float(node):
            return exact
        ((source, value),) = operands.items()
        if not (top := max(map(abs, self._ranges[source].ends))):
            return exact
        segment = top * MOST_HEADROOM / _TABLE_SEGMENTS * stretch
        place = value / segment
        below, above = (
            _call(node, {source: entry * segment}).clamp(*self._ranges[node].ends)
            for entry in (place.floor(), place.ceil())
        )
        return below.lerp(above, place - place.floor()).where(ordinary(value), exact)

    def _rounded(
        self,
        stretch: float,
        leans: Mapping[fx.Node, float],
        call: Callable[[fx.Node, Mapping[fx.Node, Any]], Any],
        inputs: Sequence[torch.Tensor],
    ) -> dict[fx.Node, Any]:
        def operand(user: fx.Node, node: fx.Node, value: Any) -> Any:
            if user not in self._precision or node in self._precision or not _is_float(value):
                return value
            if node in self._constants and not _is_pointwise(user):
                floor = self._smallest.of_weights(user)
                return _rounded_weight(user, value, self._precision[user], floor, stretch)
            lean = leans.get(node, 0)
            rounded = self._ranges[node].rounded(value, self._steps(user), stretch, lean)
            # A tie that rounding breaks shows in the quantized graph, so no trial need excuse one.
            threshold = _threshold_of(user)
            return rounded if threshold is None else value.where(value == threshold, rounded)

        def result(node: fx.Node, value: Any) -> Any:
            if node not in self._precision or not _is_float(value):
                return value
            return self._ranges[node].rounded(value, self._steps(node), stretch, leans.get(node, 0))

        return run_in_pytorch(self._captured, inputs, operand, result, call)


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_real_valued(value)


def _is_pointwise(node: fx.Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_function_of_one_float(node: fx.Node) -> bool:
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    dtypes = [getattr(value, "dtype", None) for value in values]
    floats = (torch.float32, torch.float16, torch.bfloat16)
    return _is_pointwise(node) and any(dtypes == [dtype, dtype] for dtype in floats)


def _threshold_of(node: fx.Node) -> float | None:
    """The number that an operator compares a tensor with, if that is what it does."""
    gives_booleans = getattr(node.meta.get("val"), "dtype", None) is torch.bool
    last = node.args[-1]
    return (
        last if gives_booleans and _is_pointwise(node) and isinstance(last, int | float) else None
    )


def _rounded_weight(
    user: fx.Node, weight: torch.Tensor, precision: Precision, floor: float, stretch: float
) -> torch.Tensor:
    """Weights are rounded symmetrically. Biases and other vectors have more bits, and are not."""
    if weight.dim() < 2 or weight.is_complex() or not weight.numel():
        return weight
    values = weight.double()
    kept = ordinary(values)
    top: Any = largest(values[kept])
    product = product_of(user)
    if product and precision.per_channel:
        others = [axis for axis in range(weight.dim()) if axis != product.output_axis]
        top = torch.where(kept, values, 0).abs().amax(others, keepdim=True)
    step = (
        torch.as_tensor(top / precision.max_weight, dtype=values.dtype).clamp(min=floor) * stretch
    )
    return torch.where(kept, ((values / step).round() * step).nan_to_num(), values).to(weight.dtype)
