"""All that the page shows of one file or variant: its drawings, and the rows that lead into them.

A row's `at` is the position of a drawing, and of an item in it. It is None for a row with no place
to go, as in a TOSA 0.80 file, which does not record where its operators came from.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tosa_ref import Node, Op
from tosakit.inspection.program import InspectedProgram, cost_unit, module_totals
from tosakit.inspection.report import figures
from tosakit.inspection.report.crossings import join_delegates, join_inner_graphs
from tosakit.inspection.report.drawing import Drawing, Place, file_drawings, program_drawing
from tosakit.inspection.report.folding import Item, enclosing
from tosakit.inspection.report.memory_view import memory_view
from tosakit.inspection.rows import (
    UNITS,
    accuracy_rows,
    file_rows,
    memory_rows,
    program_rows,
    unusual_widths,
    why_no_errors,
    why_no_memory,
)
from tosakit.inspection.summary import Inspected
from tosakit.runtime.fallbacks import place_text

# Of the boxes that one PyTorch node became, those of these families are its real work.
_CHIEF_FAMILIES = ("product", "reduce", "math", "convert", "move", "port")


def file_view(file: Inspected) -> dict[str, Any]:
    view = _View([file], {}, 0)
    figures.mark_widths(view.drawings, {(0, name): own for name, own in file.widths.items()})
    return view.shown([layer | {"delegate": 0} for layer in file.summary["layers"]])


def program_view(program: InspectedProgram) -> dict[str, Any]:
    summary = program.summary
    has_overview = bool(summary["fallbacks"]) or len(program.files) != 1
    view = _View(program.files, program.classes, first=int(has_overview))
    hosted: dict[int, Place] = {}
    if has_overview:
        view.drawings[0] = overview = program_drawing(program, view.entries)
        join_delegates(view.drawings, program.saved, view.entries)
        view.delegate_boxes = {b["delegate"]: [b] for b in overview.items if "delegate" in b}
        hosted = {b["fallback"]: (0, i) for i, b in enumerate(overview.items) if "fallback" in b}
    errors = [
        row | {"at": view.mark_error(row), "kind": program.classes.get(row["name"])}
        for row in summary["errors"]
    ]
    figures.mark_widths(view.drawings, program.widths)
    if memory := summary["memory"]:
        assert program.timeline
        figures.mark_sram(view.drawings, memory["layers"])
        figures.mark_sums(view.drawings, "flash", memory["layers"], "flash_bytes")
        memory = memory_view(program.timeline, memory, view.owner) | {"rows": memory_rows(memory)}
    return view.shown(summary["layers"]) | {
        "memory": memory,
        "whyNoMemory": why_no_memory(program),
        "whyNoErrors": why_no_errors(program),
        "devices": [
            {key: program.devices[position][key] for key in ("name", "role")}
            for position in program.saved.delegate_devices
        ],
        "program": [("target", summary["target"]), *program_rows(program)],
        "accuracy": accuracy_rows(program),
        "widths": [
            {"name": name, "delegate": delegate, "text": text, "at": view.layer(name, delegate)}
            for name, delegate, text in unusual_widths(program)
        ],
        "errors": errors,
        "fallbacks": [
            row | {"place": place_text(row["file"], row["line"]), "at": hosted.get(index)}
            for index, row in enumerate(summary["fallbacks"])
        ],
    }


class _View:
    """The drawings of some files, numbered from `first`, and ways to find things in them."""

    def __init__(self, files: Sequence[Inspected], classes: Mapping[str, str], first: int) -> None:
        self.files, self.classes = files, classes
        self.drawings = [Drawing("", [])] * first
        self.delegate_boxes: dict[int | None, list[Item]] = {}
        """Each file's box in the program's own drawing, if there is one."""
        self._layers: dict[tuple[str, int | None], Place | None] = {}
        self.entries: list[int] = []
        """The position of each file's first drawing."""
        for index, file in enumerate(files):
            self.entries.append(len(self.drawings))
            self.drawings += file_drawings(file, index, classes, len(self.drawings))
        join_inner_graphs(self.drawings)
        self._named: dict[tuple[str, str], list[Place]] = defaultdict(list)
        for number, drawing in enumerate(self.drawings):
            for index, item in enumerate(drawing.items):
                keys = [(kind, item.get(kind) or "") for kind in ("path", "layer")]
                if item.get("op") in (Op.INPUT, Op.VARIABLE_READ):
                    keys.append(("input", item["facts"].get("variable", item["label"])))
                if item.get("op") == "OUTPUT":
                    keys.append(("output", item["label"]))
                for node, _, module, _ in item.get("origins", ()):
                    keys += [("node", node), ("module", module)]
                for key in dict.fromkeys(key for key in keys if key[1]):
                    self._named[key].append((number, index))

    def _item(self, place: Place) -> Item:
        return self.drawings[place[0]].items[place[1]]

    def _find(self, name: str, file: int | None, *kinds: str) -> list[Place]:
        """The items of a file that have a name, by the first of these kinds that gives any."""
        for kind in kinds:
            places = self._named.get((kind, name), ())
            if found := [at for at in places if file in (None, self.drawings[at[0]].file)]:
                return found
        return []

    def _chief(self, places: list[Place], node: str = "") -> Place | None:
        def rank(place: Place) -> tuple[bool, int, bool]:
            item = self._item(place)
            # A box also lists the nodes that were folded into it, after its own.
            is_own = bool(item.get("origins")) and item["origins"][0][0] == node
            family = _CHIEF_FAMILIES.index(item.get("family", "product"))
            # A function's table is where it rounds. The steps around it only index that table.
            return not is_own, family, item.get("op") != "TABLE"

        return min(places, key=rank, default=None)

    def layer(self, name: str, file: int | None = None) -> Place | None:
        if (name, file) not in self._layers:
            places = self._find(name, file, "path", "layer", "module", "node", "input")
            self._layers[name, file] = self._chief(places)
        return self._layers[name, file]

    def owner(self, name: str, file: int | None, kind: str) -> Place | None:
        """The place of what owns some memory. A tensor between delegates has its port's name."""
        if kind in ("input", "state"):
            return self._chief(self._find(name, None, "input", "output"))
        return self.layer(name, file) or self._chief(self._find(name, None, "output"))

    def mark_error(self, row: dict[str, Any]) -> Place | None:
        """Give a row's figure to the operators that cause it, and to the blocks around them."""
        file, node = row.get("delegate"), row.get("node", "")
        if row["op"] == "input":
            places = self._find(row["name"], file, "input")
        else:
            places = self._find(node, file, "node")
            places = places or self._find(row["name"], file, "layer", "module", "node")
        if not (chief := self._chief(places, node)):
            return None
        items, box = self.drawings[chief[0]].items, self._item(chief)
        if isinstance(sqnr := row["effect"], int | float):
            delegates = self.delegate_boxes.get(file, ())
            for item in (box, *(items[i] for i in enclosing(items, box)), *delegates):
                item["sqnr"] = min(item.get("sqnr", sqnr), sqnr)
        return chief

    def _box_of(self, node: Node | None) -> Place | None:
        places = ((i, d.boxes[node]) for i, d in enumerate(self.drawings) if node in d.boxes)
        return next(places, None)

    def _alerts(self, file: Inspected, index: int) -> list[dict[str, Any]]:
        alerts: list[dict[str, Any]]
        alerts = [{"text": f"Warning: {text}", "at": None} for text in file.summary["warnings"]]
        if fault := file.file.fault:
            boxes = enumerate(self.drawings[self.entries[index]].items)
            at = next(((self.entries[index], i) for i, box in boxes if box.get("fault")), None)
            alerts.insert(0, {"text": f"Invalid: {fault.message}", "at": at})
        return alerts

    def shown(self, layers: list[dict[str, Any]]) -> dict[str, Any]:
        unit = cost_unit(layers)
        figures.mark_sums(self.drawings, "cost", layers, unit)
        figures.mark_refusals(self.drawings)
        totals = module_totals(layers, unit)[1]
        return {
            "drawings": [
                {"title": d.title, "file": d.file, "items": list(map(_compact, d.items))}
                for d in self.drawings
            ],
            "files": [
                {key: file.summary[key] for key in ("file", "inputs", "outputs", "operators")}
                | {"partial": file.summary["partial"], "drawing": entry}
                | {"rows": [("version", file.summary["version"]), *file_rows(file)]}
                for file, entry in zip(self.files, self.entries)
            ],
            "alerts": [a for i, file in enumerate(self.files) for a in self._alerts(file, i)],
            "checkedFor": next((str(file.target) for file in self.files if file.target), None),
            "objections": [
                {"text": text, "at": self._box_of(node)}
                for file in self.files
                for text, node in file.objections
            ],
            "unit": UNITS[unit],
            "costs": [
                {
                    "name": row["name"],
                    "kind": self.classes.get(row["name"], ""),
                    "delegate": row["delegate"],
                    "cost": row[unit],
                    "total": totals[row["name"]],
                    "at": self.layer(row["name"], row["delegate"]),
                }
                for row in layers
            ],
        }


def _compact(item: Item) -> Item:
    """An item without its empty fields, which would be much of a large page."""
    return {key: value for key, value in item.items() if value not in (None, [], {})}
