"""Values of wide range, int16 samples and raw readings, however the model spells them."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import tosakit
from tests.support import INT, INT16, U55, U85, Net, check_with_arm, counts, eager, module_of, sqnr

pytestmark = pytest.mark.filterwarnings("error::tosakit.AccuracyWarning")

WINDOW = torch.hann_window(128)
BANK = (1 - (torch.arange(65.0)[:, None] - torch.linspace(3, 60, 12)).abs() / 5).clamp(min=0)


def compiled(model, draw, target, count=8, **options):
    data = [draw() for _ in range(count)]
    options = {"whole": True, "min_sqnr": None} | options
    return tosakit.compile(model, data[0], target, calibration=data, **options)


def voice(level, length=384):
    """Harmonics that fall by 30 dB, over noise 45 dB down, in steps of an int16."""
    angle = (0.1 + 0.1 * torch.rand(())) * torch.arange(length)
    wave = sum(torch.sin(k * angle) / k**1.5 for k in range(1, 11)) + 0.005 * randn(length)
    return (level * wave[None] * 16384).round().to(torch.int16)


def spectrum(pcm):
    return torch.stft(pcm / 32768, 128, 64, window=WINDOW, center=False, return_complex=True)


def by_convolution(pcm):
    turns = torch.arange(65)[:, None] * torch.arange(128) * (torch.pi / 64)
    z = F.conv1d(
        pcm[:, None] / 32768, (torch.cat([turns.cos(), turns.sin()]) * WINDOW)[:, None], stride=64
    )
    return z[:, :65] ** 2 + z[:, 65:] ** 2


def whisper(pcm):
    bels = (BANK.T @ spectrum(pcm).abs() ** 2).clamp(min=1e-10).log10()
    return 10 * torch.maximum(bels, bels.max() - 8)


def emphasized(pcm):
    frames = pcm.float().view(3, 128)
    frames = frames - frames.mean(1, keepdim=True)
    frames = frames - 0.97 * F.pad(frames, (1, -1))
    return 4.3 * (torch.fft.rfft(frames * WINDOW).abs().square() @ BANK).log()


def in_two_steps(pcm):
    power = torch.fft.rfft(pcm * torch.hann_window(384), 1024).abs() ** 2
    return 10 * power[:, 1:].view(16, 32).sum(1).log10()


def levelled(pcm):
    frames = pcm[0].unfold(0, 96, 72).float().clamp(-30000, 30000)
    frames = frames / (frames.abs().amax() + 1)
    power = torch.fft.rfft(frames * torch.hann_window(96), 128).abs() ** 2
    return 10 * (power @ BANK)[:, [0, 5, 2, 11]].log10()


DECIBELS = {
    "levelled": levelled,
    "emphasized": emphasized,
    "in_two_steps": in_two_steps,
    "abs": lambda pcm: 10 * (spectrum(pcm).abs().pow(2).mT @ BANK + 1e-10).log10(),
    "pairs": lambda pcm: 3 * (torch.view_as_real(spectrum(pcm)).square().sum(-1).mT @ BANK).log2(),
    "conjugate": lambda pcm: 4.3 * (((z := spectrum(pcm)) * z.conj()).real.mT @ BANK).log(),
    "amplitudes": lambda pcm: 20 * (spectrum(pcm).abs().mT @ BANK).clamp(min=1e-5).log10(),
    "convolution": lambda pcm: 4.3 * (1e9 * by_convolution(pcm).mT @ BANK).log1p(),
    "bank_on_the_left": whisper,
    "pooled": lambda pcm: 10 * (F.avg_pool1d(by_convolution(pcm), 2) + 1e-9).log10(),
    "energy": lambda pcm: 20 * (pcm.float().view(6, 64).square().mean(1).sqrt() + 1e-3).log10(),
}
EVERYWHERE = [(name, U55) for name in DECIBELS] + [("abs", t) for t in (INT, INT16, U85)]


@pytest.mark.parametrize(("name", "target"), [*EVERYWHERE, ("bank_on_the_left", INT)])
def test_decibels_of_sound_over_a_range_of_50_db(name, target):
    model, levels = module_of(DECIBELS[name]), iter([1.5, 0.002] * 4)
    program = compiled(model, lambda: (voice(next(levels)),), target)
    for pcm in map(voice, (1, 0.05, 0.003)):
        assert (program(pcm) - model(pcm)).abs().mean() < 0.3
    check_with_arm(program, pcm)


@pytest.mark.parametrize("target", [INT16, U55])
def test_silence_and_full_scale_give_what_float_does(target):
    model = module_of(lambda pcm: 10 * (by_convolution(pcm).mT @ BANK + 1e-6).log10())
    levels = iter([2, 0] * 4)
    program = compiled(model, lambda: (voice(next(levels) / 2),), target, precision={model: 16})
    loudest = (torch.randint(2, (1, 384)) * 65535 - 32768).to(torch.int16)
    for pcm in (torch.zeros_like(loudest), loudest):
        assert (program(pcm) - model(pcm)).abs().max() < 0.1
        check_with_arm(program, pcm)


def test_a_layer_hears_a_magnitude_spectrum_at_any_volume():
    layer = nn.Linear(65, 8, bias=False)
    model = Net(lambda self, pcm: self.layer(by_convolution(pcm).sqrt().mT), layer=layer)
    program = compiled(model, lambda: (voice(1),), INT)
    quiet = voice(0.02)
    assert sqnr(eager(model, quiet), program(quiet)) > 25


def test_a_streamed_transform_needs_no_matrix_of_its_whole_length():
    model = module_of(lambda pcm: 20 * torch.fft.rfft(pcm / 32768, 512).abs().log10())
    program, pcm = compiled(model, lambda: (voice(1),), INT16), voice(0.3)
    assert (program(pcm) - model(pcm)).abs().mean() < 0.1
    assert len(program.delegates[0].tosa) < 384 * 257


def centred(x):
    return x - x.mean(-1, keepdim=True)


SCALE_FREE = {
    "root": lambda x: centred(x) / (centred(x).pow(2).mean(-1, keepdim=True) + 1e-12).sqrt(),
    "std": lambda x: centred(x) / (x.std(-1, keepdim=True) + 1e-6),
    "moments": lambda x: x * (x.square().mean(0) - x.mean(0) ** 2 + 1e-9) ** -0.5,
    "repeated": lambda x: x / (x * x).sum(1, True).expand(8, 64).sqrt().sum(0),
    "absolute": lambda x: x / x.abs().mean(-1, keepdim=True),
    "peak": lambda x: x**2 / (x**2).amax(1, keepdim=True),
    "joined": lambda x: (
        x[:, :1] / torch.cat([x**2, F.pad(x * x * 3, (1, 0))], 1).sum(1, True).sqrt()
    ),
    "signed": lambda x: x[1:] / (x[:1].abs() + x[:1].abs().mean()).mul(torch.arange(64) % 2 - 0.5),
}


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("name", SCALE_FREE)
def test_a_quotient_is_right_for_inputs_far_smaller_than_were_calibrated(name, target):
    model = module_of(SCALE_FREE[name])
    program = compiled(
        model, lambda: (randn(8, 64),), target, precision={model: 16} if target == U55 else {}
    )
    x = randn(8, 64) / 30
    assert sqnr(model(x), program(x)) > 28
    check_with_arm(program, x)


@pytest.mark.parametrize("target", [INT, U55])
def test_a_mean_under_a_float_mask_takes_shorter_sequences(target):
    model = module_of(lambda x, keep: (x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True))

    def call(least, most):
        return torch.rand(2, 32, 16), (
            torch.arange(32) < torch.randint(least, most, (2, 1))
        ).float()

    program, short = compiled(model, lambda: call(20, 33), target), call(6, 9)
    assert sqnr(model(*short), program(*short)) > 20


def test_a_log_that_leaves_zeros_out_still_does():
    model = module_of(lambda x: torch.where(x > 0, x.log(), 0))
    program = compiled(model, lambda: (torch.randint(9, (64,)) / 4,), INT)
    assert program(torch.zeros(64)).abs().max() < 0.05


def test_the_log_of_counts_tells_small_ones_apart():
    model = module_of(torch.log1p)
    program = compiled(model, lambda: ((10 ** (4 * torch.rand(64))).floor() - 1,), U55)
    counted = torch.arange(64.0)
    assert (program(counted) - model(counted)).abs().max() < 0.05


@pytest.mark.parametrize("target", [INT, U55])
def test_a_mean_of_squares_is_an_accurate_output_at_any_size(target):
    model = module_of(lambda a, b: (a - b).square().mean(1))
    program = compiled(model, lambda: (a := randn(4, 32), a + 0.3 * randn(4, 32)), target)
    for distance in (0.01, 1):
        a = randn(4, 32)
        b = a + distance * randn(4, 32)
        assert sqnr(model(a, b), program(a, b)) > 35


@pytest.mark.parametrize(
    "function", [F.softplus, F.softsign, F.mish, lambda x: 1 / (1 + (-x).exp()), torch.square]
)
def test_an_activation_that_merely_holds_a_log_or_a_division_stays_one_table(function):
    program = compiled(module_of(function), lambda: (randn(4, 32),), U55)
    assert "CLZ" not in counts(program) and program.delegates[0].inputs[0].dtype == np.int8


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("kept", [torch.int16, torch.float32])
def test_int16_samples_stay_exact_in_ports_and_state_over_their_whole_range(kept, target):
    def step(self, pcm):
        frame = torch.cat([self.past, pcm if kept == torch.int16 else pcm / 32768], 1)
        self.past.copy_(frame[:, 8:])
        return frame.float()

    model = Net(step, past=torch.zeros(1, 24, dtype=kept))
    program = compiled(model, lambda: ((100 * randn(1, 8)).to(torch.int16),), target)
    assert {(port.dtype.name, port.limits) for port in program.delegates[0].inputs} == {
        ("int16", None)
    }
    for pcm in torch.randint(-32768, 32768, (5, 1, 8), dtype=torch.int16):
        assert torch.equal(program(pcm), model(pcm))


def test_int16_that_is_also_used_as_an_integer_stays_one():
    model = module_of(lambda pcm: (pcm + 1, pcm.float().tanh()))
    program = compiled(model, lambda: (torch.randint(-3, 3, (8,), dtype=torch.int16),), INT)
    pcm = torch.arange(-4, 4, dtype=torch.int16).clamp(-3, 2)
    assert torch.equal(program(pcm)[0], pcm + 1)


MEAN = torch.tensor([1013.0, 22, 45, 0, 0, 9.81, 600, 3.3])
SPREAD = torch.tensor([4.0, 4, 12, 0.3, 0.3, 0.3, 200, 0.05])
NORMALIZED = {
    "divided": lambda x: (x - MEAN) / SPREAD,
    "batch_norm": lambda x: F.batch_norm(x, MEAN, SPREAD**2),
    "multiplied": lambda x: x * (1 / SPREAD) - MEAN / SPREAD,
}


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("name", NORMALIZED)
def test_raw_readings_lose_little_more_than_their_port_does(name, target):
    model = Net(lambda self, x: self.layer(NORMALIZED[name](x)), layer=nn.Linear(8, 16))
    program = compiled(model, lambda: (MEAN + SPREAD * randn(16, 8),), target)
    port, x = program.delegates[0].inputs[0], MEAN + SPREAD * randn(16, 8).clamp(-2, 2)
    assert port.scale < 0.055
    best = sqnr(eager(model, x), eager(model, (x / port.scale).round() * port.scale))
    assert sqnr(eager(model, x), program(x)) > best - 2


def test_a_u55_multiplies_matrices_in_16_bits_on_request():
    model, a, b = module_of(lambda a, b: (a @ b).softmax(-1) @ b.mT), randn(8, 16), randn(16, 8)
    program = compiled(model, lambda: (randn(8, 16), randn(16, 8)), U55, precision={model: 16})
    narrow = compiled(model, lambda: (randn(8, 16), randn(16, 8)), U55)
    assert sqnr(model(a, b), program(a, b)) > sqnr(model(a, b), narrow(a, b)) + 15
