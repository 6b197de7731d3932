"""All that the page shows of one file or variant: its drawings, and the rows that lead into them.

A row's `at` is the position of a drawing, and of an item in it. It is None for a row with no place
to go, as in a TOSA 0.80 file, which does not record where its operators came from.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tosa_ref import Node, Op
from tosakit.inspection.program import InspectedProgram, cost_unit
from tosakit.inspection.report.drawing import Drawing, file_drawings, program_drawing
from tosakit.inspection.report.folding import Item, enclosing
from tosakit.inspection.rows import UNITS, accuracy_rows, file_rows, program_rows
from tosakit.inspection.summary import Inspected
from tosakit.runtime.fallbacks import place_text

Place: TypeAlias = tuple[int, int]

# Of the boxes that one PyTorch node became, those of these families are its real work.
_CHIEF_FAMILIES = ("product", "reduce", "math", "convert", "move", "port")


def file_view(file: Inspected) -> dict[str, Any]:
    view = _View([file], {}, 0)
    return view.shown([layer | {"delegate": 0} for layer in file.summary["layers"]])


def program_view(program: InspectedProgram) -> dict[str, Any]:
    summary = program.summary
    has_overview = bool(summary["fallbacks"]) or len(program.files) != 1
    view = _View(program.files, program.classes, first=int(has_overview))
    hosted: dict[int, Place] = {}
    if has_overview:
        view.drawings[0] = overview = program_drawing(program.saved, view.entries)
        hosted = {b["fallback"]: (0, i) for i, b in enumerate(overview.items) if "fallback" in b}
    errors = [
        row | {"at": view.mark_error(row), "kind": program.classes.get(row["name"])}
        for row in summary["errors"]
    ]
    return view.shown(summary["layers"]) | {
        "program": [("target", summary["target"]), *program_rows(program)],
        "accuracy": accuracy_rows(program),
        "widened": [{"text": str(w), "at": view.layer(w.name)} for w in program.widened],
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
        self.entries: list[int] = []
        """The position of each file's first drawing."""
        for index, file in enumerate(files):
            self.entries.append(len(self.drawings))
            self.drawings += file_drawings(file, index, classes, len(self.drawings))
        self._named: dict[tuple[str, str], list[Place]] = defaultdict(list)
        for number, drawing in enumerate(self.drawings):
            for index, item in enumerate(drawing.items):
                keys = [(kind, item.get(kind) or "") for kind in ("path", "layer")]
                if item.get("op") in (Op.INPUT, Op.VARIABLE_READ):
                    keys.append(("input", item["facts"].get("variable", item["label"])))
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
        return self._chief(self._find(name, file, "path", "layer", "module", "node", "input"))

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
            delegates = (b for b in self.drawings[0].items if b.get("delegate", -1) == file)
            for item in (box, *(items[i] for i in enclosing(items, box)), *delegates):
                item["sqnr"] = min(item.get("sqnr", sqnr), sqnr)
        return chief

    def _mark_costs(self, layers: list[dict[str, Any]], unit: str) -> None:
        """Give each item its `cost`. Cycles are known only by layer, so a box gets its layer's."""
        costs = {(row["delegate"], row["name"]): row[unit] for row in layers}
        sizes = Counter((d.file, box.get("layer")) for d in self.drawings for box in d.items)
        for drawing in self.drawings:
            inside: dict[int, Counter[Any]] = defaultdict(Counter)
            for box in drawing.items:
                layer = drawing.file, box.get("layer")
                if "delegate" in box:
                    box["cost"] = sum(c for (i, _), c in costs.items() if i == box["delegate"])
                elif layer in costs:
                    box["cost"] = costs[layer] if unit == "cycles" else box["macs"]
                    for index in enclosing(drawing.items, box):
                        block = drawing.items[index]
                        share = box["cost"] / sizes[layer] if unit == "cycles" else box["cost"]
                        block["cost"] = block.get("cost", 0) + share
                        inside[index][layer] += 1
            for index, counts in inside.items() if unit == "cycles" else ():
                drawing.items[index]["rough"] = any(n < sizes[key] for key, n in counts.items())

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
        self._mark_costs(layers, unit)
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
                    "cost": row[unit],
                    "at": self.layer(row["name"], row["delegate"]),
                }
                for row in layers
            ],
        }


def _compact(item: Item) -> Item:
    """An item without its empty fields, which would be much of a large page."""
    return {key: value for key, value in item.items() if value not in (None, [], {})}
