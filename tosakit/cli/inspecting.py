"""`tosakit inspect`."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from textwrap import wrap
from typing import Any

import click

from tosa_ref import listing
from tosa_ref.ir.text import printable
from tosa_ref.wire.source import tosa_bytes
from tosakit.backends import Target
from tosakit.cli import options
from tosakit.cli.arrays import write_file
from tosakit.cli.options import PATH
from tosakit.cli.terminal import line, print_json, say, table
from tosakit.inspection import report
from tosakit.inspection.diff import difference
from tosakit.inspection.program import InspectedProgram, cost_unit, module_totals
from tosakit.inspection.rows import (
    UNITS,
    accuracy_rows,
    file_rows,
    memory_rows,
    program_rows,
    size_text,
    unusual_widths,
    why_no_errors,
    why_no_memory,
)
from tosakit.inspection.summary import Inspected
from tosakit.runtime import bundle
from tosakit.runtime.fallbacks import place_text

_LAYERS_SHOWN = 10


@click.command()
@click.argument("path", type=PATH)
@click.option("-l", "--list", "list_operators", is_flag=True, help="List every operator.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("-t", "--target", metavar="TARGET", help="Check that this target takes the file.")
@click.option("--diff", type=PATH, help="Compare with this file or program.")
@options.html
@options.imports
def inspect(
    path: Path,
    list_operators: bool,
    as_json: bool,
    target: str | None,
    diff: Path | None,
    html: Path | None,
) -> None:
    """Show what a TOSA file or a saved program holds.

    The exit status is 1 if a file is invalid, or if the target does not take it.

    \b
    Examples:
      tosakit inspect model.tosa --list
      tosakit inspect model.tosa --target ethos-u55-128
      tosakit inspect old.tosa --diff new.tosa
      tosakit inspect out --html report.html
    """
    try:
        program, files = _open(path, Target.parse(target) if target else None)
        others = _open(diff, None)[1] if diff else []
    except Exception:
        if html:
            say(f"no page was written to {html}", stderr=True)
        raise
    summaries = [file.summary for file in files]
    if diff:
        if len(others) != len(files):
            raise ValueError(
                f"'{path}' has {len(files)} TOSA files and '{diff}' has {len(others)}: "
                "compare two of the .tosa files"
            )
        found = list(map(difference, files, others))
        if as_json:
            print_json(found if program else found[0])
        for changes in () if as_json else found:
            _show_difference(changes)
    elif as_json:
        for file, summary in zip(files, summaries) if list_operators else ():
            summary["listing"] = _listing(file)
        print_json(program.summary if program else summaries[0])
    else:
        if program:
            _show_program(path, program)
        for file in files:
            _show_file(file, with_layers=not program)
            if list_operators:
                say("\n".join(["", *_listing(file)]))
    if html:
        write_file(html, report.page(path.resolve().name, program or files[0]).encode())
        say(f"wrote {html}", stderr=True)
    for summary in summaries:
        if summary["fault"]:
            raise ValueError(f"{summary['file']} is invalid: {summary['fault']['message']}")
        if summary["check"] and (objections := summary["check"]["objections"]):
            raise ValueError(f"{target} does not take {summary['file']}: {objections[0]}")


def _open(path: Path, target: Target | None) -> tuple[InspectedProgram | None, list[Inspected]]:
    if not path.is_dir():
        return None, [Inspected.of(path.name, tosa_bytes(path), target)]
    saved = bundle.read(path)
    with bundle.reading(path):
        program = InspectedProgram(saved, target)
    return program, [file for shape in program.shapes.values() for file in shape.files]


def _show_program(path: Path, program: InspectedProgram) -> None:
    line(f"{path}: a program for {program.summary['target']}", "bold")
    _show_shape(program)
    for name, variant in program.variants.items():
        line(f"variant {name!r}", "bold")
        _show_shape(variant)


def _show_shape(program: InspectedProgram) -> None:
    summary = program.summary
    memory = summary["memory"]
    table(
        [*program_rows(program), *(memory_rows(memory) if memory else ()), *accuracy_rows(program)]
    )
    if fallbacks := summary["fallbacks"]:
        say()
        rows = [
            (f["op"], f["module"], place_text(f["file"], f["line"]), f["reason"]) for f in fallbacks
        ]
        table(rows, ("host operator", "module", "line", "reason"))
    _show_costs(summary["layers"], program.classes)
    if memory:
        _show_memory(memory)
    show_errors(summary["errors"])
    _show_widths(program)
    for reason in filter(None, [why_no_errors(program), why_no_memory(program)]):
        say(f"\n  {reason}")
    say()


def _show_widths(program: InspectedProgram) -> None:
    by_widths: dict[str, list[str]] = defaultdict(list)
    for name, _, text in unusual_widths(program):
        by_widths[text].append(printable(name))
    rows = [
        ("" if number else text, names)
        for text, layers in by_widths.items()
        for number, names in enumerate(wrap(", ".join(layers), break_long_words=False))
    ]
    if rows:
        say()
        table(rows, ("widths", "layers that are not 8-bit"))


def _show_memory(memory: dict[str, Any]) -> None:
    peak, layers = memory["peak"], memory["layers"]
    listed, others = peak["live"][:_LAYERS_SHOWN], peak["live"][_LAYERS_SHOWN:]
    rows = [(own["owner"], own["kind"], own["type"], size_text(own["bytes"])) for own in listed]
    if others:
        rows.append((f"{len(others)} more", "", "", size_text(sum(own["bytes"] for own in others))))
    say()
    running = ", ".join(memory["steps"][peak["step"]]["layers"])
    line(f"  SRAM peaks at {size_text(peak['sram_bytes'])}, in {running}")
    table(rows, ("in SRAM at the peak", "kind", "type", "size"), right=[3])
    for key, name in (("sram_bytes", "SRAM"), ("flash_bytes", "flash")):
        ranked = sorted(layers, key=lambda layer: -layer[key])[:_LAYERS_SHOWN]
        say()
        sizes = [(layer["name"], size_text(layer[key])) for layer in ranked if layer[key]]
        table(sizes, (f"layers by {name}", "in use" if name == "SRAM" else "size"), right=[1])


def _show_costs(layers: list[dict[str, Any]], classes: Mapping[str, str]) -> None:
    if not layers:
        return
    unit = cost_unit(layers)
    total = sum(layer[unit] for layer in layers)
    totals = module_totals(layers, unit)[1]
    rows = [
        (
            *(row["name"], classes.get(row["name"], "")),
            *(f"{row[unit]:,}", f"{row[unit] / total:.1%}", f"{totals[row['name']]:,}"),
        )
        for row in layers[:_LAYERS_SHOWN]
    ]
    say()
    figures = (f"own {UNITS[unit]}", "share", "module's total")
    table(rows, ("costliest layers", "class" * bool(classes), *figures), right=(2, 3, 4))


def show_errors(layers: list[dict[str, Any]]) -> None:
    rows = [
        (
            *(layer["name"], layer["op"]),
            *(f"{float(layer[key]):.1f}" for key in ("effect", "own_sqnr", "sqnr")),
            f"{float(layer['clipped']):.2%}",
        )
        for layer in layers[:_LAYERS_SHOWN]
    ]
    if rows:
        say()
        figures = ("effect dB", "own dB", "overall dB", "clipped")
        table(rows, ("least accurate layers", "operator", *figures), right=(2, 3, 4, 5))


def _port_text(port: dict[str, Any]) -> str:
    text = f"{port['name']}: {port['dtype']}{port['shape']}"
    if "scale" not in port:
        return text
    return f"{text}, scale {port['scale']:.6g}, zero point {port['zero_point']}"


def _show_file(file: Inspected, with_layers: bool) -> None:
    summary = file.summary
    line(f"{summary['file']}: TOSA {summary['version']}, {size_text(summary['bytes'])}", "bold")
    if fault := summary["fault"]:
        place = "" if fault["operator"] is None else f" at operator {fault['operator']}"
        line(f"  INVALID{place}: {fault['message']}", "red")
    if summary["partial"]:
        say("  These figures are partial: they cover only what could be read.")
    ports = [(side[:-1], _port_text(p)) for side in ("inputs", "outputs") for p in summary[side]]
    table([*ports, *file_rows(file), *(("warning", text) for text in summary["warnings"])])
    if with_layers:
        _show_costs(summary["layers"], {})
    say()
    table(summary["operators"].items(), ("operator", "count"), right=[1])
    if (check := summary["check"]) and (check["objections"] or not fault):
        objections = check["objections"]
        verdict = f"has {len(objections)} objection(s)" if objections else "takes this file"
        say(f"\n{check['target']} {verdict}", "red" if objections else "green")
        table([text] for text in objections)


def _listing(inspected: Inspected) -> list[str]:
    """The text form, with a mark under each refused operator and where reading stopped."""
    marks = {f"%{printable(node.name)}": why for node, why in inspected.marks.items() if node.name}
    lines = []
    for text in listing(inspected.file.graph).split("\n"):
        lines.append(text)
        if reason := marks.get(text.strip().partition(": ")[0]):
            lines.append(f"  ^^^ {reason}")
    if (fault := inspected.file.fault) and inspected.summary["partial"]:
        lines[-1] = f"  ^^^ reading stopped: {printable(fault.message)}"
    return lines


def _show_difference(changes: dict[str, Any]) -> None:
    def text(figure: Any) -> str:
        if isinstance(figure, list):
            return "; ".join(map(_port_text, figure))
        if isinstance(figure, dict):
            return str(figure["message"])
        return f"{figure:,}" if isinstance(figure, int) else figure or "none"

    pairs = {**changes["figures"], **changes["operators"]}
    if pairs:
        rows = [(name, *map(text, pair)) for name, pair in pairs.items()]
        table(rows, ("", *changes["files"]))
        say()
    for entry in changes["lines"]:
        line(entry, {"+": "green", "-": "red", "@": "cyan"}.get(entry[0], ""))
    if changes["rewired"]:
        say("The operators are the same, but are connected differently.")
    elif not changes["lines"]:
        say("The operators and constants are the same.")
