"""What a back end tells the quantizer about the costs of its device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from lowering.composites import Composite
from quantizer.tuning import TUNING
from tosa_ref import DType, Node, Op, Target, make, objection, placeholder

# Elementwise operators wait for memory, so each element costs as much as several multiplications.
_MULTIPLICATIONS_PER_ELEMENT = 4
_GATE_PASSES = 3


class AdderShifts(NamedTuple):
    """By how many bits an adder widens its operands, if it rescales them in the same pass."""

    unlike_8_bit_scales: int
    otherwise: int


class Costs:
    """Estimates what float operators will cost as integers. Here the unit is a multiplication."""

    negligible: ClassVar[float] = 1 << 20
    """A model that costs less than this takes next to no time."""
    negligible_bytes: ClassVar[float] = math.inf
    """Tensors that are smaller than this take next to none of the device's memory."""

    def product(self, node: Node, bits: int) -> float:
        """A convolution or a matrix product, whose activations have this many bits."""
        return node.size * self.terms(node) * bits / 8

    def one_pass(self, elements: int, bits: int) -> float:
        """An elementwise operator."""
        return _MULTIPLICATIONS_PER_ELEMENT * elements * bits / 8

    def wider_transpose(self, node: Node) -> float:
        """What a TRANSPOSE costs more in 16 bits than in 8."""
        return self.one_pass(node.size, 16) - self.one_pass(node.size, 8)

    def further_passes(self, node: Node) -> float:
        """What an operator such as a softmax takes beyond one pass, at any width."""
        return 0

    def conversion(self, elements: int) -> float:
        """A change between 8 and 16 bits that cannot join the operator before it."""
        return 0

    def gate(self, elements: int) -> float:
        """What a function costs more as x times a gate than as an int8 table."""
        return _GATE_PASSES * self.one_pass(elements, 16)

    @staticmethod
    def terms(product: Node) -> int:
        """How many multiplications one element of the result takes."""
        x, weight = product.inputs[:2]
        return x.shape[-1] if product.op == Op.MATMUL else weight.size // product.shape[-1]


@dataclass(frozen=True)
class Policy:
    """The defaults suit a target that runs int32 as cheaply as int8, and fuses nothing."""

    target: Target
    prefers_16_bits: bool = True
    """Whether activations have 16 bits by default, if the target has `+int16`."""
    only_8_bits: frozenset[str] = frozenset()
    """The operators whose operands must have 8 bits."""
    result_bits: Literal[16, 32] = 32
    """The widest result that is cheap to pass from one operator to the next."""
    cheap_32_bit_sums: bool = True
    """Whether a layer can afford to be a sum of parts, such as a product for each byte."""
    gates_in_16_bits: bool = False
    """Whether x times its gate is cheaper from int16 factors than from int32 ones."""
    rescales_once: bool = False
    """Whether a second grid for a tensor costs a pass, as only one RESCALE joins its producer."""
    cheap_wide_outputs: bool = True
    """Whether an output of any size can have 16 bits as a precaution."""
    leaves_room_for_features: bool = True
    """Whether a deep network's last 8-bit features give up a bit, to hold a confident sample."""
    channel_scales_anywhere: bool = True
    """Whether any RESCALE may have a multiplier for each channel, or only a convolution's."""
    chains_operators: bool = False
    """Whether a 16-bit TABLE and a MUL by a constant join the pass of the operator before them."""
    cheap_wide_tables: bool = True
    """Whether a 16-bit TABLE with an int32 result costs no more than an 8-bit one."""
    least_wide_table_size: int = 0
    """A tensor with fewer elements than this interpolates by 8-bit tables, not by a 16-bit one."""
    least_table_sqnr: float | None = None
    """The SQNR in decibels below which an int8 table interpolates, if not the usual one."""
    slow_constant_operands: bool = False
    """Whether a factor for each channel is cheaper as a convolution's weight than in a MUL."""
    layers_read_tables: bool = False
    """Whether a layer can read its weights from an embedding's table, if their integers agree."""
    cheap_depthwise: bool = False
    """Whether a 1x1 depthwise convolution and its RESCALE take about one elementwise pass."""
    compresses_weights: bool = False
    """Whether weights take less room the fewer levels they use, whatever their type."""
    adder_shifts: AdderShifts | None = None
    most_divisions: float = math.inf
    """Beyond this many elements, a reciprocal by tables is faster than INTDIV."""
    lanes: int = 1
    """A pass takes as long over a shorter last axis as over one of this length."""
    skips_row_scaling: bool = False
    """Whether a norm leaves out scaling each row, if calibration shows that rows are alike."""
    longest_pooled_mean: int = 0
    """The longest side of an image whose mean is better taken by windows than by REDUCE_SUM."""
    float_substitute: Callable[[Node], Node | None] = lambda _: None
    """An equal float form for a node that the device lacks, to be quantized in its place."""
    costs: Costs = field(default_factory=Costs)
    cheap_widening_rate: float = 15
    """A widening that gains this many decibels for each doubling of cost is taken past the goal."""
    widening_budget: float = math.inf
    """The share of a model's cost that widening may add by default, once the model is usable."""

    def pools(self, node: Node) -> bool:
        """Whether a node is the mean of one image, which the device takes by windows."""
        spatial = node.op == Composite.MEAN and node.rank == 4 and node.attrs["axes"] == (1, 2)
        fits = spatial and max(node.inputs[0].shape[1:3]) <= self.longest_pooled_mean
        return fits and node.shape[0] == 1

    @property
    def fuses_rescales(self) -> bool:
        """Whether an operator on narrow operands takes the RESCALEs around it into its own pass."""
        return self.adder_shifts is not None

    @property
    def default_bits(self) -> int:
        """The width of activations, where nothing asks for another."""
        return 16 if "int16" in self.target.extensions and self.prefers_16_bits else 8

    @cached_property
    def has_wide_table(self) -> bool:
        x = placeholder("x", DType.INT16, (1,))
        return objection(make(Op.TABLE, x, table=np.zeros(513, np.int16)), self.target) is None

    def has_wide_table_for(self, x: Node) -> bool:
        return self.has_wide_table and x.size >= self.least_wide_table_size

    @property
    def prefers_wide_table(self) -> bool:
        return self.has_wide_table and self.cheap_wide_tables

    @property
    def table_sqnr_bar(self) -> float:
        usual = (
            TUNING.table_db_with_wide_table
            if self.has_wide_table
            else TUNING.table_db_without_wide_table
        )
        return usual if self.least_table_sqnr is None else self.least_table_sqnr
