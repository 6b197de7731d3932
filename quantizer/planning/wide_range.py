"""Finds the tensors that must keep their relative precision, and those that feed them.

A logarithm, a root or a division makes as much of a small operand's error as of a large one's. So
the squares and sums on the way to it are *floating*: each element has a mantissa and an exponent.
Their operands, the *feeds*, are rounded as little as the target allows.
"""

from collections.abc import Collection

from lowering.bounds import magnitude
from lowering.build import behind, scalar_value
from lowering.composites import Composite
from quantizer.calibration.ranges import Ranges
from quantizer.planning.curves import Curve, curve_of
from quantizer.planning.readings import linear_in_inputs, normalized_readings
from tosa_ref import Graph, Node
from tosa_ref.ir.operators import CONVOLUTIONS, MOVEMENT, Op

_REDUCTIONS = (Op.REDUCE_SUM, Composite.MEAN)
_SUMS = frozenset({Op.ADD, Op.SUB, *_REDUCTIONS, Op.MATMUL, *CONVOLUTIONS})
_PICKS = MOVEMENT | {Op.CONCAT, Op.PAD, Op.MAXIMUM, Op.CLAMP, Op.REDUCE_MAX, Op.GATHER}
# In int32, these add no rounding to their operands'.
_EXACT = MOVEMENT | {*_REDUCTIONS, Op.ABS, Op.NEGATE, Op.CAST, Op.MUL}


