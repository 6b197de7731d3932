"""Walks a graph, and chooses the layers that compute each node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tosa_ref import Graph, Node, Op, TosaError
from tosa_ref.alignment import round_up
from tosa_ref.ir.operators import CONSTANTS, MOVEMENT, POOLS, PRODUCTS
from tosa_ref.ir.text import all_graphs, describe
from tosakit.codegen import arena, folds, movement
from tosakit.codegen.constants import Constants
from tosakit.codegen.elementwise import elementwise
from tosakit.codegen.fusion import FOLDS, RESHAPES, groups
from tosakit.codegen.layers import OVERREAD_BYTES
from tosakit.codegen.products.tiles import product
from tosakit.codegen.products.weights import as_packed
from tosakit.codegen.rewrites import rewritten
from tosakit.codegen.schedule import Offsets, Schedule, Step
from tosakit.codegen.support import objection
from tosakit.codegen.syntax import indented
from tosakit.codegen.tensors import Buffer, Tensor


@dataclass(frozen=True)
class Generated:
    """A graph's C, and where its ports lie in the arena, in bytes and in the graph's order."""

    source: str
    arena_bytes: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    variables: Mapping[str, int]
    steps: Sequence[Step]
    """The first has the variables and then the inputs as its buffers."""
    offsets: Offsets


def generate(graph: Graph, prefix: str, constants: Constants) -> Generated:
    """Raises `TosaError` for a node that has an `objection`."""
    for node in graph.nodes:
        if reason := objection(node):
            raise TosaError(f"{describe(node)}: {reason}")
    schedule = Schedule(prefix, constants)
    variables = {
        variable.name: Tensor.new(*variable.type)
        for inner in all_graphs(graph)
        for node in inner.nodes
        if (variable := node.attrs.get("variable"))
    }
    walk = _Walk(schedule, variables)
    inputs = [Tensor.new(*node.type) for node in graph.inputs]
    schedule.line("", [*variables.values(), *inputs])
    outputs = [
        y if y.is_dense and not y.offset and isinstance(y.storage, Buffer) else walk.copied(node, y)
        for node, y in zip(graph.outputs, walk.run(graph, inputs))
    ]
    schedule.line("", [*variables.values(), *outputs])
    offsets = schedule.plan()

    def offset(x: Tensor) -> int:
        assert isinstance(x.storage, Buffer)
        return offsets[x.storage]

    head = f"static int {prefix}_run(uint8_t *arena) {{"
    run = indented([head, "(void)arena;", *schedule.lines(offsets), "return 0;", "}"])
    return Generated(
        "\n".join([*schedule.functions.definitions, run]),
        round_up(arena.extent(offsets) + OVERREAD_BYTES, arena.ALIGNMENT),
        tuple(map(offset, inputs)),
        tuple(map(offset, outputs)),
        {name: offset(x) for name, x in variables.items()},
        schedule.steps,
        offsets,
    )


def _is_also_weights(table: Node, graph: Graph) -> bool:
    """As an embedding's table is for the output layer that is tied to it."""
    layers = (node.inputs[1] for node in graph.nodes if node.op == Op.CONV2D)
    return table.op == Op.CONST and any(
        (weights.op, weights.dtype, weights.shape[1:3]) == (Op.CONST, table.dtype, (1, 1))
        and np.array_equal(weights.array[None, :, 0, 0], table.array)
        for weights in layers
    )


