"""Two products of bytes that share a factor, as one product of 16-bit values.

A target without 16-bit products multiplies the high and the low bytes of an input apart, and adds
the results. One product does for both, and reads the weights and writes its sums only once:

    2**k * f(high) + round(f(low) / 2**(8 - k)) = round(f(256 * high + low) / 2**(8 - k))
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tosa_ref.interpreter.native.kernels.bounds import KNOWN_TO_FIT, sum_bound, zero_points
from tosa_ref.interpreter.native.kernels.elementwise import apply
from tosa_ref.interpreter.native.language import Value, minimum
from tosa_ref.interpreter.native.schedule import Schedule
from tosa_ref.interpreter.native.tensors import View
from tosa_ref.ir.dtypes import Array, DType
from tosa_ref.ir.nodes import Node, placeholder
from tosa_ref.ir.operators import Op

# The low byte is joined as an unsigned one, since 256 * -128 - 128 would not fit in 16 bits.
_ZERO_POINT = 128
_GREATEST_PAIR = 256 * 127 + 127


class _Term(NamedTuple):
    """A product of bytes times `2**exponent`. `node` is the RESCALE by that, or the product."""

    node: Node
    product: Node
    exponent: int


class _Split(NamedTuple):
    """An int16 tensor, and the operators that take it apart into two signed bytes."""

    whole: Node
    steps: tuple[Node, ...]


class ByteSum(NamedTuple):
    """An ADD of the products of a high and a low byte. Neither product can exceed `bound`."""

    high: _Term
    low: _Term
    bound: int
    split: _Split | None
    """Where the bytes came from, if that is known."""

    def plan(
        self,
        schedule: Schedule,
        views: Mapping[Node, View],
        rules: Mapping[str, Callable[..., View]],
    ) -> View:
        product, shift = self.high.product, -self.low.exponent
        factor, *high_bias = (views[x] for x in product.inputs[1:])
        low_bias = [views[x] for x in self.low.product.inputs[2:]]
        high, low = product.inputs[0], self.low.product.inputs[0]
        if self.split:
            x = apply(schedule, _as_if_joined, np.int16, high.shape, views[self.split.whole])
        else:
            x = apply(schedule, _joined, np.int16, high.shape, views[high], views[low])
        dtype = DType.INT32 if 257 * self.bound + 128 < 2**31 else DType.INT48
        bias = [
            View.of(256 * a.values().astype(dtype.numpy) + b.values())
            for a, b in zip(high_bias, low_bias)
        ]
        zero_point = "a_zp" if product.op == Op.MATMUL else "input_zp"
        wide = replace(
            product,
            inputs=(placeholder("", DType.INT16, x.shape), *product.inputs[1:]),
            attrs={**product.attrs, zero_point: _ZERO_POINT, KNOWN_TO_FIT: True},
            dtype=dtype,
        )
        sums = rules[wide.op](schedule, wide, x, factor, *bias, **wide.attrs)
        if not shift:
            return sums
        return apply(schedule, _rounded, np.int32, wide.shape, sums, 1 << shift - 1, shift)


def _joined(high: Value, low: Value) -> Value:
    return (high.to(np.int16) << 8) + low + _ZERO_POINT


def _as_if_joined(whole: Value) -> Value:
    return minimum(whole, _GREATEST_PAIR) + _ZERO_POINT


def _rounded(sums: Value, half: Value, shift: Value) -> Value:
    return sums + half >> shift


def byte_sums(
    nodes: Sequence[Node], outputs: Sequence[Node], constants: Mapping[Node, Array]
) -> dict[Node, ByteSum]:
    """The ADDs that can be joined with their parts, which no input can make fail."""
    readers = Counter([*outputs, *(x for node in nodes for x in node.inputs)])
    private, inside = {node for node in nodes if readers[node] == 1}, set(nodes)
    found = {}
    for node in nodes:
        if node.op != Op.ADD or not node.size:
            continue
        terms = [term for x in node.inputs if (term := _term(x, private, constants))]
        if len(terms) < 2:
            continue
        high, low = sorted(terms, key=lambda term: -term.exponent)
        if 0 <= high.exponent == low.exponent + 8 <= 8 and _alike(high.product, low.product):
            bound = _bound(high.product, low.product, constants)
            # Both terms are then within what a RESCALE may give, and their sum cannot overflow.
            if bound << high.exponent < 2**29:
                split = _split(high.product.inputs[0], low.product.inputs[0], inside)
                found[node] = ByteSum(high, low, bound, split)
    return found


def unneeded(
    nodes: Sequence[Node], outputs: Sequence[Node], sums: Mapping[Node, ByteSum]
) -> set[Node]:
    """The operators that the sums replace, and those that split a tensor only for them."""
    optional, needed = set(), set(outputs)
    for node in reversed(nodes):
        if pair := sums.get(node):
            high, low = pair.high.product, pair.low.product
            optional |= {pair.high.node, high, pair.low.node, low}
            optional |= set(pair.split.steps if pair.split else ())
            needed |= {*high.inputs[1:], *(() if pair.split else (high.inputs[0], low.inputs[0]))}
            needed |= {pair.split.whole} if pair.split else set()
        elif node in needed or node not in optional:
            needed.update(node.inputs)
    return optional - needed


def _exponent(node: Node) -> int | None:
    """The power of two by which a RESCALE multiplies, if it does nothing else."""
    attrs = node.attrs
    if node.op != Op.RESCALE or attrs["rounding_mode"] != "SINGLE_ROUND":
        return None
    if any(attrs[key] for key in ("input_unsigned", "output_unsigned", "input_zp", "output_zp")):
        return None
    return 30 - int(attrs["shift"][0]) if attrs["multiplier"].tolist() == [2**30] else None


def _split(high: Node, low: Node, inside: Set[Node]) -> _Split | None:
    """Recognize `high = round(x / 256)` and `low = x - 256 * high`, which both saturate."""
    if (_exponent(high), _exponent(low)) != (-8, 0) or (rest := low.inputs[0]).op != Op.SUB:
        return None
    (whole,), (raised, restored) = high.inputs, rest.inputs
    steps = high, raised, restored, rest, low
    if (_exponent(raised), _exponent(restored)) != (0, 8) or not set(steps) <= inside:
        return None
    reads_both = (raised.inputs, restored.inputs) == ((whole,), (high,))
    has_types = (whole.dtype, rest.dtype) == (DType.INT16, DType.INT32)
    return _Split(whole, steps) if reads_both and has_types else None


def _term(node: Node, private: Set[Node], constants: Mapping[Node, Array]) -> _Term | None:
    """`private` are the nodes that have one reader, in the same segment."""
    if node not in private or node.dtype is not DType.INT32:
        return None
    exponent = _exponent(node)
    product, exponent = (node, 0) if exponent is None else (node.inputs[0], exponent)
    if product not in private or product.op not in (Op.CONV2D, Op.DEPTHWISE_CONV2D, Op.MATMUL):
        return None
    if product.op != Op.MATMUL and not all(x in constants for x in product.inputs[1:]):
        return None
    plain = product.inputs[0].dtype is DType.INT8 and not any(zero_points(product))
    return _Term(node, product, exponent) if plain else None


def _alike(a: Node, b: Node) -> bool:
    """Whether two products differ only in the values of their first operands and their biases."""
    first, second = ((x.op, x.inputs[0].type, x.inputs[1], x.attrs) for x in (a, b))
    return first == second


def _bound(high: Node, low: Node, constants: Mapping[Node, Array]) -> int:
    if high.op == Op.MATMUL:
        return sum_bound(high, high.inputs[0].shape[-1])
    axes = (1, 2, 3) if high.op == Op.CONV2D else (0, 1)
    # Read as unsigned, the absolute value of -128 is right too.
    weights = np.abs(constants[high.inputs[1]]).view(np.uint8).sum(axes, np.int64).ravel()
    biases = (np.abs(constants[x.inputs[2]].astype(np.int64)) for x in (high, low))
    return int(np.max(128 * weights + np.maximum(*biases)))
