"""Small models and files for the tests of the tools."""

from collections import OrderedDict
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

from tosa_ref import DType, Graph, Origin, const, make, originating, placeholder, write

FIXTURES = Path(__file__).parent / "fixtures"
HOSTILE = '</script><img src=x onerror="document.title=1">[red]$data\x1b[2J:smile:\n"'


def _filled(module):
    """Weights that no random generator decides, so that the fixtures' models can be rebuilt."""
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter.copy_(ramp(*parameter.shape, phase=index) / 2)
    return module.eval()


def ramp(*shape, phase=0):
    return torch.sin(torch.arange(int(np.prod(shape))) * 1.7 + phase).reshape(shape)


def convnet():
    """Takes [1, 2, 6, 6]."""
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 3)
    return _filled(nn.Sequential(*layers))


def bottleneck():
    """Takes [1, 3, 24, 24]. `wide` and `mix` have the largest tensors, and `head` most weights."""
    layers = {
        "stem": nn.Conv2d(3, 8, 3, padding=1),
        "wide": nn.Conv2d(8, 64, 1),
        "mix": nn.Conv2d(64, 64, 3, padding=1, groups=64),
        "narrow": nn.Conv2d(64, 8, 1, stride=3),
        "flat": nn.Flatten(),
        "head": nn.Linear(512, 40),
    }
    return _filled(nn.Sequential(OrderedDict(layers)))


class Accumulator(nn.Module):
    """Takes [2, 4]. It has state, and its tests keep `middle` on the host."""

    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.register_buffer("total", torch.ones(2, 4))
        _filled(self)

    def forward(self, x):
        self.total.add_(self.last(self.middle(self.first(x))))
        return {"total": self.total * 2, "rectified": x.relu()}


class LogOfSoftmax(nn.Module):
    """Takes [4, 16]. Small probabilities round to zero, so nearly all its error is in the log."""

    def __init__(self):
        super().__init__()
        self.fc = _filled(nn.Linear(16, 16))

    def forward(self, x):
        return torch.log(torch.softmax(self.fc(x) + x, -1) + 1e-7)


class Thrice(nn.Module):
    """Takes [2, 4]. One line calls one layer and one gate three times."""

    def __init__(self):
        super().__init__()
        self.fc, self.gate = _filled(nn.Linear(4, 4)), nn.Tanh()

    def forward(self, x):
        for _ in range(3):
            x = self.gate(self.fc(x))
        return x


def transformer():
    """Takes [1, 4, 8]."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return _filled(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))


def looping(x):
    return torch.while_loop(lambda y: y.sum() < 9, lambda y: (y.abs() + 1,), (x,))[0]


def file_of(inputs, outputs, names=("y",), version="1.0"):
    return write(Graph(tuple(inputs), tuple(outputs), tuple(names)), version)


def convolution_file(weight=1.0, clamped=True, name="x", module="block.conv", version="1.0"):
    """fp32[1, 8, 8, 3] through a 3x3 convolution to fp32[1, 6, 6, 4]."""
    x = placeholder(name, DType.FP32, (1, 8, 8, 3))
    weights, bias = const(np.full((4, 3, 3, 3), weight), DType.FP32), const([0] * 4, DType.FP32)
    with originating((Origin("conv2d", "aten.conv2d.default", module, "net.py", 12),)):
        y = make("CONV2D", x, weights, bias, pad=(0,) * 4, stride=(1, 1), dilation=(1, 1))
    y = make("CLAMP", y, min_val=0.0, max_val=6.0) if clamped else y
    return file_of([x], [y], version=version)


def illegal_file():
    """Its second operator has a type that TOSA does not allow."""
    x = placeholder("x", DType.INT8, (4,))
    with mock.patch("tosa_ref.wire.writer.objection", return_value=None):
        return file_of([x], [make("ABS", make("BITWISE_NOT", x))])


def unreadable_file():
    """Its second operator declares a result of the wrong shape."""
    x = placeholder("x", DType.FP32, (4,))
    y = make("EXP", make("ABS", x))
    y.shape = (5,)
    return file_of([x], [y])


def deep_file(layers):
    """Like a transformer: 30 operators a layer, with branches, residuals and one shared mask."""
    x = first = placeholder("x", DType.FP32, (1, 16))
    mask = placeholder("mask", DType.FP32, (1, 16))
    for layer in range(layers):
        with originating(
            (Origin("node", "aten.tanh.default", f"layers.{layer}.mix", "big.py", 7),)
        ):
            branches = []
            for op in ("TANH", "SIGMOID", "ERF"):
                y = x
                for _ in range(7):
                    y = make(op, y)
                branches.append(y)
            y = make("ADD", make("MUL", *branches[:2]), mask)
            y = make("MUL", y, branches[2])
            for _ in range(5):
                y = make("TANH", y)
            x = make("ADD", x, y)
    return file_of([first, mask], [x])
