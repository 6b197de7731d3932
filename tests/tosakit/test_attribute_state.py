"""State that a model keeps in attributes is carried or refused, and never dropped."""

import copy
import re
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import tosakit
from lowering.frontend.attributes import comparable, leaves


class Holder(nn.Module):
    def __init__(self, step, buffers=(), **values):
        super().__init__()
        self.step = step
        for name, value in values.items():
            (self.register_buffer if name in buffers else self.__setattr__)(name, value)

    def forward(self, x):
        return self.step(self, x)


def zeros():
    return torch.zeros(1, 4)


def delay(m, x):
    old, m.kept = m.kept, x
    return old


def average(m, x):
    m.kept = x + (0 if m.kept is None else m.kept / 2)
    return m.kept


def augmented(m, x):
    m.kept += x
    return m.kept * 2


def in_place(m, x):
    return m.kept.add_(x) * 2


def in_place_item(m, x):
    return m.kept[0].add_(x) * 2


def through_a_view(m, x):
    with torch.no_grad():
        m.kept[:, :2] += x[:, 2:]
    return m.kept + x


def tally(m, x):
    m.kept[:, 1].add_(1)
    return x * m.kept


def item(m, x):
    m.kept[0] = m.kept[0] / 2 + x
    return m.kept[0]


def pair(m, x):
    m.kept = m.kept[1], m.kept[0] + x
    return m.kept[0] + x


def queue(m, x):
    m.kept.append(x)
    return m.kept.popleft() + x


def field(m, x):
    m.kept.value = m.kept.value / 2 + x
    return m.kept.value


def shift(m, x):
    m.kept, m.older, y = x, m.kept, m.older + x
    return y


def first_input(m, x):
    if m.kept is None:
        m.kept = x
    return x - m.kept


def first_level(m, x):
    if m.kept is None:
        m.kept = x.max().item()
    return x - m.kept


def count(m, x):
    m.kept += 1
    return x * float(m.kept)


def warm_up(m, x):
    m.kept += 1
    return x * 2 if m.kept > 100 else x


def flag(m, x):
    y, m.kept = x * 2 if m.kept else x, False
    return y


def late_queue(m, x):
    m.kept.append(x)
    return m.kept.pop(0) if len(m.kept) > 20 else x * 2


def grow(m, x):
    m.kept = torch.cat([m.kept, x])
    return m.kept.sum(0)


def lazy_total(m, x):
    if not hasattr(m, "kept"):
        m.kept = zeros()
    return m.kept.add_(x) * 2


def log(m, x):
    m.last, m.calls = x.softmax(-1), m.calls + 1
    m.history.append(m.last)
    m.total, m.peak = m.total + x, x.max().item()
    return m.last * 2


def lazy_constant(m, x):
    if m.kept is None or len(m.kept) < x.shape[1]:
        m.kept = torch.arange(x.shape[1]) * 0.5
    return x + m.kept[: x.shape[1]]


def with_branch(m, x):
    m.kept = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
    return m.kept + 1


def contents(model):
    return {
        path: (id(leaf), leaf.tolist() if torch.is_tensor(leaf) else comparable(leaf))
        for path, leaf in leaves(model).items()
    }


def compile_and_stream(model, widths=(4,) * 6, **options):
    before = contents(model)
    program = tosakit.compile(model, zeros(), **options)
    assert contents(model) == before
    for x in (torch.randn(1, width) for width in widths):
        with torch.no_grad():
            torch.testing.assert_close(program(x), model(x.clone()))
    return program


