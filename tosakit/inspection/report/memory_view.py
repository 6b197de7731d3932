"""What the page needs to draw SRAM over a run, and to list what lies there at each step."""

from collections.abc import Callable, Mapping
from typing import Any

from tosakit.backends.memory_plan import Allocation
from tosakit.inspection.memory_figures import live_figures
from tosakit.inspection.report.drawing import Place
from tosakit.inspection.timeline import Timeline

# Listing everything at every step would be most of a large page. The peak's list is whole.
_LISTED_PER_STEP = 12


def memory_view(
    timeline: Timeline,
    figures: Mapping[str, Any],
    find: Callable[[str, int | None, str], Place | None],
) -> dict[str, Any]:
    """`find` gives the place of a name in a delegate, if that is a layer or else of this kind."""
    positions: dict[Allocation, int] = {}
    tensors: list[dict[str, Any]] = []
    steps = []
    for index, step in enumerate(figures["steps"]):
        listed = timeline.live_at(index)[: None if index == timeline.peak else _LISTED_PER_STEP]
        for live in listed:
            if live.allocation not in positions:
                positions[live.allocation] = len(tensors)
                own = live_figures(timeline, live)
                shown = {key: own[key] for key in ("owner", "kind", "type", "size_bytes")}
                tensors.append(shown | {"at": find(own["owner"], own["delegate"], own["kind"])})
        at = find(step["layers"][0], step["delegate"], "result")
        steps.append(step | {"at": at, "live": [[positions[a], size] for a, size in listed]})
    return {
        "footprint": figures["footprint"],
        "budget": figures["budget"],
        "peak": timeline.peak,
        "steps": steps,
        "tensors": tensors,
        "layers": [
            row | {"at": find(row["name"], row["delegate"], "result")} for row in figures["layers"]
        ],
    }
