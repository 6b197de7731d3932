"""How to quantize for generated C, which fuses each run of elementwise operators into one loop."""

from dataclasses import dataclass
from typing import ClassVar

from quantizer import Costs, Policy
from tosa_ref import Node, Op, Target


@dataclass(frozen=True)
class _Instructions(Costs):
    """Rough counts, which are enough to rank one widening against another."""

    negligible_bytes: ClassVar[float] = 64 << 10

    per_multiplication: float
    wide_slowdown: float
    """How many times as long a product of 16-bit activations takes."""
    depthwise_slowdown: float
    per_element: float
    """For an elementwise operator, which works in 32 bits whatever its operands have."""

    def product(self, node: Node, bits: int) -> float:
        each = self.per_multiplication * (self.wide_slowdown if bits == 16 else 1)
        each *= self.depthwise_slowdown if node.op == Op.DEPTHWISE_CONV2D else 1
        return node.size * self.terms(node) * each + self.one_pass(node.size, bits)

    def one_pass(self, elements: int, bits: int) -> float:
        # Wider tensors take few more instructions, but RAM is as scarce as time.
        return elements * self.per_element * bits / 8


_COSTS = {
    "helium": _Instructions(0.15, 2, 5, 2),
    "dsp": _Instructions(1.1, 1.1, 2, 8),
    "none": _Instructions(5, 1, 1, 30),
}


def quantization_policy(extension: str, target: Target) -> Policy:
    return Policy(
        target,
        prefers_16_bits=False,
        # An accumulator that is read twice, or that meets another, takes 32 bits of RAM each.
        result_bits=16,
        cheap_32_bit_sums=False,
        rescales_once=True,
        cheap_wide_outputs=False,
        gates_in_16_bits=True,
        chains_operators=True,
        layers_read_tables=True,
        costs=_COSTS[extension],
        # With a budget, widening stops at its goal. It is ample, as 16 bits may double the time.
        widening_budget=3,
    )
