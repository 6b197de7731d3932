"""Consecutive operators that run as one call of machine code."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tosa_ref.errors import UnpredictableError
from tosa_ref.interpreter.kernels.checks import NodeError
from tosa_ref.interpreter.native.kernels import (
    depthwise,
    elementwise,
    movement,
    products,
    reductions,
    rescaling,
    windows,
)
from tosa_ref.interpreter.native.kernels.joined_bytes import byte_sums, unneeded
from tosa_ref.interpreter.native.runner import Routine
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import View
from tosa_ref.ir.dtypes import Array
from tosa_ref.ir.nodes import Node

_RULES: dict[str, Callable[..., View]] = (
    depthwise.RULES
    | elementwise.RULES
    | movement.RULES
    | products.RULES
    | reductions.RULES
    | rescaling.RULES
    | windows.RULES
)
_RULES_0_80 = _RULES | elementwise.RULES_0_80


class Segment:
    """Computes `outputs` from `inputs`, which are the other operands of `nodes` but constants."""

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Node],
        constants: Mapping[Node, Array],
        version: str,
    ) -> None:
        rules = _RULES_0_80 if version == "0.80" else _RULES
        self.inputs: list[Node] = []
        schedule = Schedule()
        views: dict[Node, View] = {}
        joined = byte_sums(nodes, outputs, constants)
        replaced = unneeded(nodes, outputs, joined)
        for node in nodes:
            for x in node.inputs:
                if x not in views and x in constants:
                    views[x] = View.of(constants[x])
                elif x not in views and x not in replaced:
                    views[x] = View.empty(x.dtype.numpy, x.shape)
                    self.inputs.append(x)
            if node in replaced:
                continue
            if not node.size:
                views[node] = View.empty(node.dtype.numpy, node.shape)
                continue
            schedule.node = node
            if pair := joined.get(node):
                views[node] = pair.plan(schedule, views, rules)
                continue
            operands = [views[x] for x in node.inputs]
            try:
                views[node] = rules[node.op](schedule, node, *operands, **node.attrs)
            except UnpredictableError as error:
                raise NodeError(str(error), node) from None
        buffers = {views[x].buffer: None for x in self.inputs}
        for node in outputs:
            view = views[node]
            whole = view.dense and view.size * view.dtype.itemsize == view.buffer.size
            if not whole or view.buffer in buffers or view.buffer.constant is not None:
                view = movement.copied(schedule, view)
            buffers[view.buffer] = None
        self._input_types = [(x.shape, x.dtype.numpy) for x in self.inputs]
        self._output_types = [(y.shape, y.dtype.numpy) for y in outputs]
        self._routine = Routine(schedule, list(buffers)) if schedule.stages else None

    def run(self, arrays: Sequence[Array], threads: int = 1) -> list[Array]:
        # Machine code checks no bounds, so each array must have just the size that was planned.
        assert len(arrays) == len(self._input_types)
        tensors, results = [], []
        for x, (shape, dtype) in zip(arrays, self._input_types):
            tensors.append(
                np.asarray(x if x.shape == shape else np.broadcast_to(x, shape), dtype, "C")
            )
        for shape, dtype in self._output_types:
            results.append(np.empty(shape, dtype))
        if self._routine:
            self._routine.run(tensors + results, threads)
        return results
