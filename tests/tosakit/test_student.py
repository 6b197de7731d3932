"""A student behaves as its own model does: in any mode, on any device, and from a checkpoint."""

import io

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import tosakit
from tests.support import INT, Net, sqnr, start_lazy_device

INT4 = INT + "+int4"
FOUR_BITS = {"precision": {"": tosakit.Precision(weight_bits=4)}}


def batches(*shape, count=8):
    return [(torch.randn(shape),) for _ in range(count)]


def student_of(model, data, target=INT4, min_sqnr=None, **options):
    return tosakit.prepare_qat(
        model, data[0], target, calibration=data, min_sqnr=min_sqnr, **options
    )


def perceptron():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))


def train(student, data):
    optimizer = torch.optim.SGD(student.parameters(), 0.05)
    for call in data:
        optimizer.zero_grad()
        student(*call).square().mean().backward()
        optimizer.step()
    return student


def gradients(module, x):
    module.zero_grad()
    module(x).square().sum().backward()
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters()])


def assert_is_its_program(student, x, decibels=38):
    program = tosakit.compile(student, (x,), INT4)
    assert sqnr(student.eval()(x).detach(), program(x)) > decibels


@torch.no_grad()
def test_rows_keep_their_order_at_another_batch_size():
    model = Net(lambda m, x: m.layer(torch.cat([x, -x])), layer=nn.Linear(16, 4))
    student, x = student_of(model, batches(2, 16)), torch.randn(7, 16)
    assert 25 < sqnr(model(x), student(x)) < 55


@torch.no_grad()
def test_attention_is_rounded_at_any_length_and_has_its_dropout():
    attention = nn.MultiheadAttention(16, 2, dropout=0.5)
    model = Net(lambda m, x: m.attention(x, x, x, need_weights=False)[0], attention=attention)
    student, x = student_of(model, batches(6, 2, 16), **FOUR_BITS), torch.randn(9, 3, 16)
    assert not torch.equal(student(x), student(x))
    assert 12 < sqnr(model(x), student.eval()(x)) < 28
    assert_is_its_program(student, torch.randn(6, 2, 16), decibels=30)


def test_a_custom_backward_and_a_frozen_backbone():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.view_as(x))
        backward = staticmethod(lambda context, gradient: -gradient)

    def forward(m, x):
        with torch.no_grad():
            x = m.backbone(x)
        return m.head(Reverse.apply(m.body(x)))

    backbone = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU())
    model = Net(forward, backbone=backbone, body=nn.Linear(16, 16), head=nn.Linear(16, 4))
    student, x = student_of(model, batches(8, 16), **FOUR_BITS), torch.randn(8, 16)
    for module in (model, student):
        module(x).sum().backward()
    assert student.model.backbone[0].weight.grad is None
    assert sqnr(model.body.weight.grad, student.model.body.weight.grad) > 10
    assert_is_its_program(student, x)


def by_hand(x, training):
    return x * torch.empty_like(x).bernoulli_(0.5) * 2 if training else x


@pytest.mark.parametrize(
    "middle",
    [
        lambda m, x: functional.dropout(x.tanh(), 0.5, m.training),
        lambda m, x: functional.dropout(x.tanh(), 0.5, m.training).relu(),
        lambda m, x: by_hand(x.tanh(), m.training),
    ],
)
@torch.no_grad()
def test_what_dropout_scales_up_is_not_clipped(middle):
    model = Net(lambda m, x: m.b(middle(m, m.a(x))), a=nn.Linear(16, 64), b=nn.Linear(64, 4))
    student, x, results = student_of(model, batches(64, 16)), torch.randn(64, 16), []
    for module in (model, student):
        torch.manual_seed(1)
        results.append(module.train()(x))
    assert sqnr(*results) > 25


@torch.no_grad()
def test_training_only_code_runs_and_takes_no_other_operators_grid():
    def forward(m, x):
        unused = m.a(x).relu() * 100
        large = (unused * 2).relu() if m.training else None
        y = m.b(m.a(x * 0.5).relu())
        return (y, large) if m.training else y

    model = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 4))
    student, x = student_of(model, batches(8, 16)), torch.randn(8, 16)
    y, large = student(x)
    assert sqnr(model.train()(x)[1], large) > 30
    assert torch.equal(y, student.eval()(x))
    assert_is_its_program(student, x)


