"""VGF files, on Arm's emulation layer over software Vulkan."""

import sys
import unittest

import numpy as np
import pytest
import torch

import tosa_ref
import tosakit
from tests.deploy import programs
from tests.support import FP, Net
from tosakit.deploy import vgf, vulkan
from tosakit.testing import VgfPipeline


def assert_as_the_tosa(outputs, delegate, arrays):
    expected = tosa_ref.load(delegate.tosa).run(arrays)
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        if array.dtype.kind in "biu":
            np.testing.assert_array_equal(outputs[name], array, strict=True)
        else:
            close = 1e-5 if array.itemsize == 4 else 1e-2
            got, want = outputs[name].astype(float), array.astype(float)
            np.testing.assert_allclose(got, want, close, close, strict=True)


@pytest.mark.system
@pytest.mark.parametrize(("case", "target"), programs.ON_VULKAN)
def test_the_file_computes_what_the_tosa_does(case, target, tmp_path):
    program, calls = programs.CASES[case](target)
    program.to_vgf(tmp_path / "m.vgf")
    program(*calls[0])
    [delegate], [arrays] = program.delegates, program.delegate_inputs(*calls[1])
    outputs = vulkan.run_file((tmp_path / "m.vgf").read_bytes(), delegate, arrays)
    assert_as_the_tosa(outputs, delegate, arrays)


@pytest.mark.system
def test_each_delegate_runs_with_ports_of_every_type():
    def forward(m, x, scalar, mask, half, brain):
        y = torch.where(mask, x, scalar).double().sin().float()
        return y.sum(), y > 0, half * 2, brain + 1, y + 1, y + 1

    x = torch.randn(5)
    call = x, torch.tensor(2.0), x > 0, x.half(), x.bfloat16()
    program = tosakit.compile(Net(forward), call, FP + "+bf16")
    results = vulkan.run(program, *call)
    assert len(results) == 2
    for result in zip(results, program.delegates, program.delegate_inputs(*call)):
        assert_as_the_tosa(*result)


@pytest.mark.system
def test_the_converters_refusal_is_reported(tmp_path):
    model = Net(lambda m, x: torch.cond(x.sum() > 0, torch.sigmoid, torch.tanh, (x,)))
    program = tosakit.compile(model, (torch.ones(2),), FP + "+controlflow")
    with pytest.raises(tosakit.DeployError, match=r"(?s)model-converter failed.*cond_if"):
        program.to_vgf(tmp_path / "m.vgf")
    assert not any(tmp_path.iterdir())


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    program, _ = programs.recurrent(FP)
    monkeypatch.setitem(sys.modules, "model_converter", None)
    assert "tosakit[vulkan]" in vulkan.unavailable_reason()
    with pytest.raises(tosakit.DeployError, match=r"tosakit\[vgf\]"):
        program.to_vgf(tmp_path / "m.vgf")
    monkeypatch.setattr(vgf, "package_folder", lambda name: tmp_path)
    monkeypatch.delenv("TOSAKIT_VULKAN", raising=False)
    assert "TOSAKIT_VULKAN must name" in vulkan.unavailable_reason()
    monkeypatch.setenv("TOSAKIT_VULKAN", str(tmp_path))
    assert "lacks lavapipe" in vulkan.unavailable_reason()
    assert not any(tmp_path.iterdir())


def linear_pipeline(quantize):
    return VgfPipeline(torch.nn.Linear(4, 3), (torch.randn(2, 4),), [], quantize=quantize)


@pytest.mark.system
@pytest.mark.parametrize("quantize", [True, False])
def test_the_pipeline_compares_with_vulkan(quantize, monkeypatch):
    assert vulkan.unavailable_reason() is None
    linear_pipeline(quantize).run()
    run_file = vulkan.run_file
    monkeypatch.setattr(
        vulkan, "run_file", lambda *args: {name: -a for name, a in run_file(*args).items()}
    )
    with pytest.raises(AssertionError, match="differs from Vulkan"):
        linear_pipeline(quantize).run()


def test_the_pipeline_skips_with_the_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "model_converter", None)
    with pytest.raises(unittest.SkipTest, match="model_converter is not installed"):
        linear_pipeline(True).run()
