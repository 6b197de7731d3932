"""A program's contents as a manifest and files, and back."""

from collections.abc import Mapping
from dataclasses import asdict, replace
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
    program: Contents,
    state: Mapping[str, torch.Tensor],
    errors: ErrorReport | None,
    variant_errors: Mapping[str, ErrorReport | None],
    integers: Mapping[str, torch.Tensor],
) -> Bundle:
    encoder, targets = Encoder(), program.target.region_targets
    devices = [{"name": str(t), **(t.backend.options() if str(t.backend) else {})} for t in targets]
    files: dict[str, bytes] = {}
    manifest: dict[str, Any] = {
        "target": str(program.target),
        "npu": devices[0] if str(program.target.backend) else None,
        "devices": devices,
        "state": [
            {"name": name, "first": encoder.value(first), "now": encoder.value(state[name])}
            | ({"integers": encoder.value(integers[name])} if name in integers else {})
            for name, first in program.signature.state.items()
        ],
        **_pack_shape(program, errors, "", encoder, files),
    }
    for number, (name, variant) in enumerate(program.variants.items(), 1):
        # A variant's name may be any text, so its files go by its number.
        prefix = f"variant_{number}."
        entry = _pack_shape(variant, variant_errors.get(name), prefix, encoder, files)
        manifest.setdefault("variants", {})[name] = {"prefix": prefix, **entry}
    if encoder.data:
        files[TENSORS] = bytes(encoder.data)
    return Bundle(manifest, files)


def _pack_shape(
    program: Contents,
    errors: ErrorReport | None,
    prefix: str,
    encoder: Encoder,
    files: dict[str, bytes],
) -> dict[str, Any]:
    """The keys of a manifest that the example and each variant have to themselves."""
    signature = program.signature
    manifest: dict[str, Any] = {
        "delegates": [
            _pack_delegate(program, index, prefix, files) for index in range(len(program.delegates))
        ],
        "delegate_devices": program.devices,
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
        "errors": errors
        and [{key: encoder.value(value) for key, value in asdict(row).items()} for row in errors],
        "classes": program.classes,
    }
    graph = encoder.graph(program.module)
    if program.fallbacks:
        files[prefix + HOST_GRAPH] = to_json(graph)
    else:
        manifest["wiring"] = graph
    return manifest


def _pack_delegate(
    program: Contents, index: int, prefix: str, files: dict[str, bytes]
) -> dict[str, Any]:
    delegate, stem = program.delegates[index], f"{prefix}delegate_{index}"
    files[f"{stem}.tosa"] = delegate.tosa
    entry: dict[str, Any] = {"file": f"{stem}.tosa", **delegate.ports_json()}
    if program.builds[index] is not None:
        added, built = program.build_of(index).pack(stem)
        entry |= added
        files |= {**built, f"{stem}.ports.json": to_json(delegate.ports_json())}
    return entry


def unpack(saved: Bundle) -> tuple[Contents, dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The contents, the state and the integers that `pack` was given."""
    decoder, entries = Decoder(saved.files.get(TENSORS, b""), ()), saved.manifest["state"]
    first, now, integers = (
        {entry["name"]: decoder.value(entry[key]) for entry in entries if key in entry}
        for key in ("first", "now", "integers")
    )
    return _unpack_contents(saved, first), now, integers


def unpack_errors(saved: Bundle) -> ErrorReport | None:
    if saved.manifest["errors"] is None:
        return None
    decode = Decoder(b"", ()).value
    return ErrorReport(
        LayerError(**{key: decode(value) for key, value in row.items()}) for row in saved.error_rows
    )


def _unpack_target(saved: Bundle) -> Target:
    *others, target = (Target.parse(name, **options) for name, options in saved.devices)
    for earlier in reversed(others):
        target = replace(earlier, companion=target)
    return target


def _unpack_contents(saved: Bundle, first_state: Mapping[str, torch.Tensor]) -> Contents:
    manifest, files = saved.manifest, saved.files
    stored, target, devices = manifest["signature"], _unpack_target(saved), saved.delegate_devices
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
        first_state,
        tuple(stored["written_inputs"]),
    )
    module = decoder.graph(saved.host_graph)
    input_count = len(signature.tensors) + len(signature.state)
    if len(module.graph.find_nodes(op="placeholder")) != input_count:
        raise ValueError("the host graph does not take the inputs that the signature lists")
    fallbacks = [
        Fallback(row["op"], row["reason"], Source(row["module"], row["file"], row["line"]))
        for row in manifest["fallbacks"]
    ]
    builds = [
        target.region_targets[device].backend.unpack(entry, files)
        for device, entry in zip(devices, manifest["delegates"], strict=True)
    ]
    variants = {name: _unpack_contents(v, first_state) for name, v in saved.variants.items()}
    classes = manifest.get("classes", {})
    return Contents(
        target, signature, module, delegates, fallbacks, devices, builds, variants, classes
    )
