"""Counts the weights that a program must store more than once."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from tosa_ref import Array, Graph, Op
from tosa_ref.ir.operators import CONVOLUTIONS
from tosakit.backends import CommandStream
from tosakit.deploy import MemoryUse
from tosakit.runtime.contents import Contents

_COMPARED_ROWS, _LEAST_AGREEMENT = 256, 0.7


def repeats_row(size_bytes: int) -> MemoryUse:
    note = "of the above: layers whose uses need their weights in different forms"
    return MemoryUse("repeated weights", size_bytes, note)


def repeated_bytes(methods: Iterable[Contents]) -> int:
    """The bytes of every copy after the first."""
    methods = list(methods)
    codes = (m.build_of(index).for_firmware() for m in methods for index in range(len(m.builds)))
    streams = {code for code in codes if isinstance(code, CommandStream)}
    encoded = sum(stream.repeated_bytes for stream in streams)
    graphs = [[delegate.graph() for delegate in method.delegates] for method in methods]
    return encoded + _rounded_apart(graphs) + _beside_their_tables(list(chain(*graphs)))


def _beside_their_tables(graphs: Sequence[Graph]) -> int:
    """The weights of output layers that are tied to an embedding, and have integers of their own.

    Rounding the same numbers with other scales leaves their signs, which chance would not.
    """
    nodes = [node for graph in graphs for node in graph.nodes]
    gathered = (node.inputs[0] for node in nodes if node.op == Op.GATHER)
    tables = {x.shape[1:]: x.array[0] for x in gathered if x.op == Op.CONST}
    sizes = {}
    for weights in (node.inputs[1] for node in nodes if node.op == Op.CONV2D):
        table = tables.get(shape := (weights.shape[0], weights.size // weights.shape[0]))
        if table is not None and weights.op == Op.CONST:
            own, other = weights.array.reshape(shape)[:_COMPARED_ROWS], table[:_COMPARED_ROWS]
            agreement = np.mean(np.sign(own) == np.sign(other))
            if agreement > _LEAST_AGREEMENT and not np.array_equal(own, other):
                sizes[shape] = weights.size * weights.dtype.bits // 8
    return sum(sizes.values())


def _rounded_apart(variants: Iterable[Sequence[Graph]]) -> int:
    """The weights of layers to which one variant gives other integers than those before it."""
    forms: dict[object, list[Array]] = {}
    total = 0
    for graphs in variants:
        occurrences = Counter[object]()
        convolutions = (x for graph in graphs for x in graph.nodes if x.op in CONVOLUTIONS)
        # Weights that several operators read count for the first of them.
        readers = {x.inputs[1]: x for x in reversed(list(convolutions)) if x.origins}
        for weights, reader in reversed(readers.items()):
            if weights.op == Op.CONST:
                occurrences[layer := (reader.origins[0].node, weights.shape)] += 1
                known = forms.setdefault((layer, occurrences[layer]), [])
                if not any(np.array_equal(weights.array, other) for other in known):
                    total += bool(known) * weights.size * weights.dtype.bits // 8
                    known.append(weights.array)
    return total
