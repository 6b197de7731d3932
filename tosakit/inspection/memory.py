"""A program's use of memory over one run, as the C lays it out."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tosakit.backends import Firmware
from tosakit.backends.build import Memory
from tosakit.backends.memory_plan import PORTS, Allocation, Kind, MemoryPlan
from tosakit.codegen import Constants
from tosakit.deploy import DeployError
from tosakit.deploy.c.arena import COPY_IN, COPY_OUT, MOMENTS, RUN, buffer_lifetimes
from tosakit.deploy.c.bundle import FORM, Bundle, Function
from tosakit.deploy.c.footprint import Footprint
from tosakit.deploy.c.processor import with_processor_code
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.methods import linked, methods_of, require_wholly_delegated
from tosakit.deploy.plan import Buffer
from tosakit.inspection.timeline import Step, Timeline
from tosakit.runtime.contents import Contents

_TOTALS = ("sram_bytes", "flash_bytes", "dram_bytes")
# What stays in SRAM between runs: its owner, its kind, its type and its size.
_Lasting = tuple[str, Kind, str, int]


def timelines(program: Contents) -> dict[str, Timeline]:
    """A timeline for each method: "forward", and then each variant by its name.

    If C cannot hold the program, as when operators stay on the host, the timelines have only each
    delegate's own memory, and no footprint.
    """
    methods = methods_of(program)
    try:
        require_wholly_delegated(methods.values(), FORM)
        bundle = Bundle.of("net", linked(methods))
    except DeployError:
        return {name: _of_delegates_alone(method) for name, method in methods.items()}
    footprint = Footprint.of(bundle)
    totals = {name: getattr(footprint, name) for name in _TOTALS}
    lasting: list[_Lasting]
    lasting = [(b.name, "state", _type(b), size_bytes(b.form)) for b in bundle.lasting]
    if footprint.copied_bytes and bundle.memories["constants"] == "SRAM":
        lasting.append(("all layers", "weights", "", footprint.copied_bytes))
    return {
        function.variant: replace(
            _of_function(function, bundle.memories, lasting), footprint=totals
        )
        for function in bundle.functions
    }


def device_timelines(program: Contents) -> list[Timeline]:
    """The example's and then each variant's, or none unless the program is for a microcontroller.

    Plain TOSA can become C too, but that may take long, and tells little of another device.
    """
    runs_as_firmware = (
        target.backend.is_processor or method.build_of(index).for_firmware() is not None
        for method in (program, *program.variants.values())
        for index, target in enumerate(method.delegate_targets)
    )
    if program.delegates and all(runs_as_firmware):
        with suppress(DeployError):
            return list(timelines(program).values())
    return []


class _Run:
    """Joins the delegates' plans into one timeline."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.allocations: list[Allocation] = []
        self.constant_bytes: list[Mapping[str, int]] = []

    def add(self, delegate: int, plan: MemoryPlan, memories: Mapping[str, Memory]) -> None:
        start = len(self.steps)
        self.steps += [Step(delegate, layers) for layers in plan.steps]
        self.constant_bytes.append(plan.constant_bytes)
        self.allocations += [
            own._replace(first=start + own.first, last=start + own.last)
            for own in plan.allocations
            if memories.get(own.block, "SRAM") == "SRAM"
        ]

    def timeline(self) -> Timeline:
        return Timeline(self.steps, self.allocations, self.constant_bytes)


def _of_delegates_alone(method: Contents) -> Timeline:
    run = _Run()
    method = with_processor_code(method, Constants("net"), map(str, range(len(method.builds))))
    for index, target in enumerate(method.delegate_targets):
        build, driver = method.build_of(index), target.backend.driver(method.builds[index])
        plan = build.memory_plan() or _undivided(build.for_firmware())
        run.add(index, plan, driver.memories if driver else {})
    return run.timeline()


def _of_function(
    function: Function,
    memories: Mapping[str, Memory],
    lasting: Iterable[_Lasting],
) -> Timeline:
    run, contents = _Run(), function.method.contents
    lifetimes = buffer_lifetimes(function.method, function.steps)
    # The moment of the C function in which each step of the timeline lies.
    moments: list[int] = []
    copied: list[Allocation] = []

    def copy(moment: int, buffers: Sequence[Buffer] = (), offsets: Sequence[int] = ()) -> None:
        now = len(run.steps)
        run.steps.append(Step(None, (PORTS,)))
        moments.append(moment)
        for buffer, offset in zip(buffers, offsets):
            copied.append(_allocation(buffer, "input", offset, now, now))

    for at, step in enumerate(function.steps):
        if step.delegate is None:
            copy(at * MOMENTS + RUN)
            continue
        code = function.firmware[step.delegate]
        inputs, outputs = ([slot.offset for slot in side] for side in (code.inputs, code.outputs))
        if _moves(function, step.operands, inputs):
            copy(at * MOMENTS + COPY_IN, step.operands, inputs)
        plan = contents.build_of(step.delegate).memory_plan() or _undivided(code)
        run.add(step.delegate, plan, memories)
        moments += [at * MOMENTS + RUN] * len(plan.steps)
        if _moves(function, step.results, outputs):
            copy(at * MOMENTS + COPY_OUT, step.results, outputs)

    if memories["arena"] == "SRAM":
        run.allocations += copied
        for buffer, (born, dies) in lifetimes.items():
            if during := [i for i, moment in enumerate(moments) if born <= moment <= dies]:
                kind: Kind = "input" if buffer in function.method.inputs else "result"
                place = function.offsets[buffer], during[0], during[-1]
                run.allocations.append(_allocation(buffer, kind, *place))
    offset = 0
    for name, kind, type_, size in lasting:
        always = 0, len(run.steps) - 1
        run.allocations.append(Allocation(name, kind, type_, offset, size, *always, "lasting"))
        offset += size
    return run.timeline()


def _moves(function: Function, buffers: Sequence[Buffer], offsets: Sequence[int]) -> bool:
    """Whether any of a delegate's ports is copied within the arena, so that it is there twice."""
    return any(function.offsets.get(b, offset) != offset for b, offset in zip(buffers, offsets))


def _allocation(buffer: Buffer, kind: Kind, offset: int, first: int, last: int) -> Allocation:
    size = size_bytes(buffer.form)
    return Allocation(buffer.name, kind, _type(buffer), offset, size, first, last)


def _type(buffer: Buffer) -> str:
    return f"{buffer.form.dtype}[{', '.join(map(str, buffer.form.shape))}]"


def _undivided(code: Firmware | None) -> MemoryPlan:
    """The plan of a build that tells only its sizes, if even those."""
    whole = "(whole delegate)"
    if code is None:
        return MemoryPlan([[whole]], [], {})
    sizes = {"arena": code.arena_bytes, "fast_arena": code.fast_arena_bytes}
    blocks = [Allocation(whole, "scratch", "", 0, size, 0, 0, name) for name, size in sizes.items()]
    return MemoryPlan([[whole]], blocks, {whole: code.constant_bytes})
