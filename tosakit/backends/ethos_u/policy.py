"""How to quantize for an Ethos-U. Each choice was kept or dropped by Vela's per-layer figures."""

from quantizer import AdderShifts, Policy
from tosa_ref import Node, Op, Target
from tosakit.backends.ethos_u.backend import EthosU
from tosakit.backends.ethos_u.forms import convolution_substitute

# Interpolating takes several passes over the data, so an int8 table has to be poor to need it.
_LEAST_TABLE_SQNR_DB = 22.0
# Only with these shifts does a U55 rescale a sum's operands and add them in one pass.
_ADDER_SHIFTS = AdderShifts(unlike_8_bit_scales=19, otherwise=14)
# The NPU sums only along the last axis, but it pools quickly.
_LONGEST_POOLED_MEAN = 64


def quantization_policy(npu: EthosU, target: Target) -> Policy:
    def float_substitute(node: Node) -> Node | None:
        return convolution_substitute(node) if npu.objection(node) else None

    return Policy(
        target,
        prefers_16_bits=False,
        only_8_bits=frozenset(() if npu.is_u85 else (Op.MATMUL, Op.TRANSPOSE_CONV2D)),
        narrow_between_operators=True,
        channel_scales_anywhere=False,
        cheap_wide_tables=False,
        least_table_sqnr=_LEAST_TABLE_SQNR_DB,
        adder_shifts=_ADDER_SHIFTS,
        skips_row_scaling=True,
        longest_pooled_mean=_LONGEST_POOLED_MEAN,
        float_substitute=float_substitute,
    )
