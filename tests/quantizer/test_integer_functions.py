"""Floats that are made from integers are right for every value that their port takes."""

import math

import pytest
import torch
from torch import nn, randn

import tosakit
from quantizer.calibration.integers import IntegerRanges
from tests.support import BI, INT, INT16, U55, U85, Net, check_with_arm, module_of, sqnr

TARGETS = [INT, INT16, BI, U55, U85]
FREQUENCIES = 1e5 ** -(torch.arange(0, 32, 2) / 32)


def compiled(model, data, target, **options):
    return tosakit.compile(model, data[0], target, calibration=data, whole=True, **options)


def rotary(self, positions):
    half = (self.frequencies[None, :, None] @ positions[None, None].float()).transpose(1, 2)
    angles = torch.cat([half, half], -1)
    return angles.cos() * 1.2, angles.sin() * 1.2


@pytest.mark.parametrize("target", TARGETS)
def test_rotary_angles_are_right_up_to_the_ports_limits(target):
    model = Net(rotary, frequencies=FREQUENCIES)
    program = compiled(model, [(torch.arange(8),)], target)
    low, high = program.delegates[0].inputs[0].limits
    assert (low, high) == (-(2**17), 2**17)
    for start in (low, -3, 250, 2040, 65530, high - 7):
        positions = torch.arange(start, start + 8)
        torch.testing.assert_close(program(positions), model(positions), rtol=0, atol=0.02)
    check_with_arm(program, positions)
    with pytest.raises(ValueError, match="narrowed to the range"):
        program(positions + 1)


ANGLES = {
    "outer": lambda n: torch.outer(n.float(), FREQUENCIES),
    "offset_and_divided": lambda n: (n[:1] + torch.arange(4))[:, None] / (1 / FREQUENCIES),
    "scaled_first": lambda n: (n * 0.25 + 3)[:, None] * FREQUENCIES * math.pi,
    "shifted": lambda n: torch.stack([n * 0.3, 1 - n * 0.7], -1).flatten().flip(0),
    "row_and_column": lambda n: n.view(2, 2).float() @ FREQUENCIES.view(2, 8),
    "difference": lambda n: (n[:, None].float() - n[None].float()) * 0.4,
}


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("name", ANGLES)
def test_other_spellings_of_an_angle(name, target):
    model = module_of(lambda n: ANGLES[name](n).sin())
    program = compiled(model, [(torch.arange(4),)], target)
    for n in (torch.tensor([5000, -17, 12345, 99]), torch.tensor([-7777, 256, 255, 0])):
        torch.testing.assert_close(program(n), model(n), rtol=0, atol=0.02)


def test_an_angle_with_a_part_from_float_data():
    model = module_of(lambda n, x: (n * 0.7 + x).cos())
    program = compiled(model, [(torch.tensor([i]), randn(256)) for i in range(16)], INT16)
    n, x = torch.tensor([9000]), randn(256)
    assert sqnr(model(n, x), program(n, x)) > 35


@pytest.mark.parametrize("target", [INT, U85])
def test_a_position_that_the_model_counts_itself(target):
    def forward(self, x):
        return x * (self.step.add_(977) * self.frequencies).cos()

    model = Net(forward, frequencies=FREQUENCIES, step=torch.tensor(0))
    data = [(randn(32, 16),) for _ in range(40)]
    assert compiled(model, data[:2], target).evaluate(model, data).sqnr > 25


FUNCTIONS = {
    "reciprocal": lambda n: 1 / (n + 1.0),
    "warm_up": lambda n: 1 - 0.9 ** n.float(),
    "logarithm": lambda n: (n + 2.0).log(),
    "tanh": lambda n: (n * 0.01).tanh(),
    "linear": lambda n: n[:, None] * FREQUENCIES,
    "square": lambda n: (n - 5.0) ** 2,
}


