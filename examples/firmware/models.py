"""Compiles the firmware's two models, and writes their C to a folder. Their weights are random.

python models.py generated
"""

import sys

import torch
from torch import nn

import tosakit

TARGET = "ethos-u55-128+cortex-m55"


def keywords():
    """Scores twelve words, from a second of speech features."""
    return nn.Sequential(
        nn.Conv2d(1, 16, (10, 4), 2),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 12),
    )


class Spots(nn.Module):
    """Finds the three most likely places of an object in a picture. The NPU has no top-k."""

    def __init__(self):
        super().__init__()
        self.heat = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 1, 3, 2))

    def forward(self, image):
        return self.heat(image).flatten(1).topk(3)


def main(folder):
    torch.manual_seed(0)
    models = {"keywords": (keywords(), (1, 1, 49, 10)), "spots": (Spots(), (1, 3, 48, 48))}
    for name, (model, shape) in models.items():
        batches = [(torch.randn(shape),) for _ in range(8)]
        program = tosakit.compile(
            model.eval(), batches[0], TARGET, calibration=batches, nhwc_io=True
        )
        program.to_c(folder, name)


if __name__ == "__main__":
    main(sys.argv[1])
