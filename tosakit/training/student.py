"""The module that `prepare_qat` gives, and how its program comes to compute what it does."""

import copy
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from lowering.frontend.capture import Captured
from lowering.frontend.devices import on_cpu
from lowering.frontend.identity import align_names
from lowering.frontend.signature import Signature, in_exported_order, matching
from lowering.frontend.torch_private import pytree
from tosakit.compiling.claiming import chosen_precision
from tosakit.compiling.options import Options
from tosakit.compiling.quantizing import whole_recipe
from tosakit.compiling.stages import Finished, Source
from tosakit.data.kept_calls import kept_batches
from tosakit.runtime.calls import arguments_of
from tosakit.training.batching import batch_sizes, in_batches
from tosakit.training.copying import for_copy, overridden
from tosakit.training.graphs import RoundingGraph, insert_weight_rounding
from tosakit.training.rounding import WeightRounding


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
        builders = [RoundingGraph(shape, self._tensors(), self.weight_rounding) for shape in shapes]
        self.graphs = nn.ModuleList(builder.build() for builder in builders)
        self._tensor_names = [builder.tensor_names for builder in builders]
        self._signatures = [shape.captured.signature for shape in shapes]
        self._variant_names = [str(shape.variant) for shape in shapes[1:]]
        self._output_shapes: dict[Hashable, list[torch.Size | None]] = {}
        self.reset()

        self._target, self._options = source.target, source.options
        self._node_names = align_names([shape.captured.graph for shape in shapes])
        self._calls = kept_batches([shape.kept_calls for shape in shapes if shape.kept_calls])
        # Training rounds these weights to nearest, so the compiler must not fit them to data.
        trained = frozenset(self.weight_rounding)
        self._recipe = replace(whole_recipe(finished), rounded_to_nearest=trained)

    def train(self, mode: bool = True) -> Self:
        """Switch dropout on or off. Batch norm always uses its running statistics."""
        super().train(mode)
        self.model.eval()
        return self

    def reset(self) -> None:
        """Start a model with state again, as its program will start."""
        self._state = list(self._signatures[0].state.values())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        index, tensors = self._dispatch(args, kwargs)
        signature = self._signatures[index]
        results = self._run(index, *tensors, *self._state)
        outputs, states = signature.out_spec.num_leaves, len(self._state)
        self._state = [value.detach() for value in results[outputs : outputs + states]]
        for position, value in zip(signature.written_inputs, results[outputs + states :]):
            tensors[position].copy_(value)
        return signature.out_spec.unflatten(results[:outputs])

    def _tensors(self) -> dict[str, Tensor]:
        every = {"remove_duplicate": False}
        return dict([*self.model.named_parameters(**every), *self.model.named_buffers(**every)])  # type: ignore[arg-type]

    def _dispatch(self, args: Any, kwargs: Any) -> tuple[int, list[Tensor]]:
        """The graph that takes a call, and the call's tensors."""
        example, *others = self._signatures
        try:
            name, tensors = matching(example, dict(zip(self._variant_names, others)), args, kwargs)
            return [None, *self._variant_names].index(name), tensors
        except ValueError:
            for index, signature in enumerate(self._signatures):
                if batch := _at_any_batch_size(signature, args, kwargs):
                    return index, batch
            raise

    def _run(self, index: int, *tensors: Tensor) -> Sequence[Any]:
        """Run a graph on flat inputs and state, whose batch may have any size."""
        signature, held = self._signatures[index], self._tensors()
        weights = [held[name] for name in self._tensor_names[index]]

        def run(*operands: Tensor) -> Any:
            return self.graphs[index](*operands, *weights)

        if (sizes := batch_sizes(signature, tensors)) is None:
            return run(*tensors)  # type: ignore[no-any-return]
        if (index, sizes) not in self._output_shapes:
            # Only the model itself knows which axis of each output grows with the batch.
            args, kwargs = arguments_of(signature, tensors)
            with torch.no_grad():
                outputs = pytree.tree_leaves(self.model(*args, **kwargs))
            self._output_shapes[index, sizes] = [getattr(v, "shape", None) for v in outputs]
        return in_batches(run, signature, tensors, self._output_shapes[index, sizes])

    def snapshot(self, options: Options, flags: Container[str]) -> tuple[Self, Options]:
        """A copy to compile, on the CPU, with its options overridden by those of `compile`."""
        copies: dict[int, Any] = {}
        with on_cpu(self):
            twin = copy.deepcopy(self, copies)
        twin._options = for_copy(overridden(self._options, options, flags), copies)
        return twin, twin._options

    def trained_source(self, source: Source) -> Source:
        """The source of `self.model`, with the rounded weights and the recipe of the training."""
        if source.target != self._target:
            raise ValueError(
                f"the student was prepared for {self._target}, not {source.target}. To compile its "
                "weights for another target, with new scales, pass student.model and calibration="
            )
        # A choice that `compile` was not given is the one that `prepare_qat` was.
        given = {name: value for name, value in vars(source.options).items() if value}
        options = replace(replace(self._options, **given), min_sqnr=source.options.min_sqnr)
        align_names([trace.captured.graph for trace in source.traces], self._node_names)
        for trace in source.traces:
            self._round_weights(trace.captured)
        source = replace(
            source,
            traces=tuple(
                replace(trace, reference=self._reference(trace.captured.signature))
                for trace in source.traces
            ),
            options=options,
            calibration=self._calls if source.calibration is None else source.calibration,
            for_training=True,
        )
        chosen = (chosen_precision(source, trace).items() for trace in source.traces)
        widths = {node.name: choice for of_trace in chosen for node, choice in of_trace}
        if any(widths.get(name) != self._recipe.widths.get(name) for name in self.weight_rounding):
            raise ValueError(
                "the student was prepared with another precision: leave precision= out"
            )
        return replace(source, recipe=replace(self._recipe, widths=widths))

    @torch.no_grad()
    def _round_weights(self, captured: Captured) -> None:
        graph, attributes = captured.graph, captured.attributes

        def value(node: Any) -> Any:
            if node.op == "get_attr":
                return attributes[node.target]
            args, kwargs = fx.map_arg((node.args, node.kwargs), value)
            return node.target(*args, **kwargs)

        def constant(tensor: Tensor, before: fx.Node) -> fx.Node:
            attributes[name := f"trained_{len(attributes)}"] = tensor
            with graph.inserting_before(before):
                node = graph.create_node("get_attr", name)
            node.meta["val"] = tensor
            return node

        def corrected(rounding: WeightRounding, bias: Any, layer: fx.Node) -> fx.Node:
            return constant(rounding.corrected(bias and value(bias)), layer)

        insert_weight_rounding(
            {node.name: node for node in graph.nodes},
            self.weight_rounding,
            lambda rounding, weight: constant(rounding(value(weight)), weight.next),
            corrected,
        )

    def _reference(self, signature: Signature) -> Callable[..., Sequence[Any]] | None:
        """The student as a flat model in evaluation mode, if it takes calls of this shape."""
        tensors = [torch.empty(spec.shape, dtype=spec.dtype) for spec in signature.tensors]
        try:
            index, _ = self._dispatch(*arguments_of(signature, tensors))
        except (TypeError, ValueError):
            return None

        def run(*tensors: Tensor) -> Sequence[Any]:
            was_training = self.training
            try:
                return self.eval()._run(index, *tensors)
            finally:
                self.train(was_training)

        return run


def _at_any_batch_size(signature: Signature, args: Any, kwargs: Any) -> list[Tensor] | None:
    """A call's tensors, if it differs from a signature only in its batch size."""
    if signature.state or signature.written_inputs:
        return None
    kwargs = in_exported_order(signature.in_spec, kwargs)
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if len(tensors) != len(signature.tensors) or batch_sizes(signature, tensors) is None:
        return None
    shapes = (spec.shape for spec in signature.tensors)
    signature.flatten(
        *pytree.tree_map_only(Tensor, lambda t: t.new_empty(next(shapes)), (args, kwargs))
    )
    return tensors
