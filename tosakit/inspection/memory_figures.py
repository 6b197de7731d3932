"""A timeline's figures as plain data, for the JSON, the terminal and the page. Needs no torch."""

from collections.abc import Mapping
from typing import Any

from tosakit.inspection.timeline import Live, Timeline


def memory_figures(timeline: Timeline, budget: Mapping[str, int]) -> dict[str, Any]:
    peaks, peak = timeline.layer_peaks(), timeline.peak
    layers = [
        {"name": name, "delegate": delegate, "sram_bytes": peaks[delegate, name]}
        | {"flash_bytes": flash.get(name, 0)}
        for delegate, flash in enumerate(timeline.constant_bytes)
        for name in dict.fromkeys([*(n for d, n in peaks if d == delegate), *flash])
    ]
    return {
        "footprint": timeline.footprint,
        "budget": dict(budget),
        "peak": {
            "step": peak,
            "sram_bytes": timeline.sram_bytes[peak],
            "live": [live_figures(timeline, live) for live in timeline.live_at(peak)],
        },
        "steps": [
            {"delegate": delegate, "layers": list(names), "sram_bytes": size}
            for (delegate, names), size in zip(timeline.steps, timeline.sram_bytes)
        ],
        "layers": layers,
    }


def live_figures(timeline: Timeline, live: Live) -> dict[str, Any]:
    own = live.allocation
    return {
        "owner": own.owner,
        "delegate": timeline.steps[own.first].delegate if own.block != "lasting" else None,
        "kind": own.kind,
        "type": own.type,
        "bytes": live.bytes,
        "size_bytes": own.size_bytes,
        "first_step": own.first,
        "last_step": own.last,
    }