def test_operators_that_write_in_place_keep_their_aliases():
    def forward(m, x):
        y = m.a(x)
        y.relu_()
        z = m.b(y)
        z.mul_(2).add_(y)
        return m.c(z)

    model = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16), c=nn.Linear(16, 4))
    student, x = student_of(model, data := batches(8, 16)), data[0][0]
    assert sqnr(gradients(model, x), gradients(student, x)) > 20
    assert_is_its_program(student, x, decibels=45)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(inplace=True)])
def test_what_saturates_gets_no_gradient(activation):
    model = nn.Sequential(nn.Linear(16, 8), activation, nn.Linear(8, 4))
    student = student_of(model, batches(8, 16))
    student.model[0].bias.data[0] = 100
    student(torch.randn(8, 16)).sum().backward()
    assert student.model[0].bias.grad[0] == 0 and student.model[0].bias.grad.any()


def test_gradient_checkpointing_gives_the_same_gradients():
    def forward(m, x):
        def part(x):
            return m.body(x).tanh() + x

        for _ in range(2):
            x = checkpoint(part, x, use_reentrant=False) if m.training else part(x)
        return x

    body = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    student, x = student_of(Net(forward, body=body), batches(8, 16)), torch.randn(8, 16)
    assert torch.equal(gradients(student.train(), x), gradients(student.eval(), x))


@pytest.mark.parametrize(
    "change", [lambda m: prune.l1_unstructured(m, "weight", 0.5), parametrizations.weight_norm]
)
def test_weights_that_the_model_computes(change):
    model, data = perceptron(), batches(32, 16)
    change(model[0])
    student, (x,) = student_of(model, data, **FOUR_BITS), data[0]
    calibrated = tosakit.compile(model, x, INT4, calibration=data, min_sqnr=None, **FOUR_BITS)
    assert sqnr(calibrated(x), student(x).detach()) > 38
    assert_is_its_program(train(student, data), x, decibels=33)
    assert torch.equal(student.model[0].weight == 0, model[0].weight == 0)


def test_tied_weights_are_rounded_alike():
    model = nn.Sequential(nn.Embedding(20, 16), nn.Tanh(), nn.Linear(16, 20, bias=False))
    model[2].weight = model[0].weight
    data = [(torch.randint(20, (8,)),) for _ in range(8)]
    student = student_of(model, data, precision={"2": tosakit.Precision(weight_bits=4)})
    assert_is_its_program(train(student, data), data[0][0], decibels=33)


def test_a_branch_and_torch_compile():
    def forward(m, x):
        y = m.layer(x)
        return torch.cond(y.sum() > 0, torch.relu, torch.neg, (y,))

    model = Net(forward, layer=nn.Linear(16, 4))
    student, x = student_of(model, batches(8, 16), **FOUR_BITS), torch.randn(8, 16)
    assert 12 < sqnr(model(x).detach(), student(x).detach()) < 35
    assert torch.equal(torch.compile(student, backend="eager")(x), student(x))


class Stateful(nn.Module):
    def __init__(self, in_place=True):
        super().__init__()
        self.layer, self.feedback, self.in_place = nn.Linear(16, 16), nn.Linear(16, 16), in_place
        if in_place:
            self.register_buffer("h", torch.zeros(1, 8, 16))
        else:
            self.h = torch.zeros(1, 8, 16)

    def forward(self, x):
        h = torch.tanh(self.layer(x) + self.feedback(self.h) * self.h)
        self.h = self.h.copy_(h) if self.in_place else h
        return self.h * 2


@pytest.mark.parametrize("in_place", [True, False])
def test_a_program_starts_from_the_first_state_wherever_training_left_it(in_place):
    data = batches(1, 8, 16)
    student = train(student_of(Stateful(in_place), data), data)
    left = student.model.h.clone()
    program = tosakit.compile(student, data[0], INT4)
    assert student.training and torch.equal(student.model.h, left)
    assert program.accuracy.sqnr > 33
    student.reset()
    assert not student.model.h.any()
    assert all(sqnr(student(*call).detach(), program(*call)) > 33 for call in data[:3])


