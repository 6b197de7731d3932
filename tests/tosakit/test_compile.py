import copy
import os
import subprocess

import pytest
import torch
from torch import nn

import tosa_ref
import tosakit
from tests.support import (
    BI,
    FP,
    INT,
    MI,
    Net,
    check_float,
    check_integer,
    check_with_arm,
    counts,
    eager,
    module_of,
    operators,
    sqnr,
)

aten = torch.ops.aten


def cnn():
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3)]
    return nn.Sequential(*layers).eval()


IMAGE = torch.linspace(-2, 2, 300).reshape(1, 3, 10, 10).sin()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("TOSA-2.0+FP", "unknown target"),
        ("TOSA-1.0", "names no profile"),
        ("TOSA-1.0+MI", "unknown profile or extension 'mi'"),
        ("TOSA-1.0+FP+int16", r"needs \+INT"),
        ("ethos-u55-100", "ethos-u55-128"),
    ],
)
def test_a_wrong_target(target, message):
    with pytest.raises(ValueError, match=message):
        tosakit.compile(cnn(), (IMAGE,), target)


def test_wrong_inputs():
    program = tosakit.compile(cnn(), (IMAGE,))
    with pytest.raises(
        ValueError, match=r"wrong shape: expected \(1, 3, 10, 10\), got \(3, 10, 10"
    ):
        program(IMAGE[0])
    with pytest.raises(TypeError, match=r"expected float32.*got float64"):
        program(IMAGE.double())
    with pytest.raises(TypeError, match="got ndarray"):
        program(IMAGE.numpy())
    with pytest.raises(ValueError, match=r"takes \(float32\[1, 3, 10, 10\]\), but was given \(\)"):
        program()


def test_the_model_is_not_changed_and_the_program_does_not_follow_it():
    model = nn.Sequential(cnn(), nn.ReLU(inplace=True))
    exported = torch.export.export(model, (IMAGE,))
    text, weights = str(exported.graph), copy.deepcopy(model.state_dict())
    expected = eager(model, IMAGE)
    program = tosakit.compile(exported, keep_on_host=["0.4"])
    assert str(exported.graph) == text
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    for parameter in model.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(program(IMAGE), expected)


@pytest.mark.parametrize("target", [FP, INT, MI, BI])
def test_the_same_model_gives_the_same_bytes_and_no_paths(target):
    model = Net(lambda m, x: m.body(x).tanh(), body=cnn())
    first, second = (
        tosakit.compile(copy.deepcopy(model), (IMAGE,), target, calibration=[(IMAGE,)])
        for _ in range(2)
    )
    assert first.delegates[0].tosa == second.delegates[0].tosa
    assert os.path.dirname(__file__).encode() not in first.delegates[0].tosa


def test_an_operator_names_all_that_it_was_made_from():
    (delegate,) = check_float(Net(lambda m, x: m.body(x), body=cnn()), IMAGE).delegates
    conv = next(node for node in tosa_ref.load(delegate.tosa).graph.nodes if node.op == "CONV2D")
    assert [(o.module, o.op) for o in conv.origins] == [
        ("body.0", "aten.conv2d.default"),
        ("body.1", "aten.batch_norm.default"),
    ]


class Keywords(nn.Module):
    def forward(self, x, factor, *, shift, unused):
        return {"sum": x * factor + shift, "nothing": None, "factor": factor, "empty": x[:0]}


def test_keyword_and_plain_arguments():
    x, shift, unused = torch.randn(2, 3), torch.randn(3), torch.tensor([2**40])
    keywords = {"shift": shift, "unused": unused}
    program = tosakit.compile(Keywords(), (x, 3), example_kwargs=keywords, whole=True)
    actual = program(x, 3, unused=unused, shift=shift)
    torch.testing.assert_close(actual, Keywords()(x, 3, **keywords))
    with pytest.raises(ValueError, match="fixed to 3"):
        program(x, 4, **keywords)


def test_ports_follow_the_model():
    x = torch.randn(2, 3, 4, 5)
    program = check_float(lambda a, _, b: (b, a.relu(), a.relu(), torch.ones(2)), x, x[0], x[0, 0])
    (delegate,) = program.delegates
    assert [port.shape for port in delegate.inputs] == [(2, 3, 4, 5), (3, 4, 5), (4, 5)]
    assert [port.shape for port in delegate.outputs] == [(4, 5), x.shape, x.shape, (2,)]
    assert (delegate.inputs[0].scale, delegate.inputs[0].zero_point) == (None, None)


def test_one_tensor_as_two_examples_is_still_two_inputs():
    x, y = torch.randn(3), torch.randn(3)
    torch.testing.assert_close(tosakit.compile(module_of(torch.sub), (x, x))(x, y), x - y)


def through_a_view(x):
    y = x * 2
    y[:, 0].add_(1)
    return y


def after_a_view(x):
    y = x + 1
    view = y.t()
    y.relu_()
    return view


def through_dropout(x):
    y = x + 1
    nn.functional.dropout(y, 0.5, training=False).mul_(3)
    return y


@pytest.mark.parametrize("function", [through_a_view, after_a_view, through_dropout])
def test_writes_in_place(function):
    check_float(function, torch.randn(3, 4))


