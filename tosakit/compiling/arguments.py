"""Checks the arguments of `compile`, and makes a `Source` of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

import tosa_ref
from lowering.frontend.dynamic import is_dynamic
from lowering.frontend.exporting import export_each
from lowering.frontend.torch_private import OpOverload
from partitioner.selection import Selector
from quantizer import Precision
from tosakit.backends import Backend, Target
from tosakit.compiling.claiming import capture
from tosakit.compiling.debugging import naming_variant
from tosakit.compiling.judging import MinSqnr, check_min_sqnr
from tosakit.compiling.options import Options, PortScales
from tosakit.compiling.stages import Export, Source
from tosakit.compiling.variants import variant_calls


def checked_target(target: str | Target | Backend) -> Target:
    if not isinstance(target, str | tosa_ref.Target | Backend):
        raise TypeError(f"target takes a name such as 'TOSA-1.0+INT', not {type(target).__name__}")
    return Target.parse(target)


def checked_options(
    keep_on_host: Sequence[Selector] = (),
    whole: bool = False,
    precision: Mapping[Selector, Precision | int | str] | None = None,
    integer_io: bool = False,
    nhwc_io: bool = False,
    min_sqnr: MinSqnr = "auto",
    port_scales: PortScales | None = None,
) -> Options:
    check_min_sqnr(min_sqnr)
    for name, flag in {"whole": whole, "integer_io": integer_io, "nhwc_io": nhwc_io}.items():
        _require(name, flag, int | np.bool_, "True or False")
    _require("precision", precision, Mapping, "a dict such as {'head': 16}, or {'': 16} for all")
    _require("port_scales", port_scales, Mapping, "a dict such as {'x': (scale, zero_point)}")
    keep_on_host = () if keep_on_host is None else keep_on_host
    kept = keep_on_host if isinstance(keep_on_host, list | tuple | set) else [keep_on_host]
    return Options(
        list(kept), whole, precision or {}, integer_io, nhwc_io, min_sqnr, port_scales or {}
    )


def source_of(
    model: torch.nn.Module | ExportedProgram,
    example_inputs: Sequence[Any] | torch.Tensor | None,
    target: str | Target | Backend,
    example_kwargs: Mapping[str, Any] | None,
    variants: Mapping[str, Any] | None,
    calibration: Iterable[Any] | None,
    options: Options,
) -> Source:
    """Check the arguments, and export the model at each of its shapes."""
    target = checked_target(target)
    for own in target.region_targets:
        own.backend.require_tools()
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else example_inputs
    if args is None and example_kwargs is not None:
        args = ()
    if isinstance(args, Mapping):
        raise TypeError("example_inputs is a tuple of arguments; give keywords as example_kwargs")
    _require("example_inputs", args, tuple | list, "a tensor or a tuple of arguments")
    _require("example_kwargs", example_kwargs, Mapping, "a dict of keyword arguments")
    # A Dataset is iterable through `__getitem__` alone.
    is_iterable = isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    if calibration is not None and (isinstance(calibration, str) or not is_iterable):
        kind = type(calibration).__name__
        raise TypeError(f"calibration takes an iterable of input tuples, not {kind}")
    if not isinstance(model, torch.nn.Module | ExportedProgram):
        raise TypeError(f"expected an nn.Module or an ExportedProgram, got {type(model).__name__}")
    module = model if isinstance(model, torch.nn.Module) else None
    if module is not None and args is None:
        raise TypeError("example_inputs are needed to compile a module")
    if module is not None and not _is_exported_graph(module):
        target.review(module)

    calls = variant_calls({} if variants is None else variants, args, example_kwargs)
    if calls and isinstance(model, ExportedProgram) and not is_dynamic(model):
        raise ValueError(
            "the program was exported with static shapes, so it can have no variants: "
            "export it with dynamic_shapes, or compile the module itself"
        )
    names, every_call = [None, *calls], [(args, example_kwargs), *calls.values()]
    if isinstance(model, ExportedProgram):
        programs = [model] * len(every_call)
    else:
        module_calls = [(args or (), example_kwargs or {}), *calls.values()]
        programs = export_each(model, module_calls, lambda index: naming_variant(names[index]))
    exports = [Export(p, *call, name) for p, call, name in zip(programs, every_call, names)]
    return Source(capture(exports), target, options, calibration, module)


def _is_exported_graph(module: torch.nn.Module) -> bool:
    """Such a module's mode is fixed in its operators, whatever its `training` says."""
    nodes = module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()
    return any(isinstance(node.target, OpOverload) for node in nodes)


def _require(name: str, value: object, kind: Any, wanted: str) -> None:
    """None stands for an option's default."""
    if value is not None and not isinstance(value, kind):
        shown = repr(value) if isinstance(value, str | int | float) else type(value).__name__
        raise TypeError(f"{name} takes {wanted}, not {shown}")
