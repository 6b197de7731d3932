"""A program's contents as a manifest and files, and back."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import PureWindowsPath
from typing import Any

import torch

from lowering.frontend.signature import Signature, TensorSpec
from tosakit.backends import Target
from tosakit.runtime.accuracy import ErrorReport, LayerError
from tosakit.runtime.bundle import HOST_GRAPH, TENSORS, Bundle, to_json
from tosakit.runtime.codec import Decoder, Encoder
from tosakit.runtime.contents import Contents
from tosakit.runtime.delegate import Delegate
from tosakit.runtime.fallbacks import Fallback, Source
from tosakit.runtime.ports import dtype_name, dtype_named


def pack(
    program: Contents, state: Mapping[str, torch.Tensor], errors: ErrorReport | None
) -> Bundle:
    encoder, signature, backend = Encoder(), program.signature, program.target.backend
    files: dict[str, bytes] = {}
    manifest: dict[str, Any] = {
        "target": str(program.target),
        "npu": {"name": str(backend), **backend.options()} if str(backend) else None,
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
            {"name": name, "first": encoder.value(first), "now": encoder.value(state[name])}
            for name, first in signature.state.items()
        ],
        "errors": errors
        and [{k: encoder.value(v) for k, v in asdict(row).items()} for row in errors],
    }
    graph = encoder.graph(program.module)
    if program.fallbacks:
        files[HOST_GRAPH] = to_json(graph)
    else:
        manifest["wiring"] = graph
    if encoder.data:
        files[TENSORS] = bytes(encoder.data)
    return Bundle(manifest, files)


def _pack_delegate(program: Contents, index: int, files: dict[str, bytes]) -> dict[str, Any]:
    delegate, stem = program.delegates[index], f"delegate_{index}"
    files[f"{stem}.tosa"] = delegate.tosa
    entry: dict[str, Any] = {"file": f"{stem}.tosa", **delegate.ports_json()}
    if program.builds:
        added, built = program.builds[index].pack(stem)
        entry |= added
        files |= {**built, f"{stem}.ports.json": to_json(delegate.ports_json())}
    return entry


def unpack(saved: Bundle) -> tuple[Contents, dict[str, torch.Tensor], ErrorReport | None]:
    """What `pack` was given."""
    manifest, files = saved.manifest, saved.files
    stored, options = manifest["signature"], dict(manifest["npu"] or {})
    target = Target.parse(options.pop("name", manifest["target"]), **options)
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
    if len(module.graph.find_nodes(op="placeholder")) != len(
        [*signature.tensors, *signature.state]
    ):
        raise ValueError("the host graph does not take the inputs that the signature lists")
    fallbacks = [
        Fallback(row["op"], row["reason"], Source(row["module"], row["file"], row["line"]))
        for row in manifest["fallbacks"]
    ]
    builds = [target.backend.unpack(entry, files) for entry in manifest["delegates"]]
    rows = [{k: decoder.value(v) for k, v in row.items()} for row in manifest["errors"] or ()]
    errors = None if manifest["errors"] is None else ErrorReport(LayerError(**row) for row in rows)
    state = {entry["name"]: decoder.value(entry["now"]) for entry in manifest["state"]}
    contents = Contents(target, signature, module, delegates, fallbacks, [b for b in builds if b])
    return contents, state, errors
