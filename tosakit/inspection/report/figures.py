"""Gives the boxes and blocks of drawings their figures: costs, memory, widths and refusals."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

from tosakit.inspection.program import module_totals
from tosakit.inspection.report.drawing import Drawing
from tosakit.inspection.report.folding import Item, enclosing
from tosakit.inspection.widths import Widths

Layer: TypeAlias = tuple[Any, Any]
"""The position of a file, and a layer's name in it."""


def mark_sums(
    drawings: Sequence[Drawing], key: str, rows: Sequence[Mapping[str, Any]], column: str
) -> None:
    """Give each item its part of a figure that adds up, such as cycles.

    Only MACs are known for each operator. Otherwise a box gets its whole layer's figure, and a
    block that has only some of a layer's boxes gets a `rough` share.
    """
    by_layer = _by_layer(rows, column)
    own, totals = module_totals(rows, column)
    sizes = Counter((d.file, box.get("layer")) for d in drawings for box in d.items)
    for drawing in drawings:
        inside: dict[int, Counter[Layer]] = defaultdict(Counter)
        for box in drawing.items:
            layer = drawing.file, box.get("layer")
            if "delegate" in box:
                box[key] = sum(n for (file, _), n in by_layer.items() if file == box["delegate"])
            elif layer in by_layer:
                box[key] = box["macs"] if column == "macs" else by_layer[layer]
                for index in enclosing(drawing.items, box):
                    inside[index][layer] += box["macs"] if column == "macs" else 1
        for index, counts in inside.items():
            block = drawing.items[index]
            if column == "macs":
                block[key] = counts.total()
            else:
                block[key] = sum(by_layer[each] * n / sizes[each] for each, n in counts.items())
                block["rough"] = block.get("rough") or any(n < sizes[k] for k, n in counts.items())
            block.setdefault("whole", {})[key] = own[block["path"]], totals[block["path"]]


def mark_sram(drawings: Sequence[Drawing], rows: Sequence[Mapping[str, Any]]) -> None:
    """Give each item the most SRAM that is in use while it runs."""
    peaks = _by_layer(rows, "sram_bytes")
    for item, layers in _layers_within(drawings):
        if found := [peaks[layer] for layer in layers if layer in peaks]:
            item["sram"] = max(found)


def mark_widths(drawings: Sequence[Drawing], widths: Mapping[Layer, Widths]) -> None:
    @cache
    def text(layers: frozenset[Layer]) -> str:
        return str(Widths.joined(widths[layer] for layer in layers if layer in widths))

    for item, layers in _layers_within(drawings):
        item["widths"] = text(frozenset(layers)) or None


def mark_refusals(drawings: Sequence[Drawing]) -> None:
    """Count the refused operators in each block, delegate, branch and loop."""
    # A drawing comes before those that its boxes open.
    totals: Counter[int] = Counter()
    for number, drawing in reversed(list(enumerate(drawings))):
        for box in (item for item in drawing.items if "op" in item):
            box["refused"] = sum(totals[inner] for _, inner in box.get("opens", ())) or None
            if count := (box["refused"] or 0) + bool(box.get("fault")):
                totals[number] += count
                for block in map(drawing.items.__getitem__, enclosing(drawing.items, box)):
                    block["refused"] = block.get("refused", 0) + count


def _by_layer(rows: Sequence[Mapping[str, Any]], column: str) -> dict[Layer, int]:
    return {(row["delegate"], row["name"]): row[column] for row in rows}


def _layers_within(drawings: Sequence[Drawing]) -> Iterator[tuple[Item, set[Layer]]]:
    by_file: dict[int | None, set[Layer]] = defaultdict(set)
    for drawing in drawings:
        within: dict[int, set[Layer]] = defaultdict(set)
        for position, box in enumerate(drawing.items):
            if name := box.get("layer"):
                by_file[drawing.file].add((drawing.file, name))
                for index in (position, *enclosing(drawing.items, box)):
                    within[index].add((drawing.file, name))
        yield from ((drawing.items[index], layers) for index, layers in within.items())
    yield from ((box, by_file[box["delegate"]]) for box in drawings[0].items if "delegate" in box)
