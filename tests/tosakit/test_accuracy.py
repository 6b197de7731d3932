"""The accuracy that a program states, and the errors and warnings that follow from it."""

import copy

import pytest
import torch
from torch import nn, randn

import tosakit
from tests.support import FP, INT, Net, module_of, sqnr
from tests.tosakit.samples import FIXTURES
from tosakit.data import kept_calls
from tosakit.runtime.comparison import Comparison

pytestmark = pytest.mark.filterwarnings("error::tosakit.AccuracyWarning")


def batches(count, *shape):
    return [(randn(shape),) for _ in range(count)]


def compiled(model, data, target=INT, **options):
    return tosakit.compile(model, data[0], target, calibration=data, **options)


def pooled(model, program, data):
    with torch.no_grad():
        return sqnr(*(torch.stack([run(*batch) for batch in data]) for run in (model, program)))


START = torch.linspace(-1, 1, 16)


def running_mean():
    return Net(lambda self, x: self.mean.mul_(0.99).add_(x * 0.01).clone(), mean=START.clone())


def test_it_is_measured_through_host_operators():
    model, data = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)), batches(4, 4, 64)
    model[0].bias.data += 100
    program = compiled(model, data, precision={"0": 8, "1": "float"}, min_sqnr=None)
    assert program.accuracy.sqnr == pytest.approx(pooled(model, program, data), abs=0.1)
    assert program.accuracy.sqnr < 20


def test_it_is_measured_through_state_and_leaves_the_state_alone():
    model, data = running_mean(), batches(100, 16)
    program = compiled(model, data, f"{INT}+variable", min_sqnr=None)
    assert torch.equal(program.state["mean"], model.mean) and torch.equal(model.mean, START)
    assert program.accuracy.sqnr == pytest.approx(pooled(model, program, data), abs=1)


def test_each_output_has_its_figures():
    def forward(self, x):
        return {"logits": (y := self.fc(x)), "label": y.argmax(-1), "map": x.view(1, 8, 8, 8)}

    model, data = Net(forward, fc=nn.Linear(8, 8)), batches(4, 64, 8)
    program = compiled(model, data)
    logits, label, image = program.accuracy.outputs
    equal = torch.stack([program(*x)["label"] == model(*x)["label"] for x in data]).float().mean()
    assert (label.name, label.sqnr, image.agreement) == ("output['label']", None, None)
    assert label.agreement == program.accuracy.agreement == pytest.approx(equal)
    assert program.accuracy.sqnr == min(logits.sqnr, image.sqnr)


def figure(expected, actual):
    comparison = Comparison(["y"])
    comparison.add([expected], [actual])
    return comparison.accuracy().sqnr


@pytest.mark.parametrize("large", [(slice(1),), (slice(None), slice(4)), (..., slice(14))])
def test_a_large_sample_or_part_does_not_hide_the_rest(large):
    expected, actual = randn(16, 16, 16), torch.zeros(16, 16, 16)
    expected[large] *= 1000
    actual[large] = expected[large]
    assert sqnr(expected, actual) > 40 and figure(expected, actual) < 3


def test_rare_events_and_plain_noise_are_not_marked_down():
    rare = torch.full((64, 1), 1e-4).index_fill(0, torch.tensor([3]), 0.9)
    assert figure(rare, (rare * 255).round() / 255) > 40
    for shape in ((256, 1), (4, 1000)):
        x, noise = randn(shape), randn(shape) / 100
        assert figure(x, x + noise) == pytest.approx(sqnr(x, x + noise), abs=1)


def test_it_is_saved_and_a_loaded_program_can_be_evaluated(tmp_path):
    model, data, unseen = running_mean(), batches(8, 16), batches(8, 16)
    program = compiled(model, data)
    expected = pooled(copy.deepcopy(model), program, unseen)
    program.save(tmp_path)
    loaded = tosakit.load(tmp_path)
    assert loaded.accuracy == program.accuracy and str(program.accuracy) in str(loaded)
    model(*data[0])
    before = model.mean.clone(), loaded.state["mean"].clone()
    assert loaded.evaluate(model, iter(unseen)).sqnr == pytest.approx(expected, abs=0.1)
    assert torch.equal(model.mean, before[0]) and torch.equal(loaded.state["mean"], before[1])
    assert tosakit.load(FIXTURES / "v1_int8").accuracy is None


def test_evaluating_takes_floats_under_integer_io_and_an_exported_model():
    model, data = nn.Linear(8, 8), batches(4, 16, 8)
    plain, bare = compiled(model, data), compiled(model, data, integer_io=True)
    exported = torch.export.export(model, data[0])
    assert bare.evaluate(exported, data).sqnr == pytest.approx(pooled(model, plain, data), abs=0.1)
    assert bare.accuracy.sqnr == pytest.approx(plain.accuracy.sqnr, abs=0.01)