class _Walk:
    def __init__(self, schedule: Schedule, variables: Mapping[str, Tensor]) -> None:
        self.schedule, self.variables = schedule, variables

    def run(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        graph = rewritten(graph)
        tensors = dict(zip(graph.inputs, inputs))
        constants = {node for node, x in tensors.items() if x.array is not None}
        for node in graph.nodes:
            if node.op in CONSTANTS or (node.op in MOVEMENT and node.inputs[0] in constants):
                constants.add(node)
        group_of = groups(graph, constants)
        results: dict[Node, Sequence[Tensor]] = {}
        for node in graph.nodes:
            group = group_of.get(node)
            if node in tensors or (group and node is not group.members[-1]):
                continue
            if node.op == Op.RESULT:
                tensors[node] = results[node.inputs[0]][node.attrs["index"]]
            elif node.results is not None:
                results[node] = self._several(node, [tensors[x] for x in node.inputs])
            elif not node.size:
                tensors[node] = Tensor.new(*node.type)
                self.schedule.line("", [tensors[node]])
            elif group:
                tensors[node] = self._fused(group.members, tensors)
            else:
                operands = [tensors[x] for x in node.inputs]
                if node.op == Op.GATHER and _is_also_weights(node.inputs[0], graph):
                    operands[0] = as_packed(operands[0])
                tensors[node] = self._single(node, *operands)
        return [tensors[node] for node in graph.outputs]

    def copy(self, node: Node, x: Tensor, y: Tensor) -> None:
        if y.size:
            self.schedule.call([node], partial(movement.copy, x=x, y=y))

    def copied(self, node: Node, x: Tensor) -> Tensor:
        y = Tensor.new(x.dtype, x.shape)
        self.copy(node, x, y)
        return y

    def _dense(self, node: Node, x: Tensor) -> Tensor:
        if x.is_dense:
            return x
        return self.copied(node, x) if x.array is None else Tensor.of(x.array, x.dtype)

    def _with_whole_rows(self, node: Node, x: Tensor) -> Tensor:
        """A tensor whose last axis has no gaps."""
        return x if x.shape[-1] == 1 or x.strides[-1] == 1 else self._dense(node, x)

    def _reshaped(self, node: Node, x: Tensor, shape: Sequence[int]) -> Tensor:
        view = x.reshaped(tuple(shape)) or self._dense(node, x).reshaped(tuple(shape))
        assert view
        return view

    def _fused(self, members: list[Node], tensors: dict[Node, Tensor]) -> Tensor:
        last = members[-1]
        if all(node.op in RESHAPES for node in members):
            return self._reshaped(last, tensors[members[0].inputs[0]], last.shape)
        y = Tensor.new(*last.type)
        products = [node for node in members if node.op in PRODUCTS]
        if not products:
            write = folds.reduction if last.op in FOLDS else elementwise
            self.schedule.call(members, lambda layer: write(layer, members, tensors, y))
            return y
        node = products[0]
        x = tensors[node.inputs[0]]
        if node.op == Op.DEPTHWISE_CONV2D:
            multiplier = node.inputs[1].shape[3]
            repeated = replace(x, shape=(*x.shape, multiplier), strides=(*x.strides, 0))
            x = self._reshaped(node, repeated, (*x.shape[:3], node.shape[3]))
            tensors |= {n.inputs[1]: self._dense(n, tensors[n.inputs[1]]) for n in products}
        x = self._with_whole_rows(node, x)
        members = sorted(members, key=lambda each: each not in products)
        self.schedule.call(members, lambda layer: product(layer, members, x, tensors, y))
        return y

    def _single(self, node: Node, *operands: Tensor) -> Tensor:
        if node.op in CONSTANTS:
            return Tensor.of(node.array, node.dtype)
        if node.op == Op.VARIABLE_READ:
            return self.copied(node, self.variables[node.attrs["variable"].name])
        if node.op in MOVEMENT:
            view = self._moved(node, operands[0])
            return view if view.array is None else Tensor.of(view.array, node.dtype)
        x, y = operands[0], Tensor.new(*node.type)
        if node.op == Op.CONCAT:
            self._concatenate(node, operands, y)
        elif node.op == Op.PAD:
            self._pad(node, y, *operands)
        elif node.op == Op.GATHER:
            x = self._with_whole_rows(node, x)
            self.schedule.call([node], lambda layer: movement.gather(layer, x, operands[1], y))
        elif node.op == Op.SCATTER:
            values, updates = self._dense(node, x), self._with_whole_rows(node, operands[2])
            self.schedule.call(
                [node], lambda layer: movement.scatter(layer, values, operands[1], updates, y)
            )
        else:
            write = folds.pool if node.op in POOLS else movement.resize
            self.schedule.call([node], lambda layer: write(layer, node, x, y))
        return y

    def _moved(self, node: Node, x: Tensor) -> Tensor:
        """Most movement only changes how a buffer is indexed."""
        attrs = node.attrs
        if node.op == Op.TRANSPOSE:
            return x.transposed(attrs["perms"])
        if node.op == Op.SLICE:
            return x.box(attrs["start"], attrs["size"])
        if node.op == Op.REVERSE:
            axis, strides = attrs["axis"], list(x.strides)
            strides[axis] *= -1
            end = x.offset + (x.shape[axis] - 1) * x.strides[axis]
            return replace(x, strides=tuple(strides), offset=end)
        if node.op == Op.TILE:
            shape = tuple(n for pair in zip(attrs["multiples"], x.shape) for n in pair)
            x = replace(x, shape=shape, strides=tuple(n for step in x.strides for n in (0, step)))
        return self._reshaped(node, x, node.shape)

    def _concatenate(self, node: Node, parts: Sequence[Tensor], y: Tensor) -> None:
        axis, start = node.attrs["axis"], 0
        for part in parts:
            length = part.shape[axis] if part.shape else 1
            self.copy(node, part, y.along(axis, start, length))
            start += length

    def _pad(self, node: Node, y: Tensor, x: Tensor, filler: Tensor | None = None) -> None:
        """Each border is filled by itself, so that no element is written twice."""
        filler = filler or Tensor.of(np.array(node.attrs["pad_const"]), node.dtype)
        inside = y
        for axis, length in enumerate(x.shape):
            before, after = node.attrs["padding"][2 * axis : 2 * axis + 2]
            for start, count in ((0, before), (before + length, after)):
                border = inside.along(axis, start, count)
                self.copy(node, filler.broadcast(border.shape), border)
            inside = inside.along(axis, before, length)
        self.copy(node, x, inside)

    def _several(self, node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
        if node.op == Op.COND_IF:
            return self._branch(node, operands[0], operands[1:])
        if node.op == Op.WHILE_LOOP:
            return self._loop(node, operands)
        if node.op in (Op.FFT2D, Op.RFFT2D):
            return self._transform(node, operands)
        for x in operands:
            self.copy(node, x, self.variables[node.attrs["variable"].name])
        return ()

    def _transform(self, node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
        x = operands[0]
        zeros = Tensor.of(np.zeros(()), x.dtype).broadcast(x.shape)
        real, imaginary = (self.copied(node, part) for part in [*operands, zeros][:2])
        for axis in (1, 2):
            if x.shape[axis] > 1:
                inverse = node.attrs.get("inverse", False)
                transform = partial(movement.fft, real=real, imaginary=imaginary, inverse=inverse)
                self.schedule.call([node], partial(transform, axis=axis))
        assert node.results
        return [part.box((0, 0, 0), node.results[0].shape) for part in (real, imaginary)]

    def _branch(self, node: Node, condition: Tensor, operands: list[Tensor]) -> Sequence[Tensor]:
        results = [Tensor.new(*type_) for type_ in node.results or ()]
        operands = [self._dense(node, x) for x in operands]
        self.schedule.test("if (%s) {", condition)
        for name, end in (("then_graph", "} else {"), ("else_graph", "}")):
            for x, y in zip(self.run(node.attrs[name], operands), results):
                self.copy(node, x, y)
            self.schedule.line(end, results)
        return results

    def _loop(self, node: Node, operands: list[Tensor]) -> Sequence[Tensor]:
        body: Graph = node.attrs["body_graph"]
        changes = [new is not old for new, old in zip(body.outputs, body.inputs)]
        state = [
            (self.copied if changed else self._dense)(node, x)
            for x, changed in zip(operands, changes)
        ]
        self.schedule.line("for (;;) {", state)
        self.schedule.test("if (!%s) break;", self.run(node.attrs["cond_graph"], state)[0])
        updates = []
        for new, old, changed in zip(self.run(body, state), state, changes):
            if changed:
                # A view of the state is set aside, or an earlier update might overwrite it.
                is_view = any(new.storage is x.storage for x in state)
                updates.append((self.copied(node, new) if is_view else new, old))
        for new, old in updates:
            self.copy(node, new, old)
        self.schedule.line("}", state)
        return state