class WideRange:
    """`excluded` are the operators whose form is already decided, such as by the user."""

    def __init__(self, graph: Graph, ranges: Ranges, excluded: Collection[Node]) -> None:
        self._graph, self._ranges = graph, ranges
        self._nodes = [n for n in graph.nodes if n.dtype.is_float and n not in excluded]
        self.curves: dict[Node, Curve] = {}
        self.floating: set[Node] = set()
        """The operators that work on mantissas and exponents."""
        self.energies: set[Node] = set()
        """The tensors that are sums of squares."""
        self.feeds: set[Node] = set()
        """The operators before those, which get operands of at least 16 bits."""
        self.linear: set[Node] = set()
        """The feeds that are linear in the model's inputs, such as a Fourier transform."""
        self.wide_weights: set[Node] = set()
        """Those of them whose weights need 16 bits."""
        self.wide_operands: set[Node] = set()
        """Those of them whose input needs more than 16 bits, as it has more than the port's."""
        self.readings: set[Node] = set()
        """The feeds that hold raw readings on the way to their normalization."""
        self.unrounded: set[Node] = set()
        """The tensors that keep 32 bits on any target."""
        self.spectrum_readers: set[Node] = set()
        """The layers that read a spectrum's magnitudes, whose range no logarithm has narrowed."""
        self._magnitudes: set[Node] = set()
        """What can be floating: squares, roots and their sums."""
        if ranges.summaries:
            self._find_feeds(self._find_floating())
            self._find_spectrum_readers()

    def _find_floating(self) -> dict[Node, int]:
        """Also gives the size of each steep function."""
        magnitudes = self._magnitudes
        roots: set[Node] = set()  # The magnitudes that a steep function gave.
        steep: dict[Node, int] = {}
        for node in self._nodes:
            operands = [x for x in node.inputs if x.op != Op.CONST]
            is_product = node.op == Op.MUL and len(operands) == 2
            if node.op == Composite.FUNCTION:
                seen = self._ranges.observed(operands[0])
                floor = self._floor(operands[0])
                if not (curve := seen and curve_of(node.attrs["chain"], seen, floor)):
                    continue
                self.curves[node] = curve
                if curve.is_steep:
                    steep[node] = node.size
                follows = curve.is_steep or curve.symmetry == "even" or operands[0] in magnitudes
                if not (follows and (curve.is_positive or curve.power)):
                    continue
            elif is_product and not roots.isdisjoint(operands):
                self.floating.add(node)
                if not self._has_one_sign(node):
                    continue
            elif not (self._is_square(node) or self._continues(node, magnitudes)):
                continue
            magnitudes.add(node)
            if node in steep or (not is_product and not roots.isdisjoint(operands)):
                roots.add(node)
            elif node not in self.floating and (
                node.op in _SUMS or not self.energies.isdisjoint(operands)
            ):
                self.energies.add(node)
        self.floating |= steep.keys() | self.energies.intersection(self._graph.outputs)
        for node in reversed(self._nodes):
            if node in self.floating:
                self.floating |= magnitudes.intersection(node.inputs)
                self.unrounded |= magnitudes.intersection(node.inputs)
        return steep | {node: node.size for node in self._graph.outputs if node in self.energies}

    def _floor(self, node: Node) -> float:
        """The constant in a sum of squares plus a constant, which keeps it that far from zero."""
        total = behind(node, MOVEMENT)
        if total.op != Op.ADD or self._magnitudes.isdisjoint(total.inputs):
            return 0
        constant = max(scalar_value(x) or 0 for x in total.inputs)
        return constant if (self._ranges.observed(total) or (0, 0))[0] >= constant else 0

    def _has_one_sign(self, node: Node) -> bool:
        low, high = self._ranges.observed(node) or (-1, 1)
        return low >= 0 or high <= 0

    def _is_square(self, node: Node) -> bool:
        if node.op != Op.MUL:
            return False
        a, b = (behind(x, MOVEMENT | {Op.NEGATE}) for x in node.inputs)
        return a is b and (node.inputs[0] is node.inputs[1] or self._has_one_sign(node))

    def _continues(self, node: Node, magnitudes: set[Node]) -> bool:
        """Whether an operator makes a magnitude of others, with a form that keeps it floating."""
        if magnitudes.isdisjoint(node.inputs):
            return False
        if node.op in CONVOLUTIONS or node.op == Op.MATMUL:
            return _is_filter_bank(node)
        if node.attrs.get("pad_const") or node.attrs.get("max_val", float("inf")) < float("inf"):
            return False
        if node.op == Op.SUB:
            # A variance as the difference of two means may round to just below zero.
            seen = self._ranges.observed(node) or (-1, 1)
            return magnitudes.issuperset(node.inputs) and -seen[0] < magnitude(seen) / 1000
        is_arithmetic = node.op in _SUMS or node.op in _PICKS or node.op in (Op.MUL, Op.NEGATE)
        return is_arithmetic and (node.op in MOVEMENT or self._has_one_sign(node))

    def _find_feeds(self, result_sizes: dict[Node, int]) -> None:
        """`result_sizes` is passed back, to learn how finely each filter's results are read."""
        linear = linear_in_inputs(self._nodes, self._graph)
        self.readings = normalized_readings([n for n in self._nodes if n in linear], self._ranges)
        self.feeds |= self.readings
        eligible = set(self._nodes) - self.floating
        sums = {(n.inputs[0].size, n.size) for n in self._nodes if n.op in _REDUCTIONS}
        computed: set[Node] = set()  # What is more than the inputs' own values, moved or scaled.
        for node in filter(linear.__contains__, self._nodes):
            scales = node.op == Op.MUL and any(map(scalar_value, node.inputs))
            is_copy = scales or node.op in (*_PICKS, Op.SCATTER, Op.INPUT, Op.CAST)
            if not is_copy or not computed.isdisjoint(node.inputs):
                computed.add(node)
        for node in reversed(self._nodes):
            if node not in self.floating and node not in self.feeds:
                continue
            size = result_sizes.get(node, 0)
            if node in self.feeds and node in linear:
                self.linear.add(node)
                # One sum over all channels hides the weights' errors behind the largest channel.
                is_summed = (node.size, size) in sums and node.shape[-1:] == (node.size // size,)
                by_channel = size > 0 and not is_summed
                if node.op in CONVOLUTIONS and (by_channel or node in self.readings):
                    self.wide_weights.add(node)
                    if by_channel and node.inputs[0] in computed:
                        self.wide_operands.add(node)
            for x in node.inputs:
                result_sizes[x] = max(result_sizes.get(x, 0), size)
                if x in eligible and x.op != Op.CONST and (x in linear or x.op in _EXACT):
                    self.feeds.add(x)
                    if node in self.readings:
                        self.readings.add(x)
                    if self._takes_32_bits(node) and x.op != Op.INPUT:
                        self.unrounded.add(x)

    def _find_spectrum_readers(self) -> None:
        spectra = self.wide_weights - self.readings
        for node in self._nodes:
            if spectra.isdisjoint(node.inputs):
                continue
            if node.op in (*CONVOLUTIONS, Op.MATMUL) and node not in self.floating:
                self.spectrum_readers.add(node)
            if node in self._magnitudes or node in self.feeds or node.op in _PICKS:
                spectra.add(node)

    def _takes_32_bits(self, node: Node) -> bool:
        if node in self.floating or node in self.wide_operands:
            return True
        if node.op in _PICKS or node.op == Op.SCATTER:
            return node in self.unrounded
        is_product = node.op in (*CONVOLUTIONS, Op.MATMUL)
        return not is_product and (node.op != Op.MUL or any(x.op == Op.CONST for x in node.inputs))


def _is_filter_bank(product: Node) -> bool:
    """Whether a product's weights are a constant without negative elements."""
    if product.op == Op.MATMUL:
        weights = [x.array for x in product.inputs if x.op == Op.CONST]
        return len(weights) == 1 and weights[0].min() >= 0 and (weights[0] == weights[0][0]).all()
    _, weight, bias = product.inputs
    return weight.op == bias.op == Op.CONST and bool(weight.array.min() >= 0)
