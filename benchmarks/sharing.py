"""Flash for weights that several shapes or operators read: `python -m benchmarks.sharing`."""

import torch
from torch import nn

import tosakit

TARGETS = ("ethos-u55-128", "ethos-u85-256", "cortex-m55")


class LastStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(40, 64, batch_first=True), nn.Linear(64, 12)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def cnn():
    layers = [nn.Conv2d(3, 64, 3, 2), nn.ReLU(), nn.Conv2d(64, 128, 3, 2)]
    return nn.Sequential(*layers), [(1, 3, 24, width) for width in (24, 48, 96)]


def transformer():
    layer = nn.TransformerEncoderLayer(96, 4, 256, batch_first=True, norm_first=True)
    return layer, [(1, length, 96) for length in (16, 1, 48)]


def lstm():
    return LastStep(), [(1, 49, 40)]


def main():
    for make in (cnn, transformer, lstm):
        for target in TARGETS:
            torch.manual_seed(0)
            model, (shape, *others) = make()
            calls = [(torch.randn(shape),) for _ in range(8)]
            variants = {f"shape_{n}": (torch.randn(other),) for n, other in enumerate(others)}
            options = {"calibration": calls, "variants": variants}
            program = tosakit.compile(model.eval(), calls[0], target, **options)
            builds = [b for own in (program, *program.variants.values()) for b in own.npu or ()]
            print(
                f"{make.__name__} on {target}: {sum(x.numel() for x in model.parameters()):,} "
                f"parameters, {program.footprint.flash_bytes:,} bytes of flash, of which about "
                f"{sum(len(build.stream.commands) for build in builds):,} are commands"
            )


if __name__ == "__main__":
    main()
