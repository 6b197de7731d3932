"""Sorting in integers, where an element and its position fit in one int32 key."""

import numpy as np

from lowering.composites import Composite
from lowering.ordering import greatest
from lowering.value import Value, constant
from quantizer.forms.builder import Builder, form
from quantizer.forms.fixed_point import as_int32
from tosa_ref import DType, Node

_KEY_LIMIT = 1 << 30


@form(Composite.ORDER)
def order(builder: Builder, node: Node) -> Node:
    source = node.inputs[0]
    length = source.shape[1]
    slots = 1 << (length - 1).bit_length()
    room = _KEY_LIMIT // slots - 1
    x = builder.full_precision(source)
    if np.max(x.max_integer) > room and x.dtype.bits > 16:
        x = builder.narrowed(node, source, 16)
    levels = Value(as_int32(x, room).node)
    earliness = constant(np.arange(length)[None, ::-1], DType.INT32)
    keys = levels * (slots if node.attrs["descending"] else -slots) + earliness
    chosen = greatest((keys,), node.attrs["count"], lowest=-_KEY_LIMIT)
    return (length - 1 - (chosen & (slots - 1))).node
