"""Saves and loads programs."""

import os
from dataclasses import asdict
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from lowering import Signature, TensorSpec
from partitioner import Delegate, Fallback, Partition, Source
from partitioner.ports import dtype_name, dtype_named
from quantizer import ErrorReport, LayerError
from tosa_ref import Target
from tosakit.runtime import bundle
from tosakit.runtime.bundle import HOST_GRAPH, TENSORS, Bundle, to_json
from tosakit.runtime.codec import Decoder, Encoder
from tosakit.runtime.program import Program
from tosakit.vela import NpuBuild


def save(program: Program, folder: Path) -> None:
    bundle.write(pack(program), folder)


def load(folder: str | os.PathLike[str]) -> Program:
    """Load what `Program.save` wrote. It needs none of the model's code, and unpickles nothing."""
    saved = bundle.read(Path(folder))
    with bundle.reading(Path(folder)):
        return _unpack(saved)


def pack(program: Program) -> Bundle:
    encoder, signature = Encoder(), program.partition.signature
    files: dict[str, bytes] = {}
    manifest: dict[str, Any] = {
        "target": str(program.target),
        "npu": program.target.npu and asdict(program.target.npu),
        "delegates": [_pack_delegate(program, i, files) for i in range(len(program.delegates))],
        "fallbacks": [
            {"op": fallback.op, "reason": fallback.reason, **fallback.source._asdict()}
            | {"file": PureWindowsPath(fallback.source.file).name}
            for fallback in program.fallbacks
        ],
        "signature": {
            "inputs": [
                {"name": spec.name, "shape": spec.shape, "dtype": dtype_name(spec.dtype)}
                if isinstance(spec, TensorSpec)
                else {"fixed": encoder.value(spec)}
                for spec in signature.inputs
            ],
            "input_structure": encoder.structure(signature.in_spec),
            "output_structure": encoder.structure(signature.out_spec),
            "written_inputs": signature.written_inputs,
        },
        "state": [
            {"name": name, "first": encoder.value(first), "now": encoder.value(program.state[name])}
            for name, first in signature.state.items()
        ],
        "errors": program.errors
        and [{k: encoder.value(v) for k, v in asdict(row).items()} for row in program.errors],
    }
    graph = encoder.graph(program.partition.module)
    if program.fallbacks:
        files[HOST_GRAPH] = to_json(graph)
    else:
        manifest["wiring"] = graph
    if encoder.data:
        files[TENSORS] = bytes(encoder.data)
    return Bundle(manifest, files)


def _pack_delegate(program: Program, index: int, files: dict[str, bytes]) -> dict[str, Any]:
    delegate, stem = program.delegates[index], f"delegate_{index}"
    files[f"{stem}.tosa"] = delegate.tosa
    entry: dict[str, Any] = {"file": f"{stem}.tosa", **delegate.ports_json()}
    if program.npu:
        figures = asdict(program.npu[index])
        files[f"{stem}.vela.npz"] = figures.pop("command_stream")
        files[f"{stem}.ports.json"] = to_json(delegate.ports_json())
        entry["vela"] = {"file": f"{stem}.vela.npz", "figures": figures}
    return entry


def _unpack(saved: Bundle) -> Program:
    manifest, files = saved.manifest, saved.files
    npu, stored = manifest["npu"], manifest["signature"]
    target = Target.ethos_u(**npu) if npu else Target.parse(manifest["target"])
    delegates = [Delegate.from_json(files[entry["file"]], entry) for entry in manifest["delegates"]]
    decoder = Decoder(files.get(TENSORS, b""), delegates)
    signature = Signature(
        decoder.structure(stored["input_structure"]),
        decoder.structure(stored["output_structure"]),
        tuple(
            decoder.value(spec["fixed"])
            if "fixed" in spec
            else TensorSpec(spec["name"], tuple(spec["shape"]), dtype_named(spec["dtype"]))
            for spec in stored["inputs"]
        ),
        {entry["name"]: decoder.value(entry["first"]) for entry in manifest["state"]},
        tuple(stored["written_inputs"]),
    )
    module = decoder.graph(saved.host_graph)
    specs = [spec for spec in signature.inputs if isinstance(spec, TensorSpec)]
    operands: list[TensorSpec | torch.Tensor] = [*specs, *signature.state.values()]
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), operands, strict=True):
        node.meta["val"] = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
    fallbacks = [
        Fallback(row["op"], row["reason"], Source(row["module"], row["file"], row["line"]))
        for row in manifest["fallbacks"]
    ]
    builds = [
        NpuBuild(**entry["vela"]["figures"], command_stream=files[entry["vela"]["file"]])
        for entry in manifest["delegates"]
        if npu
    ]
    rows = [{k: decoder.value(v) for k, v in row.items()} for row in manifest["errors"] or ()]
    errors = None if manifest["errors"] is None else ErrorReport(LayerError(**row) for row in rows)
    program = Program(Partition(target, signature, module, delegates, fallbacks), builds, errors)
    program.state = {entry["name"]: decoder.value(entry["now"]) for entry in manifest["state"]}
    return program
