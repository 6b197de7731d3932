"""Places boxes and routes edges with Graphviz's dot, which sees only numbers, never names."""

import io
import json
from contextlib import redirect_stderr
from typing import Any, TypeAlias

import pygraphviz

Box: TypeAlias = dict[str, Any]

_WIDTH, _HEIGHT, _POINTS_PER_INCH = 288, 44, 72
# dot gives an edge a hidden node in each row that it crosses, so long edges cost most of its time.
_LONGEST_EDGE = 48
_QUICK_FROM = 600


def laid_out(boxes: list[Box]) -> dict[str, Any]:
    """The boxes with their centres, and the curves between them. Operands come before readers."""
    effort = {"nslimit": 2, "mclimit": 0.3} if len(boxes) > _QUICK_FROM else {}
    graph = pygraphviz.AGraph(directed=True, ranksep=0.3, nodesep=0.3, **effort)
    size = {"width": _WIDTH / _POINTS_PER_INCH, "height": _HEIGHT / _POINTS_PER_INCH}
    graph.node_attr.update(shape="box", label="", fixedsize=True, **size)
    graph.edge_attr.update(arrowhead="none")
    graph.add_nodes_from(range(len(boxes)))
    graph.add_edges_from(_short_edges(boxes))
    with redirect_stderr(io.StringIO()):  # pygraphviz warns of any graph above 1,000 nodes.
        placed = json.loads(graph.draw(format="json0", prog="dot"))
    _, _, width, height = map(float, placed["bb"].split(","))

    def point(text: str) -> list[int]:
        x, y = map(float, text.split(","))
        return [round(x), round(height - y)]

    return {
        "size": [width, height],
        "box": [_WIDTH, _HEIGHT],
        "boxes": [{**b, "at": point(o["pos"])} for b, o in zip(boxes, placed.get("objects", ()))],
        "edges": [
            [edge["tail"], edge["head"], [point(text) for text in edge["pos"].split()]]
            for edge in placed.get("edges", ())
            if "pos" in edge
        ],
    }


def _short_edges(boxes: list[Box]) -> list[tuple[int, int]]:
    """All edges but those that run far past their source's first reader, as a mask's do."""
    rows: list[int] = []
    first_read: dict[int, int] = {}
    for box in boxes:
        rows.append(max((rows[source] + 1 for source in box["reads"]), default=0))
        for source in box["reads"]:
            first_read[source] = min(first_read.get(source, rows[-1]), rows[-1])
    return [
        (source, reader)
        for reader, box in enumerate(boxes)
        for source in dict.fromkeys(box["reads"])
        if rows[reader] - first_read[source] <= _LONGEST_EDGE
    ]
