"""Variants share one calibration, their integer weights and their state's grids."""

import pytest
import torch
from torch import nn

import tosakit
from tests.support import INT, Net, sqnr
from tosa_ref.ir.operators import CONVOLUTIONS

pytestmark = pytest.mark.filterwarnings("error::tosakit.AccuracyWarning")


def weights(program):
    """The bytes of every convolution's integer weights and bias."""
    nodes = [node for delegate in program.delegates for node in delegate.graph().nodes]
    operands = [v for node in nodes if node.op in CONVOLUTIONS for v in node.inputs[1:]]
    return {operand.array.tobytes() for operand in operands}


def grids(program):
    ports = [p for d in program.delegates for p in (*d.inputs, *d.outputs, *d.variables)]
    return [(port.name, port.dtype, port.scale, port.zero_point) for port in ports]


class Decoder(nn.Module):
    """One attention layer over a cache. A single step takes another path through the Python."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.register_buffer("keys", torch.zeros(2, 32, 8))
        self.register_buffer("values", torch.zeros(2, 32, 8))

    def forward(self, tokens, positions):
        x = self.embed(tokens)
        if len(tokens) > 1:
            x = (x * 2 + 0).clone() / 2
        q, k, v = (f(x).view(-1, 2, 8).transpose(0, 1) for f in (self.query, self.key, self.value))
        self.keys.index_copy_(1, positions, k)
        self.values.index_copy_(1, positions, v)
        mask = torch.arange(32) <= positions[:, None]
        y = nn.functional.scaled_dot_product_attention(q, self.keys, self.values, mask)
        return self.out(y.transpose(0, 1).reshape(-1, 16) * torch.linspace(0.1, 4, 16))


def steps(length, start=0, end=32):
    spans = (torch.arange(at, at + length) for at in range(start, end, length))
    return [(torch.randint(50, (length,)), positions) for positions in spans]


@pytest.mark.parametrize(
    ("target", "example", "variant"),
    [(INT, 8, 1), (INT, 1, 8), (f"{INT}+int16+variable", 8, 1), ("ethos-u85-256", 8, 1)],
)
@torch.no_grad()
def test_a_prefill_and_a_step_share_weights_and_a_cache(target, example, variant, tmp_path):
    model = Decoder()
    data = (call for _ in range(8) for call in steps(8))
    variants = {"other": steps(variant)[0]}
    program = tosakit.compile(model, steps(example)[0], target, variants=variants, calibration=data)
    other = program.variants["other"]
    assert len(program.delegates) == len(other.delegates) == 1
    assert weights(other) == weights(program) != set()
    assert grids(other) == grids(program)

    calls = steps(8, end=16) + steps(1, start=16)
    accuracy = program.evaluate(model, calls)
    assert len(accuracy.outputs) == 2
    assert accuracy.sqnr > 25
    program.save(tmp_path)
    loaded = tosakit.load(tmp_path)
    assert loaded.variants["other"].accuracy == other.accuracy is not None
    results = [(model(*call), loaded(*call)) for call in calls]
    assert sqnr(*map(torch.cat, zip(*results))) > 25


class Pooled(nn.Module):
    """Its sum, its count and its positions all grow with the length."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("positions", torch.linspace(0, 1, 64)[:, None])

    def forward(self, x, mask):
        hidden = self.inner(x + self.positions[: x.shape[1]]).relu() * mask[..., None]
        return self.outer(hidden.sum(1)), hidden.sum(1) / mask.sum(1, keepdim=True)


def sentence(length, used):
    return torch.randn(1, length, 8), (torch.arange(length) < used)[None].float()


@torch.no_grad()
def test_a_variant_without_data_gets_ranges_for_its_own_length():
    model = Pooled()
    data = [sentence(16, used) for used in range(4, 13) for _ in range(3)]
    variants = {"long": sentence(64, 1), "short": sentence(8, 1)}
    program = tosakit.compile(model, data[0], INT, variants=variants, calibration=iter(data))
    for length, used in ((64, 64), (64, 30), (16, 12), (8, 8)):
        assert program.evaluate(model, [sentence(length, used) for _ in range(8)]).sqnr > 20
    assert weights(program.variants["long"]) == weights(program)


