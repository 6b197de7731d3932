"""Puts a plan's rounding into one call of the model's own `forward`."""

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lowering.frontend.torch_private import pytree
from tosakit.compiling.layer_weights import PRODUCTS, Product
from tosakit.training.activations import round_in_place, rounded
from tosakit.training.plan import Grids, Plan
from tosakit.training.recomputing import around_recomputation
from tosakit.training.sites import OperatorMode, Site, is_in_place, operator_of
from tosakit.training.weights import WeightRounding

_PRODUCTS = {operator_of(packet): product for packet, product in PRODUCTS.items()}
_WEIGHT_READERS = (*_PRODUCTS, "embedding")


class Rounding(OperatorMode):
    """While this mode is on, the model's operators take and give rounded tensors."""

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        nodes: Mapping[Site, str],
        layers: Mapping[str, WeightRounding],
    ) -> None:
        """`nodes` names the node of each site, and `layers` has the rounding of some of those."""
        super().__init__(model)
        self._plan, self._nodes, self._layers = plan, nodes, layers
        planned = {*plan.results, *plan.operands, *plan.layers}
        self._operators = {site.operator for site, node in nodes.items() if node in planned}
        self._history: dict[str, list[str]] = defaultdict(list)
        """The node of each call of an operator so far, or "" for a call that has none."""
        self._calls: Counter[str] = Counter()
        parameters = dict(model.named_parameters(remove_duplicate=False))
        self._by_parameter = {
            id(parameters[layer.parameter]): layers[name]
            for name, layer in reversed(plan.layers.items())
            if layer.parameter in parameters
        }
        self._rounded_weights: dict[tuple[int, bool], tuple[Tensor, Tensor]] = {}
        self._gains = WeakIdKeyDictionary()
        """How much dropout has scaled a tensor up, since the last layer with weights."""

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operator = operator_of(func)
        if operator == "batch_norm" and len(args) > 5 and args[3] is not None:
            args = (*args[:5], False, *args[6:])  # The program has only the running statistics.
        around_recomputation(self._from_here)
        node = self._next_node(operator) if operator in self._operators else ""
        gain = self._gain(operator, args, kwargs)
        if grids := self._plan.operands.get(node):
            written = args[:1] if is_in_place(func) else ()
            args, kwargs = self._rounded((args, kwargs), grids, written)
        if operator in _WEIGHT_READERS:
            args, kwargs = self._with_rounded_weights(node, operator, args, kwargs)
        result = func(*args, **kwargs)
        self._note_gain(result, gain)
        if grids := self._plan.results.get(node):
            result = self._rounded(result, grids, [*args[:1], kwargs.get("out")], only_floats=False)
            self._note_gain(result, gain)
        return result

    def _next_node(self, operator: str) -> str:
        history, index = self._history[operator], self._calls[operator]
        self._calls[operator] += 1
        if index == len(history):
            history.append(self._nodes.get(self.next_site(operator), ""))
        return history[index]

    def _from_here(self) -> Callable[[], "Rounding"]:
        """Makes modes that round the next calls again, as gradient checkpointing needs."""
        calls = self._calls.copy()

        def again() -> Rounding:
            twin = copy.copy(self)
            twin._calls = calls.copy()
            return twin

        return again

    def _gain(self, operator: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
        """Calibration saw no dropout, so what dropout scales up is given that much more range."""
        gain = 1.0
        if self._gains and operator not in _PRODUCTS:
            tensors = filter(torch.is_tensor, pytree.tree_leaves(args))
            gain = max((self._gains.get(x, 1.0) for x in tensors), default=1.0)
        if operator in ("dropout", "feature_dropout"):
            given = dict(zip(("input", "p", "train"), args)) | kwargs
            if given.get("train", given.get("training")) and given["p"] < 1:
                gain /= 1 - given["p"]
        return gain

    def _note_gain(self, result: Any, gain: float) -> None:
        if gain > 1 and isinstance(result, Tensor):
            self._gains[result] = gain

    def _rounded(
        self,
        values: Any,
        grids: Mapping[int, Grids],
        written: Iterable[Any],
        only_floats: bool = True,
    ) -> Any:
        """Round the tensors at some positions, which may be counted among the floats only."""
        positions = count()

        def visit(x: Tensor) -> Tensor:
            if only_floats and not x.is_floating_point():
                return x
            own = grids.get(next(positions), ())
            headroom = self._gains.get(x, 1.0) if self._gains else 1.0
            if any(x is tensor for tensor in written):
                round_in_place(x, own, headroom)
                return x
            return rounded(x, own, headroom)

        if isinstance(values, Tensor):
            return visit(values)
        return pytree.tree_map_only(Tensor, visit, values)

    def _with_rounded_weights(
        self, node: str, operator: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        # An embedding is rounded only if a layer shares its weights.
        product = _PRODUCTS.get(operator, Product(0, None, 0))
        given = dict(enumerate(args)) | kwargs
        at = _key(given, product.weight, ("weight", "other", "mat2"))
        weight, own = given.get(at), self._layers.get(node)
        # A parameter is rounded in any call, even one that only training makes.
        rounding = self._by_parameter.get(id(weight), own)
        if rounding is None or weight is None or weight.shape != rounding.layer.shape:
            return args, kwargs
        if (key := (id(weight), torch.is_grad_enabled())) not in self._rounded_weights:
            # The weight is kept alive, so that no other tensor takes its id.
            self._rounded_weights[key] = weight, rounding(weight)
        given[at] = self._rounded_weights[key][1]
        if product.bias is not None and own is not None:
            at = _key(given, product.bias, ("bias", "input"))
            given[at] = own.corrected(given.get(at), weight)
        args = tuple(given.pop(position) for position in range(len(args)))
        return args, given  # type: ignore[return-value]


def _key(given: Mapping[Any, Any], position: int, names: tuple[str, ...]) -> Any:
    """The position or the keyword by which an argument is passed. It is `names[0]` by default."""
    return next((key for key in (position, *names) if key in given), names[0])
