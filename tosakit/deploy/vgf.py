"""VGF files, for Vulkan's ML extensions. Arm's model converter writes them from the TOSA."""

import os
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import tosa_ref
from tosa_ref import Node, Op, make
from tosakit.deploy import DeployError
from tosakit.deploy.files import write_file
from tosakit.deploy.methods import MAIN, one_delegate, require_no_variables
from tosakit.deploy.plan import make_plan
from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import Delegate

_FORM = "a VGF file"
_LINES_OF_LOG = 8
_MOST_CHARACTERS_IN_A_LINE = 400  # A message may quote a constant in full.


def write(program: Contents, path: str | os.PathLike[str], variant: str | None = None) -> None:
    method = one_delegate(program, variant, _FORM)
    require_convertible(method.delegates[0], method.delegate_targets[0])
    planned = make_plan({MAIN: method}, own_types=False).methods[MAIN]
    for name, buffer in planned.outputs:
        if buffer not in planned.steps[0].results:
            raise DeployError(
                f"{_FORM} cannot hold {name!r}, which the delegate does not compute: a .pte can"
            )
    write_file(path, convert(method.delegates[0].tosa))


def require_convertible(delegate: Delegate, target: tosa_ref.Target) -> None:
    require_no_variables(delegate)
    if target.version != "1.0":
        raise DeployError(
            f"VGF is made from TOSA 1.0, and the program is for {target}: "
            "compile it for 'TOSA-1.0+FP' or 'TOSA-1.0+INT'"
        )


def convert(tosa: bytes) -> bytes:
    """One TOSA file as VGF, with the same inputs and outputs in the same order."""
    if (package := package_folder("model_converter")) is None:
        raise DeployError("VGF needs Arm's model converter: pip install 'tosakit[vgf]'")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tosa").write_bytes(_with_distinct_outputs(tosa))
        run_tool(package, "model-converter", ["-i", "model.tosa", "-o", "model.vgf"], Path(folder))
        return Path(folder, "model.vgf").read_bytes()


def _with_distinct_outputs(tosa: bytes) -> bytes:
    """Where outputs share a computed value, Arm's emulation layer writes only the last of them."""
    graph = tosa_ref.read(tosa, level="none").graph
    outputs: list[Node] = []
    latest: dict[Node, Node] = {}
    for output in graph.outputs:
        value = output
        while value.op == Op.IDENTITY:
            value = value.inputs[0]
        repeated = value in latest and value.op not in (Op.INPUT, Op.CONST)
        latest[value] = _copy(latest[value]) if repeated else output
        outputs.append(latest[value])
    if tuple(outputs) == graph.outputs:
        return tosa
    return tosa_ref.write(replace(graph, outputs=tuple(outputs), effects=()), "1.0")


def _copy(node: Node) -> Node:
    """A copy of any type that the converter does not simplify away, as it does an IDENTITY."""
    twice = make(Op.TILE, make(Op.RESHAPE, node, shape=(node.size,)), multiples=(2,))
    second = make(Op.SLICE, twice, start=(node.size,), size=(node.size,))
    return make(Op.RESHAPE, second, shape=node.shape)


def package_folder(name: str) -> Path | None:
    spec = find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def run_tool(
    package: Path,
    name: str,
    arguments: list[str],
    folder: Path,
    environment: Mapping[str, str] | None = None,
) -> str:
    """Runs a program from one of Arm's wheels in a folder, and returns what it printed."""
    done = subprocess.run(
        [package / "binaries" / "bin" / name, *arguments],
        cwd=folder,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode:
        lines = (done.stdout + done.stderr).splitlines()
        told = [line[:_MOST_CHARACTERS_IN_A_LINE] for line in lines if "WARNING" not in line]
        log = "\n".join(told[-_LINES_OF_LOG:])
        raise DeployError(f"Arm's {name} failed with status {done.returncode}:\n{log}")
    return done.stdout
