"""Camera frames, ports with fixed scales, masks and long strides."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import tosakit
from tests.support import INT, U55, U85, Net, check_integer, module_of, operators, sqnr
from tosakit.backends.ethos_u import tuning

MEAN, STD = torch.tensor([124.0, 116.3, 90.5]), torch.tensor([58.4, 57.1, 40.0])


def frame(dtype):
    info = torch.iinfo(dtype)
    return torch.randint(info.min, info.max + 1, (1, 12, 12, 3), dtype=dtype)


@pytest.mark.parametrize("target", [INT, U55, U85])
@pytest.mark.parametrize(("dtype", "padding"), [(torch.uint8, 1), (torch.int8, 0)])
def test_a_frame_keeps_8_bits_and_its_normalization_is_folded(dtype, padding, target):
    model = Net(
        lambda m, x: m.conv(((x.float() - MEAN) / STD).permute(0, 3, 1, 2)),
        conv=nn.Conv2d(3, 8, 3, 2, padding),
    )
    x = frame(dtype)
    program = check_integer(model, x, target=target, decibels=32, nhwc_io=True)
    (port,), (given,) = program.delegates[0].inputs, program.delegate_inputs(x)
    assert (port.dtype, port.shape, port.scale) == (np.int8, x.shape, 1)
    np.testing.assert_array_equal(given[port.name].astype(int) - port.zero_point, x)
    assert operators(program).count("RESCALE") == 1


def test_bytes_that_are_also_used_as_integers_stay_exact():
    check_integer(lambda x: (x / 255, x + 1), frame(torch.uint8))


def test_a_frame_is_given_as_it_is_with_integer_io_and_after_loading(tmp_path):
    model, x = Net(lambda m, x: m.linear(x / 255), linear=nn.Linear(3, 4)), frame(torch.uint8)
    tosakit.compile(model, (x,), INT, calibration=[(x,)], integer_io=True).save(tmp_path)
    program = tosakit.load(tmp_path)
    (port,) = program.delegates[0].outputs
    assert sqnr(model(x).detach(), (program(x).float() - port.zero_point) * port.scale) > 35


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize(
    "layer", [nn.Linear(8, 4), nn.Tanh(), nn.Flatten(0), nn.Softmax(-1)], ids=str
)
def test_ports_take_the_scales_that_they_are_given(layer, target):
    scales = {"input": (1 / 32, 3), "output_0": (1e-3, 0, 16)}
    model = nn.Sequential(layer).eval()
    program = check_integer(model, randn(16, 8), target=target, decibels=30, port_scales=scales)
    ports = (*program.delegates[0].inputs, *program.delegates[0].outputs)
    assert [(p.dtype, p.scale, p.zero_point) for p in ports] == [
        (np.int8, 1 / 32, 3),
        (np.int16, 1e-3, 0),
    ]


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({"x": (1, 0)}, r"names 'x'.*\['output_0', 'input'\]"),
        ({"input": 0.1}, r"takes \(scale, zero_point\)"),
        ({"input": (0, 0)}, "above zero"),
        ({"input": (1, 128)}, "subtract 128"),
        ({"input": (1, 1, 16)}, "only 0 for int16"),
    ],
)
def test_a_bad_port_scale_is_refused(scales, message):
    with pytest.raises(ValueError, match=message):
        check_integer(nn.Tanh(), randn(4), port_scales=scales)


@pytest.mark.parametrize(("fill", "fewest_keys"), [(-1e4, 1), (-torch.inf, 0)])
def test_attention_with_an_additive_mask_stays_on_a_u55(fill, fewest_keys):
    def draw():
        keys = torch.randperm(8)[:, None].clamp(min=fewest_keys)
        return randn(1, 2, 8, 4), torch.where(torch.arange(8) >= keys, fill, 0.0)

    model = module_of(lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask))
    check_integer(model, *draw(), target=U55, decibels=25, calibration=[draw() for _ in range(8)])


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(1, 4, 9, 4), (1, 1, 202)),
        (nn.Conv2d(3, 4, (5, 2), (4, 5), (2, 1)), (2, 3, 17, 23)),
        (nn.Conv2d(3, 4, 3, (6, 2), 1), (1, 3, 20, 9)),
        (nn.MaxPool1d(4), (1, 3, 102)),
        (nn.MaxPool2d((7, 2), (4, 5), (1, 1)), (2, 3, 17, 23)),
    ],
    ids=["recording", "batch", "one_axis", "pool", "overlapping_pool"],
)
def test_long_strides_are_shortened_and_keep_every_bit(layer, shape, target, monkeypatch):
    x = randn(shape)
    program = check_integer(layer.eval(), x, target=target)
    nodes = program.delegates[0].graph().nodes
    assert max(step for node in nodes for step in node.attrs.get("stride", ())) <= 3
    monkeypatch.setattr(tuning, "with_short_strides", lambda _: None)
    assert torch.equal(check_integer(layer, x, target=target)(x), program(x))