def test_evaluating_names_what_does_not_fit():
    model = nn.Linear(8, 8)
    program = tosakit.compile(model, randn(2, 8), FP)
    assert program.accuracy is None and program.evaluate(model, randn(6, 8)).sqnr > 100
    with pytest.raises(ValueError, match="is empty"):
        program.evaluate(model, [])
    with pytest.raises(ValueError, match="batch 1 does not fit"):
        program.evaluate(model, [randn(2, 8), randn(2, 9)])
    with pytest.raises(ValueError, match=r"output has the shape \(2, 4\)"):
        program.evaluate(nn.Linear(8, 4), [randn(2, 8)])


def with_dead_weight(size):
    """A large weight on an input that is always zero leaves few levels for the others."""
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16, bias=False))
    model[0].weight.data[0] = model[0].bias.data[0] = 0
    model[1].weight.data[:, 0] = size
    return model


def test_noise_is_refused_and_a_poor_program_warns():
    data, fixed = batches(1, 4, 16), {"precision": {nn.Linear: 8}}
    with pytest.raises(tosakit.AccuracyError, match=r"below 10 dB. The worst layers are 1 \("):
        compiled(with_dead_weight(1000), data, **fixed)
    assert compiled(with_dead_weight(1000), data, min_sqnr=None, **fixed).accuracy.sqnr < 10
    with pytest.warns(tosakit.AccuracyWarning, match="below 20 dB") as caught:
        compiled(with_dead_weight(10), data, **fixed)
    assert caught[0].filename == __file__
    with pytest.raises(tosakit.AccuracyError, match="below 150 dB"):
        compiled(nn.Linear(16, 4), data, min_sqnr=150)


@pytest.mark.parametrize("value", ["high", True, float("nan")])
def test_min_sqnr_must_be_decibels(value):
    with pytest.raises(ValueError, match="min_sqnr takes decibels"):
        compiled(nn.Linear(4, 4), batches(1, 4), min_sqnr=value)


def test_nan_is_refused_unless_the_model_leaves_it_out():
    data = [(randn(64), randn(64)) for _ in range(4)]
    with pytest.raises(tosakit.CalibrationError, match=r"makes NaN .* first in aten\.sqrt"):
        compiled(module_of(lambda x, y: x.sqrt() + y), data)
    assert (
        compiled(module_of(lambda x, y: torch.where(x > 0, x.sqrt(), y)), data).accuracy.sqnr > 10
    )


def test_calibration_data_of_zeros_is_reported():
    with pytest.raises(tosakit.CalibrationError, match="'input' is all zeros"):
        compiled(nn.Linear(4, 4), [(torch.zeros(2, 4),)])
    with pytest.warns(tosakit.AccuracyWarning, match="'args_1' is all zeros"):
        compiled(module_of(torch.add), [(randn(64), torch.zeros(64))])


def test_only_a_call_far_outside_its_ports_range_warns():
    program = compiled(nn.Linear(8, 8), batches(8, 16, 8))
    program(1.5 * randn(16, 8))
    with pytest.warns(tosakit.AccuracyWarning, match="'input' holds values far outside"):
        program(255 * torch.rand(16, 8))


class WritesItsInput(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2))


@pytest.mark.parametrize("kind", [nn.Linear, WritesItsInput])
def test_a_loader_may_reuse_its_memory_and_a_model_may_write_its_input(kind):
    model, data, reused = kind(8, 8), batches(16, 4, 8), torch.empty(4, 8)
    untouched = [x.clone() for (x,) in data]
    programs = [
        tosakit.compile(model, randn(4, 8), "TOSA-1.0+INT", calibration=loader, min_sqnr=50)
        for loader in (data, ((reused.copy_(x),) for (x,) in data))
    ]
    assert programs[0].delegates[0].tosa == programs[1].delegates[0].tosa
    assert programs[0].accuracy == programs[1].accuracy
    assert programs[0].evaluate(model, batches(8, 4, 8)).sqnr > 40
    assert all(torch.equal(x, before) for (x,), before in zip(data, untouched))


@pytest.mark.parametrize(("model", "stretch"), [(nn.Identity(), 1), (running_mean(), 32)])
def test_kept_calls_are_spread_in_stretches_that_carry_state(model, stretch, monkeypatch):
    monkeypatch.setattr(kept_calls, "_MAX_CALLS", 8 * stretch)
    signature = tosakit.compile(model, randn(16)).signature
    kept = kept_calls.KeptCalls(signature)
    for number in range(100 * stretch):
        state = [torch.tensor(number)] * len(signature.state)
        kept.add(kept_calls.Call([torch.full((16,), number)], state), follows_on=True)
    numbers = [int(call.inputs[0][0]) for call in kept.calls()]
    assert len(numbers) == 8 * stretch and {n // stretch // 25 for n in numbers} == {0, 1, 2, 3}
    for before, number, call in zip(numbers, numbers[1:], kept.calls()[1:]):
        after_gap = number != before + 1 and signature.state
        assert [int(state) for state in call.state] == ([number] if after_gap else [])
