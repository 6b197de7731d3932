"""Cuts the layers that need the most SRAM into strips, which run one after another.

Vela does this itself for a plain chain of layers, which it calls a cascade, but gives up where a
tensor has two readers. Here a *section* may be any group of operators that work row by row and have
one result. Each strip slices the rows that it needs from the section's inputs, with the overlap
that the kernels need, and a CONCAT joins the results. No bit changes.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from lowering.build import rebuilt
from lowering.value import Value, concat
from tosa_ref import DType, Graph, Node, Op, originating
from tosa_ref.ir.operators import ELEMENTWISE, POOLS
from tosakit.backends.ethos_u.vela import VelaOutput

_POINTWISE = ELEMENTWISE | {Op.RESCALE, Op.SLICE}
_WINDOWED = POOLS | {Op.CONV2D, Op.DEPTHWISE_CONV2D}
_MOST_STRIPS, _LEAST_ROWS = 8, 2
_MOST_OPERATORS = 32
# Each strip fetches the weights again. This is a rough cost, for flash and DRAM alike.
_CYCLES_PER_WEIGHT = 1
# The estimates of memory are rough, so those within this factor count as equal.
_SLACK = 1.1


class Costs(NamedTuple):
    """Vela's figures for the uncut graph, by operator."""

    sram_bytes: Mapping[Node, int]
    cycles: Mapping[Node, int]
    spare_cycles: float
    """What all strips together may spend on work that they repeat."""

    @classmethod
    def of(cls, graph: Graph, output: VelaOutput, spare_share: float) -> Self:
        """`graph` is Vela's file as it was read, which lists all of its operators as effects."""
        sram_bytes, cycles = Counter[Node](), Counter[Node]()
        for step in output.steps:
            if step.operator is not None and (node := graph.effects[step.operator]).inputs:
                sram_bytes[node] = max(sram_bytes[node], step.sram_bytes)
                cycles[node] += step.cycles
        return cls(sram_bytes, cycles, output.cycles * spare_share)


class Section(NamedTuple):
    nodes: tuple[Node, ...]
    """The result first, and each operator before those that it reads."""
    axis: int
    strips: int
    whole_bytes: int
    """The tensors that stay whole while it runs: its inputs, its result, and any that pass by."""
    uncut_bytes: int
    cycles_per_cut: float

    @property
    def estimate(self) -> int:
        """The SRAM that it needs in strips."""
        return self.whole_bytes + self.uncut_bytes // self.strips


def plan(graph: Graph, costs: Costs) -> tuple[list[Section], int]:
    """The sections to cut, and the peak that should remain."""
    sections: list[Section] = []
    taken: set[Node] = set()
    peak, usage = 0, costs.sram_bytes
    for node in sorted(usage, key=lambda node: -usage[node]):
        if usage[node] <= peak * _SLACK:
            break
        if node in taken:
            continue
        options = [each for each in _sections(graph, node, costs, taken) if node in each.nodes]
        least = min((each.estimate for each in options), default=usage[node])
        if least * _SLACK >= usage[node]:
            peak = usage[node]
            break
        enough = max(peak, least * _SLACK)
        # Of those that will do, take the one that leaves least to cut, and then the smallest.
        section = max(
            (each for each in options if each.estimate <= enough),
            key=lambda each: (sum(usage.get(x, 0) > enough for x in each.nodes), -len(each.nodes)),
        )
        sections.append(section)
        taken.update(section.nodes)
        peak = max(peak, section.estimate)
    return _affordable(sections, peak, costs.spare_cycles)


def _affordable(
    sections: list[Section], least_peak: int, spare_cycles: float
) -> tuple[list[Section], int]:
    """The cuts that reach the lowest peak within the spare cycles, and that peak."""
    peaks = {least_peak, *(section.uncut_bytes for section in sections)}
    peaks |= {s._replace(strips=count).estimate for s in sections for count in range(2, s.strips)}
    for peak in sorted(peak for peak in peaks if peak >= least_peak):
        needed = [_with_fewest_strips(s, peak) for s in sections if s.uncut_bytes > peak]
        if sum(s.cycles_per_cut * (s.strips - 1) for s in needed) <= spare_cycles:
            break
    return needed, peak


