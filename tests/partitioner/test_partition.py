import io
import random
import sys

import pytest
import torch
from torch import nn

import tosa_ref
import tosakit
from lowering import Unsupported, lower
from partitioner import partition
from partitioner.grouping import HOST, groups
from tests.support import FP, INT, Net, check_float, check_integer, module_of

aten = torch.ops.aten
# TOSA has nothing like this function, so it always stays on the host.
airy, AIRY = torch.special.airy_ai, "aten.special_airy_ai.default"


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(6, 8), nn.Sequential(nn.Linear(8, 4), nn.Sigmoid())

    def forward(self, x):
        y = self.before(x)
        return self.after(airy(y) + y)


AIRY_LINE = Split.forward.__code__.co_firstlineno + 2
X = torch.linspace(-3, 3, 30).reshape(5, 6).cos()


@pytest.mark.parametrize("check", [check_float, check_integer])
def test_a_host_operator_splits_the_model_in_two_and_says_why(check):
    model = Net(lambda m, x: m.inner(x), inner=Split())
    program = check(model, X, host=[AIRY])
    assert len(program.delegates) == 2
    assert program.fallbacks[0].source == ("inner", __file__, AIRY_LINE)
    assert program.fallbacks[0].reason in str(program)


def test_keeping_parts_on_the_host():
    model = Split()
    special, linear, sigmoid = AIRY, "aten.linear.default", "aten.sigmoid.default"
    for selector, host in [
        ("after", [special, linear, sigmoid]),
        (model.before, [linear, special]),
        (nn.Linear, [linear, special, linear]),
        (aten.sigmoid, [special, sigmoid]),
        ("aten.sigmoid.default", [special, sigmoid]),
    ]:
        check_float(model, X, host=host, keep_on_host=[selector])
    with pytest.raises(ValueError, match="'afte' matches no module or operator"):
        tosakit.compile(model, (X,), keep_on_host=["afte"])


def test_demanding_whole_delegation_lists_every_reason():
    model = module_of(lambda x: (airy(x), x.double() + 1))
    with pytest.raises(tosakit.DelegationError, match=r"(?s)aten.special_airy_ai.*float64"):
        tosakit.compile(model, (X,), whole=True)


def test_random_numbers_are_drawn_in_the_models_order():
    def function(x):
        return torch.rand_like(airy(x + 1) * 2) - torch.rand_like(x) * 3

    program = tosakit.compile(module_of(function), (X,))
    torch.manual_seed(1)
    actual = program(X)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, function(X))


@pytest.mark.parametrize("target", [FP, INT])
def test_the_delegate_survives_torch_export_save(target):
    program = tosakit.compile(Split(), (X,), target, calibration=[(X,)])
    file = io.BytesIO()
    torch.export.save(program.export(), file)
    (actual,) = torch.export.load(file).module()(X)
    assert torch.equal(actual, program(X))


def test_the_packages_work_without_the_facade():
    layer = nn.Linear(6, 3)
    exported = torch.export.export(layer, (X,))
    (actual,) = tosa_ref.load(tosa_ref.write(lower(exported))).run({"input": X.numpy()}).values()
    torch.testing.assert_close(torch.from_numpy(actual), layer(X))
    torch.testing.assert_close(partition(exported, FP).module(X)[0], layer(X))
    with pytest.raises(Unsupported, match="airy"):
        lower(torch.export.export(Split(), (X,)))


STEPS = {
    "add": lambda a, b: a + b,
    "mix": lambda a, b: a.tanh() * b.t(),
    "product": lambda a, b: (a @ b).sin(),
    "airy": lambda a, b: airy(a),
}


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_take_the_fewest_delegates(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(list(STEPS)), draw.randint(0, i), draw.randint(0, i)) for i in range(20)]

    def function(x):
        values = [x]
        for name, a, b in steps:
            values.append(STEPS[name](values[a], values[b]))
        return values[1:]

    # The most runs of supported steps on any one path; no grouping can do with fewer.
    runs, inside = [0], [False]
    for name, a, b in steps:
        entering = [runs[i] + (not inside[i]) for i in (a, b)]
        runs.append(runs[a] if name == "airy" else max(entering))
        inside.append(name != "airy")
    host = [AIRY] * sum(name == "airy" for name, _, _ in steps)
    program = check_float(function, torch.randn(4, 4), host=host, atol=1e-4)
    assert len(program.delegates) == max(runs)


def test_grouping_does_work_in_proportion_to_the_graph():
    def calls(count):
        graph = torch.fx.Graph()
        nodes = [graph.placeholder("x")] * 2
        for _ in range(count):
            nodes.append(graph.call_function(aten.add.Tensor, (nodes[-1], nodes[-2])))
        host = set(nodes[2::10])
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            found = groups(graph, {node: HOST if node in host else 0 for node in nodes[2:]})
        finally:
            sys.setprofile(None)
        assert len(found) == 2 * count // 10
        return len(events)

    assert calls(10_000) < 10.5 * calls(1_000)
