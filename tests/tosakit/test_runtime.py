"""A program stands apart from the compiler, from the model, and from its caller's tensors."""

import copy
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import tosakit
from tests.support import FP, INT, U55, Net, eager, module_of


def two_buffers():
    def forward(m, x):
        m.a.add_(x)
        m.b.mul_(2)
        return m.a - m.b

    return Net(forward, a=torch.zeros(2), b=torch.ones(2))


@pytest.mark.parametrize("target", [FP, U55])
def test_loading_and_running_imports_no_compiler(tmp_path, target):
    model, x = Net(lambda m, x: m.layer(x).double().exp(), layer=nn.Linear(4, 4)), torch.ones(4)
    tosakit.compile(model, (x,), target, calibration=[(x,)]).save(tmp_path)
    script = (
        "import sys, torch, tosakit; program = tosakit.load(sys.argv[1]); "
        "program(torch.ones(4)); str(program); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split()
    compiler = ("lowering.ops", "lowering.passes", "quantizer", "partitioner", "tosakit.compil")
    assert "tosakit.program" in loaded
    assert [name for name in loaded if name.startswith(compiler)] == []


@pytest.mark.parametrize("target", [FP, INT])
def test_a_program_keeps_no_weight_of_the_model(target):
    def forward(m, x):
        return m.last(m.norm(m.first(x)).double().float() * m.gain).tanh() * m.gain

    layers = {"first": nn.Linear(64, 64), "norm": nn.LayerNorm(64), "last": nn.Linear(64, 64)}
    model, data = Net(forward, gain=torch.rand(1), **layers), [(torch.randn(8, 64),)]
    program, twin = (tosakit.compile(model, data[0], target, calibration=data) for _ in range(2))
    before = str(twin), twin(*data[0])
    weights = [StorageWeakRef(tensor.untyped_storage()) for tensor in model.state_dict().values()]
    for tensor in model.state_dict().values():
        tensor.normal_()
    del model, layers, tensor
    gc.collect()
    assert all(weight.expired() for weight in weights)
    assert str(program) == before[0] and torch.equal(program(*data[0]), before[1])


def test_state_is_found_by_name():
    x = torch.zeros(2)
    program = tosakit.compile(two_buffers(), (x,))
    program.state = {"b": torch.ones(2), "a": torch.zeros(2)}
    assert program(x).tolist() == [-2, -2]
    program.state["a"] = program.state.pop("a") + 10
    assert program(x).tolist() == [6, 6]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": torch.zeros(2)}, r"names \['a', 'b'\]"),
        ({"a": torch.zeros(2), "b": torch.zeros(3)}, r"'b' must be torch.float32\[2\]"),
        ({"a": torch.zeros(2).int(), "b": torch.zeros(2)}, "'a' must be torch.float32"),
    ],
)
def test_wrong_state_is_refused_and_changes_nothing(state, message):
    program = tosakit.compile(two_buffers(), (torch.zeros(2),))
    with pytest.raises(ValueError, match=message):
        program.state = state
    assert program(torch.ones(2)).tolist() == [-1, -1]


@pytest.mark.parametrize("target", [FP, f"{FP}+variable"])
def test_threads_lose_no_update_of_the_state(target):
    model, x = Net(lambda m, x: m.total.add_(x) * 1, total=torch.zeros(4096)), torch.ones(4096)
    program = tosakit.compile(model, (x,), target)
    with ThreadPoolExecutor(8) as pool:
        totals = sorted(float(y[0]) for y in pool.map(program, [x] * 400))
    assert totals == list(range(1, 401))
    assert copy.deepcopy(program)(x)[0] == 401


def copy_then_overwrite(m, x, y):
    old = x.clone()
    x.add_(1)
    return old, old.double()


