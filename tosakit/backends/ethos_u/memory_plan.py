"""Gives Vela's allocations to the layers that they serve."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence

from tosa_ref import Graph, Node, Op
from tosa_ref.ir.text import layer_of, modules_of
from tosakit.backends.ethos_u.vela import Placement, Step, VelaOutput
from tosakit.backends.memory_plan import PORTS, Allocation, Kind, MemoryPlan


def step_layers(graph: Graph, steps: Sequence[Step]) -> list[str]:
    """The layer of each step. `graph` is the file that Vela compiled, as it was read."""
    modules = modules_of(graph)
    # A graph that was read lists all of its file's operators as effects.
    nodes = (None if step.operator is None else graph.effects[step.operator] for step in steps)
    return [layer_of(node, modules) if node and node.origins else PORTS for node in nodes]


def memory_plan(graph: Graph, output: VelaOutput) -> MemoryPlan:
    layers_by_time: dict[int, dict[str, None]] = defaultdict(dict)
    constant_bytes: Counter[str] = Counter()
    for step, layer in zip(output.steps, step_layers(graph, output.steps)):
        layers_by_time[step.time][layer] = None
        constant_bytes[layer] += step.command_bytes
    times = sorted(layers_by_time)
    steps = tuple(tuple(layers_by_time[time]) for time in times) or ((PORTS,),)
    nodes, modules = {node.name: node for node in graph.nodes}, modules_of(graph)

    def step_at(time: int) -> int:
        """An operation takes two ticks, and weights may start to load in the second."""
        return max(bisect_left(times, time + 1) - 1, 0)

    allocations, counted = [], set[int]()
    for placed in output.placements:
        node, first, last = nodes.get(placed.name), step_at(placed.start), step_at(placed.end)
        if placed.block == "constants":
            readers = (layer_of(user, modules) for user in (graph.users[node] if node else ()))
            reader = next((name for name in readers if name in steps[first]), steps[first][0])
            # Vela stores equal constants at one address.
            constant_bytes[reader] += placed.size_bytes * (placed.offset not in counted)
            counted.add(placed.offset)
            continue
        kind, owner = _kind(placed, node), steps[first][0]
        if kind == "weights":
            owner = steps[last][0]
        elif node and (kind == "input" or node.origins):
            owner = node.name if kind == "input" else layer_of(node, modules)
        place = placed.offset, placed.size_bytes, first, last, placed.block
        allocations.append(Allocation(owner, kind, str(node.type) if node else "", *place))
    return MemoryPlan(steps, tuple(allocations), dict(constant_bytes))


def _kind(placed: Placement, node: Node | None) -> Kind:
    if node is None:
        return "weights" if placed.name.startswith("WB_") else "scratch"
    return "input" if node.op == Op.INPUT else "result"
