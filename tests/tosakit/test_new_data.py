"""Programs hold on data unlike the calibration data, and say so where they do not."""

import copy
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tosakit
from tests.support import INT, U55, Net, sqnr
from tests.tosakit.test_accuracy import batches, compiled
from tosakit.data.batches import _is_held_back
from tosakit.runtime.accuracy import OutputAccuracy, decibels


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def assert_right_on(model, calibration, calls, target, floor=15):
    program, model = compiled(model.eval(), calibration, target), copy.deepcopy(model)
    expected, actual = (torch.cat([run(*c).clone() for c in calls]) for run in (model, program))
    assert sqnr(expected, actual) > floor


def test_an_alarm_that_calibration_raised_is_raised_by_the_program():
    gain = nn.Conv1d(1, 1, 1, bias=False)
    nn.init.ones_(gain.weight)
    model = Net(lambda m, x: (m.gain(x) > 6).any(-1), gain=gain)
    data = batches(64, 64, 1, 256)
    for (x,) in data[::16]:
        x[0, 0, 3] = 9
    program = compiled(model, data)
    assert all(program(*call)[0] for call in data[::16])


def test_confident_logits_do_not_tie_before_an_argmax_on_a_u55():
    agreements = []
    for _ in range(6):
        layer = nn.Linear(16, 10)
        layer.weight.data.abs_()
        model = Net(lambda m, x: m.layer(x).argmax(-1), layer=layer)
        program = compiled(model, batches(32, 4, 16), U55)
        same = [program(x) == model(x) for x in torch.rand(50, 4, 16) * 3]
        agreements.append(float(torch.cat(same).float().mean()))
    assert min(agreements) > 0.9, agreements


def test_a_sigmoid_has_room_for_a_confident_sample():
    layer = nn.Linear(16, 1)
    nn.init.constant_(layer.weight, 0.25), nn.init.constant_(layer.bias, -6)
    program = compiled(nn.Sequential(layer, nn.Sigmoid()).eval(), batches(32, 4, 16))
    assert program(torch.full((4, 16), 2.0)).min() > 0.5  # PyTorch gives 0.88.


def test_state_does_not_saturate_in_silence():
    model = Net(lambda m, x: m.total.add_(x) * 1, total=torch.zeros(4))
    program = compiled(model, [(torch.rand(4),) for _ in range(32)])
    steps = torch.rand(200, 4)
    assert sqnr(steps.sum(0), [program(x) for x in steps][-1]) > 20


def test_a_calibration_batch_is_not_called_far_outside_the_calibrated_range():
    data = [(torch.randn(4, 16) * 10,) for _ in range(8)]
    program = compiled(nn.Sigmoid(), data)
    with warnings.catch_warnings(action="error", category=tosakit.AccuracyWarning):
        for call in data:
            program(*call)


def test_anomaly_score_far_above_the_normal_ones():
    basis = torch.linalg.qr(torch.randn(32, 4))[0]
    model = Net(lambda self, x: (x @ self.basis @ self.basis.T - x).square().mean(1), basis=basis)

    def readings(count, noise):
        return [
            (2 * torch.randn(1, 4) @ basis.T + noise * torch.randn(1, 32),) for _ in range(count)
        ]

    assert_right_on(model, readings(64, 0.1), readings(16, 0.3), U55, floor=10)


def test_selective_scan_on_new_data():
    def step(self, x):
        u, gate = self.into(x).chunk(2, -1)
        self.window.copy_(torch.cat([self.window[..., 1:], u[..., None]], -1))
        u = F.silu((self.window * self.taps).sum(-1))
        delta, b, c = self.select(u).split([32, 8, 8], -1)
        delta = F.softplus(delta - 3)
        self.h.mul_((delta[..., None] * self.decay).exp()).add_((delta * u)[..., None] * b[:, None])
        return self.out((self.h * c[:, None]).sum(-1) * F.silu(gate))

    layers = {
        "into": nn.Linear(16, 64),
        "select": nn.Linear(32, 48),
        "out": nn.Linear(32, 16, False),
    }
    state = {"window": torch.zeros(1, 32, 4), "h": torch.zeros(1, 32, 8)}
    model = Net(step, **layers, **state, taps=torch.randn(32, 4) / 2, decay=-torch.arange(1.0, 9))
    assert_right_on(model, batches(64, 1, 16), batches(128, 1, 16), INT)


