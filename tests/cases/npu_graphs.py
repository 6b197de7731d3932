"""Small seeded graphs of mixed movement and arithmetic, of the kind that Vela compiles wrongly.

A seed decides whether its graph has 8 bits, 16 bits or plain integers, and whether it has a second
input, a second output and state.
"""

import random
from typing import NamedTuple

import torch
import torch.nn.functional as F

MOVEMENT = [
    "{a}.flip({d})",
    "{a}.transpose({d}, {e})",
    "{a}.permute(0, 2, 3, 1)",
    "{a}.roll(1, {d})",
    "{a}.repeat(1, 1, 2, 1)",
    "{a}.narrow({d}, {a}.shape[{d}] // 2, ({a}.shape[{d}] + 1) // 2)",
    "{a}[:, :, ::2]",
    "{a}[..., 1::2]",
    "{a}.reshape(1, {a}.shape[1], -1, 1)",
    "{a}.reshape(1, -1, 1, {a}.shape[3])",
    "F.pad({a}, (1, 0, 0, 2))",
]
FLOAT = [
    "{a}.tanh()",
    "{a}.sigmoid()",
    "{a}.relu()",
    "F.gelu({a})",
    "-{a}",
    "{a}.abs()",
    "{a} * 1.5 + 0.3",
    "{a} * {a}",
    "F.leaky_relu({a})",
    "F.hardswish({a})",
    "{a}.clamp(-0.3, 0.8)",
    "{a}.softmax({d})",
    "{a}.cumsum({d})",
    "{a}.mean({d}, True)",
    "{a}.amax({d}, True)",
    "{a}.amin({d}).unsqueeze({e})",
    "{a}.sum({d}, True)",
    "F.layer_norm({a}, {a}.shape[-1:])",
    "F.pad({a}, (1, 1, 1, 1), value=0.5)",
    "F.max_pool2d({a}, 3, 2, 1)",
    "F.max_pool2d({a}, 2, 1, dilation=2)",
    "F.avg_pool2d({a}, 3, 1, 1)",
    "F.avg_pool2d({a}, 3, 2, 1, count_include_pad=False)",
    "{a} @ {a}.mT",
    "F.interpolate({a}, scale_factor=2.0)",
    "F.interpolate({a}, scale_factor=2.0, mode='bilinear')",
    "F.conv2d({a}, weights(5, {a}.shape[1], {d}, {e}), weights(5), {s}, {p})",
    "F.conv2d({a}, weights(4, {a}.shape[1], 2, 2), None, 1, {p}, {d})",
    "F.conv2d({a}, weights({a}.shape[1], 1, 3, {e}), None, {s}, {p}, 1, {a}.shape[1])",
    "F.conv_transpose2d({a}, weights({a}.shape[1], 3, {d}, {d}), weights(3), {e})",
    "F.linear({a}, weights(6, {a}.shape[3]), weights(6))",
]
INTEGER = [
    "-{a}",
    "{a}.abs()",
    "{a} * 3 + 7",
    "{a} >> {d}",
    "{a} << {d}",
    "{a} // 3",
    "{a} % 5",
    "{a} & 13",
    "{a}.clamp(-20, 50)",
    "{a}.sum({d}, True, dtype=torch.int32)",
    "{a}.amax({d}, True)",
    "{a}.amin({d}).unsqueeze({e})",
    "{a}.to(torch.int8).int()",
    "({a} > 2).int()",
]
BINARY = [
    "{a} + {b}",
    "{a} * {b}",
    "{a} - {b}",
    "torch.maximum({a}, {b})",
    "torch.minimum({a}, {b})",
    "torch.cat([{a}, {b}], {d})",
    "torch.cat([{b}, {a}], {d})",
    "torch.where({a} > 0, {a}, {b})",
]
MAX_ELEMENTS = 3000
MAX_MAGNITUDE = 1 << 16


class Lines(torch.nn.Module):
    """v0, v1 and so on are the inputs, the state if there is any, and then the lines' results."""

    def __init__(self, lines, state=None, other_output=None):
        super().__init__()
        self.lines, self.other_output, self.constants = lines, other_output, {}
        self.register_buffer("state", state)
        self.eval()

    def weights(self, *shape):
        if shape not in self.constants:
            self.constants[shape] = torch.randn(shape) / 2
        return self.constants[shape]

    def values(self, *inputs):
        values = [*inputs, *([] if self.state is None else [self.state])]
        for line in self.lines:
            names = {f"v{index}": value for index, value in enumerate(values)}
            values.append(eval(line, {"F": F, "torch": torch, "weights": self.weights, **names}))
        return values

    def forward(self, *inputs):
        values = self.values(*inputs)
        outputs = [values[-1], *([] if self.other_output is None else [values[self.other_output]])]
        if self.state is not None:
            fitting = [
                value for value in values[len(inputs) + 1 :] if value.shape == inputs[0].shape
            ]
            outputs = [output.clone() for output in outputs]
            self.state.copy_((fitting or inputs)[-1].clamp(-3, 3))
        return outputs


class Case(NamedTuple):
    model: Lines
    calls: list[tuple[torch.Tensor, ...]]
    """The first is for testing, and the others for calibration."""
    options: dict

    def __str__(self):
        model, shapes = self.model, [list(x.shape) for x in self.calls[0]]
        extras = {"state": model.state is not None, "other output": model.other_output}
        return f"{shapes} {self.options} {extras}: {'; '.join(model.lines)}"


def graph(seed, length=5):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kind = draw.choices([8, 16, "integer"], [11, 6, 3])[0]
    shape = (1, draw.choice([3, 4, 8]), draw.choice([4, 5, 6]), draw.choice([4, 6, 17]))

    def tensor():
        return torch.randint(-99, 99, shape).int() if kind == "integer" else torch.randn(shape)

    count = draw.choice([1, 1, 2])
    calls = [tuple(tensor() for _ in range(count)) for _ in range(3)]
    model = Lines([], tensor() if draw.random() < 0.15 else None)
    unary = MOVEMENT + (INTEGER if kind == "integer" else FLOAT)
    while len(model.lines) < length:
        last = len(model.values(*calls[0])) - 1
        form = draw.choice(BINARY if draw.random() < 0.35 else unary)
        axes = {name: draw.randint(1, 3) for name in "de"}
        window = {"s": draw.choice([1, 1, 2, 3, 4]), "p": draw.randint(0, 1)}
        model.lines.append(
            form.format(a=f"v{last}", b=f"v{draw.randint(0, last)}", **axes, **window)
        )
        try:
            result = model.values(*calls[0])[-1]
            fits = 0 < result.numel() < MAX_ELEMENTS and result.abs().max() < MAX_MAGNITUDE
        except RuntimeError:
            fits = False
        if not fits:
            model.lines.pop()
    if draw.random() < 0.3:
        model.other_output = draw.randint(0, last)
    return Case(model, calls, {"precision": {"": 16}} if kind == 16 else {})
