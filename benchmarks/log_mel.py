"""Measures a 40-band log-mel front end on speech over 40 dB of loudness.

    python -m benchmarks.log_mel [TARGET]

The speech is synthetic, and needs espeak-ng and sox. The figures are printed as JSON.
"""

import json
import subprocess
import sys

import numpy as np
import torch

import tosakit

RATE, WINDOW, HOP, TRANSFORM, BANDS = 16000, 400, 160, 512, 40
LEVELS_DB = (0, -10, -20, -30, -40)
CALIBRATION = [
    ("en-us", "turn on the kitchen light"),
    ("en-gb+f2", "what time does the ship leave"),
]
HELD_OUT = [("en-us+f3", "she bought three red apples"), ("en-gb", "set the alarm for seven")]


def speech(voice, text, level_db):
    """Int16 samples whose peak is this far below full scale, over noise 60 dB below that."""
    wav = subprocess.check_output(["espeak-ng", "--stdout", "-v", voice, text])
    resample = ["sox", "-V0", "-R", "-t", "wav", "-", "-t", "f32", "-r", str(RATE), "-"]
    x = torch.tensor(np.frombuffer(subprocess.check_output(resample, input=wav), np.float32))
    x = x / x.abs().max() + 1e-3 * torch.randn(len(x))
    return (32500 * 10 ** (level_db / 20) * x).round().to(torch.int16)


def mel_filters():
    """Triangles from 20 Hz to 7,600 Hz, evenly spaced on HTK's mel scale."""
    mels = (1 + torch.linspace(0, RATE / 2, TRANSFORM // 2 + 1) / 700).log()
    edges = torch.linspace(np.log(1 + 20 / 700), np.log(1 + 7600 / 700), BANDS + 2)
    return (1 - (mels[:, None] - edges[1:-1]).abs() / (edges[1] - edges[0])).clamp(min=0)


class LogMel(torch.nn.Module):
    """From samples to one row of decibels for each whole window."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW))
        self.register_buffer("filters", mel_filters())

    def forward(self, pcm):
        frames = (pcm / 32768).unfold(0, WINDOW, HOP) * self.window
        power = torch.fft.rfft(frames, TRANSFORM).abs() ** 2
        return 10 * torch.log10(power @ self.filters + 1e-10)


def calls(sentences, level_db, frames):
    length = WINDOW + (frames - 1) * HOP
    pcm = torch.cat([speech(*sentence, level_db) for sentence in sentences])
    return [(piece,) for piece in pcm.unfold(0, length, length)]


def measured(target, frames):
    model = LogMel().eval()
    data = [call for level in LEVELS_DB for call in calls(CALIBRATION, level, frames)]
    program = tosakit.compile(model, data[0], target, calibration=data, whole=True)
    figures = {"frames_a_call": frames, "mean_error_db": {}, "largest_error_db": 0}
    figures["output_bits"] = 8 * program.delegates[0].outputs[0].dtype.itemsize
    for level in LEVELS_DB:
        errors = torch.cat([program(*c) - model(*c) for c in calls(HELD_OUT, level, frames)]).abs()
        figures["mean_error_db"][level] = round(float(errors.mean()), 3)
        figures["largest_error_db"] = max(
            figures["largest_error_db"], round(float(errors.max()), 2)
        )
    for build in program.npu:
        figures |= {name: getattr(build, name) for name in ("cycles", "flash_bytes", "sram_bytes")}
    return figures


if __name__ == "__main__":
    torch.manual_seed(0)
    for count in (1, 49):
        print(json.dumps(measured(sys.argv[1] if len(sys.argv) > 1 else "ethos-u55-128", count)))
