"""`tosakit run`."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np

import tosa_ref
from tosa_ref import Array, Node, Shape
from tosa_ref.ir.text import describe
from tosakit.cli import options
from tosakit.cli.arrays import (
    first_that_fits,
    read_inputs,
    samples,
    to_port,
    to_tensor,
    write_outputs,
)
from tosakit.cli.options import PATH
from tosakit.cli.terminal import say, table, working
from tosakit.inspection.summary import type_text

_SLOWEST_SHOWN = 15
_VALUES_SHOWN = 6


class _Call(NamedTuple):
    arrays: dict[str, Array]
    """The inputs or the outputs, by name."""
    rows: int | None
    """The batch size, if the inputs were cut from a longer batch."""
    is_stacked: bool


Results = tuple[list[_Call], dict[Node, float]]
"""Each call's outputs, and the seconds that each operator of the first took, if it was timed."""


@click.command()
@click.argument("path", type=PATH)
@click.argument("inputs", nargs=-1)
@click.option("-o", "--output", type=PATH, help="Write the results, as .npz or .npy.")
@click.option("--timings", is_flag=True, help="Time each TOSA operator.")
@options.imports
def run(path: Path, inputs: tuple[str, ...], output: Path | None, timings: bool) -> None:
    """Run a saved program or a TOSA file on NumPy arrays.

    INPUTS are x.npy by position, name=x.npy, an .npz file, or a folder of such files. A program
    takes and gives what the model did. A bare file takes and gives its own ports' types. Many
    samples run in order, and their results are joined along the first axis.

    \b
    Examples:
      tosakit run out x.npy -o y.npz
      tosakit run out ids=tokens.npy mask=mask.npy -o y.npz
      tosakit run out samples/ -o scores.npy
      tosakit run model.tosa inputs.npz --timings
    """
    runner = _run_program if path.is_dir() else _run_file
    with working(f"Running {path}"):
        results, seconds = runner(path, list(inputs), timings)
    outputs = _joined(results)
    if output:
        write_outputs(output, outputs)
    table((name, f"{a.dtype}{list(a.shape)}", _preview(a)) for name, a in outputs.items())
    if seconds:
        _show_timings(seconds)
    if output:
        say(f"wrote {output}", stderr=True)


def _calls(arrays: dict[str, Array], shapes: Sequence[Shape]) -> list[_Call]:
    """The calls that one array for each input stands for."""
    if [array.shape for array in arrays.values()] == list(shapes):
        return [_Call(arrays, None, False)]
    split, rows = samples(arrays, shapes), None
    for (name, array), shape in zip(arrays.items(), shapes):
        if array.size != len(split) * math.prod(shape):
            raise ValueError(
                f"input {name!r} is {array.dtype}{list(array.shape)}, which is no whole number of "
                f"the batches that the model takes, of shape {list(shape)}"
            )
        if shape and array.ndim == len(shape):
            rows = shape[0]
    return [_Call(dict(zip(arrays, sample)), rows, True) for sample in split]


def _joined(calls: list[_Call]) -> dict[str, Array]:
    """Each output over all calls: as one long batch if the inputs were, and else stacked."""
    if len(calls) == 1 and not calls[0].is_stacked:
        return calls[0].arrays
    if len({tuple((k, a.shape) for k, a in call.arrays.items()) for call in calls}) > 1:
        return {f"{k}.{i}": a for i, call in enumerate(calls) for k, a in call.arrays.items()}
    joined = {}
    for name, first in calls[0].arrays.items():
        is_batch = all(first.shape[:1] == (call.rows,) for call in calls)
        joined[name] = (np.concatenate if is_batch else np.stack)([c.arrays[name] for c in calls])
    return joined


def _run_file(path: Path, arguments: list[str], timed: bool) -> Results:
    model = tosa_ref.load(path)
    ports = model.graph.inputs

    def inputs(call: _Call) -> dict[str, Array]:
        return {port.name: to_port(call.arrays[port.name], port, model.graph) for port in ports}

    sets = read_inputs(arguments, [port.name for port in ports])
    calls = [call for arrays in sets for call in _calls(arrays, [port.shape for port in ports])]
    results = [call._replace(arrays=model.run(inputs(call))) for call in calls]
    return results, model.trace(inputs(calls[0]), keep=()).seconds if timed else {}


