"""Models of other kinds than MLPerf Tiny's, with seeded random weights."""

import torch
from torch import nn

from benchmarks.cortex_m.networks import conv, head, separable


class _GRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.out = nn.GRU(40, 64, batch_first=True), nn.Linear(64, 12)

    def forward(self, x):
        return self.out(self.gru(x)[0][:, -1])


class _LogMel(nn.Module):
    def __init__(self):
        super().__init__()
        distances = (torch.arange(129.0)[:, None] - torch.linspace(3, 120, 40)).abs()
        self.register_buffer("window", torch.hann_window(256))
        self.register_buffer("bands", (1 - distances / 3).clamp(min=0))

    def forward(self, x):
        power = torch.stft(x, 256, 128, window=self.window, return_complex=True).abs() ** 2
        return (power.transpose(1, 2) @ self.bands + 1e-6).log()


class _InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        wide = inputs * expansion
        expand = conv(inputs, wide, 1) if expansion > 1 else []
        filtered = conv(wide, wide, 3, stride, groups=wide)
        self.body = nn.Sequential(*expand, *filtered, *conv(wide, outputs, 1, relu=False))
        self.adds = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + self.body(x) if self.adds else self.body(x)


def _odd_channels():
    blocks = [*separable(13, 27, 2), *conv(27, 35, 3), *separable(35, 51, 2)]
    return [*conv(3, 13, 3), *blocks, *head(8, 51, 7)]


def _transformer():
    return [nn.TransformerEncoderLayer(64, 4, 128, 0, "gelu", batch_first=True) for _ in range(2)]


def _mobilenet_v2():
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    layers, inputs = conv(3, 32, 3, 2), 32
    for outputs, count, stride in stages:
        for index in range(count):
            expansion = 1 if outputs == 16 else 6
            layers.append(_InvertedResidual(inputs, outputs, 1 if index else stride, expansion))
            inputs = outputs
    return [*layers, *conv(320, 1280, 1), *head(3, 1280, 10)]


MODELS = {
    "odd_channels": (_odd_channels, (3, 31, 31)),
    "gru": (lambda: [_GRU()], (16, 40)),
    "transformer": (_transformer, (32, 64)),
    "log_mel": (lambda: [_LogMel()], (4000,)),
    "mobilenet_v2": (_mobilenet_v2, (3, 96, 96)),
}
