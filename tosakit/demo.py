"""A small network to try the compiler on. It needs no download."""

import math

import torch
from torch import nn

DIRECTIONS = ("horizontal", "rising", "vertical", "falling")
_SIZE, _STEPS, _BATCH = 16, 60, 32


def stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy pictures of stripes, and the index in `DIRECTIONS` of the way that each runs."""
    labels = torch.randint(len(DIRECTIONS), (count,))
    angle = labels.view(-1, 1, 1, 1) * math.pi / len(DIRECTIONS)
    axis = torch.arange(_SIZE)
    across = axis.view(-1, 1) * angle.cos() + axis * angle.sin()
    waves = torch.sin(across * (0.8 + torch.rand_like(angle)) + math.tau * torch.rand_like(angle))
    return waves + 0.5 * torch.randn_like(waves), labels


def trained_network() -> nn.Module:
    """Two convolutions with batch norm, taught for a moment to tell which way stripes run."""
    network = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, len(DIRECTIONS))),
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(_STEPS):
        pictures, labels = stripes(_BATCH)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(pictures), labels).backward()
        optimizer.step()
    return network.eval().requires_grad_(False)