def _run_program(path: Path, arguments: list[str], timed: bool) -> Results:
    from lowering.frontend.signature import Signature
    from tosakit.program import load
    from tosakit.runtime.calls import arguments_of

    program = load(path)
    signatures = [member.signature for member in (program, *program.variants.values())]

    def names(signature: Signature) -> list[str]:
        return [spec.name for spec in signature.tensors]

    def prepared(arrays: dict[str, Array], signature: Signature) -> list[tuple[_Call, Any]]:
        def tensors(call: _Call) -> list[Any]:
            return [to_tensor(s.name, call.arrays[s.name], s.dtype) for s in signature.tensors]

        shapes = [spec.shape for spec in signature.tensors]
        return [(call, arguments_of(signature, tensors(call))) for call in _calls(arrays, shapes)]

    def all_calls(like: Signature) -> list[tuple[_Call, Any]]:
        calls = []
        for arrays in read_inputs(arguments, names(like)):
            given = [array.shape for array in arrays.values()]
            # A variant that takes the arrays as they are comes before one that would split them.
            choices = [signature for signature in signatures if names(signature) == names(like)]
            choices.sort(key=lambda signature: [s.shape for s in signature.tensors] != given)
            calls += first_that_fits(partial(prepared, arrays), choices)
        return calls

    # Variants may take other inputs than the example does.
    calls = first_that_fits(all_calls, signatures)
    seconds: dict[Node, float] = {}
    if timed:
        args, kwargs = calls[0][1]
        first = program.variant_for(*args, **kwargs)
        for delegate, inputs in zip(first.delegates, first.delegate_inputs(*args, **kwargs)):
            model = delegate.load()
            model.run(inputs)  # The first run also prepares the weights.
            seconds |= model.trace(inputs, keep=()).seconds
    return [
        call._replace(arrays=_named_arrays(program(*args, **kwargs)))
        for call, (args, kwargs) in calls
    ], seconds


def _named_arrays(results: Any) -> dict[str, Array]:
    import torch

    from lowering.frontend.torch_private import pytree

    def to_array(value: object) -> Array:
        if not isinstance(value, torch.Tensor):
            return np.asarray(value)
        # NumPy has no bfloat16 or float8, so those are given as float32.
        in_numpy = not value.is_floating_point() or value.dtype in (torch.half, torch.double)
        return (value if in_numpy else value.float()).numpy(force=True)

    leaves = pytree.tree_leaves(results)
    is_flat_dict = isinstance(results, dict) and all(map(pytree.tree_is_leaf, results.values()))
    names = list(map(str, results)) if is_flat_dict else [f"output_{i}" for i in range(len(leaves))]
    return {name: to_array(v) for name, v in zip(names, leaves) if v is not None}


def _preview(array: Array) -> str:
    values = [f"{v:.5g}" if array.dtype.kind == "f" else str(v) for v in array.flat[:_VALUES_SHOWN]]
    return " ".join(values + ["..."] * (array.size > len(values)))


def _show_timings(seconds: dict[Node, float]) -> None:
    total = sum(seconds.values())

    def time_and_share(time: float) -> tuple[str, str]:
        return f"{time * 1000:.3f}", f"{time / total:.1%}"

    counts = Counter(node.op for node in seconds)
    by_kind = {op: sum(time for node, time in seconds.items() if node.op == op) for op in counts}
    kinds = sorted(by_kind, key=by_kind.__getitem__, reverse=True)
    rows = [(*time_and_share(by_kind[op]), counts[op], op) for op in kinds]
    say()
    rows.append((*time_and_share(total), len(seconds), "all"))
    table(rows, ("ms", "share", "count", "kind"), right=(0, 1, 2))
    slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_SLOWEST_SHOWN]
    say()
    table(
        [(*time_and_share(seconds[node]), type_text(node), describe(node)) for node in slowest],
        ("ms", "share", "result", "slowest operators"),
        right=(0, 1),
    )
