"""Figures as rows of text, which the terminal and the page both show."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from tosakit.inspection.program import InspectedProgram
from tosakit.inspection.summary import Inspected

Rows: TypeAlias = list[tuple[str, str]]

UNITS = {"cycles": "cycles", "macs": "MACs"}
_STATE_NAMES_SHOWN = 4


def file_rows(file: Inspected) -> Rows:
    summary = file.summary
    rows = _size_rows(summary | {"operators": sum(summary["operators"].values())})
    if summary["partial"]:
        rows = [(name, f"{text} (partial)") for name, text in rows]
    if file.estimates:
        rows += _estimate_rows(file.compiler, file.estimates.figures, file.estimates.verified)
    device = [("device", file.device)] if file.device else []
    return [*device, ("needs", summary["needs"] or "unknown"), *rows]


def program_rows(program: InspectedProgram) -> Rows:
    summary, totals = program.summary, program.summary["totals"]
    npu = summary["npu"] or {}
    rows = [
        (name, npu[key])
        for key, name in (("system_config", "system"), ("memory_mode", "memory"))
        if key in npu
    ]
    rows += [
        ("delegates", f"{len(program.files)}"),
        ("on the host", f"{len(summary['fallbacks'])}"),
    ]
    state = [entry["name"] for entry in program.saved.manifest["state"]]
    if len(state) > _STATE_NAMES_SHOWN:
        state = [f"{len(state)} tensors"]
    rows += [("state", name) for name in state]
    rows += _size_rows(totals)
    for device in program.devices:
        if len(program.devices) > 1:
            rows.append((f"delegates on {device['name']}", f"{len(device['delegates'])}"))
        if device["estimates"]:
            rows += _estimate_rows(device["compiler"], device["estimates"], device["verified"])
    return rows


def accuracy_rows(program: InspectedProgram) -> Rows:
    if not (accuracy := program.accuracy):
        return []
    rows = [] if accuracy.sqnr is None else [("SQNR", f"{accuracy.sqnr:.1f} dB")]
    if accuracy.agreement is not None:
        rows.append(("agreement", f"{accuracy.agreement:.1%}"))
    return [*rows, ("calls compared", f"{accuracy.calls:,}")]


def _size_rows(figures: Mapping[str, Any]) -> Rows:
    return [
        ("operators", f"{figures['operators']:,}"),
        ("weights", size_text(figures["weight_bytes"])),
        ("MACs", f"{figures['macs']:,}"),
        ("peak live memory", size_text(figures["peak_live_bytes"])),
    ]


def _estimate_rows(compiler: str, figures: Mapping[str, int], verified: bool) -> Rows:
    rows = []
    for key, figure in figures.items():
        name = re.sub(r"^.ram$", lambda word: word[0].upper(), key.removesuffix("_bytes"))
        text = size_text(figure) if key.endswith("_bytes") else f"{figure:,}"
        rows.append((f"{compiler} {name}", text))
    return [*rows, ("commands", "verified" if verified else "NOT verified")]


def size_text(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
