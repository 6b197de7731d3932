"""A lone BatchNorm2d through the tester, written as tests for ExecuTorch are."""

import itertools
import unittest

import torch
from parameterized import parameterized

from tosakit import testing as common
from tosakit.testing import ArmTester

ATEN = "torch.ops.aten._native_batch_norm_legit_no_training.default"
EDGE = "executorch_exir_dialects_edge__ops_aten__native_batch_norm_legit_no_training_default"
DELEGATE = "torch.ops.higher_order.executorch_call_delegate"
FILLS = (torch.zeros, torch.ones, torch.rand, torch.randn)
SHAPES = ((1, 32, 112, 112), (3, 4, 5, 6), (1, 3, 254, 254))
FIELDS = ("weight", "bias", "running_mean", "running_var")
MIXES = [mix for count in range(5) for mix in itertools.combinations(FIELDS, count)]

# Every mix of parameters, affine or not, while the fills and shapes go round.
CASES = [
    (f"{fill.__name__}_{shape[1]}_{'affine' if affine else 'plain'}", fill, shape, affine, mix)
    for (mix, affine), (shape, fill) in zip(
        itertools.product(MIXES, (True, False)), itertools.cycle(itertools.product(SHAPES, FILLS))
    )
]


def batch_norm(channels, affine, random_fields, **options):
    module = torch.nn.BatchNorm2d(channels, affine=affine, **options)
    for field in random_fields:
        values = torch.rand(channels)
        setattr(module, field, torch.nn.Parameter(values) if field in FIELDS[:2] else values)
    return module


class TestBatchNorm2d(unittest.TestCase):
    def lowered(self, spec, fill, shape, affine, mix):
        tester = ArmTester(batch_norm(shape[1], affine, mix), (fill(shape),), compile_spec=spec)
        if spec.target.has_float:
            tester.export().check_not(["torch.ops.quantized_decomposed"])
        else:
            tester.quantize().export().check(["torch.ops.quantized_decomposed"])
        return (
            tester.check_count({ATEN: 1})
            .to_edge()
            .check_count({EDGE: 1})
            .partition()
            .check_count({DELEGATE: 1})
            .check_not([EDGE])
            .to_executorch()
        )

    @parameterized.expand(CASES)
    def test_tosa(self, _, *case):
        for name in ("TOSA-0.80.0+MI", "TOSA-0.80.0+BI", "TOSA-1.0+FP", "TOSA-1.0+INT"):
            tester = self.lowered(common.get_tosa_compile_spec(name), *case)
            tester.run_method_and_compare_outputs(reference_model="1.0" in name)

    @parameterized.expand(CASES)
    def test_u55(self, _, *case):
        tester = self.lowered(common.get_u55_compile_spec(), *case)
        tester.run_method_and_compare_outputs(reference_model=True)
        self.assertGreater(tester.get_artifact().npu[0].cycles, 0)

    @parameterized.expand(itertools.product(FILLS, SHAPES))
    def test_without_running_statistics(self, fill, shape):
        for name, affine in (("TOSA-0.80.0+MI", False), ("TOSA-1.0+FP", True)):
            module = batch_norm(shape[1], affine, FIELDS[:2], track_running_stats=False)
            (
                ArmTester(module, (fill(shape),), common.get_tosa_compile_spec(name))
                .export()
                .check_count({"torch.ops.aten._native_batch_norm_legit.no_stats": 1})
                .to_edge()
                .check(
                    ["executorch_exir_dialects_edge__ops_aten__native_batch_norm_legit_no_stats"]
                )
                .partition()
                .check_count({DELEGATE: 1})
                .check_not(["torch.ops.aten"])
                .to_executorch()
                .run_method_and_compare_outputs(reference_model="1.0" in name)
            )