def test_the_layer_that_an_accuracy_error_names_is_a_precision_key():
    model, calls = Net(lambda _, x: x.tanh() * x), batches(8, 1, 64)
    with pytest.raises(tosakit.AccuracyError, match=r"precision=.name") as refusal:
        compiled(model, calls, INT, min_sqnr=150)
    name = re.search(r"worst layers are (\S+)", str(refusal.value))[1]
    compiled(model, calls, INT, precision={name: "float"})


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(16, 16)
        self.register_buffer("h", torch.zeros(1, 16))

    def forward(self, x):
        self.h.copy_(self.cell(nn.functional.layer_norm(x, (16,), eps=1e-12), self.h))
        return self.h * 1


def test_an_accuracy_error_advises_only_what_the_target_allows():
    model, batches = nn.Sequential(nn.Linear(8, 8)), [(torch.randn(4, 8),) for _ in range(4)]
    with pytest.raises(tosakit.AccuracyError) as error:
        tosakit.compile(model, batches[0], INT, calibration=batches, min_sqnr=200)
    if "precision={name: 16}" in str(error.value) and "+int16" not in str(error.value):
        tosakit.compile(model, batches[0], INT, calibration=batches, precision={"0": 16})


class Mask(nn.Module):
    def forward(self, logits):
        return logits.argmax(1)


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.faint = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.main(x) + 1e-4 * self.faint(x).tanh()


def test_error_report_starts_with_a_layer_that_matters():
    batches = [(torch.randn(16, 64),) for _ in range(8)]
    precision = {"faint": tosakit.Precision(weight_bits=4)}
    program = tosakit.compile(
        TwoBranches(), batches[0], INT + "+int4", calibration=batches, precision=precision
    )
    assert program.error_report()[0].name != "faint"


def test_the_accuracy_of_a_stream_covers_more_than_its_first_calls():
    model, data = Stream(), [(gain * torch.randn(1, 16),) for gain in [1] * 300 + [1e-3] * 600]
    program = compiled(model, data, min_sqnr=None)
    assert program.accuracy.sqnr < program.evaluate(model, data).sqnr + 4


def test_an_offset_on_all_logits_costs_no_classes():
    model, data = (
        nn.Linear(64, 100).eval(),
        [(torch.randn(16, 64) + 40 * torch.randn(16, 1),) for _ in range(8)],
    )
    model.weight -= model.weight.mean(1, keepdim=True)
    nn.init.constant_(model.bias, -30)
    assert compiled(model, data).accuracy.agreement > 0.9


def test_an_offset_on_an_image_classifier_costs_no_classes():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Flatten(), nn.Linear(576, 16), nn.Linear(16, 10))
    model[3].bias -= 100
    assert compiled(model.eval(), batches(16, 4, 3, 8, 8), U55).accuracy.agreement > 0.9


def test_a_mask_keeps_its_small_object():
    def scene():
        logits = torch.randn(1, 1, 32, 32).repeat(1, 2, 1, 1)
        logits[:, 1] -= 0.003
        logits[:, 1, :6, :6] += 0.006
        return (logits,)

    data = [scene() for _ in range(8)]
    assert compiled(Mask(), data)(*data[0]).sum() >= 30  # The object has 36 pixels.


def test_state_that_saturates_all_the_same_is_reported():
    program = compiled(
        Net(lambda m, x: m.total.mul_(1.5).add_(x) * 1, total=torch.zeros(4)),
        batches(8, 4),
        min_sqnr=None,
    )
    with pytest.warns(tosakit.AccuracyWarning, match="total"):
        for _ in range(150):
            program(torch.ones(4))


def test_the_stated_accuracy_is_of_calls_that_nothing_was_fitted_to():
    model, data = nn.Linear(8, 8), batches(16, 32, 8)
    program = compiled(model, data)
    held_back = [data[index] for index in (2, 4, 9, 14)]
    assert program.accuracy.held_back and "4 held-back calls" in str(program)
    assert program.accuracy.sqnr == pytest.approx(program.evaluate(model, held_back).sqnr, abs=0.01)
    assert program.accuracy.derived.keys() == {"louder", "quieter", "noisier"}
    data[4] = (data[4][0] / 2,)
    assert compiled(model, data).delegates[0].tosa == program.delegates[0].tosa


def test_an_event_that_only_a_held_back_call_had_is_not_clipped():
    model, data = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), batches(16, 1, 8)
    data[4] = (data[4][0] * 8,)
    assert sqnr(model(*data[4]), compiled(model, data, min_sqnr=None)(*data[4])) > 20


