"""The module that `prepare_qat` gives, and how its program comes to compute what it does."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from lowering.frontend.identity import align_names
from lowering.frontend.signature import Signature, in_exported_order, matching
from lowering.frontend.torch_private import pytree
from quantizer.calibration.patches import window_key
from quantizer.kept_plan import KeptPlan
from tosakit import pipeline
from tosakit.compiling.compilation import Compilation
from tosakit.compiling.kept_calls import kept_batches
from tosakit.runtime.calls import arguments_of
from tosakit.training.batching import batch_sizes, in_batches
from tosakit.training.graphs import RoundingGraph, insert_weight_rounding
from tosakit.training.rounding import WeightRounding


class Student(nn.Module):
    """A model that rounds its weights and activations where its integer program will."""

    def __init__(self, job: Compilation) -> None:
        """The job has a copy of the model to itself, and has chosen every scale."""
        super().__init__()
        assert job.model is not None
        self.model = job.model
        """The model whose parameters are trained. Called by itself, it rounds nothing."""
        self.weight_rounding = nn.ModuleDict()
        builders = [RoundingGraph(m, self._tensors(), self.weight_rounding) for m in job.family]
        self.graphs = nn.ModuleList(builder.build() for builder in builders)
        self._tensor_names = [builder.tensor_names for builder in builders]
        self._signatures = [member.captured.signature for member in job.family]
        self._variant_names = list(job.variants)
        self._output_shapes: dict[Hashable, list[torch.Size | None]] = {}
        self.reset()

        self._target, self._options = job.target, job.options
        self._precision = job.precision_by_name
        self._node_names = align_names([member.captured.graph for member in job.family])
        self._calls = kept_batches([m.kept_calls for m in job.family if m.kept_calls])
        self._widening = job.wide_parts, job.widened
        self._plan = KeptPlan()
        for part in (part for member in job.family for part in member.parts):
            self._plan.add(part.quantized, part.statistics)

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

    def hand_over(self, job: Compilation) -> None:
        """Start a job for `self.model` on its way, so that it keeps to what was trained."""
        if job.target != self._target:
            raise ValueError(
                f"the student was prepared for {self._target}, not {job.target}. To compile its "
                "weights for another target, with new scales, pass student.model and calibration="
            )
        # A choice that `compile` was not given is the one that `prepare_qat` was.
        given = {name: value for name, value in vars(job.options).items() if value}
        options = replace(replace(self._options, **given), min_sqnr=None)
        for member in job.family:
            member.options, member.for_training = options, True
            member.calibration = self._calls if job.calibration is None else job.calibration
        job.wide_parts, job.widened = self._widening
        pipeline.run(job, through="capture")
        align_names([member.captured.graph for member in job.family], self._node_names)
        for member in job.family:
            self._round_weights(member)
            member.widened = job.widened
            member.reference = self._reference(member.captured.signature)
        pipeline.run(job, through="claim")
        if any(
            job.precision_by_name.get(n) != self._precision.get(n) for n in self.weight_rounding
        ):
            raise ValueError(
                "the student was prepared with another precision: leave precision= out"
            )
        job.after_calibration = self._keep_plan

    @torch.no_grad()
    def _round_weights(self, job: Compilation) -> None:
        graph, attributes = job.captured.graph, job.captured.attributes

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

    def _keep_plan(self, job: Compilation) -> None:
        for part in (part for member in job.family for part in member.parts):
            self._plan.restore_ranges(part.graph, part.statistics)
            part.quantizer.shared.layer_inputs = self._plan.layer_inputs(part.graph)
            for node in part.graph.nodes:
                if any(origin.node in self.weight_rounding for origin in node.origins):
                    # Weights that are not fitted to data round to nearest, as they did in training.
                    part.statistics.patches.pop(window_key(node, part.graph), None)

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
