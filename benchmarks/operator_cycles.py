"""Ranks common operators by the cycles that they add between two 1x1 convolutions.

    python -m benchmarks.operator_cycles [--targets NPU ...] [NAME ...]

The figure is Vela's estimate for the three layers, less that for the two convolutions alone, for
each element of the operator's input or output, whichever is larger. Operators on tokens stand
between two linear layers. The SQNR is against eager PyTorch, on an input that was not calibrated.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import tosakit
from benchmarks import models

TARGETS = ("ethos-u55-128", "ethos-u85-256")
CHANNELS, SIDE, TOKENS, FEATURES = 32, 32, 64, 128
IMAGE, SEQUENCE = (1, CHANNELS, SIDE, SIDE), (1, TOKENS, FEATURES)
CALIBRATION_BATCHES = 8

Operator = Callable[[Tensor], Tensor]


def trained(module: nn.Module) -> nn.Module:
    """With uneven parameters, since a fresh norm or PReLU has the same in every channel."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            low, high = (0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)
            tensor.uniform_(*((-0.5, 0.5) if isinstance(module, nn.PReLU) else (low, high)))
    return module


def on_halves(function: Callable[[Tensor, Tensor], Tensor]) -> Operator:
    return lambda x: function(*x.chunk(2, 1))


def with_constant(function: Callable[[Tensor, Tensor], Tensor], *shape: int) -> Operator:
    constant = torch.rand(shape) + 0.5
    return lambda x: function(x, constant)


def attention(x: Tensor, is_causal: bool = False) -> Tensor:
    heads = x.unflatten(-1, (4, -1)).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=is_causal)
    return mixed.transpose(1, 2).flatten(2)