def _with_fewest_strips(section: Section, peak: int) -> Section:
    options = (section._replace(strips=count) for count in range(2, section.strips))
    return next((each for each in options if each.estimate <= peak), section)


def _sections(graph: Graph, near: Node, costs: Costs, taken: Collection[Node]) -> Iterator[Section]:
    """Every section that ends at this operator or soon after it."""
    operators = [node for node in graph.nodes if node.inputs]
    start = operators.index(near)
    for end, result in enumerate(operators[start : start + _MOST_OPERATORS], start):
        if result.dtype not in (DType.INT8, DType.INT16) or result.rank != 4 or result in taken:
            continue
        if _is_fused_with_reader(graph, result):
            continue
        # A one-dimensional convolution has a single row, so it is cut along its columns.
        axis = 1 if result.shape[1] > 1 else 2
        done = {*graph.inputs, *operators[: end + 1]}
        later = {
            node
            for node in done
            if node in graph.outputs or not done.issuperset(graph.users.get(node, ()))
        }
        free = [node for node in reversed(operators[: end + 1]) if node not in taken]
        for nodes, strips, cycles_per_cut in _grown(graph, free, axis, costs):
            inputs = {x for node in nodes for x in node.inputs if x.op != Op.CONST} - set(nodes)
            sliced = (x for x in inputs if x.shape[axis] > 1)
            if not any(x.dtype.bits > 16 or _is_fused_with_reader(graph, x) for x in sliced):
                whole = sum(x.size * x.dtype.numpy.itemsize for x in inputs | later)
                uncut = max(costs.sram_bytes.get(node, 0) for node in nodes)
                yield Section(nodes, axis, strips, whole, uncut, cycles_per_cut)


def _is_fused_with_reader(graph: Graph, node: Node) -> bool:
    """Vela keeps such a tensor out of memory, as it does an accumulator. A cut would undo that."""
    readers = [reader.op for reader in graph.users[node]]
    return bool(node.inputs) and readers in ([Op.CLAMP], [Op.TABLE])


