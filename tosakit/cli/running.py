"""`tosakit run`."""

from collections import Counter
from pathlib import Path

import click
import numpy as np

import tosa_ref
from tosa_ref import Array, Node
from tosa_ref.ir.text import describe
from tosakit.cli import options
from tosakit.cli.arrays import read_inputs, to_port, to_tensor, write_outputs
from tosakit.cli.options import PATH
from tosakit.cli.terminal import say, table, working
from tosakit.inspection.summary import type_text

_SLOWEST_SHOWN = 15
_VALUES_SHOWN = 6
Results = tuple[dict[str, Array], dict[Node, float]]
"""The outputs by name, and the seconds that each operator took, if the run was timed."""


@click.command()
@click.argument("path", type=PATH)
@click.argument("inputs", nargs=-1)
@click.option("-o", "--output", type=PATH, help="Write the results, as .npz or .npy.")
@click.option("--timings", is_flag=True, help="Time each TOSA operator.")
@options.imports
def run(path: Path, inputs: tuple[str, ...], output: Path | None, timings: bool) -> None:
    """Run a saved program or a TOSA file on NumPy arrays.

    INPUTS are x.npy by position, name=x.npy, or an .npz file. A program takes and gives what the
    model did. A bare file takes and gives its own ports' types.

    \b
    Examples:
      tosakit run out x.npy -o y.npz
      tosakit run out ids=tokens.npy mask=mask.npy -o y.npz
      tosakit run model.tosa inputs.npz --timings
    """
    runner = _run_program if path.is_dir() else _run_file
    with working(f"Running {path}"):
        outputs, seconds = runner(path, list(inputs), timings)
    if output:
        write_outputs(output, outputs)
    table((name, f"{a.dtype}{list(a.shape)}", _preview(a)) for name, a in outputs.items())
    if seconds:
        _show_timings(seconds)
    if output:
        say(f"wrote {output}", stderr=True)


def _run_file(path: Path, arguments: list[str], timed: bool) -> Results:
    model = tosa_ref.load(path)
    arrays = read_inputs(arguments, list(model.inputs))
    inputs = {
        port.name: to_port(arrays[port.name], port, model.graph) for port in model.graph.inputs
    }
    outputs = model.run(inputs)
    return outputs, model.trace(inputs, keep=()).seconds if timed else {}


def _run_program(path: Path, arguments: list[str], timed: bool) -> Results:
    import torch

    from lowering.frontend.signature import TensorSpec
    from lowering.frontend.torch_private import pytree
    from tosakit.runtime.program import load

    program = load(path)
    members = [program, *program.variants.values()]
    refusals = []
    for member in members:
        # Variants may take other inputs than the example does, so each reads the files itself.
        try:
            arrays = read_inputs(arguments, [spec.name for spec in member.signature.tensors])
            args, kwargs = member.signature.in_spec.unflatten(
                to_tensor(s.name, arrays[s.name], s.dtype) if isinstance(s, TensorSpec) else s
                for s in member.signature.inputs
            )
            program = program.variant_for(*args, **kwargs)
            break
        except ValueError as error:
            refusals.append(error)
    else:
        raise refusals[0]
    seconds: dict[Node, float] = {}
    if timed:
        for delegate, inputs in zip(program.delegates, program.delegate_inputs(*args, **kwargs)):
            model = tosa_ref.load(delegate.tosa)
            model.run(inputs)  # The first run also prepares the weights.
            seconds |= model.trace(inputs, keep=()).seconds

    def to_array(value: object) -> Array:
        if not isinstance(value, torch.Tensor):
            return np.asarray(value)
        # NumPy has no bfloat16 or float8, so those are given as float32.
        in_numpy = not value.is_floating_point() or value.dtype in (torch.half, torch.double)
        return (value if in_numpy else value.float()).numpy(force=True)

    results = program(*args, **kwargs)
    leaves = pytree.tree_leaves(results)
    is_flat_dict = isinstance(results, dict) and not any(map(_is_container, results.values()))
    names = list(map(str, results)) if is_flat_dict else [f"output_{i}" for i in range(len(leaves))]
    return {name: to_array(v) for name, v in zip(names, leaves) if v is not None}, seconds


def _is_container(value: object) -> bool:
    return isinstance(value, tuple | list | dict)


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
