"""`evaluate` takes the data that the model takes, and leaves the model as it was."""

import copy
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader

import tosakit
from tests.support import INT, Net, sqnr
from tests.tosakit.test_attribute_state import item, pair


def compiled(model, data, **options):
    return tosakit.compile(model, data[0], INT, calibration=data, **options)


def batches():
    return [(torch.randn(4, 16),) for _ in range(4)]


@pytest.mark.parametrize("integer_io", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_camera_frames(dtype, integer_io):
    model = Net(lambda m, x: m.conv(x.float() / 255), conv=nn.Conv2d(3, 4, 3))
    data = [(torch.randint(256, (1, 3, 8, 8)).to(dtype),) for _ in range(4)]
    program = compiled(model, data, integer_io=integer_io)
    actual, port = torch.cat([program(*call) for call in data]), program.delegates[0].outputs[0]
    actual = (actual.float() - port.zero_point) * port.scale if integer_io else actual
    expected = sqnr(torch.cat([model(*call).detach() for call in data]), actual)
    assert expected > 25
    assert program.evaluate(model, data).sqnr == pytest.approx(expected, abs=0.1)


def test_floats_for_an_integer_port_that_looks_like_a_frame():
    model, data = nn.Linear(16, 4).eval(), [(40 * x,) for (x,) in batches()]
    program = compiled(model, data, integer_io=True, port_scales={"input": (1.0, 0)})
    assert program.evaluate(model, data).sqnr > 25


@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm1d(8), nn.Dropout])
def test_a_model_that_went_back_to_training_is_judged_as_it_was_compiled(layer):
    model, data = nn.Sequential(nn.Linear(16, 8), layer()).eval(), batches()
    program = compiled(model, data)
    expected, before = program.evaluate(model, data), copy.deepcopy(model.state_dict())
    model.train()[0].eval()
    assert program.evaluate(model, data) == expected
    assert [layer.training for layer in model.modules()] == [True, False, True]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*training mode")
@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm1d(8), nn.Dropout])
def test_a_model_that_was_compiled_in_training_is_judged_in_training(layer):
    model, data = nn.Sequential(nn.Linear(16, 8), layer()), batches()
    assert tosakit.compile(model, data[0]).evaluate(model, data).sqnr > 100


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_in_the_model_changes(fails):
    def meddle(m, x):
        m.calls += 1
        m.latest = x
        m.history.append(x)
        m.window.append(x)
        m.cache.keys = x
        m.plain.add_(torch.rand(2, generator=m.generator) + torch.rand(2))
        m.count = m.count + 1
        m.layer.bias.data = m.layer.bias.data + 0.001
        m.layer.weight_orig.data.mul_(1.001)
        return m.layer(x)

    model, data = (
        Net(lambda m, x: m.layer(x), layer=nn.Linear(16, 4), count=torch.zeros(())),
        batches(),
    )
    program = compiled(model, data)
    prune.identity(model.layer, "weight")
    model.function, model.calls, model.history, model.window = meddle, 0, [], deque([1], maxlen=1)
    model.cache, model.plain = SimpleNamespace(keys=None), torch.zeros(2)
    model.generator, model.odd = torch.Generator(), torch.tensor(torch.nan).expand(3)
    pending = model.layer.weight_orig.square().sum()
    tensors, values = model.state_dict(keep_vars=True), copy.deepcopy(model.state_dict())
    random = [torch.get_rng_state(), model.generator.get_state()]

    if fails:
        with pytest.raises(ValueError, match="batch 4"):
            program.evaluate(model, [*data, torch.zeros(3)])
    else:
        assert program.evaluate(model, DataLoader(data, batch_size=None, shuffle=True)).sqnr > 25

    assert (model.calls, model.history, list(model.window), model.cache.keys) == (0, [], [1], None)
    assert not hasattr(model, "latest") and not model.plain.any()
    assert all(now is tensors[name] for name, now in model.state_dict(keep_vars=True).items())
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    torch.testing.assert_close([torch.get_rng_state(), model.generator.get_state()], random)
    pending.backward()


def rebound(m, x):
    old, m.kept = m.kept, x
    return old + x


def written_in_an_object(m, x):
    m.kept.keys.add_(x)
    return m.kept.same * 2


@pytest.mark.parametrize(
    ("step", "kept"),
    [
        (rebound, lambda ones: ones),
        (item, lambda ones: [ones]),
        (pair, lambda ones: (ones, ones * 2)),
        (written_in_an_object, lambda ones: SimpleNamespace(keys=ones, same=ones)),
    ],
)
def test_state_in_attributes_starts_afresh_and_is_carried(step, kept):
    model, data = nn.Sequential(Net(step)).eval(), batches()
    model[0].kept = kept(torch.ones(4, 16))
    program = tosakit.compile(model, data[0])
    model(*data[1])
    twin = copy.deepcopy(model)
    assert program.evaluate(model, data).sqnr > 100
    assert torch.equal(model(*data[0]), twin(*data[0]))


def test_state_in_a_module_that_has_two_names():
    block = Net(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(4, 16))
    model, data = Net(lambda m, x: m.b(m.a(x)), a=block, b=block), batches()
    program = tosakit.compile(model, data[0])
    model(*data[1])
    assert program.evaluate(model, data).sqnr > 100