def _grown(
    graph: Graph, free: list[Node], axis: int, costs: Costs
) -> Iterator[tuple[tuple[Node, ...], int, float]]:
    """Ever larger sections that end in the first node: their most strips, and each cut's cycles."""
    result = free[0]
    overlaps: dict[Node, int] = {}
    strips = min(_MOST_STRIPS, result.shape[axis] // _LEAST_ROWS)
    cycles_per_cut = 0.0
    for node in free:
        readers = graph.users[node] if node is not result else []
        is_inner = readers and node not in graph.outputs and all(r in overlaps for r in readers)
        if not (node is result or is_inner) or not _works_by_rows(node, axis):
            continue
        windows = ((overlaps[reader], _window(reader, axis)) for reader in readers)
        overlap = max((rows * w.stride + w.size - w.stride for rows, w in windows), default=0)
        cycles_per_cut += costs.cycles.get(node, 0) * max(overlap, 0) / node.shape[axis]
        if node.op in _WINDOWED:
            cycles_per_cut += _CYCLES_PER_WEIGHT * sum(x.size for x in node.inputs[1:2])
        if cycles_per_cut:
            strips = min(strips, 1 + int(costs.spare_cycles / cycles_per_cut))
        if strips < 2 or len(overlaps) == _MOST_OPERATORS:
            return
        overlaps[node] = overlap
        yield tuple(overlaps), strips, cycles_per_cut


class _Window(NamedTuple):
    size: int = 1
    stride: int = 1
    padding: int = 0
    """Before the first row."""


def _window(node: Node, axis: int) -> _Window:
    if node.op not in _WINDOWED:
        return _Window(padding=-node.attrs["start"][axis] if node.op == Op.SLICE else 0)
    attrs, index = node.attrs, axis - 1
    if node.op in POOLS:
        size = attrs["kernel"][index]
    else:
        taps = node.inputs[1].shape[axis if node.op == Op.CONV2D else index]
        size = (taps - 1) * attrs["dilation"][index] + 1
    return _Window(size, attrs["stride"][index], attrs["pad"][2 * index])


def _works_by_rows(node: Node, axis: int) -> bool:
    if node.op not in _WINDOWED:
        return node.op in _POINTWISE and node.shape[axis] > 1
    # Otherwise a strip might see nothing but padding.
    is_covered = max(node.attrs["pad"][2 * axis - 2 : 2 * axis]) < _window(node, axis).size
    return is_covered and node.shape[axis] > 1 and all(x.op == Op.CONST for x in node.inputs[1:])


def cut(graph: Graph, sections: Collection[Section]) -> Graph:
    by_result = {section.nodes[0]: section for section in sections}
    new: dict[Node, Node] = {}

    def visit(old: Node, inputs: tuple[Node, ...]) -> Node:
        if section := by_result.get(old):
            length, count = old.shape[section.axis], section.strips
            parts = (range(length * i // count, length * (i + 1) // count) for i in range(count))
            strips = [_strip(section, rows, new) for rows in parts]
            with originating(old.origins):
                new[old] = concat(strips, section.axis).node
        else:
            new[old] = rebuilt(old, inputs)
        return new[old]

    return graph.mapped(visit)


def _strip(section: Section, rows: range, whole: Mapping[Node, Node]) -> Value:
    """These rows of the section's result. `whole` has the tensors that it reads."""
    axis, needed = section.axis, {section.nodes[0]: rows}
    for node in section.nodes:
        for x, own, _ in _reads(node, axis, needed[node]):
            both = (own, needed.get(x, own))
            needed[x] = range(min(r.start for r in both), max(r.stop for r in both))
    parts: dict[Node, Node] = {}
    for node in reversed(section.nodes):
        operands = {x: _own_copy(whole[x]) for x in node.inputs}
        changes: dict[str, Any] = {}
        with originating(node.origins):
            for x, own, padding in _reads(node, axis, needed[node]):
                source, first = (parts[x], needed[x].start) if x in parts else (whole[x], 0)
                operands[x] = Value(source).narrow(axis, own.start - first, len(own)).node
                if node.op in _WINDOWED:
                    pad = list(node.attrs["pad"])
                    pad[2 * axis - 2 : 2 * axis] = padding
                    changes["pad"] = tuple(pad)
                elif node.op == Op.SLICE:
                    start = tuple(0 if i == axis else n for i, n in enumerate(node.attrs["start"]))
                    changes = {"start": start, "size": Value(node).shape_with(axis, len(own))}
            parts[node] = rebuilt(node, tuple(operands[x] for x in node.inputs), **changes)
    return Value(parts[section.nodes[0]])


def _own_copy(node: Node) -> Node:
    """Vela fuses a widening RESCALE into its reader only if that is its one reader."""
    return replace(node) if node.op == Op.RESCALE and node.dtype.bits > 16 else node


def _reads(node: Node, axis: int, rows: range) -> Iterator[tuple[Node, range, tuple[int, int]]]:
    """The rows of each operand that these of the result need, and the padding around them."""
    size, stride, padding = _window(node, axis)
    start, stop = rows.start * stride - padding, (rows.stop - 1) * stride + size - padding
    is_windowed = node.op in _WINDOWED
    for x in node.inputs[:1] if is_windowed else node.inputs:
        if is_windowed or x.shape[axis] > 1:
            inside = range(max(start, 0), min(stop, x.shape[axis]))
            yield x, inside, (inside.start - start, stop - inside.stop)
