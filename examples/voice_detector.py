"""Train a streaming voice detector, and write it as C for an Ethos-U55, front end included.

Usage: python examples/voice_detector.py [TARGET]

Each call takes 10 ms of int16 samples at 8 kHz, and gives the probability of speech. The sounds
here are made up, so train on recordings for real use. It leaves the C in voice_detector/.
"""

import sys

import torch
from torch import nn

import tosakit

HOP, WINDOW, BANDS = 80, 200, 16


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        mels = (1 + torch.linspace(0, 4000, WINDOW // 2 + 1) / 700).log()
        bands = mels[:, None] * (BANDS + 1) / mels[-1] - torch.arange(1, BANDS + 1)
        self.register_buffer("filters", (1 - bands.abs()).clamp(min=0))
        self.register_buffer("window", torch.hann_window(WINDOW) / 32768)
        self.register_buffer("recent", torch.zeros(1, WINDOW, dtype=torch.int16))
        self.head = nn.Sequential(nn.Linear(BANDS, 32), nn.ReLU(), nn.Linear(32, 1), nn.Sigmoid())

    def of_frames(self, frames):
        power = torch.fft.rfft(frames * self.window).abs() ** 2
        bels = torch.log10(power @ self.filters + 1e-10)
        return self.head(bels - bels.mean(-1, keepdim=True))

    def forward(self, samples):
        self.recent.copy_(torch.cat([self.recent[:, HOP:], samples], 1))
        return self.of_frames(self.recent)


def sound(count, length):
    """Hiss, every other row with a voice over it, at levels from -50 to -10 dB of full scale."""
    angle = (0.08 + 0.12 * torch.rand(count, 1)) * torch.arange(length)
    speaks = torch.arange(count)[:, None] % 2.0
    voice = speaks * torch.rand(count, 1) * sum(torch.sin(k * angle) / k for k in range(1, 15))
    level = 10 ** (4 - 2 * torch.rand(count, 1))
    return (level * (voice + 0.1 * torch.randn(count, length))).to(torch.int16), speaks


torch.manual_seed(0)
model, (frames, speaks) = Detector().eval(), sound(2000, WINDOW)
optimizer = torch.optim.Adam(model.parameters(), 0.02)
for _ in range(100):
    optimizer.zero_grad()
    nn.functional.binary_cross_entropy(model.of_frames(frames), speaks).backward()
    optimizer.step()

calibration, test = ([(hop,) for hop in sound(30, 10 * HOP)[0].view(-1, 1, HOP)] for _ in range(2))
target = sys.argv[1] if len(sys.argv) > 1 else "ethos-u55-128"
program = tosakit.compile(model, calibration[0], target, calibration=calibration, whole=True)
print(program)
agreed = sum(bool(program(*call) > 0.5) == bool(model(*call) > 0.5) for call in test)
print(f"{agreed} of {len(test)} decisions on new sounds equal the float model's")
program.to_c("voice_detector")
