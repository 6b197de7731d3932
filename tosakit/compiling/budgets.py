"""Holds a program to its target's budgets for SRAM and flash."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from quantizer.planning.widening import Widened, name_of
from quantizer.search.estimating import widenings_behind
from quantizer.search.fitting import Crowding
from tosa_ref.ir.text import layer_of, modules_of
from tosakit.backends import BuildError, Target
from tosakit.backends.budget import Budget
from tosakit.compiling.linking import program_of
from tosakit.compiling.stages import Finished, Shape
from tosakit.inspection.memory import timelines
from tosakit.inspection.timeline import Timeline

_MAX_REBUILDS = 2
_NAMED_IN_ERROR = 4
_NEGLIGIBLE_SHARE = 0.03


class Usage:
    """The memory that a built program takes."""

    def __init__(self, built: Finished) -> None:
        self.built, self._budget = built, built.source.target.budget
        self._timelines = timelines(program_of(built, keeps_regions=False).contents)
        every = list(self._timelines.values())
        # If C cannot hold the program there is no footprint, and only the delegates count.
        self.sizes = every[0].footprint or {
            "sram_bytes": max(max(own.sram_bytes, default=0) for own in every),
            "flash_bytes": sum(sum(by.values()) for own in every for by in own.constant_bytes),
        }

    def excess(self, memory: str) -> float:
        return self.sizes[memory] - self._budget.get(memory, math.inf)

    @property
    def fits(self) -> bool:
        return all(self.excess(memory) <= 0 for memory in self._budget)

    @property
    def excess_constant_bytes(self) -> float:
        return self.excess(self._tightest_for_constants)

    def is_worth_saving(self, constant_bytes: float) -> bool:
        """Whether saving this much of the weights would make a difference to their memory."""
        return constant_bytes > _NEGLIGIBLE_SHARE * self.sizes[self._tightest_for_constants]

    @property
    def _tightest_for_constants(self) -> str:
        allocations = (a for own in self._timelines.values() for a in own.allocations)
        in_sram = any((a.kind, a.block) == ("weights", "lasting") for a in allocations)
        return max(["flash_bytes", *["sram_bytes"] * in_sram], key=self.excess)

    @cached_property
    def crowded(self) -> list[Crowding]:
        shapes = zip(self.built.shapes, self._timelines.values())
        found = [moment for shape, own in shapes for moment in self._crowded(shape, own)]
        return sorted(found, key=lambda moment: -moment.excess_bytes)

    def _crowded(self, shape: Shape, timeline: Timeline) -> Iterator[Crowding]:
        if self.excess("sram_bytes") <= 0:
            return
        causes, peak = _widenings_by_layer(shape), max(self._fullest.sram_bytes)
        for step, size in enumerate(timeline.sram_bytes):
            # The gaps between tensors count only at the peak, as they move with every layout.
            needed = self.sizes["sram_bytes"] if size == peak else size
            if (excess := needed - self._budget["sram_bytes"]) > 0:
                yield Crowding(excess, _freed_at(timeline, step, causes))

    @property
    def _fullest(self) -> Timeline:
        return max(self._timelines.values(), key=lambda own: max(own.sram_bytes, default=0))

    def why_not(self) -> str:
        reasons = [
            f"{budget:,} bytes of {name}: the least that would do is {self.sizes[memory]:,} bytes "
            f"({memory}={self.sizes[memory]}). {cause()}"
            for memory, name, cause in (
                ("sram_bytes", "SRAM", self._peak),
                ("flash_bytes", "flash", self._largest_constants),
            )
            if (budget := self._budget.get(memory)) and self.excess(memory) > 0
        ]
        return "the model does not fit in " + "\nNor does it fit in ".join(reasons)

    def _peak(self) -> str:
        timeline, held = self._fullest, Counter[str]()
        for allocation, size in timeline.live_at(timeline.peak):
            held[f"the {allocation.kind} of {allocation.owner!r}"] += size
        layers = ", ".join(map(repr, timeline.steps[timeline.peak].layers))
        return f"The peak is at {layers}, where it holds {_largest(held)}"

    def _largest_constants(self) -> str:
        by_delegate = (by for own in self._timelines.values() for by in own.constant_bytes)
        sizes = sum(map(Counter, by_delegate), Counter[str]())
        return f"The largest layers are {_largest(Counter({repr(k): n for k, n in sizes.items()}))}"


def built_to_fit(finished: Finished, build: Callable[[Finished], Finished]) -> Usage:
    """Build a program. Its delegates get less SRAM if the rest of it needs some too."""
    usage = Usage(build(finished))
    allowed = finished.source.target.budget.get("sram_bytes", 0)
    for turn in range(_MAX_REBUILDS + 1):
        excess, largest = usage.excess("sram_bytes"), _largest_build(usage.built)
        # A build that is over its allowance is already as small as it can be.
        if excess <= 0 or not 0 < largest <= allowed:
            break
        allowed = max(largest - int(excess), 1) if turn < _MAX_REBUILDS else 1
        usage = Usage(build(_with_budget(finished, sram_bytes=allowed)))
    return usage


def refusal(usage: Usage, build: Callable[[Finished], Finished]) -> BuildError:
    """The error for a program that is as small as it gets, and still does not fit."""
    if usage.excess("flash_bytes") > 0:
        # A build stops early once it is far over, and the error must give the final figure.
        usage = built_to_fit(_with_budget(usage.built, flash_bytes=None), build)
    return usage.built.source.target.backend.error(usage.why_not())


def _largest_build(built: Finished) -> int:
    """The most SRAM that a device's own compiler has laid out, or 0 if none did."""
    pairs = (pair for shape in built.shapes for pair in zip(shape.parts, shape.builds))
    estimates = filter(None, (part.target.backend.estimates(build) for part, build in pairs))
    return max((own.figures.get("sram_bytes", 0) for own in estimates), default=0)


def _with_budget(finished: Finished, **limits: Any) -> Finished:
    """The same model, whose delegates are built to other limits."""

    def limited(target: Target) -> Target:
        if not isinstance(target.backend, Budget):
            return target
        return replace(target, backend=replace(target.backend, **limits))

    shapes = (
        replace(shape, parts=tuple(replace(p, target=limited(p.target)) for p in shape.parts))
        for shape in finished.shapes
    )
    return replace(finished, shapes=tuple(shapes))


def _widenings_by_layer(shape: Shape) -> dict[str, Widened]:
    """The widenings that give each layer's results, or each input, more than 8 bits."""
    causes: dict[str, Widened] = defaultdict(frozenset)
    for region in shape.quantized:
        modules = modules_of(region.source)
        for node in filter(name_of, region.tensors):
            layer = layer_of(node, modules) if node.inputs else node.name
            causes[layer] |= widenings_behind(region.plan, node)
    return causes


def _freed_at(timeline: Timeline, step: int, causes: dict[str, Widened]) -> Counter[Widened]:
    """The bytes that giving up each set of widenings would free, by halving its live tensors."""
    freed: Counter[Widened] = Counter()
    for allocation, size in timeline.live_at(step):
        is_wide = not allocation.type.startswith("int8") and allocation.kind != "weights"
        if is_wide and causes[allocation.owner]:
            freed[causes[allocation.owner]] += size // 2
    return freed


def _largest(sizes: Counter[str]) -> str:
    return ", ".join(
        f"{name} ({size:,} bytes)" for name, size in sizes.most_common(_NAMED_IN_ERROR)
    )