def rotary(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def resized(factor: float, mode: str, **options: bool) -> Operator:
    return partial(functional.interpolate, scale_factor=factor, mode=mode, **options)


def image_operators() -> dict[str, Operator]:
    conv = partial(nn.Conv2d, CHANNELS, CHANNELS)
    return {
        "relu6": nn.ReLU6(),
        "leaky_relu": nn.LeakyReLU(0.1),
        "prelu": trained(nn.PReLU(CHANNELS)),
        "elu": nn.ELU(),
        "gelu": nn.GELU(),
        "silu": nn.SiLU(),
        "mish": nn.Mish(),
        "hardswish": nn.Hardswish(),
        "hardsigmoid": nn.Hardsigmoid(),
        "sigmoid": nn.Sigmoid(),
        "tanh": nn.Tanh(),
        "softplus": nn.Softplus(),
        "exp": torch.exp,
        "abs": torch.abs,
        "square": torch.square,
        "sqrt": lambda x: (x.abs() + 0.1).sqrt(),
        "glu": nn.GLU(1),
        "add": on_halves(torch.add),
        "mul": on_halves(torch.mul),
        "div": on_halves(lambda a, b: a / (b.abs() + 1)),
        "maximum": on_halves(torch.maximum),
        "where": on_halves(lambda a, b: torch.where(a > 0, a, b)),
        "channel_scale": with_constant(lambda x, c: (x.relu() * c).tanh(), CHANNELS, 1, 1),
        "add_constant": with_constant(torch.add, CHANNELS, SIDE, SIDE),
        "channel_gate": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
        "spatial_gate": lambda x: x * x.amax(1, keepdim=True).sigmoid(),
        "batch_norm": nn.Sequential(nn.ReLU(), trained(nn.BatchNorm2d(CHANNELS)), nn.ReLU()),
        "group_norm": trained(nn.GroupNorm(8, CHANNELS)),
        "instance_norm": trained(nn.InstanceNorm2d(CHANNELS, affine=True)),
        "local_response_norm": nn.LocalResponseNorm(5),
        "normalize_channels": partial(functional.normalize, dim=1),
        "softmax_2_channels": lambda x: x[:, :2].softmax(1),
        "softmax_channels": nn.Softmax(1),
        "log_softmax_channels": nn.LogSoftmax(1),
        "softmax_pixels": lambda x: x.flatten(2).softmax(2).view_as(x),
        "max_pool": nn.MaxPool2d(3, 2, 1),
        "max_pool_5x5": nn.MaxPool2d(5, 1, 2),
        "avg_pool": nn.AvgPool2d(2),
        "avg_pool_padded": nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        "adaptive_avg_pool": nn.AdaptiveAvgPool2d(7),
        "global_avg_pool": nn.AdaptiveAvgPool2d(1),
        "global_max_pool": nn.AdaptiveMaxPool2d(1),
        "mean_channels": lambda x: x.mean(1, keepdim=True),
        "mean_rows": lambda x: x.mean(2, keepdim=True),
        "sum_pixels": lambda x: x.sum((2, 3), keepdim=True),
        "max_channels": lambda x: x.amax(1, keepdim=True),
        "std_pixels": lambda x: x.std((2, 3), keepdim=True),
        "nearest_2x": resized(2, "nearest"),
        "nearest_3x": resized(3, "nearest"),
        "bilinear_2x": resized(2, "bilinear"),
        "bilinear_corners": resized(2, "bilinear", align_corners=True),
        "bilinear_half": resized(0.5, "bilinear"),
        "bicubic_2x": resized(2, "bicubic"),
        "pixel_shuffle": nn.PixelShuffle(2),
        "pixel_unshuffle": nn.PixelUnshuffle(2),
        "channel_shuffle": nn.ChannelShuffle(2),
        "concat": lambda x: torch.cat([x, x.relu()], 1),
        "strided_slice": lambda x: x[:, :, ::2, ::2],
        "reflection_pad": nn.ReflectionPad2d(1),
        "replication_pad": nn.ReplicationPad2d(1),
        "flip": lambda x: x.flip(3),
        "roll": lambda x: x.roll((3, 3), (2, 3)),
        "transpose": lambda x: x.transpose(2, 3),
        "depthwise_conv": conv(3, padding=1, groups=CHANNELS),
        "grouped_conv": conv(3, padding=1, groups=4),
        "dilated_conv": conv(3, padding=4, dilation=4, groups=CHANNELS),
        "transposed_conv": nn.ConvTranspose2d(CHANNELS, CHANNELS, 2, 2),
    }


def token_operators() -> dict[str, Operator]:
    return {
        "layer_norm": trained(nn.LayerNorm(FEATURES)),
        "rms_norm": trained(nn.RMSNorm(FEATURES)),
        "softmax": nn.Softmax(-1),
        "log_softmax": nn.LogSoftmax(-1),
        "swiglu": lambda x: functional.silu(x[..., : FEATURES // 2]) * x[..., FEATURES // 2 :],
        "rotary": with_constant(rotary, TOKENS, FEATURES),
        "attention": attention,
        "causal_attention": partial(attention, is_causal=True),
        "mean_tokens": lambda x: x.mean(1, keepdim=True),
        "max_tokens": lambda x: x.amax(1, keepdim=True),
        "cumsum_tokens": lambda x: x.cumsum(1),
    }


def cases() -> dict[str, tuple[Operator, tuple[int, ...]]]:
    """Each operator by name, with the shape of its input."""
    torch.manual_seed(0)
    on_images = {name: (operator, IMAGE) for name, operator in image_operators().items()}
    return on_images | {name: (operator, SEQUENCE) for name, operator in token_operators().items()}


def layer_on(shape: tuple[int, ...]) -> nn.Module:
    is_image = len(shape) == len(IMAGE)
    return nn.Conv2d(shape[1], CHANNELS, 1) if is_image else nn.Linear(shape[-1], FEATURES)


class Between(nn.Module):
    """An operator between two layers."""

    def __init__(self, operator: Operator, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.before, self.operator = layer_on(shape), operator
        self.result_shape = tuple(operator(torch.zeros(shape)).shape)
        self.after = layer_on(self.result_shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.after(self.operator(self.before(x)))


def compiled(model: nn.Module, shape: tuple[int, ...], target: str) -> tosakit.Program:
    batches = [(torch.randn(shape),) for _ in range(CALIBRATION_BATCHES)]
    return tosakit.compile(model.eval(), batches[0], target, calibration=batches, nhwc_io=True)


@cache
def bare_cycles(shape: tuple[int, ...], target: str) -> int:
    return compiled(layer_on(shape), shape, target).npu[0].cycles


class Measured(NamedTuple):
    cycles_per_element: float
    sqnr: float
    program: tosakit.Program

    def __str__(self) -> str:
        verified = all(build.verified for build in self.program.npu)
        notes = " on the host" * bool(self.program.fallbacks) + " unverified" * (not verified)
        return f"{self.cycles_per_element:7.2f} cycles {self.sqnr:5.1f} dB{notes}"


@torch.no_grad()
def measure(operator: Operator, shape: tuple[int, ...], target: str) -> Measured:
    torch.manual_seed(0)
    model = Between(operator, shape)
    program, x = compiled(model, shape, target), torch.randn(shape)
    sqnr = models.sqnr(model(x), program(x))
    shapes = shape, model.result_shape
    added = sum(b.cycles for b in program.npu) - sum(bare_cycles(s, target) for s in shapes)
    return Measured(added / max(torch.Size(s).numel() for s in shapes), sqnr, program)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the operators to measure, if not all")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    arguments = parser.parse_args()
    known = cases()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"unknown operators {sorted(unknown)}: choose from {', '.join(known)}")
    for target in arguments.targets:
        results = {name: measure(*known[name], target) for name in arguments.names or known}
        print(target)
        for name in sorted(results, key=lambda name: -results[name].cycles_per_element):
            print(f"  {name:22}{results[name]}", flush=True)


if __name__ == "__main__":
    main()
