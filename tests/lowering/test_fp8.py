import pytest
import torch

import tosakit
from tests.support import FP, check_float, module_of

TYPES = [(torch.float8_e4m3fn, "fp8e4m3"), (torch.float8_e5m2, "fp8e5m2")]


@pytest.mark.parametrize(("dtype", "extension"), TYPES)
def test_casts_round_and_overflow_as_in_pytorch(dtype, extension):
    edges = torch.tensor([1e-3, 448, 470, -1e3, 6e4, 1e6, torch.inf, torch.nan])
    x = torch.cat([torch.randn(56) * 20, edges]).reshape(8, 8)
    check_float(lambda x: x.to(dtype).T[1:].float(), x, target=f"{FP}+{extension}", rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "extension"), TYPES)
def test_ports_survive_saving(dtype, extension, tmp_path):
    model, x = module_of(lambda x: torch.cat([x.T, x.T])), torch.randn(3, 4).to(dtype)
    tosakit.compile(model, (x,), f"{FP}+{extension}", whole=True).save(tmp_path / "program")
    actual = tosakit.load(tmp_path / "program")(x)
    assert actual.dtype is dtype and torch.equal(actual.float(), model(x).float())


def test_scaled_product():
    def function(a, b, scale):
        a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
        return torch._scaled_mm(a, b.T, scale, scale, out_dtype=torch.float32)

    a, b = torch.randn(2, 16, 16)
    check_float(function, a, b, torch.tensor(0.3), target=f"{FP}+fp8e4m3")


def test_the_reason_names_the_missing_extension():
    program = tosakit.compile(module_of(lambda x: x.to(torch.float8_e5m2)), (torch.randn(3),))
    assert "needs +fp8e5m2" in program.fallbacks[0].reason


def test_products_are_summed_in_fp32_and_rounded_once():
    dtype, convolve = torch.float8_e4m3fn, torch.nn.functional.conv1d
    x, weight = (torch.randint(-12, 13, (2, 4, 4)).to(dtype) for _ in range(2))
    model = module_of(lambda x, weight: (x @ weight, convolve(x, weight), x * weight))
    program = tosakit.compile(model, (x, weight), f"{FP}+fp8e4m3", whole=True)
    for actual, expected in zip(program(x, weight), model(x.float(), weight.float())):
        assert torch.equal(actual.float(), expected.to(dtype).float())
