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
    if not (file.estimates or file.is_laid_out):
        rows.append(_unfused_row(summary))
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
    if not (program.timeline or totals["estimates"]):
        rows.append(_unfused_row(totals))
    for device in program.devices:
        if len(program.devices) > 1:
            rows.append((f"delegates on {device['name']}", f"{len(device['delegates'])}"))
        if figures := device["estimates"]:
            # The footprint is the whole program's memory, of which these sizes are only a part.
            if program.timeline and program.timeline.footprint:
                figures = {key: n for key, n in figures.items() if not key.endswith("_bytes")}
            rows += _estimate_rows(device["compiler"], figures, device["verified"])
    return rows


def memory_rows(memory: Mapping[str, Any]) -> Rows:
    """The footprint against any budget, and how much of its SRAM is in use at the peak."""
    footprint, peak, rows = memory["footprint"] or {}, memory["peak"]["sram_bytes"], []
    for key, size in footprint.items():
        text = size_text(size)
        if limit := memory["budget"].get(key):
            text += f" of {size_text(limit)} ({size / limit:.0%})"
        if size or limit:
            rows.append((_figure_name(key), text))
    if not footprint:
        return [("SRAM in use at the peak", f"{size_text(peak)}, without the host's")]
    if spare := footprint["sram_bytes"] - peak:
        rows.insert(1, ("SRAM unused at the peak", size_text(spare)))
    return rows


def unusual_widths(program: InspectedProgram) -> list[tuple[str, int | None, str]]:
    """A quantized program's layers that are not 8-bit, each with its delegate and its widths."""
    has_integers = any(own.activations for own in program.widths.values() if own.of_products)
    if not (program.accuracy or has_integers):
        return []
    widened = {layer.name: layer for layer in program.widened}
    rows: list[tuple[str, int | None, str]] = [
        (name, delegate, f"{own}{', widened' * (name in widened)}")
        for (delegate, name), own in program.widths.items()
        if not own.is_8_bit and (own.of_products or own.floats or name in widened)
    ]
    # Inputs are no layers, and a layer may have been widened within or in its result alone.
    listed = {name for name, _, _ in rows}
    return rows + [
        (n, None, f"widened to {w.bits} bits") for n, w in widened.items() if n not in listed
    ]


def why_no_errors(program: InspectedProgram) -> str | None:
    if program.accuracy and program.files and not program.summary["errors"]:
        return "Each layer's error was not saved. Compile and save the model again to measure it."
    return None


def why_no_memory(program: InspectedProgram) -> str | None:
    if not program.timeline and any(device["role"] for device in program.devices):
        return "The memory of each step was not saved, or this device does not tell it."
    return None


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
    ]


def _unfused_row(figures: Mapping[str, Any]) -> tuple[str, str]:
    """Shown only where no device's memory is known, since fusing needs several times less."""
    return "peak live memory", f"{size_text(figures['peak_live_bytes'])} if nothing is fused"


def _figure_name(key: str) -> str:
    return re.sub(r"^.ram$", lambda word: word[0].upper(), key.removesuffix("_bytes"))


def _estimate_rows(compiler: str, figures: Mapping[str, int], verified: bool) -> Rows:
    rows = []
    for key, figure in figures.items():
        text = size_text(figure) if key.endswith("_bytes") else f"{figure:,}"
        rows.append((f"{compiler} {_figure_name(key)}", text))
    return [*rows, ("commands", "verified" if verified else "NOT verified")]


def size_text(size: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
