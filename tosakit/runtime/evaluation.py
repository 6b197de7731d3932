"""Runs a program beside its float model, and compares what they give."""

import heapq
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch import fx, nn
from torch.export import ExportedProgram

from lowering.frontend.signature import Signature, TensorSpec
from lowering.frontend.torch_private import is_random, pytree
from tosakit.backends.training_mode import DROPOUT_LAYERS
from tosakit.runtime.accuracy import Accuracy, AccuracyWarning, Measurable
from tosakit.runtime.borrowing import borrowed, devices_of, give_state
from tosakit.runtime.calls import RESET, arguments_of, dispatched_calls, with_progress
from tosakit.runtime.comparison import Comparison
from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import delegate_calls
from tosakit.runtime.ports import Port

Runner: TypeAlias = Callable[[list[torch.Tensor]], Sequence[Any]]
"""Takes the tensors of a call. Gives the outputs, and then the inputs that the call wrote."""
# Saturation is looked for in this many calls. Less than this share of a layer is by design.
_WORST_CALLS, _LEAST_SATURATION = 2, 0.01


def evaluate(
    program: Contents,
    model: nn.Module | ExportedProgram,
    batches: Iterable[Any],
    measurables: Sequence[Measurable | None],
) -> Accuracy:
    """The program's accuracy on the user's data. Both start from the program's first state.

    `measurables` has what the compiler left with each shape, to tell which layers saturate.
    """
    module = model.module() if isinstance(model, ExportedProgram) else model
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected an nn.Module or an ExportedProgram, got {type(model).__name__}")
    shapes = [program, *program.variants.values()]
    signatures = [_model_signature(shape, module) for shape in shapes]
    frame_signatures = [_model_signature(shape, module, frames=True) for shape in shapes]
    state = list(program.signature.state.values())
    judges, devices = [Judge(shape, state) for shape in shapes], devices_of(module)
    worst: list[tuple[float, int, list[torch.Tensor]]] = []
    with borrowed(module), torch.no_grad():
        give_state(module, program.signature.state)
        if _was_compiled_in_another_mode(program, module):
            for layer in module.modules():
                layer.training = False
        for number, batch in enumerate(with_progress(batches, "Evaluating")):
            if batch is RESET:
                give_state(module, program.signature.state)
                state[:] = program.signature.state.values()
                continue
            try:
                calls = _calls(signatures, frame_signatures, batch)
            except ValueError as error:
                raise ValueError(f"batch {number} {error}") from None
            for index, tensors in calls:
                inputs = [tensor.to("cpu", copy=True) for tensor in tensors]
                # Random operators on the host draw the same numbers in both.
                with torch.random.fork_rng(devices=[]):
                    own = [tensor.clone() for tensor in inputs]
                    expected = _run_module(module, devices, signatures[index], own)
                call = [*inputs, *state]
                judges[index].add(call, expected)
                worst.append((judges[index].comparison.latest_error, index, call))
                worst = heapq.nlargest(_WORST_CALLS, worst, key=operator.itemgetter(0))
        saturating: dict[str, float] = {}
        for _, index, call in worst:
            saturating = _saturating(judges[index], measurables[index], call) | saturating
    accuracies = [judge.comparison.accuracy() for judge in judges]
    if not (count := sum(accuracy.calls for accuracy in accuracies)):
        raise ValueError("the data to evaluate on is empty, or was already read")
    suffixes = ["", *(f" of variant {name!r}" for name in program.variants)]
    outputs = (
        replace(output, name=output.name + suffix)
        for accuracy, suffix in zip(accuracies, suffixes)
        for output in accuracy.outputs
    )
    most_first = sorted(saturating.items(), key=lambda item: -item[1])
    return Accuracy(tuple(outputs), count, saturating=dict(most_first))


def _saturating(
    judge: "Judge", measurable: Measurable | None, call: list[torch.Tensor]
) -> dict[str, float]:
    if measurable is None:
        return {}
    with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
        by_delegate = [measurable.saturation(*each) for each in enumerate(judge.operands(call))]
    shares = (item for own in by_delegate for item in own.items())
    return {name: share for name, share in shares if share >= _LEAST_SATURATION}


def _calls(
    signatures: list[Signature], frame_signatures: list[Signature], batch: Any
) -> list[tuple[int, list[torch.Tensor]]]:
    with suppress(ValueError):
        return dispatched_calls(signatures, batch)
    return dispatched_calls(frame_signatures, batch)


def _run_module(
    module: nn.Module,
    devices: set[torch.device],
    signature: Signature,
    tensors: list[torch.Tensor],
) -> list[Any]:
    """Runs the model where it is. One that is spread over devices has to move its own inputs."""
    if len(devices) == 1:
        (device,) = devices
        tensors = [tensor.to(device) for tensor in tensors]
    args, kwargs = arguments_of(signature, tensors)
    outputs = pytree.tree_leaves(module(*args, **kwargs))
    results = [*outputs, *(tensors[index] for index in signature.written_inputs)]
    return [result.cpu() if torch.is_tensor(result) else result for result in results]