@pytest.mark.parametrize("target", [INT, INT16, U55])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_right_over_all_of_its_ports_limits(name, target):
    model = module_of(FUNCTIONS[name])
    program = compiled(model, [(torch.tensor([i]),) for i in range(0, 64, 7)], target)
    low, high = program.delegates[0].inputs[0].limits
    assert low <= 0 and high >= 63
    values = torch.tensor([low, 1, 2, 30, 63, (63 + high) // 2, high])[:, None]
    expected, actual = (torch.cat([run(n) for n in values]) for run in (model, program))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.01 * expected.abs().max())
    check_with_arm(program, values[-1])


def test_a_function_that_settles_takes_any_later_step():
    model = module_of(FUNCTIONS["warm_up"])
    program = compiled(model, [(torch.tensor([i]),) for i in range(64)], INT)
    assert program(torch.tensor([10**9])).item() == pytest.approx(1, abs=0.01)


def test_the_example_is_within_the_limits():
    model, example = module_of(FUNCTIONS["logarithm"]), torch.tensor([900])
    program = tosakit.compile(model, example, INT, calibration=[torch.tensor([3])])
    assert sqnr(model(example), program(example)) > 35


@pytest.mark.parametrize("target", [INT, INT16, U55, U85])
def test_a_mean_over_fewer_tokens_than_calibration_had(target):
    def forward(self, x, mask):
        weights = mask[..., None].float()
        return (self.linear(x) * weights).sum(1) / weights.sum(1).clamp(min=1e-9)

    def call(length):
        return randn(1, 1, 16) + 0.1 * randn(1, 64, 16), (torch.arange(64)[None] < length).long()

    model = Net(forward, linear=nn.Linear(16, 16))
    program = compiled(model, [call(64) for _ in range(32)], target)
    assert program.delegates[0].inputs[1].limits == (0, 1)
    for length in (64, 37, 5):
        assert program.evaluate(model, [call(length) for _ in range(4)]).sqnr > 22


def test_an_image_of_bytes_may_be_brighter_than_those_calibrated():
    model = module_of(lambda x: (x / 255) ** 2.2)
    dark = torch.randint(180, (4, 32, 32), dtype=torch.uint8)
    bright = torch.randint(256, (32, 32), dtype=torch.uint8)
    assert sqnr(model(bright), compiled(model, [(x,) for x in dark], INT)(bright)) > 35


WIDE = {
    "logarithm": (1, lambda n: n.float().log()),
    "root": (0, lambda n: n.float().sqrt()),
    "signed": (-20000, lambda n: n.float().sign() * n.float().abs().log1p()),
    "from_the_top": (0, lambda n: (20001.0 - n).log()),
    "square": (-20000, lambda n: (n / 1e4) ** 2),
}


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("name", WIDE)
def test_a_function_of_more_integers_than_a_table_holds(name, target):
    least, function = WIDE[name]
    model = module_of(function)
    data = [(torch.randint(least, 20000, (64,)),) for _ in range(8)]
    program = compiled(model, data, target)
    low, high = program.delegates[0].inputs[0].limits
    near = torch.arange(-8, 8)
    n = torch.cat([low + 8 + near, high - 7 + near, near, near * 1000]).clamp(low, high)
    torch.testing.assert_close(program(n), model(n), rtol=0, atol=0.01 * model(n).abs().max())
    check_with_arm(program, n)


COMBINED = {
    "difference": lambda self, a, b: (b - a).float() * 0.1,
    "of_floats": lambda self, a, b: (b.float() - a.float()).abs().log1p(),
    "mean": lambda self, a, b: (b - a).float().mean(),
    "into_a_layer": lambda self, a, b: self.fc((b - a) / 20).relu(),
}


@pytest.mark.parametrize("target", [INT, U55])
@pytest.mark.parametrize("name", COMBINED)
def test_integers_that_were_always_close_may_be_far_apart(name, target):
    model = Net(COMBINED[name], fc=nn.Linear(8, 8))
    data = [(a, a + torch.randint(20, (8,))) for a in torch.randint(1000, (16, 8))]
    program = compiled(model, data, target)
    for a, b in ((torch.full((8,), 100), torch.arange(300, 900, 75)), data[0]):
        assert sqnr(model(a, b), program(a, b)) > 20


def test_an_inner_integer_saturates_and_never_fails_a_call():
    def forward(self, x):
        return (x > 0).sum().int() * 0.5, self.step.add_(1) * 0.5

    model = Net(forward, step=torch.tensor(0))
    data = [(randn(256) - 2,) for _ in range(8)]
    program = tosakit.compile(model, data[0], INT, calibration=data, keep_on_host=["aten.sum"])
    for _ in range(300):
        count, step = program(torch.ones(256))
    assert count >= max(model(*call)[0] for call in data) and step >= 4


def test_the_passes_that_find_limits_do_not_multiply_with_the_inputs(monkeypatch):
    def passes(count):
        model, calls = module_of(lambda *ns: sum(n * 0.5 for n in ns)), []
        real = IntegerRanges._results
        with monkeypatch.context() as patch:
            patch.setattr(
                IntegerRanges, "_results", lambda *a, **k: calls.append(1) or real(*a, **k)
            )
            compiled(model, [tuple(torch.randint(5, 50, (count, 4)))], INT, min_sqnr=None)
        return len(calls)

    assert passes(16) < 1.5 * passes(2)


@pytest.mark.parametrize("target", [INT, U85])
def test_layers_after_an_embedding_take_its_unseen_rows(target):
    model = nn.Sequential(nn.Embedding(16, 8), nn.Flatten(), nn.ReLU(), nn.Linear(32, 8), nn.ReLU())
    model[0].weight.data[8:] *= 10
    program = compiled(model.eval(), [(torch.randint(8, (4, 4)),) for _ in range(8)], target)
    for ids in (torch.randint(8, 16, (4, 4)), torch.randint(8, (4, 4))):
        assert sqnr(model(ids), program(ids)) > 18


def test_a_mean_of_integers_far_below_those_calibrated():
    model, n = module_of(lambda n: n.float().mean()), torch.randint(20, (64,))
    program = compiled(model, [(torch.randint(1000, (64,)),) for _ in range(8)], U55)
    assert sqnr(model(n), program(n)) > 35
