"""Seeded random models: what is claimed compiles, is accurate, and cannot overflow."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import BI, INT, INT16, U55, U85, Net, check_integer

C = 6
LAYERS = [
    lambda: nn.Conv2d(C, C, 3, padding=1),
    lambda: nn.Conv2d(C, C, 1, bias=False),
    lambda: nn.Conv2d(C, C, 3, padding=1, groups=C),
    lambda: nn.Conv2d(C, C, 3, padding=1, groups=2, padding_mode="reflect"),
    lambda: nn.Sequential(nn.Conv2d(C, C, 2, 2), nn.ReLU6(), nn.ConvTranspose2d(C, C, 2, 2)),
    lambda: nn.Sequential(nn.MaxPool2d(2), nn.Upsample(scale_factor=2)),
    lambda: nn.Sequential(nn.AvgPool2d(2), nn.Upsample(scale_factor=2, mode="bilinear")),
    lambda: nn.Linear(8, 8),
    lambda: nn.LayerNorm(8),
    lambda: nn.GroupNorm(2, C),
    lambda: nn.PReLU(C),
    lambda: nn.MaxPool2d(3, 1, 1),
    lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    nn.ReLU,
    nn.GELU,
    nn.Hardswish,
    nn.Tanh,
]
FUNCTIONS = [
    lambda a, b: a + b,
    lambda a, b: a - 0.5 * b + 1,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a * b.mean((2, 3), keepdim=True).sigmoid(),
    lambda a, b: torch.maximum(a, -b),
    lambda a, b: torch.cat([a[:, :2], b[:, 2:] * 3], 1),
    lambda a, b: F.pad(a[..., 1:], (0, 1), value=0.5),
    lambda a, b: a.mT.flip(1),
    lambda a, b: a.softmax(-1) @ b,
    lambda a, b: a + b.amax(1, keepdim=True),
    lambda a, b: a.abs().clamp(0.1, 2),
    lambda a, b: a * -2.5,
]


def random_model(seed, steps=12):
    draw, layers, program = random.Random(seed), nn.ModuleList(), []
    for index in range(steps):
        step = draw.choice(FUNCTIONS)
        if draw.random() < 0.6:
            layers.append(draw.choice(LAYERS)())
            step = len(layers) - 1
        program.append((step, max(0, index - draw.randint(0, 1)), draw.randint(0, index)))
    extra = draw.randint(0, steps)

    def forward(m, x):
        values = [x]
        for step, a, b in program:
            is_layer = isinstance(step, int)
            values.append(m.layers[step](values[a]) if is_layer else step(values[a], values[b]))
        return values[-1], values[extra]

    return Net(forward, layers=layers)


@pytest.mark.parametrize("seed", range(40))
def test_random_model(seed):
    target = (INT, INT16, BI, U55, U85)[seed % 5]
    x = torch.randn(1 + seed % 2, C, 8, 8)
    program = check_integer(random_model(seed), x, target=target, decibels=15)
    for extreme in (x * 0, x * 0 + 1e9, x.sign() * 1e9):
        assert all(output.isfinite().all() for output in program(extreme))
