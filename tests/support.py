"""What the compiler's tests share."""

import copy
from collections import Counter
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import tosa_ref
import tosakit
from tosa_ref.arm import check_profile, run_reference_model
from tosakit.compiling.claiming import capture
from tosakit.compiling.options import Options
from tosakit.compiling.stages import Export, Source

FP, INT, INT16 = "TOSA-1.0+FP", "TOSA-1.0+INT", "TOSA-1.0+INT+int16"
MI, BI = "TOSA-0.80+MI", "TOSA-0.80+BI"
U55, U85 = "ethos-u55-128", "ethos-u85-256"
CALIBRATION_BATCHES = 8

on_pinned_torch = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."),
    reason="it lists the operators of the release of PyTorch that the dev extra pins",
)


class Net(torch.nn.Module):
    """Computes `function(self, *args)`; keywords become submodules or buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            add = self.add_module if isinstance(part, torch.nn.Module) else self.register_buffer
            add(name, part)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def source_of(model, example, target, calibration=None, **options):
    """What the pipeline's steps take, for a test that runs them one by one."""
    traces = capture([Export(torch.export.export(model, tuple(example)))])
    return Source(traces, tosakit.Target.parse(target), Options(**options), calibration, model)


def retune(monkeypatch, module, **constants):
    """Give one module of the quantizer other empirical constants."""
    monkeypatch.setattr(module, "TUNING", replace(module.TUNING, **constants))


def module_of(function):
    return Net(lambda _, *args: function(*args))


def sqnr(expected, actual):
    expected, actual = expected.double(), actual.double()
    return float(10 * torch.log10(expected.square().sum() / (expected - actual).square().sum()))


def operators(program):
    """The operators of a program's files, in order, constants aside."""
    nodes = [n for d in program.delegates for n in tosa_ref.load(d.tosa).graph.nodes]
    return [n.op for n in nodes if n.op not in ("INPUT", "RESULT", "CONST", "CONST_SHAPE")]


def counts(program):
    return Counter(operators(program))


def check_with_arm(program, *args, rtol=1e-4, atol=1e-4):
    """Each 1.0 file passes Arm's profile check, and Arm's model agrees with our interpreter."""
    if program.target.version != "1.0":
        return
    for delegate, inputs in zip(program.delegates, program.delegate_inputs(*args), strict=True):
        check_profile(delegate.tosa, program.target)
        theirs = run_reference_model(delegate.tosa, inputs)
        for name, ours in tosa_ref.load(delegate.tosa).run(inputs).items():
            if ours.dtype.kind in "biu":
                np.testing.assert_array_equal(ours, theirs[name])
            else:
                ours, other = ours.astype(np.float32), theirs[name].astype(np.float32)
                np.testing.assert_allclose(ours, other, rtol=rtol, atol=atol)


def eager(model, *args):
    """The model's outputs, leaving it and the arguments as they were."""
    with torch.no_grad():
        return copy.deepcopy(model)(*pytree.tree_map_only(torch.Tensor, torch.clone, args))


def check_float(model, *args, target=FP, host=(), rtol=1e-4, atol=1e-5, **options):
    """Compile, and compare with eager PyTorch and Arm's tools. `host` lists the fallbacks."""
    model = model if isinstance(model, torch.nn.Module) else module_of(model)
    program = tosakit.compile(model, args, target, **options)
    assert [fallback.op for fallback in program.fallbacks] == list(host), program
    check_with_arm(program, *args, rtol=max(rtol, 1e-4), atol=max(atol, 1e-4))
    expected = eager(model, *args)
    torch.testing.assert_close(program(*args), expected, rtol=rtol, atol=atol, equal_nan=True)
    return program


def _draw_like(tensor, generator):
    """Other data with about the same distribution, and the same signs."""
    if tensor.is_floating_point():
        # Infinities belong to additive masks, so they stay in place. Resampling alone would keep
        # the tensor's exact extremes, so each value is also moved by about a tenth of itself.
        finite = tensor.isfinite()
        values, draw = tensor[finite], tensor.clone()
        picked = values[torch.randint(len(values), values.shape, generator=generator)]
        factors = (0.1 * torch.randn(values.shape, generator=generator)).exp()
        draw[finite] = picked * factors.to(tensor.dtype)
        return draw
    low, high = int(tensor.min()), int(tensor.max())
    if tensor.dim() and low >= 0 and high <= 1:
        # Each row of a mask keeps its count, so that none is wholly masked by chance.
        return tensor.gather(-1, torch.rand(tensor.shape, generator=generator).argsort(-1))
    # Ids outside the given range might not be valid.
    return torch.randint(low, high + 1, tensor.shape, generator=generator).to(tensor.dtype)


def draws_like(args, count=CALIBRATION_BATCHES):
    """Calibration data that resembles the arguments, but has neither their values nor their range.

    All elements of a tensor are taken to be alike. Where channels differ, make the data yourself.
    """
    draw = partial(_draw_like, generator=torch.Generator().manual_seed(1))
    return [pytree.tree_map_only(torch.Tensor, draw, args) for _ in range(count)]


def check_integer(model, *args, target=INT, host=(), decibels=20, calibration=None, **options):
    """As `check_float`, but each float output must keep an SQNR. Calibration never sees `args`."""
    model = model if isinstance(model, torch.nn.Module) else module_of(model)
    calibration = calibration or draws_like(args)
    program = tosakit.compile(model, args, target, calibration=calibration, **options)
    assert [fallback.op for fallback in program.fallbacks] == list(host), program
    check_with_arm(program, *args)
    expected, actual = pytree.tree_leaves(eager(model, *args)), pytree.tree_leaves(program(*args))
    for want, got in zip(expected, actual, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.is_floating_point():
            assert sqnr(want, got) >= decibels
        else:
            assert torch.equal(want, got)
    return program


@cache
def start_lazy_device():
    """It has values and is not the CPU, so it stands in for a GPU."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