class Judge:
    """Compares the calls of one shape. `state` is the program's, and is updated in place."""

    def __init__(self, program: Contents, state: list[torch.Tensor]) -> None:
        self._program = program
        self._run_program = flat_runner(program.module.forward, program.signature, state)
        self._input_ports, self._output_ports = _integer_inputs(program), _output_ports(program)
        self.comparison = Comparison(_output_names(program.signature))

    def _for_program(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        inputs = list(tensors)
        for index, spec in enumerate(self._program.signature.tensors):
            if spec.name in self._input_ports and inputs[index].is_floating_point():
                inputs[index] = _quantized(self._input_ports[spec.name], inputs[index])
        return inputs

    @torch.no_grad()
    def operands(self, tensors: Sequence[torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        """What each delegate is given in a call, by port name and in the model's own types."""
        module = self._program.module
        interpreter = fx.Interpreter(module, garbage_collect_values=False)
        interpreter.run(*self._for_program(tensors))
        values = interpreter.env | dict(zip(module.graph.find_nodes(op="placeholder"), tensors))
        return [
            {port.name: values[x] for port, x in zip((*own.inputs, *own.variables), call.args[2])}
            for own, call in zip(self._program.delegates, delegate_calls(module.graph))
        ]

    @torch.no_grad()
    def add(self, tensors: Sequence[torch.Tensor], expected: Sequence[Any] | None) -> None:
        """Make a call. Without results to expect, it only moves the state on."""
        actual = list(self._run_program(self._for_program(tensors)))
        if expected is None:
            return
        for index, port in self._output_ports.items():
            if port.scale is not None and not port.host_dtype.to_real().is_floating_point:
                actual[index] = (actual[index].float() - (port.zero_point or 0)) * port.scale
        self.comparison.add(expected, actual)


def flat_runner(
    flat_model: Callable[..., Sequence[Any]],
    signature: Signature,
    state: list[torch.Tensor] | None = None,
) -> Runner:
    """Calls a flat model, handing its state on, unless a call brings a state after its inputs."""
    state = list(signature.state.values()) if state is None else state
    inputs = len(signature.tensors)

    def run(tensors: list[torch.Tensor]) -> list[Any]:
        results = flat_model(*tensors[:inputs], *(tensors[inputs:] or state))
        state[:] = signature.state_among(results)
        return signature.without_state(results)

    return run


def _output_names(signature: Signature) -> list[str]:
    """As the user would write them, such as "output[0]" or "output['logits']"."""
    structure = signature.out_spec
    try:
        leaves, _ = pytree.tree_flatten_with_path(structure.unflatten(range(structure.num_leaves)))
        names = [f"output{pytree.keystr(path)}" for path, _ in leaves]
    except (ValueError, TypeError):  # A class may be registered without names for its fields.
        names = [f"output[{index}]" for index in range(structure.num_leaves)]
    return [*names, *(signature.tensors[index].name for index in signature.written_inputs)]


def _integer_inputs(program: Contents) -> dict[str, Port]:
    """The ports whose integers the caller gives: those of `integer_io`, and int8 frames."""
    ports = (port for delegate in program.delegates for port in delegate.inputs)
    return {port.name: port for port in ports if port.scale is not None and not port.is_quantized}


def _output_ports(program: Contents) -> dict[int, Port]:
    """The port of each of the model's outputs, if one delegate is the whole program."""
    if len(program.delegates) != 1 or program.fallbacks:
        return {}
    results: Any = program.module.graph.output_node().args[0]
    ports = (*program.delegates[0].outputs, *program.delegates[0].variables)
    return {
        index: ports[node.args[1]]
        for index, node in enumerate(results[: program.signature.out_spec.num_leaves])
        if getattr(node, "target", None) is operator.getitem
    }


def _quantized(port: Port, tensor: torch.Tensor) -> torch.Tensor:
    return port.to_tensor(replace(port, host_dtype=tensor.dtype).to_array(tensor))


def _model_signature(program: Contents, model: nn.Module, frames: bool = False) -> Signature:
    """The model's own signature, which has floats where `integer_io` gave the program integers.

    An int8 port with a scale of 1 and no zero point may instead be the model's own int8 input.
    Only the data can tell, and `frames` says so.
    """
    names = {
        name
        for name, port in _integer_inputs(program).items()
        if not frames or (port.dtype.name, port.scale, port.zero_point) != ("int8", 1, 0)
    }
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    inputs = tuple(
        replace(spec, dtype=dtype) if isinstance(spec, TensorSpec) and spec.name in names else spec
        for spec in program.signature.inputs
    )
    return replace(program.signature, inputs=inputs)


def _was_compiled_in_another_mode(program: Contents, model: nn.Module) -> bool:
    """Whether the model is training, with statistics or dropout of which the program has none."""
    training = [layer for layer in model.modules() if layer.training]
    if any(getattr(layer, "track_running_stats", False) for layer in training):
        return not any(name.endswith("running_mean") for name in program.signature.state)
    drops = any(isinstance(layer, DROPOUT_LAYERS) and layer.p for layer in training)
    return drops and not any(is_random(node.target) for node in program.module.graph.nodes)
