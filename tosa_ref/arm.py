"""Arm's own tools from the tosa-tools package, as a second opinion. They read TOSA 1.0 only."""

import importlib.util
import json
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tosa_ref.errors import TosaError, UnpredictableError
from tosa_ref.ir.dtypes import NOT_IN_NUMPY, Array, DType
from tosa_ref.spec.target import Target
from tosa_ref.wire.reader import read

# The reference model exits with this status when the specification leaves a result undefined.
_UNPREDICTABLE_STATUS = 1
_LOG_LINES, _LOG_LINE_LENGTH = 12, 400


def available() -> bool:
    return importlib.util.find_spec("tosa_tools") is not None


def _run_tool(tool: str, *arguments: str, folder: str, timeout: float) -> None:
    spec = importlib.util.find_spec("tosa_tools")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(f"{tool} is part of Arm's tools: pip install tosa-tools")
    program = Path(spec.submodule_search_locations[0], "bin", tool)
    # With no PATH, the reference model cannot start a debugger when it aborts.
    done = subprocess.run(
        [program, *arguments],
        cwd=folder,
        env={"PATH": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=timeout,
    )
    if done.returncode:
        unpredictable = done.returncode == _UNPREDICTABLE_STATUS and tool == "tosa_reference_model"
        lines = (done.stdout + done.stderr).strip().splitlines()[:_LOG_LINES]
        log = "\n".join(line[:_LOG_LINE_LENGTH] for line in lines)
        raise (UnpredictableError if unpredictable else TosaError)(
            f"Arm's {tool} refused the file (exit {done.returncode}):\n{log}"
        )


def run_reference_model(
    tosa: bytes, inputs: Mapping[str, ArrayLike], *, level: str = "8k", timeout: float = 600
) -> dict[str, Array]:
    """Run a file on Arm's reference model. It takes and gives arrays as `Model.run` does."""
    file = read(tosa, level=level)
    if file.version != "1.0":
        raise TosaError(f"Arm's reference model reads TOSA 1.0, but the file is {file.version}")
    if file.fault and not file.graph.outputs:
        raise TosaError(file.fault.message)
    graph = file.graph
    if missing := [node.name for node in graph.inputs if node.name not in inputs]:
        raise TosaError(f"input {missing[0]!r} is missing")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tosa").write_bytes(tosa)
        for i, node in enumerate(graph.inputs):
            value = np.asarray(inputs[node.name]).astype(node.dtype.numpy, order="C")
            np.save(
                Path(folder, f"in{i}.npy"),
                value.view("u1") if node.dtype is DType.FP8E5M2 else value,
            )
        results = [f"out{i}.npy" for i in range(len(graph.outputs))]
        description = {
            "tosa_file": "model.tosa",
            "ifm_name": [node.name for node in graph.inputs],
            "ifm_file": [f"in{i}.npy" for i in range(len(graph.inputs))],
            "ofm_name": graph.output_names,
            "ofm_file": results,
        }
        Path(folder, "test.json").write_text(json.dumps(description))
        options = [
            "--test_desc",
            f"{folder}/test.json",
            "--tosa_level",
            "EIGHTK" if level == "8k" else "NONE",
        ]
        _run_tool("tosa_reference_model", *options, folder=folder, timeout=timeout)
        if not all(Path(folder, result).exists() for result in results):
            raise TosaError("Arm's tosa_reference_model left an output unwritten")
        return {
            name: _as_result(np.load(Path(folder, result)), node.dtype).reshape(node.shape)
            for name, node, result in zip(graph.output_names, graph.outputs, results)
        }


def _as_result(value: Array, dtype: DType) -> Array:
    """Convert an output as `Model.run` would. Some types come from the tool as raw bytes."""
    if dtype in NOT_IN_NUMPY:
        return value if value.dtype == np.float32 else value.view(dtype.numpy).astype(np.float32)
    return value.view(dtype.numpy) if value.dtype.kind == "V" else value.astype(dtype.numpy)


def check_profile(tosa: bytes, target: Target | str, *, timeout: float = 600) -> None:
    """Raise TosaError unless Arm's validator finds the file legal for the target."""
    target = Target.parse(target)
    if target.version != "1.0":
        raise TosaError(f"Arm's validator reads TOSA 1.0, but the target is {target}")
    options = ["specification_version=1.0", f"level={target.level}"]
    options.append(
        "profiles=" + ",".join(f"pro_{name.lower()}" for name in sorted(target.profiles))
    )
    if target.extensions:
        options.append("extensions=" + ",".join(sorted(target.extensions)))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.tosa").write_bytes(tosa)
        translate = ["--deserialize", "model.tosa", "-o", "model.mlir"]
        _run_tool("tosa-translate", *translate, folder=folder, timeout=timeout)
        passes = [
            f"--tosa-attach-target={' '.join(options)}",
            "--tosa-validate=strict-op-spec-alignment",
        ]
        _run_tool(
            "tosa-opt", "model.mlir", "-o", "checked.mlir", *passes, folder=folder, timeout=timeout
        )
