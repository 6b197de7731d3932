"""The tester runs a Cortex-M's C on QEMU."""

import pytest
import torch
from torch import nn

from tests.support import U55, Net
from tosakit.backends import BuildError
from tosakit.backends.cortex_m.qemu.harness import Harness
from tosakit.testing import CortexMPipelineINT


def convolution(target):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU())
    return CortexMPipelineINT(model, (torch.randn(1, 4, 6, 6),), "aten.conv2d", target=target)


def beside_an_npu():
    model = Net(lambda m, x: m.layer(x).topk(2).values, layer=nn.Linear(8, 300))
    options = {"target": f"{U55}+cortex-m55", "n_expected_delegates": 2}
    return CortexMPipelineINT(model, (torch.randn(2, 8),), "aten.topk", **options)


def partly_in_float():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    pipeline = CortexMPipelineINT(model, (torch.randn(4, 8),), "aten.tanh")
    pipeline.quantizer.set_module_type(nn.Tanh, None)
    return pipeline


@pytest.mark.system
@pytest.mark.parametrize("processor", ["m55", "m85", "m33", "m7", "m4", "m0plus"])
def test_each_processor_runs(processor):
    convolution(f"cortex-{processor}").run()


@pytest.mark.system
@pytest.mark.parametrize(
    ("build", "bit"),
    [(lambda: convolution("cortex-m4"), 1), (beside_an_npu, 1), (partly_in_float, 64)],
    ids=["integers", "beside_an_npu", "partly_in_float"],
)
def test_one_wrong_bit_in_the_c_is_found(monkeypatch, build, bit):
    (pipeline := build()).run()
    on_qemu = Harness.on_qemu

    def faulty(self, *args, **kwargs):
        port = self.codes[0].outputs[0] + self.cases[0].graph.outputs[0].dtype.numpy.itemsize - 1
        self.source = self.source.replace("_run(arena);", f"_run(arena); arena[{port}] ^= {bit};")
        return on_qemu(self, *args, **kwargs)

    monkeypatch.setattr(Harness, "on_qemu", faulty)
    with pytest.raises(AssertionError, match="differs in the C for cortex-m"):
        pipeline.tester.run_method_and_compare_outputs()


def test_a_missing_tool_is_named_and_the_tosa_can_be_checked_without_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    pipeline = convolution("cortex-m55")
    with pytest.raises(BuildError, match="needs arm-none-eabi-gcc"):
        pipeline.run()
    pipeline.tester.run_method_and_compare_outputs(stage="to_edge_transform_and_lower")