def running_total():
    return Net(lambda m, x: m.total.add_(x) * 1, total=torch.zeros(4))


def test_reset_starts_the_state_afresh_in_calibration_and_in_evaluation():
    stream = [(torch.rand(4),) for _ in range(4)]
    joined, apart = stream * 10, [*stream, tosakit.RESET] * 10
    programs = [compiled(running_total(), data, min_sqnr=None) for data in (joined, apart)]
    coarse, fine = (program.delegates[0].inputs[-1].scale for program in programs)
    assert fine < coarse / 5
    # So many calls would saturate the state, if it were not reset between the streams.
    assert programs[1].evaluate(running_total(), apart * 20).sqnr > 30
    with pytest.warns(tosakit.AccuracyWarning, match="total"):
        assert programs[1].evaluate(running_total(), joined * 40).sqnr < 10


def closeness_on(model, tests):
    return lambda run: -max(float((run(*x) - model(*x)).abs().max()) for x in tests)


@pytest.mark.parametrize("integer_io", [False, True])
def test_the_users_own_score_steers_the_search(integer_io, tmp_path):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 4))
    data = batches(16, 8, 16)
    score, options = closeness_on(model, data), {"integer_io": integer_io}
    plain = compiled(model, data, validate=score, **options).accuracy
    assert plain.float_score == 0 > plain.score and not plain.widened
    program = compiled(model, data, validate=score, max_drop=-plain.score * 0.8, **options)
    assert program.accuracy.widened and program.accuracy.score >= plain.score * 0.8
    assert integer_io or program.accuracy.score == score(program)
    program.save(tmp_path)
    assert tosakit.load(tmp_path).accuracy == program.accuracy


def test_a_score_that_cannot_be_met_raises_with_the_best_program():
    model, data = nn.Linear(16, 4), batches(8, 8, 16)
    score = closeness_on(model, data)
    with pytest.raises(tosakit.AccuracyError, match="a drop of more than 0") as caught:
        compiled(model, data, validate=score, max_drop=0)
    assert score(compiled(model, data)) < score(caught.value.program) < 0


def test_validate_leaves_the_state_of_the_model_and_of_the_program_as_it_was():
    model, data = running_total(), [(torch.rand(4),) for _ in range(8)]
    program = compiled(model, data, validate=lambda run: run(*data[0]).sum(), max_drop=0.5)
    assert not model.total.any() and not program.state["total"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 0.1}, "max_drop needs validate"),
        ({"validate": len, "max_drop": -1}, "max_drop takes a number"),
        ({"validate": 0.9}, "validate takes a function"),
        ({"validate": lambda run: None}, "must return a finite number"),
    ],
)
def test_a_wrong_score_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compiled(nn.Linear(4, 4), batches(1, 4), **options)


def test_evaluate_names_the_layer_that_saturates():
    model = nn.Sequential(nn.Linear(64, 16), nn.Linear(16, 16), nn.Linear(16, 4))
    nn.init.constant_(model[0].weight, 0.1)
    program = compiled(model, batches(8, 16, 64), min_sqnr=None)
    assert not program.evaluate(model, batches(4, 16, 64)).saturating
    accuracy = program.evaluate(model, [(torch.ones(16, 64),)])
    assert accuracy.saturating["0"] == 1 and "saturating: 0 (100%)" in str(accuracy)


def test_the_report_says_when_a_whole_block_is_to_blame_and_each_name_is_a_key():
    block = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(10)))
    model = Net(
        lambda m, x: m.head(m.block(x.tanh())) * x, block=block, head=nn.Linear(32, 32, False)
    )
    data, precision = batches(8, 16, 32), {"block": tosakit.Precision(weight_bits=4)}
    report = compiled(model, data, INT + "+int4", precision=precision, min_sqnr=None).error_report()
    assert "spread over the block block" in report.worst()
    names = {layer.name for layer in report}
    assert {"args_0", "tanh", "head"} <= names
    compiled(model, data, INT + "+int16", precision=dict.fromkeys(names, 16), min_sqnr=None)


def test_a_program_sums_up_its_widened_layers_in_a_line():
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(8)))
    program = compiled(model, batches(8, 16, 16), min_sqnr=50)
    (line,) = (line for line in str(program).splitlines() if line.startswith("widened"))
    assert line.endswith(f"and {len(program.accuracy.widened) - 3} more")


