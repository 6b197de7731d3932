"""The module that `prepare_qat` gives, and how its program comes to compute what it does."""

import copy
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from lowering.frontend import attributes
from lowering.frontend.devices import CpuCopies, CpuOnly
from lowering.frontend.identity import align_names
from lowering.frontend.signature import Signature
from lowering.frontend.torch_private import pytree
from quantizer import Precision
from tosakit.compiling.claiming import chosen_precision
from tosakit.compiling.options import Options
from tosakit.compiling.quantizing import whole_recipe
from tosakit.compiling.stages import Finished, Source
from tosakit.data.kept_calls import kept_batches
from tosakit.runtime.borrowing import give_state
from tosakit.runtime.calls import arguments_of
from tosakit.training.checkpoint import plan_as_tensor, plan_from_tensor
from tosakit.training.copying import for_copy, overridden
from tosakit.training.plan import Plan, add_shape
from tosakit.training.rounding import Rounding
from tosakit.training.sites import Site, eagerly, sites_of
from tosakit.training.state import State
from tosakit.training.trained_graph import set_trained_weights
from tosakit.training.weights import WeightRounding


class Student(nn.Module):
    """A model that rounds its weights and activations where its integer program will."""

    def __init__(self, finished: Finished) -> None:
        """`finished` was made from a copy of the model, which the student has to itself."""
        super().__init__()
        source, shapes = finished.source, finished.shapes
        assert source.model is not None
        self.model = source.model
        """The model whose parameters are trained. Called by itself, it rounds nothing."""
        self.weight_rounding = nn.ModuleDict()
        self._target, self._options = source.target, source.options
        self._node_names = align_names([shape.captured.graph for shape in shapes])
        self._calls = kept_batches([shape.kept_calls for shape in shapes if shape.kept_calls])
        self._state = State(self.model, shapes[0].captured.signature.state)

        self._nodes: dict[Site, str] = {}
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        plan, layers = Plan(str(source.target), whole_recipe(finished), {}, {}, {}, set()), []
        for shape in shapes:
            sites = sites_of(self.model, shape.captured)
            self._nodes = {site: node.name for node, site in sites.items()} | self._nodes
            layers += add_shape(plan, shape, sites, parameters)
        # Training rounds these weights to nearest, so the compiler must not fit them to data.
        recipe = replace(plan.recipe, rounded_to_nearest=frozenset(plan.layers))
        self._follow(replace(plan, recipe=recipe))
        starts = [own.start_from(layer) for own, layer in zip(self._layers.values(), layers)]
        # Of the layers that share a weight, the first decides how it is rounded.
        for layer, start in reversed(list(zip(plan.layers.values(), starts))):
            if layer.parameter:
                parameters[layer.parameter].detach().copy_(start)

    @property
    def _layers(self) -> dict[str, WeightRounding]:
        return cast(dict[str, WeightRounding], dict(self.weight_rounding))

    def _follow(self, plan: Plan) -> None:
        """Round by this plan from now on. Its layers' scales are still to be filled in."""
        self._plan, layers = plan, self._layers
        tensors = dict(self.model.named_parameters(remove_duplicate=False))
        for name in plan.frozen & tensors.keys():
            tensors[name].requires_grad_(False)
        first = next(self.model.parameters(), torch.empty(0))
        self.weight_rounding.clear()
        for name, layer in plan.layers.items():
            if name not in layers or layers[name].layer != layer:
                device = tensors.get(layer.parameter or "", first).device
                layers[name] = WeightRounding(layer).to(device).train(self.training)
            self.weight_rounding[name] = layers[name]

    def train(self, mode: bool = True) -> Self:
        """Set the model's mode. Batch norm always uses its running statistics."""
        super().train(mode)
        for layer in self.model.modules():
            if getattr(layer, "track_running_stats", False):
                layer.training = False
        return self

    def reset(self) -> None:
        """Start a model with state again, as its program will start."""
        self._state.reset(self.model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        rounding = Rounding(self.model, self._plan, self._nodes, self._layers)
        with self._state.carrying(self.model), eagerly(), rounding:
            return self.model(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Unlike a plain module, a student also moves the tensors that are only attributes."""
        before = attributes.leaves(self.model)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        after = attributes.leaves(self.model)
        moved = {id(tensor): tensor for tensor in (*self.parameters(), *self.buffers())}
        # A cache may hold a buffer under another name, and must go on holding the same tensor.
        moved |= {
            id(before[p]): new for p, new in after.items() if p in before and id(new) in moved
        }
        for leaf in filter(torch.is_tensor, after.values()):
            if id(leaf) not in moved:
                moved[id(leaf)] = fn(leaf.detach())
        attributes.replace_leaves(self.model, lambda _, leaf: moved.get(id(leaf), leaf))
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A checkpoint of release 0.2.0 has no scales, so this student's own complete it."""
        graphs = [key for key in state if key.startswith(f"{prefix}graphs.")]
        if graphs and f"{prefix}_extra_state" not in state:
            for key in graphs:
                del state[key]
            own = self.weight_rounding.state_dict(prefix=f"{prefix}weight_rounding.")
            state |= own | {f"{prefix}_extra_state": self.get_extra_state()} | state
        super()._load_from_state_dict(state, prefix, *rest)

    def get_extra_state(self) -> Tensor:
        return plan_as_tensor(self._plan)

    def set_extra_state(self, state: Tensor) -> None:
        plan = plan_from_tensor(state)
        if plan.target != self._plan.target:
            raise ValueError(f"the checkpoint is for {plan.target}, not {self._plan.target}")
        if not plan.layers.keys() <= set(self._nodes.values()):
            raise ValueError("the checkpoint is of another model, with layers that this one lacks")
        if _differ_in_precision(plan, self._plan.recipe.widths):
            raise ValueError("the checkpoint is of a student with another precision=")
        self._follow(plan)

    def snapshot(self, options: Options, flags: Container[str]) -> tuple[Self, Options]:
        """A copy to compile: on the CPU, in evaluation mode, and in its first state.

        It comes with the options of `prepare_qat`, overridden by those that `compile` was given.
        """
        on_cpu = CpuCopies()
        held = [
            *attributes.leaves(self.model).items(),
            *attributes.leaves(self.weight_rounding).items(),
        ]
        copies: dict[int, Any] = {id(x): on_cpu(path, x) for path, x in held if torch.is_tensor(x)}
        shared = self._plan, self._calls, self._options, self._target
        copies |= {id(value): value for value in shared}
        twin = copy.deepcopy(self, copies).eval()
        twin.reset()
        return twin, for_copy(overridden(self._options, options, flags), copies)

    def trained_source(self, source: Source) -> Source:
        """The source of a snapshot's model, with its rounded weights and its recipe."""
        if source.target != self._target:
            raise ValueError(
                f"the student was prepared for {self._target}, not {source.target}. To compile its "
                "weights for another target, with new scales, pass student.model.eval() and "
                "calibration="
            )
        align_names([trace.captured.graph for trace in source.traces], self._node_names)
        for trace in source.traces:
            set_trained_weights(trace.captured, self._layers)
        chosen = (chosen_precision(source, trace).items() for trace in source.traces)
        widths = {node.name: choice for of_trace in chosen for node, choice in of_trace}
        if _differ_in_precision(self._plan, widths):
            raise ValueError(
                "the student was prepared with another precision: leave precision= out"
            )
        return replace(
            source,
            traces=tuple(
                replace(trace, reference=partial(self._run_flat, trace.captured.signature))
                for trace in source.traces
            ),
            calibration=self._calls if source.calibration is None else source.calibration,
            for_training=True,
            recipe=replace(self._plan.recipe, widths=widths),
        )

    @torch.no_grad()
    def _run_flat(self, signature: Signature, *tensors: Tensor) -> Sequence[Any]:
        """Take inputs and state, and give outputs, state and written inputs, as a trace does."""
        inputs = [tensor.clone() for tensor in tensors[: len(signature.tensors)]]
        if signature.state:
            give_state(self.model, dict(zip(signature.state, tensors[len(inputs) :])))
        args, kwargs = arguments_of(signature, inputs)
        with CpuOnly():
            outputs = pytree.tree_leaves(self(*args, **kwargs))
        state = self._state.values(self.model, signature.state)
        return [*outputs, *state, *(inputs[index] for index in signature.written_inputs)]


def _differ_in_precision(plan: Plan, widths: Mapping[str, Precision]) -> bool:
    return any(widths.get(name) != plan.recipe.widths.get(name) for name in plan.layers)
