"""`tosakit inspect`."""

import json
from pathlib import Path
from typing import Any

import click

from tosa_ref import listing
from tosa_ref.ir.text import printable
from tosa_ref.wire.source import tosa_bytes
from tosakit.backends import Target
from tosakit.cli import options
from tosakit.cli.arrays import write_file
from tosakit.cli.options import PATH
from tosakit.cli.terminal import line, say, size_text, table, working
from tosakit.inspection import report
from tosakit.inspection.diff import difference
from tosakit.inspection.summary import Inspected, delegates_of, layer_errors
from tosakit.runtime import bundle

_LAYERS_SHOWN = 10
_OBJECTIONS_SHOWN = 20


@click.command()
@click.argument("path", type=PATH)
@click.option("-l", "--list", "list_operators", is_flag=True, help="List every operator.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("-t", "--target", metavar="TARGET", help="Check that this target takes the file.")
@click.option("--diff", type=PATH, help="Compare with this file or program.")
@options.html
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
    saved, files = _open(path, Target.parse(target) if target else None)
    summaries = [file.summary() for file in files]
    if diff:
        others = _open(diff, None)[1]
        if len(others) != len(files):
            raise ValueError(
                f"'{path}' has {len(files)} TOSA files and '{diff}' has {len(others)}: "
                "compare two of the .tosa files"
            )
        found = list(map(difference, files, others))
        if as_json:
            _print_json(found if saved else found[0])
        for changes in () if as_json else found:
            _show_difference(changes)
    elif as_json:
        for file, summary in zip(files, summaries) if list_operators else ():
            summary["listing"] = _listing(file)
        _print_json(_program_json(saved, summaries) if saved else summaries[0])
    else:
        if saved:
            _show_program(path, saved)
        for file, summary in zip(files, summaries):
            _show_file(summary)
            if list_operators:
                say("\n".join(["", *_listing(file)]))
    if html:
        with working("Laying out the graph"):
            write_file(html, report.page(path.resolve().name, files, saved).encode())
        say(f"wrote {html}", stderr=True)
    for summary in summaries:
        if summary["fault"]:
            raise ValueError(f"{summary['file']} is invalid: {summary['fault']['message']}")
        if summary["check"] and (objections := summary["check"]["objections"]):
            raise ValueError(f"{target} does not take {summary['file']}: {objections[0]}")


def _open(path: Path, target: Target | None) -> tuple[bundle.Bundle | None, list[Inspected]]:
    if not path.is_dir():
        return None, [Inspected.of(path.name, tosa_bytes(path), target)]
    saved = bundle.read(path)
    with bundle.reading(path):
        return saved, delegates_of(saved, target)


def _print_json(value: Any) -> None:
    say(json.dumps(value, indent=2))


def _program_json(saved: bundle.Bundle, summaries: list[dict[str, Any]]) -> dict[str, Any]:
    shown = {key: saved.manifest[key] for key in ("target", "npu", "fallbacks")}
    files = [entry["file"] for entry in saved.manifest["delegates"]]
    own = [summary for summary in summaries if summary["file"] in files]
    variants = {name: _program_json(variant, summaries) for name, variant in saved.variants.items()}
    shown |= {"delegates": own, "errors": layer_errors(saved)}
    return shown | ({"variants": variants} if variants else {})


def _show_program(path: Path, saved: bundle.Bundle) -> None:
    line(f"{path}: a program for {saved.manifest['target']}", "bold")
    _show_shape(saved, [("state", entry["name"]) for entry in saved.manifest["state"]])
    for name, variant in saved.variants.items():
        line(f"variant {name!r}", "bold")
        _show_shape(variant, [("file", entry["file"]) for entry in variant.manifest["delegates"]])


def _show_shape(saved: bundle.Bundle, more_rows: list[tuple[str, Any]]) -> None:
    manifest = saved.manifest
    counts = [
        ("delegates", len(manifest["delegates"])),
        ("on the host", len(manifest["fallbacks"])),
    ]
    table(counts + more_rows)
    if fallbacks := manifest["fallbacks"]:
        say()
        rows = [(f["op"], f["module"], f"{f['file']}:{f['line']}", f["reason"]) for f in fallbacks]
        table(rows, ("host operator", "module", "line", "reason"))
    show_errors(layer_errors(saved))
    say()


def show_errors(layers: list[dict[str, Any]]) -> None:
    rows = [
        (
            *(layer["name"], layer["op"]),
            *(f"{float(layer[key]):.1f}" for key in ("own_sqnr", "sqnr")),
            f"{float(layer['clipped']):.2%}",
        )
        for layer in layers[:_LAYERS_SHOWN]
    ]
    if rows:
        say()
        header = ("least accurate layers", "operator", "own dB", "overall dB", "clipped")
        table(rows, header, right=(2, 3, 4))


def _port_text(port: dict[str, Any]) -> str:
    text = f"{port['name']}: {port['dtype']}{port['shape']}"
    if "scale" not in port:
        return text
    return f"{text}, scale {port['scale']:.6g}, zero point {port['zero_point']}"


def _show_file(summary: dict[str, Any]) -> None:
    line(f"{summary['file']}: TOSA {summary['version']}, {size_text(summary['bytes'])}", "bold")
    if fault := summary["fault"]:
        place = "" if fault["operator"] is None else f" at operator {fault['operator']}"
        line(f"  INVALID{place}: {fault['message']}", "red")
        say("  What follows is what could be read.")
    rows = [
        ("needs", summary["needs"] or "unknown"),
        *(("input", _port_text(port)) for port in summary["inputs"]),
        *(("output", _port_text(port)) for port in summary["outputs"]),
        ("operators", f"{sum(summary['operators'].values()):,}"),
        ("weights", size_text(summary["weight_bytes"])),
        ("MACs", f"{summary['macs']:,}"),
        ("peak live memory", size_text(summary["peak_live_bytes"])),
    ]
    for name, figure in (summary["vela"] or {}).items():
        text = size_text(figure) if name.endswith("_bytes") else f"{figure:,}"
        rows.append((f"Vela {name.removesuffix('_bytes')}", text))
    table(rows)
    say()
    table(summary["operators"].items(), ("operator", "count"), right=[1])
    if (check := summary["check"]) and not fault:
        objections = check["objections"]
        verdict = f"has {len(objections)} objection(s)" if objections else "takes this file"
        say(f"\n{check['target']} {verdict}", "red" if objections else "green")
        table([text] for text in objections[:_OBJECTIONS_SHOWN])
        if objections[_OBJECTIONS_SHOWN:]:
            say("  ... --list and --json show them all")


def _listing(inspected: Inspected) -> list[str]:
    """The text form, with a mark under each refused operator and where reading stopped."""
    marks = {f"%{printable(node.name)}": why for node, why in inspected.marks.items() if node.name}
    lines = []
    for text in listing(inspected.file.graph).split("\n"):
        lines.append(text)
        if reason := marks.get(text.strip().partition(": ")[0]):
            lines.append(f"  ^^^ {reason}")
    if (fault := inspected.file.fault) and not inspected.file.graph.outputs:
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
