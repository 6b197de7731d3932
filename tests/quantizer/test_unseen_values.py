"""Masks, lengths of vectors and scores that are unlike anything in the calibration data."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import tosakit
from tests.support import INT, INT16, U55, U85, Net, check_with_arm, module_of, sqnr

pytestmark = pytest.mark.filterwarnings("error::tosakit.AccuracyWarning")


def compiled(model, draw, target=INT, count=16, **options):
    data = [draw() for _ in range(count)]
    return tosakit.compile(model, data[0], target, calibration=data, whole=True, **options)


def output_type(program):
    return program.delegates[0].outputs[0].dtype


MASKED = {
    "maximum": lambda x, keep, size: x.masked_fill(~keep, -size).amax(1),
    "minimum": lambda x, keep, size: torch.where(keep, x, size).amin(1),
    "added": lambda x, keep, size: (x + (1 - keep.float()) * -size).amax(1),
    "subtracted": lambda x, keep, size: (x - (~keep).float() * size).softmax(1),
    "sigmoid": lambda x, keep, size: x.masked_fill(~keep, -size).sigmoid(),
    "logsumexp": lambda x, keep, size: x.masked_fill(~keep, -size).logsumexp(1),
    "pool": lambda x, keep, size: F.max_pool1d(x.masked_fill(~keep, -size).mT, 8),
}


@pytest.mark.parametrize(
    ("size", "seen", "target"), [(1e9, True, INT), (1e4, False, INT), (300.0, True, U85)]
)
@pytest.mark.parametrize("name", MASKED)
def test_a_mask_of_any_size_whether_seen_or_not(name, size, seen, target):
    def call(length):
        return randn(4, 8, 16), (torch.arange(8) < length)[None, :, None]

    model = Net(lambda self, x, keep: MASKED[name](self.fc(x), keep, size), fc=nn.Linear(16, 16))
    program = compiled(model, lambda: call(torch.randint(2, 9, ()) if seen else 8), target)
    assert program.evaluate(model, [call(5), call(3)]).sqnr > 23


def test_masked_logits_as_an_output():
    model = Net(lambda self, x, legal: self.fc(x).masked_fill(~legal, -1e9), fc=nn.Linear(16, 8))

    def draw():
        return randn(32, 16), (randn(32, 8) > 0).index_fill(1, torch.tensor([0]), True)

    program, (x, legal) = compiled(model, draw), draw()
    actual = program(x, legal)
    assert sqnr(model(x, legal)[legal], actual[legal]) > 30
    assert actual[~legal].max() < actual[legal].min() - 20
    assert 30 < program.accuracy.sqnr < 60


@pytest.mark.parametrize(
    "function",
    [lambda x: x.amax(1), lambda x: (x - 3e4).amax(1), lambda x: x.where(x > 0, -9e3).amax(1)],
)
def test_large_numbers_that_are_no_masks(function):
    model = module_of(function)
    program = compiled(model, lambda: (1e4 * randn(64, 2),))
    assert program.evaluate(model, [1e4 * randn(64, 2)]).sqnr > 18


@pytest.mark.parametrize("target", [INT, U85])
@pytest.mark.parametrize("bias", [0, 0.5])
def test_an_additive_mask_that_calibration_never_saw_at_work(bias, target):
    model = module_of(lambda x, mask: F.scaled_dot_product_attention(x, x * 0.3, x, mask))
    program = compiled(model, lambda: (randn(1, 8, 16), bias * randn(1, 1, 8)), target)
    for size in (100, 1e4, torch.inf):
        x, mask = randn(1, 8, 16), (bias * randn(1, 1, 8)).masked_fill(torch.arange(8) > 2, -size)
        assert sqnr(model(x, mask), program(x, mask)) > 25


UNIT = {
    "normalize": lambda a, b: F.normalize(a + b, dim=-1),
    "channels": lambda a, b: F.normalize(a.view(2, 32, 4, 4)),
    "by_hand": lambda a, b: a / (a.norm(dim=-1)[:, None] + 1e-8),
    "rsqrt": lambda a, b: a * (a.square().sum(-1, keepdim=True) + 1e-6).rsqrt(),
    "cosine": lambda a, b: F.cosine_similarity(a, b),
    "cosine_by_hand": lambda a, b: (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1) + 1e-8),
}


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("name", UNIT)
def test_unit_vectors_of_shorter_vectors_than_were_calibrated(name, target):
    model = module_of(UNIT[name])
    program = compiled(model, lambda: (randn(16, 64), randn(16, 64)), target)
    a = randn(16, 64) / 4
    b = a + randn(16, 64) / 8  # No pair in calibration was nearly so alike.
    assert sqnr(model(a, b), program(a, b)) > 25
    check_with_arm(program, a, b)


def test_a_length_that_is_broadcast_across_the_other_axis_is_no_unit_vector():
    model = module_of(lambda x: x / x.norm(dim=1))
    sizes = torch.linspace(1, 2, 32)[:, None]
    program = compiled(model, lambda: (sizes * randn(32, 32),))
    assert program.evaluate(model, [sizes * randn(32, 32)]).sqnr > 25


@pytest.mark.parametrize("target", [INT, INT16, U55])
def test_confident_logits_keep_their_order(target):
    model = nn.Linear(16, 3, bias=False).eval().requires_grad_(False)
    model.weight.copy_(torch.tensor([[0.8], [1.0], [-1.0]]).repeat(1, 16))
    program, x = compiled(model, lambda: (randn(1, 16),), target), torch.full((1, 16), 2.0)
    assert program(x).argmax() == 1 and sqnr(model(x), program(x)) > 25


def test_logits_keep_8_bits_on_request_and_in_an_npus_image_classifier():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(32, 5)).eval()

    def draw():
        return (randn(1, 3, 4, 4),)

    assert output_type(compiled(model, draw)) == np.int16
    assert output_type(compiled(model, draw, precision={"2": 8})) == np.int8
    # Only the search may widen an NPU's port, if louder calls would saturate it.
    assert output_type(compiled(model, draw, U55, min_sqnr=None)) == np.int8


def joined(self, x):
    y = self.fc(x).sigmoid()
    return torch.cat([y[..., :4] * 640, y[..., 4:] / 8], -1).mT


def multiplied(self, x):
    return self.fc(x) * torch.tensor([640.0] * 4 + [0.1] * 4)


@pytest.mark.parametrize("target", [INT, U55, U85])
@pytest.mark.parametrize(("forward", "axis"), [(joined, 1), (multiplied, 2)])
def test_scores_beside_boxes_keep_their_precision(forward, axis, target):
    model = Net(forward, fc=nn.Linear(16, 8))
    program, x = compiled(model, lambda: (randn(1, 50, 16),), target), randn(1, 50, 16)
    for expected, actual in zip(model(x).chunk(2, axis), program(x).chunk(2, axis), strict=True):
        assert sqnr(expected, actual) > 28
    check_with_arm(program, x)


def test_a_deep_networks_last_layer_takes_larger_features_than_it_saw():
    def forward(self, x, gain):
        for layer in self.body:
            x = x + 0.01 * layer(x)
        return self.head(x * gain)

    body = nn.ModuleList(nn.Linear(16, 16) for _ in range(12))
    model = Net(forward, body=body, head=nn.Linear(16, 4))
    # Each input is at its largest in calibration, but never both at once.
    signs, ones = randn(32, 16).sign(), torch.ones(32, 1)
    data = [(2 * signs, ones), (signs, 2 * ones)]
    program = tosakit.compile(model, data[0], INT, calibration=data)
    assert sqnr(model(1.8 * signs, 2 * ones), program(1.8 * signs, 2 * ones)) > 30
