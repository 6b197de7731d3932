"""A student rounds where its program will, and the program gives what was trained."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import tosakit
from tests.quantizer.test_weights import convolutions
from tests.support import FP, INT, U55, Net, check_with_arm, sqnr

FOUR_BITS = {"": tosakit.Precision(weight_bits=4)}


def with_statistics(norm):
    for tensor in (norm.weight, norm.running_var):
        nn.init.uniform_(tensor, 0.3, 2)
    return norm


def convolutional():
    def forward(m, x):
        y = m.stem(x)
        return m.head((m.body(y) + y).relu())

    return Net(
        forward,
        stem=nn.Sequential(
            nn.Conv2d(3, 16, 3, bias=False), with_statistics(nn.BatchNorm2d(16)), nn.ReLU(True)
        ),
        body=nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1, groups=16),
            nn.ReLU6(),
            nn.Conv2d(16, 16, 3, padding=1, groups=4),
            with_statistics(nn.BatchNorm2d(16)),
        ),
        head=nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.2), nn.Linear(144, 10)),
    ), (3, 8, 8)


def normalized(rows=(5,)):
    first, second = nn.LayerNorm(16), nn.LayerNorm(32)
    nn.init.uniform_(first.weight, 0.3, 2)
    nn.init.normal_(first.bias, 0, 0.3)
    layers = first, nn.Linear(16, 32), nn.GELU(), second, nn.Linear(32, 8)
    return nn.Sequential(*layers).eval(), (*rows, 16)


def prepared(make, target, batch=4, **options):
    model, shape = make()
    x, *data = [(torch.randn(batch, *shape),) for _ in range(9)]
    return model, x, data, tosakit.prepare_qat(model, x, target, calibration=data, **options)


def train(student, model, shape, steps=15):
    optimizer, losses = torch.optim.Adam(student.parameters(), 3e-3), []
    for _ in range(steps):
        x = torch.randn(22, *shape)
        loss = functional.mse_loss(student(x), model(x).detach() / 2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] * 0.8
    return student.eval()


@pytest.mark.parametrize(
    ("make", "target", "precision"),
    [
        (convolutional, INT + "+int4", FOUR_BITS),
        (convolutional, U55, FOUR_BITS),
        (convolutional, INT, {"": tosakit.Precision(per_channel=False)}),
        (convolutional, INT + "+int16", {"body": 16}),
        (normalized, INT + "+int16+int4", FOUR_BITS),
        (lambda: normalized(rows=()), INT + "+int16+int4", FOUR_BITS),
    ],
)
def test_the_program_gives_what_was_trained(make, target, precision):
    model, x, data, student = prepared(make, target, precision=precision)
    weights = copy.deepcopy(model.state_dict())
    program = tosakit.compile(train(student, model, x[0].shape[1:]), x, target)
    check_with_arm(program, *x)
    with torch.no_grad():
        unseen = torch.randn(16, *x[0].shape)
        trained, plain_weights = (run(unseen.flatten(0, 1)) for run in (student, student.model))
        actual = torch.cat([program(batch) for batch in unseen])
        # The program is much closer to the student than the student is to its own float weights.
        assert sqnr(trained, actual) > max(sqnr(trained, plain_weights) + 6, 36)
    assert program.accuracy.sqnr > 36
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)

    options = {"calibration": data, "precision": precision, "min_sqnr": None}
    plain = tosakit.compile(model, x, target, **options)
    types = [[[v.dtype for v in c.inputs] for c in convolutions(p)] for p in (program, plain)]
    assert types[0] == types[1]
    for build, plain_build in zip(program.npu or (), plain.npu or (), strict=True):
        assert build.cycles == pytest.approx(plain_build.cycles, rel=0.05)
    assert [port.scale for port in program.delegates[0].outputs] == [
        port.scale for port in plain.delegates[0].outputs
    ]


def test_what_was_widened_stays_wide():
    model, x, _, student = prepared(convolutional, INT, min_sqnr=48)
    program = tosakit.compile(train(student, model, x[0].shape[1:]), x, INT)
    assert program.accuracy.widened
    assert sqnr(student(*x).detach(), program(*x)) > 48


@torch.no_grad()
def test_training_starts_from_the_calibrated_program():
    options = {"precision": FOUR_BITS, "min_sqnr": None}
    model, x, data, student = prepared(convolutional, INT + "+int4", **options)
    plain = tosakit.compile(model, x, INT + "+int4", calibration=data, **options)
    assert sqnr(plain(*x), student.eval()(*x)) > sqnr(model(*x), plain(*x)) + 10


@pytest.mark.parametrize("batch", [1, 4])
@torch.no_grad()
def test_any_batch_size_and_both_modes(batch):
    _, (x,), _, student = prepared(convolutional, INT, batch)
    assert student.training
    assert not torch.equal(student(x), student(x))
    many = torch.cat([torch.randn(6, 3, 8, 8), x])
    student = copy.deepcopy(student.eval())
    assert sqnr(student(x), student(many)[6:]) > 45
    program = tosakit.compile(student, (many,), INT)
    assert sqnr(student(many), program(many)) > 36


def test_pruned_weights_stay_zero_through_training():
    def pruned():
        layer = nn.Linear(32, 8)
        layer.weight.data[:, ::2] = 0
        return layer, (32,)

    model, _, _, student = prepared(pruned, INT)
    train(student, model, (32,))
    assert not student.model.weight[:, ::2].any()
    assert student.model.weight[:, 1::2].all()


def test_a_recurrent_layer_whose_state_has_its_batch_second():
    def recurrent():
        return Net(lambda m, x: m.lstm(x)[1][0], lstm=nn.LSTM(4, 8, batch_first=True)), (3, 4)

    model, _, _, student = prepared(recurrent, INT, 2)
    x = torch.randn(5, 3, 4)
    assert sqnr(model(x).detach(), student(x).detach()) > 25


def test_state_and_variants():
    def forward(m, x):
        m.total.add_(m.layer(x).mean(0))
        return m.layer(x) + m.total

    model = Net(forward, layer=nn.Linear(8, 8), total=torch.zeros(8))
    data, single = [(torch.randn(4, 8),) for _ in range(8)], (torch.randn(1, 8),)
    shapes = {"variants": {"single": single}}
    student = tosakit.prepare_qat(model, data[0], INT, calibration=data, **shapes)
    for call in (data[0], single):
        student(*call).sum().backward()
    student.reset()
    program = tosakit.compile(student, data[0], INT, **shapes)
    for call in (data[1], single, data[2]):
        assert sqnr(student(*call).detach(), program(*call)) > 36


def test_what_a_student_cannot_be_compiled_for():
    model, x, data, student = prepared(normalized, INT + "+int4")
    with pytest.raises(ValueError, match=r"prepared for TOSA-1.0\+INT\+int4, not"):
        tosakit.compile(student, x, INT)
    with pytest.raises(ValueError, match="prepared with another precision"):
        tosakit.compile(student, x, INT + "+int4", precision=FOUR_BITS)
    with pytest.raises(ValueError, match="needs an integer target"):
        tosakit.prepare_qat(model, x, FP, calibration=data)


@pytest.mark.parametrize(("precision", "rate"), [(FOUR_BITS, 5e-4), ({"": 16}, 3e-5)])
def test_weights_that_flip_do_not_make_training_worse_than_calibration(precision, rate):
    model = nn.Sequential(nn.Linear(64, 32), nn.SiLU(), nn.Linear(32, 8))
    data, unseen = list(torch.randn(32, 32, 64)), torch.randn(256, 64)
    options = {"calibration": [torch.cat(data)], "precision": precision, "min_sqnr": None}
    student = tosakit.prepare_qat(model, unseen, INT + "+int4+int16", **options)
    before = sqnr(model(unseen).detach(), student(unseen).detach())
    optimizer = torch.optim.Adam(student.parameters(), rate)
    for x in data * 15:
        optimizer.zero_grad()
        functional.mse_loss(student(x), model(x).detach()).backward()
        optimizer.step()
    program = tosakit.compile(student, unseen, INT + "+int4+int16", min_sqnr=None)
    assert sqnr(model(unseen).detach(), program(unseen)) > before - 0.5
