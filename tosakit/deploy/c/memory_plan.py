"""Gives the buffers of generated C to the layers that they serve."""

from bisect import bisect_left, bisect_right
from collections import Counter

from tosa_ref import Graph
from tosa_ref.ir.text import layer_of, modules_of
from tosa_ref.spec.verifier import byte_size
from tosakit.backends.memory_plan import PORTS, Allocation, Kind, MemoryPlan
from tosakit.codegen import Generated
from tosakit.codegen.arena import lifetimes


def memory_plan(graph: Graph, code: Generated) -> MemoryPlan:
    modules = modules_of(graph)
    # A graph that only hands its inputs on has no calls, but they lie in its arena all the same.
    calls = [time for time, step in enumerate(code.steps) if step.nodes] or [0]
    steps = tuple(
        tuple(dict.fromkeys(layer_of(n, modules) for n in code.steps[time].nodes if n.origins))
        or (PORTS,)
        for time in calls
    )
    constant_bytes: Counter[str] = Counter()
    for time, layers in zip(calls, steps):
        constant_bytes[layers[0]] += code.steps[time].constant_bytes

    given: list[tuple[str, Kind, str]] = [(name, "state", "") for name in code.variables]
    given += [(node.name, "input", str(node.type)) for node in graph.read_inputs]
    labels = dict(zip(code.steps[0].use.buffers, given, strict=True))
    starts, ends = lifetimes([step.use for step in code.steps])
    allocations = []
    for buffer, offset in code.offsets.items():
        first, last = bisect_left(calls, starts[buffer]), bisect_right(calls, ends[buffer]) - 1
        if first > last:
            continue
        if buffer in labels:
            label = labels[buffer]
        elif starts[buffer] == ends[buffer]:
            label = steps[first][0], "scratch", ""
        else:
            nodes = (node for node in code.steps[calls[first]].nodes[::-1] if node.results is None)
            types = (str(node.type) for node in nodes if byte_size(node) == buffer.size_bytes)
            label = steps[first][-1], "result", next(types, "")
        allocations.append(Allocation(*label, offset, buffer.size_bytes, first, last))
    return MemoryPlan(steps, tuple(allocations), dict(constant_bytes))