def swap(m, x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return (old.double(),)


def delay(m, x, y):
    old = m.kept.clone()
    m.kept.copy_(x)
    return old, m.kept.clone(), y.double()


SHARING = {
    "constant": lambda m, x, y: (x.double().exp(), torch.zeros(3), m.kept[1:].clone()),
    "copy of an input": lambda m, x, y: (x.clone(), y.double(), x.clone()),
    "equal results": lambda m, x, y: (x + 1, x + 1, (x + 1).clone(), y.double()),
    "copy then overwrite": copy_then_overwrite,
    "swap": swap,
    "delay": delay,
}


@pytest.mark.parametrize("name", SHARING)
def test_writing_to_a_result_or_an_input_changes_nothing_else(name):
    model = Net(SHARING[name], kept=torch.arange(3.0))
    program = tosakit.compile(model, (torch.randn(3), torch.randn(3)))
    for _ in range(3):
        ours = torch.randn(3), torch.randn(3)
        theirs = copy.deepcopy(ours)
        actual, expected = (*program(*ours), *ours), (*model(*theirs), *theirs)
        for got, wanted in zip(actual, expected, strict=True):
            torch.testing.assert_close(got, wanted)
            got.add_(100)


def test_the_arrays_for_another_runtime_are_copies():
    program, x = tosakit.compile(two_buffers(), (torch.zeros(2),)), torch.zeros(2)
    for array in program.delegate_inputs(x)[0].values():
        array += 7
    assert program(x).tolist() == [-2, -2]


def test_a_written_input_must_not_overlap_another():
    model = module_of(lambda a, b: (a.add_(1), b * 2)[1])
    program, row = tosakit.compile(model, (torch.randn(3), torch.randn(3))), torch.zeros(6)
    for a, b in [(row[:3], row[:3]), (row[:3], row[2:5])]:
        with pytest.raises(ValueError, match="shares memory"):
            program(a, b)
    assert not row.any()
    assert program(row[::2], row[1::2]).tolist() == [0, 0, 0]
    assert row.tolist() == [1, 0] * 3


def writes_a_and_reads_b(a, b):
    return Net(lambda m, x: (m.a.add_(x), m.b * 1)[1], a=a, b=b)


def test_a_written_buffer_may_have_two_names():
    x, row = torch.ones(2), torch.zeros(4)
    for b, expected in [(row[:2], [2, 2]), (row[2:], [0, 0])]:
        program = tosakit.compile(writes_a_and_reads_b(row[:2], b), (x,))
        program(x)
        assert program(x).tolist() == expected
    assert tosakit.compile(writes_a_and_reads_b(x, x), (x,))(x).tolist() == [2, 2]
    with pytest.raises(ValueError, match="'a' shares memory with 'b'"):
        tosakit.compile(writes_a_and_reads_b(row[:2], row[1:3]), (x,))


def test_a_batch_norm_in_training_may_have_two_names():
    norm = nn.BatchNorm1d(3)
    model = Net(lambda m, x: m.second(m.first(x) + 1), first=norm, second=norm).train()
    program, x = tosakit.compile(model, (torch.randn(8, 3),)), torch.randn(8, 3)
    torch.testing.assert_close(program(x), model(x))
    (mean,) = (value for name, value in program.state.items() if name.endswith("running_mean"))
    torch.testing.assert_close(mean, norm.running_mean)


def test_a_write_through_unfold_leaves_the_elements_between_its_windows():
    def function(x):
        y = x * 1
        y.unfold(0, 1, 2).mul_(2)
        return y

    program = tosakit.compile(module_of(function), (torch.randn(5),))
    assert program(torch.arange(1.0, 6)).tolist() == [2, 2, 6, 4, 10]


def test_a_program_that_was_exported_with_one_tensor_twice_is_refused():
    x = torch.randn(3)
    with pytest.raises(ValueError, match="one tensor for both"):
        tosakit.compile(torch.export.export(module_of(torch.sub), (x, x)))


def test_a_fixed_argument_may_be_nan():
    model, x = module_of(lambda a, fill: torch.where(a > 0, a, fill)), torch.tensor([-1.0, 2.0])
    program = tosakit.compile(model, (torch.randn(2), float("nan")))
    torch.testing.assert_close(program(x, float("nan")), eager(model, x, torch.nan), equal_nan=True)
    with pytest.raises(ValueError, match="fixed to nan"):
        program(x, 1.0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32])
def test_an_input_beyond_its_port_saturates(dtype):
    limits = torch.iinfo(dtype)
    port = tosakit.Port("x", (4,), np.dtype(limits.dtype), torch.float32, 0.5, 3)
    with pytest.warns(tosakit.AccuracyWarning, match="far outside"):
        levels = port.to_array(torch.tensor([2e9, -2e9, torch.inf, 1.25], requires_grad=True))
    assert levels.tolist() == [limits.max, limits.min, limits.max, 5]


def test_a_program_above_the_level_can_be_printed():
    assert "1 delegate" in str(tosakit.compile(nn.Tanh(), (torch.randn([2] * 7),), f"{FP}+nolevel"))