MODELS = {
    "gru": lambda: Net(lambda m, x: m.gru(x)[0], gru=nn.GRU(16, 8)),
    "transformer": lambda: nn.TransformerEncoderLayer(16, 2, 32),
    "buffer": Stateful,
    "attribute": lambda: Stateful(in_place=False),
}


@pytest.mark.parametrize("device", ["meta", "cuda"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_student_follows_to(kind, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    data = batches(1, 8, 16, count=2)
    student = student_of(MODELS[kind](), data, **FOUR_BITS).to(device)
    for call in data:
        student(call[0].to(device)).sum().backward()
        student.reset()
    assert next(student.parameters()).grad.device.type == device


@pytest.mark.parametrize("device", ["lazy", "cuda"])
def test_a_student_starts_on_its_models_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    start_lazy_device()
    model, data = perceptron(), batches(8, 16)
    model[1].inplace = True
    expected = gradients(student_of(model, data, **FOUR_BITS), *data[0])
    student = student_of(model.to(device), data, **FOUR_BITS)
    assert {tensor.device.type for tensor in (*student.parameters(), *student.buffers())} == {
        device
    }
    assert sqnr(expected, gradients(student, data[0][0].to(device)).cpu()) > 40


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_model_of_another_float_type(dtype):
    model, data = perceptron().to(dtype), [(x.to(dtype),) for (x,) in batches(8, 16)]
    student, (x,) = student_of(model, data), data[0]
    assert sqnr(gradients(model, x).float(), gradients(student, x).float()) > 15


def test_autocast_and_distributed_training(tmp_path):
    student, x = student_of(perceptron(), batches(8, 16), **FOUR_BITS), torch.randn(8, 16)
    expected = gradients(student, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert student(x).dtype == torch.bfloat16
        assert sqnr(expected, gradients(student, x)) > 25
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(student)
        for _ in range(2):
            torch.testing.assert_close(gradients(parallel, x), expected)
    finally:
        torch.distributed.destroy_process_group()


def saved_and_loaded(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.parametrize("options", [FOUR_BITS, {"min_sqnr": 50}])
def test_a_checkpoint_resumes_whatever_the_calibration_data(options):
    model, data = perceptron(), batches(8, 16)
    first = train(student_of(model, data, **options), data)
    other_data = [(x * 3,) for (x,) in batches(8, 16)]
    second = student_of(perceptron(), other_data, **options | {"min_sqnr": None})
    state = saved_and_loaded(first.state_dict())
    assert all(map(torch.is_tensor, state.values()))
    second.load_state_dict(state)
    students = first, second, saved_and_loaded(first, weights_only=False)
    programs = [tosakit.compile(train(s, data), data[0], INT4, calibration=data) for s in students]
    assert len({program.delegates[0].tosa for program in programs}) == 1
    assert torch.equal(first(*data[0]), second(*data[0]))


def test_a_checkpoint_of_release_0_2_0_resumes():
    model, data = perceptron(), batches(8, 16)
    trained = train(student_of(model, data), data).eval()
    kept = ("weight", "bias", "bias_correction")
    state = {key: value for key, value in trained.state_dict().items() if key.endswith(kept)}
    state["graphs.0.rounding_12.bias_correction"] = torch.zeros(32)
    resumed = student_of(model, data).eval()
    resumed.load_state_dict(state)
    assert torch.equal(resumed(*data[0]), trained(*data[0]))


def test_a_checkpoint_of_another_student_is_refused():
    data = batches(8, 16)
    state = student_of(perceptron(), data).state_dict()
    for message, student in {
        r"is for TOSA-1.0\+INT\+int4, not": student_of(perceptron(), data, INT),
        "another precision": student_of(perceptron(), data, **FOUR_BITS),
        "another model": student_of(nn.Linear(16, 4), data),
    }.items():
        with pytest.raises(ValueError, match=message):
            student.load_state_dict(state)


def test_options_of_compile_override_the_students():
    model, data = perceptron(), batches(8, 16)
    student = student_of(model, data, integer_io=True, precision={model[0]: 8})
    for integer_io, is_float in [(None, False), (False, True)]:
        program = tosakit.compile(student, data[0], INT4, integer_io=integer_io)
        assert program.signature.tensors[0].dtype.is_floating_point == is_float