@torch.no_grad()
def test_calls_of_any_shape_count_for_all():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
    small, large = torch.randn(8, 1, 3, 9, 9), 4 * torch.randn(8, 2, 3, 12, 12)
    variants = {"large": large[0]}
    program = tosakit.compile(model, small[0], INT, variants=variants, calibration=[*small, *large])
    assert weights(program.variants["large"]) == weights(program)
    loud = 4 * torch.randn(1, 3, 9, 9)
    assert sqnr(model(loud), program(loud)) > 25


class Listener(nn.Module):
    """One call fills a memory, and another kind of call reads it."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(8, 4), nn.Linear(4, 4)
        self.register_buffer("memory", torch.zeros(4))

    def forward(self, sound=None, word=None):
        if sound is not None:
            self.memory.copy_(self.encode(sound))
            return self.memory.sum()
        return self.decode(self.memory * word)


@pytest.mark.parametrize("kept", [[], ["aten.mul"]])
@torch.no_grad()
def test_variants_may_take_other_arguments_and_layers(kept):
    def calls():
        return [c for _ in range(100) for c in ({"word": torch.rand(4)}, {"sound": torch.randn(8)})]

    model, data = Listener(), calls()[1:]
    options = {"example_kwargs": data[1], "variants": {"hear": data[0]}, "keep_on_host": kept}
    program = tosakit.compile(model, (), INT, calibration=data, **options)
    assert program.evaluate(model, calls()).sqnr > 25
    with pytest.raises(tosakit.CalibrationError, match="no calibration batch fits variant 'hear'"):
        tosakit.compile(model, (), INT, calibration=data[1::2], **options)


@torch.no_grad()
def test_a_fold_that_only_one_shape_allows_stays_right():
    class Positioned(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.linspace(2, 1, 8)[: len(x), None] + 1

    model, data = Positioned(8, 8), list(torch.randn(16, 8, 8))
    program = tosakit.compile(model, data[0], INT, variants={"one": data[0][:1]}, calibration=data)
    assert program.evaluate(model, [*torch.randn(8, 1, 8), *torch.randn(2, 8, 8)]).sqnr > 25


@pytest.mark.parametrize("target", [INT, f"{INT}+variable"])
@torch.no_grad()
def test_state_that_is_held_in_integers_is_read_and_changed_in_float(target):
    model, first, second = Decoder(), *steps(8, end=16)
    program = tosakit.compile(model, first, target, calibration=steps(8) + steps(8))
    program(*first), model(*first)
    state = {name: value.clone() for name, value in program.state.items()}
    assert sqnr(model.keys, state["keys"]) > 25
    expected = program(*second)
    assert torch.equal(expected, program.module(*second, *state.values())[0])
    program.state = state
    assert torch.equal(program(*second), expected)
    program.state["values"].zero_(), model.values.zero_()
    assert sqnr(model(*second), program(*second)) > 25 > sqnr(expected, program(*second))


def test_state_keeps_bits_that_the_models_type_lacks(tmp_path):
    total = torch.zeros(4, dtype=torch.bfloat16)
    model = Net(lambda self, x: self.total.add_(x) * 2, total=total)
    step = torch.full_like(total, 1 / 1024)
    program = tosakit.compile(model, step, f"{INT}+int16", calibration=[step * 1024, step])
    program(step * 1024)
    for _ in range(32):
        program(step)
        # bfloat16 would round each of these steps away, in a call or in a save.
        program.save(tmp_path)
        program = tosakit.load(tmp_path)
    assert program.state["total"].tolist() == [1 + 1 / 32] * 4


@torch.no_grad()
def test_variants_share_the_weights_of_a_widened_decoder():
    model = Decoder()
    model.embed.weight[:, 0] *= 12  # An outlier channel, as language models have.
    model.query.weight *= 24
    options = {"variants": {"step": steps(1)[0]}, "calibration": steps(8) + steps(8)}
    tokens = tosakit.compile(model, steps(8)[0], INT, min_sqnr=35, **options)
    assert tokens.accuracy.widened
    assert weights(tokens) == weights(tokens.variants["step"])
