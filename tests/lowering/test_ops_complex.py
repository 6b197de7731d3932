"""Complex numbers and Fourier transforms."""

import pytest
import torch
from torch import fft, randn

import tosakit
from tests.support import FP, INT, U55, Net, check_float, check_integer, counts, module_of, sqnr


def complex_randn(*shape):
    return randn(shape, dtype=torch.complex64)


def written(a, b, x):
    a = a.clone()
    a[1] = b
    a.real[0] += x[0]
    return a.mul_(2j)


FUNCTIONS = {
    "arithmetic": lambda a, b, x: (a + b, a - x, 2 - a, a * b, x * a, a * 2j, x * 1j, -a, a**2),
    "quotients": lambda a, b, x: (a / b, a / x, x / b, a / 3, 1 / a, a * 1e25 / (b * 1e25)),
    "functions": lambda a, b, x: (
        a.abs(),
        a.angle(),
        a.exp(),
        a.log(),
        a.conj() * b,
        a.conj().imag,
    ),
    "making": lambda a, b, x: (torch.complex(x, x[0]), torch.polar(x, x * 9), x.to(a.dtype)),
    "views": lambda a, b, x: (a.T[1:, ::2], a.flatten().flip(0), a[[2, 0]], *a.chunk(2, 1), a.mH),
    "joining": lambda a, b, x: (torch.cat([a, x]), torch.stack([a, a]), a.where(x > 0, b)),
    "sums": lambda a, b, x: (a.sum(1), a.mean(), a @ b, a.T @ a, torch.einsum("ab,b->a", a, b)),
    "writes": written,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_complex_inputs_and_outputs(function):
    check_float(function, complex_randn(3, 4), complex_randn(4).conj(), randn(3, 4))


def test_complex_tensors_cross_to_the_host_and_survive_saving(tmp_path):
    model, z = module_of(lambda z: (z * 2j).sqrt() + z), complex_randn(1, 3, 4)
    program = check_float(model, z, host=["aten.sqrt.default"], nhwc_io=True)
    assert "complex" in program.fallbacks[0].reason
    program.save(tmp_path / "program")
    torch.testing.assert_close(tosakit.load(tmp_path / "program")(z), model(z))


def test_double_precision_stays_on_the_host():
    check_float(lambda z: z * 2, complex_randn(3).cdouble(), host=["aten.mul.Tensor"])


def test_quantized_complex_ports():
    model, z = module_of(lambda z: fft.fft(z * z.conj().flip(0))), complex_randn(8, 16)
    data = [(complex_randn(8, 16),) for _ in range(16)]
    program = tosakit.compile(model, (z,), INT, calibration=data, whole=True)
    assert sqnr(torch.view_as_real(model(z)), torch.view_as_real(program(z))) > 25
    with pytest.raises(ValueError, match="complex"):
        tosakit.compile(model, (z,), INT, calibration=data, integer_io=True)


@pytest.mark.parametrize("check", [check_float, check_integer])
def test_rotary_embedding(check):
    def rotate(self, x, positions):
        pairs = torch.view_as_complex(x.view(4, 3, 2))
        return torch.view_as_real(pairs * self.turns[positions]).flatten(1)

    model = Net(rotate, turns=torch.polar(torch.ones(9, 3), randn(9, 3)))
    check(model, randn(4, 6), torch.tensor([0, 8, 2, 3]))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_transforms(norm):
    def function(x, z):
        of_reals = [f(x, norm=norm) for f in (fft.fft, fft.rfft, fft.ihfft, fft.rfft2, fft.ifftn)]
        of_complex = [f(z, norm=norm) for f in (fft.ifft, fft.irfft, fft.hfft, fft.irfft2)]
        return of_reals, of_complex, fft.fft(z, 7, 0), fft.irfft(z, 5, 1), fft.fftshift(z)

    check_float(function, randn(2, 5, 6), complex_randn(3, 4, 5))


@pytest.mark.parametrize("target", [FP, f"{FP}+fft"])
@pytest.mark.parametrize("length", [1030, 4096])
def test_long_transforms_need_no_large_matrix(length, target):
    def function(x):
        return fft.rfft(x, norm="ortho"), fft.irfft(fft.rfft(x) * 2j)

    program = check_float(function, randn(2, length), target=target)
    assert len(program.delegates[0].tosa) < 500_000
    assert ("RFFT2D" in counts(program)) == (target != FP and length == 4096)


def test_a_large_prime_length_stays_on_the_host():
    program = check_float(fft.rfft, randn(2053), host=["aten.fft_rfft.default"])
    assert "the limit is 2,048" in program.fallbacks[0].reason


@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 40, "hop_length": 16},
        {"n_fft": 46, "hop_length": 2, "normalized": True},
        {"n_fft": 40, "onesided": False},
    ],
)
def test_short_time_transform_and_its_inverse(options):
    def function(self, x):
        z = torch.stft(x, window=self.window, win_length=40, return_complex=True, **options)
        return z, torch.istft(z * 1j + z, window=self.window, win_length=40, length=190, **options)

    check_float(Net(function, window=torch.hann_window(40)), randn(2, 200))


@pytest.mark.parametrize("target", [INT, U55, f"{INT}+FP+fft"])
def test_quantized_power_spectrogram(target):
    def function(self, x):
        z = torch.stft(x, 64, 32, window=self.window, center=False, return_complex=True)
        return z.abs() ** 2

    check_integer(Net(function, window=torch.hann_window(64)), randn(1, 512), target=target)
