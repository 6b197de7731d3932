"""`torch.export`, on the CPU, one call at a time, and without changing the model."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch.export import ExportedProgram

from lowering.frontend.attribute_state import (
    assignments_as_writes,
    noting_assignments,
    state_among,
    written_constants,
)
from lowering.frontend.attributes import Path, restoring
from lowering.frontend.devices import CpuOnly, example_on_cpu, on_cpu
from lowering.frontend.held_tensors import held_tensors_as_buffers
from lowering.frontend.locks import one_trace
from lowering.frontend.observers import frozen_fake_quantizers
from lowering.frontend.replay import Call

_GROWING_CACHE_ADVICE = (
    "the model returns a cache that grows with each call, and TOSA shapes are fixed. To compile it "
    "without a cache, pass example_kwargs={'use_cache': False}. To generate text, wrap it in "
    "transformers.integrations.executorch.TorchExportableModuleWithStaticCache"
)


def export(
    model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
) -> ExportedProgram:
    return export_each(model, [(args, kwargs or {})])[0]


def export_each(
    model: torch.nn.Module,
    calls: Sequence[Call],
    naming: Callable[[int], AbstractContextManager[None]] = lambda _: nullcontext(),
) -> list[ExportedProgram]:
    """A program for each call, all with the same state. `naming` surrounds each one's export."""
    assigned: dict[Path, Any] = {}

    def programs(state: Sequence[Path]) -> list[ExportedProgram]:
        exported = []
        for index, call in enumerate(calls):
            with naming(index):
                exported.append(_export(model, call, state, assigned))
            assigned.update(dict.fromkeys(written_constants(model, exported[-1])))
        return exported

    with one_trace(), on_cpu(model), frozen_fake_quantizers(model):
        exported = programs(())
        if not assigned:
            return exported
        with CpuOnly():
            state = state_among(model, calls, assigned)
        return programs(state) if state else exported


def _export(
    model: torch.nn.Module, call: Call, state: Sequence[Path], assigned: dict[Path, Any]
) -> ExportedProgram:
    # Export takes a tensor that is passed twice for one input, so each gets a copy.
    args, kwargs = example_on_cpu((tuple(call[0]), dict(call[1])))
    with ExitStack() as stack:
        stack.enter_context(restoring(model))
        stack.enter_context(assignments_as_writes(model, state))
        if not isinstance(model, torch.jit.ScriptModule):  # It takes no hooks, and export says so.
            stack.enter_context(noting_assignments(model, assigned))
        stack.enter_context(held_tensors_as_buffers(model))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "The tensor attributes? .* assigned during export")
        try:
            with CpuOnly():
                return torch.export.export(model, args, kwargs)
        except RuntimeError as error:
            if "transformers.cache_utils" in str(error) and "in output" in str(error):
                raise ValueError(_GROWING_CACHE_ADVICE) from error
            raise
