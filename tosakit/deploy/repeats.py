"""Counts the weights that a program must store more than once."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tosa_ref import Array, Graph, Op
from tosa_ref.ir.operators import CONVOLUTIONS
from tosakit.backends import CommandStream
from tosakit.deploy import MemoryUse
from tosakit.runtime.contents import Contents


def repeats_row(size_bytes: int) -> MemoryUse:
    note = "of the above: layers whose uses need their weights in different forms"
    return MemoryUse("repeated weights", size_bytes, note)


def repeated_bytes(methods: Iterable[Contents]) -> int:
    """The bytes of every copy after the first."""
    methods = list(methods)
    codes = (m.build_of(index).for_firmware() for m in methods for index in range(len(m.builds)))
    streams = {code for code in codes if isinstance(code, CommandStream)}
    encoded = sum(stream.repeated_bytes for stream in streams)
    if len(methods) == 1:
        return encoded
    return encoded + _rounded_apart([[d.graph() for d in m.delegates] for m in methods])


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
