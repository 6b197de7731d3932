"""Batch norm in inference, in training and backwards."""

import copy
import math

import pytest
import torch
from torch import nn, rand, randn
from torch.export.experimental import _export_forward_backward

import tosakit
from tests.support import FP, MI, Net, check_float, check_with_arm, module_of

aten = torch.ops.aten
KINDS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
LARGE_SHAPES = [
    (10, 32, 35, 45),
    (256, 100, 7, 7),
    (256, 100, 14, 14),
    (10, 56, 28, 28),
    (10, 56, 56, 56),
    (8, 512, 4, 28, 28),
    (8, 256, 8, 56, 56),
]


def parameters(channels):
    """Weight, bias, running mean and running variance."""
    return rand(channels) + 0.5, randn(channels), randn(channels), rand(channels) + 0.5


def layer(shape, **options):
    norm = KINDS[len(shape)](shape[1], **options)
    for name, value in zip(("weight", "bias", "running_mean", "running_var"), parameters(shape[1])):
        if getattr(norm, name) is not None:
            getattr(norm, name).data = value
    return norm


def training(*tensors):
    return aten._native_batch_norm_legit_functional(*tensors, True, 0.1, 1e-5)


def inference(*tensors):
    return aten._native_batch_norm_legit_no_training(*tensors, 0.1, 1e-5)[0]


def whole(model, args, target=FP):
    program = tosakit.compile(model, args, target)
    assert len(program.delegates) == 1 and not program.fallbacks, program
    return program


def relative_error(actual, expected):
    return float(torch.dist(actual, expected, math.inf) / expected.norm(math.inf))


def test_shapes_in_both_modes():
    args = (randn(2, 32, 10, 20), *parameters(32))
    shapes = [port.shape for port in check_float(training, *args).delegates[0].outputs]
    assert shapes == [(2, 32, 10, 20), (32,), (32,), (32,), (32,)]
    assert [port.shape for port in check_float(inference, *args).delegates[0].outputs] == shapes[:1]


@pytest.mark.parametrize("function", [training, inference])
@pytest.mark.parametrize("wrong", range(4))
def test_a_parameter_of_the_wrong_length_is_refused(function, wrong):
    given = list(parameters(32))
    given[wrong] = rand(1)  # It would broadcast, and export lets it pass.
    with pytest.raises(Exception, match="1 elements for 32 channels"):
        tosakit.compile(module_of(function), (randn(2, 32, 10, 20), *given), FP, whole=True)


@pytest.mark.parametrize("target", [FP, MI])
@pytest.mark.parametrize("shape", [(6, 3), (4, 3, 5), (2, 3, 4, 5), (2, 3, 2, 4, 3)])
def test_running_statistics_follow_eager(shape, target):
    norm = layer(shape, momentum=0.3).train()
    program, reference = whole(norm, (randn(shape),), target), copy.deepcopy(norm)
    for _ in range(4):
        x = randn(shape) * 2 + 1
        torch.testing.assert_close(program(x), reference(x), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(dict(program.state), dict(reference.named_buffers()))


def test_instance_norm_with_running_statistics():
    norm = nn.InstanceNorm1d(3, track_running_stats=True)
    # Export does not record that training writes the statistics, so PyTorch must do it.
    check_float(norm.train(), randn(2, 3, 5), host=["aten.instance_norm.default"])
    norm(randn(2, 3, 5) + 1)
    check_float(norm.eval(), randn(2, 3, 5))


@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}])
@pytest.mark.parametrize("is_training", [False, True])
def test_without_parameters_or_statistics(options, is_training):
    check_float(layer((2, 3, 4, 5), **options).train(is_training), randn(2, 3, 4, 5))


def test_other_spellings():
    def spellings(x, weight, bias, mean, variance):
        given = x, weight, bias, mean, variance
        updated = aten._batch_norm_with_update_functional(*given, 0.1, 1e-5)
        return (
            *updated[:3],
            *updated[4:],
            *aten.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5),
            *aten._native_batch_norm_legit.no_stats(x, weight, None, True, 0.1, 1e-5),
            aten._batch_norm_no_update(*given, 0.1, 1e-5)[0],
        )

    check_float(spellings, randn(3, 4, 5), *parameters(4))


@pytest.mark.parametrize("offset", [0, 1000])
def test_accuracy_against_float64(offset):
    args = (randn(16, 128, 14, 14) + offset, *parameters(128))
    results = whole(module_of(training), args)(*args)
    for actual, expected in zip(results, training(*(x.double() for x in args)), strict=True):
        assert relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("shape", [(5, 3), (2, 4, 3, 5), (2, 3, 2, 3, 4)])
def test_gradients_match_autograd(shape, is_training):
    x, gradient, (weight, bias, mean, variance) = randn(shape), randn(shape), parameters(shape[1])
    leaves = [v.clone().requires_grad_() for v in (x, weight, bias)]
    y, *saved = torch.native_batch_norm(*leaves, mean, variance, is_training, 0.1, 1e-5)

    def backward(*tensors):
        return aten.native_batch_norm_backward(*tensors, is_training, 1e-5, [True] * 3)

    args = (gradient, x, weight, mean, variance, *(v.detach() for v in saved))
    program = whole(module_of(backward), args)
    check_with_arm(program, *args)
    torch.testing.assert_close(program(*args), torch.autograd.grad(y, leaves, gradient))


def test_a_training_step_is_one_delegate():
    def loss(model, x, wanted):
        return (model.body(x) - wanted).square().mean()

    body = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1), layer((1, 4, 1, 1)), nn.ReLU(), nn.Conv2d(4, 2, 1)
    )
    model, args = Net(loss, body=body).train(), (randn(4, 3, 8, 8), randn(4, 2, 4, 4))
    program = whole(_export_forward_backward(torch.export.export(model, args)), args)
    check_with_arm(program, *args)
    results, expected = program(*args), model(*args)
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    torch.testing.assert_close(results, (expected, *gradients))
    torch.testing.assert_close(program.state["body.1.running_var"], body[1].running_var)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("shape", LARGE_SHAPES, ids=str)
def test_large_inputs_in_both_layouts(shape, dtype):
    x, tolerance = (rand(shape) * 10).to(dtype), 1e-4 if dtype is torch.float32 else 1e-3
    layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    norm = layer(shape).train().requires_grad_(False)
    program, expected = whole(norm, (x,)), norm(x.float())
    for memory_format in (torch.contiguous_format, layout):
        y = program(x.contiguous(memory_format=memory_format))
        assert y.dtype is dtype
        assert relative_error(y, expected) < tolerance


def test_inference_on_fp16_with_fp32_parameters_gives_fp16():
    x = (rand(2, 8, 5, 6) * 10).half().contiguous(memory_format=torch.channels_last)
    check_float(layer(x.shape).eval(), x, rtol=1e-3, atol=1e-3)
