"""How to quantize for an Ethos-U. Each choice was kept or dropped by Vela's per-layer figures."""

from dataclasses import dataclass
from typing import ClassVar

from lowering.composites import Composite
from quantizer import AdderShifts, Costs, Policy
from tosa_ref import Node, Op, Target
from tosakit.backends.ethos_u.backend import EthosU
from tosakit.backends.ethos_u.forms import convolution_substitute

# Interpolating takes several passes over the data, so an int8 table has to be poor to need it.
_LEAST_TABLE_SQNR_DB = 22.0
# A U55 takes 2,000 cycles to load a 16-bit table, which a softmax regains only from this size up.
_LEAST_WIDE_TABLE_SIZE = 256
# Only with these shifts does a U55 rescale a sum's operands and add them in one pass.
_ADDER_SHIFTS = AdderShifts(unlike_8_bit_scales=19, otherwise=14)
# A U85 takes 33 cycles for each division.
_MOST_DIVISIONS = 128
# The NPU sums only along the last axis, but it pools quickly.
_LONGEST_POOLED_MEAN = 256
# A depthwise convolution leaves most multipliers idle.
_DEPTHWISE_SLOWDOWN = 8
_CYCLES_TO_START = 200
# How many passes over its data each of these takes on a U55, beyond the first.
_FURTHER_PASSES: dict[str, int] = {Composite.PRELU: 5, Composite.SOFTMAX: 11, Composite.NORM: 15}
# The NPU writes this many channels at a time, however few an image has.
_BRICK_CHANNELS = 16
# An NPU is chosen for its speed, so the last few decibels are not worth more cycles than this.
_WIDENING_BUDGET = 0.25
# Beyond that, or beyond the goal, a widening must gain this many decibels for each doubling.
# A U85 starts out more accurate, as its tables have 16 bits.
_CHEAP_WIDENING_RATE = {"u55": 60, "u65": 60, "u85": 75}
# Weights come from flash on a U55, and from DRAM on the others.
_WEIGHT_BYTES_PER_CYCLE = {"u55": 1.0, "u65": 4.0, "u85": 4.0}
# An NPU writes one byte of a result in the time of this many multiplications.
_MACS_PER_BYTE_WRITTEN = {"u55": 48, "u65": 48, "u85": 96}


@dataclass(frozen=True)
class _Cycles(Costs):
    """A rough fit to Vela's estimates, which is enough to rank one widening against another."""

    negligible: ClassVar[float] = 20_000
    negligible_bytes: ClassVar[float] = 256 << 10

    macs_per_cycle: int
    weight_bytes_per_cycle: float
    activation_bytes_per_cycle: float
    chains_operators: bool
    """Whether several elementwise operators in a row take one pass over the data."""

    def product(self, node: Node, bits: int) -> float:
        multiplications = super().product(node, bits)
        if node.op == Op.DEPTHWISE_CONV2D:
            multiplications *= _DEPTHWISE_SLOWDOWN
        fetching = node.inputs[1].size / self.weight_bytes_per_cycle
        writing = self.one_pass(node.size, bits)
        return max(multiplications / self.macs_per_cycle + _CYCLES_TO_START, fetching, writing)

    def wider_transpose(self, node: Node) -> float:
        return self.one_pass(node.size * max(1, _BRICK_CHANNELS // node.shape[-1]), 8)

    def gate(self, elements: int) -> float:
        return self.one_pass(elements, 16) * (1 if self.chains_operators else 2)

    def further_passes(self, node: Node) -> float:
        passes = _FURTHER_PASSES.get(node.op, 0) / (2 if self.chains_operators else 1)
        return passes * self.one_pass(node.size, 8)

    def conversion(self, elements: int) -> float:
        return self.one_pass(elements, 16)

    def one_pass(self, elements: int, bits: int) -> float:
        size = 1.2 if bits == 16 and self.chains_operators else bits / 8
        return elements * size / self.activation_bytes_per_cycle + _CYCLES_TO_START


def quantization_policy(npu: EthosU, target: Target) -> Policy:
    def float_substitute(node: Node) -> Node | None:
        return convolution_substitute(node) if npu.objection(node) else None

    return Policy(
        target,
        prefers_16_bits=False,
        only_8_bits=frozenset(() if npu.is_u85 else (Op.MATMUL, Op.TRANSPOSE_CONV2D)),
        result_bits=16,
        cheap_32_bit_sums=False,
        gates_in_16_bits=True,
        rescales_once=True,
        cheap_wide_outputs=False,
        leaves_room_for_features=False,
        channel_scales_anywhere=False,
        chains_operators=npu.is_u85,
        cheap_wide_tables=False,
        least_wide_table_size=0 if npu.is_u85 else _LEAST_WIDE_TABLE_SIZE,
        least_table_sqnr=_LEAST_TABLE_SQNR_DB,
        slow_constant_operands=not npu.is_u85,
        cheap_depthwise=True,
        compresses_weights=True,
        adder_shifts=_ADDER_SHIFTS,
        most_divisions=_MOST_DIVISIONS,
        lanes=_BRICK_CHANNELS,
        skips_row_scaling=True,
        longest_pooled_mean=_LONGEST_POOLED_MEAN,
        float_substitute=float_substitute,
        widening_budget=_WIDENING_BUDGET,
        cheap_widening_rate=_CHEAP_WIDENING_RATE[npu.family],
        costs=_Cycles(
            npu.macs,
            _WEIGHT_BYTES_PER_CYCLE[npu.family],
            npu.macs / _MACS_PER_BYTE_WRITTEN[npu.family],
            npu.is_u85,
        ),
    )