CARRIED = {
    "delay": lambda: Holder(delay, kept=zeros()),
    "average": lambda: Holder(average, kept=zeros()),
    "buffer": lambda: Holder(delay, ["kept"], kept=zeros()),
    "augmented": lambda: Holder(augmented, kept=zeros()),
    "augmented buffer": lambda: Holder(augmented, ["kept"], kept=zeros()),
    "in place": lambda: Holder(in_place, kept=zeros()),
    "in place in a tuple": lambda: Holder(in_place_item, kept=(zeros(),)),
    "in place in a deque": lambda: Holder(in_place_item, kept=deque([zeros()])),
    "through a view": lambda: Holder(through_a_view, kept=zeros()),
    "without the input": lambda: Holder(tally, kept=zeros()),
    "list": lambda: Holder(item, kept=[zeros()]),
    "dict": lambda: Holder(item, kept={0: zeros()}),
    "tuple": lambda: Holder(pair, kept=(zeros(), zeros())),
    "deque": lambda: Holder(queue, kept=deque([zeros()] * 3)),
    "object": lambda: Holder(field, kept=SimpleNamespace(value=zeros())),
    "shift": lambda: Holder(shift, **dict.fromkeys(("kept", "older"), zeros())),
    "shift of buffers": lambda: Holder(shift, ["kept", "older"], kept=zeros(), older=zeros()),
}


@pytest.mark.parametrize("name", CARRIED)
def test_a_tensor_that_keeps_its_shape_is_state(name):
    model = nn.Sequential(CARRIED[name](), nn.Linear(4, 4))
    assert compile_and_stream(model, whole=True).state


@pytest.mark.parametrize("name", ["delay", "buffer", "shift of buffers"])
def test_state_of_the_model_itself_has_the_name_of_its_attribute(name):
    assert "kept" in compile_and_stream(CARRIED[name]()).state


@pytest.mark.parametrize(
    ("step", "values"),
    [
        (average, {"kept": None}),
        (first_input, {"kept": None}),
        (first_level, {"kept": None}),
        (count, {"kept": 0}),
        (count, {"kept": np.zeros(())}),
        (warm_up, {"kept": 0}),
        (flag, {"kept": True}),
        (late_queue, {"kept": []}),
        (grow, {"kept": zeros()}),
        (lazy_total, {}),
    ],
)
def test_other_state_is_refused_by_name(step, values):
    model = nn.Sequential(Holder(step, **values), nn.utils.spectral_norm(nn.Linear(4, 4))).eval()
    before = contents(model)
    with pytest.raises(ValueError, match=re.escape("state in '0.kept', which") + ".*register_buf"):
        tosakit.compile(model, zeros())
    assert contents(model) == before


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Holder(log, last=None, calls=0, history=[], total=zeros()),
        lambda: Holder(lazy_constant, kept=None),
        lambda: Holder(with_branch, kept=None),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5),
        lambda: Holder(
            lambda m, x: m.gru(x)[0], gru=nn.utils.weight_norm(nn.GRU(4, 4), "weight_hh_l0")
        ),
    ],
)
def test_an_attribute_that_no_later_result_depends_on_is_not_state(make):
    assert not compile_and_stream(make()).state


def test_a_model_that_sets_itself_up_compiles_after_one_call():
    model = Holder(flag, kept=True)
    model(zeros())
    compile_and_stream(model)


def test_a_constant_may_be_built_again_for_a_variant():
    model = Holder(lazy_constant, kept=None)
    compile_and_stream(model, (4, 8, 4), variants={"long": torch.zeros(1, 8)})


def test_one_variant_may_read_what_another_assigns():
    def step(m, x):
        if x.shape[1] == 1:
            return x + m.kept
        m.kept = x * 2
        return x + 1

    variants = {"short": torch.zeros(1, 1)}
    compile_and_stream(Holder(step, kept=zeros()), (1, 4, 1, 1, 4, 1), variants=variants)


def test_an_integer_program_streams_through_a_rebound_tail():
    def step(m, x):
        window = torch.cat([m.tail, x], -1)
        m.tail = window[..., -2:]
        return m.conv(window)

    model = Holder(step, tail=torch.zeros(1, 4, 2), conv=nn.Conv1d(4, 4, 3))
    data, stream = torch.randn(2, 16, 1, 4, 2)
    program = tosakit.compile(model, data[0], "TOSA-1.0+INT", calibration=list(data), whole=True)
    eager = copy.deepcopy(model)
    actual, expected = (torch.cat([run(x) for x in stream]) for run in (program, eager))
    assert (actual - expected).norm() < 0.1 * expected.norm()
