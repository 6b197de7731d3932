"""A finished program takes tensors and models on any device."""

import copy

import pytest
import torch
from torch import nn

import tosakit
from tests.support import INT, Net, module_of, start_lazy_device

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    start_lazy_device()
    return request.param


def test_results_go_to_the_device_of_the_inputs(device):
    model = module_of(lambda a, b: {"sum": a + b, "host": b.double().exp(), "same": b})
    a, b = torch.randn(2, 4)
    program = tosakit.compile(model, (a, b))
    assert program.fallbacks
    for given in ((a.to(device), b.to(device)), (a, b.to(device))):
        results = program(*given)
        assert {y.device.type for y in results.values()} == {device}
        torch.testing.assert_close({name: y.cpu() for name, y in results.items()}, model(a, b))
        (arrays,) = program.delegate_inputs(*given)
        assert [array.tolist() for array in arrays.values()] == [a.tolist(), b.tolist()]


def test_inputs_are_written_where_they_are(device):
    program = tosakit.compile(
        module_of(lambda a, b: a.add_(b) * 2), tuple(torch.ones(2, 4).clone())
    )
    a = torch.ones(4).to(device)
    assert program(a, torch.full((4,), 2.0)).cpu().tolist() == [6] * 4
    assert (a.device.type, a.cpu().tolist()) == (device, [3] * 4)
    with pytest.raises(ValueError, match="shares memory"):
        program(a, a)


@needs_cuda
def test_written_views_of_one_gpu_tensor_must_not_overlap():
    program = tosakit.compile(module_of(lambda a, b: a.add_(b)), (torch.ones(4), torch.ones(4)))
    whole = torch.ones(8, device="cuda")
    assert program(whole[::2], whole[1::2]).tolist() == [2] * 4
    with pytest.raises(ValueError, match="shares memory"):
        program(whole[:4], whole[2:6])


def test_state_may_be_given_from_any_device(device):
    model = Net(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(2))
    program = tosakit.compile(model, (torch.ones(2),))
    program.state = {"total": torch.ones(2).to(device)}
    assert program(torch.ones(2).to(device)).cpu().tolist() == [4, 4]
    assert program(torch.ones(2)).tolist() == [6, 6]


@pytest.mark.parametrize("moved", ["model", "data", "model and data"])
def test_evaluate_gives_the_same_figure_on_any_device(device, moved):
    model = Net(
        lambda m, x: m.layer(m.last.mul_(0.5).add_(x)),
        layer=nn.Linear(16, 4),
        last=torch.zeros(1, 16),
    )
    data = [(torch.randn(2, 16),) for _ in range(4)]
    program = tosakit.compile(model, (data[0][0][:1],), INT, calibration=data)
    expected = program.evaluate(model, data).sqnr
    model = copy.deepcopy(model).to(device if "model" in moved else "cpu")
    place = model.last.device
    data = [(x.to(device if "data" in moved else "cpu"),) for (x,) in data]
    assert program.evaluate(model, data).sqnr == pytest.approx(expected, abs=0.5)
    assert {tensor.device for tensor in model.state_dict().values()} == {place}
    assert not model.last.cpu().any()