def scenes(count, seed):
    """Crops of one smooth picture, which are much alike."""
    random = torch.Generator().manual_seed(seed)
    coarse = torch.randn(1, 3, 5, 5, generator=random) + torch.randn(1, 3, 1, 1, generator=random)
    picture = F.interpolate(coarse, (40, 40), mode="bicubic")
    corners = torch.randint(8, (count, 2), generator=random)
    return [(picture[..., y : y + 32, x : x + 32].contiguous(),) for y, x in corners]


def picture_network():
    layers = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 64)).eval()


def test_the_stated_figure_allows_for_pictures_unlike_the_few_that_were_seen():
    model, data = picture_network(), [call for n in range(3) for call in scenes(5, 20 + n)]
    program = compiled(model, data, INT + "+int16", min_sqnr=None)
    others = [call for n in range(3, 9) for call in scenes(2, 20 + n)]
    actual = sqnr(*(torch.cat([run(*call) for call in others]) for run in (model, program)))
    stated, measured = program.accuracy.sqnr, program.accuracy.as_measured().sqnr
    assert abs(stated - actual) < measured - actual
    assert f"{stated:.1f} dB expected, {measured:.1f} dB measured" in str(program.accuracy)


@pytest.mark.parametrize(
    ("held_back", "opposite", "stated"),
    [
        ((1000, 1), (1000, 10), 20),
        ((1000, 1), (2000, 0.1), 30),
        ((1000, 0), (1000, 1), 30),
        ((1000, 1), (500, 0.1), 27),
        ((1000, 1), (0, 1), 30),
    ],
)
def test_the_greater_noise_counts_against_the_lesser_signal(held_back, opposite, stated):
    first, second = (
        OutputAccuracy("output", decibels(signal, noise), None, signal=signal, noise=noise)
        for signal, noise in (held_back, opposite)
    )
    assert first.discounted(second).sqnr == pytest.approx(stated, abs=0.02)


def test_held_back_calls_that_happen_to_be_easy_do_not_set_the_stated_figure():
    model, data = nn.Linear(64, 64), batches(16, 1, 64)
    # The held-back calls are the loud ones, beside which the rounding is small.
    data = [(x if _is_held_back(n) else x / 4,) for n, (x,) in enumerate(data, 1)]
    program = compiled(model, data, min_sqnr=None, port_scales={"input": (1 / 32, 0)})
    actual = program.evaluate(model, [(x / 4,) for (x,) in batches(64, 1, 64)]).sqnr
    assert abs(program.accuracy.sqnr - actual) < 2 < program.accuracy.as_measured().sqnr - actual


def test_a_number_is_met_by_the_stated_figure():
    model, data = picture_network(), [call for n in range(4) for call in scenes(4, n)]
    plain = compiled(model, data, min_sqnr=None).accuracy
    between = (plain.sqnr + plain.as_measured().sqnr) / 2
    assert plain.sqnr < between <= compiled(model, data, min_sqnr=between).accuracy.sqnr


@pytest.mark.parametrize("kind", ["unordered", "skewed"])
def test_data_that_has_no_opposite_is_stated_by_its_own_calls(kind):
    data = [call for n in range(4) for call in scenes(4, n)]
    change = torch.randn_like if kind == "unordered" else lambda x: (2 * x).exp()
    model, data = picture_network(), [(change(x),) for (x,) in data]
    program = compiled(model, data, min_sqnr=None)
    fitted = program.evaluate(model, [x for n, x in enumerate(data, 1) if not _is_held_back(n)])
    assert program.accuracy.sqnr == pytest.approx(
        min(program.accuracy.as_measured().sqnr, fitted.sqnr)
    )


@pytest.mark.parametrize(("correlation", "floor"), [(0, 23), (1, 28)])
def test_weights_are_rounded_by_the_correlations_that_are_real(correlation, floor):
    layer = nn.Linear(64, 64)
    mixing = torch.eye(64) + correlation * torch.randn(64, 6) @ torch.randn(6, 64) / 6
    data = [(torch.randn(1, 64) @ mixing,) for _ in range(256)]
    precision = {"": tosakit.Precision(weight_bits=4)}
    program = compiled(layer, data[:128], INT + "+int16+int4", min_sqnr=None, precision=precision)
    results = (torch.cat([run(*call) for call in data[128:]]) for run in (layer, program))
    assert sqnr(*results) > floor