def test_a_write_to_an_input_reaches_the_caller():
    x = torch.randn(4)
    program = tosakit.compile(module_of(lambda x: x.mul_(2) + 1), (x,), whole=True)
    given = x.clone()
    torch.testing.assert_close((program(given), given), (2 * x + 1, 2 * x))


def test_shared_weights_are_stored_once():
    table, head = nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)
    head.weight = table.weight
    model = Net(lambda m, ids: m.head(m.table(ids)), table=table, head=head)
    program = check_float(model, torch.tensor([[3, 499]]), atol=1e-4)
    assert len(program.delegates[0].tosa) < 1.1 * table.weight.nbytes
    layer, x = nn.Linear(128, 128), torch.randn(70, 128)
    program = check_integer(Net(lambda m, x: m.a(m.a(m.a(x).tanh())), a=layer), x)
    assert len(program.delegates[0].tosa) < 2 * layer.weight.numel()


def attend_to_cache(m, x, position):
    m.keys.index_copy_(0, position, m.project(x))
    hidden = torch.arange(len(m.keys)) > position
    return (x @ m.keys.t()).masked_fill(hidden, -torch.inf).softmax(-1) @ m.keys


@pytest.mark.parametrize("target", [FP, MI, f"{FP}+variable", INT, f"{INT}+variable"])
def test_a_cache_carries_over_between_calls(target):
    model = Net(attend_to_cache, project=nn.Linear(8, 8), keys=torch.zeros(5, 8))
    steps = [(torch.randn(1, 8), torch.tensor([position])) for position in range(5)]
    program = tosakit.compile(model, steps[0], target, calibration=steps, whole=True)
    check_with_arm(program, *steps[0])
    assert len(program.delegates[0].inputs) == (2 if "variable" in target else 3)
    assert ("VARIABLE_WRITE" in operators(program)) == ("variable" in target)
    least = 100 if program.target.has_float else 25
    first = program(*steps[0])
    program.reset()
    with torch.no_grad():
        for step in steps:
            assert sqnr(model(*step), program(*step)) > least
    assert sqnr(model.keys, program.state["keys"]) > least
    program.reset()
    assert torch.equal(program(*steps[0]), first)


def branch(m, x):
    return torch.cond(x.sum() > 0, lambda x: m.layer(x).relu(), lambda x: x.cos() * 2, (x,))


def loop(m, x):
    def body(count, y):
        return count + 1, m.layer(y).tanh() + x

    return torch.while_loop(lambda count, y: count < 3, body, (torch.tensor(0), x.clone()))[1]


@pytest.mark.parametrize(("function", "op"), [(branch, "COND_IF"), (loop, "WHILE_LOOP")])
def test_control_flow(function, op):
    model, x = Net(function, layer=nn.Linear(4, 4)), torch.rand(2, 4)
    for target in (f"{FP}+controlflow", FP):
        program = tosakit.compile(model, (x,), target)
        assert (counts(program)[op], len(program.fallbacks)) == ((0, 1) if target == FP else (1, 0))
        for given in (x, -x):
            check_with_arm(program, given)
            torch.testing.assert_close(program(given), eager(model, given))


def test_shapes_that_depend_on_data_stay_on_the_host():
    program = tosakit.compile(module_of(lambda x: x[x.abs() > 1].sum() * 2), (torch.randn(9),))
    assert {f.reason for f in program.fallbacks} == {"its shape or an argument depends on the data"}
    x = torch.randn(9)
    torch.testing.assert_close(program(x), x[x.abs() > 1].sum() * 2)


def test_as_strided_sees_the_memory_that_it_would_in_eager():
    def function(x):
        return (x.t() * 2)[1:].as_strided((2, 2), (1, 2))

    x = torch.randn(4, 4)
    torch.testing.assert_close(tosakit.compile(module_of(function), (x,))(x), function(x))


def test_nhwc_ports_leave_no_transpose():
    for check in (check_float, check_integer):
        program = check(cnn(), IMAGE, nhwc_io=True)
        assert "TRANSPOSE" not in operators(program)
        assert program.delegates[0].inputs[0].shape == (1, 10, 10, 3)


@torch.library.custom_op("tosakit_tests::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


softsign.register_fake(torch.empty_like)


def test_a_users_own_operator():
    x = torch.randn(4, 5)
    check_float(softsign, x, host=["tosakit_tests.softsign.default"])

    @tosakit.lowers(torch.ops.tosakit_tests.softsign.default)
    def lower_softsign(x):
        return x / (1 + abs(x))

    check_float(softsign, x)
    assert operators(check_integer(softsign, x)) == ["TABLE"]


def test_vela_4_reads_our_0_80_file(tmp_path):
    """`make test` installs that Vela, the last to read TOSA 0.80, and names it here."""
    if "VELA_4" not in os.environ:
        pytest.skip("VELA_4 does not name a Vela 4.1")
    (tmp_path / "m.tosa").write_bytes(check_integer(cnn(), IMAGE, target=BI).delegates[0].tosa)
    command = [os.environ["VELA_4"], "m.tosa", "--accelerator-config=ethos-u85-256"]
    subprocess.run([*command, "--output-format=raw"], cwd=tmp_path, check=True, capture_output=True)
    assert list(tmp_path.glob("output/*.npz"))
